"""Join the event files of independent runs.

The mean weight of every file is the cross section, so the same holds for any union of files, and no weight is
rescaled. The merged cross section is the mean of the runs' values, weighted by their event counts.
"""

import hashlib
import math
import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

from jaxdip.errors import FileError
from jaxdip.formats.events import (
    FUNCTION_COMMENT_PREFIX,
    SIGNATURE_TOLERANCE,
    RunInfo,
    Variation,
    summarise_sample,
)
from jaxdip.formats.metadata import Trailer
from jaxdip.formats.reader import iter_event_blocks, read_records
from jaxdip.formats.writer import FilePath, check_output, open_writer

# A sample whose overweight events carry more than this fraction of the weight is flagged as `heavy_tail`.
HEAVY_TAIL_THRESHOLD = 0.01

_USER_FUNCTION = re.compile(f"^{re.escape(FUNCTION_COMMENT_PREFIX)}(.+)$", re.MULTILINE)
_MAX_PULL = 6.0
# A constant integrand has no statistical error, so its cross sections differ by rounding alone.
_ROUNDING_TOLERANCE = 1e-6

_ADDITIVE_KEYS = ("trials", "sum_weights", "sum_squared_weights", "exact_evaluations")
_ESTIMATE_KEYS = (("run_cross_section_pb", "run_error_pb"), ("run_width_gev", "run_error_gev"))

# One run's seed, generator id, prepared cross section and error, and the summary from its trailer.
type RunRecord = dict[str, Any]


class _InputFile(NamedTuple):
    path: FilePath
    info: RunInfo
    trailer: Trailer


def merge(
    paths: Sequence[FilePath],
    output: FilePath,
    force: bool = False,
    *,
    validate: Callable[[Sequence[tuple[FilePath, RunInfo]]], None] | None = None,
) -> dict[str, Any]:
    """Join event files of any formats into `output`, and return the summary in its trailer.

    `validate` receives each path with its run record before any other comparison, and may raise. Two runs may share a
    seed only if their summaries differ in `process_index`, as the processes of one distributed run do.
    """
    check_output(output, force)
    if not paths:
        raise FileError("There are no files to merge.")
    files = [_InputFile(path, *read_records(path)) for path in paths]
    if validate is not None:
        validate([(file.path, file.info) for file in files])
    for file in files[1:]:
        _validate_settings(file, files[0])
    variations = _combine_variations(files)
    runs = _collect_runs(files)
    if not any(run["events"] for run in runs):
        raise FileError("The files to merge hold no events.")
    signatures = _combine_signatures(files)
    _validate_cross_sections(files)
    # The oldest release decides whether a fault found later affects the merged file.
    version = min(
        (file.info.version for file in files), key=lambda text: [*map(int, re.findall(r"\d+", text))]
    )
    info = replace(
        _combine_run_info(files[0].info, runs),
        variations=variations,
        function_signatures=signatures,
        version=version,
    )
    weight_sum = squared_weight_sum = 0.0
    with open_writer(output, info, force) as writer:
        for file in files:
            columns = [file.info.variations.index(variation) for variation in variations]
            for block in iter_event_blocks(*file):
                writer.write(replace(block, variations=block.variations[:, columns]))
                weight_sum += float(block.weights.sum())
                squared_weight_sum += float((block.weights**2).sum())
        summary = summarise_sample(
            info, writer.event_count, weight_sum**2 / squared_weight_sum if squared_weight_sum else 0.0
        )
        summary |= _combine_statistics(runs) | {"runs": runs}
        writer.finish_file(summary)
    return summary


def _build_error(file: _InputFile, other: _InputFile, cause: str) -> FileError:
    return FileError(f"Cannot merge {file.path} with {other.path}: {cause}.")


def _validate_settings(file: _InputFile, reference: _InputFile) -> None:
    """Raise unless both files have the same kinds of user-supplied functions, physics settings and selection."""
    info, expected = file.info, reference.info
    if names := set(_USER_FUNCTION.findall(info.card)) ^ set(_USER_FUNCTION.findall(expected.card)):
        raise _build_error(file, reference, f"only one of them was made with a user-supplied {min(names)}")
    if (info.physics, info.beams, info.energies) != (expected.physics, expected.beams, expected.energies):
        raise _build_error(file, reference, "their physics settings differ")
    if info.selection_id != expected.selection_id:
        raise _build_error(
            file,
            reference,
            "a boolean mask selected the events of at least one, and a file does not record the mask's definition. "
            "Merge the whole samples before the selection, or generate with `cut=`",
        )


def _list_distinct_variations(info: RunInfo) -> list[Variation]:
    """Return the variations without the second nominal weight that format 1 has for a PDF set without an index."""
    names = {variation.name for variation in info.variations}
    if "MUR1.0_MUF1.0_PDF0" not in names or not any("_PDFmember" in name for name in names):
        return list(info.variations)
    try:
        card = tomllib.loads(info.card)
        is_nominal_set = card["variations"]["pdf"] in (True, card["beams"]["pdf"])
        duplicate = f"MUR1.0_MUF1.0_PDFmember{card['beams']['pdf_member']}" if is_nominal_set else None
    except (tomllib.TOMLDecodeError, KeyError) as error:
        raise FileError(f"The run card in an event file is corrupt: {error}.") from error
    return [variation for variation in info.variations if variation.name != duplicate]


def _combine_variations(files: list[_InputFile]) -> tuple[Variation, ...]:
    """Return the variations that all files share, with their PDF checksums if any file has those."""
    reference = max(files, key=lambda file: any(variation.pdf_checksum for variation in file.info.variations))
    expected = _list_distinct_variations(reference.info)
    for file in files:
        variations = _list_distinct_variations(file.info)
        if variations != expected:
            raise _build_error(file, reference, "their variation weights differ")
        for variation, other in zip(variations, expected, strict=True):
            if variation.pdf_checksum not in ("", other.pdf_checksum):
                raise _build_error(
                    file, reference, f"their weights {variation.name!r} come from different PDFs"
                )
    return tuple(expected)


def _list_runs(file: _InputFile) -> list[RunRecord]:
    """Return the runs in a file: one, unless it is itself a merged file."""
    keys = "seed", "generator", "cross_section", "error", "unit_weight"
    run = (
        file.trailer.summary
        | {key: getattr(file.info, key) for key in keys}
        | {"events": file.trailer.events}
    )
    if len(file.info.processes) > 1:
        run["processes"] = [process._asdict() for process in file.info.processes]
    return file.trailer.summary.get("runs", [run])


def _collect_runs(files: list[_InputFile]) -> list[RunRecord]:
    """Return the runs of all files, or raise if two used the same random numbers."""
    runs: list[RunRecord] = []
    file_by_stream: dict[tuple[int, int], _InputFile] = {}
    for file in files:
        for run in _list_runs(file):
            stream = run["seed"], run.get("process_index", 0)
            if stream in file_by_stream:
                raise _build_error(file, file_by_stream[stream], f"both used the seed {run['seed']}")
            file_by_stream[stream] = file
            runs.append(run)
    return runs


def _combine_signatures(files: list[_InputFile]) -> dict[str, float]:
    """Return the signatures of the user-supplied functions, or raise unless all files used the same functions."""
    signed = [file for file in files if file.info.function_signatures]
    reference = (signed or files)[0]
    expected = reference.info.function_signatures
    for file in signed[1:]:
        signatures = file.info.function_signatures
        for name in sorted(signatures | expected):
            if not abs(signatures.get(name, math.nan) - expected.get(name, math.nan)) <= SIGNATURE_TOLERANCE:
                raise _build_error(file, reference, f"they were made with a different user-supplied {name}")
    if names := _USER_FUNCTION.findall(reference.info.card):
        # A file without signatures is known only by its generator, which fixes the functions.
        verified = {run["generator"] for file in signed for run in _list_runs(file)}
        verified = verified or {_list_runs(reference)[0]["generator"]}
        for file in files:
            if any(run["generator"] not in verified for run in _list_runs(file)):
                raise _build_error(
                    file,
                    reference,
                    f"they come from different generators, and the first has no signature of its user-supplied "
                    f"{names[0]} by which to compare them",
                )
    return expected


def _validate_cross_sections(files: list[_InputFile]) -> None:
    """Raise if the cross sections of two generators are statistically incompatible."""
    by_generator = {run["generator"]: (file, run) for file in files for run in _list_runs(file)}
    for (other_file, other), (file, run) in combinations(by_generator.values(), 2):
        tolerance = _MAX_PULL * math.hypot(run["error"], other["error"])
        if not math.isclose(
            run["cross_section"], other["cross_section"], rel_tol=_ROUNDING_TOLERANCE, abs_tol=tolerance
        ):
            values = " and ".join(
                f"{each['cross_section']:.6g} ± {each['error']:.2g}" for each in (run, other)
            )
            raise _build_error(
                file,
                other_file,
                f"their cross sections, {values}, differ by more than {_MAX_PULL:g} standard errors",
            )


def _group_by_generator(runs: list[RunRecord]) -> dict[str, list[RunRecord]]:
    groups = defaultdict(list)
    for run in runs:
        if run["events"]:
            groups[run["generator"]].append(run)
    return groups


def _compute_mean(runs: list[RunRecord], key: str) -> float:
    """Return the mean of `key` over the runs, weighted by their event counts."""
    return math.fsum(run["events"] * run[key] for run in runs) / math.fsum(run["events"] for run in runs)


def _combine_estimates(runs: list[RunRecord]) -> dict[str, Any]:
    """Return the cross section and its error. Errors add linearly within a generator, and else in quadrature."""
    event_count = sum(run["events"] for run in runs)
    errors = [
        math.fsum(run["events"] * run["error"] for run in group) / event_count
        for group in _group_by_generator(runs).values()
    ]
    return {"cross_section": _compute_mean(runs, "cross_section"), "error": math.hypot(*errors)}


def _combine_run_info(first: RunInfo, runs: list[RunRecord]) -> RunInfo:
    """Return the merged run record."""
    groups, processes = _group_by_generator(runs), []
    for index, process in enumerate(first.processes):
        records = [run | run["processes"][index] if "processes" in run else run for run in runs]
        processes.append(process._replace(**_combine_estimates(records)))
    generator_ids = " ".join(sorted(groups))
    return replace(
        first,
        **_combine_estimates(runs),
        processes=tuple(processes),
        unit_weight=_compute_mean(runs, "unit_weight"),
        generator=generator_ids
        if len(groups) == 1
        else hashlib.sha256(ascii(generator_ids).encode()).hexdigest()[:16],
    )


def _combine_statistics(runs: list[RunRecord]) -> dict[str, Any]:
    """Return the combined values of those summary entries that every run has."""
    groups = _group_by_generator(runs).values()
    runs = [run for group in groups for run in group]
    event_count = sum(run["events"] for run in runs)

    def has_statistics(*keys: str) -> bool:
        return all(isinstance(run.get(key), int | float) for run in runs for key in keys)

    statistics: dict[str, Any] = {
        key: sum(run[key] for run in runs) for key in _ADDITIVE_KEYS if has_statistics(key)
    }
    for value_key, error_key in _ESTIMATE_KEYS:
        if has_statistics(value_key, error_key, "trials"):
            # Runs of one generator are weighted by their trial counts, and generators by their event counts.
            fractions = []
            for group in groups:
                group_fraction = sum(run["events"] for run in group) / event_count
                fraction_per_trial = group_fraction / sum(run["trials"] for run in group)
                fractions += [(fraction_per_trial * run["trials"], run) for run in group]
            statistics[value_key] = math.fsum(fraction * run[value_key] for fraction, run in fractions)
            statistics[error_key] = math.hypot(*(fraction * run[error_key] for fraction, run in fractions))
    if has_statistics("overweight_share"):
        overweight_share = _compute_mean(runs, "overweight_share")
        statistics |= {
            "overweight_share": overweight_share,
            "heavy_tail": overweight_share > HEAVY_TAIL_THRESHOLD,
        }
    return statistics
