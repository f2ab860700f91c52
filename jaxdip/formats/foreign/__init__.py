"""Les Houches files that other programs wrote."""
