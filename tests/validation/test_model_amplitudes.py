"""Every MadGraph amplitude. Public UFO models are read from JAXDIP_MODEL_PATH."""

import os

import numpy as np
import pytest

import jaxdip
from tests import references
from tests.amplitudes.test_models import REFERENCES


@pytest.mark.parametrize("name", REFERENCES)
def test_agrees_with_madgraph(name):
    reference = REFERENCES[name]
    if not name.startswith(("sm_", "heft_")) and "JAXDIP_MODEL_PATH" not in os.environ:
        pytest.skip("JAXDIP_MODEL_PATH is not set")
    amplitude = jaxdip.matrix_element(reference["process"], reference["model"], keep_widths=True)
    np.testing.assert_allclose(
        amplitude(reference["momenta"], reference["parameters"]), reference["m2"], rtol=1e-9
    )


@pytest.mark.parametrize("name", references.MATRIX_ELEMENTS)
def test_the_default_model_agrees_with_madgraph(name):
    process, momenta, expected, model = references.load_matrix_element(name)
    np.testing.assert_allclose(jaxdip.matrix_element(process)(momenta, model), expected, rtol=1e-9)
