"""LHEH5, Les Houches events in HDF5 tables (arXiv:2309.13154)."""

from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedIOBase
from typing import Any

import numpy as np

from jaxdip.errors import import_extra
from jaxdip.formats import metadata
from jaxdip.formats.blocks.arrays import Array, get_namespace, scatter_rows
from jaxdip.formats.blocks.program import STANDALONE, BlockContext, BlockProgram
from jaxdip.formats.events import Events, RunInfo, get_pdf_values, get_shower_scale, list_processes
from jaxdip.formats.lhe import E_PX_PY_PZ, build_init_values
from jaxdip.formats.metadata import Trailer
from jaxdip.formats.particle_lines import INCOMING, OUTGOING, to_particle_lines

# Sherpa and Pythia take `unitWeight` to be in GeV⁻² for version 2.0.0, and in pb for any other.
_VERSION = (2, 0, 1)
_COLUMNS = {
    "init": "beamA beamB energyA energyB PDFgroupA PDFgroupB PDFsetA PDFsetB weightingStrategy numProcesses",
    "procInfo": "procId npLO npNLO xSection error unitWeight",
    "events": "pid nparticles start trials scale fscale rscale aqed aqcd NOMINAL",
    "particles": "id status mother1 mother2 color1 color2 px py pz e m lifetime spin",
}
_CHUNK_EVENTS = 4096  # divides the block size


class _DeferredErrorFile:
    """A file whose methods store their first OSError instead of raising it.

    While closing, HDF5 goes on writing after a failed write, and h5py then raises SystemError.
    """

    def __init__(self, file: BufferedIOBase) -> None:
        self._file = file
        self._error: OSError | None = None

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call_method, getattr(self._file, name))

    def raise_error(self) -> None:
        """Raise the stored error, if there is one."""
        if self._error:
            raise self._error

    def _call_method(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except OSError as error:
            # The traceback would keep a view of HDF5's buffer alive after it is freed.
            self._error = self._error or error.with_traceback(None)
            return 0


class Encoder:
    """Appends to the HDF5 tables. Data without an LHEH5 column goes in the group `jaxdip`.

    Every event has the same number of rows in `particles`, because readers load a block of events as that multiple of
    the largest `npLO`. The rows after an event's `nparticles` are zero. Resonances have rows only with decay chains.
    """

    has_block_program = True

    def __init__(self, file: BufferedIOBase, info: RunInfo, _compress: object) -> None:
        self._output = _DeferredErrorFile(file)
        self._file = import_extra("h5py", extra="hdf5").File(self._output, "w", rdcc_nbytes=0)
        self._info, self._program = info, BlockProgram(_build_rows, info)
        self._file["version"] = np.array(_VERSION, np.int32)
        group = self._file.create_group("jaxdip")
        group.attrs.update(
            run=metadata.encode_record(info), card=metadata.escape_control_characters(info.card)
        )
        self._tables: dict[str, Any] = {}
        self._event_count = 0

    def encode_block(self, events: Events, context: BlockContext = STANDALONE) -> dict[str, np.ndarray]:
        rows_by_table = self._program(events, context.use_xla, context.first_index)
        return {name: rows[: len(events)] for name, rows in rows_by_table.items()}

    def write_block(self, rows_by_table: dict[str, np.ndarray]) -> None:
        for name, rows in sorted(rows_by_table.items()):
            self._append_rows(name, rows)
        self._output.raise_error()
        self._event_count += len(rows_by_table["events"])

    def write_trailer(self, trailer: Trailer) -> None:
        info = self._info
        self._file["init"] = np.array(build_init_values(info), float)
        slot_count = trailer.resonance_slots * info.has_decay_chains
        processes = [
            (number, (leg_count or len(trailer.masses)) + slot_count, -1, value, error, info.unit_weight)
            for number, value, error, leg_count in list_processes(info)
        ]
        self._file["procInfo"] = np.array(processes, float)
        for name, columns in _COLUMNS.items():
            names = columns.split()
            if name == "events":
                names += [metadata.escape_control_characters(variation.name) for variation in info.variations]
            if name not in self._file:  # there are no events
                self._file[name] = np.empty((0, len(names)))
            self._file[name].attrs["properties"] = names
        self._file["jaxdip"].attrs["trailer"] = metadata.encode_record(trailer)

    def close_file(self) -> None:
        self._file.close()
        self._output.raise_error()

    def _append_rows(self, name: str, rows: np.ndarray) -> None:
        """Append `rows`, whose first axis is the event, as whole chunks, which HDF5 neither copies nor converts."""
        event_count, width = len(rows), rows.shape[-1]
        rows = np.ascontiguousarray(rows).reshape(event_count, -1, width)
        stride = rows.shape[1]
        # Only the last block of a file can be shorter than a chunk.
        chunk_events = _CHUNK_EVENTS if self._event_count else min(event_count, _CHUNK_EVENTS)
        if name not in self._tables:
            self._tables[name] = self._file.create_dataset(
                name, (0, width), rows.dtype, maxshape=(None, width), chunks=(chunk_events * stride, width)
            ).id
        table = self._tables[name]
        table.set_extent(((self._event_count + event_count) * stride, width))
        if padding := -event_count % chunk_events:
            rows = np.pad(rows, ((0, padding), (0, 0), (0, 0)))
        for start in range(0, event_count, chunk_events):
            table.write_direct_chunk(
                ((self._event_count + start) * stride, 0), rows[start : start + chunk_events]
            )


def _build_rows(events: Events, first_index: Array) -> dict[str, Array]:
    """Return the rows of a block of events in each table, with the events on the first axis."""
    xp, info = get_namespace(events.weights), events.info
    lines = to_particle_lines(events, resonances=info.has_decay_chains)
    (event_count, stride), is_used = lines.pdg.shape, lines.pdg != 0
    labels = [lines.pdg[..., None], lines.status[..., None], lines.mothers, lines.colours]
    lifetimes = xp.zeros((event_count, stride, 1))
    particles = xp.concatenate(
        [*labels, lines.kinematics, lifetimes, lines.helicities[..., None]], -1, dtype=float
    )
    starts = stride * (first_index + xp.arange(event_count))
    # `trials` is 1 in every event, because readers compute σ = Σ weights / Σ trials and the mean weight is σ.
    index_columns = events.process_ids, sum(is_used.T.astype(np.int32)), starts, 1
    scales = get_shower_scale(events), events.mu_f, events.mu_r, info.alpha_qed, events.alpha_s
    columns = xp.broadcast_arrays(*index_columns, *scales, events.weights)
    rows = {
        "events": xp.column_stack([*columns, events.variations]).astype(float),
        "particles": _compact_rows(particles, is_used),
    }
    if info.has_proton_beams:
        rows["jaxdip/pdf_values"] = get_pdf_values(events).astype(float)
    if events.resonances.size:
        rows["jaxdip/resonances"] = xp.hstack([events.resonances, events.daughters]).astype(np.int32)
    return rows


def _compact_rows(particles: Array, is_kept: Array) -> Array:
    """Return `particles` [n, rows, 13] with each event's kept rows first, in order, and zeros after them."""
    xp, (event_count, stride, width) = get_namespace(particles), particles.shape
    indices = stride * xp.arange(event_count)[:, None] + xp.cumsum(is_kept, axis=1, dtype=np.int32) - 1
    return scatter_rows(xp.zeros(particles.size), width * indices, particles, is_kept).reshape(
        particles.shape
    )


def read_records(file: BufferedIOBase) -> tuple[RunInfo, Trailer]:
    with import_extra("h5py", extra="hdf5").File(file, "r") as tables:
        if "jaxdip" not in tables:
            raise ValueError("jaxdip did not write it")
        records = tables["jaxdip"].attrs
        if "trailer" not in records:
            raise ValueError("it is incomplete")
        return metadata.decode_info(records["run"]), metadata.decode_trailer(records["trailer"])


def read_events(file: BufferedIOBase, info: RunInfo, trailer: Trailer) -> Iterator[Events]:
    leg_count, slot_count, block_size = len(trailer.masses), trailer.resonance_slots, 2 * _CHUNK_EVENTS
    stride = leg_count + slot_count * info.has_decay_chains
    with import_extra("h5py", extra="hdf5").File(file, "r") as tables:
        pdf_values = tables.get("jaxdip/pdf_values")
        for start in range(0, len(tables["events"]), block_size):
            rows = tables["events"][start : start + block_size]
            particles = tables["particles"][start * stride : (start + block_size) * stride]
            particles = particles.reshape(len(rows), stride, 13)
            if stride > leg_count:
                is_leg = np.isin(particles[..., 1], (INCOMING, OUTGOING))
                particles = _compact_rows(particles, is_leg)[:, :leg_count]
            resonance_rows = (
                tables["jaxdip/resonances"][start : start + block_size]
                if slot_count
                else np.empty((len(rows), 0))
            )
            yield Events(
                momenta=particles[..., 6:10][..., E_PX_PY_PZ],
                weights=rows[:, 9],
                pdg=particles[..., 0].astype(int),
                colours=particles[..., 4:6].astype(int),
                masses=trailer.select_masses(particles[..., 10]),
                mu_r=rows[:, 6],
                mu_f=rows[:, 5],
                alpha_s=rows[:, 8],
                resonances=resonance_rows[:, :slot_count].astype(int),
                daughters=resonance_rows[:, slot_count:].astype(int),
                variations=rows[:, 10:],
                info=info,
                helicities=particles[..., 12].astype(int),
                process_ids=rows[:, 0].astype(int),
                pdf_values=None if pdf_values is None else pdf_values[start : start + block_size],
            )
