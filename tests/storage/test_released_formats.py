"""What earlier releases stored still opens, and their wrong results are never repeated."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import jaxdip
from jaxdip.api.sources import open_source
from jaxdip.config.card import read_card
from jaxdip.config.run_config import RunConfig, resolve_config
from jaxdip.storage import generators
from jaxdip.storage.format_1 import list_faults
from jaxdip.training.setup import build_untrained_evaluators
from tests import references
from tests.sample_events import make_z_jets_events

EXPECTED = json.loads((references.DATA_DIRECTORY / "format_1" / "expected.json").read_text())
for_each_format = pytest.mark.parametrize("format_name", ["format_1", "format_2"])


@for_each_format
def test_a_stored_generator_runs(format_name, tmp_path):
    directory = shutil.copytree(references.DATA_DIRECTORY / format_name / "generator", tmp_path / "copy[1]")
    events = jaxdip.generate(directory, 5000, seed=1)
    assert events.cross_section == EXPECTED["cross_section"]
    assert (events.info.physics, events.info.generator) == (EXPECTED["physics"], EXPECTED["identity"])
    summary = events.summary
    combined_error = np.hypot(summary["run_error_pb"], events.error)
    assert abs(summary["run_cross_section_pb"] - events.cross_section) < 4 * combined_error
    assert summary["efficiency_stage2"] > 0.9 * EXPECTED["efficiency_stage2"]


@for_each_format
@pytest.mark.parametrize("kind", ["generator", "surrogate"])
def test_a_stored_surrogate_exports_with_the_same_predictions(format_name, kind, tmp_path):
    assert (
        jaxdip.export(references.DATA_DIRECTORY / format_name / kind, tmp_path / "surrogate.onnx")
        == EXPECTED["process"]
    )
    session = onnxruntime.InferenceSession(tmp_path / "surrogate.onnx")
    (m2,) = session.run(
        None, {"momenta": np.load(references.DATA_DIRECTORY / "format_1" / "training.npz")["momenta"][:5]}
    )
    np.testing.assert_allclose(m2, EXPECTED[kind], rtol=1e-4)
    metadata_keys = {"process", "pdg", "cuts", "x_max", "conventions", "format_version"}
    assert metadata_keys <= set(session.get_modelmeta().custom_metadata_map)


@pytest.mark.parametrize(
    ("release", "process", "fault"),
    [
        ("0.1.1", "e- mu+ > e- vm~ w+", "widths"),
        ("0.1.1", "p p > w+ a", "widths"),
        ("0.1.1", "w+ > e+ ve a", "widths"),
        ("0.1.1", "e+ e- > mu- vm~ u d~ a", "widths"),
        ("0.1.0", "u d~ > w+ a", "widths"),
        ("0.1.1", "p p > e+ ve a a", "diagrams"),
        ("0.1.0", "p p > h j j", "flavours"),
        ("0.1.0", "u u~ > e+ e- a a", "phase space"),
        ("0.1.1", "p p > h j j", None),
        ("0.1.1", "p p > w+ w- j", None),
        ("0.1.0", "p p > e+ ve j j", None),
        (jaxdip.__version__, "e+ e- > w+ w- a", None),
    ],
)
def test_faults_are_listed_by_release_and_process(release, process, fault):
    faults = list_faults(release, jaxdip.subprocesses(process))
    assert fault in " ".join(faults) if fault else not faults


def store_untrained_generator(config, directory, release):
    """Store a generator that opens but cannot run, labelled with this release."""
    evaluators = tuple(build_untrained_evaluators(config, None, 1, False))
    generators.save_generator(jaxdip.Generator(config, evaluators, (), (), 1, ()), directory, False)
    index = json.loads((directory / "jaxdip.json").read_text())
    (directory / "jaxdip.json").write_text(json.dumps(index | {"jaxdip": release}))
    return directory


def test_a_faulty_generator_is_set_up_again(tmp_path):
    config = resolve_config(read_card("u d~ > w+ a", {"cuts.photon_pt": 10}))
    current = store_untrained_generator(config, tmp_path / "new", jaxdip.__version__)
    assert isinstance(open_source(current, {}), jaxdip.Generator)
    with pytest.warns(RuntimeWarning, match="gauge invariance, so it is set up again"):
        opened = open_source(store_untrained_generator(config, tmp_path / "old", "0.1.1"), {})
    assert isinstance(opened, RunConfig) and (opened.card, opened.subprocesses) == (
        config.card,
        config.subprocesses,
    )


def test_wrongly_grouped_flavours_are_separated(tmp_path):
    """A u d pair can exchange a W boson and keep its flavours, but u s cannot."""
    config = resolve_config(read_card("u p > h u j"))
    grouped = replace(config.subprocesses[0], flavours=((2, 1, 25, 2, 1), (2, 3, 25, 2, 3)))
    directory = store_untrained_generator(replace(config, subprocesses=(grouped,)), tmp_path / "old", "0.1.0")
    with pytest.warns(RuntimeWarning, match="set up again"):
        assert open_source(directory, {}).subprocesses == config.subprocesses


def test_a_generator_with_an_infinite_cross_section_is_refused(tmp_path):
    config = resolve_config(read_card("u u~ > d d~"))
    config = replace(config, card=read_card("u u~ > d d~", {"cuts.jet_dr": 0.4}))
    with pytest.raises(jaxdip.CardError, match=r"cuts\.jet_pt"):
        jaxdip.generate(store_untrained_generator(config, tmp_path / "old", "0.1.1"), 1)


@pytest.mark.parametrize(("process", "is_faulty"), [("p p > w+ a", True), ("p p > e- e+ j j", False)])
def test_merge_refuses_to_mix_faulty_and_correct_samples(process, is_faulty, tmp_path):
    paths = [tmp_path / "old.lhe", tmp_path / "new.lhe"]
    for seed, (path, release) in enumerate(zip(paths, ("0.1.1", jaxdip.__version__), strict=True)):
        events = make_z_jets_events(5)
        info = replace(events.info, card=f'process = "{process}"\n', version=release, seed=seed)
        jaxdip.write_events(path, replace(events, info=info))
    if not is_faulty:
        assert jaxdip.merge(paths, tmp_path / "all.lhe")["events"] == 10
        return
    with pytest.raises(jaxdip.FileError, match=r"0\.1\.1 generated .*old\.lhe with widths"):
        jaxdip.merge(paths[::-1], tmp_path / "all.lhe")
    with pytest.warns(RuntimeWarning, match="widths"):
        assert jaxdip.merge(paths[:1], tmp_path / "converted.h5")["events"] == 5
