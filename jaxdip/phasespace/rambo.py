"""RAMBO in its invertible form, with 3n - 4 coordinates for n particles (Plätzer, arXiv:1308.2922)."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxdip.errors import SamplingError
from jaxdip.phasespace.frames import compute_cos_sin
from jaxdip.physics import kinematics as kin

type Masses = Sequence[ArrayLike] | Float[ArrayLike, " particles"] | None


def _compute_cdf(v: Array, k: int) -> Array:
    """Return the cumulative distribution of v, the ratio of the squared masses of k and of k + 1 massless legs."""
    return v ** (k - 1) * (k - (k - 1) * v)


def _compute_quantile(r: Array, k: int) -> Array:
    """Invert `_compute_cdf` by Newton's method on the logits of r and v, which are almost proportional."""
    r = jnp.clip(r, 1e-30, 1 - 1e-16)
    if k == 2:
        return r / (1 + jnp.sqrt(1 - r))
    odds = r / (1 - r)
    ratio = jnp.exp(jnp.log(odds / k) / (k - 1)) + jnp.sqrt(odds * math.comb(k, 2)) * r**2
    for _ in range(3 + k // 4):
        one_minus_v = 1 / (1 + ratio)
        v = ratio * one_minus_v
        cdf = _compute_cdf(v, k)
        reduced_complement = sum((j + 1) * v**j for j in range(k - 1))  # (1 - cdf) / (1 - v)²
        inverse_slope = (k - (k - 1) * v) * reduced_complement / (k * (k - 1))
        ratio = jax.lax.optimization_barrier(
            ratio * jnp.exp(jnp.log(odds * reduced_complement * one_minus_v**2 / cdf) * inverse_slope)
        )
    return ratio / (1 + ratio)


def _validate_masses(masses: Masses, particle_count: int) -> Array:
    values = jnp.zeros(particle_count) if masses is None else jnp.asarray(masses, float)
    if values.shape != (particle_count,):
        raise SamplingError(
            f"RAMBO needs one mass for each of {particle_count} particles, not the shape {values.shape}."
        )
    return values


@partial(jax.jit, static_argnames="beams")
def rambo(
    u: Float[ArrayLike, "*batch dim"],
    energy: Float[ArrayLike, "*#batch"],
    masses: Masses = None,
    *,
    beams: bool = False,
) -> tuple[Float[Array, "*batch legs 4"], Float[Array, "*batch"]]:
    """Map points of the unit hypercube to n momenta that sum to (energy, 0, 0, 0).

    Args:
        u: points `[..., 3n - 4]` of the unit hypercube, for n ≥ 2 particles.
        energy: the total energy in GeV. Below the sum of the masses the weight is zero.
        masses: one mass for each particle, in GeV. By default all are massless, and the weight is constant.
        beams: whether to prepend two massless incoming legs, as `matrix_element` expects.

    Returns:
        The momenta `[..., legs, 4]`, and the weight dΦₙ/du `[...]` with all its factors of 2π.

    Raises:
        SamplingError: if the last axis of `u` is not 3n - 4 long, or `masses` does not have n entries.

    Example:
        >>> momenta, weight = jaxdip.rambo(np.array([0.25, 0.75]), 100.0)
        >>> momenta.shape, round(8 * np.pi * float(weight), 6)
        ((2, 4), 1.0)
    """
    u = jnp.asarray(u, float)
    if u.ndim == 0 or u.shape[-1] % 3 != 2:
        raise SamplingError(f"RAMBO takes 3n - 4 coordinates for n ≥ 2 particles, not the shape {u.shape}.")
    n, rows = (u.shape[-1] + 4) // 3, jax.lax.optimization_barrier(jnp.moveaxis(u, -1, 0))
    m = _validate_masses(masses, n)
    energy = jnp.broadcast_to(jnp.asarray(energy, float), u.shape[:-1])
    is_above_threshold = energy > m.sum()
    kinetic_energy = jnp.where(is_above_threshold, energy - m.sum(), 1.0)
    mass, zero = kinetic_energy + m.sum(), jnp.zeros_like(energy)
    weight = (
        is_above_threshold
        * (2 * jnp.pi) ** (4 - 3 * n)
        * (jnp.pi / 2) ** (n - 1)
        * kinetic_energy ** (2 * n - 4)
    )
    weight /= math.factorial(n - 1) * math.factorial(n - 2)
    incoming = [jnp.stack([mass / 2, zero, zero, sign * mass / 2]) for sign in (1, -1)]
    system, outgoing = jnp.stack([mass, zero, zero, zero]), []
    for i in range(n - 1):
        # The system emits particle i. The remaining particles have the fraction √v of its kinetic energy.
        v = _compute_quantile(rows[i], n - 1 - i) if i < n - 2 else zero
        remaining_kinetic = kinetic_energy * kin.compute_safe_sqrt(v)
        remaining_mass = remaining_kinetic + m[i + 1 :].sum()
        product = (
            (kinetic_energy - remaining_kinetic)
            * (mass + remaining_mass + m[i])
            * (mass + remaining_mass - m[i])
            * (mass - remaining_mass + m[i])
        )
        momentum = kin.compute_safe_sqrt(product) / (2 * mass)
        if masses is not None:
            weight *= (
                2 * momentum / (mass * (1 - v)) * (remaining_mass / remaining_kinetic if i < n - 2 else 1.0)
            )
        u_polar, (cos, sin) = rows[n - 2 + 2 * i], compute_cos_sin(rows[n - 1 + 2 * i])
        pt = 2 * momentum * kin.compute_safe_sqrt(u_polar * (1 - u_polar))
        emitted_energy = momentum if masses is None else jnp.sqrt(momentum**2 + m[i] ** 2)
        emitted = jnp.stack([emitted_energy, pt * cos, pt * sin, momentum * (2 * u_polar - 1)])
        emitted, remaining_mass = jax.lax.optimization_barrier((emitted, remaining_mass))
        outgoing.append(jax.lax.optimization_barrier(kin.boost_from_rest(emitted, system, mass)))
        system, mass, kinetic_energy = system - outgoing[-1], remaining_mass, remaining_kinetic
    momenta = jnp.stack([*incoming * beams, *outgoing, system])
    return jnp.moveaxis(momenta, (0, 1), (-2, -1)), weight


@jax.jit
def rambo_inverse(
    momenta: Float[ArrayLike, "*batch legs components"], masses: Masses = None
) -> Float[Array, "*batch dim"]:
    """Invert `rambo`.

    Args:
        momenta: the outgoing momenta `[..., n, 4]` in their centre-of-mass frame.
        masses: one mass for each particle, in GeV. By default all are massless.

    Returns:
        The points `[..., 3n - 4]` that `rambo` maps to `momenta`.

    Raises:
        SamplingError: if there are fewer than two four-momenta, or `masses` does not have n entries.

    Example:
        >>> momenta, _ = jaxdip.rambo(np.array([0.25, 0.75]), 100.0)
        >>> np.asarray(jaxdip.rambo_inverse(momenta)).round(6).tolist()
        [0.25, 0.75]
    """
    momenta = jnp.asarray(momenta, float)
    if momenta.ndim < 2 or momenta.shape[-2] < 2 or momenta.shape[-1] != 4:
        raise SamplingError(f"RAMBO's inverse takes two or more four-momenta, not the shape {momenta.shape}.")
    p = jnp.moveaxis(momenta, (-2, -1), (0, 1))
    n, m = len(p), _validate_masses(masses, len(p))
    systems = [p[i:].sum(0) for i in range(n - 1)]
    kinetic_energy = [kin.compute_mass(system) - m[i:].sum() for i, system in enumerate(systems)]
    rows = [_compute_cdf((kinetic_energy[i + 1] / kinetic_energy[i]) ** 2, n - 1 - i) for i in range(n - 2)]
    for emitted, system in zip(p, systems, strict=False):
        at_rest = kin.boost_to_rest(emitted, system)
        cos = at_rest[3] / jnp.sqrt(kin.compute_pt2(at_rest) + at_rest[3] ** 2)
        rows += [(1 + cos) / 2, kin.compute_azimuth(at_rest) / (2 * jnp.pi) % 1]
    return jnp.stack(rows, axis=-1)
