"""Summaries state the beams, PDF, scales and cuts that a run used."""

import json

import pytest

import jaxdip
from jaxdip.cli import output
from jaxdip.config.card import read_card
from jaxdip.config.description import describe_config
from jaxdip.config.run_config import resolve_config


def describe_process(process, settings=None):
    return describe_config(resolve_config(read_card(process, settings)))


def test_proton_beams():
    settings = {"cuts.jet_dr": 0.4, "scales.mu": 91, "scales.mur_factor": 2, "beams.energy": 6800}
    assert json.loads(json.dumps(describe_process("p p > e- e+ j j", settings), allow_nan=False)) == {
        "process": "p p > e- e+ j j",
        "model": "default",
        "param_card": None,
        "model_parameters": {},
        "yukawa_masses_gev": {},
        "coupling_orders": ["WEIGHTED<=6"],
        "width_warnings": [],
        "beams": ["p", "p"],
        "beam_energy_gev": 6800,
        "pdf": "NNPDF30_nnlo_as_0118",
        "pdf_member": 0,
        "scale": 91,
        "mur_factor": 2,
        "muf_factor": 1,
        "cuts": {"jet_pt": [20], "jet_dr": 0.4, "dilepton_mass": [66, None]},
        "default_cuts": ["jet_pt", "dilepton_mass"],
    }


@pytest.mark.parametrize(
    ("process", "settings", "expected"),
    [
        ("p p > t t~", {"cuts.lepton_pt": 20, "cuts.boson_pt": 10, "cuts.ht": 500}, ["ht"]),
        ("p p > t t~ j", {"cuts.jet_kt": 30, "cuts.jet_kt_radius": 0.4}, ["jet_pt", "jet_kt"]),
        ("p p > j j", {"cuts.jet_dr": 0, "cuts.jet_kt_radius": 0.4}, ["jet_pt"]),
        ("p p > e+ ve", {"cuts.missing_pt": 25}, ["missing_pt"]),
        ("u u~ > e+ ve mu- vm~", {}, []),
        ("p p > a a", {"cuts.photon_pt": 20, "cuts.photon_dr": 0.4}, ["photon_pt"]),
    ],
)
def test_only_cuts_that_apply_are_listed(process, settings, expected):
    assert list(describe_process(process, settings)["cuts"]) == expected


@pytest.mark.parametrize(
    ("process", "settings", "expected"),
    [
        ("e+ e- > z h", {"beams.energy": 125}, ["beams e+ e-, 125 GeV each (√s = 250 GeV)", "PDF none"]),
        (
            "h > b b~",
            {"model.higgs_mass": 126},
            [
                "parameters higgs_mass = 126",
                "Yukawa couplings b: on, with a mass of 3.1 GeV (the particle stays massless)",
            ],
        ),
        (
            "p p > t t~ QED<=2",
            {"model.name": "sm", "model.parameters.mt": 170},
            ["model sm", "parameters MT = 170", "coupling orders QED<=2"],
        ),
        ("t > b w+", {}, ["beams none (t decays at rest)", "cuts none"]),
        (
            "p p > e- e+ j",
            {"cuts.jet_pt": 30, "scales.muf_factor": 0.5},
            [
                "PDF NNPDF30_nnlo_as_0118, member 0",
                "scale HT/2, mur_factor = 1, muf_factor = 0.5",
                "cuts jet_pt = 30",
                "dilepton_mass = [66, inf] (default)",
            ],
        ),
    ],
)
def test_table_rows(capsys, process, settings, expected):
    output.print_summary(describe_process(process, settings) | {"user_functions": []}, False)
    assert set(expected) <= {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}


def test_table_names_a_width_that_contradicts_its_mass(capsys):
    values = describe_process("u u~ > e- e+", {"model.name": "sm", "model.parameters.WZ": 0.01})
    output.print_summary(values | {"user_functions": []}, False)
    assert "width warnings The width WZ = 0.01 GeV" in " ".join(capsys.readouterr().out.split())


def test_table_prints_the_output_name_verbatim(capsys):
    name = "[bold]:smile:{0}[/x]" + "long/" * 40 + "\\"
    output.print_summary({"output": name + "\udcff\n"}, False)
    assert capsys.readouterr().out == f" output  {name}\\udcff\\n\n"


def test_every_summary_has_the_settings_and_the_trailer_does_not(z_jet, tmp_path):
    expected = describe_config(z_jet.config)
    summaries = [
        z_jet.summary(),
        jaxdip.cross_section(z_jet, 0.1).summary,
        jaxdip.generate(z_jet, 10, seed=1).summary,
        jaxdip.generate_file(z_jet, 10, tmp_path / "events.lhe", seed=1),
    ]
    assert all(summary.items() >= expected.items() for summary in summaries)
    assert not jaxdip.read_events(tmp_path / "events.lhe").summary.keys() & expected.keys()
