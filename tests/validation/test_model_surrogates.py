"""Signed weights, surrogates, export, dipoles and subtraction in named models."""

import json

import numpy as np
import pytest

import jaxdip
from jaxdip.dipoles.enumeration import enumerate_dipoles
from jaxdip.models.parameters import ModelPoint
from jaxdip.training.generator import select_training_set
from tests.dipoles.test_limits import TOY, check_quasi_collinear, check_soft
from tests.integrands.test_real import compute_limit_ratios


def test_limits_of_an_octet_fermion():
    model = jaxdip.load_model("MSSM_SLHA2")
    (name,) = (
        name for name, each in model.externals.items() if (each.block, each.code) == ("MASS", (1000021,))
    )
    check_quasi_collinear("u u~ > go go g QED=0", 2, 4, ModelPoint(model, {name: 0.05}))


def test_soft_limit_of_a_massive_bottom():
    check_soft("e+ e- > b b~ g", ModelPoint(jaxdip.load_model("sm"), {"MB": 100.0}))


def test_subtraction_with_ckm_mixing_cancels_every_limit():
    ratios = compute_limit_ratios("p p > e+ ve QED=2 QCD=0", "sm-ckm_no_b_mass")
    np.testing.assert_allclose(np.concatenate(list(ratios.values())), 1, atol=1e-2)


def test_subtraction_of_higgs_production_cancels_collinear_limits():
    integrand = jaxdip.subtracted_integrand("p p > h", settings={"model.name": "heft"})
    masses, checked_count = np.array([0, 0, jaxdip.load_model("heft").parameters["MH"], 0]), 0
    for index, group in enumerate(integrand.subprocesses):
        for beam in {term.emitter for term in enumerate_dipoles(group)}:
            emitted = np.array([np.hypot(0.01, 40), 0.006, 0.008, 40 * (1 - 2 * beam)])
            higgs = np.array([np.linalg.norm([masses[2], 0.01, 30]), -0.006, -0.008, 30])
            energy, _, _, pz = emitted + higgs
            beams = [(energy + side * pz) / 2 * np.array([1, 0, 0, side]) for side in (1, -1)]
            real, dipoles = integrand.terms([[*beams, higgs, emitted]], index)
            assert dipoles.sum() / real[0] == pytest.approx(1, abs=1e-4)
            checked_count += 1
    assert checked_count >= 3
    u = np.random.default_rng(1).random((256, integrand.dim))
    weights = integrand(u, np.arange(256) % integrand.indices)
    assert np.isfinite(weights).all()
    assert weights.any()


def test_signed_weights_with_a_surrogate(tmp_path):
    """The interference of the photon and the Z' changes sign at the resonance."""
    process = "u u~ > e- e+ BSM^2==2"
    settings = {"model.name": TOY, "cuts.dilepton_mass": [800, 1400]}
    exact = jaxdip.prepare(process, 4000, seed=1, settings=settings | {"surrogate.model": "none"})
    generator = jaxdip.prepare(process, 4000, seed=2, settings=settings | {"surrogate.model": "default"})
    assert abs(generator.cross_section - exact.cross_section) < 4 * np.hypot(generator.error, exact.error)
    events, amplitude = jaxdip.generate(generator, 4000, seed=3), jaxdip.matrix_element(process, TOY)
    assert 0.05 < np.mean(events.weights < 0) < 0.95
    assert abs(events.weights.mean() - exact.cross_section) < 4 * events.weights.std() / 4000**0.5
    np.testing.assert_array_equal(np.sign(events.weights), np.sign(amplitude(events.momenta)))

    data = select_training_set(generator)
    np.testing.assert_allclose(data.m2, amplitude(data.momenta), rtol=1e-3)
    result = jaxdip.fit(
        process, data, steps=300, settings={"model.name": TOY}, seed=1, output=tmp_path / "fit"
    )
    assert result.efficiency_stage2 > 0.05
    jaxdip.export(tmp_path / "fit", tmp_path / "surrogate.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "surrogate.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["model"])["MZp"] == 1000
    (predicted,) = session.run(None, {"momenta": data.momenta[:100]})
    np.testing.assert_allclose(predicted, result.surrogate(data.momenta[:100].transpose(1, 2, 0)), rtol=1e-2)
