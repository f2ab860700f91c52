"""The surrogate of each helicity's share of |M|², with which the exact stage evaluates only a few helicities."""
