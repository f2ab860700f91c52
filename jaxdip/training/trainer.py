"""Train the sampler and the surrogate of one subprocess, in rounds of increasing size.

Training affects only the speed of generation. It cannot bias a sample.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxdip.config.run_config import RunConfig
from jaxdip.formats.training import TrainingData
from jaxdip.integrands.born import Trial, describe_legs
from jaxdip.integrands.evaluator import (
    Batch,
    SubprocessEvaluator,
    Survivors,
    concatenate_points,
    gather_points,
    get_trial_batch_size,
    select_survivors,
    slice_points,
)
from jaxdip.random_keys import derive_key
from jaxdip.sampling import refine
from jaxdip.sampling.vegas import Vegas
from jaxdip.surrogate.surrogate import SURROGATE_SPECS, GuardedSurrogate
from jaxdip.training import costs, helicities
from jaxdip.training.helicity_choice import should_sample_helicities, start_helicity_sampling
from jaxdip.training.precision import is_float32_accurate
from jaxdip.training.vanishing import is_m2_zero
from jaxdip.unweighting.maxima import WeightStatistics
from jaxdip.unweighting.random_numbers import create_numpy_rng
from jaxdip.unweighting.trials import compute_finite_magnitudes as to_finite_abs_weights

_INITIAL_TRIALS, _MAX_TRIALS = 16_384, 2_100_000  # of one VEGAS round
_INITIAL_SECONDS, MAX_ROUND_SECONDS, _SECONDS_GROWTH = 2.0, 250.0, 2.5  # of one surrogate round
# The gain of a longer round falls in inverse proportion to its time.
_VEGAS_SATURATION_SECONDS, _SURROGATE_SATURATION_SECONDS = 1.0, 32.0
_MAX_ROUND_POINTS = 400_000  # added to the training set in one round
_MAX_WARMUP_TRIALS = 2_000_000  # if none of these passes the cuts, the subprocess has no phase space
_MAX_WARMUP_SECONDS, _MAX_TOTAL_WARMUP_SECONDS = 0.5, 4.0  # beyond them, a warm-up has only one batch
MAX_COST_FRACTION = 0.4  # of a round, relative to the time that generation would take without it
_MIN_EARLY_FLOAT32_SECONDS = 30e-6  # the time of a tape in float64, above which training already uses float32
_RESAMPLING_SPEEDUP = 1.5  # typical, for the trials of one survivor


class Job(NamedTuple):
    """One training step. `cost` is its estimated time, in any unit that is common to the jobs that run together."""

    run: Callable[[], None]
    cost: float


@dataclass
class SubprocessTrainer:
    """The training state of one subprocess. A checkpoint stores it between rounds."""

    evaluator: SubprocessEvaluator
    config: RunConfig
    seed: int
    subprocess_index: int
    statistics: WeightStatistics = field(
        default_factory=WeightStatistics
    )  # of the stage-1 weights of the latest sample
    efficiency_stage2: float = 1.0
    round_trials: int = _INITIAL_TRIALS  # the size of the latest VEGAS round
    round_seconds: float = _INITIAL_SECONDS  # the budget of the next surrogate round
    training_batches: list[TrainingData] = field(default_factory=list)
    helicity_batches: list[helicities.HelicityData] = field(default_factory=list)
    history: list[Any] = field(default_factory=list)  # the checkpoints of the surrogate's training
    training_point_count: int = 0  # it outlasts `training_batches`, which a finished trainer releases
    key_count: int = 0  # the number of random keys derived so far
    finished: bool = False

    def derive_next_key(self) -> Array:
        """Return a new key for training."""
        self.key_count += 1
        return derive_key(self.seed, "tuning", self.subprocess_index, self.key_count)

    def create_rng(self) -> np.random.Generator:
        """Return a NumPy generator from a new key."""
        return create_numpy_rng(self.derive_next_key())

    def iter_batches(self, trial_count: int | float) -> Iterator[Batch]:
        """Return batches from a new random stream, with at least `trial_count` trials in total."""
        key, batch_count = self.derive_next_key(), math.ceil(trial_count / get_trial_batch_size())
        return (self.evaluator.sample_batch(key, batch_index) for batch_index in range(batch_count))

    @property
    def abs_integral(self) -> float:
        """The estimated integral of the absolute stage-1 weight."""
        return self.statistics.abs_weight_sum / max(self.statistics.trial_count, 1)

    @property
    def allows_float32(self) -> bool:
        return self.config.card.amplitudes.precision != "double" and not self.evaluator.external

    @property
    def _surrogate_kind(self) -> str:
        requested = self.config.card.surrogate.model
        if requested not in ("auto", "default", "none"):
            return requested
        return "default" if self.evaluator.assignments is None else "coloured"

    @property
    def learns_whole_weight(self) -> bool:
        """Whether the surrogate's target includes the sampler's density, so that the sampler must not change."""
        return SURROGATE_SPECS[self._surrogate_kind].learns_event_weight

    @property
    def event_seconds(self) -> float:
        """The estimated time of one event, with the tail of the weights that a small sample does not show."""
        return costs.estimate_event_seconds(
            self.evaluator, self.statistics.extrapolated_efficiency, self.efficiency_stage2
        )

    def _adapt_sampler(self, trial_count: int | float, iteration_count: int = 4) -> None:
        """Adapt the VEGAS grid, and the colour probabilities if sampled, on `trial_count` trials in total."""
        for _ in range(iteration_count):
            draw, abs_weights, colour_classes = concatenate_points(
                (batch.draw, batch.abs_weights, batch.trial.assignment)
                for batch in self.iter_batches(trial_count / iteration_count)
            )
            self.statistics = WeightStatistics().add_batch(abs_weights)
            assert isinstance(self.evaluator.sampler, Vegas)
            self.evaluator = replace(
                self.evaluator, sampler=self.evaluator.sampler.adapt(draw, abs_weights, power=3.0)
            )
            assignments = self.evaluator.assignments
            if assignments is not None and (abs_weights := to_finite_abs_weights(abs_weights)).any():
                probabilities = refine.refine_probabilities(
                    np.asarray(assignments.probabilities), np.asarray(colour_classes), abs_weights, 2.0, 0.02
                )
                self.evaluator = replace(
                    self.evaluator,
                    assignments=jax.device_put(replace(assignments, probabilities=probabilities)),
                )

    def measure_weights(self, trial_count: int | float) -> None:
        """Replace `statistics` with those of at least `trial_count` new trials."""
        self.statistics = WeightStatistics().add_batch(
            np.concatenate([batch.abs_weights for batch in self.iter_batches(trial_count)])
        )

    def clear_weights(self) -> None:
        """Replace `statistics` with those of zero weights, which excludes the subprocess from training and events."""
        self.statistics = WeightStatistics(trial_count=get_trial_batch_size())

    def _choose_training_precision(self) -> None:
        """Train in float32 if that is accurate on a few trials. The final choice checks it again, on events."""
        key, evaluator = self.derive_next_key(), self.evaluator
        trial = evaluator.build_trial(evaluator.draw_points(key, 0), key, 0)
        trial = gather_points(trial, np.flatnonzero(trial.abs_weight)[:64])
        self.evaluator = replace(evaluator, use_float32=is_float32_accurate(evaluator, trial, 0.0, key))

    def run_warmup(self) -> None:
        """Adapt VEGAS for the first time, and repeat with twice the trials until 200 pass the cuts."""
        if is_m2_zero(self.evaluator):
            self.key_count += 1  # a resumed set-up repeats the warm-up only if this is 0
            self.clear_weights()
            return
        if (
            self.allows_float32
            and costs.estimate_tape_seconds(self.evaluator, False) > _MIN_EARLY_FLOAT32_SECONDS
        ):
            self._choose_training_precision()
        max_seconds = min(_MAX_WARMUP_SECONDS, _MAX_TOTAL_WARMUP_SECONDS / len(self.config.subprocesses))
        if costs.estimate_trial_seconds(self.evaluator) * _INITIAL_TRIALS < max_seconds:
            self._adapt_sampler(_INITIAL_TRIALS, 4)
        else:
            self._adapt_sampler(1, 1)
        trial_count = _INITIAL_TRIALS
        while self.statistics.non_zero_count < 200 and trial_count < _MAX_WARMUP_TRIALS:
            self._adapt_sampler(trial_count, 2)
            trial_count *= 2

    def sample_survivors(self, point_count: int | float, min_trials: int | float) -> Survivors:
        """Return about `point_count` stage-1 survivors, each with its stage-1 weight in `factor`.

        With few trials for each survivor they follow the sampler's density, and with many the cross section.
        """
        key, selections = self.derive_next_key(), []
        trial_count = max(
            min_trials, point_count * self.statistics.trial_count / self.statistics.non_zero_count * 1.5
        )
        for batch_index, batch in enumerate(self.iter_batches(trial_count)):
            fraction = point_count / max(trial_count, get_trial_batch_size())
            threshold = _find_threshold(np.asarray(batch.abs_weights), fraction)
            survivors = select_survivors(batch, key, batch_index, threshold)
            selections.append(survivors._replace(factor=survivors.factor * threshold))
        return concatenate_points(selections)

    def _collect_helicity_data(self, trial: Trial) -> np.ndarray:
        """Add these points to the helicity network's training set, and return their estimated |M|²."""
        if not self.helicity_batches:
            self.evaluator = helicities.apply_parity_symmetry(self.evaluator, slice_points(trial, 32))
        m2, data = helicities.collect_helicity_data(self.evaluator, trial, self.create_rng())
        self.helicity_batches.append(data)
        return m2

    def collect_training_data(
        self, point_count: int | float, min_trials: int | float, fix_alpha_s: bool = False
    ) -> None:
        """Add survivors to the training set, with the absolute value of their exact |M|².

        If the amplitude mixes powers of α_s, the values include the running of their ratios, unless `fix_alpha_s`.
        """
        survivors = self.sample_survivors(point_count, min_trials)
        points = survivors.trial.pack_points()
        if self.evaluator.helicity_sampler:
            m2 = self._collect_helicity_data(survivors.trial)
        elif self.evaluator.surrogate:
            m2 = np.abs(self.evaluator.evaluate_exact(points, survivors.trial.alpha_s_ratio))
        else:
            m2 = np.abs(survivors.estimate)
        weights = survivors.factor * m2 / np.abs(survivors.estimate)
        if fix_alpha_s and self.evaluator.tape_amplitude.mixes_alpha_s_powers:
            m2 = np.abs(self.evaluator.evaluate_exact(points))
        if self.learns_whole_weight:
            m2 = m2 * survivors.trial.abs_weight
        momenta, m2, weights = gather_points(
            (points, m2, weights), np.flatnonzero(np.isfinite(m2) & (m2 > 0))
        )
        # Each round's weights sum to its effective sample size, which favours the later, better sampled rounds.
        weights *= WeightStatistics().add_batch(weights).effective_size / weights.sum()
        self.training_point_count += m2.size
        self.training_batches.append(TrainingData(momenta.transpose(2, 0, 1), m2, weights))

    def get_training_set(self) -> TrainingData:
        """Return the training points of all rounds."""
        return jax.tree.map(lambda *columns: np.concatenate(columns), *self.training_batches)

    def train_surrogate(self, step_count: int | float) -> None:
        """Create the surrogate, or continue its training, for `step_count` optimiser steps."""
        from jaxdip.surrogate.training import train_surrogate  # imports optax, which generation does not need

        data, legs = self.get_training_set(), describe_legs(self.evaluator.amplitude.subprocess)
        assert not isinstance(self.evaluator.surrogate, GuardedSurrogate)
        surrogate, history = train_surrogate(
            self.evaluator.amplitude.subprocess,
            self.config.model,
            data.momenta.transpose(1, 2, 0),
            data.m2,
            np.asarray(data.weights),
            self.derive_next_key(),
            steps=math.ceil(step_count),
            kind=self._surrogate_kind,
            start=self.evaluator.surrogate,
            family=tuple(each for each in self.config.subprocesses if describe_legs(each) == legs),
            replicas=self.config.card.surrogate.replicas,
        )
        self.evaluator = replace(self.evaluator, surrogate=surrogate)
        self.efficiency_stage2 = max(checkpoint.efficiency for checkpoint in history)
        previous_steps = self.history[-1].step if self.history else 0
        self.history += [checkpoint._replace(step=previous_steps + checkpoint.step) for checkpoint in history]

    def _run_vegas_round(self) -> None:
        self.round_trials *= 2
        self._adapt_sampler(self.round_trials)

    def _train_networks(
        self, point_count: int | float, min_trials: int | float, step_count: int | float
    ) -> None:
        """Add training points, and divide `step_count` between the surrogate and any helicity network."""
        self.collect_training_data(point_count, min_trials)
        if not self.evaluator.helicity_sampler:
            return self.train_surrogate(step_count)
        self.train_surrogate(max(0.6 * step_count, 200))
        sampler = helicities.train_helicity_network(
            self.evaluator, self.helicity_batches, max(0.4 * step_count, 300), self.create_rng()
        )
        self.evaluator = replace(self.evaluator, helicity_sampler=sampler)

    def _run_surrogate_round(self, event_count: float) -> None:
        """Spend 30% of `round_seconds` on exact points, 50% on training, and 20% on VEGAS with the new surrogate."""
        if self.evaluator.surrogate is None:
            self._train_networks(2000, 0, 200)
            if not self.learns_whole_weight:
                self._adapt_sampler(200_000, 8)
        seconds, trial_seconds = self.round_seconds, costs.estimate_trial_seconds(self.evaluator)
        survivor_seconds = trial_seconds / (self.statistics.robust_efficiency * _RESAMPLING_SPEEDUP)
        if should_sample_helicities(self.evaluator, self.config.card, event_count, survivor_seconds):
            self.evaluator = start_helicity_sampling(self.evaluator)
        point_count = np.clip(
            0.3 * seconds / helicities.estimate_label_seconds(self.evaluator),
            2000,
            min(_MAX_ROUND_POINTS, 5000 * seconds),
        )
        self._train_networks(
            point_count,
            min(20 * point_count, 0.1 * seconds / trial_seconds),
            0.5 * seconds / costs.SURROGATE_STEP_SECONDS,
        )
        if self.learns_whole_weight:
            self.measure_weights(200_000)
        elif self.round_trials < _MAX_TRIALS:
            self.round_trials = int(
                min(0.2 * seconds / costs.estimate_trial_seconds(self.evaluator), _MAX_TRIALS)
            )
            self._adapt_sampler(self.round_trials, 6)
        self.round_seconds *= _SECONDS_GROWTH

    def _should_train_surrogate(self, event_count: float) -> bool:
        requested, exact_seconds = (
            self.config.card.surrogate.model,
            costs.estimate_exact_seconds(self.evaluator),
        )
        if self.learns_whole_weight:
            return self.round_trials >= 8 * _INITIAL_TRIALS
        if requested != "auto" or self.evaluator.helicity_sampler:
            return requested != "none"
        subprocess = self.evaluator.amplitude.subprocess
        if subprocess.production or subprocess.polarisations:
            return False  # no feature resolves the decay angles, or the zeros of a polarised |M|²
        # Cheap VEGAS rounds come first, because afterwards a surrogate may no longer save enough time.
        if self.round_trials < 8 * _INITIAL_TRIALS and 2 * self.round_trials * exact_seconds < 1:
            return False
        saved_fraction = (
            exact_seconds - 2 * costs.estimate_surrogate_seconds(self.evaluator)
        ) / costs.estimate_trial_seconds(self.evaluator)
        return bool(saved_fraction * self.event_seconds * event_count > 2 * costs.SURROGATE_STARTUP_SECONDS)

    def plan_round(self, event_count: float) -> Job | None:
        """Return the next training round, or None if it would cost too much for `event_count` events."""
        if not self.abs_integral:
            return None
        budget_seconds = MAX_COST_FRACTION * event_count * self.event_seconds
        surrogate_round = partial(self._run_surrogate_round, event_count)
        if self.evaluator.surrogate is not None:
            gain = min(1.0, _SURROGATE_SATURATION_SECONDS / self.round_seconds)
            within_budget = self.round_seconds < min(gain * budget_seconds, MAX_ROUND_SECONDS)
            return Job(surrogate_round, self.round_seconds) if within_budget else None
        if self._should_train_surrogate(event_count):
            return Job(surrogate_round, costs.SURROGATE_STARTUP_SECONDS)
        seconds = 2 * self.round_trials * costs.estimate_trial_seconds(self.evaluator)
        gain = min(1.0, _VEGAS_SATURATION_SECONDS / seconds)
        within_budget = seconds < gain * budget_seconds and 2 * self.round_trials < _MAX_TRIALS
        return Job(self._run_vegas_round, seconds) if self.learns_whole_weight or within_budget else None


def _find_threshold(abs_weights: np.ndarray, fraction: float) -> float:
    """Return the stage-1 maximum at which about `fraction` of the trials survive, by fixed-point iteration."""
    abs_weights = abs_weights[np.isfinite(abs_weights)]
    threshold = abs_weights.mean() / fraction
    for _ in range(20):
        threshold = np.minimum(abs_weights, threshold).mean() / fraction
    return float(threshold) or 1.0
