"""The particle properties that the sweep needs, independent of jaxdip's own tables."""

import jaxdip

MODEL = jaxdip.StandardModel()
GLUON, PHOTON = 21, 22
_FERMION_NAMES = {
    **{1: "d", 2: "u", 3: "s", 4: "c", 5: "b", 6: "t"},
    **{11: "e-", 12: "ve", 13: "mu-", 14: "vm", 15: "ta-", 16: "vt"},
}
NAMES = {
    **_FERMION_NAMES,
    **{-pdg: name[:-1] + "+" if "-" in name else name + "~" for pdg, name in _FERMION_NAMES.items()},
    **{21: "g", 22: "a", 23: "z", 24: "w+", -24: "w-", 25: "h"},
}
# Cuts and compiled programs depend on the kind of each leg, and not on its flavour.
FLAVOURS_BY_KIND = {
    "jet": (21, 1, 2, 3, 4, 5, -1, -2, -3, -4, -5),
    "lepton": (11, 13, 15, -11, -13, -15),
    "neutrino": (12, 14, 16, -12, -14, -16),
    "photon": (22,),
    "top": (6, -6),
    "z": (23,),
    "w": (24, -24),
    "higgs": (25,),
}
KINDS = {pdg: kind for kind, flavours in FLAVOURS_BY_KIND.items() for pdg in flavours}
MASSES = dict.fromkeys(FLAVOURS_BY_KIND, 0.0) | {
    "top": MODEL.top_mass,
    "z": MODEL.z_mass,
    "w": MODEL.w_mass,
    "higgs": MODEL.higgs_mass,
}


def format_process(initial, final):
    return " ".join([*(NAMES[pdg] for pdg in initial), ">", *(NAMES[pdg] for pdg in final)])


def compute_charges(legs):
    """Return three times the electric charge of `legs`, then the fermion number of each weak doublet."""
    charges = [0] * 9
    for pdg in legs:
        sign, code = (1 if pdg > 0 else -1), abs(pdg)
        if code <= 16:
            charges[0] += sign * ((2, -1) if code <= 6 else (0, -3))[code % 2]
            charges[(code + 1) // 2] += sign
        elif code == 24:
            charges[0] += 3 * sign
    return tuple(charges)
