"""Process strings, their tree diagrams, and their expansion into subprocesses."""
