"""Substitute users' samplers and surrogates into a generator, and calibrate it again."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxdip.errors import SamplingError
from jaxdip.integrands.evaluator import SubprocessEvaluator
from jaxdip.integrands.subprocess_integrand import SubprocessIntegrand
from jaxdip.methods.adapters import DefensiveSampler, FrozenSampler, FrozenSurrogate
from jaxdip.methods.density_check import MAX_POINT_COUNT, check_density
from jaxdip.methods.selection import Choice
from jaxdip.progress import open_progress_bar
from jaxdip.surrogate.surrogate import GuardedSurrogate
from jaxdip.training import costs
from jaxdip.training.calibration import calibrate_subprocesses
from jaxdip.training.generator import Generator
from jaxdip.training.precision import is_float32_accurate
from jaxdip.training.trainer import SubprocessTrainer
from jaxdip.unweighting.trials import compute_finite_magnitudes, validate_count

_PILOT_TRIALS, _PILOT_SECONDS = 65_536, 5.0
_TRAINING_POINT_COUNTS, _TRAINING_POINTS_PER_STEP, _TRAINING_DATA_SECONDS = (2000, 400_000), 100, 30.0
# The bounds on a user's stage-1 weight: this fraction of its mean, and this multiple of its largest pilot value.
_MIN_WEIGHT_FRACTION, _MAX_WEIGHT_FACTOR = 0.02, 100.0
_MAX_PULL = 5.0


def has_user_methods(generator: Generator) -> bool:
    """Whether any subprocess has a user's sampler or surrogate."""
    return any(
        isinstance(each.sampler, DefensiveSampler) or isinstance(each.surrogate, GuardedSurrogate)
        for each in generator.evaluators
    )


def _create_method(choice: Choice | None, baseline: SubprocessEvaluator, trainer: SubprocessTrainer) -> Any:
    """Return the object of `choice` for the subprocess of `baseline`, trained if it has `training_steps`, or None."""
    integrand = SubprocessIntegrand(baseline)
    if choice is None or (method := choice.create_method(integrand)) is None:
        return None
    is_sampler = choice.keyword == "sampler"
    if is_sampler:
        dim, indices = getattr(method, "dim", integrand.dim), getattr(method, "indices", 1)
        if dim != integrand.dim or indices not in (1, integrand.indices):
            raise SamplingError(
                f"The sampler for {integrand.name!r} needs dim = {integrand.dim}, and indices = {integrand.indices} or "
                f"1, but has dim = {dim} and indices = {indices}."
            )
    if not (step_count := validate_count("training_steps", getattr(method, "training_steps", 0), 0)):
        return method
    from jaxdip.methods import optimisation  # imports optax and Flax, which generation does not need

    affordable_count = _TRAINING_DATA_SECONDS / costs.estimate_exact_seconds(baseline)
    point_count = np.clip(
        min(_TRAINING_POINTS_PER_STEP * step_count, affordable_count), *_TRAINING_POINT_COUNTS
    )
    data = integrand.sample_training_data(int(point_count), seed=int(trainer.create_rng().integers(1 << 53)))
    data = data._replace(momenta=data.momenta[:, choice.leg_order])
    if is_sampler and indices == 1:
        data = data._replace(channel_indices=np.zeros_like(data.channel_indices))
    loss = optimisation.compute_sampler_loss if is_sampler else optimisation.compute_surrogate_loss
    return optimisation.train_method(method, data, loss, step_count, trainer.derive_next_key())


def _bound_surrogate(trainer: SubprocessTrainer, function: FrozenSurrogate, abs_integral: float) -> None:
    """Install `function`, with bounds from a pilot sample and a mean stage-1 weight of about `abs_integral`."""
    trainer.evaluator = replace(trainer.evaluator, surrogate=GuardedSurrogate(function))
    weights = compute_finite_magnitudes(
        np.concatenate([batch.abs_weights for batch in trainer.iter_batches(_PILOT_TRIALS)])
    )
    if not (maximum := weights.max()) > 1e-290:
        raise SamplingError(
            f"The surrogate for {trainer.evaluator.amplitude.subprocess.name!r} is zero, NaN or infinite at all of "
            f"{len(weights)} trials."
        )
    scale = abs_integral / np.mean(weights / maximum) / maximum
    bounds = _MIN_WEIGHT_FRACTION * abs_integral, _MAX_WEIGHT_FACTOR * float(scale * maximum)
    trainer.evaluator = replace(
        trainer.evaluator, surrogate=GuardedSurrogate(function, float(scale), bounds, abs_integral)
    )


def _sum_helicities(trainer: SubprocessTrainer) -> None:
    """Replace sampled helicities with their sum. The summed tape has its own rounding errors in float32."""
    evaluator = replace(trainer.evaluator, helicity_sampler=None, helicity_amplitude=None)
    trainer.evaluator = evaluator
    _ = evaluator.tape_amplitude.recorded  # before the workers need it
    if evaluator.use_float32:
        trial = trainer.sample_survivors(256, 0).trial
        is_accurate = is_float32_accurate(evaluator, trial, trainer.abs_integral, trainer.derive_next_key())
        trainer.evaluator = replace(evaluator, use_float32=is_accurate)


def substitute_methods(
    generator: Generator,
    samplers: Mapping[int, Choice],
    surrogates: Mapping[int, Choice],
    *,
    event_count: int | float,
    precision: float,
    seed: int,
    worker_count: int,
    show_progress: bool,
) -> Generator:
    """Return `generator` with the chosen methods for these subprocess indices. The keywords are those of `set_up`.

    Raises:
        SamplingError: a method returns invalid values, a sampler's density does not match its points, or the new
            cross section contradicts that of `generator`.
    """
    start_time, frozen_methods = time.perf_counter(), {}
    total = math.fsum(calibration.unit_weight for calibration in generator.calibrations)

    def freeze_method(adapter: type, method: Any, *arguments: Any) -> Any:
        """Subprocesses with the same object share its compiled programs. The adapter keeps its id in use."""
        if (key := (adapter, id(method), *arguments)) not in frozen_methods:
            frozen_methods[key] = adapter(method, *arguments)
        return frozen_methods[key]

    def substitute_subprocess(index: int) -> SubprocessTrainer:
        baseline, abs_integral = generator.evaluators[index], generator.calibrations[index].unit_weight
        trainer, subprocess = (
            SubprocessTrainer(baseline, generator.config, seed, index),
            baseline.amplitude.subprocess,
        )
        if not abs_integral:
            trainer.clear_weights()
            return trainer
        if (method := _create_method(samplers.get(index), baseline, trainer)) is not None:
            grid = SubprocessIntegrand(baseline).grid
            sampler = DefensiveSampler(grid, freeze_method(FrozenSampler, method, grid.dim))
            point_count = MAX_POINT_COUNT * min(1.0, 2 * abs_integral / total)
            check_density(sampler, subprocess.name, trainer.derive_next_key(), point_count)
            trainer.evaluator = replace(baseline, sampler=sampler, resampler=None)
        if (method := _create_method(surrogates.get(index), baseline, trainer)) is not None:
            point_shape = len(subprocess.pdg), 4 if baseline.assignments is None else 6
            function = freeze_method(FrozenSurrogate, method, point_shape, surrogates[index].leg_order)
            _bound_surrogate(trainer, function, abs_integral)
        elif isinstance(baseline.surrogate, GuardedSurrogate):
            _bound_surrogate(
                trainer, baseline.surrogate.function, abs_integral
            )  # the bounds depend on the sampler
        trainer.measure_weights(
            min(_PILOT_TRIALS, _PILOT_SECONDS / costs.estimate_trial_seconds(trainer.evaluator))
        )
        if method is not None and baseline.helicity_sampler:
            _sum_helicities(trainer)
        return trainer

    trainers = []
    with open_progress_bar("Checking your methods", len(generator.evaluators), show_progress) as advance:
        for index in range(len(generator.evaluators)):
            trainers.append(substitute_subprocess(index))
            advance(1)
    result = replace(
        generator,
        evaluators=tuple(trainer.evaluator for trainer in trainers),
        calibrations=tuple(
            calibrate_subprocesses(trainers, event_count, precision, seed, worker_count, show_progress)
        ),
        seed=seed,
        training_histories=tuple(
            history if trainer.evaluator.surrogate is baseline.surrogate else ()
            for history, trainer, baseline in zip(
                generator.training_histories, trainers, generator.evaluators, strict=True
            )
        ),
        setup_seconds=generator.setup_seconds + time.perf_counter() - start_time,
    )
    if abs(result.cross_section - generator.cross_section) > _MAX_PULL * math.hypot(
        result.error, generator.error
    ):
        raise SamplingError(
            f"The result with your methods, {result.cross_section:.6g} ± {result.error:.2g}, contradicts the "
            f"generator's own, {generator.cross_section:.6g} ± {generator.error:.2g}. Check the sampler's density."
        )
    return result
