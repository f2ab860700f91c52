"""Importance resampling is unbiased for any network, and a table of cells for any weights."""

import jax
import numpy as np

import jaxdip
from jaxdip.sampling.cells import CellSampler
from jaxdip.sampling.network import init_packed_mlp
from jaxdip.sampling.resampling import Resampler
from jaxdip.unweighting.maxima import WeightStatistics
from jaxdip.unweighting.trials import draw_batch
from tests.comparisons import compute_mean_and_error


def test_random_network_leaves_the_integral_unchanged():
    grid, parameters = (
        jaxdip.Vegas.uniform(5, indices=2),
        init_packed_mlp((12, 8, 1), np.random.default_rng(0)),
    )
    parameters["layer1"][0, -1] = -1
    resampler = Resampler(grid, parameters, 3)
    draws = jax.device_get(
        [draw_batch(resampler, jax.random.key(1), counter, 1024) for counter in range(200)]
    )
    assert np.unique([draw.u[0] for draw in draws]).size == 200 * 1024

    def compute_pull(select_points, get_density):
        means = [
            np.mean(((1 + draw.index) * np.prod(2 * draw.u, 0) / get_density(draw))[select_points])
            for draw in draws
        ]
        mean, error = compute_mean_and_error(np.array(means))
        return abs(mean - 3) / error

    assert compute_pull(slice(None), lambda draw: draw.density) < 4
    assert compute_pull(slice(64), lambda draw: draw.density) < 4
    assert compute_pull(slice(None), lambda draw: 0.5) > 4


def test_cell_table_is_unbiased_and_follows_a_correlation():
    grid, rng = jaxdip.Vegas.uniform(2, indices=3, active=[True, False, True]), np.random.default_rng(0)

    def evaluate_integrand(u, index):
        return (1 + index) * 3 * np.abs(u[0] - u[1])  # its integral is 4, and both marginals are almost flat

    r, index = rng.random((50_000, 2)), 2 * rng.integers(2, size=50_000)
    weights = evaluate_integrand(r.T, index)
    # The second table is fitted to weights that vanish in half of the hypercube.
    for fitted_weights, min_efficiency in ((weights, 0.85), (weights * (r[:, 0] < 0.5), 0.0)):
        sampler = CellSampler.from_weights(grid, r, index, fitted_weights)
        draw = jax.device_get(draw_batch(sampler, jax.random.key(1), 0, 100_000))
        assert set(draw.index.tolist()) == {0, 2}
        values = evaluate_integrand(draw.u, draw.index)
        statistics, biased = (WeightStatistics().add_batch(values / each) for each in (draw.density, 0.5))
        assert abs(statistics.mean - 4) < 4 * statistics.error
        assert abs(biased.mean - 4) > 4 * biased.error
        assert statistics.efficiency > min_efficiency
