"""Parsing and validation of run cards."""

import math
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdip
from jaxdip.config.card import parse_overrides, read_card
from jaxdip.config.run_config import resolve_config
from tests import references

CARD_TEXT = references.get_card_path("ug_ttxgggu").read_text()


@pytest.mark.parametrize(
    "content",
    [
        CARD_TEXT.replace("\n", "\r\n").encode(),
        CARD_TEXT.encode("utf-8-sig"),
        CARD_TEXT.replace("\n", "\n\n  ").replace(" = ", "=").encode(),
        CARD_TEXT.replace("[cuts]", "[Cuts]")
        .replace("jet_pt", "JET_PT")
        .replace("173.4", "1.734e2")
        .encode(),
    ],
)
def test_line_endings_bom_spacing_and_case_are_ignored(tmp_path, content):
    (tmp_path / "card.toml").write_bytes(content)
    assert read_card(tmp_path / "card.toml") == read_card(references.get_card_path("ug_ttxgggu"))


def test_overrides_are_parsed_as_toml_or_as_strings():
    overrides = parse_overrides(
        ["cuts.jet_pt=30", "scales.mu = ht/2", "cuts.ht=[100, inf]", "variations.scales=true"]
    )
    card = read_card("p p > j j", overrides)
    assert (card.cuts.jet_pt, card.scales.mu, card.cuts.ht) == ([30], "HT/2", [100, math.inf])
    assert card.variations.scales is True


@pytest.mark.parametrize(("text", "expected"), [("false", False), ("nine", "nine"), ('"Nine"', "nine")])
def test_scale_variation_values(text, expected):
    assert (
        read_card("p p > j j", parse_overrides([f"variations.scales={text}"])).variations.scales == expected
    )


def test_only_hadron_beams_have_default_cuts():
    assert resolve_config(read_card("p p > e- e+ j j")).card.cuts.model_dump(exclude_defaults=True) == {
        "jet_pt": [20.0],
        "jet_dr": 0.4,
        "dilepton_mass": [66.0, math.inf],
    }
    lepton_config = resolve_config(read_card("e+ e- > mu+ mu-", {"beams.energy": 45.6}))
    assert not lepton_config.card.cuts.model_dump(exclude_defaults=True) and not lepton_config.default_cuts


@pytest.mark.parametrize(
    "entry_point",
    ["generate", "prepare", "cross_section", "integrand", "cross_section_function"],
)
@pytest.mark.parametrize("process", ["e+ e- > z h", "mu+ mu- > t t~", "e- mu+ > ve vm~"])
def test_lepton_beams_require_an_energy(entry_point, process):
    with pytest.raises(jaxdip.CardError, match=r"Set beams\.energy"):
        getattr(jaxdip, entry_point)(process)


def test_explicit_default_energy_and_decays_are_accepted():
    assert resolve_config(read_card("e+ e- > z h", {"beams.energy": 6500})).beams[1] == (6500, 6500)
    assert resolve_config(read_card("t > b w+")).beams == ((6, 0), (173.4, 0))


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("p p > j j", {"cuts.jetpt": 30}, "Unknown card key 'cuts.jetpt'. Did you mean 'cuts.jet_pt'"),
        ("p p > j j", {"energy": 30}, "Did you mean 'beams.energy'"),
        ("p p > j j", {"cuts.jet_pt": "high"}, "cuts.jet_pt = 'high'"),
        ("p p > j j", {"cuts.jet_pt": [20, 50]}, "hardest jet down"),
        ("p p > j j", {"cuts.jet_pt": math.nan}, "cuts.jet_pt"),
        ("p p > j j", {"cuts.ht": [500, 100]}, "is empty"),
        ("p p > j j", {"scales.mu": "mz"}, "a scale is"),
        ("p p > j j", {"beams.energy": True}, "beams.energy"),
        ("p p > j j", {"beams.pdf": "NNPDF30_nnlo_as_118"}, "Did you mean 'NNPDF30_nnlo_as_0118'"),
        ("p p > j j", {"cuts.jet_pt": 0}, "jet_pt"),
        ("p p > j j j", {"cuts.jet_dr": 0}, "jet_dr"),
        ("p p > e- e+", {"cuts.dilepton_mass": 0}, "dilepton_mass"),
        ("p p > t t~", {"beams.energy": 100}, "no phase space"),
        ("p p > t t~", {"model.z_mass": 50}, "no real W mass"),
        ("p p > t t~", {"variations.pdf": True}, "member"),
        (
            "p p > t t~",
            {"variations.models": [{"top_mass": 170}]},
            "top_mass moves the mass of the external t",
        ),
        ("p p > t t~", {"variations.scales": "seven"}, 'or "nine"'),
        ("p p > t t~", {"variations.scales": 9}, 'or "nine"'),
        ("p p > t t~", {"scales.mu": 10, "scales.mur_factor": 0.01}, "scales.mur_factor is 0.1 GeV"),
        ("e+ e- > j j j", {"beams.energy": 45.6}, "durham_y"),
        ("e- p > e- j", {}, "two protons or two charged leptons"),
        ("u > u g", {}, "does not decay"),
        ("missing.toml", {}, "No such file"),
        ({"cuts": {"jet_pt": 30}}, {}, "process"),
    ],
)
def test_bad_requests_name_the_cause(source, settings, message):
    with pytest.raises(jaxdip.JaxdipError, match=message) as caught:
        jaxdip.generate(source, 10, settings=settings)
    assert "\n" not in str(caught.value)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.text(st.characters(codec="utf-8")),
    st.floats(1, 1e4),
    st.lists(st.floats(0, 1e3), min_size=1, max_size=4),
)
def test_card_survives_a_toml_round_trip(text, number, thresholds):
    changes = {
        "beams.pdf": text,
        "scales.mu": number,
        "cuts.jet_pt": sorted(thresholds)[::-1],
        "cuts.ht": number,
    }
    card = read_card({"process": text + "\x7f"}, changes | {"variations.models": [{"z_mass": number}]})
    assert read_card(tomllib.loads(card.to_toml())) == card


def test_a_mass_of_zero_makes_its_particle_massless():
    settings = {"model.name": "sm", "model.parameters.MB": 0, "cuts.jet_pt": 0}
    config = resolve_config(read_card("p p > t t~", settings))
    assert (5, -5, 6, -6) in config.subprocesses[1].flavours
    with pytest.raises(jaxdip.CardError, match=r"cuts\.jet_pt"):
        resolve_config(read_card("g g > b b~", settings))
