"""Prepared generators on disk."""

import dataclasses
import gc
import json
import pkgutil
import weakref

import numpy as np
import pytest

import jaxdip
from jaxdip.amplitudes.amplitude import Amplitude
from jaxdip.amplitudes.amplitude_tape import align_inputs
from jaxdip.storage import archive, checkpoint, schema
from jaxdip.tape.ir import Terms
from jaxdip.training.trainer import SubprocessTrainer
from tests import references


@pytest.fixture
def directory(z_jet, tmp_path):
    jaxdip.prepare(z_jet, output=tmp_path / "prepared")
    return tmp_path / "prepared"


def test_a_moved_generator_gives_the_same_events(z_jet, directory):
    moved = directory.rename(directory.with_name("moved here"))
    stored, original = (jaxdip.generate(each, 500, seed=1) for each in (moved, z_jet))
    assert stored.info == original.info
    np.testing.assert_array_equal(stored.momenta, original.momenta)
    np.testing.assert_array_equal(stored.pdg, original.pdg)


def test_any_damaged_or_missing_file_is_named(directory):
    for path in sorted(path for path in directory.rglob("*") if path.is_file()):
        content = path.read_bytes()
        for damage in (lambda p: p.write_bytes(b"x" + p.read_bytes()[1:]), lambda p: p.unlink()):
            damage(path)
            with pytest.raises(jaxdip.FileError, match=path.name):
                jaxdip.generate(directory, 1)
        path.write_bytes(content)


def test_a_newer_format_is_refused(directory):
    index = json.loads((directory / "jaxdip.json").read_text())
    (directory / "jaxdip.json").write_text(json.dumps(index | {"format_version": 99}))
    with pytest.raises(jaxdip.FileError, match="format version 99"):
        jaxdip.generate(directory, 1)


def test_physics_cannot_be_overridden(directory):
    with pytest.raises(jaxdip.CardError, match=r"cuts\.jet_pt cannot be changed"):
        jaxdip.generate(directory, 1, settings={"cuts.jet_pt": 30})


def test_only_force_replaces_an_archive(z_jet, directory):
    with pytest.raises(jaxdip.FileError, match="--force"):
        jaxdip.prepare(z_jet, output=directory)
    jaxdip.prepare(z_jet, output=directory, force=True)
    (directory / "events.lhe").touch()
    for output in (directory, directory.parent):
        with pytest.raises(jaxdip.FileError):
            jaxdip.prepare(z_jet, output=output, force=True)
    assert (directory / "events.lhe").exists()


def test_an_interrupted_set_up_resumes(z_jet, tmp_path, monkeypatch):
    request, save, saves = (
        (references.get_card_path("pp_emepj"), 20_000),
        checkpoint.Checkpoints.save_trainers,
        [],
    )

    def save_and_interrupt(*arguments):
        saves.append(save(*arguments))
        if len(saves) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint.Checkpoints, "save_trainers", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        jaxdip.prepare(*request, output=tmp_path / "prepared", seed=1)
    assert [path.name for path in tmp_path.iterdir()] == ["prepared.unfinished"]
    monkeypatch.setattr(SubprocessTrainer, "run_warmup", None)  # the warm-up must not run again
    resumed = jaxdip.prepare(*request, output=tmp_path / "prepared")
    assert resumed.calibrations == z_jet.calibrations
    assert [path.name for path in tmp_path.iterdir()] == ["prepared"]


def test_a_path_with_glob_characters_works_and_is_not_recorded(z_jet, tmp_path):
    (tmp_path / "scan[1] *?").mkdir()
    directory = tmp_path / "scan[1] *?" / "{a,b}"
    jaxdip.prepare(z_jet, output=directory)
    assert jaxdip.generate(directory, 5).cross_section == z_jet.cross_section
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in directory.iterdir())


def test_an_archive_that_cannot_be_read_back_replaces_nothing(z_jet, directory, monkeypatch):
    before = {path: path.read_bytes() for path in directory.iterdir()}
    monkeypatch.setattr(
        archive, "encode_document", lambda _: schema.Document({"record": "absent", "fields": {}}, {})
    )
    with pytest.raises(jaxdip.FileError, match="absent"):
        jaxdip.prepare(z_jet, output=directory, force=True)
    assert {path: path.read_bytes() for path in directory.iterdir()} == before
    assert list(directory.parent.iterdir()) == [directory]


@pytest.mark.parametrize("name", schema.RECORDS)
def test_the_schema_lists_every_field(name):
    record_type = pkgutil.resolve_name(schema.RECORDS[name].import_path)
    fields = getattr(record_type, "_fields", None) or [
        field.name for field in dataclasses.fields(record_type)
    ]
    assert sorted(schema.RECORDS[name].attributes.values()) == sorted(fields)


def test_a_tape_finds_its_inputs_by_name():
    """Simulate a release with fewer input rows, in another order."""
    process, momenta, expected, model = references.load_matrix_element("uux_emepg")
    amplitude = jaxdip.matrix_element(process)
    recorded, tape = amplitude.recorded, amplitude.recorded.tape
    read_rows = np.union1d(tape.terms.left, tape.terms.right)
    kept_inputs = [0, 1, *(row for row in reversed(range(2, tape.input_count)) if row in read_rows)]
    kept_rows = [*kept_inputs, *range(tape.input_count, tape.depth.size)]
    new_rows = np.zeros(tape.depth.size, np.int32)
    new_rows[kept_rows] = np.arange(len(kept_rows))
    terms = Terms(*(new_rows[rows] for rows in tape.terms[:3]), tape.terms.factor)
    outputs = tape.outputs._replace(row=new_rows[tape.outputs.row])
    older = recorded._replace(
        tape=type(tape)(len(kept_inputs), terms, tape.depth[kept_rows], outputs),
        input_names=tuple(recorded.input_names[row] for row in kept_inputs),
    )
    assert len(older.input_names) < len(recorded.input_names)
    np.testing.assert_allclose(
        Amplitude(amplitude.subprocess, align_inputs(older))(momenta, model), expected, rtol=1e-9
    )


def test_encoding_and_decoding_free_their_arrays_without_the_garbage_collector():
    gc.disable()
    try:
        value = {"rows": [np.arange(6.0).reshape(2, 3).T]}
        document = schema.encode_document(value)
        np.testing.assert_array_equal(schema.decode_document(document)["rows"][0], value["rows"][0])
        references = weakref.ref(value["rows"][0]), weakref.ref(document.pools["float64"])
        del value, document
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
