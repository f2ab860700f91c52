"""`unweight`: unweighted events for any sampler, weight function and surrogate (arXiv:2301.13562)."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxdip.errors import SamplingError
from jaxdip.random_keys import derive_key, draw_seed
from jaxdip.unweighting.maxima import DEFAULT_OVERWEIGHT_SHARE, MIN_OVERWEIGHT_COUNT, WeightStatistics
from jaxdip.unweighting.trials import (
    BATCH_SIZE,
    Trials,
    WeightFunction,
    build_weight_function,
    draw_batch,
    validate_count,
)
from jaxdip.unweighting.two_stage import Stage1, SurvivorBatch, TrialBatch, accept_stage2

# Calibration stops at these sample sizes even if too few points lie above the maximum.
_MAX_CALIBRATION_TRIALS = 1024 * BATCH_SIZE
_MAX_CALIBRATION_SURVIVORS = 16 * BATCH_SIZE
# A run fails after this many consecutive rejections.
_MAX_STAGE1_REJECTIONS = 4096 * BATCH_SIZE
_MAX_STAGE2_REJECTIONS = 16 * BATCH_SIZE

# Maps (key, counter) to one batch of trials.
type _DrawFunction = Callable[[Any, int], Any]


@dataclass(frozen=True, eq=False)
class Unweighted:
    """Unweighted events and the statistics of their run, as returned by `unweight`.

    Attributes:
        points: The events, shape [n, dim].
        index: The sampler's discrete index for each event, shape [n].
        weights: ±1, or larger in magnitude for an overweight event, shape [n].
        w_max: The maximum of stage 1.
        x_max: The maximum of stage 2, which is 1 without a surrogate.
        trials: The number of trials up to and including the last event.
        exact_evaluations: The number of evaluations of the exact weight, up to the last event.
        non_finite: The number of NaN or infinite weights, up to the last event. They yield no event.
        stages: 2 with a surrogate, and 1 without.
        seed: The seed that reproduces the run.

    Example:
        >>> events = jaxdip.unweight(jaxdip.Vegas.uniform(1), lambda u: 2 * u[:, 0], 1000, seed=1)
        >>> events.stages, abs(events.value - 1) < 4 * events.error
        (1, True)
    """

    points: np.ndarray
    index: np.ndarray
    weights: np.ndarray
    w_max: float
    x_max: float
    trials: int
    exact_evaluations: int
    non_finite: int
    stages: int
    seed: int

    @property
    def value(self) -> float:
        """The integral, estimated from this run alone."""
        return self.w_max * self.x_max * float(self.weights.sum()) / self.trials

    @property
    def error(self) -> float:
        """The standard error of `value`."""
        squared_deviations = np.square(self.weights).sum() - self.weights.sum() ** 2 / self.trials
        return self.w_max * self.x_max * math.sqrt(max(squared_deviations, 0.0)) / self.trials

    @property
    def efficiency_stage1(self) -> float:
        """Exact evaluations per trial with two stages, and events per trial with one."""
        return self.exact_evaluations / self.trials if self.stages == 2 else len(self.weights) / self.trials

    @property
    def efficiency_stage2(self) -> float:
        """Events per survivor of stage 1."""
        return len(self.weights) / self.exact_evaluations if self.stages == 2 else 1.0

    @property
    def overweight_share(self) -> float:
        """The fraction of Σ|weights| in events that are overweight in either stage."""
        abs_weights = np.abs(self.weights)
        return float(abs_weights[abs_weights > 1].sum() / abs_weights.sum())

    @property
    def effective_events(self) -> float:
        """Kish's effective sample size, (Σw)² / Σw²."""
        return float(self.weights.sum() ** 2 / np.square(self.weights).sum())


def unweight(
    sampler: Any,
    weight: Callable,
    n: int | float,
    *,
    surrogate: Callable | None = None,
    seed: int | None = None,
    w_max: float | None = None,
    x_max: float | None = None,
    share: float = DEFAULT_OVERWEIGHT_SHARE,
    batch: int = BATCH_SIZE,
) -> Unweighted:
    """Generate exactly n events distributed as `weight`. An inaccurate surrogate costs time but adds no bias.

    Args:
        sampler: A `Sampler`, or a function (key, n) → (points [n, dim], density [n]) on any domain.
        weight: The exact function, points [n, dim] → values [n] of either sign, in JAX or NumPy. If the sampler has
            several indices, it is called as weight(points, index). `unweight` divides by the sampler's density.
        n: The number of events.
        surrogate: A cheap approximation of `weight` that is non-zero wherever `weight` is. Its sign and normalisation
            do not matter. With a surrogate, `weight` is evaluated only on the survivors of stage 1.
        seed: The random seed. By default one is drawn, and recorded in the result.
        w_max: The maximum of stage 1. By default it is calibrated on independent trials.
        x_max: The maximum of weight / surrogate in stage 2. By default it is calibrated on independent trials.
        share: The fraction of Σ|w| that calibration leaves above each maximum.
        batch: The number of points in every call of `weight` or `surrogate`.

    Returns:
        The events, with the integral, the efficiencies and the counts of the run.

    Raises:
        SamplingError: If an argument is invalid, a function returns the wrong shape, the surrogate vanishes where
            `weight` does not, or a stage accepts nothing.

    Example:
        >>> sampler = jaxdip.Vegas.uniform(1)
        >>> events = jaxdip.unweight(sampler, lambda u: 2 * u[:, 0], 1000, surrogate=lambda u: 1 + u[:, 0], seed=1)
        >>> events.points.shape, round(float(events.points.mean()), 1)
        ((1000, 1), 0.7)
    """
    event_count, batch_size = validate_count("n", n), validate_count("batch", batch)
    seed = draw_seed() if seed is None else seed
    for name, maximum in (("w_max", w_max), ("x_max", x_max)):
        if maximum is not None and not 0 < maximum < math.inf:
            raise SamplingError(f"`{name}` must be positive and finite, but is {maximum}.")
    if surrogate is None and x_max is not None:
        raise SamplingError("`x_max` is the maximum of stage 2, which needs a surrogate.")
    draw_trials = _build_draw_function(sampler, batch_size)
    indexed = getattr(sampler, "indices", 1) > 1
    compute_exact = build_weight_function(weight, indexed=indexed)
    compute_estimate = (
        compute_exact if surrogate is None else build_weight_function(surrogate, indexed=indexed)
    )

    if surrogate is not None:
        _check_support(draw_trials(derive_key(seed, "unweight support"), 0), compute_estimate, compute_exact)
    if w_max is None:
        key = derive_key(seed, "unweight w_max")
        estimates = ((compute_estimate(draw_trials(key, counter)), None) for counter in itertools.count())
        w_max = _calibrate_maximum(estimates, share, _MAX_CALIBRATION_TRIALS)

    def iter_survivors(key_label: str) -> Iterator[SurvivorBatch]:
        batches = _iter_trial_batches(draw_trials, compute_estimate, derive_key(seed, key_label))
        stage1 = Stage1(w_max, batch_size, _MAX_STAGE1_REJECTIONS)
        return (survivors for survivors, _ in stage1.iter_survivors(batches))

    if surrogate is None:
        x_max = 1.0
    elif x_max is None:
        ratios = (_compute_ratios(survivors, compute_exact) for survivors in iter_survivors("unweight x_max"))
        x_max = _calibrate_maximum(ratios, share, _MAX_CALIBRATION_SURVIVORS)

    result = _collect_events(
        iter_survivors("unweight stage 1"),
        None if surrogate is None else compute_exact,
        event_count,
        w_max=w_max,
        x_max=x_max,
        seed=seed,
    )
    if result.non_finite:
        message = (
            f"{result.non_finite} weights in {result.trials} trials were NaN or infinite, and were skipped."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result


def _build_draw_function(sampler: Any, batch_size: int) -> _DrawFunction:
    """Give a `Sampler` and a plain sampling function the same interface."""
    if hasattr(sampler, "sample"):
        return lambda key, counter: tuple(draw_batch(sampler, key, counter, batch_size))
    if not callable(sampler):
        raise SamplingError(f"The sampler must be a Sampler or a function of (key, n), not {sampler!r}.")

    def draw_trials(key: PRNGKeyArray, counter: int) -> Trials:
        points, density = map(jnp.asarray, sampler(jax.random.fold_in(key, counter), batch_size))
        if points.ndim != 2 or not points.shape[:1] == density.shape == (batch_size,):
            raise SamplingError(
                f"The sampler must return points [{batch_size}, dim] and a density [{batch_size}], "
                f"but returned {points.shape} and {density.shape}."
            )
        return points.T, jnp.zeros(batch_size, jnp.int32), density

    return draw_trials


def _check_support(trials: Trials, compute_estimate: WeightFunction, compute_exact: WeightFunction) -> None:
    """Raise if the surrogate vanishes where the weight does not: stage 2 cannot correct for such a region."""
    s, w = np.abs(compute_estimate(trials)), np.abs(compute_exact(trials))
    unsupported_count = np.count_nonzero((w > 0) & np.isfinite(w) & ~((s > 0) & np.isfinite(s)))
    if unsupported_count:
        raise SamplingError(
            f"The surrogate is zero or not finite at {unsupported_count} of {w.size} points where the weight is "
            "non-zero. Add a small positive term to it."
        )


def _calibrate_maximum(batches: Iterator[tuple[Any, Any]], overweight_share: float, max_points: int) -> float:
    """Return the reduced maximum of an endless stream of (values, weights)."""
    statistics = WeightStatistics(overweight_share)
    while statistics.trial_count < max_points and statistics.overweight_count < MIN_OVERWEIGHT_COUNT:
        statistics = statistics.add_batch(*next(batches))
    if not statistics.abs_weight_sum:
        raise SamplingError(
            f"All {statistics.trial_count} weights were zero or not finite. Train the sampler first."
        )
    return statistics.maximum


def _iter_trial_batches(
    draw_trials: _DrawFunction, compute_estimate: WeightFunction, key: PRNGKeyArray
) -> Iterator[TrialBatch]:
    """Yield the input of stage 1 without end. Its `points` are (trials, s)."""
    sample_key, accept_key = jax.random.split(key)
    for counter in itertools.count():
        trials = draw_trials(sample_key, counter)
        estimate = compute_estimate(trials)
        yield TrialBatch((trials, estimate), estimate, estimate, accept_key, (counter,))


def _compute_ratios(survivors: SurvivorBatch, compute_exact: WeightFunction) -> tuple[Any, Any]:
    """Return x = w / |s| for each survivor, and its weight before stage 2 in units of w_max."""
    trials, estimate = survivors.points
    x = compute_exact(trials) / jnp.abs(estimate)
    return x, x * survivors.factors


def _collect_events(
    survivor_batches: Iterator[SurvivorBatch],
    compute_exact: WeightFunction | None,
    event_count: int,
    *,
    w_max: float,
    x_max: float,
    seed: int,
) -> Unweighted:
    """Run stage 2 until it has accepted `event_count` events. `compute_exact` is None if stage 1 was exact."""
    key = derive_key(seed, "unweight stage 2")
    chunks, remaining_count = [], event_count
    survivor_count = non_finite_count = rejection_count = 0
    while remaining_count:
        survivors = next(survivor_batches)
        trials, estimate = survivors.points
        exact = estimate if compute_exact is None else compute_exact(trials)
        stage2_factors = accept_stage2(key, (survivor_count,), exact, estimate, x_max)
        weights = np.asarray(survivors.factors) * np.asarray(stage2_factors)
        accepted_indices = np.flatnonzero(weights)[:remaining_count]
        remaining_count -= accepted_indices.size
        # The counts stop at the last event, so that they do not depend on the rest of its batch.
        used_count = len(weights) if remaining_count else int(accepted_indices[-1]) + 1
        survivor_count += used_count
        non_finite_count += int(np.count_nonzero(~np.isfinite(np.asarray(exact)[:used_count])))
        rejection_count = 0 if accepted_indices.size else rejection_count + used_count
        if rejection_count >= _MAX_STAGE2_REJECTIONS:
            raise SamplingError(
                f"Stage 2 rejected {rejection_count} consecutive survivors with x_max = {x_max:g}. Lower x_max."
            )
        columns = np.asarray(trials[0]).T, np.asarray(trials[1]), weights
        chunks.append([column[accepted_indices] for column in columns])
    points, index, weights = map(np.concatenate, zip(*chunks, strict=True))
    trial_count, _, stage1_non_finite_count = np.asarray(survivors.running_counts)[:, used_count - 1].tolist()
    return Unweighted(
        points=points,
        index=index,
        weights=weights,
        w_max=float(w_max),
        x_max=float(x_max),
        trials=trial_count,
        exact_evaluations=trial_count if compute_exact is None else survivor_count,
        non_finite=non_finite_count + stage1_non_finite_count,
        stages=1 if compute_exact is None else 2,
        seed=seed,
    )
