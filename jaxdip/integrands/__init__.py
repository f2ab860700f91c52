"""Functions from the unit hypercube to momenta and event weights."""
