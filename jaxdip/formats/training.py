"""Training data for surrogates and samplers, stored as named arrays in a `.npz` or HDF5 file."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdip.atomic_output import check_output_path
from jaxdip.errors import FileError, format_suggestion, import_extra
from jaxdip.models.parameters import ParameterPoint
from jaxdip.processes.subprocesses import Subprocess

# For the mass shell relative to E², and for momentum conservation relative to the total energy. It admits float32 data.
_TOLERANCE = 1e-5
_HDF5_EXTENSIONS = (".h5", ".hdf5")


class TrainingData(NamedTuple):
    """Phase-space points and their squared matrix elements, on which a surrogate is fitted.

    Attributes:
        momenta: [points, legs, 4], as (E, px, py, pz) in GeV, with the incoming legs first and along z.
        m2: [points], |M|² in the conventions of `matrix_element`.
        weights: [points], the full event weight of each point. Without it, all points count equally.
        pdg: [legs], the PDG ids. If given, they are checked against the process.
        hypercube_points: [points, dim], the sampler's coordinates. jaxdip writes this and the following arrays for
            the training of samplers, and `fit` ignores them.
        channel_indices: [points], the phase-space channel of each point.
        densities: [points], the sampler's joint density of the coordinates and the channel. `weights` times
            `densities` is the integrand.
        trial_count: the number of trials, including those that failed the cuts. The sum of `weights` divided by it
            estimates the cross section.

    Example:
        >>> events = jaxdip.generate("u u~ > e- e+", 100, seed=1)
        >>> data = jaxdip.TrainingData(events.momenta, np.ones(100), events.weights)
        >>> data.momenta.shape, data.pdg
        ((100, 4, 4), None)
    """

    momenta: np.ndarray
    m2: np.ndarray
    weights: np.ndarray | None = None
    pdg: np.ndarray | None = None
    hypercube_points: np.ndarray | None = None
    channel_indices: np.ndarray | None = None
    densities: np.ndarray | None = None
    trial_count: np.ndarray | None = None


def read_training_data(path: str | Path) -> TrainingData:
    """Return the arrays of a training file, without validating them. Arrays with other names are ignored."""
    path = Path(path)
    try:
        if _is_hdf5(path):
            with import_extra("h5py", extra="hdf5").File(path, "r") as file:
                return _read_arrays(file, path)
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            return _read_arrays(archive, path)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        reason = (
            "there is no such file" if isinstance(error, FileNotFoundError) else " ".join(str(error).split())
        )
        raise FileError(f"Cannot read {path}: {reason}.") from error


def check_training_output(path: Path, force: bool) -> None:
    """Raise unless the format of `path` is known and installed, and `path` can be written."""
    if _is_hdf5(path):
        import_extra("h5py", extra="hdf5")
    check_output_path(path, force)


def write_training_data(path: str | Path, data: TrainingData) -> None:
    path = Path(path)
    arrays: dict[str, Any] = {
        name: np.asarray(array) for name, array in data._asdict().items() if array is not None
    }
    try:
        if _is_hdf5(path):
            with import_extra("h5py", extra="hdf5").File(path, "w") as file:
                file.update(arrays)
        else:
            with path.open("wb") as stream:
                np.savez(stream, **arrays)
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}.") from error


def validate_training_data(data: TrainingData, subprocess: Subprocess, model: ParameterPoint) -> TrainingData:
    """Return `data` in float64, or raise a FileError that names the first invalid row, counted from zero."""
    leg_count, incoming_count = len(subprocess.pdg), subprocess.incoming
    momenta = _convert_to_float64("momenta", data.momenta)
    if momenta.shape[1:] != (leg_count, 4):
        raise FileError(
            f"{subprocess.name!r} needs momenta of shape [points, {leg_count}, 4], not {list(momenta.shape)}."
        )
    m2 = _validate_column("m2", data.m2, len(momenta))
    weights = None if data.weights is None else _validate_column("weights", data.weights, len(momenta))
    if (
        data.pdg is not None
        and tuple(pdg := _convert_to_float64("pdg", data.pdg).ravel()) not in subprocess.flavours
    ):
        actual = " ".join(f"{pdg_id:g}" for pdg_id in pdg[: 2 * leg_count])
        raise FileError(
            f"The data's pdg is {actual}, but {subprocess.name!r} has {' '.join(map(str, subprocess.pdg))}."
        )
    _reject_rows(~np.isfinite(momenta).all(axis=2), "the momentum of leg {leg} is NaN or infinite")
    if not any(constraint.squared for constraint in subprocess.constraints):
        _reject_rows(m2 < 0, "m2 is negative")
    energy = momenta[..., 0]
    _reject_rows(energy <= 0, "the energy of leg {leg} is not positive")
    masses = np.array([float(model.mass(pdg_id)) for pdg_id in subprocess.pdg])
    with np.errstate(over="ignore", invalid="ignore"):
        mass_shell_residual = (
            1 - np.sum((momenta[..., 1:] / energy[..., None]) ** 2, axis=2) - (masses / energy) ** 2
        )
        _reject_rows(
            ~(np.abs(mass_shell_residual) <= _TOLERANCE),
            "leg {leg} is off its mass shell of {mass:g} GeV",
            masses,
        )
    initial, final = momenta[:, :incoming_count].sum(axis=1), momenta[:, incoming_count:].sum(axis=1)
    _reject_rows(
        (np.abs(initial - final) > _TOLERANCE * initial[:, :1]).any(axis=1), "momentum is not conserved"
    )
    if incoming_count == 2:
        transverse = np.abs(momenta[:, :2, 1:3]).max(axis=2)
        _reject_rows(transverse > _TOLERANCE * energy[:, :2], "incoming leg {leg} is not along z")
    return data._replace(momenta=momenta, m2=m2, weights=weights)


def _is_hdf5(path: Path) -> bool:
    if path.suffix.lower() not in (".npz", *_HDF5_EXTENSIONS):
        raise FileError(f"The name of a training file must end in .npz, .h5 or .hdf5, unlike {path}.")
    return path.suffix.lower() in _HDF5_EXTENSIONS


def _read_arrays(source: Mapping[str, Any], path: Path) -> TrainingData:
    for name in ("momenta", "m2"):
        if name not in source:
            raise FileError(
                f"{path} has no array named {name!r}. It has: {', '.join(map(repr, source)) or 'none'}."
            )
    # With a misspelt name for `weights`, the points would silently be treated as unweighted.
    for name in source:
        if "weights" not in source and name.lower() in ("weight", "weights"):
            raise FileError(f"{path} has an array named {name!r}.{format_suggestion(name, ['weights'])}")
    return TrainingData(**{name: np.asarray(source[name]) for name in TrainingData._fields if name in source})


def _convert_to_float64(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise FileError(f"The rows of {name} differ in length.") from error
    if array.dtype.kind not in "fiu":
        raise FileError(f"{name} must hold real numbers, not {array.dtype}.")
    return array.astype(np.float64, copy=False)


def _validate_column(name: str, values: Any, point_count: int) -> np.ndarray:
    array = _convert_to_float64(name, values)
    if array.shape != (point_count,):
        raise FileError(
            f"{name} must have shape [{point_count}], one for each point, not {list(array.shape)}."
        )
    _reject_rows(~np.isfinite(array), f"{name} is NaN or infinite")
    return array


def _reject_rows(is_invalid: np.ndarray, problem: str, masses: np.ndarray | None = None) -> None:
    """Raise FileError for the first true entry of `is_invalid`, which is [points] or [points, legs]."""
    if is_invalid.any():
        row, leg = (*np.argwhere(is_invalid)[0], 0)[:2]
        invalid_count = np.count_nonzero(is_invalid.reshape(len(is_invalid), -1).any(axis=1))
        problem = problem.format(leg=leg, mass=None if masses is None else masses[leg])
        raise FileError(f"Row {row}: {problem} ({invalid_count} of {len(is_invalid)} rows, counted from 0).")
