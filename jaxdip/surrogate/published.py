"""The published models: the dipole models of arXiv:2301.13562, sections 2 and 4.2, and their naive baseline.

Equation numbers refer to that paper.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxdip.amplitudes.colour import COLOURS
from jaxdip.surrogate.feature_layout import FeatureLayout
from jaxdip.surrogate.invariants import (
    MIN_INVARIANT,
    clip_magnitude,
    compute_dipole_kernels,
    compute_invariants,
)
from jaxdip.surrogate.spec import Constants, SurrogateInputs, SurrogateSpec

_HIDDEN_WIDTHS = (128,) * 4
_MAX_OUTPUT = 40.0  # keeps sinh(output), and its product with a dipole, finite in float32


def _flatten_legs(values: Shaped[Array, "legs components n"]) -> Float[Array, "rows n"]:
    return values.astype(jnp.float32).reshape(-1, values.shape[-1])


def _encode_one_hot(colours: Float[Array, "legs 2 n"]) -> Float[Array, "rows n"]:
    return _flatten_legs(jnp.concatenate([colours == colour for colour in range(COLOURS)], axis=1))


def _compute_dipole_inputs(layout: FeatureLayout, points: Float[Array, "legs columns n"]) -> SurrogateInputs:
    """Return the features and, as the basis, the signed dipoles.

    The features are the momenta, ln s_ij, any sampled colours, and the mapping variables transformed by equation 4.
    """
    momenta = points[:, :4] if layout.has_sampled_colours else points
    invariants = compute_invariants(layout, momenta)
    s = invariants.s
    features = [_flatten_legs(momenta), jnp.log(invariants.pairs) + jnp.log(s)]
    if layout.has_sampled_colours:
        features.append(_encode_one_hot(points[:, 4:]))
    if not layout.dipoles:
        # A process without dipoles has a single coefficient, which multiplies 1/ŝ.
        return SurrogateInputs(jnp.concatenate(features), (1 / s,))
    value, mapping, *_ = compute_dipole_kernels(layout, invariants)
    uses_complement = [
        min(legs) < layout.incoming_count and all(layout.roles[leg] != "heavy" for leg in legs)
        for legs in layout.dipoles
    ]
    y = jnp.where(np.array(uses_complement)[:, None], 1 - mapping, mapping)
    features.append(jnp.where(layout.dipole_mask[:, None], jnp.log(jnp.clip(y, MIN_INVARIANT, 1)), 0))
    magnitude = clip_magnitude(value / s)
    dipoles = jnp.where(layout.dipole_mask[:, None], jnp.where(value < 0, -magnitude, magnitude), 0)
    return SurrogateInputs(jnp.concatenate(features), (dipoles,))


def _count_dipole_outputs(layout: FeatureLayout) -> int:
    return max(len(layout.dipoles), 1)


def _compute_arsinh_exp(x: Array) -> Array:
    """Return arsinh(exp(x)) without overflow."""
    return jnp.where(x > 20, x + np.float32(np.log(2)), jnp.arcsinh(jnp.exp(jnp.minimum(x, 20))))


def _fit_dipole_scales(
    layout: FeatureLayout, sample: SurrogateInputs, target: np.ndarray, min_target: float
) -> Constants:
    """Return ln S_pred, S_dipole and the standard deviation of the transformed target (equations 5 and 6)."""
    dipoles = sample.basis[0][sample.basis[0] != 0]
    transformed_target = np.arcsinh(np.exp(target.astype(float) - min_target))
    return {
        "log_prediction": np.array(min_target, np.float32),
        "dipole": np.array(np.median(np.abs(dipoles)) if dipoles.size else 1, np.float32),
        "spread": np.array(max(np.std(transformed_target), 1e-3), np.float32),
    }


def _sum_dipoles(constants: Constants, inputs: SurrogateInputs, outputs: Array) -> Array:
    """Return Σ C D / S_pred (equations 2 and 6). The swish activation is also applied to the output layer."""
    coefficients = jnp.sinh(jnp.minimum(jax.nn.swish(outputs), _MAX_OUTPUT))
    return jnp.sum(coefficients * jnp.clip(inputs.basis[0] / constants["dipole"], -1e15, 1e15), axis=0)


def _predict_dipole_log(
    layout: FeatureLayout, constants: Constants, inputs: SurrogateInputs, outputs: Array
) -> Array:
    # The sum can be negative, which would lose events, so it is bounded below by the minimum |M|² of the training set.
    return jnp.log(jnp.maximum(_sum_dipoles(constants, inputs, outputs), 1)) + constants["log_prediction"]


def _compute_dipole_loss(
    layout: FeatureLayout, constants: Constants, inputs: SurrogateInputs, outputs: Array, target: Array
) -> Array:
    dipole_sum = _sum_dipoles(constants, inputs, outputs)
    # The derivative of arsinh squares its argument, which overflows in float32.
    predicted = jnp.arcsinh(dipole_sum.astype(jnp.float64)).astype(jnp.float32)
    return (
        (predicted - _compute_arsinh_exp(target - constants["log_prediction"])) / constants["spread"]
    ) ** 2


def _compute_naive_inputs(layout: FeatureLayout, points: Float[Array, "legs columns n"]) -> SurrogateInputs:
    return SurrogateInputs(_flatten_legs(points[:, 1:]), ())


def _fit_naive_scales(
    layout: FeatureLayout, sample: SurrogateInputs, target: np.ndarray, min_target: float
) -> Constants:
    return {
        "offset": np.array(target.mean(), np.float32),
        "spread": np.array(max(target.std(), 1e-3), np.float32),
    }


def _predict_naive_log(
    layout: FeatureLayout, constants: Constants, inputs: SurrogateInputs, outputs: Array
) -> Array:
    return outputs[0] * constants["spread"] + constants["offset"]


def _compute_naive_loss(
    layout: FeatureLayout, constants: Constants, inputs: SurrogateInputs, outputs: Array, target: Array
) -> Array:
    return (outputs[0] - (target - constants["offset"]) / constants["spread"]) ** 2


PAPER_SPEC = SurrogateSpec(
    compute_inputs=_compute_dipole_inputs,
    count_outputs=_count_dipole_outputs,
    fit_constants=_fit_dipole_scales,
    predict_log=_predict_dipole_log,
    compute_loss=_compute_dipole_loss,
    activation=jax.nn.swish,
    hidden_widths=_HIDDEN_WIDTHS,
    is_published=True,
)
PAPER_WEIGHT_SPEC = PAPER_SPEC._replace(learns_event_weight=True)  # equation 18
# arXiv:2109.11964: a network from the three-momenta to the logarithm of the event weight.
NAIVE_SPEC = SurrogateSpec(
    compute_inputs=_compute_naive_inputs,
    count_outputs=lambda layout: 1,
    fit_constants=_fit_naive_scales,
    predict_log=_predict_naive_log,
    compute_loss=_compute_naive_loss,
    activation=jax.nn.relu,
    hidden_widths=_HIDDEN_WIDTHS,
    is_published=True,
    learns_event_weight=True,
)
