"""Maps from the unit hypercube to momenta."""
