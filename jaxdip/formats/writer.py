"""Stream events to a file that appears under its final name only when it is complete."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from isal import igzip

from jaxdip.atomic_output import (
    build_temporary_path,
    check_output_path,
    flush_to_disk,
    translate_write_errors,
)
from jaxdip.errors import FileError
from jaxdip.formats.blocks.program import CPU_BLOCK_SIZE, BlockContext
from jaxdip.formats.blocks.program import get_block_size as get_block_size
from jaxdip.formats.blocks.validation import InvalidEventError, find_failed_check, raise_failed_check
from jaxdip.formats.events import Events, RunInfo, normalise_selection
from jaxdip.formats.metadata import Trailer
from jaxdip.formats.registry import get_format

type FilePath = str | os.PathLike[str]

# NumPy lays out a file with fewer events than this in less time than XLA needs to start.
MIN_XLA_EVENTS = 65_536
_FLUSH_EVENTS = 65_536  # between two flushes to disk
_MAX_THREADS = 12


def check_output(path: FilePath, force: bool = False) -> None:
    """Raise unless the format of `path` is known and installed, and `path` can be written."""
    path = Path(path)
    get_format(path)
    check_output_path(path, force)


@contextmanager
def open_writer(path: FilePath, info: RunInfo, force: bool = False, threads: int = 1) -> Iterator["Writer"]:
    """Open an event file in the format of its extension. No file remains unless `finish_file` is called."""
    check_output(path, force)
    writer = Writer(Path(path), info, force, threads)
    try:
        writer.write_header()
        yield writer
    finally:
        writer.release_resources()


def write_events(path: FilePath, events: Events, force: bool = False) -> None:
    """Write a sample to an event file.

    For events that a boolean mask selected, the file has the cross section of the selection, and all weights are
    rescaled so that their mean is that cross section.

    Args:
        path: the output file. Its extension selects the format: .lhe, .lhe.gz, .h5, .hepmc, .hepmc.gz or .parquet.
        events: the sample.
        force: replace `path` if it exists.

    Raises:
        FileError: the extension is unknown, `path` exists or cannot be written, or an event has a non-finite value.
        MissingExtraError: the format needs a library that is not installed.

    Example:
        >>> events = jaxdip.generate("u u~ > e- e+", 100, seed=1)
        >>> forward = events[events.momenta[:, 2, 3] > 0]
        >>> jaxdip.write_events("forward.lhe", forward)
        >>> round(float(jaxdip.read_events("forward.lhe").weights.mean()) / forward.cross_section, 6)
        1.0
    """
    events = normalise_selection(events)
    with open_writer(path, events.info, force) as writer:
        writer.write(events)
        writer.finish_file(events.summary)


def _widen_dtype(array: np.ndarray) -> np.ndarray:
    """Return `array` as int32, int64 or float64. A NumPy array of one of these types is not copied."""
    if array.dtype == np.int32:
        return np.asarray(array)
    return np.asarray(array, np.int64 if array.dtype.kind in "iub" else np.float64)


def _list_shared_masses(events: Events) -> list[float | None]:
    """Return `Trailer.masses` for these events."""
    return events.masses.tolist() if events.masses.ndim == 1 else [None] * events.masses.shape[1]


class Writer:
    """Formats, compresses and writes events in background threads, to a temporary file beside the final one."""

    def __init__(self, path: Path, info: RunInfo, force: bool, threads: int) -> None:
        self._path, self._info, self._force = path, info, force
        self._temporary_path = build_temporary_path(path)
        self._exit_stack = ExitStack()
        thread_count = min(threads, _MAX_THREADS)
        self._pool = ThreadPoolExecutor(thread_count, "jaxdip-writer")
        self._queue: deque[Future[None]] = deque()
        self._flush_pool = ThreadPoolExecutor(1, "jaxdip-flush")
        self._pending_flush: Future[None] | None = None
        self._flushed_count = 0
        self._max_queued = 2 * thread_count + 8
        self._pending: deque[Events] = deque()  # the chunks that are not yet submitted
        self._submitted_count = 0
        self._shape: tuple[list[float | None], int] | None = None  # the masses and the resonance slot count
        self._written_count = 0
        self.event_count = 0

    def write_header(self) -> None:
        """Create the temporary file, and write the header."""
        names = [variation.name for variation in self._info.variations]
        if len(set(names)) < len(names):
            raise FileError("Two variations have the same name.")
        file_format, compressed = get_format(self._path)
        # Each block is a gzip member of its own, so that blocks compress in parallel.
        compress = partial(igzip.compress, compresslevel=2, mtime=0) if compressed else memoryview
        with translate_write_errors(self._path):
            file = self._exit_stack.enter_context(self._temporary_path.open("x+b"))
            self._encoder = file_format.Encoder(file, self._info, compress)
            self._exit_stack.callback(self._encoder.close_file)

    def write(self, events: Events) -> None:
        """Queue `events`, whose arrays must not change afterwards. Blocks only if the queue is full."""
        if events.selection:
            raise FileError("A selection needs its own header and rescaled weights: use jaxdip.write_events.")
        events = jax.tree.map(_widen_dtype, replace(events, info=self._info, summary={}))
        if events.variations.shape[1] != len(self._info.variations):
            raise FileError("The events' variation weights are not those that the file's header names.")
        shape = _list_shared_masses(events), events.resonances.shape[1]
        self._shape = self._shape or shape
        if shape != self._shape:
            raise FileError("All events of a file must have the same legs and resonance slots.")
        self._pending.append(events)
        self.event_count += len(events)
        if self.event_count >= MIN_XLA_EVENTS:
            self._submit_blocks(is_final=False)

    def finish_file(self, summary: dict[str, Any], path: FilePath | None = None) -> None:
        """Write the trailer, flush to disk, and rename the file: to `path` on the same file system, if given."""
        final_path = self._path if path is None else Path(path)
        if get_format(final_path) != get_format(self._path):
            raise FileError(f"{final_path} has a different format from {self._path}.")
        self._submit_blocks(is_final=True)
        self._wait_for_blocks(0)
        masses, slot_count = self._shape or ([], 0)
        if self._written_count != self.event_count:
            raise FileError(f"Cannot finish {final_path}: some of its events were not written.")
        with translate_write_errors(final_path):
            self._encoder.write_trailer(Trailer(self.event_count, masses, slot_count, summary))
            self._exit_stack.close()
            if self._pending_flush:
                self._pending_flush.result()
            flush_to_disk(self._temporary_path)
            check_output(final_path, self._force)
            self._temporary_path.replace(final_path)
            flush_to_disk(final_path.parent)

    def release_resources(self) -> None:
        """Stop the threads, and remove the temporary file if it still exists."""
        try:
            self._pool.shutdown(cancel_futures=True)
            self._flush_pool.shutdown()
            # Closing flushes, which fails again on a full disk. The first error is the one to report.
            with suppress(OSError):
                self._exit_stack.close()
        finally:
            self._temporary_path.unlink(missing_ok=True)

    def _pop_pending(self, event_count: int) -> Events:
        """Remove and return the first `event_count` pending events. They are copied only if they span chunks."""
        parts = []
        while event_count:
            part = self._pending.popleft()
            if len(part) > event_count:
                self._pending.appendleft(part[event_count:])
                part = part[:event_count]
            parts.append(part)
            event_count -= len(part)
        return parts[0] if len(parts) == 1 else Events.concatenate(parts)

    def _submit_blocks(self, *, is_final: bool) -> None:
        """Submit all full blocks, and the rest too if `is_final`. A small file does not start JAX's backend."""
        use_xla = self.event_count >= MIN_XLA_EVENTS
        block_size = get_block_size() if use_xla else CPU_BLOCK_SIZE
        while (pending_count := self.event_count - self._submitted_count) >= (1 if is_final else block_size):
            block = self._pop_pending(min(pending_count, block_size))
            context = BlockContext(self._submitted_count, use_xla)
            self._submitted_count += len(block)
            previous = self._queue[-1] if self._queue else None
            self._queue.append(self._pool.submit(self._write_block, block, context, previous))
            self._wait_for_blocks(self._max_queued)
            self._submit_flush()

    def _submit_flush(self) -> None:
        """Flush what was written so far in the background, so that the disk does not wait for the last event."""
        previous = self._pending_flush
        if self._written_count < self._flushed_count + _FLUSH_EVENTS or (previous and not previous.done()):
            return
        if previous:
            with translate_write_errors(self._path):
                previous.result()
        self._flushed_count = self._written_count
        self._pending_flush = self._flush_pool.submit(flush_to_disk, self._temporary_path)

    def _write_block(self, block: Events, context: BlockContext, previous: Future[None] | None) -> None:
        try:
            if getattr(self._encoder, "has_block_program", False):  # which includes the checks
                encoded = self._encoder.encode_block(block, context)
            else:
                raise_failed_check(find_failed_check(block))
                encoded = self._encoder.encode_block(block)
        except InvalidEventError as error:
            raise FileError(f"Cannot write {self._path}: {error}.") from None
        if previous:
            previous.result()
        with translate_write_errors(self._path):
            self._encoder.write_block(encoded)
        self._written_count += len(block)

    def _wait_for_blocks(self, max_queued: int) -> None:
        """Wait until at most `max_queued` blocks are queued, and re-raise any error of the threads."""
        while self._queue and (len(self._queue) > max_queued or self._queue[0].done()):
            self._queue.popleft().result()
