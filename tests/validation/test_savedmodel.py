"""Export through jax2tf. It needs a separate environment: pip install ".[savedmodel]" pytest"""

import json

import numpy as np
import pytest

import jaxdip
from tests import references

tf = pytest.importorskip("tensorflow")
FORMAT_1_DIRECTORY = references.DATA_DIRECTORY / "format_1"


def test_savedmodel_matches_the_recorded_predictions(tmp_path):
    jaxdip.export(FORMAT_1_DIRECTORY / "surrogate", tmp_path / "surrogate.savedmodel")
    model = tf.saved_model.load(str(tmp_path / "surrogate.savedmodel"))
    momenta, expected = (
        np.load(FORMAT_1_DIRECTORY / "training.npz")["momenta"],
        json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text()),
    )
    for batch_size in (1, 5):
        np.testing.assert_allclose(
            model.m2(momenta[:batch_size]), expected["surrogate"][:batch_size], rtol=1e-4
        )
