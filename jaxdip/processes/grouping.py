"""Expand the multiparticles of the production or of one decay, and group the assignments by their amplitude."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxdip.errors import ProcessError
from jaxdip.models.model import Model
from jaxdip.models.particles import GLUON
from jaxdip.processes.diagrams import cross_to_incoming
from jaxdip.processes.flavours import SignatureTable, compute_conserved_charges, find_coupling_ratio
from jaxdip.processes.fusion import FusionSearch, iter_searches
from jaxdip.processes.orders import WEIGHTED
from jaxdip.processes.spec import ProcessSpec
from jaxdip.processes.subprocess import Flavours, Subprocess

MAX_COLOURED, MAX_GLUONS = 9, 7
_MAX_FINAL_STATES = 2_000_000


def _iter_final_states(spec: ProcessSpec) -> Iterator[Flavours]:
    """Yield each unordered final state once, with its particles in the order of the slots."""
    positions = defaultdict(list)
    for position, key in enumerate(spec.outgoing_keys):
        positions[key].append(position)
    if (
        math.prod(math.comb(len(slot) + len(legs) - 1, len(legs)) for (slot, _), legs in positions.items())
        > _MAX_FINAL_STATES
    ):
        raise ProcessError(
            f"The multiparticles of a process give at most {_MAX_FINAL_STATES:,} final states."
        )
    order = list(itertools.chain(*positions.values()))
    sources = sorted(range(len(order)), key=order.__getitem__)
    polarisations = [helicities for (_, helicities), legs in positions.items() for _ in legs]
    choices = [
        itertools.combinations_with_replacement(slot, len(legs)) for (slot, _), legs in positions.items()
    ]
    seen = set()
    for choice in itertools.product(*choices):
        chosen = list(itertools.chain(*choice))
        if (state := tuple(sorted(zip(chosen, polarisations, strict=True)))) not in seen:
            seen.add(state)
            yield tuple(map(chosen.__getitem__, sources))


def list_candidates(spec: ProcessSpec, model: Model) -> list[tuple[Flavours, bool]]:
    """Return the assignments that conserve every additive quantum number, and whether each has a mirror image."""
    charges = compute_conserved_charges(model)
    final_states = defaultdict(list)
    for final in _iter_final_states(spec):
        final_states[round(sum(map(charges.__getitem__, final)), 6)].append(final)
    initial_states, candidates = list(itertools.product(*spec.beams)), []
    for initial in initial_states:
        mirrored = (
            initial != initial[::-1]
            and initial[::-1] in initial_states
            and spec.polarisations[0] == spec.polarisations[1]
        )
        # Of two mirror images, keep the one with a quark before a gluon before an antiquark.
        if mirrored and (initial[0] < 0, abs(initial[0])) > (initial[1] < 0, abs(initial[1])):
            continue
        for final in final_states[round(sum(map(charges.__getitem__, initial)), 6)]:
            colours = [model.get_particle(pdg).colour for pdg in initial + final]
            if len(colours) - colours.count(1) > MAX_COLOURED or colours.count(8) > MAX_GLUONS:
                raise ProcessError(
                    f"The process is beyond the limit of {MAX_COLOURED} coloured legs, {MAX_GLUONS} of them gluons."
                )
            candidates.append((initial + final, mirrored))
    return candidates


def _select_candidates(
    spec: ProcessSpec, model: Model, candidates: Sequence[tuple[Flavours, bool]]
) -> tuple[FusionSearch, list[tuple[Flavours, bool]]]:
    """Return a search, and the candidates that have diagrams in it: of lowest order, unless orders are given."""
    for search in iter_searches(model, spec.constraints, spec.filters, candidates[0][0], len(spec.beams)):
        weights = {}
        for candidate in candidates:
            for orders in search.list_diagram_orders(cross_to_incoming(model, candidate[0], len(spec.beams))):
                weights[candidate] = 0 if spec.constraints else search.unpack_orders(orders)[WEIGHTED]
        if weights:
            break
    lowest = min(weights.values(), default=0)
    return search, [candidate for candidate, weight in weights.items() if weight == lowest]


def _reorder_slots(spec: ProcessSpec, row: Flavours, keys: Sequence[Any]) -> Flavours:
    """Return `row` with the outgoing legs of each multiparticle sorted by `keys`."""
    result, incoming = list(row), len(spec.beams)
    for slot in set(spec.outgoing_keys):
        legs = [leg for leg, other in enumerate(spec.outgoing_keys, incoming) if other == slot]
        for leg, source in zip(legs, sorted(legs, key=keys.__getitem__), strict=True):
            result[leg] = row[source]
    return tuple(result)


def _iter_leg_orders(
    spec: ProcessSpec, table: SignatureTable, row: Flavours, mirrored: bool
) -> Iterator[Flavours]:
    """Yield the distinct permutations of `row` among legs of the same slot and kind, the likeliest match first."""
    incoming = len(spec.beams)
    can_swap_beams = mirrored and table.get_particle_id(row[0]) == table.get_particle_id(row[1])
    for beams in (row[:incoming], row[1::-1]) if can_swap_beams else (row[:incoming],):
        flavours = [*map(abs, beams), *sorted(map(abs, row))]
        keys = [(table.get_particle_id(pdg), flavours.index(abs(pdg))) for pdg in row]
        ordered, classes = _reorder_slots(spec, beams + row[incoming:], keys), defaultdict(list)
        for leg, slot in enumerate(spec.outgoing_keys, incoming):
            classes[slot, table.get_particle_id(ordered[leg])].append(leg)
        choices = (
            dict.fromkeys(itertools.permutations(ordered[leg] for leg in legs)) for legs in classes.values()
        )
        for choice in itertools.product(*choices):
            placed = dict(zip(itertools.chain(*classes.values()), itertools.chain(*choice), strict=True))
            yield tuple(placed.get(leg, pdg) for leg, pdg in enumerate(ordered))


def _describe_legs(model: Model, row: Flavours, incoming: int) -> Hashable:
    """Return what cuts and symmetry factors see of `row`: roles, identical particles and lepton pairs."""
    final, roles = row[incoming:], tuple(model.get_particle(pdg).role for pdg in row)
    leptons = [pdg for pdg, role in zip(final, roles[incoming:], strict=True) if role == "lepton"]
    return (
        roles,
        tuple(map(final.index, final)),
        tuple(first == -second for first in leptons for second in leptons),
    )


def _merge_proportional_classes(
    spec: ProcessSpec,
    table: SignatureTable,
    template: Subprocess,
    classes: list[tuple[float, list[Flavours]]],
) -> Iterator[Subprocess]:
    """Yield subprocesses like `template` for `classes` of rows, each with its |M|² in arbitrary common units."""
    # Gluons come first among the particles of a slot, and each quark precedes its antiquark.
    keys = [(pdg != GLUON, abs(pdg), -pdg) for pdg in classes[0][1][0]]
    pending = [
        (
            m2,
            table.list_couplings(
                cross_to_incoming(template.model, rows[0], template.incoming), template.incoming
            ),
            replace(template, flavours=tuple(_reorder_slots(spec, row, keys) for row in rows)),
        )
        for m2, rows in sorted(classes, key=lambda each: -each[0])
    ]
    while pending:
        (reference_m2, reference_couplings, reference), others = pending[0], pending[1:]
        factors, pending = dict.fromkeys(reference.flavours, "1"), []
        for m2, couplings, other in others:
            if ratio := find_coupling_ratio(
                template.model, couplings, reference_couplings, m2 / reference_m2
            ):
                factors |= dict.fromkeys(other.flavours, ratio)
            else:
                pending.append((m2, couplings, other))
        expressions = tuple(factors.values()) if len(pending) < len(others) else ()
        yield replace(reference, flavours=tuple(factors), flavour_factors=expressions)


def group_flavours(spec: ProcessSpec, model: Model, merge_proportional: bool) -> list[Subprocess]:
    """Return the subprocesses of `spec` without its decays, or none if it has no diagram."""
    if not (candidates := list_candidates(spec, model)):
        return []
    incoming, polarisations = len(spec.beams), spec.polarisations if any(spec.polarisations) else ()
    template = Subprocess((), incoming, False, model, spec.constraints, (), spec.filters, polarisations)
    search, candidates = _select_candidates(spec, model, candidates)
    if len(candidates) == 1 and all(len(slot) == 1 for slot in spec.outgoing):
        return [replace(template, flavours=(candidates[0][0],), mirrored=candidates[0][1])]
    decaying = {pdg for each in (spec, *spec.decays) if len(each.beams) == 1 for pdg in each.beams[0]}
    distinct = decaying.union(spec.filters.vetoed_s_channels)
    table = SignatureTable(search, distinct.union(map(model.get_antiparticle, distinct)))
    groups: dict[tuple[bool, Hashable], dict[float, list[Flavours]]] = {}
    for candidate, mirrored in candidates:
        tried = []
        for row in _iter_leg_orders(spec, table, candidate, mirrored):
            structure, factor, _ = table.compute_amplitude(cross_to_incoming(model, row, incoming), incoming)
            m2 = float(f"{abs(factor) ** 2:.11e}")
            key = (
                mirrored,
                (structure, _describe_legs(model, row, incoming), None if merge_proportional else m2),
            )
            tried.append((key, m2, row))
            if key in groups:
                break
        key, m2, row = tried[-1] if tried[-1][0] in groups else tried[0]
        if m2:
            groups.setdefault(key, {}).setdefault(m2, []).append(row)
    return [
        subprocess
        for (mirrored, _), classes in groups.items()
        for subprocess in _merge_proportional_classes(
            spec, table, replace(template, mirrored=mirrored), list(classes.items())
        )
    ]
