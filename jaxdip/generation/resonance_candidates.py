"""List the resonances that an event record may have, from the diagrams of its subprocess.

A candidate is an s-channel propagator of an unstable particle that is heavier than its products. It qualifies in an
event if its invariant mass is inside the Breit-Wigner window, and the colour flow leaves its products in its colour
representation. The record has the qualifying candidates of one diagram: that with the largest propagators.

Two kinds of resonances have no window. Those of a decay chain are always recorded. And if all leptons can be paired
into Z and W bosons, those pairs are recorded, with a virtual photon counting as a Z.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.particles import W, Z
from jaxdip.models.standard_model import is_default_model
from jaxdip.processes.diagrams import Line
from jaxdip.processes.flavours import compute_conserved_charges
from jaxdip.processes.fusion import Part
from jaxdip.processes.subprocesses import Subprocess
from jaxdip.processes.widths import list_vetoed_lines


class _Candidate(NamedTuple):
    """A possible resonance, without its PDG number, which depends on the flavour assignment."""

    mask: int
    mass: float
    width: float
    colour: int
    is_forced: bool  # by a decay chain
    is_leptonic: bool  # a Z or W to leptons and photons, which a pairing of all leptons replaces


class Layout(NamedTuple):
    """What the choice depends on. Subprocesses with equal layouts share their tables.

    Attributes:
        candidates: the candidates.
        trees: the indices of candidates that occur in one diagram. It is empty if the pairings alone decide.
        pairings: the indices of the Z and W candidates of each way to pair all leptons.
        cutoff: the half-width of the mass window, in units of the width.
    """

    candidates: tuple[_Candidate, ...]
    trees: tuple[tuple[int, ...], ...]
    pairings: tuple[tuple[int, ...], ...]
    cutoff: float


def _list_legs(mask: int) -> list[int]:
    return [leg for leg in range(mask.bit_length()) if mask >> leg & 1]


def _get_role_mask(subprocess: Subprocess, *roles: str) -> int:
    """Return the mask of the outgoing legs that have one of `roles`."""
    outgoing = list(enumerate(subprocess.roles))[subprocess.incoming :]
    return sum(1 << leg for leg, role in outgoing if role in roles)


def _iter_pairings(mask: int, pairs: Sequence[Line]) -> Iterator[tuple[Line, ...]]:
    """Yield every partition of the legs in `mask` into `pairs`."""
    if not mask:
        yield ()
    for pair in pairs:
        if pair.mask & mask & -mask and not pair.mask & ~mask:
            yield from ((pair, *rest) for rest in _iter_pairings(mask ^ pair.mask, pairs))


def _list_lepton_pairings(subprocess: Subprocess) -> list[tuple[Line, ...]]:
    """Return every way to pair all outgoing leptons into Z and W bosons of the diagrams."""
    leptons = _get_role_mask(subprocess, "lepton", "neutrino")
    if not leptons:
        return []
    pairs = {
        line
        for line in subprocess.diagrams.lines
        if abs(line.pdg) in (Z, W) and line.mask.bit_count() == 2 and not line.mask & ~leptons
    }
    if is_default_model(subprocess.model):
        pairs |= {
            Line(1 << first | 1 << second, Z)
            for first, second in itertools.combinations(_list_legs(leptons), 2)
            if subprocess.pdg[first] == -subprocess.pdg[second]
        }
    return list(_iter_pairings(leptons, sorted(pairs)))


def _list_trees(subprocess: Subprocess, lines: set[Line], forced: set[Line]) -> set[frozenset[Line]]:
    """Return the maximal subsets of `lines` that occur in one diagram."""
    graph = subprocess.diagrams

    @cache
    def list_subtrees(current: Part) -> set[frozenset[Line]]:
        line = Line(*current[:2])
        if not any(each.mask & line.mask == each.mask for each in lines):
            return {frozenset()}
        trees = {
            frozenset[Line]().union(*choice)
            for parts in {parts for _, parts in graph.currents[current]}
            for choice in itertools.product(*map(list_subtrees, parts))
        }
        for tree in list(trees) if line in lines else ():
            # A particle that radiates is recorded either before or after the emission.
            repeated = {each for each in tree if each.pdg == line.pdg}
            if line in forced:
                trees.discard(tree)
            if line in forced or not repeated & forced:
                trees.add(tree - (repeated - forced) | {line})
        return {tree for tree in trees if not any(tree < other for other in trees)}

    return {tree for root in graph.roots for tree in list_subtrees(root) if tree}


def build_layout(subprocess: Subprocess, point: ParameterPoint) -> tuple[Layout, list[int]]:
    """Return the layout, and the PDG number of each candidate in the representative flavour assignment."""
    model, incoming = subprocess.model, subprocess.incoming
    get_mass, get_width = (cache(lookup) for lookup in (point.mass, point.width))
    # A line has the direction of incoming legs, so its particle is the antiparticle of the resonance.
    forced = {Line(mask, model.get_antiparticle(pdg)) for mask, pdg, _ in subprocess.resonances}
    # Without partons in the beams, the mass of the whole final state is fixed.
    fixed_mask = 0 if "jet" in subprocess.roles[:incoming] else 2 ** len(subprocess.pdg) - 2**incoming
    lines = forced | {
        line
        for line in set(subprocess.diagrams.propagators) - list_vetoed_lines(subprocess)
        if not line.mask % 2**incoming
        and line.mask != fixed_mask
        and get_width(line.pdg) > 0
        and sum(get_mass(subprocess.pdg[leg]) for leg in _list_legs(line.mask)) < get_mass(line.pdg)
    }
    pairings = _list_lepton_pairings(subprocess)
    ordered = sorted(lines.union(*pairings), key=lambda line: (line.mask, abs(line.pdg)))
    leptonic_mask = _get_role_mask(subprocess, "lepton", "neutrino", "photon")
    leptonic = {
        line for line in ordered if abs(line.pdg) in (Z, W) and not line.mask & ~leptonic_mask
    } - forced
    trees = () if pairings and lines <= leptonic else _list_trees(subprocess, lines, forced)
    particles = [model.get_particle(model.get_antiparticle(line.pdg)) for line in ordered]
    candidates = tuple(
        _Candidate(
            line.mask,
            float(get_mass(line.pdg)),
            float(get_width(line.pdg)),
            particle.colour,
            line in forced,
            line in leptonic,
        )
        for line, particle in zip(ordered, particles, strict=True)
    )
    tree_indices, pairing_indices = (
        tuple(sorted(tuple(sorted(map(ordered.index, each))) for each in subsets))
        for subsets in (trees, pairings)
    )
    layout = Layout(candidates, tree_indices, pairing_indices, subprocess.breit_wigner_cutoff)
    return layout, [particle.pdg for particle in particles]


def tabulate_pdg(
    subprocess: Subprocess, layout: Layout, pdgs: list[int]
) -> Int[np.ndarray, "rows candidates"]:
    """Return each candidate's PDG number in each flavour assignment, given `pdgs` for the representative one.

    Assignments share an amplitude if their propagators are alike, such as those of W+ and W-. Among such particles,
    the conserved quantum numbers of the products identify the resonance.
    """
    model, table = subprocess.model, np.zeros((len(subprocess.flavours), len(pdgs)), int)
    if not pdgs:
        return table
    charges = compute_conserved_charges(model)
    leg_charges = np.vectorize(charges.__getitem__)(subprocess.flavours)
    for column, candidate, pdg in zip(table.T, layout.candidates, pdgs, strict=True):
        keys = {
            each.pdg: (each.spin, each.colour, each.mass, each.width) for each in model.particles.values()
        }
        options = [pdg, *(other for other, key in keys.items() if key == keys[pdg])]
        totals = leg_charges[:, _list_legs(candidate.mask)].sum(1, keepdims=True)
        column[:] = np.take(
            options, np.argmax(np.abs(totals - [charges[each] for each in options]) < 1e-6, 1)
        )
    return table


def count_slots(layout: Layout) -> int:
    """Return an upper bound on the number of resonances in one event."""
    candidates = layout.candidates
    if not layout.pairings:
        return max(map(len, layout.trees), default=0)
    pair_masks = {candidates[index].mask for pairing in layout.pairings for index in pairing}
    counts = [pair_count := len(layout.pairings[0])]
    for tree in layout.trees:
        if kept := {candidates[index].mask for index in tree if not candidates[index].is_leptonic}:
            counts += [len(tree), len(kept - pair_masks) + pair_count]
    return max(counts)
