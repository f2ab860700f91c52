"""Fit what draws the trials on top of a VEGAS grid to stage-1 weights: a `Resampler`, or a `CellSampler`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdip.integrands.evaluator import SubprocessEvaluator, get_trial_batch_size, map_batches
from jaxdip.sampling.cells import CellSampler
from jaxdip.sampling.network import init_packed_mlp
from jaxdip.sampling.resampling import Resampler, compute_acceptance, predict_log_acceptance
from jaxdip.sampling.sampler import Draw, choose_index
from jaxdip.sampling.vegas import Vegas
from jaxdip.training import costs
from jaxdip.unweighting.maxima import WeightStatistics
from jaxdip.unweighting.random_numbers import create_numpy_rng, sample_uniform
from jaxdip.unweighting.trials import compute_finite_magnitudes

_RATIOS = (2, 3, 5, 8)
_ACCEPTANCE_MARGIN = 1.06  # the mean acceptance times the ratio; it covers the fluctuation between batches
_POWER = 4  # the network minimises this moment of the weights, which stands for their maximum
_MAX_EXPONENT = 4.0  # above it the loss continues linearly, so that one outlier does not dominate a step
_VALIDATION_FRACTION = 0.25
_CELL_POINT_COUNT = 250_000  # for each index that contributes


@partial(jax.jit, static_argnames="n")
def _draw_candidates(grid: Vegas, key: Array, batch_index: int, n: int) -> tuple[Draw, Array]:
    """Return points of `grid`, and the uniform random numbers [n, dim] behind them."""
    r = sample_uniform(jax.random.fold_in(key, batch_index), (grid.dim + 1, n))
    index = choose_index(grid.probabilities, r[-1])
    u, density = grid.forward(r[:-1], index)
    return Draw(u, index, density * grid.probabilities[index]), r[:-1].T.astype(jnp.float32)


def _sample_weights(
    evaluator: SubprocessEvaluator, key: Array, point_count: int | float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the random numbers [n, dim] and indices of trials from the grid, and their weights over the mean."""
    batch_size, batches = get_trial_batch_size(), []
    for batch_index in range(math.ceil(point_count / batch_size)):
        draw, r = _draw_candidates(evaluator.sampler, key, batch_index, batch_size)
        batches.append((r, draw.index, evaluator.compute_weights(draw, key, batch_index).abs_weights))
    r, index, weights = (np.concatenate(column) for column in zip(*batches, strict=True))
    weights = compute_finite_magnitudes(weights)
    return r, index, (weights / weights.mean()).astype(np.float32)


def train_cell_sampler(evaluator: SubprocessEvaluator, key: Array) -> CellSampler:
    """Return the table of cells for the evaluator's grid."""
    grid = evaluator.sampler
    assert isinstance(grid, Vegas)
    point_count = _CELL_POINT_COUNT / np.square(grid.probabilities).sum()
    return jax.device_put(CellSampler.from_weights(grid, *_sample_weights(evaluator, key, point_count)))


def _compute_loss(
    parameters: Any, _: None, r: Array, index: Array, weights: Array, priorities: Array
) -> Array:
    """Return the mean of a + w (w/a)^(p-1) / (p-1), which is smallest for a = ⟨w^p⟩^(1/p) at each point."""
    log_acceptance = predict_log_acceptance(parameters, r, index) + 1
    exponent = (_POWER - 1) * (jnp.log(weights + 1e-9) - log_acceptance)
    moment = (
        weights
        * jnp.exp(jnp.minimum(exponent, _MAX_EXPONENT))
        * (1 + jnp.maximum(exponent - _MAX_EXPONENT, 0))
    )
    return jnp.mean((jnp.exp(log_acceptance) + moment / (_POWER - 1)) / priorities)


_predict_log_acceptance = jax.jit(predict_log_acceptance)


def _iter_candidates(
    grid: Vegas, parameters: dict[str, Any], log_acceptance: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[Resampler, float]]:
    """Yield the resampler of each ratio, with its efficiency on these validation points."""
    last_layer = f"layer{len(parameters) - 1}"
    for ratio in _RATIOS:
        shift = -float(np.median(log_acceptance))
        for _ in range(30):
            shift -= math.log(compute_acceptance(log_acceptance + shift).mean() * ratio / _ACCEPTANCE_MARGIN)
        acceptance, output = compute_acceptance(log_acceptance + shift), np.array(parameters[last_layer])
        output[:, -1] += shift
        statistics = WeightStatistics().add_batch(weights / acceptance * acceptance.mean(), weights)
        if abs(acceptance.mean() * ratio / _ACCEPTANCE_MARGIN - 1) < 0.02:
            yield Resampler(grid, parameters | {last_layer: output}, ratio), statistics.efficiency


def train_resampler(
    evaluator: SubprocessEvaluator, key: Array, point_count: int | float, step_count: int | float
) -> Resampler | None:
    """Return the resampler with the lowest cost of a stage-1 survivor, or None if the grid alone is as cheap."""
    from jaxdip.training.network_fit import fit_network  # imports optax, which generation does not need

    grid, batch_size, rng = evaluator.sampler, get_trial_batch_size(), create_numpy_rng(key)
    assert isinstance(grid, Vegas)
    r, index, weights = _sample_weights(evaluator, key, point_count)
    split = int(_VALIDATION_FRACTION * len(weights))

    initial = init_packed_mlp((2 * grid.dim + grid.indices, *costs.get_resampler_widths(), 1), rng)
    initial[f"layer{len(initial) - 1}"] *= 0.1
    priorities = 1 + np.minimum(weights[split:], 50) ** 1.5
    columns = r[split:], index[split:], weights[split:], priorities / priorities.mean()
    parameters = fit_network(_compute_loss, initial, None, columns, priorities, step_count, rng)

    log_acceptance = map_batches(
        lambda batch, _: _predict_log_acceptance(parameters, *batch), (r[:split].T, index[:split]), batch_size
    )
    options: list[tuple[Resampler | None, float]] = [
        (None, WeightStatistics().add_batch(weights[:split]).efficiency)
    ]
    if np.isfinite(log_acceptance).all():
        options += _iter_candidates(grid, parameters, log_acceptance, weights[:split])
    best = max(
        options,
        key=lambda pair: pair[1] / costs.estimate_trial_seconds(replace(evaluator, resampler=pair[0])),
    )
    return jax.device_put(best[0])
