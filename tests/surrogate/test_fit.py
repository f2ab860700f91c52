"""Fitting to external data: the file format, its validation, and the published models and schedule."""

import numpy as np
import pytest

from jaxdip.errors import CardError, FileError
from jaxdip.formats.training import (
    TrainingData,
    read_training_data,
    validate_training_data,
    write_training_data,
)
from jaxdip.models.standard_model import StandardModel
from jaxdip.processes.subprocesses import parse_subprocess
from jaxdip.surrogate.export.onnx import export
from jaxdip.surrogate.fit import fit_surrogate
from jaxdip.surrogate.spec import Checkpoint
from jaxdip.surrogate.training import evaluate_surrogate
from jaxdip.surrogate.training_schedules import PlateauSchedule
from tests.surrogate.test_onnx import run_onnx

PROCESS = "e+ e- > u u~ g"


def sample_three_jet_data(point_count, seed=0):
    """Sample e⁺e⁻ → q q̄ g in the x-y plane, with |M|² ∝ (x₁² + x₂²)/((1 - x₁)(1 - x₂))."""
    y1, y2 = np.random.default_rng(seed).uniform(0.02, 0.48, (2, point_count))
    x1, x2, zero = 1 - y1, 1 - y2, np.zeros(point_count)
    cos = 1 - 2 * (1 - y1 - y2) / (x1 * x2)
    quark, antiquark = (
        np.array([x1, x1, zero, zero]),
        x2 * np.array([zero + 1, cos, np.sqrt(1 - cos**2), zero]),
    )
    beams = np.array([[1.0, 0, 0, 1], [1, 0, 0, -1]])[..., None] + zero[None, None]
    momenta = 45 * np.array([*beams, quark, antiquark, beams.sum(axis=0) - quark - antiquark])
    m2 = 1e-6 * (x1**2 + x2**2) / (y1 * y2)
    return TrainingData(momenta.transpose(2, 0, 1).copy(), m2, m2.copy(), np.array([-11, 11, 2, -2, 21]))


@pytest.mark.parametrize("name", ["data.npz", "data.h5", "DATA.NPZ"])
def test_training_data_round_trip(tmp_path, name):
    data = sample_three_jet_data(5)._replace(weights=None)
    write_training_data(tmp_path / name, data)
    np.testing.assert_equal(tuple(read_training_data(tmp_path / name)), tuple(data))


def test_unreadable_files_raise(tmp_path):
    np.savez(tmp_path / "other.npz", p=np.ones(3))
    np.savez(tmp_path / "typo.npz", momenta=np.ones(3), m2=np.ones(3), weight=np.ones(3))
    np.savez(tmp_path / "objects.npz", momenta=np.array([{}]), m2=np.ones(1))
    for name in ("text.npz", "text.h5"):
        (tmp_path / name).write_text("not an archive")
    for name, message in {
        "absent.npz": "no such file",
        "data.csv": "must end in",
        "other.npz": "no array named 'momenta'",
        "typo.npz": "Did you mean 'weights'",
        "objects.npz": "Cannot read",
        "text.npz": "Cannot read",
        "text.h5": "Cannot read",
    }.items():
        with pytest.raises(FileError, match=message):
            read_training_data(tmp_path / name)


def validate_data(data):
    return validate_training_data(data, parse_subprocess(PROCESS), StandardModel())


@pytest.mark.parametrize(
    ("array", "index", "factor", "message"),
    [
        ("momenta", (7, 3, 1), np.nan, "Row 7: the momentum of leg 3 is NaN"),
        ("momenta", (7, 3, 0), 1.01, "Row 7: leg 3 is off its mass shell of 0 GeV"),
        ("momenta", (7, 3), 1.01, "Row 7: momentum is not conserved"),
        ("momenta", (7, 0), -1, "Row 7: the energy of leg 0 is not positive"),
        ("m2", slice(4, 6), np.inf, r"Row 4: m2 is NaN or infinite \(2 of 10 rows"),
        ("m2", 9, -1, "Row 9: m2 is negative"),
        ("weights", 0, np.nan, "Row 0: weights is NaN"),
        ("pdg", 2, -1, "pdg is -11 11 -2 -2 21"),
    ],
)
def test_error_names_the_invalid_row(array, index, factor, message):
    data = sample_three_jet_data(10)
    getattr(data, array)[index] *= factor
    with pytest.raises(FileError, match=message):
        validate_data(data)


def test_invalid_shapes_and_frames_raise():
    data = sample_three_jet_data(10)
    assert validate_data(data._replace(momenta=data.momenta.astype(np.float32))).momenta.dtype == np.float64
    for change, message in [
        ({"momenta": data.momenta[:, 2:]}, r"\[points, 5, 4\], not \[10, 3, 4\]"),
        ({"m2": data.m2[:, None]}, r"m2 must have shape \[10\]"),
        ({"m2": data.m2.astype(str)}, "real numbers"),
        ({"momenta": data.momenta[..., [0, 3, 1, 2]]}, "Row 0: incoming leg 0 is not along z"),
    ]:
        with pytest.raises(FileError, match=message):
            validate_data(data._replace(**change))
    with pytest.raises(FileError, match="each set needs 100"):
        fit_surrogate(PROCESS, data)


@pytest.mark.parametrize(("kind", "min_efficiency"), [("default", 0.9), ("paper", 0.6), ("naive", 0.6)])
def test_reported_efficiency_matches_independent_points(tmp_path, kind, min_efficiency):
    write_training_data(tmp_path / "data.npz", sample_three_jet_data(8000))
    result = fit_surrogate(PROCESS, tmp_path / "data.npz", steps=300, kind=kind, seed=1)
    assert (result.training_points, result.test_points) == (6000, 2000)
    assert result.efficiency_stage2 > min_efficiency

    independent = sample_three_jet_data(4000, seed=1)
    momenta = independent.momenta.transpose(1, 2, 0)
    values = evaluate_surrogate(result.surrogate, momenta)
    assert independent.m2.sum() / values.sum() / result.x_max == pytest.approx(
        result.efficiency_stage2, rel=0.03
    )
    export(result.surrogate, tmp_path / "surrogate.onnx", {})
    np.testing.assert_allclose(run_onnx(tmp_path / "surrogate.onnx", momenta), values, rtol=1e-4)

    # With t_surrogate = t_phase_space = 0, only stage 2 takes time.
    gain = result.gain_factor(t_exact=1, t_phase_space=0, t_surrogate=0)
    assert gain == pytest.approx(result.efficiency_stage2 / result.efficiency_full)
    with pytest.raises(CardError, match="finite"):
        result.gain_factor(t_exact=np.nan, t_phase_space=0, t_surrogate=0)


def test_plateau_lowers_the_rate_after_30_epochs_and_stops_after_60():
    schedule, history, rates = PlateauSchedule(10**6, np.ones(10)), [], []
    for loss in [3, 2, *[2.5] * 100]:
        history.append(Checkpoint(0, 0, loss, 1, 1))
        if schedule.should_stop(history):
            break
        rates.append(schedule.get_learning_rates(np.zeros(1))[0])
    assert rates == [1e-3] * 31 + [1e-4] * 30
