"""The variations that a card requests, their groups in a Les Houches header, and files of format 1."""

import gzip
import itertools
import re
import shutil
import xml.etree.ElementTree as ET
from dataclasses import replace
from pathlib import Path

import numpy as np
import pylhe
import pytest

from jaxdip.config.card import read_card
from jaxdip.config.run_config import resolve_config
from jaxdip.errors import CardError, PdfError
from jaxdip.formats.merge import merge
from jaxdip.formats.reader import read_events
from jaxdip.formats.writer import write_events
from jaxdip.generation.variations import build_variations
from jaxdip.reweighting.model_variations import ModelVariations
from tests.sample_events import make_z_jets_events, open_pythia

DATA = Path(__file__).parents[1] / "data"
FORMAT_1 = DATA / "format_1" / "events"
ALL_KINDS = {"variations.scales": True, "variations.pdf": "Toy", "variations.models": [{"z_width": 2.5}]}
NO_INDEX = {"variations.scales": True, "variations.pdf": True, "beams.pdf": "NoIndex"}


@pytest.fixture(autouse=True)
def pdf_sets(tmp_path, monkeypatch):
    """Put the set Toy on the search path, with two copies: NoIndex has no SetIndex, and Lead is a nucleus."""
    for name, entry in {"Toy": "SetIndex: 990000", "NoIndex": "", "Lead": "Particle: 1000822080"}.items():
        directory = tmp_path / "sets" / name
        directory.mkdir(parents=True)
        for path in (DATA / "pdf" / "Toy").iterdir():
            text = path.read_text().replace("SetIndex: 990000", f"{entry}\nErrorType: replicas")
            (directory / path.name.replace("Toy", name)).write_text(text)
    monkeypatch.setenv("LHAPDF_DATA_PATH", str(tmp_path / "sets"))


def build_events(settings, process="u u~ > e- e+"):
    """Return synthetic events with the variations that a run with these settings has."""
    config = resolve_config(read_card(process, settings))
    pdf_id = config.pdf.lhapdf_id
    models = list(ModelVariations(config, False).describe_weights(pdf_id))
    return make_z_jets_events(
        3, pdf_id=pdf_id, variations=(*(pair[0] for pair in build_variations(config)), *models)
    )


def write_weight_groups(path, events):
    """Write the events, and return the header's weight groups by name."""
    write_events(path, events)
    return {group.get("name"): group for group in ET.parse(path).iter("weightgroup")}


def test_each_kind_has_its_group_and_each_weight_its_label(tmp_path):
    events, path = build_events(ALL_KINDS | {"variations.scales": "nine"}), tmp_path / "events.lhe"
    groups = write_weight_groups(path, events)
    assert [(name, group.get("combine"), len(group)) for name, group in groups.items()] == [
        ("scale_variation", "envelope", 9),
        ("PDF_variation", "replicas", 4),
        ("width_variation", "none", 1),
    ]
    factors = {(float(weight.get("MUR")), float(weight.get("MUF"))) for weight in groups["scale_variation"]}
    assert factors == set(itertools.product((0.5, 1, 2), repeat=2))
    names = {weight.get("id"): weight.text.split()[-1] for group in groups.values() for weight in group}
    for event, values in zip(pylhe.LHEFile.fromfile(path).events, events.variations, strict=True):
        expected = {
            variation.name: value for variation, value in zip(events.info.variations, values, strict=True)
        }
        assert {names[weight_id]: value for weight_id, value in event.weights.items()} == pytest.approx(
            expected
        )


def test_the_header_has_the_layout_that_nanoaod_matches(tmp_path):
    write_events(tmp_path / "events.lhe", build_events(ALL_KINDS))
    lines = (tmp_path / "events.lhe").read_text().partition("</initrwgt>")[0].splitlines()
    assert {
        '<weightgroup combine="envelope" name="scale_variation">',
        '<weight MUF="1.0" MUR="2.0" PDF="261000" id="1004"> muR=2.0 muF=1.0 MUR2.0_MUF1.0_PDF261000 </weight>',
        '<weightgroup combine="replicas" name="PDF_variation">',
        '<weight id="2002"> PDF=990001 MUR1.0_MUF1.0_PDF990001 </weight>',
        '<weightgroup combine="none" name="width_variation">',
        '<weight id="3001"> z_width=2.5 </weight>',
    } <= set(lines)


def test_pythia_names_each_scale_weight_by_its_factors(tmp_path):
    events = build_events(ALL_KINDS | {"variations.scales": "nine"})
    write_events(tmp_path / "events.lhe", events)
    pythia = open_pythia(tmp_path / "events.lhe")
    assert pythia.next()
    info = pythia.infoPython()
    weights = dict(zip(info.weightNameVector(), info.weightValueVector(), strict=True))
    for variation, expected in zip(events.info.variations[:9], events.variations[0], strict=False):
        value = weights[f"MUR{variation.mur}_MUF{variation.muf}"]
        assert value / weights["Weight"] == pytest.approx(expected / events.weights[0])


def test_pdf_weights_are_never_the_first_group(tmp_path):
    events, path = build_events({"beams.pdf": "Toy", "variations.pdf": True}), tmp_path / "events.lhe"
    groups = write_weight_groups(path, events)
    assert [(name, len(group)) for name, group in groups.items()] == [
        ("scale_variation", 0),
        ("PDF_variation", 4),
    ]
    assert [len(event.weights) for event in pylhe.LHEFile.fromfile(path).events] == [4] * 3
    pythia = open_pythia(path)
    assert pythia.next()
    assert pythia.infoPython().getWeightsDetailedValue("2004") == pytest.approx(events.variations[0, 3])


@pytest.mark.parametrize(("pdf", "label"), [("Toy", r"PDF=99000(\d) "), ("NoIndex", r"\w.*PDFmember(\d)")])
def test_the_nominal_member_appears_once(tmp_path, pdf, label):
    groups = write_weight_groups(tmp_path / "events.lhe", build_events(NO_INDEX | {"beams.pdf": pdf}))
    assert len(groups["scale_variation"]) == 7
    assert [re.match(label, weight.text.lstrip())[1] for weight in groups["PDF_variation"]] == ["1", "2", "3"]


def test_a_variation_set_must_describe_protons():
    with pytest.raises(PdfError, match="only proton"):
        build_events({"variations.pdf": "Lead"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"z_mass": 50.0}, "no real W mass"),
        ({"alpha_inverse": 50.0}, "no real W mass"),
        ({"z_mass": 300.0}, "Set model.z_width"),
        ({}, "is empty"),
    ],
)
def test_inconsistent_model_variations_are_refused(changes, message):
    with pytest.raises(CardError, match=f"variations.models.*{message}"):
        build_events({"variations.models": [changes]})


def test_a_width_that_the_user_chose_is_accepted():
    chosen_in_variation = {"variations.models": [{"z_mass": 300.0, "z_width": 2.5}]}
    chosen_in_card = {"model.z_width": 0.1, "variations.models": [{"z_mass": 92.0}]}
    for settings, name in [
        (chosen_in_variation, "z_mass=300.0,z_width=2.5"),
        (chosen_in_card, "z_mass=92.0"),
    ]:
        assert [variation.name for variation in build_events(settings).info.variations] == [name]


def copy_format_1_file(name, directory):
    if name.endswith(".h5"):
        (directory / name).write_bytes(gzip.decompress((FORMAT_1 / f"{name}.gz").read_bytes()))
    else:
        shutil.copy(FORMAT_1 / name, directory)
    return directory / name


@pytest.mark.parametrize(
    ("name", "process", "settings", "column_count"),
    [
        ("drell_yan.lhe", "u u~ > e- e+", ALL_KINDS, 12),
        ("drell_yan.h5", "u u~ > e- e+", ALL_KINDS, 12),
        ("drell_yan.hepmc", "u u~ > e- e+", ALL_KINDS, 12),
        ("pdf_without_index.lhe", "g g > t t~", NO_INDEX, 11),
    ],
)
def test_files_of_format_1_open_and_merge_with_new_ones(tmp_path, name, process, settings, column_count):
    old_path = copy_format_1_file(name, tmp_path)
    old = read_events(old_path)
    assert (old.info.version, old.variations.shape, old.pdf_values) == ("0.1.1", (3, column_count), None)
    assert old.cross_section == old.summary["cross_section_pb"]
    np.testing.assert_allclose(old.variations[:, 0], old.weights, rtol=1e-11)
    np.testing.assert_allclose(old.momenta[:, :2].sum(1), old.momenta[:, 2:].sum(1), atol=1e-8)

    template = build_events(settings, process)
    info = replace(old.info, variations=template.info.variations, seed=99, generator="new", version="9.0")
    new = replace(old, info=info, variations=template.variations, pdf_values=template.pdf_values, summary={})
    write_events(tmp_path / "new.lhe", new)
    merge([old_path, tmp_path / "new.lhe"], tmp_path / "merged.hepmc")
    merged = read_events(tmp_path / "merged.hepmc")
    columns = [old.info.variations.index(variation) for variation in info.variations]
    assert merged.info.variations == info.variations
    np.testing.assert_allclose(merged.variations, np.vstack([old.variations[:, columns], new.variations]))
    np.testing.assert_allclose(merged.pdf_values, np.vstack([np.zeros((3, 2)), new.pdf_values]))
