"""Errors of sums over batches, and the choice of a cut's bandwidth, on densities with known values at the cut."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import cauchy

from jaxdip.studies.boundary_terms import compute_cut_terms, list_bandwidths
from jaxdip.studies.estimators.moments import accumulate_batches, select_bandwidth

BATCH_COUNTS, BATCH_SIZE, REPETITIONS = np.array([30]), 256, 100
BANDWIDTHS = list_bandwidths(0.01)


def compute_densities(margins):
    """A falling spectrum, and the same with a resonance like the Z's Jacobian peak, 13% above the cut."""
    smooth = 3 * jnp.exp(-3 * margins)
    return jnp.stack([smooth, smooth + 0.3 * cauchy.pdf(margins, 0.13, 0.014)], -1)


@pytest.fixture(scope="module")
def moments():
    def estimate_moments(key):
        def evaluate_batch(batch_index):
            margins = jax.random.exponential(jax.random.fold_in(key, batch_index), (BATCH_SIZE,)) / 3
            weights = compute_densities(margins) / compute_densities(margins)[:, :1]
            _, kernels = jax.jvp(lambda x: compute_cut_terms(margins[None] + x, BANDWIDTHS), (0.0,), (1.0,))
            return jnp.concatenate([jnp.zeros((1, 2)), kernels @ weights]) / (BATCH_SIZE * BATCH_COUNTS[0])

        return accumulate_batches(evaluate_batch, BATCH_COUNTS)

    return jax.lax.map(estimate_moments, jax.random.split(jax.random.key(1), REPETITIONS))


def test_selected_bandwidth_has_small_errors_and_unit_pulls(moments):
    expected = np.asarray(compute_densities(jnp.zeros(1)))
    values, errors = jax.device_get(jax.jit(jax.vmap(select_bandwidth))(moments))
    pulls = (values - expected) / errors
    np.testing.assert_array_less(np.abs(pulls.mean(0)), 4 / REPETITIONS**0.5)
    np.testing.assert_array_less(np.abs(pulls.std(0) - 1), 4 / (2 * REPETITIONS) ** 0.5)
    narrowest_errors = np.sqrt(moments.covariance[:, 1, 1])
    assert np.median(narrowest_errors[:, 0] / errors[:, 0]) > 4
    # The bandwidth that suits the smooth spectrum is biased by the resonance.
    wide_values, wide_errors = (
        np.asarray(moments.value)[:, -3],
        np.sqrt(np.asarray(moments.covariance)[:, -3, -3]),
    )
    assert abs(np.mean((wide_values - expected)[:, 1] / wide_errors[:, 1])) > 2


def test_error_of_a_ratio_includes_the_covariance():
    samples = np.random.default_rng(1).normal(10, 1, (12, 2)) @ [[1, 2], [0, 0.1]]
    sums = accumulate_batches(lambda index: jnp.asarray(samples)[index], np.array([4, 8]))
    value, error = sums.transform_rows(lambda rows: rows[1:] / rows[:1]).get_row(0)
    ratio = samples[:, 1].sum() / samples[:, 0].sum()
    residuals = np.split(samples @ [-ratio, 1] / samples[:, 0].sum(), [4])
    np.testing.assert_allclose([value, error**2], [ratio, sum(len(x) * x.var(ddof=1) for x in residuals)])
