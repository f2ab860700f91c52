"""Colour flows (Maltoni, Paul, Stelzer and Willenbrock, hep-ph/0209271).

With all legs incoming, a gluon is a matrix, a quark a column and an antiquark a row. A flow records which
leg's right index meets which leg's left index. Generators are normalised to Tr(tᵃtᵇ) = δᵃᵇ.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

COLOURS = 3
type Links = frozenset[tuple[int, int]]


class Flow(NamedTuple):
    """Contracted index pairs, and the legs with an open left or right index. A U(1) gluon has neither."""

    links: Links
    left: int | None = None
    right: int | None = None

    @property
    def is_open(self) -> bool:
        return self.left is not None or self.right is not None


class DeltaProduct(NamedTuple):
    """One term of a vertex's colour structure.

    Attributes:
        links: the pairs of slots whose right and left index are contracted.
        abelian_slots: the octets whose U(1) part the term applies to.
        is_leading: whether the term arises without a factor -1/N from the Fierz identity.
    """

    links: tuple[tuple[int, int], ...]
    abelian_slots: frozenset[int]
    is_leading: bool


def make_external_flow(leg: int, colour: int) -> Flow:
    """Return the flow of an incoming leg in the representation `colour`."""
    return Flow(frozenset(), leg if colour in (3, 8) else None, leg if colour in (-3, 8) else None)


def iter_fused_flows(
    product: DeltaProduct, output_slot: int, inputs: Sequence[Sequence[Flow]]
) -> Iterator[tuple[tuple[int, ...], Flow]]:
    """Yield each choice of one flow for each input that `product` applies to, and the flow that they fuse into."""
    linked = set(itertools.chain(*product.links))
    slots = [slot for slot in range(len(inputs) + 1) if slot != output_slot]
    candidates = (
        [index for index, flow in enumerate(flows) if flow.is_open == (slot in linked)]
        for slot, flows in zip(slots, inputs, strict=True)
    )
    positions = {slot: position for position, slot in enumerate(slots)}
    inner = [(positions[a], positions[b]) for a, b in product.links if output_slot not in (a, b)]
    left = next((positions[b] for a, b in product.links if a == output_slot), None)
    right = next((positions[a] for a, b in product.links if b == output_slot), None)
    for choice in itertools.product(*candidates):
        flows: list[Any] = list(map(operator.getitem, inputs, choice))
        links = frozenset((flows[a].right, flows[b].left) for a, b in inner).union(
            *(flow.links for flow in flows)
        )
        yield (
            choice,
            Flow(
                links,
                None if left is None else flows[left].left,
                None if right is None else flows[right].right,
            ),
        )


def iter_closed_flows(
    first: Sequence[Flow], second: Sequence[Flow]
) -> Iterator[tuple[tuple[int, ...], Flow]]:
    """Yield the contraction of each pair of flows at the two ends of a propagator. U(1) pairs only with U(1)."""
    for (i, a), (j, b) in itertools.product(enumerate(first), enumerate(second)):
        if a.is_open == b.is_open:
            links = {
                (x.right, y.left) for x, y in ((a, b), (b, a)) if x.right is not None and y.left is not None
            }
            yield (i, j), Flow(a.links | b.links | links)


def _apply_fierz_term(links: dict[int, int], gluons: Sequence[int]) -> tuple[dict[int, int], float]:
    """Apply the -1/N term of the Fierz identity to each of `gluons`. Return the new links and the factor."""
    links, factor = dict(links), 1.0
    for gluon in gluons:
        before = next(leg for leg, after in links.items() if after == gluon)
        factor *= -1.0 if before == gluon else -1 / COLOURS
        links[before], links[gluon] = links[gluon], gluon
    return links, factor


def _count_cycles(permutations: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return the number of cycles of each permutation along the last axis."""
    identity = np.arange(permutations.shape[-1])
    minimum = np.minimum(identity, permutations)
    for _ in range(identity.size.bit_length()):
        minimum = np.minimum(minimum, np.take_along_axis(minimum, permutations, -1))
        permutations = np.take_along_axis(permutations, permutations, -1)
    return np.sum(minimum == identity, -1)


def compute_colour_matrix(flows: Sequence[Links], octets: Sequence[int]) -> NDArray[np.float64]:
    """Return the matrix of SU(3) colour sums of each flow times the conjugate of each other flow.

    `octets` lists the legs that are colour octets.
    """
    rights, lefts = (sorted(link[side] for link in flows[0]) for side in (0, 1))

    def to_permutation(links: dict[int, int]) -> tuple[int, ...]:
        return tuple(lefts.index(links[right]) for right in rights)

    known = {to_permutation(dict(flow)): index for index, flow in enumerate(flows)}
    entries = []
    for (index, flow), size in itertools.product(enumerate(flows), range(len(octets) + 1)):
        for chosen in itertools.combinations(octets, size):
            links, factor = _apply_fierz_term(dict(flow), chosen)
            entries.append((known.setdefault(to_permutation(links), len(known)), index, factor))
    projector = np.zeros((len(known), len(flows)))
    for row, column, factor in entries:
        projector[row, column] += factor
    permutations = np.array(list(known), np.intp).reshape(len(known), len(rights))
    overlap = [
        float(COLOURS) ** _count_cycles(np.argsort(each)[permutations]) for each in permutations[: len(flows)]
    ]
    return np.array(overlap) @ projector


def compute_colour_matrix_sqrt(flows: Sequence[Links], octets: Sequence[int]) -> NDArray[np.float64]:
    """Return R for which RᵀR is the colour matrix, so that the colour sum is a sum of squares."""
    values, vectors = np.linalg.eigh(compute_colour_matrix(flows, octets))
    kept = values > 1e-12 * values.max()
    return (vectors[:, kept] * np.sqrt(values[kept])).T


def assign_colour_tags(flow: Links, leg_count: int, incoming: int) -> NDArray[np.int32]:
    """Return the Les Houches colour and anticolour tags of a flow, [legs, 2]."""
    result = np.zeros((leg_count, 2), np.int32)
    for tag, (right, left) in enumerate(sorted(flow), start=501):
        result[left, int(left >= incoming)] = result[right, int(right < incoming)] = tag
    return result
