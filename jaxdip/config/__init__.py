"""The run card, its resolution into a run configuration, and user-defined functions."""
