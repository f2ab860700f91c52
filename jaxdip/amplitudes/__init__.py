"""Exact tree amplitudes: Feynman rules and colour, compiled to a tape."""
