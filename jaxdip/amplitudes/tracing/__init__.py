"""The symbolic operations with which the recursion writes a tape."""
