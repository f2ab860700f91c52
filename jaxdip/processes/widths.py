"""Which propagators of a subprocess have a width.

A width resums some higher-order terms, so it can spoil the cancellations that gauge invariance guarantees. Every
colourless propagator has its fixed width, with three modifications:

1. Charged propagators that differ by the emission of a real or nearly real photon must have the same complex mass for
   the photon's Ward identity to hold. Those that are connected in this way to an external leg therefore have no width.
2. For the same reason such a propagator, if it has a width, has the complex mass in its numerator too.
3. In multi-boson production and scattering, widths spoil the cancellation of terms that grow with the energy. There
   only the vector bosons that can resonate have a width, with those that a photon connects to them.

A coloured particle has a width only in a subprocess in which it can resonate. Unless it is also external, all its
propagators then have the complex mass, which keeps the gluon's Ward identity. Otherwise rule 1 applies to gluons too.
"""

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

from jaxdip.models.model import ZERO, Particle
from jaxdip.models.parameters import ModelPoint
from jaxdip.models.particles import GLUON, PHOTON
from jaxdip.processes.diagrams import Diagrams, Line, expand_mask
from jaxdip.processes.subprocess import Subprocess


class WidthScheme(NamedTuple):
    """Sets of propagators. Each is present in both directions.

    Attributes:
        with_width: the propagators that have a width.
        complex_numerator: the propagators whose numerator has the complex mass.
        unprotected_photons: leg masks of the nearly real photons that connect a resonance to an external leg of the
            same particle. No assignment of fixed widths keeps their Ward identities.
    """

    with_width: frozenset[Line]
    complex_numerator: frozenset[Line]
    unprotected_photons: frozenset[int]


def _list_particles(graph: Diagrams, mask: int) -> list[Particle]:
    return [graph.model.get_particle(pdg) for leg, pdg in enumerate(graph.legs) if mask >> leg & 1]


def _count_heavy(graph: Diagrams, mask: int) -> int:
    return sum(particle.role == "heavy" for particle in _list_particles(graph, mask))


def _count_electroweak_vertices(graph: Diagrams, line: Line) -> int:
    """Return the electroweak order of one diagram of `line`. Vertices with a gluon have none."""
    for fusion, parts in graph.lines[line][:1]:
        order = 0 if GLUON in fusion.vertex.particles else len(parts) - 1
        return order + sum(_count_electroweak_vertices(graph, part) for part in parts)
    return 0


def _is_conserved_current(graph: Diagrams, line: Line) -> bool:
    """Whether the vector `line` attaches directly to a massless fermion line, so that its term pᵘpᵛ/M² vanishes."""
    is_massless = not any(particle.massive for particle in _list_particles(graph, line.mask))
    is_vector = graph.model.get_particle(line.pdg).spin == 3
    return is_vector and is_massless and _count_electroweak_vertices(graph, line) == 1


def _can_resonate(graph: Diagrams, line: Line) -> bool:
    """Whether the legs of `line` are final particles that an on-shell `line.pdg` can decay to."""
    if line.mask % 2**graph.incoming or abs(graph.legs[0]) == abs(line.pdg):
        return False
    defaults = ModelPoint(graph.model)
    return bool(
        sum(defaults.mass(each.pdg) for each in _list_particles(graph, line.mask)) < defaults.mass(line.pdg)
    )


def _find_connected(graph: Diagrams, start: Iterable[Line], boson_masks: Collection[int]) -> frozenset[Line]:
    """Return `start` in both directions, and the lines that differ from it by emitting any number of these bosons."""
    connected, pending = set(), list(start)
    while pending:
        if (line := pending.pop()) in connected or line not in graph.lines:
            continue
        connected.add(line)
        pending.append(graph.reverse_line(line))
        particle = graph.model.get_particle(line.pdg)
        if particle.charge or particle.colour != 1:
            pending += [Line(line.mask | mask, line.pdg) for mask in boson_masks if not line.mask & mask]
    return frozenset(connected)


def list_unstable_lines(graph: Diagrams) -> frozenset[Line]:
    """Return the internal lines, in both directions, of the particles that have a width."""
    return frozenset(
        line
        for line in graph.lines
        if graph.model.get_particle(line.pdg).width != ZERO
        and 1 < line.mask.bit_count() < len(graph.legs) - 1
    )


def _assign_coloured_widths(graph: Diagrams, lines: frozenset[Line]) -> frozenset[Line]:
    external = [Line(1 << leg, pdg) for leg, pdg in enumerate(graph.legs)]
    real_bosons = [line.mask for line in external if line.pdg in (GLUON, PHOTON)]
    resonant = [line for line in lines if _can_resonate(graph, line)]
    internal_species = {abs(line.pdg) for line in resonant} - set(map(abs, graph.legs))
    radiating = _find_connected(graph, resonant, real_bosons) - _find_connected(graph, external, real_bosons)
    kept = radiating | _find_connected(graph, resonant, ())
    return frozenset(line for line in lines if abs(line.pdg) in internal_species or line in kept)


@lru_cache(maxsize=1024)
def assign_widths(graph: Diagrams) -> WidthScheme:
    """Return the width scheme of a subprocess's diagrams."""
    get_particle, initial_mask = graph.model.get_particle, 2**graph.incoming - 1
    unstable = list_unstable_lines(graph)
    internal = frozenset(line for line in unstable if get_particle(line.pdg).colour == 1)
    # A photon can be nearly real if its legs are light, and do not include the whole initial state.
    photons = [
        line.mask
        for line in graph.lines
        if line.pdg == PHOTON and ~line.mask & initial_mask and not _count_heavy(graph, line.mask)
    ]
    real_photons = [mask for mask in photons if mask.bit_count() == 1]
    species = {abs(line.pdg) for line in internal if get_particle(line.pdg).charge}
    external = [Line(1 << leg, pdg) for leg, pdg in enumerate(graph.legs) if abs(pdg) in species]
    resonant = _find_connected(graph, (line for line in internal if _can_resonate(graph, line)), photons)
    radiating = _find_connected(graph, external, photons)
    # Where the two sets overlap, the resonance needs its width, and the real photons keep their Ward identities.
    with_width = internal - (radiating - resonant) - _find_connected(graph, external, real_photons)
    electroweak_order = len(graph.legs) - 2 - min(graph.strong_powers, default=0)
    if _count_heavy(graph, -1) >= 2 and electroweak_order - len(real_photons) >= 3:
        with_width = frozenset(
            line for line in with_width if line in resonant or get_particle(line.pdg).spin != 3
        )

    def list_emitted_photons(line: Line) -> list[int]:
        directions = line, graph.reverse_line(line)
        return [
            mask
            for each in directions
            for mask in photons
            if not each.mask & mask and Line(each.mask | mask, each.pdg) in graph.lines
        ]

    complex_numerator = frozenset(
        line
        for line in with_width
        if get_particle(line.pdg).charge
        and list_emitted_photons(line)
        and not any(_is_conserved_current(graph, each) for each in (line, graph.reverse_line(line)))
    )
    conflicting = (line for line in radiating & resonant if line not in with_width)
    unprotected = {mask for line in conflicting for mask in list_emitted_photons(line)} - set(real_photons)
    coloured = _assign_coloured_widths(graph, unstable - internal)
    return WidthScheme(with_width | coloured, complex_numerator | coloured, frozenset(unprotected))


def _can_resonate_in_chain(subprocess: Subprocess, line: Line) -> bool:
    """Whether the s-channel `line` is heavier than its products at the lower ends of their mass windows."""
    assert subprocess.production is not None
    defaults, threshold = ModelPoint(subprocess.model), 0.0
    for pdg, mask in zip(subprocess.production.pdg, subprocess.production_masks, strict=True):
        if mask & line.mask:
            half_window = subprocess.breit_wigner_cutoff * defaults.width(pdg) if mask.bit_count() > 1 else 0
            threshold += max(float(defaults.mass(pdg) - half_window), 0.0)
    return bool(threshold < defaults.mass(line.pdg))


@lru_cache(maxsize=1024)
def assign_chain_widths(subprocess: Subprocess) -> WidthScheme:
    """Return the width scheme of any subprocess. Without a decay chain it is that of `assign_widths`.

    The production has the scheme of stable resonances. Every line in a decay has its width. So has an s-channel that
    can be on shell while a resonance among its products is not, and one that ends in a resonance of the same particle.
    """
    if subprocess.production is None:
        return assign_widths(subprocess.diagrams)
    graph, masks = subprocess.diagrams, subprocess.production_masks
    scheme = assign_widths(subprocess.production.diagrams)
    with_width, complex_numerator = (
        frozenset(Line(expand_mask(line.mask, masks), line.pdg) for line in lines) for lines in scheme[:2]
    )
    added = [
        line
        for line in list_unstable_lines(graph)
        for mask, pdg, _ in subprocess.resonances
        if not line.mask & ~mask
        or (
            not line.mask % 2**graph.incoming
            and line.mask & mask == mask
            and (abs(line.pdg) == abs(pdg) or _can_resonate_in_chain(subprocess, line))
        )
    ]
    photons = frozenset(expand_mask(mask, masks) for mask in scheme.unprotected_photons)
    return WidthScheme(with_width.union(added, map(graph.reverse_line, added)), complex_numerator, photons)


def list_vetoed_lines(subprocess: Subprocess) -> frozenset[Line]:
    """Return the s-channels that `$ X` removes inside their mass windows, in both directions."""
    lines = []
    for stage, masks in subprocess.list_stages() if subprocess.breit_wigner_cutoff else ():
        for line in stage.diagrams.propagators if stage.filters.vetoed_s_channels else ():
            reverse = stage.diagrams.reverse_line(line)
            if not line.mask % 2**stage.incoming and reverse.pdg in stage.filters.vetoed_s_channels:
                lines += [Line(expand_mask(mask, masks), pdg) for mask, pdg in (line, reverse)]
    return frozenset(lines)
