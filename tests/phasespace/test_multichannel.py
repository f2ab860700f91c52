from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxdip.errors import CardError, ProcessError, SamplingError
from jaxdip.models.standard_model import StandardModel
from jaxdip.phasespace.multichannel import multichannel
from jaxdip.physics.cuts import Cuts
from tests.phasespace.test_rambo import quick_jit


def test_two_body_volume_and_its_mass_derivative():
    maps = multichannel("e+ e- > t t~", 250.0)
    u = np.random.default_rng(0).random((5, maps.dim))

    def compute_volume(model):
        return jax.vmap(replace(maps, model=model))(u)[1].mean()

    value, gradient = quick_jit(jax.value_and_grad(compute_volume))(StandardModel())
    beta = np.sqrt(1 - (173.4 / 250) ** 2)
    assert value == pytest.approx(beta / (8 * np.pi), rel=1e-5)
    assert gradient.top_mass == pytest.approx(-173.4 / (250**2 * beta * 8 * np.pi), rel=1e-5)
    assert np.isfinite(jax.tree.leaves(gradient)).all()


def test_single_boson_volume_equals_rapidity_range():
    maps = multichannel("u u~ > z", 500.0)
    momenta, weights = maps((np.arange(4000)[:, None] + 0.5) / 4000)
    assert momenta.shape == (4000, 3, 4)
    assert weights.mean() == pytest.approx(2 * np.pi / 1000**2 * np.log(1000**2 / 91.188**2), rel=1e-6)


def test_map_is_differentiable_in_pt_cut():
    maps = multichannel("u g > u g", 500.0, Cuts(jet_pt=100.0))

    def compute_pt2(cut):
        momenta, _ = replace(maps, cuts=Cuts(jet_pt=cut)).map(np.array([0.5, 1e-12, 0.5, 0.0]))
        return momenta[2, 1] ** 2 + momenta[2, 2] ** 2

    assert quick_jit(lambda cut: jax.jvp(compute_pt2, (cut,), (1.0,)))(30.0) == pytest.approx((900, 60))


def test_batches_of_points_and_channels_broadcast():
    maps = multichannel("h > e+ e- mu+ mu-")
    u, channels = np.random.default_rng(1).random((4, 1, maps.dim)), np.arange(maps.channels + 1)

    @quick_jit
    def evaluate_maps(u):
        momenta, jacobians = maps.map(u, channels)
        return momenta, jacobians, maps.density(momenta, channels), maps.share(momenta[:, :1], channels[:-1])

    momenta, jacobians, densities, shares = map(np.asarray, evaluate_maps(u))
    assert momenta.shape == (4, maps.channels + 1, 5, 4)
    assert np.isnan(jacobians[:, -1]).all()
    np.testing.assert_allclose((densities * jacobians)[:, :-1], 1, rtol=1e-7)
    np.testing.assert_allclose(shares.sum(1), 1, rtol=1e-12)


def test_invalid_input_raises():
    with pytest.raises(CardError, match="Did you mean 'jet_pt'"):
        multichannel("g g > g g", cuts={"jetpt": 20})
    with pytest.raises(CardError, match=r"\[low, high\]"):
        multichannel("g g > g g", cuts={"ht": 20})
    with pytest.raises(CardError, match="energy"):
        multichannel("g g > g g", -1.0)
    with pytest.raises(ProcessError, match="sum over subprocesses"):
        multichannel("p p > j j")
    with pytest.raises(ProcessError, match="hadron beams"):
        multichannel("e+ e- > z", 45.0)
    with pytest.raises(CardError, match="no default energy"):
        multichannel("e+ e- > z h")
    with pytest.raises(SamplingError, match="shape"):
        multichannel("g g > g g")(np.zeros((2, 3)))
    with pytest.raises(SamplingError, match="integer"):
        multichannel("g g > g g")(np.zeros(4), 0.5)
