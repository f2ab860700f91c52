"""Differentiable cross sections, and HTML reports."""
