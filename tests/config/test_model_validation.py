"""Inconsistent model parameters are rejected on every route to a model."""

import math
from dataclasses import replace

import pytest

import jaxdip
from jaxdip.config.card import read_card
from jaxdip.config.model_validation import estimate_width
from jaxdip.config.run_config import resolve_config
from jaxdip.models.particles import HIGGS, W, Z

HIGGS_EXCHANGE = "u u~ > z z z"
MODEL = jaxdip.StandardModel()


def resolve_model(process, **parameters):
    return resolve_config(read_card({"process": process, "model": parameters})).model


@pytest.mark.parametrize("pdg", [W, Z])
def test_estimates_reproduce_the_default_gauge_boson_widths(pdg):
    assert estimate_width(MODEL, pdg) == pytest.approx(MODEL.width(pdg), rel=0.003)


def test_heavy_higgs_estimate_matches_the_on_shell_formulae():
    mass = 600.0
    w, z, top = ((2 * daughter / mass) ** 2 for daughter in (MODEL.w_mass, MODEL.z_mass, MODEL.top_mass))
    bosons = sum(count * math.sqrt(1 - x) * (1 - x + 0.75 * x**2) for count, x in ((2, w), (1, z)))
    expected = (
        MODEL.fermi_constant * mass**3 / (16 * math.sqrt(2) * math.pi) * (bosons + 3 * top * (1 - top) ** 1.5)
    )
    assert estimate_width(replace(MODEL, higgs_mass=mass), HIGGS) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("process", "parameters", "message"),
    [
        (HIGGS_EXCHANGE, {"higgs_mass": 400}, r"Set model\.higgs_width, .* about 26\.\d GeV"),
        (HIGGS_EXCHANGE, {"higgs_mass": 160}, r"Set model\.higgs_width"),
        (HIGGS_EXCHANGE, {"higgs_mass": 30}, r"Set model\.higgs_width"),
        ("p p > e- e+", {"z_mass": 500}, r"Set model\.z_width"),
        ("p p > e+ ve", {"z_mass": 500, "z_width": 400}, r"Set model\.w_width"),
        ("t > b e+ ve", {"fermi_constant": 5e-5}, r"Set model\.w_width"),
        ("p p > t t~", {"alpha_inverse": 1 / 137}, "no real W mass"),
        ("p p > t t~", {"z_mass": 1e12}, "mixing angle of zero"),
    ],
)
def test_inconsistent_cards_are_rejected(process, parameters, message):
    with pytest.raises(jaxdip.CardError, match=message):
        resolve_model(process, **parameters)


@pytest.mark.parametrize(
    ("process", "parameters"),
    [
        (HIGGS_EXCHANGE, {"higgs_mass": 130}),
        (HIGGS_EXCHANGE, {"higgs_mass": 400, "higgs_width": MODEL.higgs_width}),
        ("u u~ > z h", {"higgs_mass": 400}),
        ("p p > e- e+", {"z_mass": 95}),
        ("p p > t t~", {"z_mass": 500}),
    ],
)
def test_small_shifts_explicit_widths_and_unused_widths_are_accepted(process, parameters):
    assert resolve_model(process, **parameters) == replace(MODEL, **parameters)


def test_fit_validates_the_model():
    with pytest.raises(jaxdip.CardError, match=r"Set model\.z_width"):
        jaxdip.fit("e+ e- > u u~ g", "points.npz", settings={"model.z_mass": 500})


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"z_mass": 50.0}, "no real W mass"),
        ({"z_mass": 500.0}, r"Set model\.z_width"),
        ({"alpha_s": math.nan}, r"model\.alpha_s must be positive"),
    ],
)
def test_reweight_validates_the_model(z_jet, parameters, message):
    events = jaxdip.generate(z_jet, 10, seed=1)
    with pytest.raises(jaxdip.CardError, match=message):
        jaxdip.reweight(events, {"varied": replace(MODEL, **parameters)})
