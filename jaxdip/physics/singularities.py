"""Refuse cuts that leave a cross section infinite, or dominated by a violation of gauge invariance.

A tree amplitude is not integrable where a propagator without a width goes on shell. For massless propagators this
happens in the unresolved limits of a set of massless final legs:

- the set is soft, and comes from one massless boson that an external leg emits;
- the set is collinear to a beam;
- the set is mutually collinear. It then contains a collinear pair with a pole of its own, so pairs suffice.

Only sets that are made through massless propagators and renormalisable vertices count, since a mass or a vertex of
higher dimension suppresses the limit. Massive beams add the t-channel poles of elastic scattering and of their decay.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from jaxdip.errors import CardError
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.particles import W
from jaxdip.physics.bounds import MAX_RAPIDITY, CutBounds, get_window_limits
from jaxdip.physics.cuts import Cuts, classify_legs
from jaxdip.physics.feasibility import check_phase_space
from jaxdip.processes.diagrams import Diagrams, Line, Splitting
from jaxdip.processes.subprocesses import Subprocess
from jaxdip.processes.widths import assign_chain_widths

_PT_CUTS = {"jet": "jet_pt", "lepton": "lepton_pt", "photon": "photon_pt", "neutrino": "missing_pt"}
_COLLINEAR_CUTS = {
    "jet_jet": "cuts.jet_dr, cuts.jet_kt or cuts.durham_y",
    "jet_photon": "cuts.photon_dr",
    "lepton_photon": "cuts.photon_dr",
    "lepton_lepton": "cuts.dilepton_mass",
}
_RAPIDITY_CUTS = {"jet": "jet_y", "lepton": "lepton_eta", "photon": "photon_eta"}
# In e- mu+ > e- mu+ w+ ta- vt~ with beam energies E from 250 to 5000 GeV, the broken Ward identity changes σ by 1% at
# a lepton pT of about this factor times Γ_W √(E / M_W). The reference was the gauge-invariant overall-factor scheme.
_MIN_PT_OVER_WIDTH = 1.7


class _CachedBounds(CutBounds):
    """Bounds on the host, whose results are computed once."""

    def cache_results(self) -> "_CachedBounds":
        for name in ("get_mass", "list_ranges", "compute_min_pt", "compute_mass_range", "compute_pair_range"):
            setattr(self, name, cache(getattr(self, name)))
        return self


@dataclass(frozen=True)
class _Constraints:
    """Which unresolved limits of a subprocess the cuts exclude."""

    subprocess: Subprocess
    bounds: CutBounds

    def list_final_legs(self, mask: int) -> list[int]:
        return self.bounds.legs.list_masked(mask)

    def list_other_legs(self, group: Sequence[int]) -> list[int]:
        return [leg for leg in self.bounds.legs.list_final() if leg not in group]

    def count_jets(self, group: Sequence[int]) -> int:
        """Return how many legs in `group` the jet cuts see."""
        jets = self.bounds.selector.select_class("jet", self.bounds.cuts.cut_decays)
        return sum(bool(jets.get(leg)) for leg in group)

    def sum_masses(self, group: Sequence[int]) -> float:
        return float(sum(map(self.bounds.get_mass, group)))

    def has_cut(self, *names: str) -> bool:
        values = (getattr(self.bounds.cuts, name) for name in names)
        return any(value is not None and 0 < value < math.inf for value in values)

    def has_rapidity_cut(self, leg: int) -> bool:
        return bool((self.bounds.get_max_rapidity(leg) or math.inf) < MAX_RAPIDITY)

    @cached_property
    def resolved_pairs(self) -> list[set[int]]:
        """The pairs of final legs whose product of momenta has a positive lower limit."""
        pairs = itertools.combinations(self.bounds.legs.list_final(), 2)
        return [set(pair) for pair in pairs if self.bounds.compute_pair_range(*pair)[0] > 0]

    def is_mass_required(self, group: Sequence[int]) -> bool:
        """Whether the cuts exclude that the massless legs in `group` have zero invariant mass."""
        return (
            any(pair <= {*group} for pair in self.resolved_pairs)
            or self.bounds.compute_mass_range(*group)[0] > 0
        )

    def is_isolated(self, pair: Sequence[int]) -> bool:
        """Whether Frixione's isolation removes the collinear pole of `pair`."""
        cuts, names = self.bounds.cuts, set(map(self.get_class_name, pair))
        is_covered = names == {"photon", "jet"} or (cuts.isolation_em and names == {"photon", "lepton"})
        return bool(is_covered and cuts.isolation_radius is not None and cuts.isolation_exponent != 0)

    def is_pt_required(self, group: Sequence[int]) -> bool:
        """Whether the cuts exclude that every leg in `group` has zero pT."""
        bounds, legs, others = self.bounds, self.bounds.legs, self.list_other_legs(group)
        if len(others) <= 1:
            # A single recoiling leg has zero pT too. HT is then its mass, unless it is part of the lepton system.
            max_ht = math.inf if others and legs.list_final("lepton", "neutrino") else self.sum_masses(others)
            if get_window_limits(bounds.ht_window, np)[0] > max_ht:
                return True
            group = legs.list_final()
        if bounds.compute_min_scalar_pt(*group) > 0:
            return True
        # The pT of a system vanishes if the group contains that system, or everything that it recoils against.
        systems = [
            legs.colourless,
            *(
                tuple(leg for leg, is_member in bounds.selector.select_legs(cut).items() if is_member)
                for cut in bounds.list_ranges("total_pt")
            ),
            *(itertools.combinations(legs.list_final(), 2) if bounds.list_ranges("pair_pt") else ()),
            *((leg,) for leg in legs.list_final()),
        ]
        return any(
            bounds.compute_min_pt(*system) > 0
            for system in systems
            if system and ({*system} <= {*group} or {*self.list_other_legs(system)} <= {*group})
        )

    def is_soft_excluded(self, group: Sequence[int]) -> bool:
        """Whether the cuts, or energy conservation, exclude that every leg in `group` has zero energy."""
        others = self.list_other_legs(group)
        if self.is_pt_required(group) or any(pair & {*group} for pair in self.resolved_pairs):
            return True
        if self.is_mass_required(group) or any(self.bounds.compute_min_energy(leg) > 0 for leg in group):
            return True
        if not self.bounds.hadronic and len(others) < 2:
            return True
        # The Durham distance is relative to ŝ, which vanishes with the group unless the other legs have a mass.
        is_hard = len(others) > 1 or self.sum_masses(others) > 0
        return (
            is_hard
            and self.has_cut("durham_y")
            and self.count_jets(group) > 0
            and self.count_jets(self.bounds.legs.list_final()) > 1
        )

    def is_beam_collinear_excluded(self, group: Sequence[int]) -> bool:
        """Whether the cuts exclude that every leg in `group` is collinear to one beam."""
        if self.is_pt_required(group) or self.is_mass_required(group):
            return True
        if self.count_jets(group) > 1 and self.has_cut("durham_y"):
            return True
        # With hadron beams, every pT can vanish at fixed rapidities.
        others = self.list_other_legs(group)
        forward = [*group, *others] if len(others) == 1 else group
        return not self.bounds.hadronic and any(map(self.has_rapidity_cut, forward))

    def format_legs(self, group: Sequence[int]) -> str:
        return " and ".join(self.subprocess.particles[leg].name for leg in group)

    def format_pt_cuts(self, group: Sequence[int]) -> str:
        keys = {
            _PT_CUTS.get(name, "pt.b" if name == "b" else "ht") for name in map(self.get_class_name, group)
        }
        return self.format_decay_remedy(group) + " or ".join(f"cuts.{key}" for key in sorted(keys))

    def get_class_name(self, leg: int) -> str:
        return "b" if self.bounds.selector.select_class("b").get(leg) else self.bounds.legs.roles[leg]

    def format_decay_remedy(self, group: Sequence[int]) -> str:
        is_skipped = not self.bounds.cuts.cut_decays and any(map(self.bounds.legs.is_decay_product, group))
        return "cuts.cut_decays = true, and " * is_skipped

    def build_error(self, cause: str, remedy: str) -> CardError:
        return CardError(f"{self.subprocess.name!r} has an infinite cross section where {cause}. {remedy}.")


def _has_collinear_pole(graph: Diagrams, splitting: Splitting) -> bool:
    """Whether a vertex of massless particles has three legs, and a term of mass dimension at most 4."""
    vertex = splitting.fusion.vertex
    spins = [graph.model.get_particle(pdg).spin for pdg in vertex.particles]
    # Of the renormalisable vertices, only those of three vectors, or of a vector and two scalars, contain a momentum.
    needs_momentum = sorted(spins) in ([3, 3, 3], [1, 1, 3])
    return len(spins) == 3 and (needs_momentum or any("P(" not in term.lorentz for term in vertex.terms))


def _has_soft_pole(graph: Diagrams, line: Line) -> bool:
    """Whether an external leg can emit the massless boson `line` and keep its own mass."""
    get_particle = graph.model.get_particle
    spin = get_particle(line.pdg).spin
    for parent, splittings in graph.lines.items() if spin % 2 else ():
        leg_mask = parent.mask ^ line.mask
        if parent.mask & line.mask == line.mask and leg_mask.bit_count() == 1:
            emitter = get_particle(graph.legs[leg_mask.bit_length() - 1])
            is_eikonal = spin > 1 or emitter.massive or emitter.spin == 1
            keeps_mass = get_particle(parent.pdg).mass == emitter.mass
            if is_eikonal and keeps_mass and any(line in each.parts for each in splittings):
                return True
    return False


def _list_massless_lines(graph: Diagrams) -> list[Line]:
    """Return the lines that their legs can make through massless particles alone, those with fewer legs first."""
    massless: dict[Line, None] = {}
    for line in sorted(graph.lines, key=lambda line: line.mask.bit_count()):
        if graph.model.get_particle(line.pdg).massive:
            continue
        splittings = graph.lines[line]
        if not splittings or any(
            all(map(massless.__contains__, each.parts)) and _has_collinear_pole(graph, each)
            for each in splittings
        ):
            massless[line] = None
    return list(massless)


def _check_collinear_pair(constraints: _Constraints, pair: list[int]) -> None:
    if not constraints.list_other_legs(pair):
        return  # the two legs are back to back, so their mass vanishes only in the soft limit
    if {*pair} in constraints.resolved_pairs or constraints.bounds.compute_min_distance(*pair) > 0:
        return
    if constraints.is_isolated(pair) or (
        constraints.count_jets(pair) == 2 and constraints.has_cut("durham_y")
    ):
        return
    classes = "_".join(sorted(map(constraints.get_class_name, pair)))
    keys = _COLLINEAR_CUTS.get(classes, f"cuts.dr.{classes} or cuts.mass.{classes}")
    cause = f"{'the jets ' * (classes == 'jet_jet')}{constraints.format_legs(pair)} are collinear"
    raise constraints.build_error(cause, f"Set {constraints.format_decay_remedy(pair)}{keys} above zero")


def _check_beam_collinear(constraints: _Constraints, group: list[int]) -> None:
    if constraints.is_beam_collinear_excluded(group):
        return
    remedy = f"Set {constraints.format_pt_cuts(group)} above zero"
    role = constraints.bounds.legs.roles[group[0]]
    if not constraints.bounds.hadronic and len(group) == 1 and role in _RAPIDITY_CUTS:
        remedy += f", or cuts.{_RAPIDITY_CUTS[role]}"
    verb = "is" if len(group) == 1 else "are"
    raise constraints.build_error(
        f"the outgoing {constraints.format_legs(group)} {verb} collinear to a beam", remedy
    )


def _check_soft(constraints: _Constraints, group: list[int]) -> None:
    if constraints.is_soft_excluded(group):
        return
    remedy = f"Set {constraints.format_pt_cuts(group)} above zero"
    if len(group) > 1 and constraints.bounds.legs.lepton_pairs and not constraints.count_jets(group):
        remedy += ", or cuts.dilepton_mass"
    verb = "is" if len(group) == 1 else "are"
    raise constraints.build_error(f"the outgoing {constraints.format_legs(group)} {verb} soft", remedy)


def _check_unresolved_limits(constraints: _Constraints) -> None:
    graph = constraints.subprocess.diagrams
    initial_mask, soft_groups = 2**graph.incoming - 1, []
    for line in _list_massless_lines(graph):
        group, initial_legs = constraints.list_final_legs(line.mask), line.mask & initial_mask
        if initial_legs == initial_mask or not group:
            continue
        if not initial_legs and len(group) == 2:
            _check_collinear_pair(constraints, group)
        if not initial_legs and _has_soft_pole(graph, line):
            soft_groups.append(group)
        elif initial_legs and constraints.list_other_legs(group):
            _check_beam_collinear(constraints, group)
        elif initial_legs:
            soft_groups.append(group)  # a diagram without any mass, which grows as ŝ → 0
    for group in soft_groups:
        _check_soft(constraints, group)


def _check_massive_beams(constraints: _Constraints) -> None:
    """Refuse a t-channel propagator that goes on shell in elastic scattering, or in the decay of a lepton beam."""
    subprocess, bounds = constraints.subprocess, constraints.bounds
    beams = [beam for beam in range(2) if subprocess.incoming == 2 and bounds.can_be_massive(beam)]
    for beam, line in itertools.product(beams, subprocess.diagrams.lines):
        group = constraints.list_final_legs(line.mask)
        others = constraints.list_other_legs(group)
        if line.mask & 3 != 1 << beam or not group or not others:
            continue
        beam_mass, mass = float(bounds.get_mass(beam)), float(bounds.model.mass(line.pdg))
        group_mass, other_beam_mass = constraints.sum_masses(group), bounds.get_mass(1 - beam)
        is_elastic = (len(group), len(others), group_mass) == (1, 1, beam_mass)
        if is_elastic and not mass and constraints.sum_masses(others) == other_beam_mass:
            _check_beam_collinear(constraints, group)
        is_decay = not bounds.hadronic and mass + group_mass < beam_mass
        if is_decay and all(2 * bounds.compute_min_pt(leg) < beam_mass for leg in group):
            name = subprocess.model.get_particle(line.pdg).name
            raise constraints.build_error(
                f"the incoming {constraints.format_legs([beam])} decays to {constraints.format_legs(group)} and an "
                f"on-shell {name}",
                f"Set {constraints.format_pt_cuts(group)} above {beam_mass / 2:g} GeV, or use massless beams",
            )


def _sum_minimum_masses(constraints: _Constraints, products: list[int]) -> float:
    """Return the sum of the lowest masses of the outermost resonances in `products`, and of the other legs' system."""
    bounds, remaining = constraints.bounds, products
    total = 0.0
    for mask in bounds.legs.resonances:
        if {*(group := constraints.list_final_legs(mask))} <= {*remaining}:
            total += max(bounds.compute_mass_range(*group)[0], constraints.sum_masses(group))
            remaining = [leg for leg in remaining if leg not in group]
    pair_minima = (bounds.compute_pair_range(*pair)[0] for pair in itertools.combinations(remaining, 2))
    return total + math.sqrt(sum(bounds.get_mass(leg) ** 2 for leg in remaining) + sum(pair_minima))


def _compute_mass_range(constraints: _Constraints, products: list[int]) -> tuple[float, float]:
    """Return the minimum and maximum mass of the final legs `products` that the energy and the cuts allow."""
    bounds, others = constraints.bounds, constraints.list_other_legs(products)
    squared_masses = sum(bounds.get_mass(leg) ** 2 for leg in products)
    pair_ranges = [bounds.compute_pair_range(*pair) for pair in itertools.combinations(products, 2)]
    low = math.sqrt(squared_masses + sum(minimum for minimum, _ in pair_ranges))
    high = min(
        math.sqrt(max(squared_masses + sum(maximum for _, maximum in pair_ranges), 0.0)),
        bounds.energy - constraints.sum_masses(others),
    )
    cut_low, cut_high = bounds.compute_mass_range(*products)
    low, high = max(low, cut_low, _sum_minimum_masses(constraints, products)), min(high, cut_high)
    if not others:
        low = max(
            low,
            get_window_limits(bounds.ht_window, np)[0],
            *(2 * bounds.compute_min_pt(leg) for leg in products),
        )
    return low, high


def _check_resonances(constraints: _Constraints) -> None:
    subprocess, bounds = constraints.subprocess, constraints.bounds
    with_width = assign_chain_widths(subprocess).with_width
    for line in subprocess.diagrams.propagators:
        is_s_channel, has_width = line.mask % 2**subprocess.incoming == 0, line in with_width
        particle = subprocess.model.get_particle(line.pdg)
        # The weak decay of a light quark or a lepton is left to the shower. Its pole is too narrow to be sampled.
        if not (is_s_channel and particle.massive) or particle.role in ("jet", "lepton"):
            continue
        if has_width and bounds.model.width(line.pdg) > 0:
            continue
        products, mass = constraints.list_final_legs(line.mask), float(bounds.model.mass(line.pdg))
        if constraints.sum_masses(products) >= mass:
            continue
        others, (low, high) = (
            constraints.list_other_legs(products),
            _compute_mass_range(constraints, products),
        )
        if low < mass < high if others or bounds.hadronic else mass == high:
            name = subprocess.model.get_particle(subprocess.model.get_antiparticle(line.pdg)).name
            decay = constraints.format_legs(products)
            cause = f"an internal {name}, which has no width, goes on shell and decays to {decay}"
            raise constraints.build_error(cause, f"Give the {name} a width, or request it in the final state")


def _check_ward_identities(constraints: _Constraints) -> None:
    """Refuse nearly real photons whose Ward identity no assignment of fixed widths keeps."""
    subprocess, bounds = constraints.subprocess, constraints.bounds
    photon_masks = assign_chain_widths(subprocess).unprotected_photons
    if not photon_masks or W not in subprocess.model.mass_table:
        return
    beam_energy = bounds.energy / 2
    required = _MIN_PT_OVER_WIDTH * bounds.model.width(W) * math.sqrt(beam_energy / bounds.model.mass(W))
    for mask in sorted(mask for mask in photon_masks if mask.bit_count() == 2):
        group = constraints.list_final_legs(mask)
        if len(group) == 2:
            virtuality = math.sqrt(bounds.compute_pair_range(*group)[0])
            key = "jet_kt" if constraints.count_jets(group) else "dilepton_mass"
        else:
            max_rapidity = bounds.get_max_rapidity(group[0]) or math.inf
            virtuality = float(
                max(bounds.compute_min_pt(group[0]), 2 * beam_energy * math.exp(-max_rapidity))
            )
            key = _PT_CUTS.get(bounds.legs.roles[group[0]], "lepton_pt")
        if virtuality < required:
            raise CardError(
                f"In {subprocess.name!r} a nearly real photon connects an external W to a resonant W. No fixed "
                "width keeps this gauge invariant, and with these cuts the cross section would be wrong by more than "
                f"1%. Set cuts.{key} to at least {math.ceil(required)} GeV, or request both W bosons on shell or "
                "both as their decay products."
            )


def build_host_bounds(
    subprocess: Subprocess, cuts: Cuts, model: ParameterPoint, energy: float, hadronic: bool
) -> CutBounds:
    """Return the bounds of `subprocess` as NumPy values. `energy` is that of each beam in GeV."""
    is_collision = subprocess.incoming == 2
    mass_indices = tuple(map(subprocess.model.get_mass_index, subprocess.pdg))
    total_energy = 2 * float(energy) if is_collision else float(model.mass(subprocess.pdg[0]))
    return _CachedBounds(
        cuts, classify_legs(subprocess), model, mass_indices, total_energy, hadronic and is_collision, np
    ).cache_results()


def check_finite(
    subprocess: Subprocess, cuts: Cuts, model: ParameterPoint, energy: float, hadronic: bool
) -> None:
    """Raise CardError if the cross section is evidently zero, infinite, or spoilt by the W width.

    `energy` is that of each beam in GeV. A decay ignores it.
    """
    bounds = build_host_bounds(subprocess, cuts, model, energy, hadronic)
    check_phase_space(subprocess.name, bounds)
    constraints = _Constraints(subprocess, bounds)
    _check_unresolved_limits(constraints)
    _check_massive_beams(constraints)
    _check_resonances(constraints)
    _check_ward_identities(constraints)
