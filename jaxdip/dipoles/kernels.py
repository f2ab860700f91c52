"""Spin-averaged dipole functions in four dimensions, from the invariants of three partons.

The massless forms are those of hep-ph/9605323, section 5, and the massive ones those of hep-ph/0201036,
section 5, with κ = 0, and of its appendix on squarks and gluinos.
The value is ⟨V⟩/(8π α_s) times its propagator and, with an incoming parton, 1/x.
The flavours and the incoming flags are arrays, so one compiled program evaluates every kind of dipole.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

C_A, C_F, T_R = 3.0, 4.0 / 3.0, 0.5


class DipoleInvariants(NamedTuple):
    """An emitter i, an emitted parton j and a spectator k. All fields broadcast against each other.

    `ij`, `ik` and `jk` are 2 p·p of the physical momenta. `masses` holds the squared masses of i, j and k, or
    None when all three vanish, which avoids the square roots. `quark_*` and `incoming_*` are boolean flags.
    `quark_*` is true for any parton but a gluon, and `is_scalar` where that parton, if outgoing, has spin 0.
    """

    ij: Array
    ik: Array
    jk: Array
    quark_i: Any
    quark_j: Any
    incoming_i: Any
    incoming_k: Any
    masses: tuple[Array, Array, Array] | None = None
    is_scalar: Any = None


class KernelValues(NamedTuple):
    """A dipole function in GeV⁻², its mapping variable (y or x) and its momentum fraction (z_i, u_j or v_j)."""

    value: Array
    mapping: Array
    fraction: Array


def evaluate_kernel(t: DipoleInvariants) -> KernelValues:
    """Evaluate an FF, FI, IF or II dipole, as one splitting function of z with spectator-regulated poles.

    For an outgoing emitter, z is its momentum fraction in the pair i, j. For an incoming one, z = 1 - x is the
    momentum fraction of j, and the parton that enters the Born process has the fraction x.
    """

    def select_by_emitter(initial: Any, final: Any) -> Array:
        return jnp.where(t.incoming_i, initial, final)

    coefficient = partial(
        _select_coefficient,
        select_by_emitter(t.quark_j, t.quark_i),
        select_by_emitter(t.quark_i != t.quark_j, t.quark_j),
        t.ij.dtype,
    )
    spectator_is_incoming = jnp.asarray(t.incoming_k, t.ij.dtype)
    m2_i, m2_j, m2_k = t.masses or (0.0, 0.0, 0.0)
    pair_mass2_excess, parent_mass2 = coefficient(qq=1.0) * (m2_i + m2_j), compute_parent_mass2(t)
    # `virtuality` is (p_i + p_j)² - m_ij². `pole_regulator` is the same for FI, and 2 p_i·p_j for FF.
    virtuality, pole_regulator = t.ij + pair_mass2_excess, t.ij + spectator_is_incoming * pair_mass2_excess
    normalisation = t.ik + (1 - spectator_is_incoming) * t.ij + select_by_emitter(0, t.jk)
    denominator = t.ik + select_by_emitter((1 - spectator_is_incoming) * t.ij, t.jk)
    x_deficit = spectator_is_incoming * virtuality + select_by_emitter(t.jk, 0)
    x, z = 1 - x_deficit / denominator, select_by_emitter(x_deficit, t.ik) / denominator

    quadratic_coefficient = coefficient(gg=2 * C_A, qq=-2 * T_R)  # the factor of z (1 - z)
    regular = z * (quadratic_coefficient + coefficient(qg=-C_F, gq=C_F) - quadratic_coefficient * z)
    regular += coefficient(gg=-4 * C_A, qg=-C_F, gq=-2 * C_F, qq=T_R)
    if t.is_scalar is not None:
        # For a scalar with the momentum fraction z, a fermion's term 1 + z becomes 2.
        regular -= t.is_scalar * (coefficient(qg=C_F) * (1 - z) + coefficient(gq=C_F) * z)
    # Residues of the poles 1/z and 1/(1 - z). For an incoming emitter the second is 1/x, and needs no regulator.
    residue_at_0, residue_at_1 = coefficient(gg=2 * C_A, gq=2 * C_F), coefficient(gg=2 * C_A, qg=2 * C_F)
    soft_poles = residue_at_0 / (pole_regulator + select_by_emitter(t.jk, t.ik))
    soft_poles += select_by_emitter(0, residue_at_1) / (pole_regulator + t.jk)
    inverse_x_coefficient = select_by_emitter(residue_at_1, 0)
    if t.masses is not None:
        inverse_x_coefficient -= inverse_x_coefficient * m2_k * t.ij / (normalisation * t.ik)
        # The spectator's squared velocity relative to an outgoing pair, before and after the mapping.
        m2_k = select_by_emitter(0, 4 * m2_k)
        one_minus_v2 = m2_k * (t.ij + m2_i + m2_j) / denominator**2
        v2, mapped_v2 = 1 - one_minus_v2, 1 - m2_k * parent_mass2 / normalisation**2
        # With equal masses, z₊z₋ = (1 - v²)/4 + v² m²/(p_i + p_j)² is subtracted from z (1 - z).
        regular -= (
            quadratic_coefficient / 4 * one_minus_v2
            + (quadratic_coefficient * m2_i * v2 + 2 * C_F * parent_mass2) / virtuality
        )
        regular *= jnp.sqrt(_clip_velocity2(mapped_v2) / _clip_velocity2(v2))
    value = (normalisation * soft_poles + inverse_x_coefficient / x + regular) / (virtuality * x)
    y = t.ij / normalisation
    return KernelValues(value, jnp.where(t.incoming_i | t.incoming_k, x, y), select_by_emitter(y, z))


def compute_parent_mass2(t: DipoleInvariants) -> Array:
    """Return the squared mass of the parton that splits into the final-state pair i, j."""
    return jnp.where(t.quark_i != t.quark_j, 0.0 if t.masses is None else t.masses[0] + t.masses[1], 0)


def _select_coefficient(
    is_quark_z: Array,
    is_quark_complement: Array,
    dtype: Any,
    *,
    gg: float = 0.0,
    qg: float = 0.0,
    gq: float = 0.0,
    qq: float = 0.0,
) -> Array:
    """Select a term's coefficient by whether the partons with momentum fractions z and 1 - z are quarks."""
    table = jnp.asarray([gg, qg, gq, qq], dtype)
    return jnp.where(
        is_quark_complement,
        jnp.where(is_quark_z, table[3], table[2]),
        jnp.where(is_quark_z, table[1], table[0]),
    )


def _clip_velocity2(velocity2: Array) -> Array:
    """Clip a squared velocity from below, because rounding can make it negative at threshold."""
    return jnp.maximum(velocity2, jnp.finfo(velocity2.dtype).eps)
