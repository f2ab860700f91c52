"""The Lorentz and colour structures of a vertex, compiled from their UFO strings."""
