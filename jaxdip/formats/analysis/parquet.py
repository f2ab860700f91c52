"""Apache Parquet files, with one row for each event and the fields of `Events.to_awkward` as columns."""

from collections.abc import Iterator
from dataclasses import replace
from io import BufferedIOBase
from typing import Any

import numpy as np

from jaxdip.errors import import_extra
from jaxdip.formats import metadata
from jaxdip.formats.events import MOMENTUM_FIELDS, Events, RunInfo, get_pdf_values
from jaxdip.formats.metadata import Trailer

ROW_GROUP_BYTES = 2**25  # uncompressed; the encoder holds one row group in memory
_READ_EVENTS = 8192
_RUN_KEY, _TRAILER_KEY = b"jaxdip.run", b"jaxdip.trailer"


class Encoder:
    """Collects blocks into row groups. The run record and the trailer go in the footer's key-value metadata."""

    def __init__(self, file: BufferedIOBase, info: RunInfo, _compress: object) -> None:
        self._file, self._info = file, info
        self._arrow = import_extra("pyarrow", extra="analysis")
        self._writer: Any = None
        self._tables: list[Any] = []
        variations = tuple(
            replace(each, name=metadata.escape_control_characters(each.name)) for each in info.variations
        )
        self._escaped_info = replace(info, variations=variations)

    def encode_block(self, events: Events) -> Any:
        pdf_values = get_pdf_values(events) if self._info.has_proton_beams else None
        records = replace(events, info=self._escaped_info, pdf_values=pdf_values).to_awkward()
        # Without Awkward's extension types, any Parquet library can read the columns.
        return import_extra("awkward", extra="analysis").to_arrow_table(records, extensionarray=False)

    def write_block(self, table: Any) -> None:
        self._tables.append(table)
        if sum(each.nbytes for each in self._tables) >= ROW_GROUP_BYTES:
            self._write_row_group()

    def write_trailer(self, trailer: Trailer) -> None:
        if self._tables:
            self._write_row_group()
        self._ensure_writer(self._arrow.schema([])).add_key_value_metadata(
            {_RUN_KEY: metadata.encode_record(self._info), _TRAILER_KEY: metadata.encode_record(trailer)}
        )

    def close_file(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _ensure_writer(self, schema: Any) -> Any:
        if self._writer is None:
            self._writer = import_extra("pyarrow.parquet", extra="analysis").ParquetWriter(
                self._file, schema, compression="zstd", use_dictionary=False, write_page_checksum=True
            )
        return self._writer

    def _write_row_group(self) -> None:
        table, self._tables = self._arrow.concat_tables(self._tables), []
        self._ensure_writer(table.schema).write_table(table, row_group_size=len(table))


def _open_parquet_file(file: BufferedIOBase) -> Any:
    parquet = import_extra("pyarrow.parquet", extra="analysis")
    # Pre-buffering would keep every row group that was read in memory.
    return parquet.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)


def _pad_lists(column: Any, width: int) -> dict[str, np.ndarray]:
    """Return each field of an Arrow column of lists of records as an array [n, width], padded with zeros."""
    is_used, records = np.arange(width) < column.value_lengths().to_numpy()[:, None], column.flatten()
    arrays = {}
    for field, values in zip(records.type, records.flatten(), strict=True):
        flat = values.to_numpy()
        arrays[field.name] = np.zeros(is_used.shape, flat.dtype)
        arrays[field.name][is_used] = flat
    return arrays


def read_records(file: BufferedIOBase) -> tuple[RunInfo, Trailer]:
    records = _open_parquet_file(file).metadata.metadata or {}
    if _RUN_KEY not in records:
        raise ValueError("jaxdip did not write it")
    return metadata.decode_info(records[_RUN_KEY]), metadata.decode_trailer(records[_TRAILER_KEY])


def read_events(file: BufferedIOBase, info: RunInfo, trailer: Trailer) -> Iterator[Events]:
    for rows in _open_parquet_file(file).iter_batches(_READ_EVENTS, use_threads=False):
        particles = _pad_lists(rows["particles"], len(trailer.masses))
        resonances = _pad_lists(rows["resonances"], trailer.resonance_slots)
        variations = rows["variations"].flatten() if info.variations else []
        yield Events(
            momenta=np.stack([particles[name] for name in MOMENTUM_FIELDS], -1),
            weights=np.array(rows["weight"]),
            pdg=particles["pdg"],
            colours=np.stack([particles["colour"], particles["anticolour"]], -1),
            masses=trailer.select_masses(particles["generated_mass"]),
            mu_r=np.array(rows["mu_r"]),
            mu_f=np.array(rows["mu_f"]),
            alpha_s=np.array(rows["alpha_s"]),
            resonances=resonances["pdg"],
            daughters=resonances["daughters"],
            variations=np.reshape([each.to_numpy() for each in variations], (-1, len(rows))).T,
            info=info,
            helicities=particles["helicity"],
            process_ids=np.array(rows["process_id"]),
            pdf_values=np.stack([rows["xf1"], rows["xf2"]], -1) if info.has_proton_beams else None,
        )
