"""Users' own samplers and surrogates: their adaptation, training, validation and calibration."""
