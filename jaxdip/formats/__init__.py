"""The in-memory event record, and the readers and writers of event files and training data."""
