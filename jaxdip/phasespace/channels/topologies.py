"""The tree topologies that a subprocess's propagators allow, and the selection of channels among them.

A unit is a final leg, or a group of final legs that a map treats as one particle. A set of units is a bit mask, and a
topology is the set of its composite nodes. This module runs at set-up, and is never traced.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxdip.phasespace.tables import Partition
from jaxdip.processes.subprocesses import Subprocess


@dataclass(frozen=True)
class Stage(Subprocess):
    """The production or one decay of a chain, as the maps see it.

    Attributes:
        min_masses: (leg, minimum mass in GeV) for each outgoing leg that the chain decays.
    """

    min_masses: tuple[tuple[int, float], ...] = ()

    @cached_property
    def identical_leg_ids(self) -> tuple[int, ...]:
        """The labels of `Subprocess`, except that a leg that decays is identical to no other."""
        decaying = dict(self.min_masses)
        keys = [
            leg if leg < self.incoming or leg in decaying else key
            for leg, key in enumerate(zip(self.pdg, self.helicities, strict=True))
        ]
        return tuple(map(keys.index, keys))


class Node(NamedTuple):
    """A composite of the units in the masks `first` and `second`. The `tag` is defined by the caller."""

    first: int
    second: int
    tag: Any = None

    @property
    def mask(self) -> int:
        return self.first | self.second


type Topology = frozenset[Node]


class Forest(NamedTuple):
    """Disjoint trees that cover a set of units, with the product of their nodes' scores."""

    roots: tuple[int, ...]
    nodes: Topology
    score: float


def list_set_bits(mask: int) -> list[int]:
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]


def join_masks(a: int, b: int, tag: Any = None) -> Node:
    return Node(min(a, b), max(a, b), tag)


class PropagatorGraph:
    """The propagators of a subprocess that separate whole `units`, each of which is a tuple of final legs.

    Attributes:
        full_mask: the mask of all units.
        unit_pdgs: each unit's PDG code, or 0 for a unit of several legs.
        lines: the |PDG codes| of the s-channel propagators, by the mask of their decay products.
        splittings: the two-body splittings of those propagators, by the same mask.
        exchanges: the |PDG codes| of the t-channel propagators, by the mask of the units on the side of beam 0.
        has_contact_vertex: whether one vertex joins both beams to two or more sets that cover the units.
    """

    def __init__(self, subprocess: Subprocess, units: Sequence[Sequence[int]]) -> None:
        self.full_mask = 2 ** len(units) - 1
        self.unit_pdgs = [subprocess.pdg[unit[0]] if len(unit) == 1 else 0 for unit in units]
        self._identical_ids = [
            subprocess.identical_leg_ids[unit[0]] if len(unit) == 1 else -1 for unit in units
        ]
        self.has_contact_vertex = False
        unit_masks = [sum(1 << leg for leg in unit) for unit in units]
        unit_masks_by_leg_mask = {
            sum(unit_masks[k] for k in list_set_bits(mask)): mask for mask in range(self.full_mask + 1)
        }
        self.lines: dict[int, set[int]] = defaultdict(set)
        self.splittings: dict[int, set[Node]] = defaultdict(set)
        self.exchanges: dict[int, set[int]] = {}
        for line, line_splittings in subprocess.diagrams.rooted_splittings.items():
            if line.mask in unit_masks_by_leg_mask:
                mask = unit_masks_by_leg_mask[line.mask]
                self.lines[mask].add(abs(line.pdg))
                daughters = [
                    [unit_masks_by_leg_mask[part.mask] for part in parts]
                    for _, parts in line_splittings
                    if all(part.mask in unit_masks_by_leg_mask for part in parts)
                ]
                # A line that decays through contact vertices alone is split into two-body steps.
                for masks in [each for each in daughters if len(each) == 2] or daughters:
                    for k in range(1, len(masks)):
                        self.splittings[sum(masks[: k + 1])].add(join_masks(sum(masks[:k]), masks[k]))
            elif subprocess.incoming == 2 and line.mask & 2:
                side = unit_masks_by_leg_mask.get(~line.mask & sum(unit_masks), 0)
                self.exchanges.setdefault(side, set()).add(abs(line.pdg))
                self.has_contact_vertex |= line.mask == sum(unit_masks) | 2 and any(
                    len(parts) > 2 and any(part.mask == 2 for part in parts) for _, parts in line_splittings
                )

    def list_forests(
        self, estimate_node_score: Callable[[Node], float], min_score: float = 0.0
    ) -> list[Forest]:
        """Return every cover of the units by s-channel trees whose score exceeds `min_score`."""

        @cache
        def list_trees(mask: int) -> list[Forest]:
            if mask.bit_count() == 1:
                return [Forest((mask,), frozenset(), 1.0)]
            combined = (
                Forest((mask,), a.nodes | b.nodes | {node}, a.score * b.score * estimate_node_score(node))
                for node in sorted(self.splittings[mask])
                for a, b in itertools.product(list_trees(node.first), list_trees(node.second))
            )
            return [tree for tree in combined if tree.score > min_score]

        @cache
        def list_covers(mask: int) -> list[Forest]:
            if not mask:
                return [Forest((), frozenset(), 1.0)]
            first_roots = (
                first_root
                for first_root in range(1, mask + 1)
                if first_root & mask == first_root and first_root & mask & -mask
            )
            return [
                Forest(a.roots + b.roots, a.nodes | b.nodes, a.score * b.score)
                for first_root in first_roots
                for a, b in itertools.product(list_trees(first_root), list_covers(mask ^ first_root))
                if a.score * b.score > min_score
            ]

        return list_covers(self.full_mask)

    def find_ladder_order(self, roots: tuple[int, ...], detached: int = 0) -> tuple[int, ...] | None:
        """Return an order in which t-channel propagators connect `roots` from beam 0 to beam 1, or None."""
        if len(roots) == 1 or (len(roots) == 2 and not detached):
            return roots
        for k, root in enumerate(roots):
            if detached | root in self.exchanges and (
                rest := self.find_ladder_order(roots[:k] + roots[k + 1 :], detached | root)
            ):
                return (root, *rest)
        return None

    def iter_ladder_trees(
        self, roots: tuple[int, ...], beams: tuple[int, ...] = (0, 1), detached: int = 0
    ) -> Iterator[dict[Node, int]]:
        """Yield each sequence of nodes that splits `roots` off the two ends of a t-channel ladder alternately.

        The ends alternate because the next helicity axis is close to the beam only after a forward splitting.
        Each node is mapped to its key in `exchanges`. The next root is split off towards one of
        `beams`, and `detached` holds the units already split off towards beam 0.
        """
        if len(roots) == 1:
            yield {}
            return
        for root, beam in itertools.product(roots, beams):
            rest = tuple(other for other in roots if other != root)
            if (exchange := detached | (sum(rest) if beam else root)) in self.exchanges:
                for nodes in self.iter_ladder_trees(rest, (1 - beam,), detached if beam else exchange):
                    yield {join_masks(root, sum(rest)): exchange, **nodes}

    def iter_permutations(self) -> Iterator[list[int]]:
        """Yield, for each permutation of identical units, the list of the images of all masks."""
        groups = defaultdict(list)
        for unit, label in enumerate(self._identical_ids):
            groups[label].append(unit)
        sources = list(itertools.chain(*groups.values()))
        for orders in itertools.product(*map(itertools.permutations, groups.values())):
            images = [0]
            for _, target in sorted(zip(sources, itertools.chain(*orders), strict=True)):
                images += [image | 1 << target for image in images]
            yield images


class ChannelSelection(NamedTuple):
    channels: list[Topology]
    nodes: list[Node]  # one for each factor of the partition
    partition: Partition


def select_channels(
    graph: PropagatorGraph,
    candidates: Iterable[tuple[Topology, float, float]],
    *,
    max_channels: int,
    max_terms: int,
    symmetric: bool,
    list_peaks: Callable[[Topology], set[Any]] = lambda topology: set(),
    permute_tag: Callable[[Any, list[int]], Any] = lambda tag, image: tag,
) -> ChannelSelection:
    """Select the `candidates` (topology, score, prior) with the highest scores, as at most `max_channels` channels.

    If `symmetric`, one channel represents all its images under permutations of identical units. The partition has at
    most `max_terms` terms, unless the first channel alone has more images. Both limits are exceeded where that is
    needed to give each peak of `list_peaks` a channel, since no other map would find a narrow one. `permute_tag`
    returns a node's tag under the permutation that has the given images of all masks.
    """
    permutations = list(itertools.islice(graph.iter_permutations(), None if symmetric else 1))
    orbits: list[tuple[float, float, list[Topology]]] = []
    seen: set[Topology] = set()
    for topology, score, prior in candidates:
        if topology not in seen:
            permuted = (
                frozenset(
                    join_masks(image[node.first], image[node.second], permute_tag(node.tag, image))
                    for node in topology
                )
                for image in permutations
            )
            orbit = list(dict.fromkeys(permuted))
            seen.update(orbit)
            orbits.append((score * len(orbit), prior, orbit))
    orbits.sort(key=lambda each: -each[0])
    min_score = 1e-3 * math.fsum(score for score, _, _ in orbits if score < math.inf)
    selected = orbits[:1]
    for score, prior, orbit in orbits[1:]:
        if (
            score > min_score
            and len(selected) < max_channels
            and len(orbit) + sum(len(k[2]) for k in selected) <= max_terms
        ):
            selected.append((score, prior, orbit))
    covered = {peak for _, _, orbit in selected for image in orbit for peak in list_peaks(image)}
    for score, prior, orbit in orbits:
        if not list_peaks(orbit[0]) <= covered:
            selected.append((score, prior, orbit))
            covered.update(*map(list_peaks, orbit))
    rows = [(orbit[0], prior) for _, prior, orbit in selected]
    rows += [(image, prior) for _, prior, orbit in selected for image in orbit[1:]]
    nodes = sorted({node for topology, _ in rows for node in topology}, key=repr)
    factor_indices = {node: k + 1 for k, node in enumerate(nodes)}
    factors = np.zeros((len(rows), max(1, *(len(topology) for topology, _ in rows))), np.int32)
    for row, (topology, _) in zip(factors, rows, strict=True):
        row[: len(topology)] = sorted(factor_indices[node] for node in topology)
    images = np.array([len(orbit) for _, _, orbit in selected], float)
    partition = Partition(factors, np.array([prior for _, prior in rows]), images)
    return ChannelSelection([orbit[0] for _, _, orbit in selected], nodes, partition)
