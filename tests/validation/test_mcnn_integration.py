"""MCNN in `integrate`."""

from jaxdip.sampling.integrate import integrate
from jaxdip.sampling.options import McnnOptions
from tests.sampling.test_integrate import SHORT_VEGAS, evaluate_ridge


def test_mcnn_is_more_efficient_than_vegas_and_passes_its_checks():
    options = McnnOptions(hidden=(8,), points=100_000, vegas=SHORT_VEGAS)
    result = integrate(evaluate_ridge, dim=2, sampler=options, seed=2, precision=5e-3)
    assert abs(result.value - 1) < 4 * result.error
    assert result.efficiency > 0.56
    assert result.checks.passed
