"""Set-up: training and calibration of each subprocess's sampler and surrogate."""
