"""The Lorentz invariants of a batch of points, and the dipole functions and decay angles computed from them."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdip.dipoles.kernels import DipoleInvariants, KernelValues, evaluate_kernel
from jaxdip.surrogate.feature_layout import FeatureLayout

# Invariants are clipped to [MIN_INVARIANT, 1 / MIN_INVARIANT] × ŝ, which keeps every later float32 operation finite.
MIN_INVARIANT = 1e-10


def compute_dot_products(
    momenta: Float[Array, "legs 4 n"], i: np.ndarray, j: np.ndarray
) -> Float[Array, "rows n"]:
    """Return p_i·p_j for each pair of leg indices. XLA runs the explicit sum faster than a reduction."""
    e, x, y, z = jnp.split(gather_rows(momenta, i) * gather_rows(momenta, j), 4, axis=1)
    return (e - x - y - z)[:, 0]


def gather_rows(array: Array | np.ndarray, indices: Array | np.ndarray) -> Array:
    """Return `array[indices]` without bounds checks. `indices` must be in range and not negative."""
    return jnp.asarray(array).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


class Invariants(NamedTuple):
    """Invariants that are computed in float64, which resolves collinear momenta, and then rounded to float32."""

    s: Float[Array, "1 n"]  # ŝ in GeV²
    pairs: Float[Array, "pairs n"]  # 2 p_i·p_j / ŝ, in the order of `enumerate_leg_pairs`
    dot_products: Float[Array, "pairs n"]  # p_i·p_j in GeV², not rounded

    def get_pairs(self, i: Any, j: Any) -> Float[Array, "rows n"]:
        """Return the rows of `pairs` for the leg indices `i` and `j`. NumPy indices are resolved at trace time."""
        xp = jnp if isinstance(i, jax.Array) else np
        low, high = xp.minimum(i, j), xp.maximum(i, j)
        return gather_rows(self.pairs, (high * (high - 1) // 2 + low).astype(np.int32))


def enumerate_leg_pairs(leg_count: int) -> tuple[np.ndarray, ...]:
    """Return the leg indices (i, j) with i > j, in the order of the rows of `Invariants.pairs`."""
    return np.tril_indices(leg_count, -1)


def compute_invariants(layout: FeatureLayout, momenta: Float[Array, "legs 4 n"]) -> Invariants:
    i, j = enumerate_leg_pairs(layout.leg_count)
    dot_products = jax.lax.optimization_barrier(compute_dot_products(momenta, i, j))
    rounded = dot_products.astype(jnp.float32)
    s = (
        jnp.sum(layout.mass_squared[: layout.incoming_count]).astype(jnp.float32)
        + 2 * (layout.incoming_count - 1) * rounded[:1]
    )
    s = jnp.clip(s, MIN_INVARIANT, MIN_INVARIANT**-1.5)
    pairs = jnp.clip(rounded * (2 / s), MIN_INVARIANT, 1 / MIN_INVARIANT)
    s, pairs = jax.lax.optimization_barrier((s, pairs))
    return Invariants(s, pairs, dot_products)


def compute_dipole_kernels(layout: FeatureLayout, invariants: Invariants) -> KernelValues:
    """Return the dipoles of `layout` as arrays [dipoles, n], with their values in units of 1/ŝ."""
    i, j, k = np.array(layout.dipoles).T
    mass_squared, is_quark = layout.mass_squared.astype(jnp.float32)[:, None], layout.is_non_gluon[:, None]
    if is_massive := "heavy" in layout.roles:
        # Work in GeV², where the masses are the same for all points.
        invariants = invariants._replace(pairs=invariants.pairs * invariants.s)
    triple = DipoleInvariants(
        *(invariants.get_pairs(i, j), invariants.get_pairs(i, k), invariants.get_pairs(j, k)),
        *(gather_rows(is_quark, i), gather_rows(is_quark, j)),
        *(i[:, None] < layout.incoming_count, k[:, None] < layout.incoming_count),
        (gather_rows(mass_squared, i), gather_rows(mass_squared, j), gather_rows(mass_squared, k))
        if is_massive
        else None,
    )
    kernels = evaluate_kernel(triple)
    return kernels._replace(value=kernels.value * invariants.s) if is_massive else kernels


class DecayAngles(NamedTuple):
    """The direction n of a pair's first leg relative to the velocities v of other legs, in the pair's rest frame."""

    energies: Float[Array, "rows n"]  # 2 p·(p₁ + p₂)/ŝ of each other leg
    cos_theta: Float[Array, "rows n"]  # n·v of each other leg
    cos_collins_soper: Float[Array, "pairs n"]  # n·(v - v′)/|v - v′| of each two other legs


def compute_decay_angles(
    invariants: Invariants, first_legs: Any, second_legs: Any, other_legs: Any
) -> DecayAngles:
    """Return the angles of several pairs: `first_legs` and `second_legs` are [pairs], `other_legs` [pairs, legs]."""
    other_count = other_legs.shape[1]
    a, b = (
        invariants.get_pairs(legs.repeat(other_count), other_legs.ravel())
        for legs in (first_legs, second_legs)
    )
    energies, cos_theta = jax.lax.optimization_barrier((a + b, (a - b) / (a + b)))
    i, j = (
        (other_count * np.arange(len(first_legs))[:, None] + legs[None]).ravel()
        for legs in enumerate_leg_pairs(other_count)
    )
    mass_ratio = invariants.get_pairs(first_legs[i // other_count], second_legs[i // other_count])
    axis_norm_squared = (4 * mass_ratio / gather_rows(energies, i)) * (
        invariants.get_pairs(other_legs.ravel()[i], other_legs.ravel()[j]) / gather_rows(energies, j)
    )
    projection = gather_rows(cos_theta, i) - gather_rows(cos_theta, j)
    return DecayAngles(
        energies, cos_theta, jnp.clip(projection / jnp.sqrt(axis_norm_squared + MIN_INVARIANT), -1, 1)
    )


def clip_magnitude(value: Array) -> Array:
    """Return |value| with an upper bound. A NaN, which rounding can cause at a degenerate point, becomes zero."""
    magnitude = jnp.abs(value)
    return jnp.minimum(jnp.where(magnitude > 0, magnitude, 0), MIN_INVARIANT**-2)
