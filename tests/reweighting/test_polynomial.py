"""The weight polynomial against direct reweighting, and the requests that it refuses."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxdip
from jaxdip.models.parameters import ModelPoint
from jaxdip.reweighting.degrees import build_degree_function
from tests.models.ufo_files import TOY
from tests.reweighting.samples import build_flat_events, compute_direct_weights

SETTINGS = {"model.name": str(TOY), "model.parameters.ctG": 0.4}
NAMES = ["ctG", "ctu"]


@pytest.fixture(scope="module")
def events():
    return build_flat_events("u u~ > t t~ NP<=1", SETTINGS)


def test_polynomial_equals_direct_reweighting(events):
    polynomial = jaxdip.compute_weight_polynomial(events, NAMES)
    values = np.random.default_rng(0).normal(0, 3, (4, 2))
    expected = compute_direct_weights(events, NAMES, values)
    quadratic = np.einsum("nij,pi,pj->pn", polynomial.quadratic, values, values)
    np.testing.assert_allclose(
        polynomial.constant + values @ polynomial.linear.T + quadratic, expected, rtol=1e-12
    )
    np.testing.assert_array_equal(polynomial.quadratic, polynomial.quadratic.swapaxes(1, 2))
    np.testing.assert_allclose(jax.jit(lambda each: each(values))(polynomial), expected, rtol=1e-12)
    np.testing.assert_allclose(polynomial([0.4, 0]), events.weights, rtol=1e-12)


def test_polynomial_is_written_to_a_file(events, tmp_path):
    jaxdip.write_events(tmp_path / "events.lhe", events)
    settings = {"variations.polynomial": "ctG, ctu"}
    summary = jaxdip.reweight_file(tmp_path / "events.lhe", tmp_path / "terms.lhe", settings=settings)
    assert summary["weights"][::4] == ["polynomial:1", "polynomial:ctG*ctu"]
    stored = jaxdip.WeightPolynomial.from_variations(jaxdip.read_events(tmp_path / "terms.lhe"))
    expected = jaxdip.compute_weight_polynomial(events, NAMES)
    np.testing.assert_allclose(stored([1, 2]), expected([1, 2]), rtol=1e-7)
    with pytest.raises(jaxdip.CardError, match="already has a weight"):
        jaxdip.reweight_file(tmp_path / "terms.lhe", tmp_path / "twice.lhe", settings=settings)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["ctG", "Lambda"], "not quadratic in .*Lambda"),
        (["ctg", "ctG"], "differ only in case"),
        (["ctG", "ctG"], "not distinct"),
        (["ctX"], "no parameter 'ctX'"),
        (["MT"], "moves the mass of the external t"),
        (["aS"], "runs with the scale"),
        ([], "from 1 to"),
    ],
)
def test_invalid_variables_are_refused(events, names, message):
    with pytest.raises(jaxdip.CardError, match=message):
        jaxdip.compute_weight_polynomial(events, names)


def test_events_without_a_card_are_refused(events):
    with pytest.raises(jaxdip.CardError, match="assign_process"):
        jaxdip.compute_weight_polynomial(replace(events, info=replace(events.info, card="")), NAMES)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("complex(0, 1)*ctG*MT/Lambda**2", 1),
        ("(1 + ctG)**3 - re(ctG)", 3),
        ("ctG*ctG*ctu + MT", 0),  # ctu is 0
        ("ctu*cmath.sqrt(ctG)", -np.inf),
        ("cmath.sqrt(1 + ctG)", np.inf),
        ("MT/(1 + ctG)", np.inf),
        ("MT if ctG > 0 else 0", np.inf),
        ("WT*cmath.pi", np.inf),
    ],
)
def test_degree_of_an_expression(expression, expected):
    origin = ModelPoint(jaxdip.load_model(TOY))
    assert build_degree_function(origin, ["ctG"], ["WT"])(expression) == expected
