"""Set-up with an |M|² that changes sign or vanishes."""

from types import SimpleNamespace

import pytest

from jaxdip.config.card import read_card
from jaxdip.config.run_config import resolve_config
from jaxdip.training.calibration import compute_target_error
from jaxdip.training.setup import build_untrained_evaluators
from jaxdip.training.vanishing import is_m2_zero


def test_interference_of_identical_quarks_does_not_vanish():
    (evaluator,) = build_untrained_evaluators(resolve_config(read_card("u u > u u QCD^2==2")), None, 1, False)
    assert not is_m2_zero(evaluator)


@pytest.mark.parametrize(("cross_section", "expected"), [(-8.0, 0.08), (1e-9, 0.02)])
def test_target_error_is_bounded_below_if_weights_cancel(cross_section, expected):
    evaluator = SimpleNamespace(tape_amplitude=SimpleNamespace(is_indefinite=True))
    calibration = SimpleNamespace(cross_section=cross_section, unit_weight=10.0)
    assert compute_target_error([evaluator], [calibration], 0.01) == pytest.approx(expected)
