"""Measure the unweighting maxima and the cross section, on points that are independent of the training.

The cross section is factorised as σ = ⟨s⟩⟨x⟩. The cheap stage-1 weight s is averaged over all trials, and the ratio
x = w/s of the exact weight to it over a much smaller sample of stage-1 survivors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxdip.errors import CardError, SamplingError
from jaxdip.integrands.evaluator import (
    SubprocessEvaluator,
    concatenate_points,
    get_trial_batch_size,
    select_survivors,
)
from jaxdip.progress import open_progress_bar
from jaxdip.random_keys import derive_key
from jaxdip.training import costs
from jaxdip.training.budget import get_calibration_event_count, get_calibration_fraction
from jaxdip.training.trainer import SubprocessTrainer
from jaxdip.training.vanishing import is_m2_zero
from jaxdip.unweighting.maxima import WeightStatistics
from jaxdip.workers import map_ordered

_BATCHES_PER_TASK = 32
_MAX_NON_FINITE_FRACTION = 1e-3
_MAX_TOTAL_TRIALS = 1e11
# A maximum from fewer survivors is exceeded too often, and the overweights of many minor subprocesses would add up.
_MIN_SURVIVORS = 2500
# The time budgets for measuring x_max and weight_max. Subprocesses share them as they share the calibration's events.
# They are raised to the cost of the planned events.
_X_MAX_SECONDS, _WEIGHT_MAX_SECONDS = 120.0, 30.0
# If |M|² changes sign, the precision is relative to |σ|, or to this fraction of ∫|w| if that is larger. A sample's
# own statistical error scales with ∫|w|, so a set-up for events uses the fraction 1.
_MIN_NET_FRACTION = 0.2


class Calibration(NamedTuple):
    """The measured properties of one subprocess. Those with a dimension are in pb, or in GeV for a decay."""

    cross_section: float
    error: float
    weight_max: float  # the maximum of stage 1
    x_max: float  # the maximum of stage 2
    unit_weight: (
        float  # ⟨min(s, weight_max) min(x, x_max)⟩: its contribution to the weight of an unweighted event
    )
    efficiency_stage1: float  # survivors per trial, counting the trials that fail the cuts
    efficiency_stage2: float  # events per survivor
    efficiency_full: float  # events per trial of one-stage unweighting with the exact weight
    cut_efficiency: float  # the fraction of trials that pass the cuts
    trials: int
    non_finite: int  # the number of weights that were NaN or infinite


def compute_target_error(
    evaluators: Sequence[SubprocessEvaluator],
    calibrations: Sequence[Calibration],
    precision: float,
    min_net_fraction: float = _MIN_NET_FRACTION,
) -> float:
    """Return the absolute error of σ that `precision` stands for. It is positive even if the weights cancel."""
    if not any(evaluator.tape_amplitude.is_indefinite for evaluator in evaluators):
        return precision * sum(abs(each.cross_section) for each in calibrations)
    # The unit weights sum to ∫|w|, apart from the excess of the overweights.
    abs_integral = sum(each.unit_weight for each in calibrations)
    return precision * max(
        abs(sum(each.cross_section for each in calibrations)), min_net_fraction * abs_integral
    )


class _RatioSample(NamedTuple):
    """The survivors of stage 1 with a provisional maximum."""

    stage1_weight: np.ndarray  # s
    weight: np.ndarray  # s divided by the probability of survival
    x: np.ndarray  # |w| / s
    sign: np.ndarray  # the sign of w, averaged over flavours


@dataclass
class _Measurement:
    """The samples of one subprocess that have been accumulated so far."""

    evaluator: SubprocessEvaluator
    statistics: WeightStatistics
    provisional_max: float
    ratio_samples: list[_RatioSample] = field(default_factory=list)
    non_finite_count: int = 0
    signed_statistics: WeightStatistics = field(default_factory=WeightStatistics)  # see `has_signed_trials`

    @property
    def has_signed_trials(self) -> bool:
        """Whether |M|² changes sign and is known for every trial, so that σ is the mean of their signed weights."""
        return self.evaluator.tape_amplitude.is_indefinite and self.evaluator.surrogate is None

    def sample_batches(
        self, seed: int, subprocess_index: int, batches: range
    ) -> tuple[np.ndarray, np.ndarray, _RatioSample]:
        """Return the stage-1 weights, the signed ones if known, and the survivors. It is thread-safe."""
        evaluator, key = self.evaluator, derive_key(seed, "calibration", subprocess_index)
        abs_weights, signed_weights, selections = [], [np.zeros(0)], []
        for batch_index in batches:
            batch = evaluator.sample_batch(key, batch_index)
            abs_weights.append(batch.abs_weights)
            if self.has_signed_trials:
                signed_weights.append(np.asarray(batch.trial.weight) * batch.estimate)
            selections.append(select_survivors(batch, key, batch_index, self.provisional_max))
        trial, estimate, factor = concatenate_points(selections)
        x = (
            estimate
            if evaluator.surrogate is None
            else evaluator.estimate_exact(trial.pack_points(), trial.alpha_s_ratio, key, batches.start)
        ) / np.abs(estimate)
        stage1_weight, sign = (
            trial.abs_weight * np.abs(estimate),
            np.sign(x) * trial.weight / trial.abs_weight,
        )
        ratios = _RatioSample(stage1_weight, factor * self.provisional_max, np.abs(x), sign)
        return np.concatenate(abs_weights), np.concatenate(signed_weights), ratios

    def add_sample(self, abs_weights: np.ndarray, signed_weights: np.ndarray, ratios: _RatioSample) -> None:
        self.signed_statistics = self.signed_statistics.add_batch(signed_weights)
        self.statistics, finite = self.statistics.add_batch(abs_weights), np.isfinite(ratios.x)
        self.ratio_samples.append(
            ratios._replace(x=np.where(finite, ratios.x, 0), sign=np.where(finite, ratios.sign, 0))
        )
        self.non_finite_count += int(np.sum(~finite))

    def compute_calibration(self) -> Calibration:
        stats = self.statistics
        if not sum(sample.x.size for sample in self.ratio_samples):
            return Calibration(
                0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 1.0, 0.0, 0.0, stats.trial_count, stats.non_finite_count
            )
        s, weight, x, sign = concatenate_points(self.ratio_samples)
        non_finite_count = stats.non_finite_count + self.non_finite_count
        if (
            stats.non_finite_count / stats.non_zero_count + self.non_finite_count / x.size
            > _MAX_NON_FINITE_FRACTION
        ):
            raise SamplingError(
                f"The weights of {self.evaluator.amplitude.subprocess.name!r} are NaN or infinite for "
                f"{non_finite_count} points, which is more than {_MAX_NON_FINITE_FRACTION:.1%} of those in the cuts."
            )
        mean_x = np.average(x * sign, weights=weight)
        residual = weight * (x * sign - mean_x)
        variance = (mean_x * stats.error) ** 2 + np.sum(
            residual * (residual + 2 * mean_x * s)
        ) / stats.trial_count**2
        cross_section, error = stats.mean * mean_x, math.sqrt(max(variance, 0))
        if self.has_signed_trials:
            cross_section, error = self.signed_statistics.mean, self.signed_statistics.error
        if resampler := self.evaluator.resampler:
            # The sample variance lacks that of the candidates' mean acceptance, which has this upper bound.
            missing_variance = (stats.mean * np.average(x, weights=weight)) ** 2 * (1 - 1 / resampler.ratio)
            error = math.sqrt(error**2 + missing_variance / stats.trial_count)
        weight_max, x_max = stats.maximum, 1.0
        if self.evaluator.surrogate is not None:
            x_max = WeightStatistics(stats.overweight_share).add_batch(x, weight * x).maximum or 1.0
        # ⟨min(s, weight_max)⟩ comes from the tail of all trials, which is more precise than from the survivors.
        clipped_s = stats.mean - np.sum(np.maximum(stats.tail_values - weight_max, 0)) / stats.trial_count
        clipped_x = np.average(np.minimum(x, x_max), weights=weight * np.minimum(1, weight_max / s))
        exact_weight_max = WeightStatistics(stats.overweight_share).add_batch(s * x, weight * x).maximum or 1
        return Calibration(
            cross_section=float(cross_section),
            error=error,
            weight_max=float(weight_max),
            x_max=float(x_max),
            unit_weight=float(clipped_s * clipped_x),
            efficiency_stage1=float(clipped_s / weight_max),
            efficiency_stage2=float(clipped_x / x_max),
            efficiency_full=float(stats.mean * np.average(x, weights=weight) / exact_weight_max),
            cut_efficiency=float(stats.non_zero_count / stats.trial_count),
            trials=stats.trial_count,
            non_finite=non_finite_count,
        )


def _allocate_trials(
    standard_deviations: np.ndarray, evaluators: Sequence[SubprocessEvaluator], target_error: float
) -> np.ndarray:
    """Return the trial count of each subprocess that reaches `target_error` at the least cost (Neyman allocation)."""
    sqrt_costs = np.sqrt([costs.estimate_trial_seconds(evaluator) for evaluator in evaluators])
    trials = standard_deviations / sqrt_costs * np.sum(standard_deviations * sqrt_costs) / target_error**2
    if not trials.sum() < _MAX_TOTAL_TRIALS:
        raise SamplingError(
            f"This precision would need {trials.sum():.1g} trials, above the limit of {_MAX_TOTAL_TRIALS:g}."
        )
    return trials


def _extend_measurements(
    measurements: Sequence[_Measurement],
    target_trials: np.ndarray,
    seed: int,
    worker_count: int,
    show_progress: bool,
) -> None:
    """Add batches to each measurement until it has its target number of trials."""
    tasks, batch_size = [], get_trial_batch_size()
    for index, (measurement, trials) in enumerate(zip(measurements, target_trials, strict=True)):
        batches = range(measurement.statistics.trial_count // batch_size, math.ceil(trials / batch_size))
        starts = range(0, len(batches), _BATCHES_PER_TASK)
        tasks += [(index, batches[start : start + _BATCHES_PER_TASK]) for start in starts]
    task_costs = [
        len(batches) * costs.estimate_trial_seconds(measurements[index].evaluator) for index, batches in tasks
    ]
    with open_progress_bar("Calibrating", sum(task_costs), show_progress) as advance:
        samples = map_ordered(
            lambda task: measurements[task[0]].sample_batches(seed, *task),
            tasks,
            worker_count,
            4 * worker_count,
        )
        for (index, _), cost, sample in zip(tasks, task_costs, samples, strict=True):
            measurements[index].add_sample(*sample)
            advance(cost)


def calibrate_subprocesses(
    trainers: Sequence[SubprocessTrainer],
    event_count: int | float,
    precision: float,
    seed: int,
    worker_count: int,
    show_progress: bool,
) -> list[Calibration]:
    """Measure each subprocess, until the total cross section has the relative error `precision`.

    The maxima are measured well enough for `event_count` events. If that is 0, they are not fit for unweighting.

    Raises:
        CardError: no trial passed the cuts, or |M|² is zero.
        SamplingError: too many weights are not finite, or `precision` needs too many trials.
    """
    total = sum(trainer.abs_integral for trainer in trainers)
    if not total:
        if any(is_m2_zero(trainer.evaluator) for trainer in trainers):
            raise CardError(
                f"The cross section of {trainers[0].config.card.process!r} is zero: its |M|² vanishes with these "
                "coupling orders and parameters. An interference can vanish by colour or helicity, and a term "
                "vanishes if its coupling is 0."
            )
        if any(trainer.statistics.non_finite_count for trainer in trainers):
            raise SamplingError("Every weight that passes the cuts is NaN or infinite.")
        raise CardError("The cuts leave no phase space: millions of trials all had zero weight.")
    evaluators = [trainer.evaluator for trainer in trainers]
    fractions = [trainer.abs_integral / total for trainer in trainers]
    target_survivors = [
        max(
            get_calibration_event_count(each) * bool(event_count), min(each * event_count / 2, _MIN_SURVIVORS)
        )
        for each in fractions
    ]
    deviations = np.array(
        [trainer.statistics.error * math.sqrt(trainer.statistics.trial_count) for trainer in trainers]
    )
    target_trials = _allocate_trials(deviations, evaluators, 0.9 * precision * total)
    measurements, max_trials = [], np.zeros(len(trainers))
    for index, (trainer, evaluator, fraction) in enumerate(zip(trainers, evaluators, fractions, strict=True)):
        time_fraction = get_calibration_fraction(fraction)
        if trainer.abs_integral:
            efficiency = trainer.statistics.robust_efficiency
            max_trials[index] = max(
                time_fraction * _WEIGHT_MAX_SECONDS / costs.estimate_trial_seconds(evaluator),
                fraction * event_count / trainer.statistics.extrapolated_efficiency,
            )
            trials_for_maximum = min(target_survivors[index] / efficiency, max_trials[index])
            target_trials[index] = max(target_trials[index], trials_for_maximum, 1)
        max_survivors = max(
            time_fraction * _X_MAX_SECONDS / costs.estimate_exact_seconds(evaluator), fraction * event_count
        )
        survivor_count = max(min(target_survivors[index], max_survivors), 500, 0.02 * fraction / precision**2)
        if evaluator.tape_amplitude.is_indefinite and evaluator.surrogate is not None:
            survivor_count = max(survivor_count, fraction / precision**2)  # only survivors measure the sign
        provisional_max = (
            trainer.abs_integral * max(target_trials[index], get_trial_batch_size()) / survivor_count
        )
        statistics = WeightStatistics(trainer.config.card.unweighting.overweight_share)
        measurements.append(_Measurement(evaluator, statistics, provisional_max))

    while True:
        _extend_measurements(measurements, target_trials, seed, worker_count, show_progress)
        results = [measurement.compute_calibration() for measurement in measurements]
        errors, trial_counts = np.array([(result.error, result.trials) for result in results]).T
        max_error = compute_target_error(
            evaluators, results, precision, 1.0 if event_count else _MIN_NET_FRACTION
        )
        target_trials = trial_counts.copy()
        if np.linalg.norm(errors) > max_error:
            required = _allocate_trials(errors * np.sqrt(trial_counts), evaluators, 0.9 * max_error)
            target_trials = np.minimum(required, 4 * trial_counts)
        for index, result in enumerate(results):
            # If training overestimated the efficiency, too few trials lie above the maximum to determine it.
            if (
                0 < result.efficiency_stage1 * result.trials < 0.5 * target_survivors[index]
                and measurements[index].statistics.overweight_count < 30
            ):
                trials_for_maximum = target_survivors[index] / result.efficiency_stage1
                target_trials[index] = max(
                    target_trials[index], min(trials_for_maximum, 3 * result.trials, max_trials[index])
                )
        if np.all(target_trials <= trial_counts):
            return results
