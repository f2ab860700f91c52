"""Train a warp from weights alone, so that the integrand needs no gradient.

Every loss has the gradient -⟨(ψ(w) - b) ∇log q⟩, where q is the sampler's density, w is the weight in units of its
mean, and the baseline b is any constant. Here b is the median of ψ. A weight costs less than a gradient, and most
points have ψ close to b. Each round therefore computes many weights, and passes the optimiser a resample that favours
points with large |ψ - b|.
"""

import functools
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray

from jaxdip.sampling.options import LOSSES, TrainingOptions
from jaxdip.sampling.refine import compute_tempered_scores
from jaxdip.sampling.sampler import clip_to_interior
from jaxdip.sampling.warped import WarpedSampler, draw_with_latents
from jaxdip.unweighting.maxima import WeightStatistics
from jaxdip.unweighting.random_numbers import create_numpy_rng
from jaxdip.unweighting.trials import BATCH_SIZE, WeightFunction, compute_finite_magnitudes

_ADAM = optax.scale_by_adam(0.9, 0.99)
_CHECKPOINT_COUNT = 8
# The fraction of the budget that is spent on validating each of the three final candidates.
_VALIDATION_FRACTION = 0.03
# For this many of a round's largest weights ψ grows only linearly, so that no outlier dominates a step.
_OUTLIER_COUNT = 8
_MAX_POWER = 16.0
# The limit on a gradient's norm relative to its moving average, and on the importance ratio of a replayed point.
_CLIP_RATIO = 3.0


class _TrainingPoints(NamedTuple):
    """Points with their weights. The last axis runs over points."""

    z: Any
    r: Any
    index: Any
    density: Any  # the joint density of r and the index, under the sampler that drew the point
    abs_weight: Any  # |w| under that sampler
    resampling_weight: Any  # the mean probability of being resampled, divided by this point's


class _LossScales(NamedTuple):
    """The normalisation of the loss, estimated from the latest round."""

    mean_weight: Any  # ⟨|w|⟩, the unit of w
    weight_cap: Any  # ψ is linear above this w
    power: Any  # p of the "tail" loss
    baseline: Any = 0.0  # b
    mean_deviation: Any = 1.0  # ⟨|ψ - b|⟩

    def compute_coefficient(self, loss: str, abs_weight: Any, xp: ModuleType) -> Any:
        """Return (ψ(w) - b) / ⟨|ψ - b|⟩, the coefficient of ∇log q in the gradient."""
        w = abs_weight / self.mean_weight
        psi = LOSSES[loss](xp.minimum(w, self.weight_cap), self.power, xp) * xp.maximum(
            1, w / self.weight_cap
        )
        return (psi - self.baseline) / self.mean_deviation


@functools.partial(jax.jit, static_argnames="loss")
def _run_optimiser_steps(
    sampler: WarpedSampler,
    state: Any,
    minibatches: _TrainingPoints,
    scales: _LossScales,
    learning_rate: float | Array,
    loss: str,
) -> tuple[WarpedSampler, Any]:
    """Take one step for each minibatch. `state` is Adam's state and the moving average of the gradient norm."""
    initial_parameters, unflatten = ravel_pytree((sampler.warp, sampler.index_logits))

    def build_sampler(parameters: Array) -> WarpedSampler:
        warp, logits = unflatten(parameters)
        return replace(sampler, warp=warp, index_logits=logits)

    def compute_objective(parameters: Array, points: _TrainingPoints) -> Array:
        density = build_sampler(parameters).compute_latent_density(
            clip_to_interior(points.r), points.index, points.z
        )
        # The importance ratio corrects for the change of the sampler since these points were drawn.
        ratio = jax.lax.stop_gradient(density / points.density)
        coefficient = (
            points.resampling_weight
            * jnp.minimum(ratio, _CLIP_RATIO)
            * scales.compute_coefficient(loss, points.abs_weight / ratio, jnp)
        )
        return -jnp.mean(jnp.where(ratio > 0, coefficient, 0) * jnp.log(jnp.where(ratio > 0, density, 1)))

    def take_step(carry: tuple, points: _TrainingPoints) -> tuple[tuple, None]:
        parameters, (adam_state, mean_norm) = carry
        gradient = jnp.nan_to_num(jax.grad(compute_objective)(parameters, points), posinf=0, neginf=0)
        norm = jnp.nan_to_num(jnp.linalg.norm(gradient))
        mean_norm = jnp.where(mean_norm > 0, mean_norm, norm)
        clipped_norm = jnp.minimum(norm, _CLIP_RATIO * mean_norm)
        update, adam_state = _ADAM.update(gradient * (clipped_norm / (norm + 1e-30)), adam_state)
        parameters = parameters - jnp.float32(learning_rate) * update
        return (parameters, (adam_state, 0.9 * mean_norm + 0.1 * clipped_norm)), None

    (parameters, state), _ = jax.lax.scan(take_step, (initial_parameters, state), minibatches)
    return build_sampler(parameters), state


def _concatenate_points(batches: Iterable[_TrainingPoints]) -> _TrainingPoints:
    return _TrainingPoints(*(np.concatenate(column, -1) for column in zip(*batches, strict=True)))


def _draw_training_points(
    sampler: WarpedSampler, compute_weights: WeightFunction, key: PRNGKeyArray, counter: int
) -> _TrainingPoints:
    batch, z, r, density = draw_with_latents(sampler, key, counter)
    z, r = np.asarray(z, np.float32), np.asarray(r, np.float32)
    return _TrainingPoints(
        z, r, batch.index, density, compute_finite_magnitudes(compute_weights(batch)), np.ones(BATCH_SIZE)
    )


def _resample_points(
    rng: np.random.Generator, points: _TrainingPoints, options: TrainingOptions
) -> tuple[_TrainingPoints, _LossScales]:
    """Return the points of one round that enter the replay buffer, and the round's loss scales."""
    abs_weights, n = points.abs_weight, points.abs_weight.size
    cap = np.partition(abs_weights, -_OUTLIER_COUNT)[-_OUTLIER_COUNT] or abs_weights.max()
    capped = np.minimum(abs_weights, cap)
    power = max(1.0, compute_tempered_scores(capped, _MAX_POWER, options.focus * n)[1])
    scales = _LossScales(capped.mean(), cap / capped.mean(), power)
    psi = scales.compute_coefficient(options.loss, abs_weights, np)
    scales = scales._replace(
        baseline=np.median(psi), mean_deviation=np.abs(psi - np.median(psi)).mean() + 1e-6
    )
    priority = np.abs(scales.compute_coefficient(options.loss, abs_weights, np)) + 0.25
    # Systematic resampling, in which a point of high priority is selected several times.
    selected_count, cumulative = max(1, n // options.thinning), np.cumsum(priority)
    thresholds = (np.arange(selected_count) + rng.random()) * (cumulative[-1] / selected_count)
    selected = np.searchsorted(cumulative[:-1], thresholds)
    points = points._replace(resampling_weight=priority.mean() / priority)
    return _TrainingPoints(*(column.take(selected, -1) for column in points)), _LossScales(
        *map(float, scales)
    )


def train_warp(
    sampler: WarpedSampler,
    compute_weights: WeightFunction,
    key: PRNGKeyArray,
    point_count: int,
    options: TrainingOptions,
) -> WarpedSampler:
    """Train on about `point_count` weights.

    Return whichever is most efficient on independent points: `sampler` itself, the best checkpoint or the final state.
    """
    training_key, validation_key, resampling_key = jax.random.split(key, 3)
    rng = create_numpy_rng(resampling_key)
    validation_batch_count = max(1, math.ceil(_VALIDATION_FRACTION * point_count / BATCH_SIZE))
    round_count = max(1, (int(point_count) // BATCH_SIZE - 3 * validation_batch_count) // options.batches)
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves((sampler.warp, sampler.index_logits)))
    state = (_ADAM.init(jnp.zeros(parameter_count, jnp.float32)), jnp.float32(0))
    replay_buffer: deque[_TrainingPoints] = deque(maxlen=options.replay)
    initial = best = sampler
    statistics, best_efficiency = WeightStatistics(), 0.0
    for round_index in range(round_count):
        counters = range(round_index * options.batches, (round_index + 1) * options.batches)
        new_points = _concatenate_points(
            _draw_training_points(sampler, compute_weights, training_key, counter) for counter in counters
        )
        statistics = statistics.add_batch(new_points.abs_weight)
        if new_points.abs_weight.any():
            resampled, scales = _resample_points(rng, new_points, options)
            replay_buffer.append(resampled)
            buffered = _concatenate_points(replay_buffer)
            selected = rng.integers(buffered.abs_weight.size, size=(options.steps, options.minibatch))
            minibatches = _TrainingPoints(
                *(np.moveaxis(column.take(selected, -1), -2, 0) for column in buffered)
            )
            # The learning rate warms up over 4 rounds, and decays linearly over the last two thirds of training.
            learning_rate = options.rate * min(
                1, (round_index + 1) / 4, 1.5 * (1 - round_index / round_count)
            )
            sampler, state = _run_optimiser_steps(
                sampler, state, minibatches, scales, learning_rate, options.loss
            )
        if (
            round_index + 1
        ) * _CHECKPOINT_COUNT // round_count > round_index * _CHECKPOINT_COUNT // round_count:
            # One outlier can halve a low efficiency, so a later checkpoint wins even if it measures somewhat lower.
            if statistics.robust_efficiency > best_efficiency * (1 + best_efficiency) / 2:
                best, best_efficiency = sampler, max(best_efficiency, statistics.robust_efficiency)
            statistics = WeightStatistics()

    def measure_efficiency(candidate: WarpedSampler) -> float:
        weights = [
            compute_weights(draw_with_latents(candidate, validation_key, counter)[0])
            for counter in range(validation_batch_count)
        ]
        return WeightStatistics().add_batch(np.concatenate(weights)).robust_efficiency

    return max([initial, sampler] if best is sampler else [initial, best, sampler], key=measure_efficiency)
