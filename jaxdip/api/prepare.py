"""The entry points `prepare` and `cross_section`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from jaxdip.api.sources import Options, Source, ensure_generator, resolve_seed, validate_event_count
from jaxdip.atomic_output import write_atomically
from jaxdip.errors import CardError
from jaxdip.formats.training import check_training_output, write_training_data
from jaxdip.formats.writer import FilePath
from jaxdip.integrands.subprocess_integrand import validate_point_count
from jaxdip.methods.substitution import has_user_methods
from jaxdip.signals import handle_sigterm
from jaxdip.storage import archive
from jaxdip.storage import generators as storage
from jaxdip.storage.checkpoint import Checkpoints
from jaxdip.training.calibration import compute_target_error
from jaxdip.training.generator import Generator, select_training_set
from jaxdip.training.setup import measure_cross_section
from jaxdip.workers import get_worker_count


@dataclass(frozen=True)
class CrossSection:
    """The result of `cross_section`, in pb. For a decay it is the width in GeV.

    Attributes:
        value: the sum over all subprocesses.
        error: its standard error.
        subprocesses: the value and the error of each subprocess, by name.
        summary: what `jaxdip integrate --json` prints, including the beams, PDF, scales and cuts that were used.

    Example:
        >>> result = jaxdip.cross_section("u u~ > e- e+", 0.01, seed=1)
        >>> result.subprocesses == {"u u~ > e- e+": (result.value, result.error)}
        True
    """

    value: float
    error: float
    subprocesses: dict[str, tuple[float, float]]
    summary: dict[str, Any]


def _check_storable(source: Source, options: Options) -> None:
    """Raise CardError if the generator would hold a user's sampler or surrogate, whose code is never stored."""
    has_keywords = options.get("sampler") is not None or options.get("surrogate") is not None
    if has_keywords or (isinstance(source, Generator) and has_user_methods(source)):
        raise CardError(
            "A generator with a user's sampler or surrogate cannot be stored in `output`. Store one without them, and "
            "pass `sampler` and `surrogate` whenever you use its directory."
        )


@handle_sigterm()
def prepare(
    source: Source,
    n: int | float = 1_000_000,
    *,
    output: FilePath | None = None,
    training_data: FilePath | None = None,
    training_points: int | float | None = None,
    force: bool = False,
    **options: Unpack[Options],
) -> Generator:
    """Train and calibrate a generator, with a training budget that suits about n events.

    Args:
        source: a process string, a run card (a TOML file or a dictionary), or a prepared generator or its directory.
        n: the total number of events that is planned. The generator can produce any number.
        output: a directory in which to store the generator. An interrupted call resumes when it is repeated. A
            generator with a user's `sampler` or `surrogate` cannot be stored.
        training_data: a .npz or .h5 file for a `TrainingData` of the largest subprocess.
        training_points: its size, at most 1e8. Without it, the subprocess is the largest that has a surrogate, and
            the size is that of the surrogate's training set.
        force: replace `output` and `training_data` if they exist.
        **options: the keywords of `generate`.

    Returns:
        The generator, which is a valid `source` of the other entry points.

    Raises:
        ProcessError: the process is malformed, impossible or not supported.
        CardError: a setting is invalid, or the cross section is infinite or zero.
        PdfError: the PDF set cannot be loaded.
        FileError: an output exists or cannot be written.
        SamplingError: `n` is not a positive integer, too many weights are not finite, or a user's sampler or
            surrogate is refused.

    Example:
        >>> generator = jaxdip.prepare("u u~ > e- e+", 100, seed=1)
        >>> len(jaxdip.generate(generator, 100, seed=2))
        100
    """
    checkpoints = None
    if output is not None:
        _check_storable(source, options)
        archive.check_target(Path(output), force)
        checkpoints = Checkpoints(Path(output), options.get("seed") is not None)
    if training_data is not None:
        check_training_output(Path(training_data), force)
    elif training_points is not None:
        raise CardError("A number of training points needs a file for the training data.")
    point_count = (
        None if training_points is None else validate_point_count("training_points", training_points)
    )
    generator = ensure_generator(
        source, resolve_seed(options), validate_event_count(n), checkpoints=checkpoints
    )
    if output is not None and checkpoints:
        storage.save_generator(generator, Path(output), force)
        checkpoints.remove()
    if training_data is not None:
        with write_atomically(Path(training_data), force) as temporary_path:
            write_training_data(temporary_path, select_training_set(generator, point_count))
    return generator


@handle_sigterm()
def cross_section(source: Source, precision: float = 0.002, **options: Unpack[Options]) -> CrossSection:
    """Compute a cross section, or the width of a decay.

    Args:
        source: a process string, a run card (a TOML file or a dictionary), or a prepared generator or its directory.
        precision: the requested relative standard error, at least 1e-6 and below 1. If |M|² changes sign, it is
            relative to the larger of |σ| and a fifth of the integral of the absolute weight.
        **options: the keywords of `generate`.

    Returns:
        The value and its error, in total and for each subprocess.

    Raises:
        ProcessError: the process is malformed, impossible or not supported.
        CardError: `precision` or a setting is invalid, or the cross section is infinite or zero.
        PdfError: the PDF set cannot be loaded.
        SamplingError: the precision needs more than 1e11 trials, or too many weights are not finite.

    Example:
        >>> result = jaxdip.cross_section("u u~ > e- e+", 0.01, seed=1)
        >>> result.error < 0.01 * result.value
        True
    """
    if not 1e-6 <= precision < 1:
        raise CardError(f"The precision is a relative error from 1e-6 to below 1, not {precision}.")
    options = resolve_seed(options)
    generator = ensure_generator(source, options, 0, precision)
    if generator.error > compute_target_error(generator.evaluators, generator.calibrations, precision):
        worker_count, show_progress = get_worker_count(options.get("threads")), options.get("progress", False)
        generator = measure_cross_section(
            generator, precision, options["seed"] or 0, worker_count, show_progress
        )
    by_subprocess: dict[str, tuple[float, float]] = {}
    for group, calibration in zip(generator.config.subprocesses, generator.calibrations, strict=True):
        value, error = by_subprocess.get(group.name, (0.0, 0.0))  # lines may differ only in orders or filters
        by_subprocess[group.name] = value + calibration.cross_section, math.hypot(error, calibration.error)
    return CrossSection(generator.cross_section, generator.error, by_subprocess, generator.summary())
