"""Reduced maxima, and unweighting in one or two stages. Independent of the physics packages."""
