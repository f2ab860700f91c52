"""Light-cone components along the beam, transverse vectors, and the Collins-Soper frame of a system."""

import math
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array

from jaxdip.physics import kinematics as kin
from jaxdip.physics.cuts import Momenta

type Pair = tuple[Array, Array]
type LightCone = tuple[Array, Array, Array, Array]  # E + pz, E - pz, px and py


def to_cartesian(momenta: LightCone) -> Momenta:
    plus, minus, px, py = momenta
    return jnp.stack([(plus + minus) / 2, px, py, (plus - minus) / 2], axis=1)


def to_light_cone(momenta: Momenta) -> LightCone:
    return momenta[:, 0] + momenta[:, 3], momenta[:, 0] - momenta[:, 3], momenta[:, 1], momenta[:, 2]


def compute_massive_beams(plus: Array, minus: Array, masses: Pair) -> tuple[Momenta, Array]:
    """Return two on-shell momenta along z whose sum has E ± pz = `plus`, `minus`, and whether they exist."""
    s, (first, second) = plus * minus, masses
    is_open = s > (first + second) ** 2
    s = jnp.where(is_open, s, 2 * (first + second) ** 2 + 1.0)
    root = jnp.sqrt((s - (first + second) ** 2) * (s - (first - second) ** 2))
    forward = plus * (s + first**2 - second**2 + root) / (2 * s)
    backward = minus * (s - first**2 + second**2 + root) / (2 * s)
    zero = jnp.zeros((2, *s.shape))
    components = jnp.stack([forward, second**2 / backward]), jnp.stack([first**2 / forward, backward])
    return to_cartesian((*components, zero, zero)), is_open


def normalise_vector(x: Array, y: Array) -> tuple[Array, Pair]:
    """Return a transverse vector's length and unit vector. The unit vector of a zero vector is the x axis."""
    length = kin.compute_safe_sqrt(x**2 + y**2)
    safe_length = jnp.where(length > 0, length, 1.0)
    return length, (jnp.where(length > 0, x / safe_length, 1.0), y / safe_length)


def compute_cos_sin(u: Array) -> Pair:
    """Return cos 2πu and sin 2πu for u in [0, 1]. This Taylor series is twice as fast as XLA's functions."""
    x = jnp.pi * (u - 0.5)
    cos, sin = (
        reduce(
            lambda higher_terms, k: 1 / math.factorial(k) - x * x * higher_terms,
            range(max_order, -1, -2),
            0 * x,
        )
        for max_order in (20, 21)
    )
    return jax.lax.optimization_barrier(((x * sin) ** 2 - cos**2, -2 * x * sin * cos))


def rotate_to_axis(p: Pair, axis: Pair) -> Pair:
    """Apply to the transverse vector `p` the rotation that takes the x axis to the unit vector `axis`."""
    return p[0] * axis[0] - p[1] * axis[1], p[0] * axis[1] + p[1] * axis[0]


def rotate_from_axis(p: Pair, axis: Pair) -> Pair:
    return rotate_to_axis(p, (axis[0], -axis[1]))


def from_rest_frame(rest_momenta: Momenta, system: LightCone, mass: Array) -> Momenta:
    """Boost from the Collins-Soper frame of `system`: along its pT, which is the x axis, and then along the beam."""
    (pt, axis), mass = normalise_vector(system[2][None], system[3][None]), mass[None]
    mt = jnp.sqrt(mass**2 + pt**2)
    energy, parallel = (
        (mt * rest_momenta[:, 0] + pt * rest_momenta[:, 1]) / mass,
        (pt * rest_momenta[:, 0] + mt * rest_momenta[:, 1]) / mass,
    )
    plus, minus = (
        (energy + rest_momenta[:, 3]) * (system[0][None] / mt),
        (energy - rest_momenta[:, 3]) * (system[1][None] / mt),
    )
    return to_cartesian((plus, minus, *rotate_to_axis((parallel, rest_momenta[:, 2]), axis)))


def to_rest_frame(momenta: Momenta, system: LightCone, mass: Array) -> Momenta:
    """Invert `from_rest_frame`."""
    (pt, axis), mass = normalise_vector(system[2][None], system[3][None]), mass[None]
    mt = jnp.sqrt(mass**2 + pt**2)
    plus, minus, px, py = to_light_cone(momenta)
    plus, minus = plus * mt / system[0][None], minus * mt / system[1][None]
    energy, (parallel, perpendicular) = (plus + minus) / 2, rotate_from_axis((px, py), axis)
    energy, parallel = (mt * energy - pt * parallel) / mass, (mt * parallel - pt * energy) / mass
    return jnp.stack([energy, parallel, perpendicular, (plus - minus) / 2], axis=1)


def compute_exp_rapidity(momentum: Array) -> Array:
    """Return e^y of a massive `momentum` `[4, n]`."""
    return jnp.sqrt((momentum[0] + momentum[3]) / (momentum[0] - momentum[3]))


def boost_along_z(momenta: Momenta, exp_y: Array) -> Momenta:
    """Add ln `exp_y` to the rapidity of each momentum."""
    plus, minus, px, py = to_light_cone(momenta)
    return to_cartesian((plus * exp_y[None], minus / exp_y[None], px, py))


def _compute_helicity_axes(parent: Array, mass: Array) -> tuple[Array, Pair, Pair]:
    """Return (E + |p|) / `mass`, (cos θ, sin θ) and (cos φ, sin φ) of the momentum `parent`."""
    pt, azimuth = normalise_vector(parent[1][None], parent[2][None])
    length, polar = normalise_vector(parent[3][None], pt)
    return (jnp.sqrt(length[0] ** 2 + mass**2) + length[0]) / mass, polar, azimuth


def from_helicity_frame(rest_momenta: Momenta, parent: Array, mass: Array) -> Momenta:
    """Boost from the rest frame of `parent` in which its direction of flight is the z axis."""
    exp_y, polar, azimuth = _compute_helicity_axes(parent, mass)
    energy, px, py, pz = boost_along_z(rest_momenta, exp_y).swapaxes(0, 1)
    pz, px = rotate_to_axis((pz, px), polar)
    return jnp.stack([energy, *rotate_to_axis((px, py), azimuth), pz], axis=1)


def to_helicity_frame(momenta: Momenta, parent: Array, mass: Array) -> Momenta:
    """Invert `from_helicity_frame`."""
    exp_y, polar, azimuth = _compute_helicity_axes(parent, mass)
    px, py = rotate_from_axis((momenta[:, 1], momenta[:, 2]), azimuth)
    pz, px = rotate_from_axis((momenta[:, 3], px), polar)
    return boost_along_z(jnp.stack([momenta[:, 0], px, py, pz], axis=1), 1 / exp_y)


def compute_polar_cos_sin(tan2: Array) -> Pair:
    """Return cos θ and sin θ for `tan2` = tan²(θ/2)."""
    return (1 - tan2) / (1 + tan2), 2 * kin.compute_safe_sqrt(tan2) / (1 + tan2)
