"""The channel tables for `collider`. A channel groups the final objects into clusters.

An object is a coloured final leg, or the system that `decays` maps. This module runs at set-up.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.particles import GLUON
from jaxdip.phasespace.channels.topologies import (
    Node,
    PropagatorGraph,
    Topology,
    list_set_bits,
    select_channels,
)
from jaxdip.phasespace.tables import Partition, Table
from jaxdip.physics.cuts import Cuts, LegClasses
from jaxdip.processes.subprocesses import Subprocess

MAX_TERMS = 96
BOOSTED_PT = 150.0  # GeV; a larger pT or HT cut makes heavy objects boosted


def _build_flag_property(bit: int) -> Any:
    return property(lambda self: (self.packed >> bit) & 1 == 1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ClusterSteps:
    """Two masks of objects and their flags, packed in one integer, which is gathered faster than a table."""

    packed: Table

    first = property(lambda self: self.packed & 255)
    second = property(lambda self: (self.packed >> 8) & 255)
    first_is_soft = _build_flag_property(16)  # the set is a vector boson, which has a soft pole
    second_is_soft = _build_flag_property(17)
    is_heavy_pair = _build_flag_property(19)  # a gluon splits into two heavy quarks
    is_quark_pair = _build_flag_property(20)  # a light q q~ pair that no t-channel propagator separates
    opens_cluster = _build_flag_property(21)  # the second set is a new cluster; the first holds the rest
    is_last_cluster = _build_flag_property(22)  # no later step opens a cluster
    # The index into `Model.mass_table` of a massive particle that radiates in this splitting, or 0. Bit 18 is set if
    # there is one, and the bits from 23 hold the index minus 1.
    emitter_mass_index = property(lambda self: (self.packed >> 18 & 1) + (self.packed >> 23))


class ClusterChannels(NamedTuple):
    """One row for each channel, with one step fewer than there are objects.

    The first steps open new clusters, and the others split them. The last cluster has no step: its pT is the recoil.
    """

    steps: ClusterSteps
    # For each object, the step that opens its cluster, or the number of steps for the last cluster.
    # It is stored as ~step if the cluster's polar axis is the beam instead of its own direction.
    cluster_index: Table
    identical_beams: Table  # whether the beams' partons are identical; one value for all channels
    factors: ClusterSteps  # one row for each factor of the partition
    partition: Partition


def list_objects(legs: LegClasses) -> list[tuple[int, ...]]:
    """Return the legs of each object: each coloured final leg, and then all colourless legs together."""
    coloured = [(leg,) for leg in legs.list_final() if leg not in legs.colourless]
    return coloured + [legs.colourless] * bool(legs.colourless)


class _ClusterBuilder:
    def __init__(self, subprocess: Subprocess, legs: LegClasses, cuts: Cuts, model: ParameterPoint) -> None:
        objects = list_objects(legs)
        self.graph, self.model = PropagatorGraph(subprocess, objects), subprocess.model
        particles = [subprocess.particles[each[0]] for each in objects]
        self.colourless_mask = bool(legs.colourless) << len(objects) - 1
        # A massive jet counts as heavy if its mass, and not the pT cut, ends its poles.
        jet_pt = max(np.ravel(0.0 if each is None else each)[-1] for each in (cuts.jet_pt, cuts.jet_kt))
        self.heavy_mask = sum(
            1 << k
            for k, particle in enumerate(particles)
            if particle.role == "heavy" or len(objects[k]) > 1 or model.mass(particle.pdg) > jet_pt
        )
        self.has_boson_pt_cut = cuts.boson_pt is not None
        # A heavy object is collinear with another only if it is boosted, which the cuts can enforce.
        momentum_cuts = [cuts.jet_pt, cuts.boson_pt, cuts.ht]
        self.is_boosted = any(np.ravel(each)[0] > BOOSTED_PT for each in momentum_cuts if each is not None)
        quarks = [k for k, particle in enumerate(particles) if particle.role == "jet" and particle.spin == 2]
        self.quark_pairs = [
            1 << a | 1 << b
            for a, b in itertools.combinations(quarks, 2)
            if self.graph.unit_pdgs[a] == -self.graph.unit_pdgs[b]
            and all((mask >> a ^ mask >> b) & 1 == 0 for mask in self.graph.exchanges)
        ]

    def pack_step(self, node: Node, cluster: Node | None = None) -> int:
        """Encode the splitting `node`, or the step that opens a cluster whose first splitting is `cluster`."""
        lines, opens_cluster = self.graph.lines, cluster is not None
        soft = [GLUON in lines[part] or part == self.colourless_mask for part in (node.first, node.second)]
        emitters = lines[node.mask] & (lines[node.first] | lines[node.second])
        coloured = (pdg for pdg in emitters if self.model.get_particle(pdg).colour != 1)
        mass_index = min(filter(None, map(self.model.get_mass_index, coloured)), default=0)
        flags = [
            *soft,
            mass_index > 0,
            self.is_heavy_pair(node),
            self.is_quark_pair_split(cluster or node),
            opens_cluster,
        ]
        flags.append(node.tag == "last")
        packed = node.first | node.second << 8 | sum(flag << bit for bit, flag in enumerate(flags, 16))
        return packed | max(mass_index - 1, 0) % 256 << 23

    def is_heavy_pair(self, node: Node) -> bool:
        return node.mask.bit_count() == 2 and node.mask & self.heavy_mask & ~self.colourless_mask == node.mask

    def is_quark_pair_split(self, node: Node) -> bool:
        return any(pair & node.first and pair & node.second for pair in self.quark_pairs)

    def estimate_node_score(self, node: Node) -> float:
        """Return a rough estimate of the odds that the node's two sets are collinear in an event."""
        has_two_objects = node.mask.bit_count() == 2
        if self.is_heavy_pair(node):
            return 20.0
        if node.mask & self.heavy_mask:
            return (0.02 if has_two_objects else 0.002) * (8 if self.is_boosted else 1)
        if self.is_quark_pair_split(node):
            return 1.0
        return 0.07 if has_two_objects else 0.04

    def iter_candidates(self) -> Iterator[tuple[Topology, float, float]]:
        for forest in self.graph.list_forests(self.estimate_node_score, min_score=2e-5):
            if len(forest.roots) > 1 or not forest.nodes:
                prior = 1.0 if self.graph.find_ladder_order(forest.roots) else 0.02
                # Only the forest without splittings has a non-zero fraction everywhere, so it is always kept.
                yield forest.nodes, forest.score * prior if forest.nodes else math.inf, prior

    def list_roots(self, topology: Topology) -> list[int]:
        """Return the clusters' masks, gluons first and heavy objects last. A boson with a pT cut comes first."""
        masks = {node.mask for node in topology} | {1 << k for k in list_set_bits(self.graph.full_mask)}
        roots = masks - {part for node in topology for part in (node.first, node.second)}

        def get_sort_key(mask: int) -> tuple[int, ...]:
            has_cut_boson = self.has_boson_pt_cut and bool(mask & self.colourless_mask)
            heavy = (mask & self.heavy_mask).bit_count()
            return not has_cut_boson, heavy, GLUON not in self.graph.lines[mask], mask.bit_count(), mask

        return sorted(roots, key=get_sort_key)


def build_cluster_channels(
    subprocess: Subprocess,
    legs: LegClasses,
    model: ParameterPoint,
    *,
    max_channels: int,
    cuts: Cuts,
    symmetric: bool,
) -> ClusterChannels:
    """Return at most `max_channels` channels for the objects of `legs`."""
    builder, objects = _ClusterBuilder(subprocess, legs, cuts, model), list_objects(legs)
    selection = select_channels(
        builder.graph,
        builder.iter_candidates(),
        max_channels=max_channels,
        max_terms=MAX_TERMS,
        symmetric=symmetric,
    )
    steps, cluster_indices = [], []
    for topology in selection.channels:
        roots, nodes_by_mask = builder.list_roots(topology), {node.mask: node for node in topology}
        opening_steps = [
            builder.pack_step(
                Node(sum(roots[k:]), root, "last" * (k == len(roots) - 1)),
                nodes_by_mask.get(root, Node(0, 0)),
            )
            for k, root in enumerate(roots[:-1], 1)
        ]
        splitting_nodes = sorted(topology, key=lambda node: (-node.mask.bit_count(), node.mask))
        steps.append(opening_steps + [builder.pack_step(node) for node in splitting_nodes])
        step_by_object: dict[int, int] = {}
        for step, root in zip([*range(len(opening_steps)), len(objects) - 1], roots, strict=True):
            about_beam = root in nodes_by_mask and builder.is_heavy_pair(nodes_by_mask[root])
            step_by_object |= dict.fromkeys(list_set_bits(root), ~step if about_beam else step)
        cluster_indices.append([step_by_object[k] for k in range(len(objects))])
    return ClusterChannels(
        ClusterSteps(np.array(steps, np.int32)),
        np.array(cluster_indices, np.int32),
        np.array([subprocess.pdg[0] == subprocess.pdg[1]]),
        ClusterSteps(
            np.array([builder.pack_step(node) for node in selection.nodes or [Node(1, 2)]], np.int32)
        ),
        selection.partition,
    )
