"""Resolution of a model's name to a built-in model or a UFO directory, with a restriction."""

import os
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

from jaxdip.errors import ModelError, format_suggestion
from jaxdip.models.model import Model
from jaxdip.models.restrictions import (
    BUILTIN_RESTRICTIONS,
    apply_param_card,
    apply_restriction,
    build_builtin_model,
)
from jaxdip.models.slha import read_card
from jaxdip.models.ufo import read_ufo

_PATH_VARIABLE = "JAXDIP_MODEL_PATH"
_MAX_NAME_LENGTH = 4096

type _FileVersions = tuple[tuple[str, int, int, int], ...]


def _list_search_directories() -> list[Path]:
    return [
        Path(entry).expanduser() for entry in os.environ.get(_PATH_VARIABLE, "").split(os.pathsep) if entry
    ]


def _find_directory(name: str) -> Path | None:
    """Return the first directory of this name that holds a model, or else the first of this name."""
    candidates = [root / Path(name).expanduser() for root in (Path(), *_list_search_directories())]
    directories = [path for path in candidates if name and path.is_dir()]
    return min(directories, key=lambda path: not (path / "particles.py").is_file(), default=None)


def _list_file_versions(directory: Path) -> _FileVersions:
    files = {path.name: path.stat() for path in sorted(directory.iterdir()) if path.is_file()}
    return tuple((name, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in files.items())


def _check_restriction(model_name: str, restriction: str, known: list[str]) -> None:
    if restriction not in known:
        raise ModelError(
            f"The model {model_name!r} has no restriction {restriction!r}.{format_suggestion(restriction, known)} "
            f"Its restrictions are: {', '.join(sorted(known))}."
        )


@cache
def _load_builtin(name: str) -> Model:
    base, separator, suffix = name.partition("-")
    restriction = suffix if separator else "default"
    _check_restriction(base, restriction, list(BUILTIN_RESTRICTIONS[base]))
    return replace(build_builtin_model(base, restriction), name=name)


@lru_cache(maxsize=8)
def _load_unrestricted(directory: Path, versions: _FileVersions) -> Model:
    return read_ufo(directory)


@lru_cache(maxsize=16)
def _load_ufo(name: str, directory: Path, restriction: str | None, versions: _FileVersions) -> Model:
    known = ["full", *(path.stem.removeprefix("restrict_") for path in directory.glob("restrict_*.dat"))]
    if restriction is None:
        restriction = "default" if "default" in known else "full"
    _check_restriction(directory.name, restriction, known)
    model = replace(_load_unrestricted(directory, versions), name=name)
    if restriction != "full":
        model = apply_restriction(model, read_card(directory / f"restrict_{restriction}.dat", model))
        if (defaults := directory / f"param_{restriction}.dat").is_file():
            values = read_card(defaults, model)
            model = apply_param_card(
                model, {key: values[key] for key in values if key not in model.definitions}
            )
    return model


def _resolve_model(name: str) -> Model:
    if len(name) > _MAX_NAME_LENGTH:
        raise ModelError(f"The model name {name[:80]!r} is longer than {_MAX_NAME_LENGTH} characters.")
    base, separator, suffix = name.partition("-")
    if base in BUILTIN_RESTRICTIONS and (not separator or suffix in BUILTIN_RESTRICTIONS[base]):
        return _load_builtin(name)
    # Both a directory and a restriction may contain "-". The longest directory name wins.
    parts = name.split("-")
    for count in range(len(parts), 0, -1):
        restriction = "-".join(parts[count:]) if count < len(parts) else None
        if "/" not in (restriction or "") and (directory := _find_directory("-".join(parts[:count]))):
            return _load_ufo(name, directory.resolve(), restriction, _list_file_versions(directory))
    if base in BUILTIN_RESTRICTIONS:
        return _load_builtin(name)
    installed = [
        path.parent.name for root in _list_search_directories() for path in root.glob("*/particles.py")
    ]
    raise ModelError(
        f"The model {name!r} is not built in ({', '.join(BUILTIN_RESTRICTIONS)}), a directory, or in a directory of "
        f"{_PATH_VARIABLE}.{format_suggestion(base, [*BUILTIN_RESTRICTIONS, *installed])}"
    )


def load_model(name: str | os.PathLike[str], param_card: str | os.PathLike[str] | None = None) -> Model:
    """Load a built-in model or a UFO model. A UFO model's files are parsed, and never executed.

    Args:
        name: "sm", "loop_sm", "heft", a UFO directory, or the name of one in a directory of `JAXDIP_MODEL_PATH`.
            The suffix "-NAME" applies the restriction `restrict_NAME.dat`, and "-full" applies none. Without a
            suffix, `restrict_default.dat` applies if it exists.
        param_card: the path of an SLHA card, whose values replace the defaults of the model's parameters.

    Returns:
        The model, whose `parameters` are the defaults of its free external parameters.

    Raises:
        ModelError: the model, restriction or card is missing or malformed, or the card contradicts the restriction.

    Example:
        >>> model = jaxdip.load_model("sm-no_b_mass")
        >>> model.parameters["MT"], "MB" in model.parameters
        (173.0, False)
    """
    if not isinstance(name, str | os.PathLike) or not isinstance(param_card, str | os.PathLike | None):
        raise ModelError(
            f"`name` and `param_card` must be strings or paths, not {name!r} and {param_card!r}."
        )
    try:
        model = _resolve_model(os.fspath(name))
        card = None if param_card is None else Path(param_card).expanduser()
    except (OSError, RuntimeError) as error:  # RuntimeError: "~user" names no user
        raise ModelError(f"The model {os.fspath(name)[:200]!r} cannot be read: {str(error)[:200]}") from None
    return model if card is None else apply_param_card(model, read_card(card, model))
