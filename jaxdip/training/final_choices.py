"""The last step of a subprocess's training: its precision, its final sampler, and its number of helicity draws."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxdip.integrands.evaluator import SubprocessEvaluator
from jaxdip.sampling.cells import count_divisions
from jaxdip.sampling.flow import train_flow
from jaxdip.sampling.mcnn import train_mcnn
from jaxdip.sampling.vegas import Vegas
from jaxdip.training import costs
from jaxdip.training.helicities import choose_draw_count
from jaxdip.training.precision import is_float32_accurate
from jaxdip.training.resampler import train_cell_sampler, train_resampler
from jaxdip.training.trainer import MAX_COST_FRACTION, MAX_ROUND_SECONDS, SubprocessTrainer

_MIN_FLOW_SAVING = 0.25  # of the trial time. A flow typically raises the efficiency of VEGAS by `_FLOW_GAIN`.
_FLOW_GAIN, _RESAMPLER_GAIN = 1.5, 2.0
_RESAMPLER_COST_FRACTION = 0.15  # the time of its training, relative to that of the trials without it
_RESAMPLER_POINT_COUNTS, _RESAMPLER_STEP_COUNTS = (400_000, 3_000_000), (1500, 16_000)
_MIN_CELL_EVENTS, _CELL_TEST_TRIALS = 30_000, 50_000
_MAX_RESAMPLED_EFFICIENCY = 0.3  # above it, too few trials have small weights


def _estimate_trial_seconds(trainer: SubprocessTrainer, event_count: float) -> float:
    """Return the time that stage 1 takes for `event_count` events."""
    trial_count = event_count / (trainer.statistics.extrapolated_efficiency * trainer.efficiency_stage2)
    return trial_count * costs.estimate_trial_seconds(trainer.evaluator)


def _select_fastest(
    trainer: SubprocessTrainer, candidates: Sequence[SubprocessEvaluator], trial_count: int | float
) -> None:
    """Measure each candidate on `trial_count` trials, and keep the one with the lowest cost of an event."""
    results = []
    for candidate in candidates:
        trainer.evaluator = candidate
        trainer.measure_weights(trial_count)
        results.append((trainer.event_seconds, candidate, trainer.statistics))
    _, trainer.evaluator, trainer.statistics = min(results, key=lambda result: result[0])


def _choose_precision(trainer: SubprocessTrainer, event_count: float, is_reused: bool) -> None:
    """Use float32 if it saves more than its compilation, and agrees with float64 on this subprocess's events."""
    evaluator, statistics = trainer.evaluator, trainer.statistics
    efficiency = trainer.efficiency_stage2 if evaluator.surrogate else statistics.robust_efficiency
    saved_seconds = (event_count / efficiency) * (
        costs.estimate_tape_seconds(evaluator, False) - costs.estimate_tape_seconds(evaluator, True)
    )
    use_float32 = trainer.allows_float32 and (
        evaluator.use_float32 or saved_seconds >= costs.FLOAT32_COMPILE_SECONDS or is_reused
    )
    if use_float32:
        point_count = np.clip(event_count / 4, 256, 2000)
        trial_count = min(
            min(point_count, event_count / 4) / statistics.robust_efficiency,
            1 / costs.estimate_trial_seconds(evaluator),
        )
        trial = trainer.sample_survivors(point_count, trial_count).trial
        use_float32 = is_float32_accurate(evaluator, trial, trainer.abs_integral, trainer.derive_next_key())
    trainer.evaluator = replace(evaluator, use_float32=use_float32)


def _train_neural_sampler(trainer: SubprocessTrainer, event_count: float) -> None:
    """Train a flow or MCNN on top of VEGAS. With `sampling.method = "auto"`, keep it only if it is faster."""
    method, baseline = trainer.config.card.sampling.method, trainer.evaluator
    trial_seconds = _estimate_trial_seconds(trainer, event_count)
    cost_ratio = 1 + costs.estimate_flow_seconds(baseline.sampler.dim) / costs.estimate_trial_seconds(
        baseline
    )
    saving = 1 - cost_ratio / _FLOW_GAIN
    if method == "auto" and (
        saving < _MIN_FLOW_SAVING or saving * trial_seconds < 20 * costs.FLOW_STARTUP_SECONDS
    ):
        return
    budget_seconds = np.clip(MAX_COST_FRACTION * trial_seconds, 5.0, MAX_ROUND_SECONDS)
    point_count = int(
        budget_seconds / (costs.FLOW_TRAINING_POINT_SECONDS + costs.estimate_trial_seconds(baseline))
    )
    key, batch_indices = trainer.derive_next_key(), itertools.count()
    assert isinstance(baseline.sampler, Vegas)
    sampler = (train_mcnn if method == "mcnn" else train_flow)(
        baseline.sampler,
        lambda draw: baseline.compute_weights(draw, key, next(batch_indices)).abs_weights,
        trainer.derive_next_key(),
        point_count,
    )
    neural = replace(baseline, sampler=sampler, resampler=None)
    _select_fastest(trainer, (baseline, neural) if method == "auto" else (neural,), min(point_count / 4, 1e6))


def _train_cell_sampler(trainer: SubprocessTrainer) -> None:
    """Add a table of cells to a grid of few dimensions, and keep it if it is faster."""
    baseline = trainer.evaluator
    candidate = replace(baseline, resampler=train_cell_sampler(baseline, trainer.derive_next_key()))
    _select_fastest(trainer, (baseline, candidate), _CELL_TEST_TRIALS)


def _train_resampler(trainer: SubprocessTrainer, event_count: float) -> None:
    """Train a resampler if it is expected to save more time than its training takes."""
    trial_seconds = _estimate_trial_seconds(trainer, event_count)
    point_seconds, budget_seconds = (
        costs.estimate_trial_seconds(trainer.evaluator),
        _RESAMPLER_COST_FRACTION * trial_seconds,
    )
    point_count = np.clip(budget_seconds / 2 / point_seconds, *_RESAMPLER_POINT_COUNTS)
    step_count = np.clip(budget_seconds / 2 / costs.RESAMPLER_STEP_SECONDS, *_RESAMPLER_STEP_COUNTS)
    seconds = (
        costs.RESAMPLER_STARTUP_SECONDS
        + point_count * point_seconds
        + step_count * costs.RESAMPLER_STEP_SECONDS
    )
    saving = 1 - (1 + 3 * costs.CANDIDATE_SECONDS / point_seconds) / _RESAMPLER_GAIN
    if saving * trial_seconds < seconds or trainer.statistics.robust_efficiency > _MAX_RESAMPLED_EFFICIENCY:
        return
    if resampler := train_resampler(trainer.evaluator, trainer.derive_next_key(), point_count, step_count):
        trainer.evaluator = replace(trainer.evaluator, resampler=resampler)
        trainer.measure_weights(point_count / 8)


def _choose_draw_count(trainer: SubprocessTrainer, event_count: float) -> None:
    evaluator, efficiency = trainer.evaluator, trainer.statistics.robust_efficiency
    assert evaluator.helicity_sampler is not None
    point_seconds = len(evaluator.helicity_sampler.state_masks) * costs.estimate_amplitude_seconds(
        evaluator.tape_amplitude
    )
    point_count = np.clip(0.03 * event_count * trainer.event_seconds / point_seconds, 500, 8000)
    survivors = trainer.sample_survivors(point_count, point_count / efficiency)
    sampler, trainer.efficiency_stage2 = choose_draw_count(
        evaluator, survivors, efficiency, trainer.create_rng()
    )
    trainer.evaluator = replace(evaluator, helicity_sampler=sampler)


def finish_training(trainer: SubprocessTrainer, event_count: float, *, is_reused: bool) -> None:
    """Make the final choices for a subprocess that will produce `event_count` events.

    If the generator `is_reused`, it gets the small gains that would not repay their compilation in a single run.
    """
    method = trainer.config.card.sampling.method
    if trainer.abs_integral:
        _choose_precision(trainer, event_count, is_reused)
        if method == "auto" and not trainer.learns_whole_weight:
            if not count_divisions(trainer.evaluator.sampler.dim):
                _train_resampler(trainer, event_count)
            elif is_reused and event_count >= _MIN_CELL_EVENTS:
                _train_cell_sampler(trainer)
        if method != "vegas" and not trainer.learns_whole_weight:
            _train_neural_sampler(trainer, event_count)
        if trainer.evaluator.helicity_sampler and trainer.evaluator.surrogate:
            _choose_draw_count(trainer, event_count)
    trainer.finished, trainer.training_batches, trainer.helicity_batches = True, [], []
