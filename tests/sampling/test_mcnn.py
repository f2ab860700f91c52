"""The density of the MCNN map, and its checks for folds and holes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdip.errors import SamplingError
from jaxdip.sampling import mcnn
from jaxdip.sampling.network import Network
from jaxdip.sampling.vegas import Vegas
from jaxdip.sampling.warped import WarpedSampler, draw_with_latents

KEY = jax.random.key(1)


def build_sampler(hidden_weights, output_weights, shift=0.0):
    """Return a two-dimensional MCNN sampler with one hidden layer and the given weights."""
    arrays = [
        jnp.array(array, np.float32)
        for array in (hidden_weights, output_weights, [[0.0], [0.0]], [[shift], [0.0]])
    ]
    return WarpedSampler.from_base(
        Vegas.uniform(2), mcnn.McnnMap(Network(tuple(arrays[:2]), tuple(arrays[2:])), 4.0)
    )


def run_checks(sampler):
    return mcnn.check_bijection(sampler, lambda batch: 1 / batch.density, KEY, batch_count=1)


BIJECTION = build_sampler([[1, 0.5], [-0.3, 1]], [[0.2, 0.1], [0.1, -0.1]])


def test_soft_clipping_and_smoothed_cuts():
    x = jnp.linspace(-0.5, 1.5, 21)
    expected = np.log((1 + np.exp(10 * x)) / (1 + np.exp(10 * (x - 1)))) / 10
    np.testing.assert_allclose(mcnn.apply_soft_clip(x, 10.0), expected, rtol=1e-12)
    np.testing.assert_allclose(mcnn.smooth_cut(np.array([0.0, 1.0, 2.0, 5.0]), 2.0), [0, 2.0**-8, 1, 1])


def test_density_is_the_inverse_jacobian():
    z, one_hot = np.random.default_rng(0).uniform(0.01, 0.99, (2, 50)), jnp.ones((1, 50), np.float32)
    map_forward = jax.jit(lambda z: BIJECTION.warp.map_forward(z, one_hot))
    columns = [map_forward(z + h)[0] - map_forward(z - h)[0] for h in 1e-6 * np.eye(2)[..., None]]
    np.testing.assert_allclose(np.linalg.det(np.array(columns).T / 2e-6) * map_forward(z)[1], 1, rtol=1e-7)


def test_bijection_passes_the_checks():
    assert run_checks(BIJECTION) == (0, 0)
    batch = draw_with_latents(BIJECTION, KEY, 0)[0]
    np.testing.assert_allclose(
        jax.jit(WarpedSampler.density)(BIJECTION, batch.u, batch.index), batch.density, rtol=1e-7
    )


def test_folded_map_fails_the_checks():
    checks = run_checks(build_sampler([[3, 0], [0, 1]], [[-0.4, 0], [0, 0]]))
    assert checks.folded > 0.05
    with pytest.raises(SamplingError, match="not a bijection"):
        checks.raise_if_failed()


def test_map_with_a_hole_fails_the_checks():
    checks = run_checks(build_sampler(np.eye(2), np.zeros((2, 2)), shift=2.0))
    assert checks.folded == 0 and checks.uncovered > 0.1
    assert not checks.passed
