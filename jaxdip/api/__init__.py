"""The public entry points that combine set-up, generation and storage."""
