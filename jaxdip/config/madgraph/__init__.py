"""Conversion of MadGraph's proc card, run card and param card into a jaxdip card."""
