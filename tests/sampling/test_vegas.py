"""The VEGAS map, its inverse and its adaptation."""

import jax
import numpy as np
import pytest

from jaxdip.errors import SamplingError
from jaxdip.sampling.refine import compute_quantiles
from jaxdip.sampling.vegas import Vegas
from jaxdip.unweighting.maxima import WeightStatistics
from jaxdip.unweighting.trials import draw_batch

KEY, POINT_COUNT = jax.random.key(1), 16384
ACTIVE = [True, False, True, True, False]
EXPECTED_INTEGRALS = np.array([1.0, 0.0, -0.2, 1e-3, 0.0])  # of each index


def compute_weights(batch):
    """A peak on axis 0 that moves with the index, a cut on axis 1, and a flat axis 2."""
    u, index = np.asarray(batch.u), np.asarray(batch.index)
    centre, width = 0.2 + 0.1 * index, 1e-3
    norm = (np.arctan((1 - centre) / width) + np.arctan(centre / width)) / width
    return (
        EXPECTED_INTEGRALS[index]
        * 2
        * (u[1] > 0.5)
        / ((u[0] - centre) ** 2 + width**2)
        / norm
        / batch.density
    )


@pytest.fixture(scope="module")
def vegas():
    vegas = Vegas.uniform(3, 5, active=ACTIVE)
    for step in range(20):
        batch = draw_batch(vegas, KEY, step, POINT_COUNT)
        vegas = vegas.adapt(batch, compute_weights(batch))
    return vegas


def test_uniform_sampler_is_flat():
    batch = draw_batch(Vegas.uniform(3, 5, active=ACTIVE), KEY, 0, POINT_COUNT)
    assert (batch.u.dtype, batch.index.dtype) == (np.float64, np.int32)
    np.testing.assert_allclose(batch.density, 1 / 3, rtol=1e-11)
    assert set(np.asarray(batch.index)) == {0, 2, 3}


def test_map_matches_interpolation(vegas):
    rng = np.random.default_rng(0)
    r, index = rng.random((3, 200)), rng.integers(5, size=200, dtype=np.int32)
    r[:, :2] = 1e-16, 1 - 1e-16
    u, density = map(np.asarray, jax.jit(Vegas.forward)(vegas, r, index))
    assert u.min() > 0 and u.max() < 1
    quantiles, edges = compute_quantiles(vegas.bins), np.asarray(vegas.edges)
    for k in range(200):
        grid, bin_indices = edges[index[k]], np.searchsorted(quantiles, r[:, k]) - 1
        expected = [np.interp(x, quantiles, axis) for x, axis in zip(r[:, k], grid, strict=True)]
        np.testing.assert_allclose(u[:, k], expected, atol=1e-14)
        assert density[k] == pytest.approx(
            np.prod(np.diff(quantiles)[bin_indices] / np.diff(grid)[range(3), bin_indices])
        )
    round_trip, inverse_density = jax.jit(Vegas.inverse)(vegas, u, index)
    np.testing.assert_allclose(round_trip, r, atol=1e-11)
    np.testing.assert_allclose(inverse_density, density, rtol=1e-12)


def test_adaptation_finds_each_peak_and_keeps_the_integral(vegas):
    batch = draw_batch(vegas, KEY, 99, POINT_COUNT)
    w, index = np.asarray(compute_weights(batch)), np.asarray(batch.index)
    assert WeightStatistics().add_batch(w).efficiency > 0.1  # the uniform sampler has 0.0006
    for i in (0, 2, 3):
        statistics = WeightStatistics().add_batch(w * (index == i))
        assert abs(statistics.mean - EXPECTED_INTEGRALS[i]) < 4 * statistics.error
        # Even index 3, which gets about 100 points in each step, has adapted to its peak.
        assert statistics.effective_size > 0.5 * np.count_nonzero(index == i)
    np.testing.assert_allclose(jax.jit(Vegas.density)(vegas, batch.u, batch.index), batch.density, rtol=1e-12)


def test_active_indices_keep_a_positive_density_and_flat_axes_stay_flat(vegas):
    probabilities = np.asarray(vegas.probabilities)
    assert np.array_equal(probabilities > 0.005, ACTIVE) and np.array_equal(probabilities > 0, ACTIVE)
    assert probabilities[2] / probabilities[0] == pytest.approx(0.2, rel=0.1)
    assert np.all(np.diff(vegas.edges) > 0)
    assert np.abs(np.asarray(vegas.edges)[0, 2] - compute_quantiles(vegas.bins)).max() < 0.01


def test_outliers_and_nan_leave_a_usable_grid(vegas):
    batch = draw_batch(vegas, KEY, 100, POINT_COUNT)
    w = np.array(compute_weights(batch))
    w[:3] = 1e200, np.nan, -np.inf
    adapted_batch = draw_batch(vegas.adapt(batch, w), KEY, 101, POINT_COUNT)
    assert WeightStatistics().add_batch(compute_weights(adapted_batch)).effective_size > 0.3 * POINT_COUNT
    assert vegas.adapt(batch, np.zeros(POINT_COUNT)) is vegas


@pytest.mark.parametrize("arguments", [(0,), (2, 1, 7), (2, 2, 8, [False, False]), (2, 2, 8, [True])])
def test_invalid_shapes_raise(arguments):
    with pytest.raises(SamplingError):
        Vegas.uniform(*arguments)
