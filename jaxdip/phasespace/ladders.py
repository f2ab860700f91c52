"""The angular peak of a t-channel propagator between two beams, for the maps and for the partition of unity.

A ladder node splits off the legs at one end of a chain of t-channel propagators. Its decay angle θ has the density
1 / (sin²θ / 4 + w), where w is the width of the peak in sin²(θ/2).

A fusion node is Byckling and Kajantie's t-channel step: two momenta enter it, one from the side of each beam, and the
first is its polar axis. The propagator's t is then linear in cos θ, at any depth of the ladder.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxdip.phasespace.channels.trees import HEAVY_EXCHANGE_MASS
from jaxdip.phasespace.densities import TAIL_CUTOFF, TwoPoleDensity
from jaxdip.phasespace.frames import Pair, compute_polar_cos_sin, normalise_vector
from jaxdip.phasespace.tables import Table, select_per_point, sum_masked
from jaxdip.physics import kinematics as kin
from jaxdip.physics.bounds import CutBounds

_MIN_PEAK_WIDTH = 1e-13  # a smaller |t| / s is dominated by rounding errors
_UNCUT_PEAK_WIDTH = 1e-4  # where no cut applies to either daughter, and the beams are massless
_MIN_SPAN = 1e-12  # GeV²; keeps the peak width finite at threshold
_MIN_VIRTUALITY = 1e-2  # GeV²; ends the peak of a fusion node where no mass or cut does
_HEAVY_PEAK_RANGE = 20.0  # in widths of the peak; beyond it, the density for a heavy exchange falls as 1/t²
_MAX_PARTON_VIRTUALITY = 200.0**2  # GeV²; beyond it, the PDFs make a massless exchange fall as 1/t² too


def _compute_t_span(s: Array, first_s: Array, second_s: Array) -> Array:
    """Return t_max - t_min = 2 |p| √s, from the squared masses of a node and of its daughters."""
    return kin.compute_safe_sqrt((s - first_s - second_s) ** 2 - 4 * first_s * second_s) + _MIN_SPAN


def _compute_single_leg_cuts(masks: tuple[Table, Table], legs: Sequence[int], limits: CutBounds) -> Pair:
    """Return the largest minimum pT and minimum tan²(θ/2) among those of both `masks` that hold a single leg."""

    def select_single_leg_bound(bounds: list[Array]) -> Array:
        first, second = (jnp.where(mask & (mask - 1) == 0, sum_masked(mask, bounds), 0.0) for mask in masks)
        return jnp.maximum(first, second)

    min_pt = select_single_leg_bound([limits.compute_min_pt(leg) for leg in legs])
    min_angle = select_single_leg_bound(
        [jnp.zeros(()) if (y := limits.get_max_rapidity(leg)) is None else jnp.exp(-2 * y) for leg in legs]
    )
    return min_pt, min_angle


def compute_peak_width(
    squared_masses: tuple[Array, Array, Array],
    daughter_masks: tuple[Table, Table],
    exchanged_mass: Array,
    legs: Sequence[int],
    limits: CutBounds,
) -> Array:
    """Return the sin²(θ/2) below which a cut, or the propagator's minimum virtuality, ends the 1/t peak.

    `squared_masses` are those of the node and of its two daughters.
    """
    (s, first_s, second_s), span = squared_masses, _compute_t_span(*squared_masses)
    min_virtuality = 2 * first_s * second_s / (jnp.abs(s - first_s - second_s) + span)
    min_pt, min_angle = _compute_single_leg_cuts(daughter_masks, legs, limits)
    cut = jnp.maximum(s * (min_pt / span) ** 2, min_angle)
    uncut_width = 0.0 if limits.can_be_massive(0) or limits.can_be_massive(1) else _UNCUT_PEAK_WIDTH
    width = (exchanged_mass**2 + min_virtuality) / span + jnp.where(cut > 0, cut, uncut_width)
    return jnp.clip(width, _MIN_PEAK_WIDTH, 1.0)


def compute_decay_density(
    momenta: Float[Array, "legs 4 n"],
    daughter_masks: tuple[Table, Table],
    exchanged_mass: Array,
    legs: Sequence[int],
    limits: CutBounds,
) -> Float[Array, "nodes n"]:
    """Return the approximate density of each node's two-body decay, relative to an isotropic massless decay."""
    first, second = (
        jnp.stack([sum_masked(mask, momenta[:, axis]) for axis in range(4)]) for mask in daughter_masks
    )
    parent = first + second
    s, first_s, second_s = (jnp.abs(kin.compute_mass2(each)) + _MIN_SPAN for each in (parent, first, second))
    # The polar axis is the node's direction of flight. The root is at rest, and has the beam as its axis.
    is_root = (daughter_masks[0] | daughter_masks[1]) == 2 ** len(legs) - 1
    axis = jnp.stack([jnp.where(is_root, beam, parent[k]) for k, beam in enumerate((0.0, 0.0, 1.0), 1)])
    kt2 = jnp.sum(jnp.cross(first[1:], axis, axis=0) ** 2, 0) / (jnp.sum(axis**2, 0) + kin.TINY)
    span = _compute_t_span(s, first_s, second_s)
    width = compute_peak_width((s, first_s, second_s), daughter_masks, exchanged_mass, legs, limits)
    return s / span / ((kt2 * s / span**2 + width) * 2 * jnp.log1p(0.5 / width))


def compute_cut_virtuality(
    s: Array, masks: tuple[Table, Table], legs: Sequence[int], limits: CutBounds
) -> Array:
    """Return the -t below which the cuts on a single leg in `masks` end the peak of a node of squared mass `s`."""
    min_pt, min_angle = _compute_single_leg_cuts(masks, legs, limits)
    return jnp.maximum(min_pt**2, s * min_angle) + _MIN_VIRTUALITY


def get_max_virtuality(limits: CutBounds) -> float:
    """Return the -t, above the start of its peak, at which the density for a massless exchange turns to 1/t²."""
    return _MAX_PARTON_VIRTUALITY if limits.hadronic else math.inf


def compute_fusion_density(
    momenta: Float[Array, "legs 4 n"],
    s: Array,
    exchange_mask: Table,
    exchanged_mass: Array,
    legs: Sequence[int],
    limits: CutBounds,
) -> Float[Array, "nodes n"]:
    """Return the approximate density of each fusion node's decay, relative to an isotropic massless decay."""
    emitted = jnp.stack([sum_masked(exchange_mask, momenta[:, axis]) for axis in range(4)])
    total = momenta.sum(0)
    virtuality = jnp.abs((total[0] + total[3])[None] * (emitted[0] - emitted[3]) - kin.compute_mass2(emitted))
    s = jnp.abs(s) + _MIN_SPAN
    masks = exchange_mask, exchange_mask ^ 2 ** len(legs) - 1
    near = exchanged_mass**2 + compute_cut_virtuality(s, masks, legs, limits)
    far = jnp.where(
        exchanged_mass > HEAVY_EXCHANGE_MASS,
        _HEAVY_PEAK_RANGE * near,
        jnp.minimum(s, get_max_virtuality(limits)) + 3 * near,
    )
    return s * far / ((virtuality + near) * (virtuality + far) * jnp.log(far / near))


class FusionNodes(NamedTuple):
    """The decays of one tree for each point, mothers first. Each field has the shape `[decays, n]`.

    Attributes:
        is_fusion: whether the node is a fusion node. Any other keeps its helicity frame and its density.
        source: twice the index of the node's mother, plus 1 if the node is its second daughter.
        first_is_forward: whether the first daughter is on the side of beam 0.
        momentum: the daughters' |p| in the node's rest frame.
        cut_virtuality: see `compute_cut_virtuality`.
        density: the density of tan²(θ/2) for a node that is not a fusion node.
    """

    is_fusion: Array
    source: Array
    first_is_forward: Array
    mass: Array
    first_mass: Array
    second_mass: Array
    momentum: Array
    exchanged_mass: Array
    cut_virtuality: Array
    density: TwoPoleDensity

    def _build_density(self, max_t: Array, span: Array, max_virtuality: float) -> TwoPoleDensity:
        """Return one node's density of tan²(θ/2), where t = `max_t` - `span` sin²(θ/2) for a forward first daughter."""
        width = jnp.clip(
            (jnp.abs(self.exchanged_mass**2 - max_t) + self.cut_virtuality) / span, _MIN_PEAK_WIDTH, 10.0
        )
        near = width / (1 + width)
        is_heavy = self.exchanged_mass > HEAVY_EXCHANGE_MASS
        light_ratio = span / (max_virtuality + 3 * width * span) if max_virtuality < math.inf else 0.0
        far = 1 / (1 + jnp.where(is_heavy, 1 / (_HEAVY_PEAK_RANGE * width), light_ratio))
        a, b = (
            jnp.where(self.first_is_forward, near, 1 / far),
            jnp.where(self.first_is_forward, far, 1 / near),
        )
        density = TwoPoleDensity(0.0, TAIL_CUTOFF * jnp.maximum(b, 1.0), a, b)
        return jax.tree.map(lambda new, old: jnp.where(self.is_fusion, new, old), density, self.density)

    def trace_ladder(
        self,
        beam_masses: Pair,
        max_virtuality: float,
        find_tan2: Callable[[int, TwoPoleDensity, Pair], Array],
    ) -> Pair:
        """Return the cosine and sine of the angle about y, from each node's helicity axis to its polar axis.

        These depend on the mother's decay angle. `find_tan2(index, density, (cosine, sine))` returns a node's
        tan²(θ/2), and is called once for each node, in order.
        """
        ones = jnp.ones_like(self.mass[0])
        # For both daughters of each earlier node: the two squared momenta that enter it, and that cosine and sine.
        daughters: list[tuple[Array, ...]] = []
        tilts = []
        for k in range(len(self.mass)):
            node = jax.tree.map(lambda column, k=k: column[k], self)
            inherited = [select_per_point(each, node.source) for each in zip(*daughters, strict=True)]
            t0, t1, cos, sin = inherited or [
                beam_masses[0] ** 2 * ones,
                beam_masses[1] ** 2 * ones,
                ones,
                0 * ones,
            ]
            tilts.append((jnp.where(node.is_fusion, cos, 1.0), jnp.where(node.is_fusion, sin, 0.0)))
            forward, s = node.first_is_forward, node.mass**2
            energy0 = (s + t0 - t1) / (2 * node.mass)
            q = kin.compute_safe_sqrt(energy0**2 - t0)
            forward_mass2 = jnp.where(forward, node.first_mass, node.second_mass) ** 2
            forward_energy = kin.compute_safe_sqrt(forward_mass2 + node.momentum**2)
            max_t = t0 + forward_mass2 - 2 * (energy0 * forward_energy - q * node.momentum)
            span = 4 * q * node.momentum + _MIN_SPAN
            tan2 = find_tan2(k, node._build_density(max_t, span, max_virtuality), tilts[-1])
            t = jnp.where(node.is_fusion, max_t - span * jnp.where(forward, tan2, 1.0) / (1 + tan2), 0.0)
            cos, sin = compute_polar_cos_sin(tan2)
            for sign, mass, is_forward in ((1, node.first_mass, forward), (-1, node.second_mass, ~forward)):
                # In the daughter's helicity frame, this is the direction of the momentum that enters it from the
                # side of beam 0, which is opposite to that from the side of beam 1.
                energy = jnp.where(is_forward, energy0, energy0 - node.mass)
                parallel = (
                    sign * q * cos * kin.compute_safe_sqrt(mass**2 + node.momentum**2)
                    - node.momentum * energy
                )
                _, axis = normalise_vector(parallel, -sign * q * sin * mass)
                daughters.append((jnp.where(is_forward, t0, t), jnp.where(is_forward, t, t1), *axis))
            daughters[-2:] = jax.lax.optimization_barrier(daughters[-2:])
        cosines, sines = zip(*tilts, strict=True)
        return jnp.stack(cosines), jnp.stack(sines)
