"""The tree diagrams of a subprocess, represented as a Berends-Giele recursion over subsets of legs.

All legs count as incoming, so an outgoing particle appears as its antiparticle. A subset is a bit mask.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from jaxdip.models.model import Model
from jaxdip.processes.fusion import Fusion, Part, iter_searches
from jaxdip.processes.orders import Constraints, compute_strong_power
from jaxdip.processes.spec import Filters

_NO_FILTERS = Filters()


class Line(NamedTuple):
    """An off-shell current: the particle `pdg` that the legs in `mask` fuse into."""

    mask: int
    pdg: int


class Splitting(NamedTuple):
    """One term of a line's recursion: the vertex, and the lines `parts` in the order of its inputs."""

    fusion: Fusion
    parts: tuple[Line, ...]


@dataclass(frozen=True, eq=False)
class Diagrams:
    """All diagrams of a subprocess.

    Attributes:
        model: the model that they belong to.
        legs: the external particles, all incoming.
        incoming: the number of legs that are physically incoming.
        currents: every line of every diagram in both directions, split by its packed orders, with its splittings.
            The lines inside the decays of a chain have only the direction that leads away from leg 0.
        orders: the tracked orders of the diagrams, by their packed value. It is empty if there is no diagram.
        increments: what a line adds to the packed orders. They are in the orders of both of its directions.
    """

    model: Model
    legs: tuple[int, ...]
    incoming: int
    currents: dict[Part, list[tuple[Fusion, tuple[Part, ...]]]]
    orders: dict[int, dict[str, int]]
    increments: dict[Line, int]

    @cached_property
    def lines(self) -> dict[Line, list[Splitting]]:
        """Every line of every diagram in both directions, with its splittings, whatever their orders."""
        lines: dict[Line, dict[Splitting, None]] = defaultdict(dict)
        get_line = cache(lambda current: Line(*current[:2]))
        for current, splittings in self.currents.items():
            lines[get_line(current)] |= {
                Splitting(fusion, tuple(map(get_line, parts))): None for fusion, parts in splittings
            }
        return {line: list(splittings) for line, splittings in lines.items()}

    @property
    def rooted_splittings(self) -> dict[Line, list[Splitting]]:
        """The recursion rooted at leg 0: the splittings of each line that does not contain that leg."""
        return {line: terms for line, terms in self.lines.items() if not line.mask & 1}

    @property
    def propagators(self) -> tuple[Line, ...]:
        """The internal lines, each in the direction whose mask does not contain leg 0.

        A line is s-channel if its mask contains outgoing legs only. The particle that decays into those legs is then
        the antiparticle of `line.pdg`.
        """
        return tuple(
            line for line in self.rooted_splittings if 1 < line.mask.bit_count() < len(self.legs) - 1
        )

    @cached_property
    def couplings(self) -> frozenset[str]:
        """The names of the couplings that the diagrams use."""
        fusions = {fusion for splittings in self.currents.values() for fusion, _ in splittings}
        return frozenset(term.coupling for fusion in fusions for term in fusion.vertex.terms)

    @cached_property
    def strong_powers(self) -> frozenset[int]:
        """The powers of g_s that occur in the diagrams."""

        @cache
        def list_vertex_powers(fusion: Fusion) -> set[int]:
            return {compute_strong_power(self.model, term.coupling) for term in fusion.vertex.terms}

        @cache
        def list_current_powers(current: Part) -> set[int]:
            result = set()
            for fusion, parts in self.currents[current]:
                powers = list_vertex_powers(fusion)
                for part in parts:
                    powers = {first + second for first in powers for second in list_current_powers(part)}
                result |= powers
            return result or {0}

        return frozenset(power for root in self.roots for power in list_current_powers(root))

    @property
    def roots(self) -> list[Part]:
        """The currents of all legs except leg 0."""
        return [(*self.reverse_line(Line(1, self.legs[0])), orders) for orders in self.orders]

    def count_diagrams(self) -> int:
        """Return the number of Feynman diagrams. A vertex counts once for each set of its tracked orders."""

        @cache
        def count_trees(current: Part) -> int:
            return sum(math.prod(map(count_trees, parts)) for _, parts in self.currents[current]) or 1

        return sum(map(count_trees, self.roots))

    def reverse_line(self, line: Line) -> Line:
        """Return the same propagator in the opposite direction: the antiparticle, from the other legs."""
        return Line(line.mask ^ (2 ** len(self.legs) - 1), self.model.get_antiparticle(line.pdg))


def cross_to_incoming(model: Model, pdg: tuple[int, ...], incoming: int) -> tuple[int, ...]:
    """Return `pdg` with each leg after the first `incoming` ones replaced by its antiparticle."""
    return (*pdg[:incoming], *map(model.get_antiparticle, pdg[incoming:]))


@lru_cache(maxsize=1024)
def build_diagrams(
    model: Model,
    pdg: tuple[int, ...],
    incoming: int,
    constraints: Constraints = (),
    filters: Filters = _NO_FILTERS,
) -> Diagrams:
    """Return the diagrams of the subprocess whose legs are `pdg`, the first `incoming` of them incoming."""
    legs, full_mask = cross_to_incoming(model, pdg, incoming), 2 ** len(pdg) - 1
    for search in iter_searches(model, constraints, filters, legs, incoming):
        if totals := search.list_diagram_orders(legs):
            break
    states = search.tabulate_states(legs, incoming, include_all_legs=False)
    currents: dict[Part, list[tuple[Fusion, tuple[Part, ...]]]] = {}
    increments: dict[Line, int] = defaultdict(int)
    for mask in range(1, full_mask):
        for particle, increment in search.get_increments(
            mask.bit_count(), (mask % 2**incoming).bit_count()
        ).items():
            increments[Line(mask, particle)] = increment or 0
        used: dict[tuple[int, int], list[tuple[Fusion, tuple[Part, ...]]]] = {
            (particle, orders): []
            for particle, orders in states[mask]
            for total in totals
            if (model.get_antiparticle(particle), total - orders + increments.get(Line(mask, particle), 0))
            in states[full_mask ^ mask]
        }
        for state, fusion, parts in search.list_splittings(states, mask, incoming) if used else ():
            if state in used:
                used[state].append((fusion, fusion.sort_parts(parts)))
        currents |= {(mask, *state): splittings for state, splittings in used.items()}
    orders = {total: search.unpack_orders(total) for total in totals}
    return Diagrams(
        model, legs, incoming, currents, orders, {line: each for line, each in increments.items() if each}
    )


@lru_cache(maxsize=1 << 16)
def expand_mask(mask: int, leg_masks: tuple[int, ...]) -> int:
    """Return the union of the entries of `leg_masks` whose indices are in `mask`."""
    return sum(each for leg, each in enumerate(leg_masks) if mask >> leg & 1)


@lru_cache(maxsize=1024)
def attach_decays(
    production: Diagrams, decays: tuple[Diagrams | None, ...], leg_masks: tuple[int, ...]
) -> Diagrams:
    """Return the diagrams in which each leg of `production` decays as in `decays`, to the legs in `leg_masks`."""
    currents: dict[Part, list[tuple[Fusion, tuple[Part, ...]]]] = defaultdict(list)

    def add_current(graph: Diagrams, source: Part, target: Part, masks: tuple[int, ...]) -> None:
        currents[target] += [
            (fusion, tuple([(expand_mask(mask, masks), pdg, orders) for mask, pdg, orders in parts]))
            for fusion, parts in graph.currents[source]
        ]

    for part in production.currents:
        add_current(production, part, (expand_mask(part[0], leg_masks), *part[1:]), leg_masks)
    legs: list[int] = []
    for pdg, decay in zip(production.legs, decays, strict=True):
        masks = (0, *(1 << leg for leg in range(len(legs), len(legs) + len(decay.legs) - 1))) if decay else ()
        legs += decay.legs[1:] if decay else [pdg]
        for part in decay.currents if decay else ():
            if decay and not part[0] & 1:
                # To the production the parent is a leg, and so has no orders.
                orders = 0 if part in decay.roots else part[2]
                add_current(decay, part, (expand_mask(part[0], masks), part[1], orders), masks)
    increments = {
        Line(expand_mask(mask, leg_masks), pdg): each for (mask, pdg), each in production.increments.items()
    }
    return Diagrams(
        production.model, tuple(legs), production.incoming, dict(currents), production.orders, increments
    )
