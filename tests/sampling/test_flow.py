"""Coupling layers, their transforms, the losses, and the training of a flow."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdip.sampling import training, transforms
from jaxdip.sampling.coupling import build_binary_masks
from jaxdip.sampling.flow import create_identity_flow, train_flow
from jaxdip.sampling.options import LOSSES, FlowOptions
from jaxdip.sampling.vegas import Vegas
from jaxdip.sampling.warped import WarpedSampler, draw_with_latents
from jaxdip.unweighting.maxima import WeightStatistics

KEY = jax.random.key(1)
BASE = Vegas.uniform(3, 3, active=[True, True, False])
OPTIONS = FlowOptions(bins=4, hidden=(16,), defensive=8)


def compute_weights(batch):
    """Diagonal ridges, which a VEGAS grid cannot learn, and which differ between the indices. The integral is 3/4."""
    u, is_first_index = np.asarray(batch.u), np.asarray(batch.index) == 0
    ridge = 1 + np.cos(2 * np.pi * np.where(is_first_index, u[0] - u[1], u[0] + u[2]))
    return np.where(is_first_index, 1, -0.25) * ridge / np.asarray(batch.density)


@pytest.fixture(scope="module")
def flow():
    return train_flow(BASE, compute_weights, KEY, 600_000, OPTIONS)


@pytest.mark.parametrize("dim", [2, 3, 4, 5, 12, 16, 17])
def test_masks_condition_every_coordinate_on_every_other(dim):
    masks = build_binary_masks(dim)
    assert masks.shape == (2 * math.ceil(math.log2(dim)), dim)
    assert np.all(masks.sum(0) == len(masks) // 2)
    for transformed, conditioning in itertools.permutations(range(dim), 2):
        assert np.any(masks[:, transformed] & ~masks[:, conditioning])


@pytest.mark.parametrize("name", transforms.TRANSFORMS)
def test_transforms_are_bijections_whose_slope_matches_autodiff(name):
    rng = np.random.default_rng(0)
    x = np.tile(np.linspace(1e-12, 1 - 1e-12, 400), (6, 1))
    raw = rng.normal(0, 1.5, (transforms.count_parameters(name, 4), 6, 1)).astype(np.float32).repeat(400, -1)
    raw[:, 0] = 0

    @jax.jit
    def apply_both_directions(raw, x):
        forward = jax.jvp(
            lambda x: transforms.apply_transform(name, raw, x, inverse=False), (x,), (jnp.ones_like(x),)
        )
        return *forward[0], forward[1][0], *transforms.apply_transform(name, raw, forward[0][0], inverse=True)

    y, slope, derivative, round_trip, inverse_slope = map(np.asarray, apply_both_directions(raw, x))
    np.testing.assert_allclose(y[0], x[0], atol=1e-7)
    assert np.all(np.diff(y) > 0) and y[:, 0].max() < 1e-5 and y[:, -1].min() > 1 - 1e-5
    np.testing.assert_allclose(round_trip, x, atol=1e-9)
    np.testing.assert_allclose(slope[:, 1:-1], derivative[:, 1:-1], rtol=1e-9)
    np.testing.assert_allclose(slope[:, 1:-1], inverse_slope[:, 1:-1], rtol=1e-9)


def test_quadratic_spline_integrates_a_piecewise_linear_density():
    raw = np.random.default_rng(1).normal(size=9)
    widths, heights = np.split(np.exp(raw / (1 + np.abs(raw) / 5)), [4])
    widths *= [1, 3, 3, 1]
    x = np.linspace(0, 1, 4001)
    density = np.interp(x, np.append(0, np.cumsum(widths)) / widths.sum(), heights)
    density = transforms.IDENTITY_FRACTION + (1 - transforms.IDENTITY_FRACTION) * density / np.trapezoid(
        density, x
    )
    compute_slope = jax.jit(lambda raw, x: transforms.apply_transform("quadratic", raw, x, inverse=False)[1])
    raw_parameters = np.tile(raw[:, None, None], x.size).astype(np.float32)
    np.testing.assert_allclose(compute_slope(raw_parameters, x[None])[0], density, 1e-4)


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("kl", lambda w: w * np.log(w)),
        ("chi2", lambda w: w**2),
        ("exponential", lambda w: w * np.log(w) ** 2 / 2),
        ("tail", lambda w: w**4 / 3),
        ("reverse_kl", lambda w: -np.log(w)),
    ],
)
def test_psi_gives_the_gradient_of_its_loss(name, loss):
    f = np.array([0.2, 0.3, 0.5])

    def compute_density(t):
        return np.array([0.4 + t, 0.35 - 3 * t, 0.25 + 2 * t])

    numerical = (
        compute_density(1e-6) @ loss(f / compute_density(1e-6))
        - compute_density(-1e-6) @ loss(f / compute_density(-1e-6))
    ) / 2e-6
    assert -LOSSES[name](f / compute_density(0), 4, np) @ [1, -3, 2] == pytest.approx(numerical, rel=5e-3)


def test_untrained_flow_is_the_identity():
    batch, z, _, _ = draw_with_latents(create_identity_flow(BASE, KEY, OPTIONS), KEY, 0)
    np.testing.assert_allclose(batch.u, z, atol=1e-6)
    np.testing.assert_allclose(batch.density, 0.5, rtol=1e-5)


def test_training_raises_the_efficiency_and_keeps_the_integral(flow):
    batches = [draw_with_latents(flow, jax.random.key(2), i)[0] for i in range(16)]
    statistics = WeightStatistics().add_batch(np.concatenate([compute_weights(batch) for batch in batches]))
    assert statistics.efficiency > 0.55  # the base grid has 0.31
    assert abs(statistics.mean - 0.75) < 4 * statistics.error
    assert flow.probabilities[0] > 0.7 and flow.probabilities[2] == 0


def test_density_matches_the_sampled_points(flow):
    batch, z, r, _ = draw_with_latents(flow, KEY, 0)
    bypassed = np.flatnonzero(np.all(np.asarray(z) == np.asarray(r), axis=0))
    assert bypassed.size == 512 and set(np.diff(bypassed)) == {8}
    assert np.all(batch.density > flow.probabilities[batch.index] / 8.0001)
    np.testing.assert_allclose(
        jax.jit(WarpedSampler.density)(flow, batch.u, batch.index), batch.density, rtol=1e-5
    )
    assert np.unique(batch.u).size == batch.u.size

    # The finite-difference Jacobian is independent of the analytic slopes of the layers.
    map_forward, one_hot = (
        jax.jit(lambda flow, z, one_hot: flow.warp.map_forward(z, one_hot)),
        flow.encode_index(batch.index),
    )
    offsets = 1e-4 * np.eye(3)[..., None]
    columns = [map_forward(flow, z + h, one_hot)[0] - map_forward(flow, z - h, one_hot)[0] for h in offsets]
    determinant = np.linalg.det(np.array(columns).T / 2e-4)
    assert np.median(np.abs(determinant * map_forward(flow, z, one_hot)[1] - 1)) < 3e-3
    assert np.abs(r - z).max() > 0.1


def test_flat_integrand_returns_the_base_without_recompiling(flow):
    cache_sizes = training._run_optimiser_steps._cache_size(), draw_with_latents._cache_size()
    assert train_flow(BASE, lambda batch: 1 / np.asarray(batch.density), KEY, 50_000, OPTIONS) is BASE
    assert (training._run_optimiser_steps._cache_size(), draw_with_latents._cache_size()) == cache_sizes
