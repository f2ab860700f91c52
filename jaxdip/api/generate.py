"""The entry points `generate`, `generate_file` and `iter_events`."""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from jaxdip.api.sources import Options, Source, ensure_generator, resolve_seed, validate_event_count
from jaxdip.errors import CardError, Terminated
from jaxdip.formats.events import Events
from jaxdip.formats.writer import FilePath, check_output, open_writer
from jaxdip.generation.run import Run
from jaxdip.progress import open_progress_bar
from jaxdip.signals import handle_sigterm
from jaxdip.unweighting.trials import validate_count
from jaxdip.workers import get_core_count, get_process_count, get_process_index, get_worker_count

_PLANNED_STREAM_EVENTS = (
    1_000_000  # the set-up of `iter_events` plans for as many events as that of `prepare`
)
_MAX_BATCH_SIZE = 1 << 22


def _create_run(source: Source, n: int | float, weighted: bool, options: Options) -> Run:
    """Prepare the generator if necessary, and return the run that generates this process's part of n events."""
    options, event_count = resolve_seed(options), validate_event_count(n)
    process_count = get_process_count()
    if event_count < process_count:
        raise CardError(f"n must be at least the number of processes, {process_count}, not {event_count}.")
    generator = ensure_generator(source, options, 0 if weighted else event_count)
    return Run(
        generator,
        len(range(get_process_index(), event_count, process_count)),
        options["seed"] or 0,
        get_worker_count(options.get("threads")),
        weighted,
    )


def _choose_partial_path(output: Path, event_count: int) -> Path:
    """Return an unused name for a terminated run's file: an earlier job may have stopped at the same count."""
    labels = itertools.chain([str(event_count)], (f"{event_count}.{index}" for index in itertools.count(2)))
    paths = (output.with_name(f"partial-{label}-{output.name}") for label in labels)
    return next(path for path in paths if not os.path.lexists(path))


@handle_sigterm()
def generate(
    source: Source, n: int | float = 10_000, *, weighted: bool = False, **options: Unpack[Options]
) -> Events:
    """Generate exactly n events in memory. Their mean weight estimates the cross section.

    Under `jax.distributed`, the processes divide the n events, and each returns its own part.

    Args:
        source: A process string, a run card (a TOML file or a dictionary), or a prepared generator or its
            directory.
        n: The number of events.
        weighted: Skip unweighting, and keep every trial that passes the cuts with its full weight.
        **options: `seed`, `settings`, `cut`, `scale`, `amplitudes`, `sampler`, `surrogate`, `threads` and
            `progress`, as in docs/reference/api.md.

    Returns:
        The events, with the run's statistics in `summary`.

    Raises:
        ProcessError: The process string is malformed, or the process is impossible or unsupported.
        CardError: A setting is invalid, or the cuts leave the cross section infinite or zero.
        PdfError: The PDF set cannot be loaded.
        FileError: The prepared generator cannot be read.
        SamplingError: `n` is not a positive integer, or the run's cross section contradicts the generator's.

    Example:
        >>> events = jaxdip.generate("u u~ > e- e+", 100, seed=1)
        >>> events.momenta.shape
        (100, 4, 4)
    """
    run, chunks = _create_run(source, n, weighted, options), []
    with open_progress_bar("Generating", run.requested_count, options.get("progress", False)) as advance:
        for chunk in run.iter_chunks():
            chunks.append(chunk)
            advance(len(chunk))
    run.check_cross_section()
    return replace(Events.concatenate(chunks), summary=run.get_summary() | run.describe_settings_and_times())


@handle_sigterm()
def generate_file(
    source: Source,
    n: int | float,
    output: FilePath,
    *,
    weighted: bool = False,
    force: bool = False,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Generate exactly n events, and stream them to a file.

    SIGTERM before the first event ends the process and leaves no file. Later, it writes the events
    generated so far to a valid file named `partial-<event count>-<name>`, and raises `Terminated`.
    Under `jax.distributed`, the processes divide the n events, and each writes `<process index>-<name>`.

    Args:
        source: A process string, a run card (a TOML file or a dictionary), or a prepared generator or its
            directory.
        n: The number of events.
        output: The file's path. Its suffix selects the format: .lhe, .lhe.gz, .h5, .hepmc, .hepmc.gz or .parquet.
        weighted: Skip unweighting, and keep every trial that passes the cuts with its full weight.
        force: Overwrite `output` if it exists.
        **options: The keywords of `generate`.

    Returns:
        The run's summary. Its key "output" is the path that was written.

    Raises:
        FileError: `output` exists, has an unknown suffix or cannot be written.
        Terminated: SIGTERM arrived before the last event was generated.
        JaxdipError: Any error that `generate` raises.

    Example:
        >>> summary = jaxdip.generate_file("u u~ > e- e+", 100, "drell_yan.lhe", seed=1)
        >>> summary["events"], summary["output"]
        (100, 'drell_yan.lhe')
    """
    output = Path(output)
    if get_process_count() > 1:
        output = output.with_name(f"{get_process_index()}-{output.name}")
    check_output(output, force)
    run = _create_run(source, n, weighted, options)
    terminated = threading.Event()
    with ExitStack() as stack:
        chunks = stack.enter_context(closing(run.iter_chunks()))  # type: ignore[type-var]
        advance = stack.enter_context(
            open_progress_bar("Generating", run.requested_count, options.get("progress", False))
        )
        first_chunk = next(
            chunks
        )  # until then, SIGTERM ends the process at once, since there is nothing to save
        stack.enter_context(handle_sigterm(lambda *_: terminated.set()))
        writer = stack.enter_context(
            open_writer(output, run.info, force, get_core_count(options.get("threads")))
        )
        for chunk in itertools.chain([first_chunk], chunks):
            writer.write(chunk)
            advance(len(chunk))
            if terminated.is_set() and run.event_count < run.requested_count:
                partial_path = _choose_partial_path(output, run.event_count)
                writer.finish_file(run.get_summary(), partial_path)
                raise Terminated(
                    f"Terminated after {run.event_count} of {run.requested_count} events, which are in {partial_path}."
                )
        run.check_cross_section()
        writer.finish_file(run.get_summary())
    return run.get_summary() | run.describe_settings_and_times() | {"output": str(output)}


def iter_events(source: Source, batch_size: int = 65_536, **options: Unpack[Options]) -> Iterator[Events]:
    """Generate unweighted events without end, in batches whose arrays stay on the device.

    The events are those of `generate` with the same prepared generator and seed. Each batch is a pytree of JAX arrays
    with the same shapes, so a jitted function of it compiles once.

    Args:
        source: As for `generate`. A source that is not prepared is set up for a million events.
        batch_size: The number of events in each batch, at most 2²².
        **options: The keywords of `generate`.

    Returns:
        An endless iterator of `Events`, whose `summary` is empty.

    Raises:
        SamplingError: `batch_size` is not a positive integer.
        CardError: `batch_size` is above its limit.
        JaxdipError: Any error that `generate` raises.

    Example:
        >>> batches = jaxdip.iter_events(jaxdip.prepare("u u~ > e- e+", 100, seed=1), batch_size=256, seed=1)
        >>> momenta = next(batches).momenta
        >>> isinstance(momenta, jax.Array), momenta.shape
        (True, (256, 4, 4))
    """
    options, batch_size = resolve_seed(options), validate_count("batch_size", batch_size)
    if batch_size > _MAX_BATCH_SIZE:
        raise CardError(f"batch_size must be at most {_MAX_BATCH_SIZE}, but is {batch_size}.")
    generator = ensure_generator(source, options, _PLANNED_STREAM_EVENTS)
    run = Run(generator, math.inf, options["seed"] or 0, get_worker_count(options.get("threads")))
    return run.iter_device_batches(batch_size)
