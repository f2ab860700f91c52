"""`integrate` with each sampler: results, status messages and argument validation."""

import inspect

import jax.numpy as jnp
import numpy as np
import pytest

from jaxdip.errors import SamplingError
from jaxdip.sampling.integrate import integrate
from jaxdip.sampling.options import FlowOptions, VegasOptions

SHORT_VEGAS = VegasOptions(points=200_000)


def evaluate_signed(u):
    return (3 * u[:, 0] ** 2 - 0.75) * 2 * u[:, 1]  # integrates to 1/2 for u0 > 1/2, and to -1/4 below


def evaluate_ridge(u):
    return 1 + jnp.cos(jnp.pi * u[:, 0]) * jnp.cos(jnp.pi * u[:, 1])


def test_signed_integrand():
    result = integrate(evaluate_signed, dim=2, seed=1, precision=5e-3)
    assert result.status == "ok"
    assert abs(result.value - 0.25) < 4 * result.error <= 4 * 5e-3 * result.value
    assert result.efficiency > 0.7
    assert result.negative_fraction == pytest.approx(1 / 3, abs=0.01)
    assert result.effective_points / result.points == pytest.approx(1 / 9, rel=0.1)
    events = result.unweighted(5000, seed=1)
    assert abs(np.mean(events.weights < 0) - 1 / 3) < 4 * np.sqrt(2 / 9 / 5000)
    repeated = integrate(evaluate_signed, dim=2, sampler=result.sampler, seed=1, precision=5e-3)
    assert (repeated.value, repeated.error) == (result.value, result.error)


def test_flow_with_an_index_is_more_efficient_than_vegas():
    vegas = VegasOptions(bins=64, points=50_000)
    options = FlowOptions(bins=4, hidden=(16,), defensive=8, points=200_000, vegas=vegas)
    result = integrate(lambda u, index: index * evaluate_ridge(u), dim=3, indices=3, sampler=options, seed=2)
    assert abs(result.value - 3) < 4 * result.error
    assert result.efficiency > 0.56  # no VEGAS grid exceeds 0.51


def test_numpy_function_with_small_support():
    def evaluate_disc(u):
        u -= 0.3
        values = np.zeros(len(u))
        values[np.hypot(*u.T) < 0.01] = 1
        return values

    result = integrate(evaluate_disc, dim=2, sampler=SHORT_VEGAS, seed=3, precision=5e-3)
    assert abs(result.value - np.pi * 1e-4) < 4 * result.error
    assert result.efficiency > 0.05


def test_nan_is_counted_and_reported():
    with pytest.warns(RuntimeWarning, match="NaN or infinite"):
        result = integrate(lambda u: jnp.sqrt(u[:, 0] - 0.75), dim=2, sampler=SHORT_VEGAS, seed=4)
    assert result.non_finite > 0 and "Return 0" in result.status
    assert abs(result.value - 1 / 12) < 4 * result.error


@pytest.mark.parametrize(
    ("f", "remedy"),
    [(lambda u: 0 * u[:, 0], "Map its support"), (lambda u: u[:, 0] - 0.5, "Raise max_points")],
)
def test_status_names_the_remedy(f, remedy):
    with pytest.warns(RuntimeWarning, match=remedy):
        result = integrate(f, dim=2, sampler=SHORT_VEGAS, seed=5, max_points=50_000)
    assert abs(result.value) <= 4 * result.error


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sampler": "flwo"}, "Did you mean 'flow'"),
        ({"dim": 0}, "`dim` must be"),
        ({"precision": 0}, "precision"),
        ({"f": 3}, "must be a function"),
        ({"f": lambda u: u.sum()}, "must map points"),
        ({"f": lambda u: 1j * u[:, 0]}, "real values"),
    ],
)
def test_invalid_arguments_raise_a_specific_error(overrides, message):
    with pytest.raises(SamplingError, match=message):
        # Unwrapping bypasses the run-time type checker, which would raise before the validation under test.
        inspect.unwrap(integrate)(**{"f": evaluate_signed, "dim": 2, "seed": 1, **overrides})


@pytest.mark.parametrize(
    ("name", "value"), [("loss", "mse"), ("transform", "cubic"), ("bins", 0), ("rate", -1)]
)
def test_invalid_options_are_named(name, value):
    with pytest.raises(SamplingError, match=name):
        FlowOptions(**{name: value})
