"""`integrate`: Monte Carlo integration of any function over the unit hypercube, with a sampler trained on it."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxdip.errors import SamplingError
from jaxdip.random_keys import derive_key, draw_seed
from jaxdip.sampling.flow import create_identity_flow
from jaxdip.sampling.mcnn import BijectionChecks, check_bijection, create_identity_mcnn
from jaxdip.sampling.options import FlowOptions, McnnOptions, VegasOptions, validate_choice
from jaxdip.sampling.sampler import Draw, Sampler
from jaxdip.sampling.vegas import Vegas
from jaxdip.sampling.warped import WarpedSampler
from jaxdip.unweighting.maxima import WeightStatistics
from jaxdip.unweighting.trials import (
    BATCH_SIZE,
    WeightFunction,
    build_weight_function,
    draw_batch,
    validate_count,
)
from jaxdip.unweighting.unweight import Unweighted, unweight

_OPTION_TYPES = {"vegas": VegasOptions, "flow": FlowOptions, "mcnn": McnnOptions}
# The number of batches that measure a sampler's efficiency, and the number between two checks of the precision.
_EVALUATION_BATCH_COUNT = 16
_VEGAS_STEPS_PER_STAGE = 6
# Training stops after two consecutive stages that fail to raise the best efficiency by this factor.
_MIN_EFFICIENCY_GAIN = 1.03
# Below this effective sample size of |w|, the error estimate is unreliable.
_MIN_EFFECTIVE_SIZE = 100


@dataclass(frozen=True, eq=False)
class Integral:
    """The result of `integrate`, estimated on points that are independent of the sampler's training.

    Attributes:
        value: The estimate of the integral.
        error: Its standard error.
        efficiency: The unweighting efficiency ⟨|w|⟩ / w_max over all points, with 0.1% of Σ|w| above w_max.
        negative_fraction: The fraction of unweighted points that would have a negative weight.
        effective_points: Kish's effective sample size, (Σw)² / Σw².
        points: The number of points in the estimate.
        non_finite: The number of points where the function was NaN or infinite. They count as zero in `value`.
        status: "ok", or a description of the problem and its remedy.
        seed: The seed that reproduces the result.
        checks: For MCNN, the fraction of points in folds (`folded`) and of the integral in holes (`uncovered`).
            None for other samplers.
        sampler: The trained sampler.
        function: The integrand.

    Example:
        >>> result = jaxdip.integrate(lambda u: 2 * u[:, 0], dim=1, seed=1)
        >>> round(result.value, 2), result.status
        (1.0, 'ok')
    """

    value: float
    error: float
    efficiency: float
    negative_fraction: float
    effective_points: float
    points: int
    non_finite: int
    status: str
    seed: int
    checks: BijectionChecks | None
    sampler: Sampler = field(repr=False)
    function: Callable = field(repr=False)

    def unweighted(self, n: int | float, *, seed: int | None = None, **options: Any) -> Unweighted:
        """Generate unweighted points distributed as the integrand, with the trained sampler.

        Args:
            n: The number of points.
            seed: The random seed. By default one is drawn, and recorded in the result.
            **options: Further keyword arguments of `unweight`, such as `surrogate`.

        Returns:
            The result of `unweight`.

        Raises:
            SamplingError: As for `unweight`.

        Example:
            >>> result = jaxdip.integrate(lambda u: 2 * u[:, 0], dim=1, seed=1)
            >>> result.unweighted(100, seed=1).points.shape
            (100, 1)
        """
        return unweight(self.sampler, self.function, n, seed=seed, **options)


def integrate(
    f: Callable,
    *,
    dim: int,
    sampler: str | VegasOptions | FlowOptions | McnnOptions | Sampler = "vegas",
    seed: int | None = None,
    precision: float | int = 1e-3,
    indices: int = 1,
    max_points: int | float = 20_000_000,
) -> Integral:
    """Train a sampler on `f` until its efficiency stops improving, and then integrate `f` on independent points.

    Args:
        f: The integrand, points [n, dim] → values [n] of either sign, in JAX or NumPy.
        dim: The dimension of the unit hypercube.
        sampler: "vegas", "flow" or "mcnn"; or the options of one of these; or a sampler to use without training.
        seed: The random seed. By default one is drawn, and recorded in the result.
        precision: The requested relative error.
        indices: The number of values of a discrete index. If it exceeds 1, the call is f(points, index [n]), and the
            result is summed over the index.
        max_points: The maximum number of points in the estimate, excluding training.

    Returns:
        The estimate and the trained sampler. A `status` other than "ok" is also issued as a RuntimeWarning.

    Raises:
        SamplingError: If an argument is invalid, `f` returns complex values or the wrong shape, or a trained MCNN map
            is not a bijection.

    Example:
        >>> result = jaxdip.integrate(lambda u: 3 * u[:, 0] ** 2, dim=1, seed=1)
        >>> round(result.value, 2), result.error < 1e-3
        (1.0, True)
    """
    dim, indices = validate_count("dim", dim), validate_count("indices", indices)
    max_batch_count = math.ceil(validate_count("max_points", max_points) / BATCH_SIZE)
    if not callable(f):
        raise SamplingError(f"The integrand must be a function, not {type(f).__name__}.")
    if not precision > 0:
        raise SamplingError(f"`precision` must be positive, but is {precision}.")
    seed = draw_seed() if seed is None else seed
    compute_weights = build_weight_function(f, indexed=indices > 1)
    trained, checks = _resolve_sampler(sampler, compute_weights, dim, indices, seed)

    key, statistics = derive_key(seed, "integrate"), WeightStatistics()
    for start in range(0, max_batch_count, _EVALUATION_BATCH_COUNT):
        counters = range(start, min(start + _EVALUATION_BATCH_COUNT, max_batch_count))
        statistics = statistics.add_batch(_draw_weighted(trained, compute_weights, key, counters)[1])
        if statistics.abs_weight_sum and statistics.error <= precision * abs(statistics.mean):
            break
    status = _describe_status(statistics, precision)
    if status != "ok":
        warnings.warn(status, RuntimeWarning, stacklevel=2)
    return Integral(
        value=statistics.mean,
        error=statistics.error,
        efficiency=statistics.efficiency,
        negative_fraction=statistics.negative_fraction,
        effective_points=statistics.effective_size,
        points=statistics.trial_count,
        non_finite=statistics.non_finite_count,
        status=status,
        seed=seed,
        checks=checks,
        sampler=trained,
        function=f,
    )


def _describe_status(statistics: WeightStatistics, precision: float | int) -> str:
    if statistics.non_finite_count:
        return (
            f"The function was NaN or infinite at {statistics.non_finite_count} of {statistics.trial_count} "
            "points, which were counted as zero. Return 0 there if that is intended."
        )
    if not statistics.abs_weight_sum:
        return f"The function was zero at all {statistics.trial_count} points. Map its support onto the hypercube."
    if statistics.abs_weight_sum**2 < _MIN_EFFECTIVE_SIZE * statistics.squared_weight_sum:
        return (
            "A few points dominate the integral, so the error is unreliable. Flatten the peaks by a change of "
            "variables, or train the sampler on more points."
        )
    if statistics.error > precision * abs(statistics.mean):
        return (
            f"The result {statistics.mean:.4g} ± {statistics.error:.2g} has not reached precision={precision:g} after "
            f'{statistics.trial_count} points. Raise max_points, or try sampler="flow".'
        )
    return "ok"


def _draw_weighted(
    sampler: Sampler, compute_weights: WeightFunction, key: PRNGKeyArray, counters: range
) -> tuple[list[Draw], np.ndarray]:
    """Return the batches `counters` of the stream `key`, and their concatenated weights."""
    batches = [draw_batch(sampler, key, counter, BATCH_SIZE) for counter in counters]
    return batches, np.concatenate([compute_weights(batch) for batch in batches])


def _resolve_sampler(
    choice: Any, compute_weights: WeightFunction, dim: int, indices: int, seed: int
) -> tuple[Sampler, BijectionChecks | None]:
    """Return the trained sampler for the `sampler` argument of `integrate`, and its checks if it is MCNN."""
    if hasattr(choice, "sample"):
        if (choice.dim, choice.indices) != (dim, indices):
            raise SamplingError(
                f"The sampler has dim={choice.dim} and indices={choice.indices}, not {dim} and {indices}."
            )
        return choice, None
    if not isinstance(choice, tuple(_OPTION_TYPES.values())):
        validate_choice("sampler", choice, _OPTION_TYPES)
        choice = _OPTION_TYPES[choice]()
    if isinstance(choice, VegasOptions):
        return _train_vegas(choice, compute_weights, dim, indices, seed), None
    assert isinstance(choice, FlowOptions | McnnOptions)
    base = _train_vegas(choice.vegas, compute_weights, dim, indices, seed)
    return _train_neural_sampler(choice, base, compute_weights, seed)


def _train_neural_sampler(
    options: FlowOptions | McnnOptions, base: Vegas, compute_weights: WeightFunction, seed: int
) -> tuple[WarpedSampler, BijectionChecks | None]:
    from jaxdip.sampling.training import train_warp  # deferred, as importing optax is slow

    network_key, compute_training_weights = derive_key(seed, "network"), compute_weights
    if isinstance(options, FlowOptions):
        initial = create_identity_flow(base, network_key, options)
    else:
        initial = create_identity_mcnn(base, network_key, options)
        if options.smoothed is not None:
            compute_training_weights = build_weight_function(options.smoothed, indexed=base.indices > 1)

    def train_stage(sampler: WarpedSampler, key: PRNGKeyArray, point_count: int) -> WarpedSampler:
        return train_warp(sampler, compute_training_weights, key, point_count, options)

    point_count = min(128 * BATCH_SIZE, int(options.points))
    candidates = _train_in_stages(
        initial, train_stage, compute_weights, seed, "warp", point_count, options.points
    )
    if isinstance(options, FlowOptions):
        return candidates[0], None
    # Take the most efficient map that is a bijection. If no trained map is one, raise rather than fall back to VEGAS.
    for candidate in [sampler for sampler in candidates if sampler is not initial] or [initial]:
        checks = check_bijection(candidate, compute_weights, derive_key(seed, "mcnn checks"))
        if checks.passed:
            break
    checks.raise_if_failed()
    return candidate, checks


def _train_vegas(
    options: VegasOptions, compute_weights: WeightFunction, dim: int, indices: int, seed: int
) -> Vegas:
    def train_stage(vegas: Vegas, key: PRNGKeyArray, point_count: int) -> Vegas:
        batches_per_step = max(1, point_count // (_VEGAS_STEPS_PER_STAGE * BATCH_SIZE))
        for start in range(0, _VEGAS_STEPS_PER_STAGE * batches_per_step, batches_per_step):
            batches, weights = _draw_weighted(
                vegas, compute_weights, key, range(start, start + batches_per_step)
            )
            points = Draw._make(np.concatenate(column, -1) for column in zip(*batches, strict=True))
            vegas = vegas.adapt(points, weights, power=options.power)
        return vegas

    initial = Vegas.uniform(dim, indices, int(options.bins))
    point_count = 2 * _VEGAS_STEPS_PER_STAGE * BATCH_SIZE
    return _train_in_stages(
        initial, train_stage, compute_weights, seed, "vegas", point_count, options.points
    )[0]


def _train_in_stages(
    sampler: Any,
    train_stage: Callable,
    compute_weights: WeightFunction,
    seed: int,
    key_label: str,
    point_count: int,
    point_budget: int | float,
) -> list[Any]:
    """Train in stages that start at `point_count` points and double, until the efficiency stalls or the budget ends.

    Return the sampler after each stage, the most efficient first.
    """
    results: list[tuple[float, Any]] = []
    stall_count = 0
    while point_count <= point_budget and stall_count < 2:
        training_key, evaluation_key = jax.random.split(derive_key(seed, key_label, len(results)))
        sampler = train_stage(sampler, training_key, point_count)
        _, weights = _draw_weighted(sampler, compute_weights, evaluation_key, range(_EVALUATION_BATCH_COUNT))
        efficiency = WeightStatistics().add_batch(weights).robust_efficiency
        best_efficiency = max((previous for previous, _ in results), default=0)
        stall_count = stall_count + 1 if 0 < efficiency <= _MIN_EFFICIENCY_GAIN * best_efficiency else 0
        results.append((efficiency, sampler))
        point_budget -= point_count
        point_count *= 2
    return [sampler for _, sampler in sorted(results, key=lambda result: -result[0])] or [sampler]
