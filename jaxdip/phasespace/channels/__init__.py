"""The channel tables of the maps, which set-up derives from the propagators of a subprocess."""
