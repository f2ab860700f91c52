"""Add model weights or a weight polynomial to an event file."""

import gzip
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxdip.atomic_output import write_atomically
from jaxdip.config.card import CardSource, VariationsSection, build_card, flatten_table, read_card
from jaxdip.errors import CardError, FileError
from jaxdip.formats import lhe
from jaxdip.formats.events import Events, RunInfo, Variation
from jaxdip.formats.foreign.sample import ForeignFile
from jaxdip.formats.reader import is_foreign_file, iter_event_blocks, open_event_file, read_records
from jaxdip.formats.registry import get_format
from jaxdip.formats.writer import FilePath, check_output, open_writer
from jaxdip.reweighting.model_variations import WeightAppender
from jaxdip.reweighting.source import assign_card, read_event_source

_REQUEST_KEYS = ("variations.models", "variations.polynomial", "variations.truncate")


def _read_request(
    info: RunInfo, source: CardSource | None, settings: Mapping[str, Any]
) -> tuple[RunInfo, VariationsSection]:
    """Return `info` with the card of the sample, and the weights to add."""
    if source is not None:
        card = read_card(source, settings)
        return assign_card(info, card), card.variations
    values = dict(flatten_table(settings))
    for key in values.keys() - _REQUEST_KEYS if info.card else ():
        raise CardError(f"{key} describes the sample's generation, so it needs a source with the process.")
    return info, build_card({"process": ""} | values).variations


def _build_appender(
    info: RunInfo, source: CardSource | None, settings: Mapping[str, Any], used_names: set[str]
) -> tuple[WeightAppender, tuple[Variation, ...]]:
    """Return the appender of the requested weights, and their descriptions."""
    info, requested = _read_request(info, source, settings)
    appender = WeightAppender(read_event_source(info), requested)
    if not (added := appender.describe_weights(info.pdf_id)):
        raise CardError("No weight is requested. Set variations.models or variations.polynomial.")
    for name in sorted(used_names & {each.name for each in added}):
        raise CardError(f"The file already has a weight named {name!r}.")
    return appender, added


def _reweight_own_file(
    path: Path, output: Path, source: CardSource | None, settings: Mapping[str, Any], force: bool
) -> tuple[int, tuple[Variation, ...]]:
    info, trailer = read_records(path)
    appender, added = _build_appender(info, source, settings, {each.name for each in info.variations})
    with open_writer(output, replace(info, variations=info.variations + added), force) as writer:
        for block in iter_event_blocks(path, info, trailer):
            writer.write(appender.append_weights(block))
        writer.finish_file(trailer.summary)
    return trailer.events, added


def _reweight_foreign_file(
    path: Path, output: Path, source: CardSource | None, settings: Mapping[str, Any], force: bool
) -> tuple[int, tuple[Variation, ...]]:
    file_format, is_compressed = get_format(output)
    if file_format is not lhe:
        raise FileError(
            f"Only a Les Houches file keeps all of {path}, so {output} must end in .lhe or .lhe.gz."
        )
    event_counts, added = [], list[Variation]()

    def iter_text() -> Iterator[bytes]:
        # As a generator, this function translates the errors of reading, but not those of writing.
        with open_event_file(path) as (_, file):
            sample = ForeignFile(file)
            appender, variations = _build_appender(
                sample.parser.info, source, settings, sample.parser.declared_names
            )
            added.extend(variations)

            def compute_weights(events: Events) -> np.ndarray:
                event_counts.append(len(events))
                return appender.append_weights(events).variations[:, -len(added) :]

            yield from sample.iter_reweighted_text([each.name for each in added], compute_weights)

    with write_atomically(output, force) as temporary_path, temporary_path.open("wb") as target:
        for text in iter_text():
            target.write(gzip.compress(text, compresslevel=1, mtime=0) if is_compressed else text)
    return sum(event_counts), tuple(added)


def reweight_file(
    path: FilePath,
    output: FilePath,
    source: CardSource | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Copy a leading-order event file, and add the weights of `variations.models` and `variations.polynomial`.

    The events are streamed. Everything else in another program's Les Houches file is kept.

    Args:
        path: the event file.
        output: the new file. For another program's events, it must be a Les Houches file.
        source: the process and model of the sample, as in `assign_process`. A file from jaxdip needs none.
        settings: overrides card values, such as {"variations.polynomial": ["ctGRe", "cG"]}.
        force: replace `output` if it exists.

    Returns:
        A summary with the number of `events`, the names of the new `weights`, and the `output` path.

    Raises:
        CardError: the request is invalid, or an event does not fit the process and model.
        FileError: `path` cannot be read, or `output` cannot be written.
        MissingExtraError: a file needs a library that is not installed.

    Example:
        >>> jaxdip.write_events("sample.lhe", jaxdip.generate("u u~ > e- e+", 100, seed=1))
        >>> jaxdip.reweight_file("sample.lhe", "wide.lhe", settings={"variations.models": [{"z_width": 3.0}]})
        {'events': 100, 'weights': ['z_width=3.0'], 'output': 'wide.lhe'}
    """
    check_output(output, force)
    copy_file = _reweight_foreign_file if is_foreign_file(Path(path)) else _reweight_own_file
    event_count, added = copy_file(Path(path), Path(output), source, settings or {}, force)
    return {"events": event_count, "weights": [each.name for each in added], "output": str(output)}
