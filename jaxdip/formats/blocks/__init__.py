"""Array programs that lay out the bytes of a block of events. The same code runs in XLA and in NumPy."""
