"""The exceptions that jaxdip raises, and helpers for their messages."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class JaxdipError(Exception):
    """The base class of jaxdip's exceptions.

    Args:
        *args: The message, one line that names the cause.

    Example:
        >>> try:
        ...     jaxdip.subprocesses("g g > t t")
        ... except jaxdip.JaxdipError as error:
        ...     print(type(error).__name__)
        ProcessError
    """


class ProcessError(JaxdipError):
    """A process string is malformed, or the process is impossible or exceeds the supported limits.

    Args:
        *args: The message, one line that names the cause.

    Example:
        >>> try:
        ...     jaxdip.subprocesses("g g > t tbr")
        ... except jaxdip.ProcessError as error:
        ...     print("tbar" in str(error))
        True
    """


class CardError(JaxdipError):
    """A setting is unknown or invalid, or makes the cross section infinite or zero.

    Args:
        *args: The message, one line that names the cause.

    Example:
        >>> try:
        ...     jaxdip.generate("u u~ > e- e+", 100, settings={"cuts.jet_ptt": 30})
        ... except jaxdip.CardError as error:
        ...     print("cuts.jet_ptt" in str(error))
        True
    """


class ModelError(JaxdipError):
    """A model or a parameter card is missing or malformed, or a process needs a part of it that is not supported.

    Args:
        *args: The message, one line that names the cause.

    Example:
        >>> try:
        ...     jaxdip.load_model("sm-no_b_mas")
        ... except jaxdip.ModelError as error:
        ...     print("no_b_mass" in str(error))
        True
    """


class PdfError(JaxdipError):
    """A PDF set is missing, damaged or of an unsupported type.

    Args:
        *args: The message, one line that names the cause.

    Example:
        >>> try:
        ...     jaxdip.load_pdf("NoSuchSet")
        ... except jaxdip.PdfError as error:
        ...     print("NoSuchSet" in str(error))
        True
    """


class FileError(JaxdipError):
    """A file or directory cannot be read or written as requested.

    Args:
        *args: The message, one line that names the cause.

    Example:
        >>> try:
        ...     jaxdip.read_events("missing.lhe")
        ... except jaxdip.FileError as error:
        ...     print("missing.lhe" in str(error))
        True
    """


class SamplingError(JaxdipError):
    """An integrand cannot be sampled, a count is invalid, or a run failed its consistency check.

    Args:
        *args: The message, one line that names the cause.

    Example:
        >>> try:
        ...     jaxdip.generate("u u~ > e- e+", 0)
        ... except jaxdip.SamplingError as error:
        ...     print("at least 1" in str(error))
        True
    """


class Terminated(JaxdipError):
    """SIGTERM stopped `generate_file`, which wrote the events generated so far to the file that the message names.

    Args:
        *args: The message, one line that names the cause.

    Example:
        >>> try:
        ...     summary = jaxdip.generate_file("u u~ > e- e+", 100, "complete.lhe", seed=1)
        ... except jaxdip.Terminated as error:
        ...     print(error)
        >>> summary["events"]
        100
    """


class MissingExtraError(JaxdipError):
    """An optional dependency is not installed.

    Args:
        *args: The message, which gives the command that installs the dependency.

    Example:
        >>> issubclass(jaxdip.MissingExtraError, jaxdip.JaxdipError)
        True
    """


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the entry of `known` closest to the misspelt `word`, or "" if none is close."""
    names_by_lowercase = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), names_by_lowercase, n=1, cutoff=0.5)
    return f" Did you mean {names_by_lowercase[matches[0]]!r}?" if matches else ""


def import_extra(module: str, *, extra: str) -> ModuleType:
    """Import an optional dependency, or raise MissingExtraError with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'{module} is not installed. In a clone of jaxdip, run: pip install ".[{extra}]"'
        ) from error
