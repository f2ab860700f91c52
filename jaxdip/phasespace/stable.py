"""The multichannel maps of a subprocess without decays, or of one stage of a chain. The batch is the last axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxdip.models.parameters import ParameterPoint
from jaxdip.phasespace import collider, decays, frames
from jaxdip.phasespace.channels.clusters import ClusterChannels, list_objects
from jaxdip.phasespace.channels.trees import DecayChannels
from jaxdip.phasespace.collider import CollisionMap
from jaxdip.phasespace.decays import DecayMap
from jaxdip.phasespace.frames import LightCone
from jaxdip.phasespace.stage_bounds import StageContext
from jaxdip.phasespace.tables import Table
from jaxdip.physics import kinematics as kin
from jaxdip.physics.bounds import CutBounds, get_window_limits
from jaxdip.physics.cuts import Cuts, LegClasses, Momenta, sum_momenta

_RESONANT_PRIOR = 3.0  # multiplies a peak's density in the fraction of `PhaseSpace.resonant`


class PhaseSpacePoint(NamedTuple):
    momenta: Momenta
    x: Float[Array, "2 n"]  # the beams' momentum fractions
    weight: Float[Array, " n"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PhaseSpace:
    """One map from the unit hypercube for each channel, with Σ_index ∫ du weight F = ∫ dx₁ dx₂ dΦₙ F.

    This holds for any F that vanishes outside the cuts. If `symmetric`, F must also be invariant under rotations about
    the beam and under permutations of identical final particles.

    Attributes:
        energy: of each beam, in GeV.
        legs: the legs' roles in the cuts.
        clusters: the channels of a hadron collision, or None for lepton beams and decays.
        trees: the decay channels of all final legs, or with hadron beams of the colourless ones unless
            `is_single_system`. None for fewer than two such legs.
        mass_indices: each leg's index into `Model.mass_table`, or -1 where it differs between subprocesses.
        symmetric: whether the maps omit one azimuth, and the channels that differ by a permutation of identical legs.
        subprocess_mass_indices: this subprocess's own indices, or None if all subprocesses have the same.
        resonant: with hadron beams, further channels for the resonances with coloured products, or None. Its
            `legs.colourless` includes those products, so that its trees contain the resonances.
    """

    energy: Float[Table, ""]
    legs: LegClasses
    clusters: ClusterChannels | None
    trees: DecayChannels | None
    mass_indices: tuple[int, ...] = field(metadata={"static": True})
    symmetric: bool = field(metadata={"static": True})
    subprocess_mass_indices: Int[Table, " legs"] | None = None
    resonant: PhaseSpace | None = None

    @property
    def hadronic(self) -> bool:
        return self.clusters is not None

    @property
    def is_single_system(self) -> bool:
        """Whether, with hadron beams, `trees` holds the coloured legs too, and follows the t-channel propagators.

        `clusters` then has one object, and maps only its rapidity.
        """
        return (
            self.hadronic
            and self.trees is not None
            and self.trees.first.shape[-1] >= len(self.legs.colourless)
        )

    @property
    def dim(self) -> int:
        return int(self._get_coordinate_mask().sum())

    @property
    def channels(self) -> int:
        return self._own_channel_count + (self.resonant.channels if self.resonant else 0)

    @property
    def _own_channel_count(self) -> int:
        return self._count_channels(self.clusters) * self._count_channels(self.trees)

    @property
    def active(self) -> Bool[Table, " channels"]:
        """A mask of the channels that are not padding."""
        cluster_part, decay_part = (
            np.ones(1) if part is None else part.partition.images for part in (self.clusters, self.trees)
        )
        active = (cluster_part[:, None] * decay_part[None]).ravel() > 0
        if self.resonant is None:
            return active
        return active.__array_namespace__().concat([active, self.resonant.active])

    @staticmethod
    def _count_channels(part: ClusterChannels | DecayChannels | None) -> int:
        return 1 if part is None else len(part.partition.images)

    @property
    def _decay_products(self) -> Sequence[int]:
        return self.legs.colourless if self.hadronic and not self.is_single_system else self.legs.list_final()

    @property
    def _has_ladders(self) -> bool:
        return self.legs.incoming == 2 and (self.is_single_system or not self.hadronic)

    @property
    def _objects(self) -> list[tuple[int, ...]]:
        return list_objects(replace(self.legs, colourless=tuple(self._decay_products)))

    def _count_steps(self) -> tuple[int, int]:
        """Return the numbers of collision steps and of two-body decays."""
        return len(self._objects) - 1 if self.hadronic else 0, max(len(self._decay_products) - 1, 0)

    def _get_coordinate_mask(self) -> np.ndarray:
        """Return which variables are sampled, out of the boost and three for each collision step and each decay."""
        step_count, decay_count = self._count_steps()
        used = np.ones(1 + 3 * (step_count + decay_count), bool)
        used[0] = self.hadronic
        if not self.hadronic and decay_count:
            used[1] = False  # the total mass
        if self.symmetric and step_count + decay_count:
            used[3] = False  # the first azimuth
        return used

    def build_cut_bounds(
        self, model: ParameterPoint, cuts: Cuts, stage: StageContext | None = None
    ) -> CutBounds:
        """Return the bounds of the maps. Here and in the other methods, `stage` is given inside a decay chain."""
        indices: tuple[int | Array, ...] = self.mass_indices
        if (own := self.subprocess_mass_indices) is not None:
            indices = tuple(
                index if index >= 0 else jnp.asarray(own)[leg] for leg, index in enumerate(indices)
            )
        limits = CutBounds(
            cuts, self.legs, model, indices, jnp.asarray(2 * self.energy, float), self.hadronic
        )
        limits = stage.restrict_bounds(limits) if stage else limits
        return limits if self.legs.incoming == 2 else replace(limits, energy=limits.get_mass(0))

    def _dispatch[Result](
        self, function: Callable[[PhaseSpace, Array, Cuts], Result], index: Array, cuts: Cuts
    ) -> Result:
        """Return, for each point, `function(space, index, cuts)` of the space that holds the channel `index`."""
        assert self.resonant is not None
        count = self._own_channel_count
        own = function(replace(self, resonant=None), jnp.minimum(index, count - 1), cuts)
        # The system of `resonant` is not the one that `boson_pt` cuts on.
        other = function(self.resonant, jnp.maximum(index - count, 0), replace(cuts, boson_pt=None))
        return jax.tree.map(
            lambda a, b: jnp.where(jnp.broadcast_to(index < count, a.shape), a, b),
            *jax.lax.optimization_barrier((own, other)),
        )

    def _compute_space_fraction(
        self,
        momenta: Momenta,
        index: Array,
        model: ParameterPoint,
        cuts: Cuts,
        stage: StageContext | None = None,
    ) -> Array:
        """Return the summed fraction of the channels of `resonant` if `index` is one of them, or else of the others."""
        assert self.resonant is not None and self.resonant.trees is not None
        system = self.resonant.legs.colourless
        coloured_mask = sum(1 << k for k, leg in enumerate(system) if leg not in self.legs.colourless)
        odds = _RESONANT_PRIOR * decays.compute_peak_ratio(
            self.resonant.trees,
            coloured_mask,
            momenta[np.array(system)],
            self.build_cut_bounds(model, cuts, stage),
        )
        return jnp.where(index < self._own_channel_count, 1.0, odds) / (1 + odds)

    def find_closed_channels(self, model: ParameterPoint, cuts: Cuts) -> Bool[Array, " channels"]:
        """Return a mask of the channels with a resonance that is open only to off-shell legs of a decay chain."""
        closed = jnp.zeros(1, bool)
        if self.trees is not None:
            closed = decays.find_closed_channels(
                self.trees, self._decay_products, self.build_cut_bounds(model, cuts)
            )
        closed = jnp.tile(closed, self._count_channels(self.clusters))
        return (
            jnp.concatenate([closed, self.resonant.find_closed_channels(model, cuts)])
            if self.resonant
            else closed
        )

    def _build_decay_map(self, index: Array, limits: CutBounds) -> DecayMap:
        assert self.trees is not None
        legs, products, bounds = self.legs, self._decay_products, None
        if self.hadronic:
            low, high = jnp.zeros(()), limits.energy
            ht = get_window_limits(limits.ht_window)
            if list(products) == legs.list_final("lepton", "neutrino"):
                high = jnp.minimum(high, ht[1])
            if len(products) == len(legs.list_final()):
                low = reduce(jnp.maximum, [2 * limits.compute_min_pt(leg) for leg in products], ht[0])
            cut_low, cut_high = limits.compute_mass_range(*products)
            bounds = jnp.maximum(low, cut_low), jnp.minimum(high, cut_high)
        channel = index % self._count_channels(self.trees)
        return DecayMap(self.trees, products, channel, limits, bounds, self._has_ladders)

    def _build_collision_map(self, index: Array, mass: Array | None, limits: CutBounds) -> CollisionMap:
        assert self.clusters is not None
        objects = self._objects
        masses = [
            mass if len(legs) > 1 else jnp.full(index.shape, limits.get_mass(legs[0])) for legs in objects
        ]
        return CollisionMap.from_tables(
            self.clusters, objects, limits, index // self._count_channels(self.trees), jnp.array(masses)
        )

    def _sum_objects(self, momenta: Momenta) -> LightCone:
        return frames.to_light_cone(jnp.stack([sum_momenta(momenta, legs) for legs in self._objects]))

    def compute_fraction(
        self,
        momenta: Momenta,
        index: Int[Array, " n"],
        model: ParameterPoint,
        cuts: Cuts,
        stage: StageContext | None = None,
    ) -> Array:
        """Return the channel's fraction in the partition of unity, times its number of images if `symmetric`."""
        if self.resonant:
            fraction = self._dispatch(
                lambda space, k, c: space.compute_fraction(momenta, k, model, c, stage), index, cuts
            )
            return fraction * self._compute_space_fraction(momenta, index, model, cuts, stage)
        objects = self._sum_objects(momenta) if self.hadronic else None
        return self._compute_fraction(momenta, objects, index, self.build_cut_bounds(model, cuts, stage))

    def _compute_fraction(
        self, momenta: Momenta, objects: LightCone | None, index: Array, limits: CutBounds
    ) -> Array:
        fraction, (cluster_part, decay_part) = (
            jnp.ones(index.shape),
            jnp.divmod(index, self._count_channels(self.trees)),
        )
        if self.trees is not None:
            products = self._decay_products
            fraction *= decays.compute_fraction(
                self.trees, products, momenta[np.array(products)], decay_part, limits, self._has_ladders
            )
        if self.clusters is not None and objects is not None:
            fraction *= collider.compute_fraction(self.clusters, objects, cluster_part, limits)
        return fraction

    def _map_with_objects(
        self, u: Array, index: Array, limits: CutBounds
    ) -> tuple[PhaseSpacePoint, LightCone | None]:
        (step_count, _), n = self._count_steps(), len(index)
        rows = iter(u)
        all_coordinates = jnp.stack(
            [next(rows) if used else jnp.zeros(n) for used in self._get_coordinate_mask()]
        )
        triples = jnp.swapaxes(all_coordinates[1:].reshape(-1, 3, n), 0, 1)
        x, weight, mass, objects, final = jnp.ones((2, n)), jnp.ones(n), None, None, {}
        if self.trees is not None:
            products, mass, weight = self._build_decay_map(index, limits).map_forward(triples[:, step_count:])
        if self.hadronic:
            collision = self._build_collision_map(index, mass, limits)
            objects, fractions, jacobian = jax.lax.optimization_barrier(
                collision.map_forward(all_coordinates[0], triples[:, :step_count])
            )
            x, weight = jnp.stack(fractions), weight * jacobian
            final = {
                legs[0]: p for legs, p in zip(collision.objects, frames.to_cartesian(objects), strict=True)
            }
            if mass is not None:
                products = frames.from_rest_frame(products, jax.tree.map(lambda p: p[-1], objects), mass)
        if self.trees is not None:
            final |= dict(zip(self._decay_products, products, strict=True))
        zero, energies = jnp.zeros(n), x * limits.energy / self.legs.incoming
        if self.legs.incoming == 1:
            beams = [jnp.stack([energies[0], zero, zero, zero])]
        elif limits.can_be_massive(0) or limits.can_be_massive(1):
            # As in MadGraph, ŝ = x₁ x₂ S, and the incoming legs are on shell.
            masses = limits.get_mass(0), limits.get_mass(1)
            massive_beams, is_open = frames.compute_massive_beams(2 * energies[0], 2 * energies[1], masses)
            beams, weight = list(massive_beams), jnp.where(is_open, weight, 0.0)
        else:
            beams = [jnp.stack([e, zero, zero, sign * e]) for e, sign in zip(energies, (1, -1), strict=True)]
        if not final:  # lepton beams annihilate into one resonance
            final = {self.legs.incoming: reduce(jnp.add, beams)}
        momenta = jnp.stack([*beams, *(final[leg] for leg in self.legs.list_final())])
        return PhaseSpacePoint(momenta, jnp.minimum(x, 1.0), weight), objects

    def map_forward(
        self,
        u: Float[Array, "dim n"],
        index: Int[Array, " n"],
        model: ParameterPoint,
        cuts: Cuts,
        stage: StageContext | None = None,
    ) -> PhaseSpacePoint:
        """Apply the map of the channel `index`. The weight is its Jacobian, without its fraction."""
        if self.resonant:
            return self._dispatch(lambda space, k, c: space.map_forward(u, k, model, c, stage), index, cuts)
        return self._map_with_objects(u, index, self.build_cut_bounds(model, cuts, stage))[0]

    def __call__(
        self,
        u: Float[Array, "dim n"],
        index: Int[Array, " n"],
        model: ParameterPoint,
        cuts: Cuts,
        stage: StageContext | None = None,
    ) -> PhaseSpacePoint:
        """Apply the map of the channel `index`. The weight is its Jacobian times its fraction."""
        if self.resonant:
            point = self._dispatch(lambda space, k, c: space(u, k, model, c, stage), index, cuts)
            fraction = self._compute_space_fraction(point.momenta, index, model, cuts, stage)
            return point._replace(weight=jnp.where(point.weight > 0, point.weight * fraction, 0.0))
        limits = self.build_cut_bounds(model, cuts, stage)
        point, objects = self._map_with_objects(u, index, limits)
        fraction = self._compute_fraction(point.momenta, objects, index, limits)
        return point._replace(weight=jnp.where(point.weight > 0, point.weight * fraction, 0.0))

    def map_inverse(
        self,
        momenta: Momenta,
        index: Int[Array, " n"],
        model: ParameterPoint,
        cuts: Cuts,
        stage: StageContext | None = None,
    ) -> Array:
        """Return the u that the channel `index` maps to `momenta`, which must pass the cuts."""
        if self.resonant:
            return self._dispatch(
                lambda space, k, c: space.map_inverse(momenta, k, model, c, stage), index, cuts
            )
        limits, n = self.build_cut_bounds(model, cuts, stage), len(index)
        u_boost, triples, mass = jnp.zeros(n), [], None
        products = momenta[np.array(self._decay_products, int)]
        if self.hadronic:
            objects = self._sum_objects(momenta)
            if len(objects[0]) == 1:  # its pT is zero, and rounding errors must not define its x axis
                objects = (*objects[:2], jnp.zeros((1, n)), jnp.zeros((1, n)))
            if self.trees is not None:
                mass = kin.compute_mass(sum_momenta(momenta, self._decay_products))
                products = frames.to_rest_frame(products, jax.tree.map(lambda p: p[-1], objects), mass)
            u_boost, u = self._build_collision_map(index, mass, limits).map_inverse(objects)
            triples.append(u)
        if self.trees is not None:
            triples.append(self._build_decay_map(index, limits).map_inverse(products))
        all_coordinates = jnp.swapaxes(jnp.concatenate(triples, axis=1), 0, 1).reshape(-1, n)
        return jnp.concatenate([u_boost[None], all_coordinates])[self._get_coordinate_mask()]
