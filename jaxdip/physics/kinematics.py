"""Four-vector algebra on arrays `[4, ...]` that hold (E, px, py, pz), with the beam along z.

Values and gradients are finite for momenta along the beam and at rest.
"""

import math

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

type Vector = Float[Array, "4 *#batch"]
type Scalar = Float[Array, "*#batch"]

DEFAULT_BEAM_ENERGY = 6500.0  # GeV, for proton beams
TINY = 1e-60  # replaces zero under a logarithm; its fourth power is still a float64


def compute_safe_sqrt(x: Scalar) -> Scalar:
    """Return √x, with value and gradient zero where x ≤ 0."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1.0)), 0.0)


def dot(p: Vector, q: Vector) -> Scalar:
    return p[0] * q[0] - p[1] * q[1] - p[2] * q[2] - p[3] * q[3]


def compute_mass2(p: Vector) -> Scalar:
    return dot(p, p)


def compute_mass(p: Vector) -> Scalar:
    return compute_safe_sqrt(compute_mass2(p))


def compute_pt2(p: Vector) -> Scalar:
    return p[1] ** 2 + p[2] ** 2


def compute_pt(p: Vector) -> Scalar:
    return compute_safe_sqrt(compute_pt2(p))


def compute_transverse_mass2(p: Vector) -> Scalar:
    """Return m² + pT²."""
    return (p[0] + p[3]) * (p[0] - p[3])


def compute_transverse_mass(p: Vector) -> Scalar:
    return compute_safe_sqrt(compute_transverse_mass2(p))


def compute_massless_rapidity(p: Vector) -> Scalar:
    """Return y from the larger light-cone component and pT, which avoids cancellation close to the beam."""
    sign = jnp.where(p[3] < 0, -0.5, 0.5)
    large = p[0] + 2 * sign * p[3]
    return sign * jnp.log(jnp.maximum(large**2, TINY) / jnp.maximum(compute_pt2(p), TINY))


def compute_rapidity(p: Vector) -> Scalar:
    """Return y for any mass. Where rounding errors make m² negative, it is the massless rapidity."""
    sign = jnp.where(p[3] < 0, -0.5, 0.5)
    large, mt2 = p[0] + 2 * sign * p[3], jnp.maximum(compute_transverse_mass2(p), compute_pt2(p))
    return sign * jnp.log(jnp.maximum(large**2, TINY) / jnp.maximum(mt2, TINY))


def compute_angle(x: Scalar, y: Scalar) -> Scalar:
    """Return arctan2(y, x), or zero at the origin. On a CPU, XLA's arctan is ten times faster than arctan2."""
    steep = jnp.abs(y) > jnp.abs(x)
    larger = jnp.where(steep, y, jnp.where(x == 0, 1.0, x))
    offset = jnp.where(y < 0, -jnp.pi, jnp.pi) * jnp.where(steep, 0.5, jnp.where(x < 0, 1.0, 0.0))
    return offset + jnp.arctan(jnp.where(steep, -x, y) / larger)


def compute_azimuth(p: Vector) -> Scalar:
    """Return φ in [-π, π], or zero for a momentum along the beam."""
    return compute_angle(p[1], p[2])


def compute_delta_phi(first: Scalar, second: Scalar) -> Scalar:
    """Return the distance in [0, π] between two azimuths in [-π, π]."""
    difference = jnp.abs(first - second)
    return jnp.minimum(difference, 2 * jnp.pi - difference)


def boost_from_rest(p: Vector, frame: Vector, frame_mass: Scalar | None = None) -> Vector:
    """Boost `p` from the rest frame of the momentum `frame` to the frame in which `frame` is given."""
    m = compute_mass(frame) if frame_mass is None else frame_mass
    energy = (frame[0] * p[0] + frame[1] * p[1] + frame[2] * p[2] + frame[3] * p[3]) / m
    shift = (p[0] + energy) / (frame[0] + m)
    return jnp.stack([energy, *(p[axis] + shift * frame[axis] for axis in (1, 2, 3))])


def boost_along_z(p: Vector, rapidity: float) -> Vector:
    """Add `rapidity` to the rapidity of `p`."""
    plus, minus = (p[0] + p[3]) * math.exp(rapidity), (p[0] - p[3]) * math.exp(-rapidity)
    return jnp.stack([(plus + minus) / 2, p[1], p[2], (plus - minus) / 2])


def boost_to_rest(p: Vector, frame: Vector, frame_mass: Scalar | None = None) -> Vector:
    """Boost `p` to the rest frame of the momentum `frame`."""
    return boost_from_rest(p, jnp.concatenate([frame[:1], -frame[1:]]), frame_mass)
