"""Read event files: those that jaxdip wrote, and the Les Houches files of other programs."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxdip.errors import FileError
from jaxdip.formats import lhe
from jaxdip.formats.events import Events, RunInfo
from jaxdip.formats.foreign.sample import ForeignFile
from jaxdip.formats.metadata import Trailer
from jaxdip.formats.registry import get_format
from jaxdip.formats.writer import FilePath

# The exceptions that the format libraries and the parsers raise for a corrupt file.
_CORRUPTION_ERRORS = (
    OSError,
    EOFError,
    zlib.error,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RuntimeError,
)
_RUN_RECORD_OFFSET = 1 << 16  # in bytes; it leaves room for comments that other tools insert


def is_foreign_file(path: Path) -> bool:
    """Whether `path` names a Les Houches file whose header does not start with jaxdip's run record."""
    with open_event_file(path) as (file_format, file):
        return file_format is lhe and b"<jaxdip_run>" not in file.read(_RUN_RECORD_OFFSET)


def read_records(path: FilePath) -> tuple[RunInfo, Trailer]:
    """Return the run record and the trailer of a complete file."""
    with open_event_file(Path(path)) as (file_format, file):
        return file_format.read_records(file)


def iter_event_blocks(path: FilePath, info: RunInfo, trailer: Trailer) -> Iterator[Events]:
    """Yield a file's events in blocks of a few thousand. `info` and `trailer` come from `read_records`."""
    with open_event_file(Path(path)) as (file_format, file):
        event_count = 0
        for block in file_format.read_events(file, info, trailer):
            event_count += len(block)
            yield block
        if event_count != trailer.events:
            raise ValueError(f"it holds {event_count} events, but its trailer counts {trailer.events}")


def read_events(path: FilePath) -> Events:
    """Read all events of a file.

    Args:
        path: a Les Houches file from any program, or another event file from jaxdip. Its extension selects the format.

    Returns:
        The events, with the summary that the file's trailer holds. Another program's weights are rescaled if their
        mean is not the cross section.

    Raises:
        FileError: the file is missing, incomplete, corrupt or empty.
        MissingExtraError: the format needs a library that is not installed.

    Example:
        >>> jaxdip.write_events("sample.lhe.gz", jaxdip.generate("u u~ > e- e+", 100, seed=1))
        >>> jaxdip.read_events("sample.lhe.gz").momenta.shape
        (100, 4, 4)
    """
    if is_foreign_file(Path(path)):
        with open_event_file(Path(path)) as (_, file):
            return ForeignFile(file).read_events()
    info, trailer = read_records(path)
    blocks = list(iter_event_blocks(path, info, trailer))
    if not blocks:
        raise FileError(f"{path} holds no events.")
    return replace(Events.concatenate(blocks), summary=trailer.summary)


@contextmanager
def open_event_file(path: Path) -> Iterator[tuple[ModuleType, Any]]:
    """Yield the format's module and the open file, and convert the errors of a corrupt file to FileError."""
    file_format, compressed = get_format(path)
    try:
        with gzip.open(path) if compressed else path.open("rb") as file:
            yield file_format, file
    except _CORRUPTION_ERRORS as error:
        reason = getattr(error, "strerror", None) or str(error)[:200]
        raise FileError(f"Cannot read {path}: {' '.join(reason.split())}.") from error
