"""The training loop of the helicity network and of the resampler's network."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxdip.surrogate.soap import scale_by_soap
from jaxdip.surrogate.training_schedules import BATCH_SIZE, resample_systematically

_BLOCK_STEPS = 32  # optimiser steps in one call of the compiled program
_PEAK_LEARNING_RATE, _WARMUP_STEPS = 0.01, 50
_WEIGHT_DECAY_EPOCHS = 12  # the time constant of weight decay
_OPTIMISER = scale_by_soap()

# (parameters, context, *columns with the batch as the last axis) → the mean loss
type Loss = Callable[..., Array]


def fit_network(
    compute_loss: Loss,
    parameters: Any,
    context: Any,
    columns: tuple[np.ndarray, ...],
    priorities: np.ndarray,
    step_count: int | float,
    rng: np.random.Generator,
) -> Any:
    """Return the parameters after about `step_count` steps of SOAP, with a linear warm-up and decay of its rate.

    Args:
        compute_loss: a function at module level, so that calls with equal shapes share a compiled program.
        parameters: the initial pytree of float32 matrices.
        context: a pytree of constants for `compute_loss`.
        columns: the data, with the points on the first axis.
        priorities: the relative frequency of each point in the minibatches.
        step_count: the number of minibatches.
        rng: the source of the minibatches.
    """
    steps = np.arange(np.ceil(step_count / _BLOCK_STEPS) * _BLOCK_STEPS).reshape(-1, _BLOCK_STEPS)
    rates = _PEAK_LEARNING_RATE * np.minimum((steps + 1) / _WARMUP_STEPS, 1) * (1 - steps / steps.size)
    decay = np.float32(min(1.0, BATCH_SIZE / (_WEIGHT_DECAY_EPOCHS * len(priorities) * _PEAK_LEARNING_RATE)))
    indices = np.resize(
        resample_systematically(priorities, steps.size * BATCH_SIZE, rng), (*steps.shape, BATCH_SIZE)
    )
    state = jax.jit(_OPTIMISER.init)(parameters)
    for block_rates, block in zip(rates.astype(np.float32), indices, strict=True):
        batches = block_rates, *(column[block] for column in columns)
        parameters, state = _train_block(compute_loss, (parameters, state), context, batches, decay)
    return parameters


@partial(jax.jit, static_argnums=0)
def _train_block(compute_loss: Loss, initial: Any, context: Any, batches: Any, weight_decay: Array) -> Any:
    def take_step(carry: Any, batch: Any) -> Any:
        (parameters, state), (rate, *columns) = carry, batch
        gradient = jax.grad(compute_loss)(parameters, context, *(column.T for column in columns))
        direction, state = _OPTIMISER.update(gradient, state)
        return (
            jax.tree.map(lambda p, d: p - rate * (d + weight_decay * p), parameters, direction),
            state,
        ), None

    return jax.lax.scan(take_step, initial, batches)[0]
