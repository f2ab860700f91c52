"""The default model: |M|² = (Σ C_ijk |D_ijk| + C₀) × the propagator and angular factor of a lepton pair, if any.

D_ijk are Catani-Seymour dipoles. The network predicts ln C as a correction to a power law in the invariants, which is
fitted by least squares before training.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdip.surrogate.feature_layout import FeatureLayout
from jaxdip.surrogate.invariants import (
    MIN_INVARIANT,
    Invariants,
    clip_magnitude,
    compute_decay_angles,
    compute_dipole_kernels,
    compute_invariants,
    enumerate_leg_pairs,
    gather_rows,
)
from jaxdip.surrogate.spec import Constants, SurrogateInputs, SurrogateSpec
from jaxdip.surrogate.symmetry import canonicalise_momenta

_MAX_OUTPUT = 25.0
_RIDGE = 1e-3
_UNDERPREDICTION_WEIGHT = (
    8.0  # relative to an overprediction in the loss, as only underpredictions raise x_max
)
_HUBER_DELTA = 0.3  # the residual in ln |M|² at which the loss changes from quadratic to linear


def _compute_inputs(layout: FeatureLayout, momenta: Float[Array, "legs 4 n"]) -> SurrogateInputs:
    return compute_ordered_inputs(layout, canonicalise_momenta(layout, momenta))


def compute_ordered_inputs(layout: FeatureLayout, momenta: Float[Array, "legs 4 n"]) -> SurrogateInputs:
    """Return the inputs for `momenta` without reordering the legs.

    The features are logarithms of invariants, followed by angular variables. The basis is the dipoles with a row of
    ones for C₀, followed for a lepton pair by ln of its squared propagator and by its angular functions.
    """
    invariants = compute_invariants(layout, momenta)
    other_legs = np.array([leg for leg in range(layout.leg_count) if leg not in layout.lepton_pair])
    i, j = other_legs[np.array(enumerate_leg_pairs(len(other_legs)))].reshape(2, -1)
    scales, angular_features = [invariants.s], _compute_azimuthal_features(layout, momenta, other_legs)
    if len(i):
        scales.append(invariants.get_pairs(i, j))
    if layout.propagator_masks:
        scales.append(_compute_denominators(layout, invariants))
    if len(layout.quark_currents) and len(other_legs) > 3:
        # The decay angles of a quark pair measure the polarisation of its gluon, as a lepton pair's do for a Z.
        currents = layout.quark_currents
        angles = compute_decay_angles(invariants, currents[:, 0], currents[:, 1], currents[:, 2:])
        angular_features += [angles.cos_theta, angles.cos_collins_soper**2]
    terms = invariants.s / invariants.s  # a row of ones, in a form that exports to a single ONNX node
    if layout.dipoles:
        dipole_mask = layout.dipole_mask[:, None].astype(jnp.float32)
        dipoles = dipole_mask * clip_magnitude(compute_dipole_kernels(layout, invariants).value)
        terms = jnp.concatenate([jax.lax.optimization_barrier(dipoles), terms])
    basis: tuple[Array, ...] = (terms,)
    if layout.lepton_pair:
        pair_scales, asymmetry, log_propagator, harmonics = _compute_pair_terms(
            layout, invariants, other_legs
        )
        scales.append(pair_scales)
        angular_features.append(asymmetry)
        basis = (terms, log_propagator, harmonics)
    log_scales = jnp.log(jnp.concatenate(jax.lax.optimization_barrier(scales)))
    return SurrogateInputs(
        jnp.concatenate(jax.lax.optimization_barrier([log_scales, *angular_features])), basis
    )


def _compute_denominators(layout: FeatureLayout, invariants: Invariants) -> Float[Array, "lines n"]:
    """Return |p² - M² + iMΓ| / ŝ for each propagator of `layout`."""
    legs = np.arange(layout.leg_count)
    is_summed = np.array(layout.propagator_masks, int)[:, None] >> legs[None] & 1
    signs = is_summed * np.where(legs < layout.incoming_count, -1.0, 1.0)  # p = signs @ momenta
    i, j = enumerate_leg_pairs(layout.leg_count)
    offset = (np.abs(signs) @ layout.mass_squared - layout.propagator_poles[0])[:, None]
    real = ((2 * signs[:, i] * signs[:, j]) @ invariants.dot_products + offset).astype(jnp.float32)
    modulus = jnp.sqrt(real**2 + layout.propagator_poles[1, :, None].astype(jnp.float32) ** 2)
    return jnp.clip(modulus / invariants.s, MIN_INVARIANT, 1 / MIN_INVARIANT)


def _compute_azimuthal_features(
    layout: FeatureLayout, momenta: Float[Array, "legs 4 n"], other_legs: np.ndarray
) -> list[Array]:
    """Return cos Δφ and cos² Δφ of pairs of outgoing legs, which carry the spin correlations of incoming gluons."""
    final_legs = other_legs[layout.incoming_count :]
    if layout.incoming_count == 1 or len(final_legs) < 2:
        return []
    transverse = gather_rows(momenta[:, 1:3], final_legs).astype(jnp.float32)
    pt = jnp.sqrt(jnp.add(*jnp.split(transverse**2, 2, axis=1)) + MIN_INVARIANT)
    directions = jax.lax.optimization_barrier(transverse / pt)
    i, j = enumerate_leg_pairs(len(final_legs))
    cos_phi = jnp.add(*jnp.split(gather_rows(directions, i) * gather_rows(directions, j), 2, axis=1))[:, 0]
    return [cos_phi, cos_phi * cos_phi]


def _compute_pair_terms(
    layout: FeatureLayout, invariants: Invariants, other_legs: np.ndarray
) -> tuple[Array, Array, Array, Array]:
    """Return the lepton pair's invariants, parity asymmetry A, ln of its squared propagator, and angular functions.

    |M|² is exactly a quadratic form in the lepton's direction in the rest frame of the pair. Its basis is A cos θ and
    cos² θ, where θ is measured from each other leg and from the Collins-Soper axis of each two of them. The
    coefficients do not depend on the lepton's direction.
    """
    lepton, antilepton = np.array(layout.lepton_pair)[:, None]
    energies, cos_theta, cos_collins_soper = compute_decay_angles(
        invariants, lepton, antilepton, other_legs[None]
    )
    mass_ratio = invariants.get_pairs(lepton, antilepton)  # m² / ŝ of the pair
    complex_one = np.array([[1.0], [0.0]], np.float32)
    # The real and imaginary parts of 1/χ*, where χ = m² / (m² - M² + iMΓ).
    inverse_chi = complex_one - layout.boson_pole[:, None].astype(jnp.float32) / (mass_ratio * invariants.s)
    couplings = layout.pair_couplings.astype(jnp.float32)
    numerator = (couplings[:, 1:2] * complex_one.T) @ inverse_chi + couplings[:, 2:]
    resonant = numerator / jnp.sum(inverse_chi**2, axis=0, keepdims=True)
    even, odd = jnp.split(couplings[:, :1] + resonant, 2)  # under parity
    even = jnp.maximum(even, MIN_INVARIANT)
    harmonics = jnp.concatenate(
        [odd / even * cos_theta, jnp.concatenate([cos_theta, cos_collins_soper]) ** 2 - 1 / 3]
    )
    return jnp.concatenate([energies, mass_ratio]), odd / even, jnp.log(even / mass_ratio), harmonics


def _count_outputs(layout: FeatureLayout) -> int:
    """Count one coefficient for each dipole, one for C₀, and one for each angular function of a lepton pair."""
    other_count = layout.leg_count - len(layout.lepton_pair)
    return len(layout.dipoles) + 1 + bool(layout.lepton_pair) * other_count * (other_count + 3) // 2


def _fit_constants(
    layout: FeatureLayout, sample: SurrogateInputs, target: np.ndarray, min_target: float
) -> Constants:
    """Fit the power law by ridge regression on the features, with every network output set to zero."""
    x = np.asarray(sample.features, np.float64)
    y = target - np.log(np.sum(sample.basis[0], axis=0)) - (sample.basis[1][0] if layout.lepton_pair else 0)
    slope = np.linalg.solve(x @ x.T / len(y) + _RIDGE * np.eye(len(x)), x @ (y - y.mean()) / len(y))
    return {"slope": slope[None].astype(np.float32), "offset": np.array(y.mean(), np.float32)}


def _predict_log(
    layout: FeatureLayout, constants: Constants, inputs: SurrogateInputs, outputs: Array
) -> Array:
    terms, *pair_basis = inputs.basis
    log_factor = constants["slope"] @ inputs.features + constants["offset"]
    if pair_basis:
        log_propagator, harmonics = pair_basis
        outputs, angular_coefficients = jnp.split(outputs, [len(terms)])
        angular = 1 + jnp.sum(angular_coefficients * harmonics, axis=0, keepdims=True)
        positive_angular = 0.5 * (angular + jnp.sqrt(angular**2 + 0.01)) + 0.01  # a smooth max(angular, 0.01)
        log_factor += log_propagator + jnp.log(positive_angular)
    coefficients = jnp.exp(jnp.clip(outputs, -_MAX_OUTPUT, _MAX_OUTPUT))
    return (log_factor + jnp.log(jnp.sum(coefficients * terms, axis=0, keepdims=True)))[0]


def _compute_loss(
    layout: FeatureLayout, constants: Constants, inputs: SurrogateInputs, outputs: Array, target: Array
) -> Array:
    return compute_asymmetric_loss(target - _predict_log(layout, constants, inputs, outputs))


def compute_asymmetric_loss(residual: Array) -> Array:
    """Return the pseudo-Huber loss of `residual` = ln(exact / surrogate), with more weight where it is positive."""
    huber = 2 * residual**2 / (1 + jnp.sqrt(1 + (residual / _HUBER_DELTA) ** 2))
    return jnp.where(residual > 0, _UNDERPREDICTION_WEIGHT * huber, huber)


FACTORISED_SPEC = SurrogateSpec(
    compute_inputs=_compute_inputs,
    count_outputs=_count_outputs,
    fit_constants=_fit_constants,
    predict_log=_predict_log,
    compute_loss=_compute_loss,
    activation=jax.nn.silu,
    hidden_widths=(64, 64, 64),
)
