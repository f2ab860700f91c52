"""Reduced maxima, the accept-reject and compaction kernels, and the two stages built from them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdip.errors import SamplingError
from jaxdip.unweighting.kernels import append_selected, compute_acceptance_factors
from jaxdip.unweighting.maxima import WeightStatistics, compute_gain_factor, compute_reduced_maximum
from jaxdip.unweighting.two_stage import Stage1, TrialBatch, accept_stage2

KEY = jax.random.key(0)


def compute_maximum_by_definition(values, weights, overweight_share):
    values, weights = np.abs(values), np.abs(weights)
    return min(value for value in values if weights[values > value].sum() <= overweight_share * weights.sum())


@pytest.mark.parametrize("overweight_share", [0.0, 1e-3, 0.05, 0.3])
def test_reduced_maximum_matches_its_definition(overweight_share):
    rng = np.random.default_rng(1)
    values = np.round(rng.standard_t(3, 3000), 2)  # includes negative values, zeros and ties
    for weights in (values, values * rng.random(3000)):
        expected = compute_maximum_by_definition(values, weights, overweight_share)
        assert WeightStatistics(overweight_share).add_batch(values, weights).maximum == expected
        if overweight_share == 1e-3:
            assert compute_reduced_maximum(values, weights) == expected


def test_streaming_statistics_are_exact_with_bounded_memory():
    rng = np.random.default_rng(2)
    weights = rng.lognormal(0, 1, (200, 5000)) * rng.choice([-1, 1, 1, 1], (200, 5000))
    weights[3, 7] = 500.0
    statistics = WeightStatistics()
    for batch in weights:
        statistics = statistics.add_batch(batch)
    descending = np.sort(np.abs(weights).ravel())[::-1]
    assert statistics.maximum == descending[np.argmax(np.cumsum(descending) > 1e-3 * descending.sum())]
    assert statistics.tail_values.size < 6000
    assert statistics.mean == pytest.approx(weights.mean())
    assert statistics.error == pytest.approx(weights.std(ddof=1) / 1000)
    assert statistics.efficiency == pytest.approx(descending.mean() / statistics.maximum)
    assert statistics.effective_size == pytest.approx(weights.sum() ** 2 / np.square(weights).sum())
    assert statistics.negative_fraction == pytest.approx(-weights[weights < 0].sum() / descending.sum())


def test_non_finite_weights_are_counted_or_rejected():
    weights = [1.0, np.nan, 2.0, -np.inf]
    statistics = WeightStatistics().add_batch(weights)
    assert (statistics.trial_count, statistics.non_finite_count, statistics.weight_sum) == (4, 2, 3.0)
    with pytest.raises(SamplingError, match="2 of 4"):
        compute_reduced_maximum(weights)
    assert compute_reduced_maximum([]) == compute_reduced_maximum([0.0, 0.0]) == 0.0


def test_gain_factor_matches_equation_13():
    t_exact, t_phase_space, t_surrogate = 3000.0, 1.0, 0.3
    full, stage1, stage2 = 0.014, 0.011, 0.69
    denominator = (t_surrogate + t_phase_space) * full / (stage1 * stage2) + t_exact * full / stage2
    assert compute_gain_factor(
        t_exact=t_exact,
        t_phase_space=t_phase_space,
        t_surrogate=t_surrogate,
        efficiency_full=full,
        efficiency_stage1=stage1,
        efficiency_stage2=stage2,
    ) == pytest.approx((t_exact + t_phase_space) / denominator)


def test_acceptance_factor_is_unbiased():
    values, n = np.array([0.0, 0.2, -1.0, 2.0, -5.0, np.nan, np.inf]), 20_000
    factors = np.asarray(compute_acceptance_factors(KEY, jnp.repeat(values, n), 2.0)).reshape(-1, n)
    assert [set(row) for row in factors] == [{0}, {0, 1}, {0, -1}, {1}, {-2.5}, {0}, {0}]
    assert np.all(np.abs(factors.mean(1) - values / 2)[:5] <= 4 * factors.std(1)[:5] / np.sqrt(n))


@pytest.mark.parametrize("n", [10, 200])
def test_compaction_appends_every_survivor_in_order(n):
    rng = np.random.default_rng(3)
    initial_count = 3 * n
    append = jax.jit(append_selected)  # an outer jit, so that the buffer is not donated
    for survival_rate in (0.0, 0.02, 0.7, 1.0):
        buffer = {"p": rng.random((2, 3, initial_count + n)), "i": rng.integers(99, size=initial_count + n)}
        points = {"p": rng.random((2, 3, n)), "i": rng.integers(99, size=n)}
        mask = rng.random(n) < survival_rate
        actual, count = append(buffer, jnp.int32(initial_count), points, mask)
        assert count == initial_count + mask.sum()
        for name in buffer:
            expected = np.concatenate([buffer[name][..., :initial_count], points[name][..., mask]], -1)
            np.testing.assert_array_equal(np.asarray(actual[name])[..., : int(count)], expected)


def test_stage1_fills_batches_and_counts_every_trial():
    # Each finite, non-zero weight is at least w_max in magnitude, so acceptance is deterministic.
    weights = np.random.default_rng(4).choice([0.0, np.nan, 2.0, -5.0], 160)
    batches = [
        TrialBatch(indices, weights[indices], weights[indices], KEY, (counter,))
        for counter, indices in enumerate(np.arange(160).reshape(5, 32))
    ]
    stage1 = Stage1(2.0, 12)
    survivor_batches, counts = zip(*stage1.iter_survivors(batches), strict=True)
    expected = np.flatnonzero(np.abs(weights) >= 2)
    assert counts == (*[12] * (expected.size // 12), expected.size % 12)
    indices, factors, running_counts = (
        np.concatenate(column, -1)[..., : expected.size] for column in zip(*survivor_batches, strict=True)
    )
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(factors, np.abs(weights[expected]) / 2)
    expected_counts = np.cumsum([np.ones(160), weights != 0, np.isnan(weights)], 1)
    np.testing.assert_array_equal(running_counts, expected_counts[:, expected])
    np.testing.assert_array_equal(stage1.total_counts, expected_counts[:, -1:])


def test_stage1_raises_after_max_rejections():
    batch = TrialBatch(np.arange(32), np.zeros(32), np.zeros(32), KEY, (0,))
    with pytest.raises(SamplingError, match="rejected 64 consecutive trials"):
        list(Stage1(2.0, 12, max_rejections=64).iter_survivors([batch] * 3))


def test_stage2_takes_the_sign_of_the_exact_weight():
    exact, estimate = np.array([6.0, 6.0, -6.0, -6.0, np.nan]), np.array([1.0, -1.0, 3.0, -3.0, 1.0])
    np.testing.assert_array_equal(accept_stage2(KEY, (), exact, estimate, 2.0), [3, 3, -1, -1, 0])


def test_extrapolated_efficiency_anticipates_a_long_tail():
    rng = np.random.default_rng(0)
    long_tailed = 1 + rng.pareto(4.0, 2_000_000)
    small, large = (WeightStatistics().add_batch(each) for each in (long_tailed[:500], long_tailed))
    assert small.robust_efficiency > 2 * large.robust_efficiency
    assert small.extrapolated_efficiency == pytest.approx(large.robust_efficiency, rel=0.5)
    assert large.extrapolated_efficiency == large.robust_efficiency
    flat = WeightStatistics().add_batch(rng.random(1000))
    assert flat.extrapolated_efficiency == pytest.approx(0.5, rel=0.1)
