"""Which particles a set of incoming legs can fuse into at tree level, and through which vertices.

A subset of legs is a bit mask. The orders of a current are packed into one integer, so that adding them is cheap.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import combinations
from typing import Any

from jaxdip.models.model import Model, Vertex, VertexTerm
from jaxdip.processes.orders import (
    UNLIMITED,
    WEIGHTED,
    Constraints,
    compute_order,
    compute_order_limits,
    satisfies_constraints,
)
from jaxdip.processes.spec import Filters

_ORDER_BASE = 1 << 20
type State = tuple[int, int]  # the PDG number and the packed orders of a current
type Part = tuple[int, int, int]  # the leg mask of a current, then its state


@dataclass(frozen=True, eq=False)
class Fusion:
    """The terms of a vertex that have equal tracked orders, with one slot chosen for the outgoing current.

    Attributes:
        vertex: the vertex, with only those terms.
        output_slot: the index of the outgoing current among the vertex's particles.
        inputs: the incoming particle in each other slot.
        orders: the packed orders of the terms.
    """

    vertex: Vertex
    output_slot: int
    inputs: tuple[int, ...]
    orders: int

    @property
    def pdg(self) -> int:
        """The particle that the inputs fuse into."""
        return self.vertex.particles[self.output_slot]

    def sort_parts(self, parts: tuple[Part, ...]) -> tuple[Part, ...]:
        """Return `parts` in the order of `inputs`. A vertex is symmetric in its identical particles."""
        if len(parts) == 2:  # nearly every call
            return parts if parts[0][1] == self.inputs[0] else parts[::-1]
        remaining = list(parts)
        return tuple(
            remaining.pop(next(index for index, part in enumerate(remaining) if part[1] == pdg))
            for pdg in self.inputs
        )


class FusionSearch:
    """The currents of processes with `leg_count` legs, `incoming` of them incoming, under constraints and filters.

    Without constraints, each current keeps only its lowest WEIGHTED order, and the search skips diagrams whose
    WEIGHTED order exceeds `max_weighted`. Each required s-channel is counted like one more order.
    """

    def __init__(
        self,
        model: Model,
        constraints: Constraints,
        filters: Filters,
        leg_count: int,
        incoming: int,
        max_weighted: float,
    ) -> None:
        self._filters, self._leg_count, self._incoming = filters, leg_count, incoming
        self.tracks_beams = bool(filters.excluded_s_channels or filters.required_s_channels)
        self.get_increments = cache(self._compute_increments)
        self.model, self.constraints, self._is_minimal = model, constraints, not constraints
        limits: dict[str, float] = {
            name: float("inf") if limit == UNLIMITED else limit
            for name, limit in compute_order_limits(model, constraints).items()
        }
        limits = {f"s-channel {slot}": float("inf") for slot in filters.required_s_channels} | limits
        if self._is_minimal:
            limits[WEIGHTED] = max_weighted
        self._names = tuple(limits)
        vertices = [vertex for vertex in model.vertices if 3 <= len(vertex.particles) <= leg_count]
        orders = {
            term.coupling: [compute_order(model, term.coupling, name) for name in self._names]
            for vertex in vertices
            for term in vertex.terms
        }
        # Every tree has Σ (vertex legs - 2) = leg_count - 2. Subtracting a multiple of that sum makes each order
        # non-negative at every vertex, so that a current whose order exceeds the limit can be dropped.
        rates = [
            min(
                (
                    orders[term.coupling][index] // (len(legs) - 2)
                    for legs, terms in vertices
                    for term in terms
                ),
                default=0,
            )
            for index in range(len(limits))
        ]
        self._offsets = [rate * (leg_count - 2) for rate in rates]
        self._limits = list(limits.values())
        self.is_allowed = cache(self._is_within_limits)
        self._codes = {pdg: 1 << 4 * index for index, pdg in enumerate(model.particles)}
        self._fusions: dict[int, list[Fusion]] = defaultdict(list)
        # For the code of a multiset of particles: the largest number of further inputs of a vertex that has them.
        self._missing_counts: dict[int, int] = {}
        self._beam_shift = 4 * len(model.particles) * self.tracks_beams
        self._states: dict[int, tuple[State, ...]] = {0: ()}
        self._states |= {
            code << shift: ((pdg, 0),) for pdg, code in self._codes.items() for shift in (0, self._beam_shift)
        }
        for particles, terms in vertices:
            terms_by_orders: dict[int, list[VertexTerm]] = defaultdict(list)
            for term in terms:
                packed = sum(
                    (order - rate * (len(particles) - 2)) * _ORDER_BASE**index
                    for index, (order, rate) in enumerate(zip(orders[term.coupling], rates, strict=True))
                )
                terms_by_orders[packed].append(term)
            for packed in filter(self.is_allowed, terms_by_orders):
                self._add_vertex(Vertex(particles, tuple(terms_by_orders[packed])), packed)

    def _add_vertex(self, vertex: Vertex, orders: int) -> None:
        incoming = tuple(map(self.model.get_antiparticle, vertex.particles))
        for slot in {pdg: slot for slot, pdg in enumerate(incoming)}.values():
            inputs = incoming[:slot] + incoming[slot + 1 :]
            codes = [self._codes[pdg] for pdg in inputs]
            self._fusions[sum(codes)].append(Fusion(vertex, slot, inputs, orders))
            for size in range(1, len(codes)):
                for code in map(sum, combinations(codes, size)):
                    self._missing_counts[code] = max(self._missing_counts.get(code, 0), len(codes) - size)

    def unpack_orders(self, packed: int) -> dict[str, int]:
        """Return the tracked orders of a whole diagram."""
        return {
            name: packed // _ORDER_BASE**index % _ORDER_BASE + offset
            for index, (name, offset) in enumerate(zip(self._names, self._offsets, strict=True))
        }

    def _is_within_limits(self, packed: int) -> bool:
        orders = self.unpack_orders(packed).values()
        return all(order <= limit for order, limit in zip(orders, self._limits, strict=True))

    def _compute_increments(self, size: int, beam_count: int) -> dict[int, int | None]:
        """For a current of `size` legs, `beam_count` of them incoming: what each particle adds to the packed orders.

        It is None for a particle that the filters exclude. A particle that is not listed adds nothing.
        """
        if not 1 < size < self._leg_count - 1:
            return {}
        increments: dict[int, Any] = defaultdict(int)
        if beam_count in (0, self._incoming):
            orient = (lambda pdg: pdg) if beam_count else self.model.get_antiparticle
            for index, slot in enumerate(self._filters.required_s_channels):
                for pdg in slot:
                    increments[orient(pdg)] += _ORDER_BASE**index
            increments |= dict.fromkeys(map(orient, self._filters.excluded_s_channels))
        return {**increments, **dict.fromkeys(self._filters.excluded)}

    def list_splittings(
        self, states: Sequence[Sequence[State]], mask: int, beam_count: int
    ) -> list[tuple[State, Fusion, tuple[Part, ...]]]:
        """Return each way to fuse a partition of `mask` at one vertex, given the `states` of its proper subsets.

        The first `beam_count` legs are incoming.
        """
        codes, fusions, missing_counts, result = self._codes, self._fusions, self._missing_counts, []

        def extend(rest: int, code: int, orders: int, parts: tuple[Part, ...]) -> None:
            lowest = rest & -rest
            others = subset = rest ^ lowest
            while subset:
                subset = (subset - 1) & others
                first = lowest | subset
                for pdg, first_orders in states[first]:
                    if not (missing_count := missing_counts.get(first_code := code + codes[pdg])):
                        continue
                    if not states[last := rest ^ first] and missing_count == 1:
                        continue
                    chosen = (*parts, (first, pdg, first_orders))
                    for last_pdg, last_orders in states[last]:
                        for fusion in fusions.get(first_code + codes[last_pdg], ()):
                            if self.is_allowed(total := orders + first_orders + last_orders + fusion.orders):
                                result.append(
                                    ((fusion.pdg, total), fusion, (*chosen, (last, last_pdg, last_orders)))
                                )
                    if missing_count > 1 and last & (last - 1):
                        extend(last, first_code, orders + first_orders, chosen)

        extend(mask, 0, 0, ())
        increments = self.get_increments(mask.bit_count(), (mask % 2**beam_count).bit_count())
        if not increments:
            return result
        return [
            ((pdg, orders + increment), fusion, parts)
            for (pdg, orders), fusion, parts in result
            if (increment := increments.get(pdg, 0)) is not None
        ]

    def _keep_lowest_orders(self, states: Iterator[State]) -> tuple[State, ...]:
        ordered = sorted(set(states))
        if not self._is_minimal:
            return tuple(ordered)
        # WEIGHTED is the most significant digit, so the first state with given other orders is the lowest.
        lowest: dict[State, State] = {}
        for pdg, orders in ordered:
            lowest.setdefault((pdg, orders % _ORDER_BASE ** (len(self._names) - 1)), (pdg, orders))
        return tuple(lowest.values())

    def _encode_legs(self, legs: Sequence[int], beam_count: int) -> list[int]:
        return [self._codes[pdg] << self._beam_shift * (leg < beam_count) for leg, pdg in enumerate(legs)]

    def tabulate_states(
        self, legs: Sequence[int], beam_count: int, include_all_legs: bool = True
    ) -> list[tuple[State, ...]]:
        """Return the states of each subset of `legs`. They depend only on its multiset of particles."""
        codes, known = [0], self._states
        for leg_code in self._encode_legs(legs, beam_count):
            codes += [code + leg_code for code in codes]
        states: list[tuple[State, ...]] = []
        for mask, code in enumerate(codes if include_all_legs else codes[:-1]):
            if code not in known:
                known[code] = self._keep_lowest_orders(
                    each[0] for each in self.list_splittings(states, mask, beam_count)
                )
            states.append(known[code])
        return states

    def list_diagram_orders(self, legs: Sequence[int]) -> list[int]:
        """Return the packed orders of the diagrams with these incoming legs that contribute to |M|²."""
        code, root = (
            sum(self._encode_legs(legs[1:], self._incoming - 1)),
            self.model.get_antiparticle(legs[0]),
        )
        states = (
            self._states[code]
            if code in self._states
            else self.tabulate_states(legs[1:], self._incoming - 1)[-1]
        )
        found = {packed: self.unpack_orders(packed) for pdg, packed in states if pdg == root}
        required = self._names[: len(self._filters.required_s_channels)]
        found = {packed: orders for packed, orders in found.items() if all(map(orders.get, required))}
        if self._is_minimal:
            lowest = min((orders[WEIGHTED] for orders in found.values()), default=0)
            return [packed for packed, orders in found.items() if orders[WEIGHTED] == lowest]
        found = {
            key: orders for key, orders in found.items() if satisfies_constraints(self.constraints, orders)
        }
        return [
            packed
            for packed, orders in found.items()
            if any(satisfies_constraints(self.constraints, orders, other) for other in found.values())
        ]


_get_search = lru_cache(maxsize=32)(FusionSearch)


def iter_searches(
    model: Model, constraints: Constraints, filters: Filters, legs: Sequence[int], incoming: int
) -> Iterator[FusionSearch]:
    """Yield searches of growing cost. The first one that finds a diagram with these legs finds all of them."""
    if not constraints:
        # Most processes have one electroweak order, of weight 2, for each colourless leg, and are otherwise QCD.
        colourless_count = sum(model.get_particle(pdg).colour == 1 for pdg in legs)
        yield _get_search(
            model, (), filters, len(legs), incoming, len(legs) - 2 + min(colourless_count, len(legs) - 2)
        )
    yield _get_search(model, constraints, filters, len(legs), incoming, float("inf"))
