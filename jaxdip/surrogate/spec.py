"""The interface of a surrogate model. Evaluation and training are the same for all models."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxdip.sampling.network import Activation
from jaxdip.surrogate.feature_layout import FeatureLayout


class Checkpoint(NamedTuple):
    """The metrics of a training run after `step` steps. All but `training_loss` are measured on the validation set."""

    step: int
    training_loss: float
    validation_loss: float
    x_max: float
    efficiency: float  # of stage 2


class SurrogateInputs(NamedTuple):
    """The float32 quantities that a model computes from the momenta, with the batch as the last axis."""

    features: Float[Array, "... _features n"]  # the input of the network
    basis: tuple[Float[Array, "... _rows n"], ...]  # analytic functions that its outputs multiply


type Constants = dict[str, Any]  # NumPy or JAX arrays, under keys that are stored


class SurrogateSpec(NamedTuple):
    """The functions and hyperparameters that define one surrogate model.

    Attributes:
        compute_inputs: (layout, points) → the inputs, before the features are standardised.
        count_outputs: (layout) → the width of the network's output layer.
        fit_constants: (layout, standardised inputs of a sample, its ln |M|², the minimum ln |M|² of the training
            set) → constants that are fixed before training.
        predict_log: (layout, constants, standardised inputs, network outputs) → the predicted ln |M|².
        compute_loss: The arguments of `predict_log` and the exact ln |M|² → the loss of each point.
        activation: The activation function of the hidden layers.
        hidden_widths: The width of each hidden layer.
        is_published: Whether to train as in the publications: with `PlateauSchedule` and no safety margin.
        whole_weight: Whether the target is the full event weight of one particular sampler instead of |M|².
    """

    compute_inputs: Callable[[FeatureLayout, Array], SurrogateInputs]
    count_outputs: Callable[[FeatureLayout], int]
    fit_constants: Callable[[FeatureLayout, SurrogateInputs, np.ndarray, float], Constants]
    predict_log: Callable[[FeatureLayout, Constants, SurrogateInputs, Array], Array]
    compute_loss: Callable[[FeatureLayout, Constants, SurrogateInputs, Array, Array], Array]
    activation: Activation
    hidden_widths: tuple[int, ...]
    is_published: bool = False
    learns_event_weight: bool = False
