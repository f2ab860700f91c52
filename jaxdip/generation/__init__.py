"""Event generation with a prepared generator."""
