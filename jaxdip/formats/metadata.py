"""The two metadata records of every event file: the run record at the start, and the trailer at the end.

Each is one line of ASCII JSON, without characters that XML treats specially. Format 2 added keys to the run record;
all of them have defaults, so format 1 is read by the same code.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from io import BufferedIOBase
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxdip.formats.events import ProcessInfo, RunInfo, Variation

FORMAT_VERSION = 2
READ_BYTES = 2**21
MAX_RECORD_BYTES = 2**27


@dataclass(frozen=True)
class Trailer:
    """The last record of a file, whose presence shows that the file is complete.

    Attributes:
        events: the number of events.
        masses: the mass of each leg in GeV, or None for each leg if the events have masses of their own.
        resonance_slots: the width of `Events.resonances`.
        summary: the statistics of the run.
    """

    events: int
    masses: list[float | None]
    resonance_slots: int
    summary: dict[str, Any]

    def select_masses(self, event_masses: Float[np.ndarray, "n legs"]) -> np.ndarray:
        """Return `Events.masses`: the masses that all events share, or else `event_masses`."""
        return event_masses if None in self.masses else np.array(self.masses)


def encode_record(record: RunInfo | Trailer) -> str:
    """Return `record` as one line of JSON. NumPy and JAX values become plain numbers."""
    line = json.dumps({"format": FORMAT_VERSION} | asdict(record), default=lambda value: value.tolist())
    # These characters occur only inside strings. Escaping `\\` too makes HepMC's doubled backslashes unambiguous.
    return re.sub(r"\\\\|[<>&'#|\x7f]", lambda match: f"\\u{ord(match[0][0]):04x}", line)


def decode_info(line: str | bytes) -> RunInfo:
    fields = _decode_record(line)
    fields["variations"] = [Variation(**variation) for variation in fields["variations"]]
    fields["processes"] = [ProcessInfo(*process) for process in fields.get("processes", ())]
    fields.update({key: tuple(fields[key]) for key in ("beams", "energies", "variations", "processes")})
    return RunInfo(**fields)


def decode_trailer(line: str | bytes) -> Trailer:
    return Trailer(**_decode_record(line))


def _decode_record(line: str | bytes) -> dict[str, Any]:
    fields = json.loads(line)
    if fields.pop("format") > FORMAT_VERSION:
        raise ValueError("a newer release of jaxdip wrote it")
    return fields


def escape_control_characters(text: str) -> str:
    """Return `text` with backslash escapes for the characters that XML or HDF5 strings cannot hold."""
    forbidden = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]"
    return re.sub(forbidden, lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def iter_text_chunks(file: BufferedIOBase, delimiter: bytes) -> Iterator[bytes]:
    """Yield chunks of a few MB that each end with `delimiter`, and then the remainder of the file."""
    remainder = b""
    while data := file.read(READ_BYTES):
        complete, separator, remainder = (remainder + data).rpartition(delimiter)
        if len(remainder) > MAX_RECORD_BYTES:
            raise ValueError("it holds no events where they are expected")
        if separator:
            yield complete + separator
    yield remainder


def find_records(
    file: BufferedIOBase, run_marker: bytes, trailer_marker: bytes, closing_line: bytes
) -> tuple[RunInfo, Trailer]:
    """Return the records on the lines that start with the two markers. The file must end with `closing_line`."""
    records: dict[bytes, bytes] = {}
    file_tail = b""
    for chunk in iter_text_chunks(file, b"\n"):
        lines = b"\n" + chunk
        for marker in (run_marker, trailer_marker):
            if (offset := lines.find(b"\n" + marker)) >= 0:
                line = chunk[offset + len(marker) :].partition(b"\n")[0].partition(b"<")[0]
                records[marker] = line.replace(b"\\\\", b"\\")  # HepMC doubles backslashes
        if run_marker not in records and file.tell() > MAX_RECORD_BYTES:
            break
        file_tail = (file_tail + chunk[-100:])[-100:]
    if run_marker not in records:
        raise ValueError("jaxdip did not write it")
    if trailer_marker not in records or not file_tail.rstrip().endswith(closing_line):
        raise ValueError("it is incomplete")
    return decode_info(records[run_marker]), decode_trailer(records[trailer_marker])
