"""Set-up: build the evaluators of a run configuration, train them, and calibrate them into a generator."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

import jax
import numpy as np

from jaxdip.amplitudes.amplitude import Amplitude
from jaxdip.amplitudes.colour_assignments import ColourAssignments
from jaxdip.amplitudes.external import ExternalAmplitude
from jaxdip.config import user_functions
from jaxdip.config.run_config import RunConfig
from jaxdip.errors import CardError
from jaxdip.integrands.born import Integrand, build_integrands
from jaxdip.integrands.evaluator import SubprocessEvaluator, get_trial_batch_size
from jaxdip.integrands.signatures import compute_function_signatures
from jaxdip.processes.subprocess import Subprocess
from jaxdip.progress import open_progress_bar
from jaxdip.random_keys import derive_key
from jaxdip.sampling.vegas import Vegas
from jaxdip.training.budget import train_subprocesses
from jaxdip.training.calibration import calibrate_subprocesses
from jaxdip.training.generator import Generator
from jaxdip.training.helicity_choice import record_initial_tape
from jaxdip.training.trainer import SubprocessTrainer
from jaxdip.unweighting.trials import draw_batch
from jaxdip.workers import map_ordered

DEFAULT_PRECISION = 0.0025  # the relative error of the cross section that event files record
_PILOT_TRIALS = 50_000


@runtime_checkable
class CheckpointStore(Protocol):
    """Persistent storage for the state of an unfinished set-up. `request` is a hash of the set-up's inputs."""

    def resume_trainers(
        self, trainers: Sequence[SubprocessTrainer], request: str
    ) -> Sequence[SubprocessTrainer]:
        """Return the trainers that were saved for `request`, or `trainers` if there are none."""

    def save_trainers(self, trainers: Sequence[SubprocessTrainer], request: str) -> None:
        """Replace the stored state."""


def _sample_fingerprint_momenta(evaluator: SubprocessEvaluator) -> np.ndarray:
    """Return seed-independent points for the fingerprints of user functions, with those inside the cuts first."""
    key = derive_key(0, "check values")
    trial = evaluator.build_trial(draw_batch(evaluator.sampler, key, 0, get_trial_batch_size()), key, 0)
    rejected = np.asarray(trial.abs_weight)[: user_functions.FINGERPRINT_TRIAL_COUNT] == 0
    momenta = jax.jit(Integrand.orient_momenta)(evaluator.integrand, trial.momenta, trial.orientation_uniform)
    return np.asarray(momenta)[np.argsort(rejected, kind="stable")]


def build_untrained_evaluators(
    config: RunConfig, amplitudes: user_functions.Amplitudes, worker_count: int, show_progress: bool
) -> list[SubprocessEvaluator]:
    """Return an evaluator for each subprocess, with its amplitude traced and a uniform VEGAS grid."""
    externals, parameters = (
        user_functions.assign_amplitudes(amplitudes, config.subprocesses),
        config.parameters,
    )
    sample_colours = config.card.amplitudes.colour == "sampled"
    if sample_colours and any(externals):
        raise CardError('amplitudes.colour = "sampled" needs the built-in amplitudes.')

    def build_evaluator(
        arguments: tuple[Subprocess, Integrand, ExternalAmplitude | None],
    ) -> SubprocessEvaluator:
        subprocess, integrand, external = arguments
        sampler = Vegas.uniform(integrand.space.dim, integrand.space.channels, active=integrand.space.active)
        assignments = ColourAssignments.from_subprocess(subprocess) if sample_colours else None
        integrand, assignments = jax.device_put((integrand, assignments))
        evaluator = SubprocessEvaluator(
            integrand, parameters, Amplitude(subprocess), sampler, external=external, assignments=assignments
        )
        evaluator = record_initial_tape(evaluator, config.card)
        if sample_colours and evaluator.amplitude.is_indefinite:
            raise CardError('A constraint on squared coupling orders needs amplitudes.colour = "summed".')
        return evaluator

    evaluators = []
    with open_progress_bar("Recording amplitudes", len(externals), show_progress) as advance:
        tasks = zip(config.subprocesses, build_integrands(config), externals, strict=True)
        for evaluator in map_ordered(build_evaluator, tasks, worker_count):
            evaluators.append(evaluator)
            advance(1)
    return evaluators


def _create_trainers(
    evaluators: Sequence[SubprocessEvaluator], config: RunConfig, seed: int
) -> Sequence[SubprocessTrainer]:
    return [SubprocessTrainer(evaluator, config, seed, index) for index, evaluator in enumerate(evaluators)]


def set_up(
    config: RunConfig,
    amplitudes: user_functions.Amplitudes,
    *,
    event_count: int | float,
    precision: float = DEFAULT_PRECISION,
    seed: int,
    worker_count: int,
    show_progress: bool,
    checkpoints: CheckpointStore | None = None,
    measures_maxima: bool = True,
) -> Generator:
    """Train and calibrate a generator.

    Args:
        config: the resolved run card.
        amplitudes: the user's amplitudes, if any.
        event_count: the planned number of events, which sets the training budget. With 0, only the cross section is
            measured well, and the maxima are too imprecise for unweighting.
        precision: the requested relative error of the cross section.
        seed: the seed of the set-up. A resumed set-up keeps the seed of its checkpoint.
        worker_count: the number of worker threads.
        show_progress: whether to draw progress bars.
        checkpoints: where to save the state after each training round, and to resume from.
        measures_maxima: if False, training is for `event_count`, but calibration is as for 0 events.
    """
    start_time = time.perf_counter()
    evaluators = build_untrained_evaluators(config, amplitudes, worker_count, show_progress)
    externals = [evaluator.external for evaluator in evaluators]
    fingerprints: tuple[user_functions.FunctionFingerprint, ...] = ()
    if functions := user_functions.collect_functions(
        config.cut, config.scale, externals, config.subprocesses
    ):
        fingerprints = user_functions.compute_fingerprints(
            functions, _sample_fingerprint_momenta(evaluators[0])
        )
    signatures = compute_function_signatures(config, externals)
    trainers = _create_trainers(evaluators, config, seed)
    request = config.compute_fingerprint(
        config.card.to_toml(),
        event_count,
        [fingerprint.values.tolist() for fingerprint in fingerprints],
        signatures,
    )
    if checkpoints:
        trainers = checkpoints.resume_trainers(trainers, request)
    seed = trainers[0].seed

    def save_checkpoint() -> None:
        if checkpoints:
            # Saving needs memory for a copy of the training sets. Only the tapes that run again are rescheduled.
            for trainer in trainers:
                trainer.evaluator.tape_amplitude.release_kernels()
            checkpoints.save_trainers(trainers, request)

    # Reaching a precision costs about as much as 0.1 / precision² unweighted events.
    train_subprocesses(
        trainers, event_count + 0.1 / precision**2, worker_count, show_progress, save_checkpoint
    )
    calibrations = calibrate_subprocesses(
        trainers, event_count * measures_maxima, precision, seed, worker_count, show_progress
    )
    return Generator(
        config,
        tuple(trainer.evaluator for trainer in trainers),
        tuple(calibrations),
        fingerprints,
        seed,
        tuple(tuple(trainer.history) for trainer in trainers),
        time.perf_counter() - start_time,
        tuple(trainer.training_point_count for trainer in trainers),
        signatures,
    )


def measure_cross_section(
    generator: Generator, precision: float, seed: int, worker_count: int, show_progress: bool
) -> Generator:
    """Return `generator` with its cross section measured to `precision`. The new maxima are not fit for unweighting."""
    start_time = time.perf_counter()
    trainers = _create_trainers(generator.evaluators, generator.config, seed)
    for trainer, calibration in zip(trainers, generator.calibrations, strict=True):
        if calibration.unit_weight:
            trainer.measure_weights(_PILOT_TRIALS)
        else:
            trainer.clear_weights()
    calibrations = tuple(calibrate_subprocesses(trainers, 0, precision, seed, worker_count, show_progress))
    return replace(
        generator, calibrations=calibrations, seed=seed, setup_seconds=time.perf_counter() - start_time
    )
