"""Neural approximations of the squared matrix element."""
