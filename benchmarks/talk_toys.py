"""The toy integrands of the KITP talk on neural importance sampling.

The talk gives neither masses nor cuts, so those are chosen here. The coordinates are plain masses and
angles: no phase-space map flattens a peak. Each function maps points [n, dim] to [n].
"""

import functools

import jax.numpy as jnp
from jax import Array


def _evaluate_breit_wigner(mass_squared: Array, mass: float, width: float) -> Array:
    return 1 / ((mass_squared - mass**2) ** 2 + (mass * width) ** 2)


def _map_three_body_decay(m23: Array, cosine: Array) -> tuple[Array, Array]:
    """Return m13² and the phase-space density in (m23, cos θ), for a unit mass decaying to massless bodies."""
    return (1 - m23**2) * (1 - cosine) / 2, m23 * (1 - m23**2)


def evaluate_one_resonance(u: Array, width: float) -> Array:
    """X → 1 Y(→ 2 3), with m_Y = 0.75 m_X and Γ_Y = width m_Y, in (m23, θ)."""
    theta = jnp.pi * u[:, 1]
    density = _map_three_body_decay(u[:, 0], jnp.cos(theta))[1] * jnp.sin(theta)
    return density * _evaluate_breit_wigner(u[:, 0] ** 2, 0.75, 0.75 * width)


def evaluate_two_resonances(u: Array) -> Array:
    """With a second resonance in m13 at 0.5 m_X, which is not aligned with a coordinate. Both have Γ/m = 0.01."""
    theta = jnp.pi * u[:, 1]
    s13, density = _map_three_body_decay(u[:, 0], jnp.cos(theta))
    propagators = _evaluate_breit_wigner(u[:, 0] ** 2, 0.75, 0.0075) + 0.25 * _evaluate_breit_wigner(
        s13, 0.5, 0.005
    )
    return density * jnp.sin(theta) * propagators


def evaluate_qqg(u: Array, cut: float = 0.01) -> Array:
    """e+ e- → q q~ g with both quark-gluon masses squared above `cut` s. Only one cut is along a coordinate."""
    mass = cut**0.5 + (1 - cut**0.5) * u[:, 0]
    s2, density = _map_three_body_decay(mass, 1 - 2 * u[:, 1])
    return jnp.where(s2 > cut, density * ((1 - mass**2) ** 2 + (1 - s2) ** 2) / (mass**2 * s2), 0)


def evaluate_four_leptons(u: Array) -> Array:
    """H → e+ e- μ+ μ- at tree level with all angular correlations, in (m12, m34, cos θ1, cos θ2, φ)."""
    higgs_mass, z_mass, z_width, left_coupling, right_coupling = 125.0, 91.188, 2.4414, -0.5 + 0.2222, 0.2222
    m1 = higgs_mass * u[:, 0]
    m2 = (higgs_mass - m1) * u[:, 1]
    c1, c2 = 2 * u[:, 2] - 1, 2 * u[:, 3] - 1
    energy = (higgs_mass**2 - m1**2 - m2**2) / 2
    momentum = jnp.sqrt(jnp.maximum(energy**2 - (m1 * m2) ** 2, 0))
    transverse = m1 * m2 * jnp.sqrt((1 - c1**2) * (1 - c2**2)) * jnp.cos(2 * jnp.pi * u[:, 4])

    def compute_dot_product(a: int, b: int) -> Array:
        return energy * (1 + a * b * c1 * c2) + momentum * (a * c1 + b * c2) - a * b * transverse

    same, opposite = (
        compute_dot_product(1, 1) * compute_dot_product(-1, -1),
        compute_dot_product(1, -1) * compute_dot_product(-1, 1),
    )
    matrix_element = (left_coupling**4 + right_coupling**4) * same + 2 * (
        left_coupling * right_coupling
    ) ** 2 * opposite
    propagators = _evaluate_breit_wigner(m1**2, z_mass, z_width) * _evaluate_breit_wigner(
        m2**2, z_mass, z_width
    )
    return matrix_element * propagators * momentum * m1 * m2 * (higgs_mass - m1) / higgs_mass**3


# name: (function, dim)
TOY_INTEGRANDS = {
    **{
        f"resonance {width:.0e}": (functools.partial(evaluate_one_resonance, width=width), 2)
        for width in (1e-2, 1e-3, 1e-4)
    },
    "two resonances": (evaluate_two_resonances, 2),
    "q q~ g": (evaluate_qqg, 2),
    "H > 4l": (evaluate_four_leptons, 5),
}
