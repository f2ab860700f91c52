"""The channel tables for `decays`. A channel is a binary tree of two-body decays. This module runs at set-up."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from jaxdip.models.model import Model
from jaxdip.models.parameters import ParameterPoint
from jaxdip.phasespace.channels.topologies import (
    Forest,
    Node,
    PropagatorGraph,
    Stage,
    Topology,
    join_masks,
    list_set_bits,
    select_channels,
)
from jaxdip.phasespace.tables import Partition, Table
from jaxdip.processes.subprocesses import Subprocess

# The mass density of a node: 1/(s - m²), a Breit-Wigner, a Breit-Wigner with a photon pole, or a broad threshold.
# LADDER is a power law too, for a node whose decay angle follows a t-channel propagator between lepton beams.
# FUSION replaces it in vector-boson fusion, and between partons. Its polar axis is the momentum that enters the node
# from beam 0.
POWER_LAW, BREIT_WIGNER, BREIT_WIGNER_AND_PHOTON, THRESHOLD, LADDER, FUSION = range(6)
# Above this many bits, the partition's row holds a LADDER node's first daughter, or a FUSION node's `exchange_mask`.
MASK_BITS = 8
HEAVY_EXCHANGE_MASS = 10.0  # GeV; a lighter t-channel propagator is mapped like a massless one
MAX_CHANNELS, MAX_TERMS = 48, 720
NARROW_WIDTH = 0.02  # the Γ/M below which a Breit-Wigner map samples too few points off its peak
_EXCHANGE_PRIOR = 10.0  # between partons, the partition has no factor for the peak of a t-channel propagator


class NodeTag(NamedTuple):
    """The mass density of one node.

    Attributes:
        shape: one of the constants above.
        pdg: the s-channel propagator, or for a LADDER or FUSION node the exchanged one. It is 0 if there is none,
            and for a massless exchange.
        sampled_first: whether this is the one of two sibling resonances whose mass is sampled first.
        inner: the sum of the masses of the resonances among its descendants, in GeV.
        exchange_mask: for a FUSION node, the legs on the side of beam 0 of its t-channel propagator.
    """

    shape: int
    pdg: int = 0
    sampled_first: bool = False
    inner: float = 0.0
    exchange_mask: int = 0


class NodeTable(NamedTuple):
    """The tags of several nodes, as columns.

    Attributes:
        mask: the node's legs.
        mass_index: the index of the propagator's mass in `Model.mass_table`.
        resonance_mass: fixed at set-up, so it serves only as a scale and never as a bound.
    """

    mask: Table
    shape: Table
    mass_index: Table
    resonance_mass: Table
    sampled_first: Table


class DecayChannels(NamedTuple):
    """One row for each channel and one column for each decay, with mothers before their daughters.

    Attributes:
        lines: the mass density of each decaying node.
        first: the leg mask of the first daughter.
        second: the leg mask of the second daughter.
        relatives: the indices of the mother, the sibling and both daughters, among the decays followed by the legs.
        soft: whether the first daughter's angle peaks at cos θ = -1, and whether it peaks at cos θ = +1.
        factors: one row for each factor of `partition`.
        partition: the channels' partition of unity.
    """

    lines: NodeTable
    first: Table
    second: Table
    relatives: Table
    angular_peaks: Table
    factors: NodeTable
    partition: Partition


class _Spectrum:
    """The masses and widths of a parameter point as floats, each evaluated once."""

    def __init__(self, point: ParameterPoint, subprocess: Subprocess) -> None:
        self.model = point.model
        min_masses = subprocess.min_masses if isinstance(subprocess, Stage) else ()
        self._min_masses = {subprocess.pdg[leg]: mass for leg, mass in min_masses}
        self.get_mass = cache(lambda pdg: float(point.mass(pdg)))
        self.get_width = cache(lambda pdg: float(point.width(pdg)))

    def is_narrow(self, pdg: int) -> bool:
        return self.get_width(pdg) < NARROW_WIDTH * self.get_mass(pdg)

    def is_massless_vector(self, pdg: int) -> bool:
        return self.model.get_particle(pdg).spin == 3 and not self.get_mass(pdg)

    def list_resonances(self, pdgs: Iterable[int], products: Sequence[int]) -> list[int]:
        """Return those of `pdgs` that can decay on shell to `products`, with one for each distinct peak."""
        threshold = sum(self._min_masses.get(pdg, self.get_mass(pdg)) for pdg in products)
        peaks = {
            (self.get_mass(pdg), self.get_width(pdg)): pdg
            for pdg in sorted(pdgs, key=self.model.get_mass_index)
            if self.get_mass(pdg) > threshold and self.get_width(pdg) > 0
        }
        return list(peaks.values())


def find_resonant_legs(subprocess: Subprocess, model: ParameterPoint) -> set[int]:
    """Return the decay products of all resonances that have a coloured one."""
    spectrum, particles, result = _Spectrum(model, subprocess), subprocess.particles, set()
    for line in subprocess.diagrams.propagators:
        legs = list_set_bits(line.mask)
        is_coloured = legs[0] >= subprocess.incoming and any(particles[leg].colour != 1 for leg in legs)
        if is_coloured and spectrum.list_resonances([abs(line.pdg)], [subprocess.pdg[leg] for leg in legs]):
            result.update(legs)
    return result


def _list_peaks(tree: Iterable[Node]) -> set[tuple[int, int]]:
    """Return the mask and the PDG number of each resonant node."""
    return {
        (node.mask, node.tag.pdg)
        for node in tree
        if node.tag.shape in (BREIT_WIGNER, BREIT_WIGNER_AND_PHOTON)
    }


def _list_outer_resonances(nodes: Sequence[Node], mask: int) -> list[Node]:
    """Return the resonant nodes strictly inside `mask` that no other such node contains."""
    inside = [
        n
        for n in nodes
        if n.mask & mask == n.mask != mask and n.tag.shape in (BREIT_WIGNER, BREIT_WIGNER_AND_PHOTON)
    ]
    return [n for n in inside if not any(n.mask & other.mask == n.mask != other.mask for other in inside)]


def _list_mass_tags(
    graph: PropagatorGraph, node: Node, descendants: Sequence[Node], spectrum: _Spectrum, is_rung: bool
) -> list[NodeTag]:
    """Return the possible mass densities of `node`. A rung of a t-channel ladder has no s-channel propagator."""
    lines = graph.lines[node.mask] if node in graph.splittings[node.mask] and not is_rung else set()
    inner, is_root = _list_outer_resonances(descendants, node.mask), node.mask == graph.full_mask
    products = [graph.unit_pdgs[leg] for leg in list_set_bits(node.mask)]
    heavy_count = sum(spectrum.model.get_particle(pdg).role == "heavy" for pdg in products)
    resonance_mass = sum(spectrum.get_mass(each.tag.pdg) for each in inner)
    threshold = sum(map(spectrum.get_mass, products)) + resonance_mass * (len(inner) + heavy_count > 1)
    # A narrow resonance matters even if the resonances among its descendants are then off shell.
    resonances = spectrum.list_resonances(lines, products)
    narrow = [pdg for pdg in resonances if spectrum.is_narrow(pdg)]
    broad = [pdg for pdg in resonances if pdg not in narrow and spectrum.get_mass(pdg) > threshold]
    has_massless_line = not all(map(spectrum.get_mass, lines))
    with_pole = min(broad, key=spectrum.get_mass) if broad and has_massless_line else None
    tags = [
        NodeTag(BREIT_WIGNER_AND_PHOTON if pdg == with_pole else BREIT_WIGNER, pdg, inner=resonance_mass)
        for pdg in broad + narrow
    ]
    if is_root and graph.has_contact_vertex and broad:
        tags.append(NodeTag(POWER_LAW, inner=resonance_mass))  # the contact term grows above the peak
    elif is_root and not broad:
        tags.append(NodeTag(THRESHOLD, inner=resonance_mass))
    elif not broad:
        propagator = min(lines.difference(narrow), key=lambda pdg: (spectrum.get_mass(pdg), pdg), default=0)
        tags.append(NodeTag(POWER_LAW, propagator, inner=resonance_mass))
    return tags


def _iter_tagged_trees(
    graph: PropagatorGraph, tree: Topology, spectrum: _Spectrum, free_mass: bool, has_exchange: bool
) -> Iterator[Topology]:
    """Yield `tree` with every combination of tags. Its LADDER and FUSION nodes are already tagged."""
    has_ladder_nodes = any(node.tag for node in tree)

    def list_tags(node: Node, descendants: Sequence[Node]) -> list[NodeTag]:
        is_root = node.mask == graph.full_mask
        if node.tag:
            resonance_mass = sum(
                spectrum.get_mass(each.tag.pdg) for each in _list_outer_resonances(descendants, node.mask)
            )
            return [node.tag._replace(inner=0.0 if is_root else resonance_mass)]
        if is_root and not free_mass:
            return [NodeTag(POWER_LAW)]
        tags = _list_mass_tags(graph, node, descendants, spectrum, is_root and has_exchange)
        if has_ladder_nodes and tags[-1].shape != POWER_LAW and node.mask.bit_count() > 2:
            # Such a resonance is assigned only its peak, and the t-channel pole needs a channel off the peak too.
            tags.append(NodeTag(POWER_LAW, inner=tags[0].inner))
        return tags

    variants: list[list[Node]] = [[]]
    for node in sorted(tree, key=lambda node: (node.mask.bit_count(), node.mask)):
        variants = [
            [*descendants, node._replace(tag=tag)]
            for descendants in variants
            for tag in list_tags(node, descendants)
        ]
    for nodes in variants:
        resonances = {
            node.mask for node in nodes if node.tag.shape in (BREIT_WIGNER, BREIT_WIGNER_AND_PHOTON)
        }
        sibling_resonances = [
            (node.first, node.second) for node in nodes if {node.first, node.second} <= resonances
        ]
        for first_masks in itertools.product(*sibling_resonances):
            yield frozenset(
                node._replace(tag=node.tag._replace(sampled_first=node.mask in first_masks)) for node in nodes
            )


def _find_lightest_exchange(graph: PropagatorGraph, mask: int, spectrum: _Spectrum) -> int:
    """Return the |PDG code| of the lightest t-channel propagator with the key `mask`, or 0 if it is massless."""
    pdg = min(graph.exchanges[mask], key=spectrum.get_mass)
    return pdg if spectrum.get_mass(pdg) else 0


def _has_fusion(graph: PropagatorGraph, spectrum: _Spectrum) -> bool:
    """Whether each beam turns into one of three or more legs by emitting a heavy particle, and no lighter one."""
    heavy = {
        mask
        for mask in graph.exchanges
        if spectrum.get_mass(_find_lightest_exchange(graph, mask, spectrum)) > HEAVY_EXCHANGE_MASS
    }
    pairs = itertools.permutations(list_set_bits(graph.full_mask), 2)
    return len(graph.unit_pdgs) > 2 and any({1 << a, graph.full_mask ^ 1 << b} <= heavy for a, b in pairs)


def _list_fusion_trees(graph: PropagatorGraph, forest: Forest, spectrum: _Spectrum) -> list[Topology]:
    """Return one tree of FUSION nodes for each order in which t-channel propagators connect the forest's roots."""
    return [
        forest.nodes
        | {
            node._replace(
                tag=NodeTag(FUSION, _find_lightest_exchange(graph, mask, spectrum), exchange_mask=mask)
            )
            for node, mask in nodes.items()
        }
        for nodes in graph.iter_ladder_trees(forest.roots, beams=(0,))
        if nodes
    ]


def _list_ladder_trees(graph: PropagatorGraph, forest: Forest, spectrum: _Spectrum) -> list[Topology]:
    """Return the trees that join the forest's roots by LADDER nodes, each tagged with its lightest exchange."""
    exchanged: dict[Topology, dict[Node, set[int]]] = defaultdict(lambda: defaultdict(set))
    for nodes in graph.iter_ladder_trees(forest.roots):
        for node, mask in nodes.items():
            exchanged[frozenset(nodes)][node].add(_find_lightest_exchange(graph, mask, spectrum))
    return [
        forest.nodes
        | {
            node._replace(tag=NodeTag(LADDER, min(pdgs, key=spectrum.get_mass)))
            for node, pdgs in nodes.items()
        }
        for nodes in exchanged.values()
        if nodes
    ]


def _estimate_tree_score(graph: PropagatorGraph, tree: Topology) -> float:
    """Return a rough estimate of the tree's relative contribution."""

    def estimate_node_score(node: Node) -> float:
        tag = node.tag
        if tag.shape == FUSION:
            return 2.0
        if tag.shape == LADDER:
            is_single_leg = min(node.first.bit_count(), node.second.bit_count()) == 1
            return (2.0 if is_single_leg else 1.0) if not tag.pdg else 0.7
        if node.mask == graph.full_mask:
            return 1.0
        return 3.0 if tag.shape != POWER_LAW else 1.0 if tag.pdg else 0.5

    return math.prod(sorted(map(estimate_node_score, tree)))


def _iter_candidates(
    graph: PropagatorGraph, spectrum: _Spectrum, free_mass: bool, has_ladders: bool
) -> Iterator[tuple[Topology, float, float]]:
    """Yield (topology, score, prior) for each possible channel."""
    forests = graph.list_forests(lambda node: 1.0)
    ladders = [(forest, graph.find_ladder_order(forest.roots)) for forest in forests]
    # With contact vertices, or propagators that involve other legs, no forest may have a ladder.
    smallest_forest = min(forests, key=lambda forest: len(forest.roots))
    chosen = [(forest, roots) for forest, roots in ladders if roots] or [
        (smallest_forest, smallest_forest.roots)
    ]
    # Any other forest is needed only if it is the first to contain some resonance.
    covered = {node.mask for forest, _ in chosen for node in forest.nodes}
    for forest in sorted(forests, key=lambda forest: len(forest.roots)):
        for mask in {node.mask for node in forest.nodes} - covered:
            if spectrum.list_resonances(graph.lines[mask], [graph.unit_pdgs[k] for k in list_set_bits(mask)]):
                chosen.append((forest, forest.roots))
                covered.update(node.mask for node in forest.nodes)
                break
    list_trees = _list_fusion_trees if free_mass or _has_fusion(graph, spectrum) else _list_ladder_trees
    for forest, roots in chosen:
        if has_ladders and (ladder_trees := list_trees(graph, forest, spectrum)):
            for untagged in ladder_trees:
                for tree in _iter_tagged_trees(graph, untagged, spectrum, free_mass, True):
                    # Between partons a resonance ranks below a rung, since it may have a tiny coupling.
                    penalty = 2 ** len(_list_peaks(tree)) if free_mass else 1
                    yield tree, _estimate_tree_score(graph, tree) / penalty, 1.0
            continue
        # The rungs of a t-channel ladder are joined one by one.
        rungs = {join_masks(sum(roots[:k]), roots[k]) for k in range(1, len(roots))}
        has_exchange = len(roots) > 1 and bool({roots[-1], sum(roots[:-1])} & graph.exchanges.keys())
        for tree in _iter_tagged_trees(graph, forest.nodes | rungs, spectrum, free_mass, has_exchange):
            yield tree, _estimate_tree_score(graph, tree), _EXCHANGE_PRIOR if has_exchange else 1.0


def _to_partition_node(node: Node) -> Node:
    """Return `node` with the tag that defines its factor in the partition.

    A resonance of three or more legs is assigned only a few widths around its peak: if the cuts exclude the peak, the
    channel never passes them, and VEGAS cannot learn its tail. A threshold gets the slow power law of the t-channel
    exchange that it represents.
    """
    tag = node.tag
    if tag.shape == THRESHOLD:
        return node._replace(tag=tag._replace(shape=POWER_LAW))
    if tag.shape in (BREIT_WIGNER, BREIT_WIGNER_AND_PHOTON) and node.mask.bit_count() > 2:
        return node._replace(tag=tag._replace(shape=BREIT_WIGNER, sampled_first=True))
    return node


def _tabulate_nodes(nodes: Sequence[Node], model: Model) -> NodeTable:
    rows = (
        (
            node.mask,
            node.tag.shape,
            model.get_mass_index(node.tag.pdg),
            node.tag.inner,
            node.tag.sampled_first,
        )
        for node in nodes
    )
    columns = zip(*rows, strict=True)
    return NodeTable._make(map(np.array, columns, (np.int32, np.int32, np.int32, float, bool)))


def _sort_top_down(tree: Topology, mask: int) -> list[Node]:
    """Return the nodes under `mask` with mothers first, and the more resonant of two siblings first."""
    by_mask = {node.mask: node for node in tree}
    order = [by_mask[mask]]
    for node in order:
        daughters = [by_mask[part] for part in (node.first, node.second) if part in by_mask]
        order += sorted(
            daughters,
            key=lambda each: (not each.tag.sampled_first, each.tag.shape in (POWER_LAW, LADDER, FUSION)),
        )
    return order


def build_decay_channels(
    subprocess: Subprocess,
    legs: Sequence[int],
    model: ParameterPoint,
    *,
    free_mass: bool,
    has_ladders: bool,
    symmetric: bool,
) -> DecayChannels:
    """Return the channels for two or more final `legs`. Their total mass is sampled if `free_mass`, else fixed.

    With `has_ladders`, `legs` are all final legs, and the channels follow the t-channel propagators. Otherwise, if
    a leg is coloured, each channel has a resonance with a coloured product. If there is no such resonance, the only
    channel is padding.
    """
    graph, spectrum = PropagatorGraph(subprocess, [(leg,) for leg in legs]), _Spectrum(model, subprocess)
    candidates = list(_iter_candidates(graph, spectrum, free_mass, has_ladders))
    coloured_mask = (not has_ladders) * sum(
        1 << k for k, leg in enumerate(legs) if subprocess.particles[leg].colour != 1
    )
    required = [
        each
        for each in candidates
        if not coloured_mask or any(mask & coloured_mask for mask, _ in _list_peaks(each[0]))
    ]
    selection = select_channels(
        graph,
        required or candidates[:1],
        max_channels=MAX_CHANNELS // (2 if coloured_mask else 4)
        if free_mass and not has_ladders
        else MAX_CHANNELS,
        max_terms=MAX_TERMS,
        symmetric=symmetric,
        list_peaks=_list_peaks,
        permute_tag=lambda tag, image: tag._replace(exchange_mask=image[tag.exchange_mask]),
    )
    ordered = [_sort_top_down(tree, graph.full_mask) for tree in selection.channels]

    def list_relatives(order: list[Node], node: Node) -> list[int]:
        masks = [each.mask for each in order] + [1 << leg for leg in range(len(legs))]
        mother = next((each.mask for each in order if node.mask in (each.first, each.second)), node.mask)
        return [masks.index(mask) for mask in (mother, mother ^ node.mask or mother, node.first, node.second)]

    def list_peak_flags(node: Node) -> list[bool]:
        if node.tag.shape == FUSION:
            return [bool(part & node.tag.exchange_mask) for part in (node.second, node.first)]
        if node.mask == graph.full_mask:
            return [part in graph.exchanges for part in (node.second, node.first)]
        if node.tag.shape == LADDER:
            return [True, True]
        is_propagator = node.tag.shape == POWER_LAW and node.tag.pdg != 0
        return [
            is_propagator and any(map(spectrum.is_massless_vector, graph.lines[part]))
            for part in (node.first, node.second)
        ]

    lines = _tabulate_nodes([node for order in ordered for node in order], spectrum.model)
    factors = _tabulate_nodes([_to_partition_node(node) for node in selection.nodes], spectrum.model)
    daughters = np.array(
        [node.first if node.tag.shape == LADDER else node.tag.exchange_mask for node in selection.nodes],
        np.int32,
    )
    return DecayChannels(
        NodeTable(*(column.reshape(len(ordered), -1) for column in lines)),
        np.array([[node.first for node in order] for order in ordered], np.int32),
        np.array([[node.second for node in order] for order in ordered], np.int32),
        np.array([[list_relatives(order, node) for node in order] for order in ordered], np.int32),
        np.array([[list_peak_flags(node) for node in order] for order in ordered]),
        factors._replace(mask=factors.mask | daughters << MASK_BITS),
        selection.partition._replace(images=selection.partition.images * bool(required)),
    )
