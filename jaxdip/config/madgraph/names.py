"""The card key that corresponds to each parameter of MadGraph's run card."""

type LimitNames = tuple[str | None, str | None]  # the parameters of the lower and the upper limit

_CLASSES = {"j": "jet", "b": "b", "a": "photon", "l": "lepton"}
_RANKS = (1, 2, 3, 4)
_DR_PAIRS = ("jj", "bb", "ll", "aa", "bj", "aj", "jl", "ab", "bl", "al")


def _join_classes(letters: str) -> str:
    return "_".join(sorted(_CLASSES[letter] for letter in letters))


def _join_hardest_jets(count: int) -> str:
    return "_".join(f"jet{rank}" for rank in _RANKS[:count])


# Each entry is a key of [cuts] with its limits. If a key occurs twice, the tighter limits hold.
CUT_LIMITS: tuple[tuple[str, LimitNames], ...] = (
    *((f"pt.{name}", (f"pt{letter}", f"pt{letter}max")) for letter, name in _CLASSES.items()),
    *((f"pt.jet{rank}", (f"ptj{rank}min", f"ptj{rank}max")) for rank in _RANKS),
    *((f"pt.lepton{rank}", (f"ptl{rank}min", f"ptl{rank}max")) for rank in _RANKS),
    *((f"pt.{name}1", (f"xpt{letter}", None)) for letter, name in _CLASSES.items()),
    ("pt.heavy1", ("ptheavy", None)),
    *((f"energy.{name}", (f"e{letter}", f"e{letter}max")) for letter, name in _CLASSES.items()),
    *((f"abs_rapidity.{name}", (f"eta{letter}min", f"eta{letter}")) for letter, name in _CLASSES.items()),
    *((f"dr.{_join_classes(pair)}", (f"dr{pair}", f"dr{pair}max")) for pair in _DR_PAIRS),
    *((f"mass.{_join_classes(pair)}", (f"mm{pair}", f"mm{pair}max")) for pair in ("jj", "bb", "aa")),
    ("dilepton_mass", ("mmll", "mmllmax")),
    *(
        (f"pair_pt.{classes}", ("ptllmin", "ptllmax"))
        for classes in ("lepton_antiparticle", "lepton_neutrino", "neutrino_neutrino")
    ),
    ("delta_rapidity.jet1_jet2", ("deltaeta", None)),
    ("opposite_rapidity.jet1_jet2", ("xetamin", None)),
    ("total_mass.lepton_neutrino", ("mmnl", "mmnlmax")),
    ("total_mass.all", ("dsqrt_shat", None)),
    ("total_pt.neutrino", ("misset", "missetmax")),
    ("sum_pt.jet", ("htjmin", "htjmax")),
    ("sum_pt.b_jet", ("ihtmin", "ihtmax")),
    *((f"sum_pt.{_join_hardest_jets(count)}", (f"ht{count}min", f"ht{count}max")) for count in _RANKS[1:]),
)
# The tables of limits by PDG number, for each observable.
PDG_CUT_LIMITS: dict[str, LimitNames] = {
    "pt": ("pt_min_pdg", "pt_max_pdg"),
    "energy": ("e_min_pdg", "e_max_pdg"),
    "abs_rapidity": ("eta_min_pdg", "eta_max_pdg"),
    "mass": ("mxx_min_pdg", None),
}
# The limits that have a key of their own in [cuts].
SINGLE_LIMIT_KEYS = {
    "ptj": "jet_pt",
    "etaj": "jet_y",
    "drjj": "jet_dr",
    "ptl": "lepton_pt",
    "etal": "lepton_eta",
    "misset": "missing_pt",
    "pta": "photon_pt",
    "etaa": "photon_eta",
}

_CARD_KEYS = {
    **{name: f"cuts.{key}" for key, names in reversed(CUT_LIMITS) for name in names if name},
    **{name: f"cuts.{key}.PDG" for key, names in PDG_CUT_LIMITS.items() for name in names if name},
    **{name: f"cuts.{key}" for name, key in SINGLE_LIMIT_KEYS.items()},
    "mxx_min_pdg": "cuts.mass.PDG_PDG",
    **dict.fromkeys(("xqcut", "ktdurham"), "cuts.jet_kt"),
    "dparameter": "cuts.jet_kt_radius",
    "maxjetflavor": "cuts.max_jet_flavour",
    "ptgmin": "cuts.photon_pt",
    "r0gamma": "cuts.isolation_radius",
    "epsgamma": "cuts.isolation_epsilon",
    "xn": "cuts.isolation_exponent",
    "isoem": "cuts.isolation_em",
    "bwcutoff": "cuts.bwcutoff",
    "cut_decays": "cuts.cut_decays",
    **dict.fromkeys(("ebeam", "ebeam1", "ebeam2"), "beams.energy"),
    **dict.fromkeys(("lpp", "lpp1", "lpp2"), "beams.particles"),
    **dict.fromkeys(("polbeam1", "polbeam2"), "beams.polarisation"),
    **dict.fromkeys(("pdlabel", "lhaid"), "beams.pdf"),
    **dict.fromkeys(("dynamical_scale_choice", "fixed_scale"), "scales.mu"),
    **dict.fromkeys(("scale", "fixed_ren_scale"), "scales.mur"),
    **dict.fromkeys(("dsqrt_q2fact1", "dsqrt_q2fact2", "fixed_fac_scale"), "scales.muf"),
    "scalefact": "scales.mur_factor",
    "use_syst": "variations.scales",
}


def suggest_card_key(madgraph_name: str) -> str | None:
    """Return the card key for a parameter of MadGraph's run card, such as "cuts.jet_pt" for "ptj", or None."""
    return _CARD_KEYS.get(madgraph_name.strip().lower())
