"""The entry point `merge`."""

import warnings
from collections.abc import Sequence
from typing import Any

from jaxdip.errors import FileError
from jaxdip.formats import merge as merging
from jaxdip.formats.events import RunInfo
from jaxdip.formats.writer import FilePath
from jaxdip.storage.format_1 import list_sample_faults


def _check_releases(files: Sequence[tuple[FilePath, RunInfo]]) -> None:
    """Refuse to mix samples from a release in which their process was wrong with any others."""
    faults = [(list_sample_faults(info), info.version, path) for path, info in files]
    worst_faults, release, path = max(faults, key=lambda entry: len(entry[0]))
    cause = f"jaxdip {release} generated {path} with {' and '.join(worst_faults)}. Generate it again."
    if any(other != worst_faults for other, _, _ in faults):
        raise FileError(f"Cannot merge these files: {cause}")
    if worst_faults:
        warnings.warn(cause, RuntimeWarning, stacklevel=2)


def merge(paths: Sequence[FilePath], output: FilePath, force: bool = False) -> dict[str, Any]:
    """Join the event files of independent runs with the same physics.

    Args:
        paths: complete event files that jaxdip wrote, in any of its formats. One file is converted.
        output: the joined file. Its extension selects the format.
        force: replace `output` if it exists.

    Returns:
        The pooled summary, which is also the trailer of `output`.

    Raises:
        FileError: a file is incomplete, two runs share a seed, or the files differ in physics settings, user-defined
            functions or variations. Also if only some come from a release in which their process was wrong.

    Example:
        >>> for seed in (1, 2):
        ...     jaxdip.write_events(f"{seed}.lhe", jaxdip.generate("u u~ > e- e+", 100, seed=seed))
        >>> jaxdip.merge(["1.lhe", "2.lhe"], "all.lhe")["events"]
        200
    """
    return merging.merge(paths, output, force, validate=_check_releases)
