"""Straight-line programs of real products (tapes): recording, scheduling and execution. Independent of physics."""
