"""The densities of the steps in `collider`, and the factors of its partition of unity.

They follow QCD at high energy: d²pT dy / mT² for each cluster, and dz dk² / (z k²) for each splitting. The constants
here affect only the efficiency.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdip.phasespace.channels.clusters import ClusterSteps
from jaxdip.phasespace.densities import TAIL_CUTOFF, AlignedDensity, TwoPoleDensity
from jaxdip.phasespace.frames import LightCone, Pair, normalise_vector, rotate_from_axis, rotate_to_axis
from jaxdip.phasespace.tables import sum_masked
from jaxdip.physics import kinematics as kin
from jaxdip.physics.bounds import CutBounds

# A splitting's factor in the partition vanishes above s = COLLINEAR_RANGE mT₁ mT₂, or ΔR ≈ 1. Below that, the parent
# has at least MIN_PT_FRACTION of its jets' summed pT, and each jet's z is at least MIN_Z_FRACTION of its pT fraction.
COLLINEAR_RANGE, MIN_PT_FRACTION, MIN_Z_FRACTION = 1.1, 0.85, 0.72
POLE_OFFSET = 0.3  # the distance of a density's pole from zero, as a fraction of the squared cut
RAPIDITY_WIDENING = 0.015  # widens the rapidity plateau like a mass of this fraction of the collision energy
PDF_FALLOFF_X = 0.2  # the x above which the PDFs fall steeply


class StepScales(NamedTuple):
    """The sums of the masses and of the pT cuts, for each of the two sets of objects in a step."""

    first_mass: Array
    second_mass: Array
    first_pt: Array
    second_pt: Array


class TwoCentreDensity(NamedTuple):
    """The density 1 / ((p² + a²)((p + K)² + b²)) of a transverse vector p, aligned with a cut |p| > c.

    With the real axis along -K, the Möbius map w = (p - c² q) / (1 - q p) preserves the circle |p| = c and makes the
    density depend on |w| alone.
    """

    radius2: AlignedDensity  # the density of |w|²
    axis: Pair
    q: Array
    shift: Array  # c² q

    @staticmethod
    def from_recoil(recoil: Pair, cut: Array, a2: Array, b2: Array, bounds: Pair) -> TwoCentreDensity:
        """Build the density for K = `recoil`. `bounds` are the minimum |p| (c or 0), and the maximum if K = 0."""
        k, axis = normalise_vector(-recoil[0], -recoil[1])
        scale_sum = k**2 + b2 + cut**2
        q = 2 * k / (scale_sum + jnp.sqrt(((k - cut) ** 2 + b2) * ((k + cut) ** 2 + b2)))
        second_pole = ((k - cut**2 * q) ** 2 + b2) / ((1 - q * k) ** 2 + q**2 * b2)
        low, high = bounds[0] ** 2, jnp.where(k > 0, TAIL_CUTOFF * second_pole, bounds[1] ** 2)
        radius2 = TwoPoleDensity(low, jnp.maximum(high, (low + 1) * (1 + 1e-9)), a2, second_pole)
        return TwoCentreDensity(AlignedDensity(radius2, cut**2), axis, q, cut**2 * q)

    def map_from_unit(self, u: Array, cos: Array, sin: Array) -> tuple[Pair, Array]:
        """Return the vector p, and d²p / (du dφ/2π)."""
        (radius2, slope), q, shift = self.radius2.map_from_unit(u), self.q, self.shift
        radius = kin.compute_safe_sqrt(radius2)
        x, y = radius * cos, radius * sin
        inverse = 1 / ((1 + q * x) ** 2 + (q * y) ** 2 + kin.TINY)
        stretch = (1 - q * shift) * inverse
        parallel = (shift + (1 + q * shift) * x + q * radius2) * inverse
        return rotate_to_axis((parallel, y * stretch), self.axis), jnp.pi * slope * stretch**2

    def map_to_unit(self, p: Pair) -> Pair:
        """Return u and the azimuth of w."""
        (x, y), q, shift = rotate_from_axis(p, self.axis), self.q, self.shift
        radius2 = ((x - shift) ** 2 + y**2) / ((1 - q * x) ** 2 + (q * y) ** 2)
        return self.radius2.map_to_unit(radius2), kin.compute_angle(
            (x - shift) * (1 - q * x) - q * y**2, y * (1 - q * shift)
        )


def build_pt_density(
    split: ClusterSteps, scales: StepScales, recoil: Pair, bounds: Pair, required_pt: Array
) -> TwoCentreDensity:
    """Return the density of a new cluster's pT. The cuts demand `required_pt` of this or of a later cluster."""
    min_pt, summed_pt_cuts = bounds[0], scales.second_pt
    pole_offset = jnp.where(
        min_pt > 0, 0.0, jnp.where(split.is_quark_pair, 1.0, POLE_OFFSET) * summed_pt_cuts**2 + 1.0
    )
    cluster_scale2 = (
        scales.second_mass**2 + pole_offset + jnp.where(split.is_last_cluster, required_pt**2, 0.0)
    )
    # A scale below the mass approximates the effect of the falling PDFs.
    recoil_scale2 = 0.4 * scales.first_mass**2 + scales.first_pt**2 + required_pt**2 + 1.0
    typical_min_pt = jnp.where(
        split.is_quark_pair | (scales.second_mass > 0), 0.0, MIN_PT_FRACTION * summed_pt_cuts
    )
    return TwoCentreDensity.from_recoil(
        recoil, jnp.where(min_pt > 0, min_pt, typical_min_pt), cluster_scale2, recoil_scale2, bounds
    )


def build_z_density(split: ClusterSteps, scales: StepScales, pt: Array) -> AlignedDensity:
    """Return the density of z / (1 - z), where the second set has the fraction z of a parent with this `pt`."""
    first = jnp.sqrt(scales.first_mass**2 + POLE_OFFSET * scales.first_pt**2 + 1.0)
    second = jnp.sqrt(scales.second_mass**2 + POLE_OFFSET * scales.second_pt**2 + 1.0)
    low = jnp.where(split.second_is_soft, second / (second + pt), 1.0)
    density = TwoPoleDensity(
        1 / TAIL_CUTOFF, TAIL_CUTOFF, low, jnp.where(split.first_is_soft, (first + pt) / first, 1.0)
    )
    scale = jnp.where(split.is_quark_pair, 0.0, MIN_Z_FRACTION) / jnp.maximum(
        pt, scales.first_pt + scales.second_pt + 1.0
    )
    first, second = scale * scales.first_pt + 1 / TAIL_CUTOFF, scale * scales.second_pt
    return AlignedDensity(density, second / (1 - second), (1 - first) / first)


def _select_emitter_mass(split: ClusterSteps, limits: CutBounds) -> Array:
    """Return the mass of the particle that radiates in each splitting. It is that of a coloured final leg, or 0."""
    mass, legs = jnp.zeros(split.packed.shape), limits.legs
    for leg in legs.list_final():
        if limits.can_be_massive(leg) and leg not in legs.colourless:
            mass = jnp.where(split.emitter_mass_index == limits.mass_indices[leg], limits.get_mass(leg), mass)
    return mass


def build_k2_density(
    split: ClusterSteps, scales: StepScales, pt: Array, fractions: Pair, limits: CutBounds
) -> AlignedDensity:
    """Return the density of k², the squared momentum transverse to the parent. `fractions` are 1 - z and z."""
    (z_bar, z), cuts = fractions, limits.cuts
    first, second = jnp.maximum(z_bar * pt, scales.first_pt), jnp.maximum(z * pt, scales.second_pt)
    unit_k2 = z * z_bar * (first * second + 1.0)  # k² at ΔR = 1
    radius = jnp.maximum(0.0 if cuts.jet_dr is None else cuts.jet_dr, 0.05)
    if cuts.jet_kt is not None:
        radius = jnp.maximum(radius, cuts.jet_kt * cuts.kt_radius / (jnp.minimum(first, second) + 1.0))
    line_mass = _select_emitter_mass(split, limits)
    mass_term = jnp.maximum(
        z * scales.first_mass**2 + z_bar * scales.second_mass**2 - z * z_bar * line_mass**2, 0.0
    )
    first_pole, max_k2 = mass_term + POLE_OFFSET * unit_k2 * radius**2, z * z_bar * limits.energy**2
    return AlignedDensity(
        TwoPoleDensity(0.0, max_k2, first_pole, first_pole + unit_k2),
        jnp.where(mass_term > 0, 0.0, 0.9 * unit_k2 * radius**2),
        jnp.where(
            split.is_quark_pair | split.is_heavy_pair, max_k2, mass_term + 1.5 * COLLINEAR_RANGE * unit_k2
        ),
    )


def compute_daughter_pts(scales: StepScales, pt: Array, fractions: Pair, k2: Array, cos: Array) -> Pair:
    """Estimate the pT of both sets after a splitting. This is exact for a cluster of two objects."""
    mt2_over_fraction = [(mass**2 + k2) / share for mass, share in zip(scales[:2], fractions, strict=True)]
    plus = jnp.sqrt(mt2_over_fraction[0] + mt2_over_fraction[1] + pt**2 + kin.TINY) + pt
    first, second = (
        kin.compute_safe_sqrt((share * plus - each / plus) ** 2 / 4 + k2 * cos**2)
        for share, each in zip(fractions, mt2_over_fraction, strict=True)
    )
    return first, second


def build_rapidity_density(plus: Array, minus: Array, mt: Array, energy: Array | float) -> TwoPoleDensity:
    """Return the density of e^y, about dy / ŝ, for a cluster added to a system with E ± pz = `plus`, `minus`."""
    widening = 1 + RAPIDITY_WIDENING * energy / jnp.sqrt(plus * minus)
    max_s = jnp.maximum(energy**2, 2 * mt * jnp.sqrt(plus * minus))
    return TwoPoleDensity(
        mt * plus / max_s, max_s / (mt * minus), mt / (minus * widening), plus * widening / mt
    )


def build_boost_density(low: Array, high: Array, x1: Array, x2: Array) -> TwoPoleDensity:
    """Return the density of e^Y for the whole event, which has the momentum fractions `x1` and `x2` at Y = 0."""
    return TwoPoleDensity(low, high, x2 / PDF_FALLOFF_X, PDF_FALLOFF_X / x1)


def compute_splitting_factor(split: ClusterSteps, limits: CutBounds, momenta: LightCone, mt: Array) -> Array:
    """Approximate |M|² for each splitting, relative to |M|² for the emission of both sets from the beams."""
    plus, minus, px, py = (sum_masked(split.first | split.second, each) for each in momenta)
    mt2, pt2 = plus * minus, px**2 + py**2
    first, second = sum_masked(split.first, mt), sum_masked(split.second, mt)
    summed_mt, virtuality = (
        first + second,
        jnp.maximum(mt2 - pt2 - _select_emitter_mass(split, limits) ** 2, 1e-12 * mt2),
    )
    # The splitting function is 1/z for each vector boson. An overestimate is safe: it removes points from the
    # channel without this splitting, which would sample them badly.
    poles = jnp.where(split.first_is_soft, summed_mt / 2, first) * jnp.where(
        split.second_is_soft, summed_mt / 2, second
    )
    # Two jets form a cluster only at small ΔR, and a heavy-quark pair does so mainly at small pT / mT.
    collinear_weight = jnp.maximum(1 - virtuality / (COLLINEAR_RANGE * first * second), 0.0) ** 2
    threshold_weight = (mt2 / (pt2 + 0.05 * mt2)) ** 2 / 2
    range_weight = jnp.where(
        split.is_heavy_pair, threshold_weight, jnp.where(split.is_quark_pair, 0.3, collinear_weight)
    )
    return 12 * range_weight * poles * first * second / (summed_mt**2 * virtuality)
