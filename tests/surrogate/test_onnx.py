"""The ONNX export: agreement of onnxruntime with JAX, validity of the model, and errors."""

import subprocess
import sys

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

import jaxdip
from jaxdip.errors import FileError
from jaxdip.models.standard_model import StandardModel
from jaxdip.processes.subprocesses import parse_subprocess
from jaxdip.sampling.network import init_packed_mlp
from jaxdip.surrogate.export.onnx import export
from jaxdip.surrogate.factorised import FACTORISED_SPEC
from jaxdip.surrogate.feature_layout import build_layout
from jaxdip.surrogate.surrogate import NeuralSurrogate, compute_inputs
from tests.surrogate.test_surrogate import (
    QUARK_PROCESS,
    get_trained_surrogate,
    predict_m2,
    sample_extreme_momenta,
    sample_momenta,
)

STANDALONE_SCRIPT = """
import sys, numpy, onnxruntime
session, momenta = onnxruntime.InferenceSession("surrogate.onnx"), numpy.load("momenta.npy")
for size in (1, 10_000):
    numpy.save(f"m2_{size}.npy", session.run(["m2"], {"momenta": momenta[:size]})[0])
assert not {"jax", "jaxdip"} & set(sys.modules)
"""


def run_onnx(path, momenta):
    session = onnxruntime.InferenceSession(path)
    return session.run(["m2"], {"momenta": np.ascontiguousarray(momenta.transpose(2, 0, 1))})[0]


@pytest.fixture(scope="module")
def exported_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "surrogate.onnx"
    export(get_trained_surrogate(QUARK_PROCESS)[0], path, {"process": QUARK_PROCESS, "note": "é <&>\n"})
    return path


def test_matches_jax_without_jaxdip(exported_path):
    momenta = sample_momenta(6)
    np.save(exported_path.with_name("momenta.npy"), np.ascontiguousarray(momenta.transpose(2, 0, 1)))
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT], cwd=exported_path.parent, check=True)
    expected = predict_m2(get_trained_surrogate(QUARK_PROCESS)[0], momenta)
    for batch_size in (1, 10_000):
        actual = np.load(exported_path.with_name(f"m2_{batch_size}.npy"))
        np.testing.assert_allclose(actual, expected[:batch_size], rtol=1e-4, strict=True)


@pytest.mark.parametrize(
    "process",
    [
        "g g > t t~ g g",  # massive dipoles
        "u u~ > e- e+ g",  # a lepton pair, and dipoles with small x
        "u u~ > g g g g g g",  # too many gluon permutations for a lookup table
    ],
)
def test_matches_jax_for_other_processes(tmp_path, process):
    parsed_process, model, rng = parse_subprocess(process), StandardModel(), np.random.default_rng(0)
    masses = [model.mass(pdg) for pdg in parsed_process.pdg[2:]]
    momenta = jaxdip.rambo(rng.uniform(size=(2000, 3 * len(masses) - 4)), 1500.0, masses, beams=True)[0]
    momenta, layout = np.transpose(momenta, (1, 2, 0)), build_layout(parsed_process, model)
    features = np.asarray(jax.jit(compute_inputs, static_argnums=0)("default", layout, momenta).features)
    surrogate = NeuralSurrogate(
        layout,
        features.mean(1, keepdims=True),
        1 / (0.1 + features.std(1, keepdims=True)),
        {"slope": rng.normal(0, 0.1, (1, len(features))).astype(np.float32), "offset": np.float32(2)},
        init_packed_mlp((len(features), 16, FACTORISED_SPEC.count_outputs(layout)), rng),
        {},
        "default",
    )
    export(surrogate, tmp_path / "surrogate.onnx", {})
    np.testing.assert_allclose(
        run_onnx(tmp_path / "surrogate.onnx", momenta), predict_m2(surrogate, momenta), rtol=1e-4
    )


def test_is_a_valid_model_with_its_metadata(exported_path):
    model = onnx.load(exported_path)
    onnx.checker.check_model(model, full_check=True)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert metadata.items() >= {"process": QUARK_PROCESS, "note": "é <&>\n", "format_version": "1"}.items()


def test_positive_and_finite_on_extreme_points(exported_path):
    values = run_onnx(exported_path, sample_extreme_momenta(0))
    assert (values > 0).all() and np.isfinite(values).all()


def test_error_names_an_unwritable_path(tmp_path):
    with pytest.raises(FileError, match="missing"):
        export(get_trained_surrogate(QUARK_PROCESS)[0], tmp_path / "missing" / "surrogate.onnx", {})
