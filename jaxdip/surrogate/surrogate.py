"""The interface of a surrogate of |M|², the evaluation of a trained one, and the bounds on a user's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdip.errors import ProcessError
from jaxdip.sampling.network import apply_packed_mlp
from jaxdip.surrogate.coloured import COLOURED_SPEC
from jaxdip.surrogate.factorised import FACTORISED_SPEC
from jaxdip.surrogate.feature_layout import FeatureLayout, create_static_field
from jaxdip.surrogate.published import NAIVE_SPEC, PAPER_SPEC, PAPER_WEIGHT_SPEC
from jaxdip.surrogate.safety_margin import SafetyMargin, compute_distance, evaluate_margin
from jaxdip.surrogate.spec import SurrogateInputs, SurrogateSpec

SURROGATE_SPECS = {
    "default": FACTORISED_SPEC,
    "coloured": COLOURED_SPEC,
    "paper": PAPER_SPEC,
    "paper-weight": PAPER_WEIGHT_SPEC,
    "naive": NAIVE_SPEC,
}
MAX_ABS_LOG = 300.0  # the bound on |ln prediction|, which keeps the prediction positive and finite
_MAX_FEATURE = 8.0  # in standard deviations; clipping the network's input limits its extrapolation
_MAX_MOMENTUM = 1e12  # in GeV; the product of two components is then finite in float32


@runtime_checkable
class Surrogate(Protocol):
    """An approximation of one subprocess's |M|², for the keyword `surrogate` of `prepare` and `generate`.

    Any JAX function, callable object, Flax NNX module or bound Linen module with this signature is one. Its
    normalisation and sign do not matter. Its errors cost time, and add no bias, even where it returns 0 or NaN.

    With an attribute `training_steps`, set-up first trains a copy of it, by default on the squared error of ln |M|².
    docs/tutorials/prototyping.md describes the training.

    Example:
        >>> def estimate_m2(momenta):
        ...     return 1 + (momenta[2, 3] / momenta[2, 0]) ** 2
        >>> isinstance(estimate_m2, jaxdip.Surrogate)
        True
    """

    def __call__(self, momenta: Float[Array, "legs columns n"]) -> Float[Array, " n"]:
        """Return the approximate |M|² at `momenta` [legs, 4, n], as (E, px, py, pz) in GeV in the laboratory.

        With sampled colours the shape is [legs, 6, n]: each leg's two colour indices follow its momentum.
        """


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GuardedSurrogate:
    """A user's surrogate, with bounds that keep its stage-1 weights positive, finite and of a limited range."""

    function: Any = field(metadata={"static": True})  # momenta → values; it has the attribute `original`
    scale: Any = 1.0  # multiplies the user's values
    bounds: Any = (0.0, np.inf)  # of the stage-1 weight
    default_weight: Any = 0.0  # the stage-1 weight where the user's value is 0, NaN or infinite

    @property
    def original(self) -> Any:
        """The user's object, or its trained copy."""
        return self.function.original

    def __call__(self, momenta: Array | np.ndarray) -> Float[Array, " n"]:
        """Return the user's values, in the normalisation of |M|² but without the bounds."""
        return self.scale * jnp.abs(self.function(jnp.asarray(momenta)))

    def compute_weights(
        self, values: Float[Array, " n"], abs_weight: Float[Array, " n"]
    ) -> Float[Array, " n"]:
        """Return `values` × `abs_weight` within the bounds. An `abs_weight` that is 0 or not finite is kept."""
        is_valid = jnp.isfinite(values) & (values > 0)
        weights = jnp.clip(jnp.where(is_valid, values * abs_weight, self.default_weight), *self.bounds)
        return jnp.where(jnp.isfinite(abs_weight) & (abs_weight != 0), weights, abs_weight)


def _with_highest_precision[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Trace `function` with full float32 matrix products.

    By default a GPU rounds the operands to 10 bits, and its predictions would not match maxima calibrated on a CPU.
    """

    @wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return call_function


@_with_highest_precision
def compute_inputs(
    kind: str, layout: FeatureLayout, points: Float[Array, "legs columns n"]
) -> SurrogateInputs:
    """Return the inputs of the model `kind`, before the features are standardised."""
    return SURROGATE_SPECS[kind].compute_inputs(layout, jnp.clip(points, -_MAX_MOMENTUM, _MAX_MOMENTUM))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NeuralSurrogate:
    """A trained approximation of one subprocess's |M|², in the conventions of `matrix_element`."""

    layout: FeatureLayout
    feature_mean: Any  # [features, 1] the mean of each feature
    feature_inverse_std: Any  # [features, 1] the inverse standard deviation of each feature
    constants: dict[str, Any]  # from `SurrogateSpec.fit_constants`
    parameters: dict[str, Any]  # of the network, for `apply_packed_mlp`
    margin: SafetyMargin  # empty for the published models
    kind: str = create_static_field()  # a key of `SURROGATE_SPECS`

    @property
    def spec(self) -> SurrogateSpec:
        return SURROGATE_SPECS[self.kind]

    @_with_highest_precision
    def __call__(self, momenta: Array | np.ndarray) -> Float[Array, " n"]:
        """Return the predicted |M|² [n], which is positive and finite for any finite `momenta` [legs, 4, n].

        With sampled colours the shape is [legs, 6, n]: each leg's two colour indices follow its momentum.
        Any other shape raises ProcessError.
        """
        momenta = jnp.asarray(momenta, jnp.float64)
        leg_count, column_count = self.layout.leg_count, self.layout.column_count
        if momenta.ndim != 3 or momenta.shape[:2] != (leg_count, column_count):
            raise ProcessError(
                f"This surrogate needs momenta of shape [{leg_count}, {column_count}, n], not {list(momenta.shape)}."
            )
        inputs = self._normalise_features(compute_inputs(self.kind, self.layout, momenta))
        log_m2 = self.spec.predict_log(self.layout, self.constants, inputs, self._apply_network(inputs))
        if self.margin:
            log_m2 += evaluate_margin(self.margin, compute_distance(self.margin, inputs.features))
        return jnp.exp(jnp.clip(log_m2, -MAX_ABS_LOG, MAX_ABS_LOG).astype(jnp.float64))

    @_with_highest_precision
    def evaluate_loss(
        self, inputs: SurrogateInputs, target: Float[Array, " n"]
    ) -> tuple[Array, Array, Array]:
        """Return for each point the predicted ln |M|², the loss, and the distance from the training data.

        `target` is the exact ln |M|². The prediction and the loss exclude the safety margin.
        """
        inputs = self._normalise_features(inputs)
        arguments = self.layout, self.constants, inputs, self._apply_network(inputs)
        distances = compute_distance(self.margin, inputs.features) if self.margin else jnp.zeros_like(target)
        return self.spec.predict_log(*arguments), self.spec.compute_loss(*arguments, target), distances

    def _normalise_features(self, inputs: SurrogateInputs) -> SurrogateInputs:
        return jax.lax.optimization_barrier(
            SurrogateInputs((inputs.features - self.feature_mean) * self.feature_inverse_std, inputs.basis)
        )

    def _apply_network(self, inputs: SurrogateInputs) -> Float[Array, "outputs n"]:
        features = jnp.clip(inputs.features, -_MAX_FEATURE, _MAX_FEATURE)
        return apply_packed_mlp(self.parameters, features, self.spec.activation)
