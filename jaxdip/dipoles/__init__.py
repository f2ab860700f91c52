"""Catani-Seymour dipole functions, massless and massive."""
