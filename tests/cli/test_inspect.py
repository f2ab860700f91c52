"""`jaxdip inspect` describes a source without sampling."""

import json

import pytest

import jaxdip
from jaxdip.cli.inspect import inspect_source, print_inspection
from tests import references


@pytest.mark.parametrize(
    ("process", "expected"),
    [
        ("g g > t t~ b b~", 36),
        ("g g > w+ w- b b~", 39),
        ("g g > e+ ve b mu- vm~ b~", 87),
        ("u d > u d e+ e- QED<=4", 43),
        ("u u > d d w+ w+ QCD=0", 86),
        ("u u~ > z > e+ e- g", 2),
        ("g g > t t~, t > b e+ ve", 3),
    ],
)
def test_diagram_counts_agree_with_madgraph(process, expected):
    assert jaxdip.subprocesses(process, "sm")[0].diagrams.count_diagrams() == expected


def test_a_missing_cut_is_reported_with_the_subprocesses(capsys):
    values = inspect_source("p p > t t~ j", {"cuts.jet_pt": 0})
    print_inspection(values, True)
    assert json.loads(capsys.readouterr().out) == values
    assert sum(each["flavour_assignments"] for each in values["subprocesses"]) == 31
    assert values["missing_cuts"] and all("cuts.jet_pt" in each for each in values["missing_cuts"])
    print_inspection(values, False)
    assert "A cut is needed" in (text := capsys.readouterr().out) and "16  g g > t t~ g" in text


def test_a_stored_generator_is_described():
    values = inspect_source(str(references.DATA_DIRECTORY / "format_1" / "generator"), {})
    assert [each["name"] for each in values["subprocesses"]] == ["u u~ > e- e+ g"] and not values[
        "missing_cuts"
    ]
