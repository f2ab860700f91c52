"""The phase space of a hadron collision, as clusters of objects that are each emitted from the beams.

As in Chili (arXiv:2302.10449), each cluster has the coordinates (pT, y, φ), and the last one balances the pT. Each
splitting inside a cluster has the light-front coordinates (z, k², ψ) about the cluster's direction:

    dx₁ dx₂ dΦₙ = (2/S) (2π)^(4-3n) 2^(-n) dY ∏ d²pT dy ∏ d²k dz / (z (1 - z))
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxdip.phasespace import transverse
from jaxdip.phasespace.channels.clusters import ClusterChannels, ClusterSteps
from jaxdip.phasespace.densities import TwoPoleDensity
from jaxdip.phasespace.frames import (
    LightCone,
    Pair,
    compute_cos_sin,
    normalise_vector,
    rotate_from_axis,
    rotate_to_axis,
)
from jaxdip.phasespace.tables import gather_rows, select_per_point, sum_masked, unpack_mask
from jaxdip.phasespace.transverse import StepScales
from jaxdip.physics import kinematics as kin
from jaxdip.physics.bounds import CutBounds, get_window_limits


def compute_fraction(clusters: ClusterChannels, momenta: LightCone, index: Array, limits: CutBounds) -> Array:
    """Return the fraction of the channel `index` in the partition of unity, at each point."""
    if clusters.partition.is_trivial:
        return jnp.ones(index.shape)
    momenta, mt = jax.lax.optimization_barrier((momenta, kin.compute_safe_sqrt(momenta[0] * momenta[1])))
    splits = ClusterSteps(clusters.factors.packed[:, None])
    return clusters.partition.compute_fraction(
        transverse.compute_splitting_factor(splits, limits, momenta, mt), index
    )


def _get_first_value(mask: Array, values: Array) -> Array:
    """Return the value of the first object in each mask."""
    return sum_masked(mask & -mask, values)


def _compute_two_body_pt(total: Array, masses: Array) -> Array:
    """Return the pT at which two back-to-back objects have transverse masses that sum to `total`."""
    mass_sum, mass_difference = masses[0] + masses[1], masses[0] - masses[1]
    return kin.compute_safe_sqrt(
        jnp.maximum(total**2 - mass_sum**2, 0.0) * (total**2 - mass_difference**2)
    ) / (2 * total + kin.TINY)


class CollisionMap(NamedTuple):
    """The map of one cluster channel for each point."""

    clusters: ClusterChannels
    objects: list[tuple[int, ...]]
    limits: CutBounds
    steps: ClusterSteps  # [steps, n]
    cluster_index: Array  # [objects, n], as are the next two
    about_beam: Array
    masses: Array

    @staticmethod
    def from_tables(
        clusters: ClusterChannels,
        objects: list[tuple[int, ...]],
        limits: CutBounds,
        index: Array,
        masses: Array,
    ) -> "CollisionMap":
        steps, cluster_index = (
            gather_rows(clusters.steps.packed, index),
            gather_rows(clusters.cluster_index, index),
        )
        steps, cluster_index, masses = jax.lax.optimization_barrier((steps, cluster_index, masses))
        return CollisionMap(
            clusters,
            objects,
            limits,
            ClusterSteps(steps),
            jnp.maximum(cluster_index, ~cluster_index),
            cluster_index < 0,
            masses,
        )

    def _scan_steps(
        self, apply_step: Callable[..., Any], carry: Any, rows: Any, start: int = 0, reverse: bool = False
    ) -> Any:
        """Scan `apply_step(carry, split, scales, row)` over the steps from the index `start`."""
        pts = [self.limits.compute_min_pt(*legs) for legs in self.objects]
        masks = (self.steps.first, self.steps.second)
        scales = jnp.stack(
            [sum_masked(mask, values) for values in (self.masses, pts) for mask in masks], axis=1
        )

        def apply_indexed_step(carry: Any, k: Array) -> Any:
            split, step_scales, row = jax.tree.map(
                lambda column: jax.lax.dynamic_index_in_dim(
                    column, k, keepdims=False, allow_negative_indices=False
                ),
                (self.steps, scales, rows),
            )
            return apply_step(carry, split, StepScales(*step_scales), row)

        return jax.lax.scan(
            apply_indexed_step, carry, jnp.arange(start, len(self.objects) - 1), reverse=reverse
        )

    def _fold_rapidities(self, u_boost: Array, u_y: Array) -> Pair:
        """For identical partons, orient all rapidities by the hemisphere of one cluster. This map is an involution.

        A VEGAS grid can then learn correlations, such as that two quarks lie in opposite hemispheres.
        """
        last = self.steps.is_last_cluster
        flip = self.clusters.identical_beams & reduce(jnp.logical_or, last & (u_y < 0.5), jnp.array(False))
        return jnp.where(flip, 1 - u_boost, u_boost), jnp.where(
            flip[None] & self.steps.opens_cluster & ~last, 1 - u_y, u_y
        )

    def _compute_pt_range(self) -> tuple[Array, Array, Array]:
        """Return the minimum and maximum pT of the first cluster, and the pT that the cuts demand of the hardest."""
        limits, legs, second = self.limits, self.limits.legs, self.steps.second[0]
        low, high = get_window_limits(limits.ht_window)
        zero = jnp.zeros(second.shape)
        max_pt = jnp.minimum(limits.energy / 2, high) + zero
        if legs.colourless and limits.cuts.boson_pt is not None:
            is_boson = (second == 1 << len(self.objects) - 1) | (len(self.objects) == 2)
            max_pt = jnp.where(
                is_boson, jnp.minimum(max_pt, get_window_limits(limits.cuts.boson_pt)[1]), max_pt
            )
        if len(self.objects) > 2:
            excess_jet_pt = reduce(jnp.add, [pt - limits.jet_pts[-1] for pt in limits.jet_pts], jnp.zeros(()))
            return zero, max_pt, jnp.maximum(low - reduce(jnp.add, self.masses), excess_jet_pt) / 2
        # Two objects have the same pT. A system's transverse mass is at least the sum of its legs'.
        hardest_jet_pt = [] if {*legs.list_final("jet")} & {*legs.colourless} else limits.jet_pts[:1]
        min_pt = reduce(
            jnp.maximum, [*hardest_jet_pt, *(limits.compute_min_pt(*each) for each in self.objects)], zero
        )
        if limits.ht_window is not None:
            min_pt = jnp.maximum(min_pt, _compute_two_body_pt(low, self.masses))
            if len(legs.colourless) < 2 or list(legs.colourless) == legs.list_final("lepton", "neutrino"):
                max_pt = jnp.minimum(max_pt, _compute_two_body_pt(high, self.masses))
        return min_pt, max_pt, zero

    def _map_cluster_pts(self, values: tuple[Array, ...], *, invert: bool) -> tuple[Pair, Array, Any]:
        """Return the pT vector of each object's cluster, the Jacobian, and, if `invert`, each step's u and φ.

        `values` holds (u, cos φ, sin φ), or (px, py) if `invert`.
        """
        min_pt, max_pt, hardest_pt = self._compute_pt_range()

        def apply_step(
            carry: tuple[Pair, Array, Array],
            split: ClusterSteps,
            scales: StepScales,
            values: tuple[Array, ...],
        ) -> Any:
            recoil, summed_pt, jacobian = carry
            required_pt = jnp.maximum(hardest_pt - (summed_pt + normalise_vector(*recoil)[0]) / 2, 0.0)
            cut = jnp.maximum(
                min_pt, jnp.where(split.second & (split.second - 1) == 0, scales.second_pt, 0.0)
            )
            density = transverse.build_pt_density(split, scales, recoil, (cut, max_pt), required_pt)
            p, slope = (values, 1.0) if invert else density.map_from_unit(*values)
            px, py = (jnp.where(split.opens_cluster, each, 0.0) for each in p)
            # Only the first step has no recoil yet, and a maximum pT.
            jacobian *= jnp.where(
                split.opens_cluster, jnp.where((summed_pt > 0) | (max_pt > cut), slope, 0.0), 1.0
            )
            carry = (recoil[0] + px, recoil[1] + py), summed_pt + normalise_vector(px, py)[0], jacobian
            return carry, ((px, py), density.map_to_unit((px, py)) if invert else None)

        zero = jnp.zeros_like(max_pt)
        (recoil, _, jacobian), (p, u) = self._scan_steps(apply_step, ((zero, zero), zero, zero + 1), values)
        return (
            (
                select_per_point([*p[0], -recoil[0]], self.cluster_index),
                select_per_point([*p[1], -recoil[1]], self.cluster_index),
            ),
            jacobian,
            u,
        )

    def _map_splittings(
        self, values: tuple[Array, ...], pt: Array, *, invert: bool
    ) -> tuple[tuple[Array, ...], Any]:
        """Return (x, kx, ky, Jacobian), and u if `invert`.

        x is each object's light-front fraction of its cluster, and k its momentum transverse to the cluster. `values`
        holds (u of z, u of k², cos ψ, sin ψ), or (z/(1 - z), k², cos ψ, sin ψ) if `invert`.
        """
        limits, object_count = self.limits, len(self.objects)
        max_splittings = min(self.clusters.partition.factors.shape[1], object_count - 2)

        def apply_step(
            carry: tuple[Array, ...], split: ClusterSteps, scales: StepScales, values: tuple[Array, ...]
        ) -> Any:
            # Until a parent splits, each of its objects holds the parent's x, k/x and pT.
            (x, kx, ky, pts, jacobian), (u_z, u_k, cos, sin) = carry, values
            parent_x, pt = jax.lax.optimization_barrier(
                (_get_first_value(split.second, x), _get_first_value(split.second, pts))
            )
            z_density = transverse.build_z_density(split, scales, pt)
            ratio, slope = (u_z, u_z) if invert else z_density.map_from_unit(u_z)
            z_bar = 1 / (1 + ratio)
            z = ratio * z_bar
            k2_density = transverse.build_k2_density(split, scales, pt, (z_bar, z), limits)
            k2, k_slope = (u_k, u_k) if invert else k2_density.map_from_unit(u_k)
            k = kin.compute_safe_sqrt(k2)
            first, second = (
                unpack_mask(jnp.where(split.opens_cluster, 0, mask), object_count)
                for mask in (split.first, split.second)
            )

            def select_by_set(for_first: Array, for_second: Array, otherwise: Array | float) -> Array:
                return jnp.where(second, for_second[None], jnp.where(first, for_first[None], otherwise))

            k_offset = select_by_set(-k / (parent_x * z_bar), k / (parent_x * z), 0.0)
            if max_splittings > 1:
                pts = select_by_set(*transverse.compute_daughter_pts(scales, pt, (z_bar, z), k2, cos), pts)
            jacobian *= jnp.where(split.opens_cluster, 1.0, jnp.pi * k_slope * slope / ratio)
            carry = (
                x * select_by_set(z_bar, z, 1.0),
                kx + k_offset * cos[None],
                ky + k_offset * sin[None],
                pts,
                jacobian,
            )
            return carry, jnp.stack(
                [z_density.map_to_unit(ratio), k2_density.map_to_unit(k2)], axis=-1
            ) if invert else None

        state = (jnp.ones_like(pt), jnp.zeros_like(pt), jnp.zeros_like(pt), pt, jnp.ones_like(pt[0]))
        (x, kx, ky, _, jacobian), u = self._scan_steps(
            apply_step, state, values, start=object_count - 1 - max_splittings
        )
        return (x, x * kx, x * ky, jacobian), u

    def _sum_over_clusters(self, values: Array) -> Array:
        """Return, for each object, the sum of `values` over its cluster."""
        rows = range(len(self.objects))
        return reduce(
            jnp.add,
            (
                jnp.where(self.cluster_index == self.cluster_index[k][None], values[k][None], 0.0)
                for k in rows
            ),
        )

    def _map_rapidities(self, values: Array, mt: Array, *, invert: bool) -> tuple[Pair, Array, Array]:
        """Return the total E ± pz, each cluster's e^y relative to the last (its u if `invert`), and the Jacobian."""

        def apply_step(carry: tuple[Array, ...], split: ClusterSteps, _: StepScales, row: Pair) -> Any:
            (plus, minus, jacobian), (values, mt) = carry, row
            density = transverse.build_rapidity_density(plus, minus, mt, self.limits.energy)
            exp_y, slope = (values, values) if invert else density.map_from_unit(values)
            plus += jnp.where(split.opens_cluster, mt * exp_y, 0.0)
            minus += jnp.where(split.opens_cluster, mt / exp_y, 0.0)
            jacobian *= jnp.where(split.opens_cluster, slope / exp_y, 1.0)
            return (plus, minus, jacobian), density.map_to_unit(values) if invert else exp_y

        recoil, rows = self._get_recoil_value(mt), (values, _get_first_value(self.steps.second, mt))
        (plus, minus, jacobian), out = self._scan_steps(
            apply_step, (recoil, recoil, jnp.ones_like(recoil)), rows, reverse=True
        )
        return (plus, minus), out, jacobian

    def _get_recoil_value(self, positive: Array) -> Array:
        """Return the last cluster's entry of `positive`, which holds a positive value for each object."""
        return reduce(jnp.maximum, jnp.where(self.cluster_index == len(self.objects) - 1, positive, 0.0))

    def _build_boost_density(
        self, plus: Array, minus: Array, x1: Array, x2: Array
    ) -> tuple[TwoPoleDensity, Array]:
        """Return the density of e^Y within x ≤ 1 and the rapidity cuts, and whether that range is non-empty."""
        low, high = x2, 1 / x1
        for k, legs in enumerate(self.objects):
            if len(legs) == 1 and (cut := self.limits.get_max_rapidity(legs[0])) is not None:
                centre = jnp.sqrt((jnp.abs(minus[k]) + kin.TINY) / (jnp.abs(plus[k]) + kin.TINY))
                exp_max_y = jnp.exp(jnp.minimum(cut, 50.0))
                low, high = jnp.maximum(low, centre / exp_max_y), jnp.minimum(high, centre * exp_max_y)
        is_allowed = high > low
        balanced = jnp.sqrt(x2 / x1)
        return transverse.build_boost_density(
            jnp.where(is_allowed, low, balanced), jnp.where(is_allowed, high, 2 * balanced), x1, x2
        ), is_allowed

    def map_forward(self, u_boost: Array, u: Float[Array, "3 steps n"]) -> tuple[LightCone, Pair, Array]:
        """Return the objects' momenta, the beams' momentum fractions, and dx₁ dx₂ dΦ / du."""
        object_count, energy = len(self.objects), self.limits.energy
        if object_count == 1:
            (plus, minus), (px, py) = [self.masses] * 2, [jnp.zeros_like(self.masses)] * 2
            total, jacobian = (plus[0], minus[0]), jnp.ones_like(u_boost)
        else:
            azimuths = compute_cos_sin(u[2])
            vectors, jacobian, _ = self._map_cluster_pts((u[0], *azimuths), invert=False)
            pt, axis = jax.lax.optimization_barrier(normalise_vector(*vectors))
            (x, kx, ky, split_jacobian), _ = self._map_splittings((u[0], u[1], *azimuths), pt, invert=False)
            mass2 = self._sum_over_clusters(
                jax.lax.optimization_barrier((self.masses**2 + kx**2 + ky**2) / x)
            )
            mt, mass2 = jax.lax.optimization_barrier((jnp.sqrt(mass2 + pt**2 + kin.TINY), mass2))
            x, kx, ky = self._swap_axes(x, kx, ky, mass2, back=False)
            parallel = x * (mt + pt)
            antiparallel = (self.masses**2 + kx**2 + ky**2) / parallel
            px, py = rotate_to_axis(((parallel - antiparallel) / 2, kx), axis)
            u_boost, u_y = self._fold_rapidities(u_boost, u[1])
            total, exp_y, rapidity_jacobian = self._map_rapidities(u_y, mt, invert=False)
            exp_y = select_per_point([*exp_y, jnp.ones_like(u_boost)], self.cluster_index)
            plus, minus = (
                ((parallel + antiparallel) / 2 + ky) * exp_y,
                ((parallel + antiparallel) / 2 - ky) / exp_y,
            )
            jacobian *= split_jacobian * rapidity_jacobian
        x1, x2 = total[0] / energy, total[1] / energy
        density, is_allowed = self._build_boost_density(plus, minus, x1, x2)
        exp_y, slope = jax.lax.optimization_barrier(density.map_from_unit(u_boost))
        jacobian *= (
            jnp.where(is_allowed, slope / exp_y, 0.0)
            * 2
            * (2 * jnp.pi) ** (4 - 3 * object_count)
            / (2**object_count * energy**2)
        )
        return (plus * exp_y[None], minus / exp_y[None], px, py), (x1 * exp_y, x2 / exp_y), jacobian

    def _swap_axes(
        self, x: Array, kx: Array, ky: Array, mass2: Array, *, back: bool
    ) -> tuple[Array, Array, Array]:
        """Permute the axes in the rest frame of each cluster whose polar axis is the beam."""
        if sum(len(legs) == 1 and self.limits.can_be_massive(legs[0]) for legs in self.objects) < 2:
            return x, kx, ky
        mass = jnp.sqrt(jnp.where(self.about_beam, mass2, 1.0))
        plus = x * mass
        minus = (self.masses**2 + kx**2 + ky**2) / plus
        energy, parallel = (plus + minus) / 2, (plus - minus) / 2
        rotated = ((energy + ky) / mass, parallel, kx) if back else ((energy + kx) / mass, ky, parallel)
        new_x, new_kx, new_ky = (
            jnp.where(self.about_beam, a, b) for a, b in zip(rotated, (x, kx, ky), strict=True)
        )
        return jax.lax.optimization_barrier((jnp.maximum(new_x, 1e-30), new_kx, new_ky))

    def map_inverse(self, momenta: LightCone) -> tuple[Array, Float[Array, "3 steps n"]]:
        """Return the coordinates of the boost and of each step, for the objects' `momenta`."""
        plus, minus, px, py = momenta
        total_plus, total_minus = self._sum_over_clusters(plus), self._sum_over_clusters(minus)
        mt, exp_y = jnp.sqrt(total_plus * total_minus), jnp.sqrt(total_plus / total_minus)
        boost = self._get_recoil_value(exp_y)
        x1, x2 = (
            reduce(jnp.add, each) / self.limits.energy for each in (plus / boost[None], minus * boost[None])
        )
        u_boost = self._build_boost_density(plus / boost[None], minus * boost[None], x1, x2)[0].map_to_unit(
            boost
        )
        if len(self.objects) == 1:
            return u_boost, jnp.zeros((3, 0, len(boost)))
        first, second, opens_cluster = self.steps.first, self.steps.second, self.steps.opens_cluster
        *_, (u_pt, phi) = self._map_cluster_pts((sum_masked(second, px), sum_masked(second, py)), invert=True)
        _, u_y, _ = self._map_rapidities(_get_first_value(second, exp_y) / boost[None], mt, invert=True)
        u_boost, u_y = self._fold_rapidities(u_boost, u_y)

        pt, axis = normalise_vector(self._sum_over_clusters(px), self._sum_over_clusters(py))
        parallel, kx = rotate_from_axis((px, py), axis)
        energy, ky = (plus / exp_y + minus * exp_y) / 2, (plus / exp_y - minus * exp_y) / 2
        x, kx, ky = self._swap_axes((energy + parallel) / (mt + pt), kx, ky, mt**2 - pt**2, back=True)
        x_first, x_second = sum_masked(first, x), sum_masked(second, x)
        z = x_second / (x_first + x_second)
        kx, ky = ((1 - z) * sum_masked(second, k) - z * sum_masked(first, k) for k in (kx, ky))
        k, azimuths = normalise_vector(kx, ky)
        _, u_split = self._map_splittings((x_second / x_first, k**2, *azimuths), pt, invert=True)
        assert u_split is not None
        u_z, u_k = jnp.moveaxis(
            jnp.pad(u_split, [(len(opens_cluster) - len(u_split), 0), (0, 0), (0, 0)]), -1, 0
        )
        phi = jnp.where(opens_cluster, phi, kin.compute_angle(kx, ky)) / (2 * jnp.pi) % 1
        return u_boost, jnp.stack(
            [jnp.where(opens_cluster, u_pt, u_z), jnp.where(opens_cluster, u_y, u_k), phi]
        )
