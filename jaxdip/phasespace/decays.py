"""The decay of a system into its legs, as a tree of two-body decays (Byckling and Kajantie's recursion).

Each decay has the coordinates (mass, cos θ, φ) in its helicity frame. The first decay has the beam as its polar axis.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxdip.phasespace import ladders
from jaxdip.phasespace.channels.trees import (
    BREIT_WIGNER,
    BREIT_WIGNER_AND_PHOTON,
    FUSION,
    LADDER,
    MASK_BITS,
    NARROW_WIDTH,
    POWER_LAW,
    THRESHOLD,
    DecayChannels,
    NodeTable,
)
from jaxdip.phasespace.densities import TAIL_CUTOFF, ResonanceDensity, TwoPoleDensity
from jaxdip.phasespace.frames import (
    Pair,
    compute_cos_sin,
    compute_polar_cos_sin,
    rotate_from_axis,
    rotate_to_axis,
)
from jaxdip.phasespace.tables import Table, gather_rows, select_per_point, sum_masked, unpack_mask
from jaxdip.physics import kinematics as kin
from jaxdip.physics.bounds import UNBOUNDED, CutBounds

_MIN_S = 1e-12  # GeV²: keeps every composite node massive


def _has_exchange(lines: NodeTable) -> Table:
    return (lines.shape == LADDER) | (lines.shape == FUSION)


def _is_power_law(lines: NodeTable) -> Table:
    return (lines.shape == POWER_LAW) | _has_exchange(lines)


def _is_resonant(lines: NodeTable) -> Table:
    return (lines.shape == BREIT_WIGNER) | (lines.shape == BREIT_WIGNER_AND_PHOTON)


def _build_mass_densities(lines: NodeTable, legs: Sequence[int], limits: CutBounds) -> ResonanceDensity:
    """Return the density of each node's squared mass, within the bounds that the cuts imply."""
    masses = [limits.get_mass(leg) for leg in legs]
    low, high = sum_masked(lines.mask, [mass**2 for mass in masses]), jnp.full(lines.mask.shape, UNBOUNDED**2)
    for a, b in itertools.combinations(range(len(legs)), 2):
        pair_min, pair_max = limits.compute_pair_range(legs[a], legs[b])
        pair = 1 << a | 1 << b
        low += jnp.where(lines.mask & pair == pair, pair_min, 0.0)
        high = jnp.where(lines.mask == pair, pair_max + masses[a] ** 2 + masses[b] ** 2, high)
    low = jnp.maximum(low, _MIN_S)
    mass, width = limits.masses[lines.mass_index], limits.widths[lines.mass_index]
    summed_masses, pts = (
        sum_masked(lines.mask, masses),
        sum_masked(lines.mask, [limits.compute_min_pt(leg) for leg in legs]),
    )
    is_resonant = _is_resonant(lines)
    offset = jnp.where(is_resonant, 0.0, lines.resonance_mass**2 + 2 * mass * pts) + 0.01
    is_root = lines.mask == 2 ** len(legs) - 1
    offset += jnp.where(_has_exchange(lines) & ~is_root, pts**2 + mass**2, 0.0)
    threshold = (summed_masses + lines.resonance_mass + pts) ** 2 + low + 1.0
    return ResonanceDensity(
        low,
        high,
        power_law_pole=jnp.minimum(jnp.where(is_resonant, 0.0, mass**2), low) - offset,
        transition=jnp.where(
            _is_power_law(lines), high, jnp.where(lines.shape == BREIT_WIGNER_AND_PHOTON, mass**2 / 2, 0.0)
        ),
        pole=jnp.where(is_resonant, mass**2, threshold),
        width=jnp.where(is_resonant, mass * jnp.where(width > 0, width, mass / 100), threshold),
    )


def _compute_node_masses2(masks: Table, momenta: Array) -> Array:
    return kin.compute_mass2(jnp.stack([sum_masked(masks, momenta[:, axis]) for axis in range(4)]))


def compute_peak_ratio(trees: DecayChannels, leg_mask: int, momenta: Array, limits: CutBounds) -> Array:
    """Return the largest ratio of a Breit-Wigner density to ds / M², among the resonances with a leg in `leg_mask`."""
    lines = jax.tree.map(lambda column: column[:, None], trees.factors)
    applies = _is_resonant(lines) & (lines.mask & leg_mask != 0)
    pole = jnp.where(applies, limits.masses[lines.mass_index] ** 2, 1.0)
    width = jnp.where(applies, limits.masses[lines.mass_index] * limits.widths[lines.mass_index], 0.0)
    offset = _compute_node_masses2(lines.mask, momenta) - pole
    return jnp.max(pole * width / (offset**2 + width**2 + _MIN_S**3), axis=0)


def find_closed_channels(trees: DecayChannels, legs: Sequence[int], limits: CutBounds) -> Array:
    """Return for each channel whether it has a resonance that cannot decay to `legs` at their pole masses."""
    lines = trees.lines
    threshold = sum_masked(lines.mask, [limits.get_mass(leg) for leg in legs])
    return jnp.any(_is_resonant(lines) & (limits.masses[lines.mass_index] <= threshold), axis=1)


def compute_fraction(
    trees: DecayChannels,
    legs: Sequence[int],
    momenta: Array,
    index: Array,
    limits: CutBounds,
    has_ladders: bool,
) -> Array:
    """Return the fraction of the channel `index` at each point, from the product of its propagators.

    `has_ladders` says whether `trees` can have LADDER and FUSION nodes.
    """
    if trees.partition.is_trivial:
        return jnp.ones(index.shape)
    lines = jax.tree.map(lambda column: column[:, None], trees.factors)
    lines, first = lines._replace(mask=lines.mask & (1 << MASK_BITS) - 1), lines.mask >> MASK_BITS
    density = _build_mass_densities(lines, legs, limits)
    s = _compute_node_masses2(lines.mask, momenta)
    power = 1 / (jnp.maximum(s, density.low) - density.power_law_pole)
    height = density.width**2 / ((s - density.pole) ** 2 + density.width**2)
    peak = height / density.width * jnp.where(lines.shape == THRESHOLD, 1.0, 3.0)
    factor = jnp.where(
        _is_power_law(lines), power, peak + jnp.where(lines.shape == BREIT_WIGNER_AND_PHOTON, power, 0.0)
    )
    if has_ladders:
        masks, exchanged_mass = (first, lines.mask ^ first), limits.masses[lines.mass_index]
        fusion_density = ladders.compute_fusion_density(momenta, s, first, exchanged_mass, legs, limits)
        angular_density = jnp.where(lines.shape == FUSION, fusion_density, 1.0)
        if not limits.hadronic:  # only lepton beams have LADDER nodes
            decay_density = ladders.compute_decay_density(momenta, masks, exchanged_mass, legs, limits)
            angular_density = jnp.where(lines.shape == LADDER, decay_density, angular_density)
        factor *= angular_density
    # A narrow resonance keeps its near tails, which no other channel resolves.
    window2 = jnp.maximum(density.width, NARROW_WIDTH * density.pole) ** 2
    damping = jnp.where(lines.sampled_first, window2 / ((s - density.pole) ** 2 + window2), 1.0)
    return trees.partition.compute_fraction(factor * damping, index)


class DecayMap(NamedTuple):
    """The map of one decay channel for each point."""

    trees: DecayChannels
    legs: Sequence[int]
    channel: Int[Array, " n"]
    limits: CutBounds
    bounds: tuple[Array, Array | float] | None  # of the total mass; None if it is fixed at `limits.energy`
    has_ladders: bool  # whether `trees` can have LADDER and FUSION nodes

    def _map_masses(self, values: Array, *, invert: bool) -> tuple[Array, Array, Array]:
        """Return all masses, mothers first, their u, and the Jacobian. `values` holds u, or s if `invert`."""

        def gather_channel_rows[Tree](tables: Tree) -> Tree:
            return jax.tree.map(lambda table: gather_rows(table, self.channel), tables)

        if any(
            self.limits.get_mass(leg).ndim for leg in self.legs
        ):  # in a chain, a mass differs between points
            densities = _build_mass_densities(gather_channel_rows(self.trees.lines), self.legs, self.limits)
        else:
            densities = gather_channel_rows(_build_mass_densities(self.trees.lines, self.legs, self.limits))
        relatives = gather_rows(self.trees.relatives, self.channel)
        ones = jnp.ones(self.channel.shape)
        masses = [*jnp.sqrt(densities.low), *(self.limits.get_mass(leg) * ones for leg in self.legs)]
        coordinates, jacobian = [], ones
        for k in range(len(self.legs) - 1):
            density = jax.tree.map(lambda column, k=k: column[k], densities)
            if k:
                max_mass = select_per_point(masses[:k], relatives[k, 0]) - select_per_point(
                    masses, relatives[k, 1]
                )
                low, high = density.low, jnp.minimum(density.high, jnp.maximum(max_mass, 0.0) ** 2)
            elif self.bounds:
                low = jnp.maximum(density.low, self.bounds[0] ** 2)
                high = jnp.minimum(density.high, self.bounds[1] ** 2)
            else:
                masses[0] = self.limits.energy * ones
                coordinates.append(ones / 2)
                continue
            is_open = high > low
            density = density._replace(low=low, high=jnp.where(is_open, high, low * (1 + 1e-3)))
            u = density.map_to_unit(values[k]) if invert else values[k]
            s, slope = density.map_from_unit(jnp.clip(u, 0, 1))
            masses[k], jacobian = jnp.sqrt(s), jacobian * jnp.where(is_open, slope / (2 * jnp.pi), 0.0)
            masses[k], jacobian = jax.lax.optimization_barrier((masses[k], jacobian))
            coordinates.append(u)
        return jnp.stack(masses), jnp.stack(coordinates), jacobian

    def _compute_two_body_decays(self, masses: Array) -> tuple[TwoPoleDensity, Array, Array, Array]:
        """Return for each decay the density of tan²(θ/2), the daughters' masses and E + |p|, and the volume."""
        decay_count = len(self.legs) - 1
        relatives = gather_rows(self.trees.relatives, self.channel)
        mother_masses, daughters = (
            masses[:decay_count],
            jnp.stack([select_per_point(masses, relatives[:, k]) for k in (2, 3)]),
        )
        (a, b), s = daughters, mother_masses**2
        momentum = kin.compute_safe_sqrt((s - (a + b) ** 2) * jnp.maximum(s - (a - b) ** 2, 0.0)) / (
            2 * mother_masses
        )
        light_cone_momenta = jnp.sqrt(daughters**2 + momentum[None] ** 2 + _MIN_S**3) + momentum[None]
        # A soft peak extends to tan²(θ/2) = s / s_mother, and the first decay's t-channel peak extends to the cuts.
        angles = [
            jnp.exp(-2 * y) for leg in self.legs if (y := self.limits.get_max_rapidity(leg)) is not None
        ]
        pt = reduce(jnp.maximum, [self.limits.compute_min_pt(leg) for leg in self.legs])
        forward_scale = (a[0] * b[0] + pt**2) / s[0] + reduce(jnp.maximum, angles, jnp.array(1e-4))
        peak_scale = jnp.minimum(
            (s / select_per_point(masses[:decay_count], relatives[:, 0]) ** 2).at[0].set(forward_scale)
            + 1e-6,
            1.0,
        )
        max_tan2: Array | float = TAIL_CUTOFF
        if self.has_ladders and not self.limits.hadronic:
            lines = self.trees.lines
            is_ladder = gather_rows(lines.shape, self.channel) == LADDER
            exchanged_mass = gather_rows(self.limits.masses[lines.mass_index], self.channel)
            peak_width = ladders.compute_peak_width(
                (s, a**2, b**2), self._gather_daughter_masks(), exchanged_mass, self.legs, self.limits
            )
            peak_scale, max_tan2 = (
                jnp.where(is_ladder, peak_width, peak_scale),
                jnp.where(is_ladder, TAIL_CUTOFF / peak_width, TAIL_CUTOFF),
            )
        soft = gather_rows(self.trees.angular_peaks, self.channel)
        density = TwoPoleDensity(
            0.0, max_tan2, jnp.where(soft[:, 1], peak_scale, 1.0), jnp.where(soft[:, 0], 1 / peak_scale, 1.0)
        )
        return density, daughters, light_cone_momenta, momentum / (4 * jnp.pi * mother_masses)

    def _trace_ladder(self, masses: Array, find_tan2: Callable[[int, TwoPoleDensity, Pair], Array]) -> Pair:
        """Apply `FusionNodes.trace_ladder` to the tree of each point. It needs `has_ladders`."""
        density, daughters, _, volume = self._compute_two_body_decays(masses)
        lines, (first, second), masses = (
            self.trees.lines,
            self._gather_daughter_masks(),
            masses[: len(volume)],
        )
        mothers = gather_rows(self.trees.relatives, self.channel)[:, 0]
        nodes = ladders.FusionNodes(
            gather_rows(lines.shape, self.channel) == FUSION,
            2 * mothers + (select_per_point(second, mothers) == first | second),
            gather_rows(self.trees.angular_peaks, self.channel)[:, 1],
            masses,
            daughters[0],
            daughters[1],
            4 * jnp.pi * masses * volume,
            gather_rows(self.limits.masses[lines.mass_index], self.channel),
            ladders.compute_cut_virtuality(masses**2, (first, second), self.legs, self.limits),
            jax.tree.map(lambda each: jnp.broadcast_to(each, volume.shape), density),
        )
        beam_masses = self.limits.get_mass(0), self.limits.get_mass(1)
        return jax.lax.optimization_barrier(nodes).trace_ladder(
            beam_masses, ladders.get_max_virtuality(self.limits), find_tan2
        )

    def _gather_daughter_masks(self) -> tuple[Array, Array]:
        return gather_rows(self.trees.first, self.channel), gather_rows(self.trees.second, self.channel)

    def map_forward(self, u: Float[Array, "3 decays n"]) -> tuple[Float[Array, "legs 4 n"], Array, Array]:
        """Return the momenta in the system's rest frame, its mass, and dΦ/du, with ds/2π if the mass is free."""
        masses, _, jacobian = self._map_masses(u[0], invert=False)
        density, daughters, light_cone_momenta, volume = self._compute_two_body_decays(masses)
        tilts = None
        if self.has_ladders:
            samples = []

            def sample_tan2(k: int, density: TwoPoleDensity, _: Pair) -> Array:
                samples.append(jax.lax.optimization_barrier(density.map_from_unit(u[1, k])))
                return samples[-1][0]

            tilts = self._trace_ladder(masses, sample_tan2)
            tan2, slope = map(jnp.stack, zip(*samples, strict=True))
        else:
            tan2, slope = density.map_from_unit(u[1])
        jacobian *= reduce(jnp.multiply, volume * slope / (1 + tan2) ** 2)
        angles = (*compute_polar_cos_sin(tan2), *compute_cos_sin(u[2]))
        leg_count = len(self.legs)

        def apply_decay(state: Array, step: tuple) -> tuple[Array, None]:
            # The state holds (p⁺, p⁻, px, py) of each leg, in the rest frame of its latest node.
            masks, (mass_a, mass_b), (plus_a, plus_b), (cos, sin, cos_phi, sin_phi), tilt = step
            first, second = (unpack_mask(mask, leg_count) for mask in masks)
            mass = jnp.where(first, mass_a[None], mass_b[None])
            light_cone_momentum = jnp.where(first, plus_a[None], plus_b[None])
            is_single_leg = (
                jnp.where(first, (masks[0] & (masks[0] - 1))[None], (masks[1] & (masks[1] - 1))[None]) == 0
            )
            plus = light_cone_momentum * jnp.where(
                is_single_leg, 1.0, state[0] / jnp.where(is_single_leg, 1.0, mass)
            )
            minus = mass / light_cone_momentum * jnp.where(is_single_leg, mass, state[1])
            sign = jnp.where(first, 1.0, -1.0)
            energy, pz, px, py = (plus + minus) / 2, sign * (plus - minus) / 2, sign * state[2], state[3]
            px, pz = cos[None] * px + sin[None] * pz, cos[None] * pz - sin[None] * px
            px, py = cos_phi[None] * px - sin_phi[None] * py, sin_phi[None] * px + cos_phi[None] * py
            if tilt:
                pz, px = rotate_to_axis((pz, px), (tilt[0][None], tilt[1][None]))
            return jnp.where(
                (first | second)[None], jnp.stack([energy + pz, energy - pz, px, py]), state
            ), None

        steps = jax.lax.optimization_barrier(
            (self._gather_daughter_masks(), tuple(daughters), tuple(light_cone_momenta), angles, tilts)
        )
        state, _ = jax.lax.scan(
            apply_decay, jnp.zeros((4, leg_count, len(self.channel))), steps, reverse=True
        )
        plus, minus, px, py = state
        return jnp.stack([(plus + minus) / 2, px, py, (plus - minus) / 2], axis=1), masses[0], jacobian

    def map_inverse(self, momenta: Float[Array, "legs 4 n"]) -> Float[Array, "3 decays n"]:
        """Return the coordinates of `momenta`, which are given in the system's rest frame."""
        first, second = self._gather_daughter_masks()
        s = _compute_node_masses2(first | second, momenta)
        masses, u_mass, _ = self._map_masses(s, invert=True)
        density, daughters, light_cone_momenta, _ = self._compute_two_body_decays(masses)

        def invert_decay(state: Array, step: tuple, tilt: Pair | None = None) -> tuple[Array, Pair]:
            masks, (mass_a, mass_b), (plus_a, plus_b) = step
            if tilt:
                pz, px = rotate_from_axis((state[3], state[1]), (tilt[0][None], tilt[1][None]))
                is_product = unpack_mask(masks[0] | masks[1], len(self.legs))
                state = jnp.where(is_product[None], jnp.stack([state[0], px, state[2], pz]), state)
            x, y, z = (sum_masked(masks[0], state[axis]) for axis in (1, 2, 3))
            pt2, phi = x**2 + y**2, kin.compute_angle(x, y)
            light_cone2 = (kin.compute_safe_sqrt(pt2 + z**2) + jnp.abs(z)) ** 2
            tan2 = jnp.where(z > 0, pt2 / (light_cone2 + kin.TINY), light_cone2 / (pt2 + kin.TINY))
            cos, sin, cos_phi, sin_phi = (
                each[None] for each in (*compute_polar_cos_sin(tan2), jnp.cos(phi), jnp.sin(phi))
            )
            in_first, in_second = (unpack_mask(mask, len(self.legs)) for mask in masks)
            energy, px, py, pz = state
            px, py = cos_phi * px + sin_phi * py, cos_phi * py - sin_phi * px
            sign = jnp.where(in_first, 1.0, -1.0)
            px, pz = sign * (cos * px - sin * pz), sign * (cos * pz + sin * px)
            boost = jnp.where(in_first, (mass_a / plus_a)[None], (mass_b / plus_b)[None])
            plus, minus = (energy + pz) * boost, (energy - pz) / jnp.where(boost > 0, boost, 1.0)
            boosted = jnp.stack([(plus + minus) / 2, px, py, (plus - minus) / 2])
            return jnp.where((in_first | in_second)[None], boosted, state), (tan2, phi)

        steps: Any = ((first, second), tuple(daughters), tuple(light_cone_momenta))
        state = jnp.swapaxes(momenta, 0, 1)
        if self.has_ladders:
            coordinates = []

            def measure_tan2(k: int, density: TwoPoleDensity, tilt: Pair) -> Array:
                nonlocal state
                step = jax.tree.map(lambda column: column[k], steps)
                state, (tan2, phi) = jax.lax.optimization_barrier(invert_decay(state, step, tilt))
                coordinates.append((density.map_to_unit(tan2), phi))
                return tan2

            self._trace_ladder(masses, measure_tan2)
            u_angle, phi = map(jnp.stack, zip(*coordinates, strict=True))
        else:
            tan2, phi = jax.lax.scan(invert_decay, state, steps)[1]
            u_angle = density.map_to_unit(tan2)
        return jnp.stack([u_mass, u_angle, phi / (2 * jnp.pi) % 1])
