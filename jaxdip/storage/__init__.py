"""Prepared generators, fitted surrogates and checkpoints on disk."""
