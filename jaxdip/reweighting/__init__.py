"""Weights of existing events at other parameters."""
