"""The training loop of a surrogate, on exact values of |M|².

The points stay on the host and are sent to the device in blocks of a fixed shape, so a different number of points never
causes a recompilation.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxdip.amplitudes.colour import COLOURS
from jaxdip.errors import CardError, SamplingError, format_suggestion
from jaxdip.models.parameters import ParameterPoint
from jaxdip.processes.subprocesses import Subprocess
from jaxdip.sampling.network import init_packed_mlp
from jaxdip.surrogate.feature_layout import FeatureLayout, add_colour_orderings, build_layout
from jaxdip.surrogate.safety_margin import (
    estimate_stage2_efficiency,
    evaluate_margin,
    fit_margin,
    init_margin,
)
from jaxdip.surrogate.spec import Checkpoint, SurrogateInputs
from jaxdip.surrogate.surrogate import MAX_ABS_LOG, SURROGATE_SPECS, NeuralSurrogate, compute_inputs
from jaxdip.surrogate.training_schedules import (
    BATCH_SIZE,
    BLOCK_STEPS,
    AnnealedSchedule,
    PlateauSchedule,
)
from jaxdip.unweighting.random_numbers import create_numpy_rng

_MIN_POINTS = 16


class _Dataset(NamedTuple):
    points: np.ndarray  # [m, legs × columns]
    target: np.ndarray  # [m] ln |M|²
    weights: np.ndarray  # [m]


class _RunResult(NamedTuple):
    score: float
    surrogate: NeuralSurrogate
    history: list[Checkpoint]  # of the whole run, including the checkpoints after the best one


def train_surrogate(
    subprocess: Subprocess,
    model: ParameterPoint,
    momenta: np.ndarray | Array,
    m2: np.ndarray | Array,
    weights: np.ndarray | Array,
    key: Array,
    *,
    steps: int,
    kind: str = "default",
    start: NeuralSurrogate | None = None,
    family: tuple[Subprocess, ...] = (),
    width: int | None = None,
    replicas: int = 1,
) -> tuple[NeuralSurrogate, list[Checkpoint]]:
    """Train a surrogate, and select the checkpoint with the best score on a validation set.

    Args:
        subprocess: The subprocess whose |M|² is learned.
        model: The masses, widths and couplings.
        momenta: [legs, 4, m]. With sampled colours [legs, 6, m]: each leg's two colour indices follow its momentum.
        m2: [m] exact values of |M|².
        weights: [m] contributions to the cross section, in any unit. Signs are ignored.
        key: The random key of the validation split, the initialisation and the minibatches.
        steps: The maximum number of optimiser steps of each replica. A step has 512 points.
        kind: The surrogate model, a key of `SURROGATE_SPECS`.
        start: A surrogate of this subprocess to continue training. It keeps its layer widths.
        family: The subprocesses whose surrogates must have the same pytree structure and array shapes.
        width: The width of the hidden layers, instead of the default of `kind`.
        replicas: The number of independent runs to select from.

    Returns:
        The selected surrogate, and the checkpoints of its run.

    Raises:
        CardError: `kind` is unknown or differs from that of `start`, or a count is less than 1.
        SamplingError: The data has a wrong shape, a non-finite value or too few points, or training diverges.
    """
    if kind not in SURROGATE_SPECS:
        raise CardError(f"There is no surrogate model {kind!r}.{format_suggestion(kind, SURROGATE_SPECS)}")
    if start is not None and start.kind != kind:
        raise CardError(f"A {kind!r} surrogate cannot continue training from a {start.kind!r} surrogate.")
    for name, count in (("steps", steps), ("replicas", replicas), ("width", 1 if width is None else width)):
        if count < 1:
            raise CardError(f"A surrogate's {name} must be at least 1, but is {count}.")
    rng, schedule_type = (
        create_numpy_rng(key),
        PlateauSchedule if SURROGATE_SPECS[kind].is_published else AnnealedSchedule,
    )
    dataset, usable_indices = _build_dataset(subprocess, momenta, m2, weights)
    validation_count = min(
        int(len(usable_indices) * schedule_type.validation_fraction), schedule_type.max_validation_points
    )
    validation_indices, training_indices = np.split(rng.permutation(usable_indices), [validation_count])
    layout = start.layout if start else build_layout(subprocess, model, family)
    if momenta.shape[1] > 4:
        layout = add_colour_orderings(layout, subprocess)
        if SURROGATE_SPECS[kind].is_published:
            dataset, training_indices = _add_colour_permutations(dataset, training_indices)
    runs = []
    for _ in range(replicas):
        initial = jax.device_put(
            start or _init_surrogate(layout, kind, width, dataset, training_indices, rng)
        )
        schedule = schedule_type(steps, dataset.weights[training_indices])
        runs.append(_train_replica(initial, schedule, dataset, training_indices, validation_indices, rng))
    best = max(runs, key=lambda run: run.score)
    return best.surrogate, best.history


def _add_colour_permutations(dataset: _Dataset, training_indices: np.ndarray) -> tuple[_Dataset, np.ndarray]:
    """Repeat each point with the three cyclic permutations of its colours (arXiv:2301.13562, section 2.3)."""
    points, shifts = dataset.points, range(COLOURS)
    is_colour = (np.arange(points.shape[1]) % 6 >= 4) & (points >= 0)
    permuted = np.concatenate([np.where(is_colour, (points + shift) % COLOURS, points) for shift in shifts])
    augmented = _Dataset(permuted, np.tile(dataset.target, COLOURS), np.tile(dataset.weights, COLOURS))
    return augmented, np.concatenate([training_indices + shift * len(points) for shift in shifts])


def evaluate_surrogate(
    surrogate: NeuralSurrogate, momenta: Float[np.ndarray | Array, "legs columns m"]
) -> Float[np.ndarray, " m"]:
    """Return the predicted |M|² for any number of points, reusing the programs that training compiled."""
    points, unused_target = _flatten_points(momenta), np.zeros((BLOCK_STEPS, BATCH_SIZE), np.float32)
    blocks = (
        (_compute_block_inputs(surrogate.kind, surrogate.layout, points[indices]), unused_target)
        for indices in _split_into_blocks(np.arange(len(points)))
    )
    log_m2, _, distances = _evaluate_blocks(surrogate, blocks, len(points))
    return np.exp(np.clip(log_m2 + _evaluate_host_margin(surrogate, distances), -MAX_ABS_LOG, MAX_ABS_LOG))


def _evaluate_blocks(
    surrogate: NeuralSurrogate, blocks: Iterable[tuple[SurrogateInputs, np.ndarray]], point_count: int
) -> np.ndarray:
    """Return `NeuralSurrogate.evaluate_loss` for the first `point_count` points of `blocks`, as [3, point_count]."""
    results = np.array([_evaluate_block(surrogate, *block) for block in blocks], np.float64)
    return results.swapaxes(0, 1).reshape(3, -1)[:, :point_count]


def _evaluate_host_margin(surrogate: NeuralSurrogate, distances: np.ndarray) -> np.ndarray | float:
    return evaluate_margin(jax.device_get(surrogate.margin), distances) if surrogate.margin else 0.0


def _flatten_points(momenta: np.ndarray | Array) -> np.ndarray:
    """Convert [legs, columns, m] to a contiguous float64 array [m, legs × columns]."""
    return np.ascontiguousarray(np.asarray(momenta, np.float64).reshape(-1, np.shape(momenta)[-1]).T)


def _build_dataset(
    subprocess: Subprocess, momenta: np.ndarray | Array, m2: np.ndarray | Array, weights: np.ndarray | Array
) -> tuple[_Dataset, np.ndarray]:
    """Validate the data, and return it with the indices of the points whose `m2` and |weight| are positive."""
    m2, weights = np.asarray(m2, np.float64), np.abs(np.asarray(weights, np.float64))
    allowed_shapes = [(len(subprocess.pdg), column_count, m2.size) for column_count in (4, 6)]
    if np.shape(momenta) not in allowed_shapes or not m2.shape == weights.shape == (m2.size,):
        raise SamplingError(
            f"Training {subprocess.name!r} needs momenta [{len(subprocess.pdg)}, 4, m], m2 [m] and weights [m], "
            f"not {np.shape(momenta)}, {m2.shape} and {weights.shape}."
        )
    points = _flatten_points(momenta)
    is_finite = np.isfinite(points).all(axis=1) & np.isfinite(m2) & np.isfinite(weights)
    if non_finite_count := np.count_nonzero(~is_finite):
        raise SamplingError(f"{non_finite_count} of {m2.size} training points are NaN or infinite.")
    usable_indices = np.flatnonzero((m2 > 0) & (weights > 0))
    if len(usable_indices) < _MIN_POINTS:
        raise SamplingError(
            f"Training needs {_MIN_POINTS} points of non-zero weight, but has {len(usable_indices)}."
        )
    return _Dataset(points, np.log(np.where(m2 > 0, m2, 1)).astype(np.float32), weights), usable_indices


def _split_into_blocks(indices: np.ndarray) -> np.ndarray:
    """Return `indices` as [blocks, steps, batch], padding the last block by repeating them from the start."""
    return np.resize(indices, (-(-len(indices) // (BLOCK_STEPS * BATCH_SIZE)), BLOCK_STEPS, BATCH_SIZE))


def _init_surrogate(
    layout: FeatureLayout,
    kind: str,
    width: int | None,
    dataset: _Dataset,
    training_indices: np.ndarray,
    rng: np.random.Generator,
) -> NeuralSurrogate:
    """Return an untrained surrogate whose standardisation and constants are fitted to one block of points."""
    spec, indices = SURROGATE_SPECS[kind], np.resize(training_indices, (BLOCK_STEPS, BATCH_SIZE))
    features, basis = _compute_host_inputs(kind, jax.device_put(layout), dataset.points[indices])
    mean = features.mean(axis=1, keepdims=True, dtype=np.float64).astype(np.float32)
    inverse_std = 1 / np.maximum((features - mean).std(axis=1, keepdims=True), 0.01)
    sample = SurrogateInputs((features - mean) * inverse_std, basis)
    min_target = float(dataset.target[training_indices].min())
    constants = spec.fit_constants(layout, sample, dataset.target[indices].ravel(), min_target)
    hidden_widths = tuple(width or default_width for default_width in spec.hidden_widths)
    parameters = init_packed_mlp((len(features), *hidden_widths, spec.count_outputs(layout)), rng)
    if not spec.is_published:
        parameters[f"layer{len(hidden_widths)}"] *= 0.1  # start close to the fitted power law
    return NeuralSurrogate(layout, mean, inverse_std, constants, parameters, {}, kind)


def _compute_host_inputs(kind: str, layout: FeatureLayout, points: np.ndarray) -> SurrogateInputs:
    """Return the inputs of one block as NumPy arrays, with the step axis merged into the batch axis."""
    inputs = _compute_block_inputs(kind, layout, points)
    return jax.tree.map(lambda array: np.concatenate(np.asarray(array), axis=-1), inputs)


def _reset_margin(
    surrogate: NeuralSurrogate, points: np.ndarray, rng: np.random.Generator
) -> NeuralSurrogate:
    """Return `surrogate` with a zero margin whose metric is that of the block `points`, if its model has a margin."""
    if surrogate.spec.is_published:
        return surrogate
    features = np.asarray(_compute_host_inputs(surrogate.kind, surrogate.layout, points).features)
    margin = init_margin(
        (features - np.asarray(surrogate.feature_mean)) * np.asarray(surrogate.feature_inverse_std), rng
    )
    return replace(surrogate, margin=jax.device_put(margin))


def _train_replica(
    surrogate: NeuralSurrogate,
    schedule: AnnealedSchedule | PlateauSchedule,
    dataset: _Dataset,
    training_indices: np.ndarray,
    validation_indices: np.ndarray,
    rng: np.random.Generator,
) -> _RunResult:
    """Run `schedule` from `surrogate`, and return the checkpoint with the best score."""
    surrogate = _reset_margin(
        surrogate, dataset.points[np.resize(training_indices, (BLOCK_STEPS, BATCH_SIZE))], rng
    )
    kind, layout = surrogate.kind, surrogate.layout

    def load_block(indices: np.ndarray) -> tuple[SurrogateInputs, np.ndarray]:
        return _compute_block_inputs(kind, layout, dataset.points[indices]), dataset.target[indices]

    validation_blocks = [load_block(indices) for indices in _split_into_blocks(validation_indices)]
    state = _init_optimiser(schedule.optimiser, surrogate.parameters)
    training_residuals, step = np.zeros(len(training_indices), np.float32), 0
    history: list[Checkpoint] = []
    best = None
    while step < schedule.steps and not (history and schedule.should_stop(history)):
        training_losses = []
        remaining_blocks = -((step - schedule.steps) // BLOCK_STEPS)
        for block in _split_into_blocks(schedule.sample_indices(step, training_residuals, rng))[
            :remaining_blocks
        ]:
            block_steps = step + np.arange(BLOCK_STEPS)
            # A learning rate of zero skips the steps of the last block that exceed `schedule.steps`.
            rates = np.where(block_steps < schedule.steps, schedule.get_learning_rates(block_steps), 0)
            inputs, target = load_block(training_indices[block])
            batches = inputs, target, rates.astype(np.float32)
            (parameters, state), (losses, log_m2) = _train_block(
                schedule.optimiser, surrogate, state, batches, np.float32(schedule.weight_decay)
            )
            surrogate, step = (
                replace(surrogate, parameters=parameters),
                min(step + BLOCK_STEPS, schedule.steps),
            )
            training_residuals[block] = target - np.asarray(log_m2)
            training_losses.append(np.asarray(losses))
        log_m2, losses, distances = _evaluate_blocks(surrogate, validation_blocks, len(validation_indices))
        if not np.isfinite(losses).all():
            if best is None:
                raise SamplingError("The surrogate's training diverged before its first checkpoint.")
            break
        residuals, weights = dataset.target[validation_indices] - log_m2, dataset.weights[validation_indices]
        if surrogate.margin:
            margin = fit_margin(surrogate.margin, residuals, distances, weights)
            surrogate = replace(surrogate, margin=jax.device_put(margin))
        log_x = np.clip(residuals - _evaluate_host_margin(surrogate, distances), -MAX_ABS_LOG, MAX_ABS_LOG)
        x_max, efficiency = estimate_stage2_efficiency(np.exp(log_x), weights)
        history.append(
            Checkpoint(step, float(np.mean(training_losses)), float(losses.mean()), x_max, efficiency)
        )
        score = schedule.get_score(history[-1])
        if best is None or score >= best.score:
            best = _RunResult(score, surrogate, history)
    assert best is not None
    return best


@partial(jax.jit, static_argnums=0)
def _compute_block_inputs(
    kind: str, layout: FeatureLayout, points: Float[Array, "steps batch values"]
) -> SurrogateInputs:
    return jax.lax.map(
        lambda batch: compute_inputs(kind, layout, batch.T.reshape(layout.leg_count, -1, BATCH_SIZE)), points
    )


@partial(jax.jit, static_argnums=0)
def _init_optimiser(optimiser: optax.GradientTransformation, parameters: Any) -> Any:
    return optimiser.init(parameters)


@jax.jit
def _evaluate_block(
    surrogate: NeuralSurrogate, inputs: SurrogateInputs, target: Array
) -> tuple[Array, Array, Array]:
    return jax.lax.map(lambda batch: surrogate.evaluate_loss(*batch), (inputs, target))


@partial(jax.jit, static_argnums=0)
def _train_block(
    optimiser: optax.GradientTransformation,
    surrogate: NeuralSurrogate,
    state: Any,
    batches: Any,
    weight_decay: Array,
) -> Any:
    """Take one step for each of `batches`. Return (parameters, optimiser state), (mean losses, predicted ln |M|²)."""

    def compute_mean_loss(parameters: Any, inputs: SurrogateInputs, target: Array) -> tuple[Array, Array]:
        log_m2, losses, _ = replace(surrogate, parameters=parameters).evaluate_loss(inputs, target)
        return jnp.mean(losses), log_m2

    def take_step(carry: Any, batch: Any) -> Any:
        (parameters, state), (inputs, target, learning_rate) = carry, batch
        metrics, gradient = jax.value_and_grad(compute_mean_loss, has_aux=True)(parameters, inputs, target)
        direction, state = optimiser.update(gradient, state)
        updates = jax.tree.map(lambda d, p: -learning_rate * (d + weight_decay * p), direction, parameters)
        return (optax.apply_updates(parameters, updates), state), metrics

    return jax.lax.scan(take_step, (surrogate.parameters, state), batches)
