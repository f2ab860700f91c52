"""Particles, vertices and parameters of the Standard Model."""
