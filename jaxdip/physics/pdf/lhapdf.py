"""Find and read the files of an LHAPDF6 set (the format is described in arXiv:1412.7420)."""

import gzip
import os
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxdip.errors import PdfError, format_suggestion

EMBEDDED_DIRECTORY = Path(__file__).parent / "data"
MAX_FILE_BYTES = 32 * 2**20
MAX_KNOTS = 1000
MAX_FLAVOURS = 64
MAX_VALUES = 4_000_000

# For each header key: the only supported value, and LHAPDF's default if the key is missing.
_SUPPORTED_SETTINGS = {
    "Format": ("lhagrid1", "lhagrid1"),
    "Interpolator": ("logcubic", "logcubic"),
    "Extrapolator": ("continuation", "continuation"),
    "AlphaS_Type": ("ipol", "analytic"),
}
_SEARCH_PATH_VARIABLES = ("LHAPDF_DATA_PATH", "LHAPATH")
# The proton, and the same particle in the numbering scheme for nuclei.
_PROTON_IDS = (2212, 1000010010)
_HEADER_ENTRY = re.compile(r"(\w+)[ \t]*:(.*)")


class Subgrid(NamedTuple):
    """One subgrid: x·f for each flavour on its x and Q knots."""

    x: Float[np.ndarray, " x"]
    q: Float[np.ndarray, " q"]
    values: dict[int, Float[np.ndarray, "x q"]]


class MemberData(NamedTuple):
    """The contents of one member's file. Its subgrids are joined, so a flavour threshold is a repeated Q knot."""

    grid: Subgrid
    alpha_s_q: Float[np.ndarray, " knots"]
    alpha_s_values: Float[np.ndarray, " knots"]
    force_positive: int
    lhapdf_id: int
    members: int


def _list_search_roots() -> list[Path]:
    search_path = os.pathsep.join(os.environ.get(variable, "") for variable in _SEARCH_PATH_VARIABLES)
    return [*(Path(root) for root in search_path.split(os.pathsep) if root), EMBEDDED_DIRECTORY]


def find_numbered_member(lhapdf_id: int) -> tuple[Path, int]:
    """Return the .info file of the installed set whose range of LHAPDF numbers has `lhapdf_id`, and the member."""
    for info_path in (path for root in _list_search_roots() for path in sorted(root.glob("*/*.info"))):
        try:
            header = _parse_header(_read_lines(info_path))
            first_id, count = _parse_integer(header, "SetIndex", 0), _parse_integer(header, "NumMembers", 1)
        except (PdfError, ValueError):  # a corrupt set must not hide the others
            continue
        if 0 < first_id <= lhapdf_id < first_id + count:
            return info_path, lhapdf_id - first_id
    raise PdfError(f"No PDF set on LHAPDF_DATA_PATH or LHAPATH has the LHAPDF number {lhapdf_id}.")


def find_set(name_or_directory: str | os.PathLike[str]) -> Path:
    """Return the .info file of a set: by name on LHAPDF_DATA_PATH or LHAPATH, else embedded, else in that directory."""
    name = os.fspath(name_or_directory).strip()
    roots = _list_search_roots()
    try:
        if isinstance(name_or_directory, str) and Path(name).name == name:
            for root in roots:
                if (info_path := root / name / f"{name}.info").is_file():
                    return info_path
        directory = Path(name).expanduser().resolve()
        if name and directory.is_dir():
            if (info_path := directory / f"{directory.name}.info").is_file():
                return info_path
            info_paths = list(directory.glob("*.info"))
            if len(info_paths) != 1:
                raise PdfError(f"The PDF directory {name!r} must hold one .info file, not {len(info_paths)}.")
            return info_paths[0]
        known_names = [info_path.stem for root in roots for info_path in root.glob("*/*.info")]
    except (OSError, ValueError, RuntimeError) as error:
        raise PdfError(f"Cannot look for the PDF set {name[:200]!r}: {error}") from error
    hint = format_suggestion(Path(name).name, known_names)
    raise PdfError(
        f"The PDF set {name[:200]!r} is not on LHAPDF_DATA_PATH or LHAPATH, and is not a directory.{hint}"
    )


def read_error_type(name_or_directory: str | os.PathLike[str]) -> str:
    """Return a set's `ErrorType`, such as "replicas" or "hessian", or "" if it has none."""
    return _parse_header(_read_lines(find_set(name_or_directory))).get("errortype", "").lower()


def _validate_particle(header: dict[str, str], set_name: str) -> None:
    particle = header.get("particle", "2212")
    if particle.removeprefix("+") not in map(str, _PROTON_IDS):
        raise PdfError(
            f"The PDF set {set_name} has Particle {particle[:40]!r}; only proton beams (2212) are supported."
        )


def read_member(info_path: Path, member: int) -> MemberData:
    """Read one member of the set that `info_path` describes. The member's header overrides the set's."""
    header = _parse_header(_read_lines(info_path))
    _validate_particle(header, info_path.stem)
    uncompressed_path = info_path.with_name(f"{info_path.stem}_{member:04d}.dat")
    candidates = uncompressed_path, uncompressed_path.with_suffix(".dat.gz")
    path = next(filter(os.path.isfile, candidates), None)
    try:
        member_count = _parse_integer(header, "NumMembers", default=member + 1)
        if not 0 <= member < member_count:
            raise PdfError(f"The PDF set {info_path.stem} has members 0 to {member_count - 1}, not {member}.")
        if path is None and info_path.is_relative_to(EMBEDDED_DIRECTORY):
            raise PdfError(
                f"Only member 0 of {info_path.stem} is embedded. For member {member}, "
                "put the whole set in a directory on LHAPDF_DATA_PATH."
            )
        if path is None:
            raise PdfError(
                f"Member {member} of the PDF set {info_path.stem} is missing: there is no {uncompressed_path}."
            )
        member_header, *subgrids = _split_sections(_read_lines(path))
        header |= _parse_header(member_header)
        _validate_particle(header, info_path.stem)
        for key, (supported, default) in _SUPPORTED_SETTINGS.items():
            if (value := header.get(key.lower(), default)).lower() != supported:
                raise PdfError(
                    f"The PDF set {info_path.stem} has {key} {value[:40]!r}; only {supported!r} is supported."
                )
        force_positive = _parse_integer(header, "ForcePositive", default=0)
        _require_condition(force_positive in (0, 1, 2), "ForcePositive is not 0, 1 or 2")
        set_index = _parse_integer(header, "SetIndex", default=0)
        grid = _join_subgrids([_parse_subgrid(subgrid) for subgrid in subgrids])
        return MemberData(
            grid,
            *_parse_alpha_s(header),
            force_positive,
            set_index + member if set_index > 0 else 0,
            member_count,
        )
    except ValueError as error:
        reason = str(error)[:200]
        raise PdfError(
            f"Member {member} of the PDF set in {info_path.parent} is corrupt: {reason}."
        ) from error


def _require_condition(condition: bool | np.bool_, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _read_lines(path: Path) -> list[str]:
    """Return the non-empty lines of a file, without comments."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise PdfError(f"Cannot read the PDF file {path}: {error}") from error
    if len(data) > MAX_FILE_BYTES:
        raise PdfError(f"The PDF file {path} is above the limit of {MAX_FILE_BYTES // 2**20} MB.")
    lines = (line.partition("#")[0].rstrip() for line in data.decode("utf-8-sig", "replace").splitlines())
    return [line for line in lines if line]


def _parse_header(lines: list[str]) -> dict[str, str]:
    """Return the `Key: value` entries of a YAML header, by lower-case key. A value may span lines."""
    entries: dict[str, list[str]] = {}
    value: list[str] = []
    for line in lines:
        if match := _HEADER_ENTRY.match(line):
            value = entries[match[1].lower()] = [match[2]]
        elif line not in ("---", "..."):
            value.append(line.lstrip().removeprefix("- "))
    return {key: " ".join(value).strip(" \t\"'") for key, value in entries.items()}


def _parse_integer(header: dict[str, str], key: str, default: int) -> int:
    text = header.get(key.lower(), str(default))
    _require_condition(re.fullmatch(r"[+-]?[0-9]{1,9}", text) is not None, f"{key} is not an integer")
    return int(text)


def _parse_floats(text: str, max_count: int, description: str) -> Float[np.ndarray, " n"]:
    tokens = text.split(maxsplit=max_count)
    _require_condition(len(tokens) <= max_count, f"it has more than {max_count} {description}")
    values = np.array(tokens, dtype=float)
    _require_condition(np.all(np.abs(values) < 1e100), f"its {description} are not all finite")
    return values


def _parse_knots(text: str, description: str, *, allow_repeats: bool = False) -> Float[np.ndarray, " n"]:
    knots = _parse_floats(text, MAX_KNOTS, description)
    _require_condition(
        len(knots) >= 2 and np.all(knots > 1e-100), f"it needs two or more positive {description}"
    )
    _require_condition(_is_increasing(knots, allow_repeats), f"its {description} do not increase")
    return knots


def _is_increasing(knots: Float[np.ndarray, " n"], allow_repeats: bool) -> bool:
    steps = np.diff(np.log(knots))
    return bool(np.all((steps > 1e-12) | (allow_repeats & (np.diff(knots) == 0))) and np.any(steps > 0))


def _split_sections(lines: list[str]) -> list[list[str]]:
    """Return the lines of the header and of each subgrid. Lines of `---` separate them."""
    separators = [i for i, line in enumerate(lines) if line.lstrip() == "---"]
    _require_condition(len(separators) <= MAX_KNOTS, "it has too many subgrids")
    # Without this check, a file truncated inside its last number would parse.
    _require_condition(
        bool(separators) and separators[-1] == len(lines) - 1, "it does not end with a line of ---"
    )
    header, *subgrids = (
        lines[start + 1 : end] for start, end in zip([-1, *separators], separators, strict=False)
    )
    return [header, *(subgrid for subgrid in subgrids if subgrid)]


def _parse_subgrid(lines: list[str]) -> Subgrid:
    _require_condition(len(lines) > 3, "a subgrid is truncated")
    x, q = _parse_knots(lines[0], "x knots"), _parse_knots(lines[1], "Q knots")
    _require_condition(x[-1] <= 1 + 1e-6, "its x knots go beyond 1")
    pdg_ids = _parse_floats(lines[2], MAX_FLAVOURS, "flavours")
    _require_condition(np.all((pdg_ids % 1 == 0) & (np.abs(pdg_ids) < 1e9)), "its flavours are not PDG ids")
    flavours = [int(pdg_id) or 21 for pdg_id in pdg_ids]
    _require_condition(len(set(flavours)) == len(flavours), "a flavour is listed twice")
    values = _parse_floats(" ".join(lines[3:]), MAX_VALUES, "grid values")
    expected_count = len(x) * len(q) * len(flavours)
    _require_condition(
        len(values) == expected_count, f"a subgrid holds {len(values)} values instead of {expected_count}"
    )
    table = values.reshape(len(x), len(q), len(flavours))
    return Subgrid(x, q, {flavour: table[..., i] for i, flavour in enumerate(flavours)})


def _join_subgrids(subgrids: list[Subgrid]) -> Subgrid:
    """Join subgrids along Q. A flavour that one of them lacks is zero there."""
    _require_condition(bool(subgrids), "it holds no grid")
    x, q = subgrids[0].x, np.concatenate([subgrid.q for subgrid in subgrids])
    flavours = sorted({flavour for subgrid in subgrids for flavour in subgrid.values})
    _require_condition(
        all(np.array_equal(subgrid.x, x) for subgrid in subgrids), "its subgrids have different x knots"
    )
    _require_condition(len(q) <= MAX_KNOTS, f"it has more than {MAX_KNOTS} Q knots")
    _require_condition(
        len(x) * len(q) * len(flavours) <= MAX_VALUES, f"it has more than {MAX_VALUES} grid values"
    )
    _require_condition(_is_increasing(q, allow_repeats=True), "its subgrids overlap in Q")
    values = {
        flavour: np.hstack(
            [subgrid.values.get(flavour, np.zeros((len(x), len(subgrid.q)))) for subgrid in subgrids]
        )
        for flavour in flavours
    }
    return Subgrid(x, q, values)


def _parse_alpha_s(header: dict[str, str]) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """Return the knots and values of α_s, dropping a repeated knot at either end."""
    knots, values = (re.sub(r"[\[\],]", " ", header.get(key, "")) for key in ("alphas_qs", "alphas_vals"))
    q, alpha_s = (
        _parse_knots(knots, "AlphaS_Qs", allow_repeats=True),
        _parse_floats(values, MAX_KNOTS, "AlphaS_Vals"),
    )
    _require_condition(len(q) == len(alpha_s), "AlphaS_Qs and AlphaS_Vals differ in length")
    _require_condition(np.all(alpha_s > 0), "its AlphaS_Vals are not all positive")
    keep = slice(np.sum(q == q[0]) - 1, np.sum(q < q[-1]) + 1)
    return q[keep], alpha_s[keep]
