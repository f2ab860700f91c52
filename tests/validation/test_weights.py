"""The weight polynomial and the weight function, for decay chains, widths, process lines and SMEFTsim."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdip
from examples import score_estimator
from tests.models.ufo_files import TOY
from tests.reweighting.samples import build_flat_events, compute_direct_weights

SMEFTSIM = "SMEFTsim_topU3l_MwScheme_UFO-massless"
TOY_SETTINGS = {"model.name": str(TOY), "model.parameters.ctG": 0.4}


def build_smeft_settings(**values):
    """Return the settings in which all Wilson coefficients but `values` are 0."""
    model = jaxdip.load_model(SMEFTSIM)
    zeros = {name: 0 for name in model.parameters if model.externals[name].block == "SMEFT"}
    return {"model.name": SMEFTSIM, "model.parameters": zeros | values}


def check_exact_polynomial(events, names):
    values = np.random.default_rng(0).normal(0, 1, (3, len(names)))
    polynomial = jaxdip.compute_weight_polynomial(events, names)
    np.testing.assert_allclose(polynomial(values), compute_direct_weights(events, names, values), rtol=1e-9)


def check_truncated_polynomial(events, names, step):
    """Compare with central differences of direct reweighting, along a random direction."""
    polynomial = jaxdip.compute_weight_polynomial(events, names, truncate=True)
    direction = np.random.default_rng(0).normal(size=len(names))
    lower, centre, upper = compute_direct_weights(events, names, step * np.outer([-1, 0, 1], direction))
    np.testing.assert_allclose(polynomial.constant, centre, rtol=1e-10)
    for actual, expected in [
        (polynomial.linear @ direction, (upper - lower) / (2 * step)),
        (polynomial.quadratic @ direction @ direction, (upper + lower - 2 * centre) / (2 * step**2)),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())


def test_sixteen_coefficients_of_top_pair_with_a_jet():
    names = "ctGRe cG cHG cQj11 cQj18 cQj31 cQj38 ctu1 ctu8 ctd1 ctd8 cQu1 cQu8 cQd8 ctj1 ctj8".split()  # noqa: SIM905
    settings = build_smeft_settings(ctGRe=0.3, ctWRe=0.5)
    check_exact_polynomial(build_flat_events("p p > t t~ j NP<=1 SMHLOOP=0", settings), names)


def test_double_insertions_are_quadratic_only_with_a_limit_on_the_squared_order():
    check_exact_polynomial(build_flat_events("g g > t t~ NP<=2 NP^2<=2", TOY_SETTINGS), ["ctG"])
    events = build_flat_events("g g > t t~ NP<=2", TOY_SETTINGS)
    with pytest.raises(jaxdip.CardError, match="not quadratic in ctG: they have terms of degree 4"):
        jaxdip.compute_weight_polynomial(events, ["ctu", "ctG"])
    check_truncated_polynomial(events, ["ctu", "ctG"], 1e-2)


def test_an_operator_in_two_decays_needs_truncation():
    process = "u u~ > t t~ NP<=1 SMHLOOP=0 / z a h, t > b w+ NP<=1, t~ > b~ w- NP<=1"
    events = build_flat_events(process, build_smeft_settings(ctWRe=0.2))
    check_exact_polynomial(events, ["ctGRe", "ctu8"])
    with pytest.raises(jaxdip.CardError, match="not quadratic in ctWRe"):
        jaxdip.compute_weight_polynomial(events, ["ctGRe", "ctWRe"])
    check_truncated_polynomial(events, ["ctGRe", "ctWRe"], 2e-3)


def test_an_automatic_width_is_expanded():
    settings = {"model.name": str(TOY), "model.parameters.WZp": "auto"}
    events = build_flat_events("u u~ > e- e+", settings, energy=1005.0)
    with pytest.raises(jaxdip.CardError, match="not quadratic in gVq: the automatic width WZp"):
        jaxdip.compute_weight_polynomial(events, ["gVq", "ctG"])
    check_truncated_polynomial(events, ["gVq", "gAe"], 1e-4)
    check_exact_polynomial(build_flat_events("u u~ > e- e+", {"model.name": str(TOY)}), ["gVq", "gAq"])


def test_a_width_is_expanded_around_its_linear_term():
    settings = build_smeft_settings(WT="auto")
    events = jaxdip.generate("u u~ > t t~ NP=0 QED=0, t > b w+ NP<=1", 20, seed=1, settings=settings)
    check_truncated_polynomial(events, ["ctWRe", "cHQ3"], 2e-3)


def test_flavour_factors_that_depend_on_a_variable():
    events = build_flat_events("p p > e+ ve", {"model.name": "sm-ckm"}, 20, 90.0)
    polynomial = jaxdip.compute_weight_polynomial(events, ["lamWS"], truncate=True)
    # |V_us|² = λ² and |V_ud|² = 1 - λ² + O(λ⁴). The entries of the third generation start at λ⁴.
    partons = np.sort(np.abs(events.pdg[:, :2]))
    is_suppressed = (partons == [2, 3]).all(1) | (partons == [1, 4]).all(1)
    expected = np.where(is_suppressed, 1 / 0.2253**2, -1 / (1 - 0.2253**2 / 2) ** 2) * (partons[:, 1] < 5)
    assert is_suppressed.any()
    np.testing.assert_allclose(polynomial.quadratic[:, 0, 0] / events.weights, expected, rtol=1e-10)


@pytest.mark.parametrize("numbers", [(1, 2), (1, 1)])
def test_lines_that_share_flavours_give_an_independent_cross_section(numbers):
    process = "u u~ > t t~ NP=0 @{}; u u~ > t t~ NP<=1 NP^2>0 @{}".format(*numbers)
    settings = TOY_SETTINGS | {"model.parameters.ctu": 0.2, "variations.polynomial": ["ctG", "ctu"]}
    events = jaxdip.generate(process, 5000, seed=1, settings=settings)
    weights = jaxdip.WeightPolynomial.from_variations(events)([1.0, 0.1])
    np.testing.assert_allclose(
        weights, compute_direct_weights(events, ["ctG", "ctu"], [[1.0, 0.1]])[0], rtol=1e-9
    )
    varied = TOY_SETTINGS | {"model.parameters.ctG": 1.0, "model.parameters.ctu": 0.1}
    expected = jaxdip.cross_section("u u~ > t t~ NP<=1", seed=2, settings=varied)
    error = np.linalg.norm([expected.error, events.error, weights.std() / np.sqrt(len(events))])
    print(weights.mean(), expected.value, error)
    assert abs(weights.mean() - expected.value) < 4 * error < abs(events.cross_section - expected.value)


def test_weight_function_has_derivatives_at_any_point():
    events, names = build_flat_events("u u~ > t t~ NP<=1", TOY_SETTINGS), ["ctG", "ctu"]
    polynomial, function = (
        jaxdip.compute_weight_polynomial(events, names),
        jaxdip.build_weight_function(events),
    )
    values = jnp.array([[1.5, -0.7], [0.0, 0.0]])

    def compute_weights(vector):
        return function(dict(zip(names, vector, strict=True)))

    def sum_reweighted(value):
        return jaxdip.reweight(events, {"varied": {"ctG": value, "ctu": -0.7}}).variations.sum()

    np.testing.assert_allclose(jax.jit(jax.vmap(compute_weights))(values), polynomial(values), rtol=1e-10)
    hessian = jax.jit(jax.hessian(lambda vector: compute_weights(vector).sum()))(values[0])
    np.testing.assert_allclose(hessian, 2 * polynomial.quadratic.sum(0), rtol=1e-9, atol=1e-12)
    gradients = np.asarray(jax.jacfwd(polynomial)(values[0]))
    assert jax.jit(jax.grad(sum_reweighted))(1.5) == pytest.approx(gradients[:, 0].sum(), rel=1e-10)
    scores = jaxdip.score(events, names, at={"ctG": 1.5, "ctu": -0.7})
    np.testing.assert_allclose(scores, gradients / np.asarray(polynomial(values[0]))[:, None], rtol=1e-9)
    with pytest.raises(jaxdip.CardError, match="MT moves the mass"):
        jax.grad(lambda mass: function({"MT": mass}).sum())(173.0)


def test_nuisance_parameters_give_the_generated_variations(monkeypatch):
    monkeypatch.setenv("LHAPDF_DATA_PATH", str(TOY.parents[1] / "pdf"))
    variations = {"variations.scales": True, "variations.pdf": True}
    settings = TOY_SETTINGS | variations | {"beams.pdf": "Toy", "beams.particles": ["p", "p~"]}
    events = jaxdip.generate("u u~ > t t~ NP<=1", 100, seed=1, settings=settings)
    function = jaxdip.build_weight_function(events)

    @jax.jit
    def compute_weights(vector):
        return function(mur_factor=vector[0], muf_factor=vector[1], pdf_shifts={1: vector[2]})

    for variation, expected in list(zip(events.info.variations, events.variations.T, strict=True))[:8]:
        vector = jnp.array([variation.mur, variation.muf, variation.pdf_id - events.info.pdf_id])
        np.testing.assert_allclose(compute_weights(vector), expected, rtol=1e-9)
    assert vector[2] == 1
    centre, steps = jnp.array([1.3, 0.8, 0.5]), 1e-6 * np.eye(3)
    expected = [
        (compute_weights(centre + step) - compute_weights(centre - step)).sum() / 2e-6 for step in steps
    ]
    np.testing.assert_allclose(
        jax.grad(lambda vector: compute_weights(vector).sum())(centre), expected, rtol=1e-5
    )


def test_reweight_command(tmp_path):
    events = build_flat_events("u u~ > t t~ NP<=1", TOY_SETTINGS)
    jaxdip.write_events(tmp_path / "in.lhe", events)
    arguments = ["in.lhe", "-o", "out.h5", "--point", "ctG=1, ctu=2", "--polynomial", "ctG,ctu", "--json"]
    output = subprocess.check_output([sys.executable, "-m", "jaxdip", "reweight", *arguments], cwd=tmp_path)
    assert json.loads(output)["weights"][:2] == ["ctG=1.0,ctu=2.0", "polynomial:1"]
    stored = jaxdip.read_events(tmp_path / "out.h5")
    np.testing.assert_allclose(
        jaxdip.WeightPolynomial.from_variations(stored)([1, 2]), stored.variations[:, 0]
    )


def test_score_estimator_lies_between_the_histogram_and_the_fisher_bound(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    limits = score_estimator.main()
    assert limits["parton-level Fisher bound"] < limits["score estimator"] < limits["histogram of Δφ(l, l)"]
    assert Path("score_estimator.png").is_file()
