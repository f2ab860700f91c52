"""`unweight` on a signed polynomial whose integral and marginals are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdip.errors import SamplingError
from jaxdip.sampling.vegas import Vegas
from jaxdip.unweighting.unweight import unweight

BIN_EDGES = np.linspace(0, 1, 11)
EXACT_INTEGRAL = 0.7


def sample_uniform(key, n):
    return np.random.default_rng(np.asarray(jax.random.key_data(key))).random((n, 2)), np.ones(n)


def compute_weight(u):
    return (3 * u[:, 0] ** 2 - 0.3) * 2 * u[:, 1]  # negative for u0 < 0.316


def compute_poor_estimate(u):
    """A surrogate that is 5 times too small for 0.5 < u0 < 0.7, and has the wrong sign for u0 > 0.8."""
    estimate = (3 * u[:, 0] ** 2 + 0.3) * 2 * u[:, 1]
    return estimate * np.where((u[:, 0] > 0.5) & (u[:, 0] < 0.7), 0.2, 1) * np.where(u[:, 0] > 0.8, -1, 1)


def compute_max_pull(events, weights=None):
    """Return the largest |pull| of the integral and of the histogram bins of both coordinates."""
    weights = events.weights if weights is None else weights
    weights = weights * events.w_max * events.x_max / events.trials
    pulls = [(weights.sum() - EXACT_INTEGRAL) / events.error]
    antiderivatives = BIN_EDGES**3 - 0.3 * BIN_EDGES, EXACT_INTEGRAL * BIN_EDGES**2
    for x, antiderivative in zip(events.points.T, antiderivatives, strict=True):
        sums, variances = (np.histogram(x, BIN_EDGES, weights=w)[0] for w in (weights, weights**2))
        pulls.extend((sums - np.diff(antiderivative)) / np.sqrt(variances))
    return np.abs(pulls).max()


@pytest.mark.parametrize("surrogate", [None, compute_poor_estimate])
def test_events_are_unbiased_with_few_overweights(surrogate):
    events = unweight(sample_uniform, compute_weight, 30_001, surrogate=surrogate, seed=1)
    assert events.points.shape == (30_001, 2)
    assert compute_max_pull(events) < 4
    assert abs(events.value - EXACT_INTEGRAL) < 4 * events.error
    assert events.overweight_share < 0.006
    np.testing.assert_array_equal(np.sign(events.weights), np.sign(compute_weight(events.points)))
    assert events.efficiency_stage1 * events.efficiency_stage2 == pytest.approx(30_001 / events.trials)


def test_low_maxima_are_unbiased_unless_overweights_are_clipped():
    events = unweight(
        sample_uniform, compute_weight, 30_000, surrogate=compute_poor_estimate, seed=2, share=0.2
    )
    assert events.overweight_share > 0.3
    assert compute_max_pull(events) < 4
    assert compute_max_pull(events, events.weights.clip(-1, 1)) > 10


def test_pulls_detect_a_skipped_second_stage(monkeypatch):
    monkeypatch.setattr(
        "jaxdip.unweighting.unweight.accept_stage2", lambda key, counters, exact, *_: np.sign(exact)
    )
    events = unweight(
        sample_uniform, compute_weight, 30_000, surrogate=compute_poor_estimate, seed=1, x_max=1.0
    )
    assert compute_max_pull(events) > 10


def test_exact_function_receives_only_full_batches_of_survivors():
    calls = []

    def record_exact(u):
        calls.append(np.asarray(u))
        return np.abs(compute_weight(u)) + 1e-3

    events = unweight(
        sample_uniform, record_exact, 5000, surrogate=compute_poor_estimate, seed=3, w_max=60.0, x_max=5.0
    )
    assert {u.shape for u in calls} == {(4096, 2)}
    # One extra call checks the surrogate's support.
    assert len(calls) == 1 + -(-events.exact_evaluations // 4096)
    assert events.exact_evaluations < 0.03 * events.trials


def test_trials_are_counted_up_to_the_last_event():
    batches = []

    def record_sample(key, n):
        batches.append(sample_uniform(key, n))
        return batches[-1]

    events = unweight(record_sample, compute_weight, 2000, seed=4, w_max=6.0)
    points = np.concatenate([points for points, _ in batches])
    np.testing.assert_array_equal(points[events.trials - 1], events.points[-1])


def test_equal_seeds_reproduce_events_and_different_seeds_share_none():
    def generate_points(n, seed):
        options = {"surrogate": compute_poor_estimate, "w_max": 6.0, "x_max": 5.0}
        return unweight(sample_uniform, compute_weight, n, seed=seed, **options).points

    np.testing.assert_array_equal(generate_points(3000, 5)[:100], generate_points(100, 5))
    assert np.unique(np.concatenate([generate_points(3000, 5), generate_points(3000, 6)])).size == 12_000


def test_sampler_with_a_discrete_index():
    events = unweight(Vegas.uniform(2, 2), lambda u, index: (1 + 2 * index) * jnp.ones(len(u)), 8000, seed=7)
    assert abs(events.value - 4) < 4 * events.error
    assert abs(events.index.mean() - 0.75) < 4 * np.sqrt(0.75 * 0.25 / 8000)


@pytest.mark.parametrize("surrogate", [None, lambda u: np.ones(len(u))])
def test_nan_weights_are_counted(surrogate):
    with pytest.warns(RuntimeWarning, match="NaN or infinite"):
        events = unweight(
            sample_uniform, lambda u: np.where(u[:, 0] < 0.25, np.nan, 1), 3000, surrogate=surrogate, seed=8
        )
    assert events.non_finite == events.trials - 3000 > 0
    assert events.points[:, 0].min() >= 0.25


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"n": 0}, "`n` must be"),
        ({"n": 2.5}, "`n` must be"),
        ({"w_max": -1.0}, "w_max"),
        ({"x_max": 1.0}, "needs a surrogate"),
        ({"share": 1.0}, "share"),
        ({"sampler": 2}, "must be a Sampler"),
        ({"weight": lambda u: u}, "must map points"),
        ({"weight": lambda u: 0 * u[:, 0]}, "were zero"),
        ({"surrogate": lambda u: np.maximum(u[:, 0] - 0.5, 0)}, "surrogate is zero"),
        ({"surrogate": compute_poor_estimate, "w_max": 6.0, "x_max": 1e30}, "Lower x_max"),
    ],
)
def test_invalid_arguments_raise_a_specific_error(overrides, message):
    with pytest.raises(SamplingError, match=message):
        unweight(**{"sampler": sample_uniform, "weight": compute_weight, "n": 10, "seed": 1, **overrides})
