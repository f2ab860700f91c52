"""The PDG numbers of the Standard Model's particles, which every model shares."""

GLUON, PHOTON, Z, W, HIGGS, TOP = 21, 22, 23, 24, 25, 6
BOTTOM, TAU = 5, 15
QUARKS = (1, 2, 3, 4, 5, 6)
LEPTONS = (11, 12, 13, 14, 15, 16)


def get_doublet_partner(pdg: int) -> int:
    """Return the other member of a fermion's weak doublet."""
    unsigned = abs(pdg)
    return (unsigned + 1 if unsigned % 2 else unsigned - 1) * (1 if pdg > 0 else -1)
