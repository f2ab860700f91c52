"""Events with sampled colours agree with those with summed colours."""

import numpy as np
import pytest

import jaxdip
from tests.amplitudes.test_colour_sampling import SAMPLED
from tests.comparisons import compute_shape_p_value
from tests.generation.test_generate import find_disagreements, weighted_reference  # noqa: F401 (a fixture)


def test_sampled_events_agree_with_summed_ones(top_pair_jet, weighted_reference, tmp_path):  # noqa: F811
    settings = SAMPLED | {"surrogate.model": "default"}
    jaxdip.prepare("g g > t t~ g", 1000, seed=1, settings=settings, output=tmp_path / "sampled")
    events, summed = (jaxdip.generate(each, 20_000, seed=2) for each in (tmp_path / "sampled", top_pair_jet))
    assert not find_disagreements(events, weighted_reference)
    assert events.summary["exact_evaluations"] < events.summary["trials"] / 4
    flows = [each.colours.reshape(len(each), -1) % 500 @ 5 ** np.arange(10) for each in (events, summed)]
    assert compute_shape_p_value(flows[0], events.weights, flows[1], summed.weights, bins=100) > 1e-4
    with pytest.raises(jaxdip.CardError, match="colour-summed"):
        jaxdip.export(tmp_path / "sampled", tmp_path / "surrogate.onnx")
