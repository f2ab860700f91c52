"""Draw an event's helicities from the tape's outputs, and then its colour flow from that helicity's amplitudes.

The tape uses the states that make it shortest: real vectors, and light-cone spinors for massive fermions. A constant
matrix takes its outputs to circular polarisations, and a rotation at each point takes the spinors to helicity states.
Only one colour component needs this transformation: drawing it first, in proportion to its square, leaves the
distribution of the helicities exact.
"""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxdip.amplitudes.inputs import SPINOR, Externals, compute_helicity_spinors, get_leg_row
from jaxdip.processes.subprocess import Subprocess

_MAX_CHUNKS = 16  # the fused code grows with this number


class HelicityTable(NamedTuple):
    """The helicity configurations of an amplitude. The spins of the massive fermions are their leading binary digits.

    Attributes:
        helicities: each leg's helicity in the partonic centre-of-mass frame, as -1, 0 or 1. A sampled leg has the
            helicity that results if its input rows are not flipped.
        transform: the real and the imaginary part of the map from the tape's columns to the configurations.
        rotated_legs: the unpolarised massive fermions.
    """

    helicities: Int[Any, "configurations legs"]
    transform: Float[Any, "2 configurations columns"]
    rotated_legs: Int[Any, " fermions"]


def build_helicity_table(
    subprocess: Subprocess,
    sampled_legs: Sequence[int],
    basis_states: Int[np.ndarray, "states legs"],
    columns: Int[np.ndarray, "states 2"],
    scales: Float[np.ndarray, "states 2"],
) -> HelicityTable:
    """Return the table of a tape. The real and imaginary parts of each basis state are `scales` times `columns`."""
    sources = np.flatnonzero(scales.any(1))
    labels, factors, rotated_legs = basis_states[sources], np.ones(sources.size, complex), []
    for leg, (particle, selected) in enumerate(zip(subprocess.particles, subprocess.helicities, strict=True)):
        direction, states = 1 if leg < subprocess.incoming else -1, labels[:, leg].copy()
        if leg in sampled_legs:
            labels[:, leg] = direction
        elif selected:
            labels[:, leg] = np.array(selected)[states]
        elif particle.spin == 2:
            labels[:, leg] = direction * (1 - 2 * states)
            rotated_legs += [leg] * particle.massive
        elif particle.spin == 3:  # ε(±) = (ε₁ ± iε₂)/√2 for an incoming leg
            transverse = np.flatnonzero(states < 2)
            labels[:, leg] = direction * (states < 2)
            factors *= np.array([0.5**0.5, 0.5**0.5 * 1j, 1])[states]
            opposite = labels[transverse]
            opposite[:, leg] *= -1
            labels, sources = (
                np.concatenate([labels, opposite]),
                np.concatenate([sources, sources[transverse]]),
            )
            factors = np.concatenate([factors, factors[transverse] * (1 - 2 * states[transverse])])
    spins, labels[:, rotated_legs] = basis_states[sources][:, rotated_legs], 0
    others, indices = np.unique(labels, axis=0, return_inverse=True)
    indices = indices.ravel() + len(others) * (spins @ 2 ** np.arange(len(rotated_legs))[::-1])
    transform = np.zeros((len(others) << len(rotated_legs), columns.max() + 1), complex)
    np.add.at(transform, (indices[:, None], columns[sources]), factors[:, None] * scales[sources] * [1, 1j])
    helicities = np.tile(others, (1 << len(rotated_legs), 1))
    signs = np.array(list(itertools.product((1, -1), repeat=len(rotated_legs))), int)
    helicities[:, rotated_legs] = np.repeat(signs, len(others), 0) * np.where(
        np.less(rotated_legs, subprocess.incoming), 1, -1
    )
    return HelicityTable(
        helicities.astype(np.int8),
        np.stack([transform.real, transform.imag]).astype(np.float32),
        np.array(rotated_legs, int),
    )


def compute_spin_rotations(
    legs: Int[Array, " fermions"], external: Externals, masses: Array
) -> Float[Array, "rows n"]:
    """Return the real and imaginary parts of a and b for each massive fermion in `legs`.

    The matrix [[a, b], [-b*, a*]] takes amplitudes with the tape's spinors to those with helicity states.
    """
    direction = jnp.sign(external.momenta[legs, 0])
    e, x, y, z = (direction * external.momenta[legs, axis] for axis in range(4))
    first, _, second_re, second_im, mu = (
        external.rows[get_leg_row(legs, SPINOR + k, len(masses))] for k in range(5)
    )
    large, small, (up_re, up_im, down_re, down_im) = compute_helicity_spinors(
        e, x, y, z, masses[legs, None] / external.unit[None]
    )
    # Each entry is w† w' / 2E, for a spinor w of the tape and the helicity spinor w' = (±small χ, large χ).
    a_re = (small * mu + large * first) * up_re + large * (second_re * down_re + second_im * down_im)
    a_im = (small * mu + large * first) * up_im + large * (second_re * down_im - second_im * down_re)
    b_re = (small * first + large * mu) * down_re - small * (second_re * up_re - second_im * up_im)
    b_im = (small * first + large * mu) * down_im - small * (second_re * up_im + second_im * up_re)
    return jnp.concatenate([part / (2 * e) for part in (a_re, a_im, direction * b_re, direction * b_im)])


def _rotate_spins(
    values: Sequence[Array], rotations: Float[Array, "4 fermions n"], transpose: bool
) -> Sequence[Array]:
    """Apply each fermion's matrix, or its transpose, to the real and imaginary parts `values` [configurations, n]."""
    for index, (a_re, a_im, b_re, b_im) in enumerate(rotations.swapaxes(0, 1)[:, :, None, None]):
        b_re = -b_re if transpose else b_re
        (u_re, d_re), (u_im, d_im) = (
            each.reshape(1 << index, 2, -1, each.shape[-1]).swapaxes(0, 1) for each in values
        )
        real = (
            a_re * u_re - a_im * u_im + b_re * d_re - b_im * d_im,
            a_re * d_re + a_im * d_im - b_re * u_re - b_im * u_im,
        )
        imaginary = (
            a_re * u_im + a_im * u_re + b_re * d_im + b_im * d_re,
            a_re * d_im - a_im * d_re - b_re * u_im + b_im * u_re,
        )
        values = [jnp.stack(pair, 1).reshape(values[0].shape) for pair in (real, imaginary)]
    return values


def contract_columns(first: Array, second: Array) -> Array:
    """Return the sum of `first * second` over the last axis but one.

    On a CPU, explicit sums over chunks of that axis are five times as fast as XLA's reduction, provided that
    the barrier keeps the products out of that reduction.
    """
    chunk_count = math.gcd(first.shape[-2], _MAX_CHUNKS)
    chunks = (jnp.split(each, chunk_count, -2) for each in (first, second))
    partial_sums = jax.lax.optimization_barrier(reduce(jnp.add, map(jnp.multiply, *chunks)))
    return reduce(jnp.add, jnp.split(partial_sums, math.gcd(partial_sums.shape[-2], _MAX_CHUNKS), -2)).sum(-2)


def draw_index(weights: Float[Array, "choices n"], uniform: Float[Array, " n"]) -> Int[Array, " n"]:
    """Return a row for each column, in proportion to `weights`. A matrix product accumulates them fastest."""
    cumulative = jnp.matmul(jnp.tri(len(weights), dtype=weights.dtype), weights, precision="highest")
    return jnp.sum(cumulative[:-1] < uniform[None] * cumulative[-1:], 0)


def draw_states(
    table: HelicityTable,
    components: Float[Array, "rank columns n"],
    squared_norms: Float[Array, "rank n"],
    amplitudes: Float[Array, "flows columns n"],
    is_leading_flow: Array,
    inputs: Float[Array, "rows n"],
) -> tuple[Array, Array]:
    """Return the index of a helicity configuration and of a leading-colour flow for each point.

    Args:
        table: the tape's helicity table.
        components: the amplitude in an orthonormal colour basis.
        squared_norms: the sum of squares of each component.
        amplitudes: the partial amplitude of each flow.
        is_leading_flow: which flows may be drawn.
        inputs: three uniform random numbers, then the rows of `compute_spin_rotations`.
    """
    transform, rotations = table.transform.astype(inputs.dtype), inputs[3:].reshape(4, -1, inputs.shape[1])
    component = components[0]
    if len(components) > 1:
        index = draw_index(squared_norms, inputs[0])
        component = jnp.take_along_axis(components, index[None, None], 0, mode="promise_in_bounds")[0]
    matrix = transform.reshape(-1, transform.shape[-1])
    real, imaginary = _rotate_spins(
        jnp.split(jnp.matmul(matrix, component, precision="highest"), 2), rotations, False
    )
    helicity_index = draw_index(real**2 + imaginary**2, inputs[1])
    if len(amplitudes) == 1:
        return helicity_index, jnp.zeros_like(helicity_index)
    # The coefficients of the tape's columns in the chosen configuration. Selecting them with a gather is slower.
    selected = (jnp.arange(len(real))[:, None] == helicity_index[None]).astype(inputs.dtype)
    rotated = jnp.concatenate(_rotate_spins([selected, jnp.zeros_like(selected)], rotations, True))
    transposed = jnp.block([[transform[0].T, -transform[1].T], [transform[1].T, transform[0].T]])
    coefficients = jnp.split(jnp.matmul(transposed, rotated, precision="highest"), 2)
    real, imaginary = (contract_columns(amplitudes, each[None]) for each in coefficients)
    weights = real**2 + imaginary**2
    return helicity_index, draw_index((weights + 1e-30) * is_leading_flow[:, None], inputs[2])
