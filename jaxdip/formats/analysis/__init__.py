"""Event files for columnar analysis."""
