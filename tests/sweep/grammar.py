"""A seeded random grammar of processes and cuts.

Cases come in families. The members of a family have the same kinds of legs and the same cut keys, so they share
most compiled programs. They differ in flavours, beam energy and thresholds.
"""

import itertools
import math
import random
from dataclasses import dataclass

import jaxdip
from tests.sweep.particles import FLAVOURS_BY_KIND, GLUON, MASSES, NAMES, compute_charges, format_process

FAMILY_SIZES = {2: 5, 3: 5, 4: 4, 5: 2}  # by the number of final legs, as the cost rises steeply with it
MAX_FLAVOUR_DRAWS = 4000
# Each table maps a choice to its relative probability.
INITIAL_STATES = {
    ("jet", "jet"): 8,
    ("lepton", "lepton"): 10,
    ("top",): 1.5,
    ("z",): 1,
    ("w",): 1,
    ("higgs",): 1.5,
}
FINAL_LEG_COUNTS = {2: 2, 3: 9, 4: 4, 5: 0.7}
FINAL_BLOCKS = {
    ("jet",): 3,
    ("jet", "jet"): 4,
    ("lepton", "lepton"): 4,
    ("lepton", "neutrino"): 5,
    ("neutrino", "neutrino"): 1,
    ("top", "top"): 1.5,
    ("top", "jet"): 0.7,
    ("photon",): 3,
    ("w",): 2,
    ("w", "w"): 1,
    ("z",): 1,
    ("higgs",): 1,
}
# In GeV for proton beams. For other initial states, in units of the final state's kinetic energy.
PT_RANGES = {
    "jet_pt": ((15, 100), (0.01, 0.08)),
    "jet_kt": ((15, 60), (0.01, 0.06)),
    "lepton_pt": ((10, 50), (0.003, 0.08)),
    "missing_pt": ((10, 80), (0.01, 0.1)),
    "photon_pt": ((5, 80), (0.0005, 0.08)),
    "dilepton_mass": ((10, 130), (0.02, 0.25)),
    "boson_pt": ((20, 300), (0.02, 0.15)),
    "ht": ((150, 1000), (0.1, 0.5)),
}
DIMENSIONLESS_RANGES = {
    "jet_y": (2, 5),
    "lepton_eta": (1.5, 4),
    "photon_eta": (1.5, 4),
    "jet_dr": (0.2, 1),
    "photon_dr": (0.1, 0.7),
    "durham_y": (0.001, 0.02),
}
WINDOW_KEYS = ("dilepton_mass", "boson_pt", "ht")


@dataclass(frozen=True)
class Case:
    """One request. `energy` is that of each beam in GeV, or None for a decay."""

    process: str
    energy: float | None
    cuts: dict
    seed: int = 0


def round_threshold(value):
    return float(f"{value:.2g}")


def _draw_key(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def _draw_log_uniform(rng, low, high):
    return low * (high / low) ** rng.random()


def _draw_signature(rng):
    """Return the kinds of the initial and of the final legs."""
    initial, leg_count = _draw_key(rng, INITIAL_STATES), _draw_key(rng, FINAL_LEG_COUNTS)
    while True:
        final = []
        while len(final) < leg_count:
            final += _draw_key(rng, FINAL_BLOCKS)
        mass = sum(MASSES[kind] for kind in final)
        if len(final) == leg_count and (len(initial) == 2 or mass < MASSES[initial[0]] - 20):
            return initial, tuple(sorted(final, key=list(FLAVOURS_BY_KIND).index, reverse=True))


def _draw_flavour(rng, kind):
    return GLUON if kind == "jet" and rng.random() < 0.1 else rng.choice(FLAVOURS_BY_KIND[kind])


def _iter_processes(rng, initial_kinds, final_kinds):
    """Yield random processes of this signature that have a tree diagram."""
    jet_count = final_kinds.count("jet")
    can_sum_flavours = "jet" in initial_kinds + final_kinds and jet_count + len(final_kinds) <= 6
    rejected = set()
    for _ in range(MAX_FLAVOUR_DRAWS):
        initial = [_draw_flavour(rng, kind) for kind in initial_kinds]
        final = [_draw_flavour(rng, kind) for kind in final_kinds]
        if compute_charges(initial) != compute_charges(final):
            continue
        # Sorting within each kind gives one string to each final state.
        final = [pdg for _, pdg in sorted(zip(map(final_kinds.index, final_kinds), final, strict=True))]
        process = format_process(initial, final)
        if can_sum_flavours and rng.random() < 0.3:
            partons = FLAVOURS_BY_KIND["jet"]
            words = ["p" if pdg in partons else NAMES[pdg] for pdg in initial]
            process = " ".join([*words, ">", *("j" if pdg in partons else NAMES[pdg] for pdg in final)])
        if process not in rejected:
            try:
                jaxdip.subprocesses(process)
            except jaxdip.ProcessError:
                rejected.add(process)
            else:
                yield process


def _draw_cut_keys(rng, initial, final):
    """Return keys that regulate every soft and collinear limit, and some optional ones."""
    hadronic, probabilities = "jet" in initial, {}
    if "jet" in final:
        choices = [("jet_pt", "jet_dr"), ("jet_pt", "jet_dr"), ("jet_kt",)]
        if not hadronic and final.count("jet") > 1:
            choices.append(("jet_pt", "durham_y"))
        probabilities |= dict.fromkeys(rng.choice(choices), 1) | {"jet_y": 0.3}
    if "lepton" in final:
        probabilities |= {"lepton_pt": 1, "lepton_eta": 0.4, "dilepton_mass": final.count("lepton") > 1}
    if "photon" in final:
        probabilities |= {"photon_pt": 1, "photon_dr": 1, "photon_eta": 0.4}
    if "neutrino" in final and set(final) != {"neutrino"}:
        probabilities["missing_pt"] = 0.3
    coloured = {"jet", "top"}
    if set(final) & coloured and set(final) - coloured:
        probabilities["boson_pt"] = 0.2
    probabilities["ht"] = 0.25 * hadronic
    return [key for key, probability in probabilities.items() if rng.random() < probability]


def _draw_case(rng, process, initial, final, keys):
    hadronic, mass = "jet" in initial, sum(MASSES[kind] for kind in final)
    if hadronic:
        energy, unit = rng.choice([4000.0, 6500.0, 6800.0]), 1.0
    elif len(initial) == 2:
        energy = round_threshold(_draw_log_uniform(rng, 0.6 * mass + 30, 1500))
        unit = 2 * energy - mass
    else:
        energy, unit = None, MASSES[initial[0]] - mass
    cuts = {}
    for key in keys:
        if key in PT_RANGES:
            value = round_threshold(unit * _draw_log_uniform(rng, *PT_RANGES[key][not hadronic]))
        else:
            value = round_threshold(_draw_log_uniform(rng, *DIMENSIONLESS_RANGES[key]))
        cuts[key] = [value, math.inf] if key in WINDOW_KEYS else value
    return Case(process, energy, cuts, rng.getrandbits(31))


def iter_cases(seed, accept_signature=lambda initial, final: True):
    """Yield an endless sequence of cases with distinct processes, whose kinds of legs satisfy `accept_signature`."""
    seen = set()
    for family_index in itertools.count():
        rng = random.Random(f"{seed}/{family_index}")
        initial, final = _draw_signature(rng)
        if not accept_signature(initial, final):
            continue
        keys = _draw_cut_keys(rng, initial, final)
        new_processes = (each for each in _iter_processes(rng, initial, final) if each not in seen)
        for process in itertools.islice(new_processes, FAMILY_SIZES[len(final)]):
            seen.add(process)
            yield _draw_case(rng, process, initial, final, keys)
