"""The event file formats, by file name extension."""

from pathlib import Path
from types import ModuleType

from jaxdip.errors import FileError, import_extra
from jaxdip.formats import hepmc, lhe, lheh5
from jaxdip.formats.analysis import parquet

FORMAT_BY_EXTENSION = {
    ".lhe": lhe,
    ".lhe.gz": lhe,
    ".h5": lheh5,
    ".hdf5": lheh5,
    ".hepmc": hepmc,
    ".hepmc3": hepmc,
    ".hepmc.gz": hepmc,
    ".hepmc3.gz": hepmc,
    ".parquet": parquet,
}
# The modules that a format imports, each with the extra that installs it.
_DEPENDENCIES = {
    lheh5: {"h5py": "hdf5"},
    hepmc: {"pyhepmc": "hepmc"},
    parquet: dict.fromkeys(("pyarrow", "awkward", "vector"), "analysis"),
}


def get_extension(path: Path) -> str:
    """Return the extension that selects the format of `path`, in lower case."""
    for extension in FORMAT_BY_EXTENSION:
        if path.name.lower().endswith(extension):
            return extension
    raise FileError(f"The file name {str(path)!r} must end in one of {', '.join(FORMAT_BY_EXTENSION)}.")


def get_format(path: Path) -> tuple[ModuleType, bool]:
    """Return the module for the format of `path`, and whether the file is gzipped.

    Each module has the functions `read_records` and `read_events`, and a class `Encoder`. Its method `encode_block`
    may run on several blocks of events concurrently; `write_block` then receives the results in order.

    Raises:
        FileError: the extension is unknown.
        MissingExtraError: the format needs a library that is not installed.
    """
    extension = get_extension(path)
    for module_name, extra in _DEPENDENCIES.get(FORMAT_BY_EXTENSION[extension], {}).items():
        import_extra(module_name, extra=extra)
    return FORMAT_BY_EXTENSION[extension], extension.endswith(".gz")
