"""Training, ONNX export and positivity of the surrogate models, on a decay and on several scattering processes."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxdip.models.standard_model import StandardModel
from jaxdip.processes.subprocesses import parse_subprocess
from jaxdip.surrogate.export.onnx import export
from jaxdip.surrogate.training import evaluate_surrogate, train_surrogate
from tests.surrogate.test_onnx import run_onnx

REFERENCE_NAMES = [
    "h_epemmupmum",
    "gg_gg",
    "uux_emep",
    "udx_epveuux",
    "epem_ddxggg",
    "ug_ttxgggu",
    "gg_emepgggddx",
]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "default") for name in REFERENCE_NAMES),
        ("uux_emep", "paper"),
        ("ug_ttxgu", "paper"),
        ("ug_ttxgu", "naive"),
    ],
)
def test_trains_exports_and_stays_positive(tmp_path, name, kind):
    data = json.loads((Path(__file__).parents[1] / "data" / "matrix_elements" / f"{name}.json").read_text())
    momenta, m2 = np.tile(np.transpose(data["momenta"], (1, 2, 0)), 8), np.tile(data["m2"], 8)
    process, key = parse_subprocess(data["process"]), jax.random.key(0)
    surrogate, history = train_surrogate(
        process, StandardModel(), momenta, m2, np.ones(len(m2)), key, steps=96, kind=kind
    )
    assert history[-1].training_loss < history[0].training_loss

    export(surrogate, tmp_path / "surrogate.onnx", {})
    np.testing.assert_allclose(
        run_onnx(tmp_path / "surrogate.onnx", momenta), evaluate_surrogate(surrogate, momenta), rtol=1e-4
    )
    rng = np.random.default_rng(0)
    extreme_momenta = rng.normal(size=(len(momenta), 4, 4096)) * 10 ** rng.uniform(
        -30, 30, (len(momenta), 1, 4096)
    )
    extreme_momenta[..., 0] = 0
    for values in (
        evaluate_surrogate(surrogate, extreme_momenta),
        run_onnx(tmp_path / "surrogate.onnx", extreme_momenta),
    ):
        assert (values > 0).all() and np.isfinite(values).all()
