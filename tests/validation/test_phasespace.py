"""The checks of tests/phasespace/test_phasespace.py on every kind of process and cut, and the maps' gradients."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdip.models.parameters import ModelPoint
from tests.phasespace.test_phasespace import JETS, PhaseSpaceCase
from tests.phasespace.test_rambo import quick_jit

Z = {"dilepton_mass": [20.0, np.inf]}
CASES = {
    "u u~ > e- e+": (100.0, Z | {"lepton_pt": 15.0, "lepton_eta": 1.5}),
    "u g > e+ ve d": (150.0, {"jet_pt": 10.0, "missing_pt": 15.0, "ht": [120.0, 200.0]}),
    "u g > e- e+ u g": (120.0, JETS | Z | {"jet_y": 1.5, "boson_pt": [10.0, 70.0]}),
    "g g > z g d d~": (200.0, {"jet_kt": 15.0, "jet_kt_radius": 0.6, "ht": [200.0, 300.0]}),
    "g g > g g g g": (150.0, {"jet_pt": [40.0, 25.0, 10.0], "jet_dr": 0.4}),
    "u u~ > t t~ g d d~": (500.0, JETS),
    "u u~ > e- e+ mu- mu+": (150.0, Z),
    "u g > a a u": (100.0, {"jet_pt": 10.0, "photon_pt": 15.0, "photon_eta": 2.0, "photon_dr": 0.4}),
    "e+ e- > t t~ g": (250.0, {"jet_pt": 5.0}),
    "e+ e- > e+ e- a": (100.0, Z | {"lepton_eta": 2.0, "photon_pt": 5.0, "photon_dr": 0.2}),
    "e+ e- > e+ e- mu+ mu-": (100.0, Z | {"lepton_pt": 5.0}),
    "e+ e- > ve ve~ a a": (100.0, {"photon_pt": 5.0}),
    "e+ e- > u u~ g g g": (50.0, {"jet_kt": 4.0}),
    "h > e+ e- e+ e-": (60.0, {}),
    "t > b e+ ve": (90.0, {}),
    "g g > b b~ h": (150.0, {"jet_y": 2.0, "ht": [150.0, 250.0]}, "sm"),
    "g g > w+ w- b b~": (300.0, {"jet_pt": [30.0, 5.0], "jet_dr": 0.4, "boson_pt": [20.0, 150.0]}),
    "u u~ > e+ e- b b~": (100.0, Z | JETS, "sm", " QED<=4"),
    "u b > d b w+ z": (300.0, JETS | {"jet_y": 2.0, "ht": [250.0, 500.0]}, "sm", " QCD=0"),
    "e+ e- > b b~ g": (10.0, {"durham_y": 0.05, "jet_pt": 0.5}, "sm"),
    "ta+ ta- > ta+ ta- a": (6.0, {"dilepton_mass": [4.0, 8.0], "lepton_eta": 1.0}, "sm"),
    "h > g g g": (60.0, {"durham_y": 0.02}, "heft"),
}


@cache
def get_case(process):
    return PhaseSpaceCase(process, *CASES[process])


@pytest.mark.parametrize("process", CASES)
def test_coverage_inverse_and_jacobian(process):
    get_case(process).check_inverse_and_jacobian()


@pytest.mark.parametrize("process", CASES)
def test_fractions_and_integral(process):
    get_case(process).check_fractions()
    assert get_case(process).check_integral() < 0.5


@pytest.mark.parametrize("process", CASES)
def test_gradients_are_finite_and_match_differences(process):
    space, rng, n = get_case(process).symmetric, np.random.default_rng(3), 2000
    u, index = rng.random((space.dim, n)), rng.integers(space.channels, size=n, dtype=np.int32)

    @quick_jit
    @jax.value_and_grad
    def sum_bounded_weights(parameters):
        point = space(u, index, *parameters)
        valid = point.weight > 0
        # A bounded function, so that no single point dominates, and one that vanishes with the channel's fraction.
        scaled_weight = point.weight / scale
        return jnp.sum(
            scaled_weight / (1 + scaled_weight) * jnp.where(valid, jnp.cos(point.momenta[-1, 0] / 100), 0.0)
        )

    model = get_case(process).model
    if isinstance(model, ModelPoint):
        model = ModelPoint(model.model, model.model.parameters)
    parameters = jax.tree.map(np.float64, (model, get_case(process).cuts))
    scale = get_case(process).reference[1].mean()
    _, gradient = sum_bounded_weights(parameters)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    step = jax.tree.map(lambda leaf: 1e-8 * np.where(np.isfinite(leaf), leaf, 0) * rng.normal(), parameters)
    up, down = (
        sum_bounded_weights(jax.tree.map(lambda a, b, s=sign: a + s * b, parameters, step))[0]
        for sign in (1, -1)
    )
    predicted = sum(np.sum(g * s) for g, s in zip(*map(jax.tree.leaves, (gradient, step)), strict=True))
    assert float(up - down) / 2 == pytest.approx(float(predicted), rel=1e-3, abs=1e-11)
