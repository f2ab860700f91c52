"""Importance samplers on the unit hypercube, and integration. Independent of the physics packages."""
