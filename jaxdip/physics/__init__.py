"""Kinematics, cuts, scales and PDFs."""
