"""Refuse masses and cuts that evidently leave no phase space."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from jaxdip.errors import CardError
from jaxdip.physics.bounds import CutBounds, get_window_limits
from jaxdip.physics.ranges import OBSERVABLES


def find_rejecting_cut(bounds: CutBounds) -> str | None:
    """Describe a cut that rejects every event because of the subprocess's legs and their masses, if there is one."""
    final = bounds.legs.list_final()
    for cut in bounds.list_ranges(*OBSERVABLES):
        if cut.absent_is_zero and cut.low > 0 and not bounds.selector.has_legs(cut):
            return f"cuts.{cut.key} starts at {cut.low:g} GeV, but there is no such particle"
    if bounds.compute_min_pt(*final) > 0:
        return "the cuts require a pT of the whole final state, but there is no particle to take the recoil"
    return _find_empty_mass_range(bounds, [final])


def _find_empty_mass_range(bounds: CutBounds, groups: Iterable[Sequence[int]]) -> str | None:
    """Describe one of these `groups` of legs whose mass can have no value, if there is one."""
    for group in groups:
        low, high = bounds.compute_mass_range(*group)
        low, high = max(low, sum(map(bounds.get_mass, group))), min(high, bounds.energy)
        if low > high or (low == high and len(group) > 1 and high < bounds.energy):
            return (
                f"the masses, the cuts and the resonance windows need an invariant mass of the legs "
                f"{', '.join(str(leg + 1) for leg in group)} above {low:g} GeV and below {high:g} GeV"
            )
    return None


def _find_empty_cut(bounds: CutBounds) -> str | None:
    """Describe a single cut that no event can pass, if there is one."""
    cuts, legs, energy = bounds.cuts, bounds.legs, bounds.energy
    final, jets = legs.list_final(), legs.list_final("jet")
    for name, applies in (
        ("dilepton_mass", any(legs.dileptons)),
        ("ht", True),
        ("boson_pt", legs.colourless),
    ):
        low, high = get_window_limits(getattr(cuts, name), np)
        if applies and low >= (energy / 2 if name == "boson_pt" else energy):
            return f"cuts.{name} starts at {low:g} GeV, which a total energy of {energy:g} GeV cannot reach"
        if applies and low >= high:
            return f"the window cuts.{name} = [{low:g}, {high:g}] is empty"
    for name, role in (("jet_y", "jet"), ("lepton_eta", "lepton"), ("photon_eta", "photon")):
        if legs.list_final(role) and getattr(cuts, name) is not None and getattr(cuts, name) <= 0:
            return f"cuts.{name} is not positive"
    if (
        len(jets) > 1
        and not legs.resonances
        and (cuts.durham_y or 0) >= (1 / 3 if len(jets) == len(final) > 2 else 1)
    ):
        return f"cuts.durham_y is too large for {len(jets)} jets"
    if list(legs.colourless) == final and get_window_limits(cuts.boson_pt, np)[0] > 0:
        return "cuts.boson_pt is positive, but there is no coloured particle to take the recoil"
    if legs.list_final("neutrino") == final and cuts.missing_pt:
        return "cuts.missing_pt is positive, but there is no visible particle to take the recoil"
    return None


def _find_energy_deficit(bounds: CutBounds) -> str | None:
    """Describe why the masses and cuts together need more energy or HT than is available, if they do."""
    cuts, legs, energy = bounds.cuts, bounds.legs, bounds.energy
    final, leptons = legs.list_final(), legs.list_final("lepton", "neutrino")
    if (total_mass := sum(map(bounds.get_mass, final))) >= energy:
        return f"its masses add up to {total_mass:g} GeV, and the total energy is {energy:g} GeV"
    min_pt = {leg: bounds.compute_min_pt(leg) for leg in final} | dict(
        zip(legs.list_final("jet"), bounds.jet_pts, strict=True)
    )
    min_dilepton_mass = max((bounds.compute_mass_range(*pair)[0] for pair in legs.lepton_pairs), default=0.0)
    other_ht = sum(math.hypot(min_pt[leg], bounds.get_mass(leg)) for leg in final if leg not in leptons)
    lepton_energy = max(min_dilepton_mass, sum(min_pt[leg] for leg in leptons))
    if (min_energy := max(other_ht + lepton_energy, 2 * max(min_pt.values()))) >= energy:
        return (
            f"its pT and mass cuts need at least {min_energy:g} GeV, and the total energy is {energy:g} GeV"
        )
    if (min_ht := other_ht + min_dilepton_mass) >= get_window_limits(cuts.ht, np)[1]:
        return f"cuts.ht ends below the {min_ht:g} GeV that the masses and other cuts need"
    return None


def check_phase_space(name: str, bounds: CutBounds) -> None:
    """Raise CardError if the subprocess called `name` evidently has no phase space within `bounds`."""
    if len(bounds.legs.list_final()) == 1 and not bounds.hadronic:
        raise CardError(f"{name!r} has no phase space: a single final particle needs hadron beams.")
    legs = bounds.legs
    groups = [*map(legs.list_masked, legs.resonances), *itertools.combinations(legs.list_final(), 2)]
    cause = _find_empty_cut(bounds) or _find_energy_deficit(bounds) or find_rejecting_cut(bounds)
    if cause := cause or _find_empty_mass_range(bounds, groups):
        raise CardError(f"{name!r} has no phase space: {cause}.")
