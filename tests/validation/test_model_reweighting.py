"""Cross sections, scores and weights as functions of a named model's parameters."""

import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxdip
from tests.models.ufo_files import TOY


def compute_difference(function, name, value, step):
    return (function({name: value + step}) - function({name: value - step})) / (2 * step)


def test_weights_and_scores_follow_the_couplings_and_an_automatic_width(tmp_path):
    directory = shutil.copytree(TOY, tmp_path / "toy")
    settings = {
        "model.name": str(directory),
        "model.parameters.WZp": "auto",
        "cuts.dilepton_mass": [800, 1200],
    }
    generator = jaxdip.prepare("u u~ > e- e+", 2000, seed=1, settings=settings)
    events = jaxdip.generate(generator, 2000, seed=1, settings={"variations.models": [{"gVq": -0.3}]})
    jaxdip.write_events(tmp_path / "events.lhe", events)
    stored = jaxdip.read_events(tmp_path / "events.lhe")
    weights = jaxdip.reweight(stored, {"varied": {"gVq": -0.3}}).variations
    np.testing.assert_allclose(weights[:, 1], weights[:, 0], rtol=1e-5)

    sigma = jaxdip.cross_section_function(generator, points=20_000, seed=1)
    value, error = sigma.estimate({"gVq": -0.3})
    ratios = weights[:, 1] / events.weights
    deviation = np.hypot(np.hypot(error, events.info.error), value * ratios.std() / np.sqrt(len(events)))
    assert abs(weights[:, 1].mean() - value) < 4 * deviation
    assert abs(sigma({"gVq": -0.3, "WZp": generator.config.model.width(9000032)}) - value) > 8 * deviation

    def compute_weights(changes):
        return jaxdip.reweight(events, {"varied": changes}).variations[:, -1] / events.weights

    expected = compute_difference(compute_weights, "gVq", 0.25, 1e-6)
    np.testing.assert_allclose(jaxdip.score(events, ["gVq"])[:, 0], expected, rtol=1e-6, atol=1e-7)

    parameters = directory / "parameters.py"
    parameters.write_text(parameters.read_text().replace("0.25", "0.26"))
    with pytest.raises(jaxdip.ModelError, match="has changed"):
        jaxdip.reweight(stored, {"varied": {"gVq": 0.3}})


def test_ckm_ratios_enter_cross_sections_and_weights():
    generator = jaxdip.prepare("p p > e+ ve", 2000, seed=1, settings={"model.name": "sm-ckm"})
    sigma = jaxdip.cross_section_function(generator, points=20_000, seed=1)
    gradient = jax.grad(sigma)({"lamWS": 0.2253})
    np.testing.assert_allclose(gradient["lamWS"], compute_difference(sigma, "lamWS", 0.2253, 1e-5), rtol=1e-6)

    events = jaxdip.generate(generator, 2000, seed=1)
    partons = np.sort(np.abs(events.pdg[:, :2]))
    is_suppressed = (partons == [2, 3]).all(1) | (partons == [1, 4]).all(1)
    assert is_suppressed.any()
    expected = np.where(is_suppressed, (0.4 / 0.2253) ** 2, ((1 - 0.4**2 / 2) / (1 - 0.2253**2 / 2)) ** 2)
    weights = jaxdip.reweight(events, {"varied": {"lamWS": 0.4}}).variations[:, 0]
    np.testing.assert_allclose(weights / events.weights, expected, rtol=1e-10)

    f = jaxdip.integrand("p p > e+ ve", settings={"model.name": "sm-ckm"})
    moved = jaxdip.integrand("p p > e+ ve", settings={"model.name": "sm-ckm", "model.parameters.lamWS": 0.4})
    u = np.random.default_rng(1).random((100, f.dim))
    np.testing.assert_allclose(f(u, {"lamWS": 0.4})[1], moved(u)[1], rtol=1e-10)


def test_weights_use_the_running_coupling_where_powers_are_mixed():
    events = jaxdip.generate("u u~ > t t~ NP<=1", 200, seed=1, settings={"model.name": str(TOY)})
    weights = jaxdip.reweight(events, {"varied": {"ctu": 5.0}}).variations[:, 0] / events.weights
    me = jaxdip.matrix_element("u u~ > t t~ NP<=1", str(TOY))
    for momenta, pdg, alpha_s, weight in list(
        zip(events.momenta, events.pdg, events.alpha_s, weights, strict=True)
    )[:10]:
        ordered = momenta if pdg[0] > 0 else momenta[[1, 0, 2, 3]]
        assert weight == pytest.approx(
            float(me(ordered, {"aS": alpha_s, "ctu": 5.0}) / me(ordered, {"aS": alpha_s}))
        )
    with pytest.raises(jaxdip.CardError, match="MT moves the mass of the external t"):
        jaxdip.reweight(events, {"varied": {"MT": 170.0}})


def test_an_interference_term_has_a_gradient_where_it_vanishes():
    process, settings = "u u~ > t t~ NP^2==1", {"model.name": str(TOY), "model.parameters.ctG": 1.0}
    sigma = jaxdip.cross_section_function(process, points=20_000, seed=1, settings=settings)
    value, error = sigma.estimate({"ctG": 0.0}, by="model")
    expected = jaxdip.cross_section(process, seed=2, settings=settings)
    assert sigma({"ctG": 0.0}) == 0
    assert (
        abs(value["ctG"] - expected.value)
        < 4 * np.hypot(error["ctG"], expected.error)
        < 0.1 * abs(expected.value)
    )


def test_a_subprocess_without_events_cannot_be_reweighted():
    settings = {"model.name": "sm-ckm", "model.parameters.lamWS": 0, "variations.models": [{"lamWS": 0.2}]}
    with pytest.raises(jaxdip.CardError, match="no events of"):
        jaxdip.generate("p p > e+ ve", 10, settings=settings)


def test_files_without_yukawa_couplings_are_reweighted_without_them():
    settings = {"beams.energy": 125, "model.bottom_yukawa_mass": 0}
    events = jaxdip.generate("e+ e- > z b b~", 50, seed=1, settings=settings | {"cuts.durham_y": 0.01})
    card = "".join(line for line in events.info.card.splitlines(keepends=True) if "yukawa" not in line)
    old = replace(events, info=replace(events.info, card=card))
    weights = jaxdip.reweight(old, {"same": jaxdip.StandardModel(), "wide": {"higgs_width": 1.0}}).variations
    np.testing.assert_allclose(weights / events.weights[:, None], 1, rtol=1e-12)
