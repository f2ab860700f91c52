"""Parton distribution functions in the LHAPDF6 format."""
