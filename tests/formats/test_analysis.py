"""Awkward Arrays, Parquet files, notebook output, and events on a device."""

import sys
from dataclasses import replace
from xml.etree import ElementTree

import awkward as ak
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxdip
from jaxdip.formats.analysis import parquet
from jaxdip.formats.events import Variation
from jaxdip.formats.merge import merge
from jaxdip.formats.writer import open_writer
from tests.formats.test_formats import make_special_text_events
from tests.formats.test_process_lines import make_mixed_events
from tests.sample_events import INFO, make_decay_events, make_lepton_events, make_z_jets_events

MARKUP = "<script>alert(1)</script> & $ z $ a"


def assert_equal_events(actual, expected):
    assert actual.info == expected.info
    for each, reference in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(each, reference, strict=True)


def test_awkward_array_has_vector_behaviours_and_no_padding():
    events = make_mixed_events(50)
    array = events.to_awkward()
    assert ak.num(array.particles).tolist() == np.count_nonzero(events.pdg, 1).tolist()
    assert array.particles.status[events.process_ids == 0][0].tolist() == [-1, -1, 1, 1]
    leptons = array.particles[abs(array.particles.pdg) == 11]
    np.testing.assert_allclose(leptons.pt.to_numpy(), np.linalg.norm(events.momenta[:, 2:4, 1:3], axis=-1))
    pair, has_z = events.momenta[:, 2:4].sum(1), events.resonances[:, 0] == 23
    mass = np.sqrt(pair**2 @ [1, -1, -1, -1])
    np.testing.assert_allclose((leptons[:, 0] + leptons[:, 1]).mass.to_numpy(), mass)
    np.testing.assert_allclose(ak.flatten(array.resonances.mass).to_numpy(), mass[has_z])
    np.testing.assert_array_equal(array.variations["MUR1_MUF0.5"].to_numpy(), events.variations[:, 1])
    assert events[has_z].to_awkward().attrs["cross_section"] == events[has_z].cross_section
    assert len(events[:0].to_awkward()) == 0


@pytest.mark.parametrize("make_events", [make_mixed_events, make_special_text_events, make_decay_events])
def test_parquet_round_trip_is_exact(tmp_path, make_events):
    events = replace(make_events(30), summary={"trials": 99})
    jaxdip.write_events(tmp_path / "events.parquet", events)
    stored = jaxdip.read_events(tmp_path / "events.parquet")
    assert_equal_events(stored, events)
    assert stored.summary == events.summary


def test_parquet_keeps_nested_resonances_and_the_masses_of_each_event(tmp_path):
    events = replace(make_lepton_events(30), masses=np.random.default_rng(0).random((30, 6)))
    jaxdip.write_events(tmp_path / "events.parquet", events)
    stored = jaxdip.read_events(tmp_path / "events.parquet")
    assert stored.to_awkward().tolist() == events.to_awkward().tolist()
    assert ak.from_parquet(tmp_path / "events.parquet").tolist() == events.to_awkward().tolist()


def test_parquet_is_streamed_in_row_groups_and_merges(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 2**21)
    first, second = make_z_jets_events(9000, seed=1), make_z_jets_events(10, 1, seed=2)
    with open_writer(tmp_path / "a.parquet", first.info, threads=2) as writer:
        writer.write(first)
        writer.finish_file({})
    with pq.ParquetFile(tmp_path / "a.parquet") as file:
        assert [file.metadata.row_group(k).num_rows for k in range(file.num_row_groups)] == [4096, 4096, 808]
    jaxdip.write_events(tmp_path / "b.h5", second)
    jaxdip.write_events(tmp_path / "empty.parquet", replace(second[:0], info=replace(INFO, seed=3)))
    merge([tmp_path / name for name in ("a.parquet", "empty.parquet", "b.h5")], tmp_path / "all.parquet")
    merged = jaxdip.read_events(tmp_path / "all.parquet")
    assert_equal_events(merged, replace(jaxdip.Events.concatenate([first, second]), info=merged.info))


def test_invalid_parquet_files_are_rejected(tmp_path):
    path = tmp_path / "events.parquet"
    with open_writer(path, INFO) as writer:
        writer.write(make_z_jets_events(2200))
    assert not list(tmp_path.iterdir())
    jaxdip.write_events(path, make_z_jets_events(500))
    data = path.read_bytes()
    for corrupt in (b"", data[:-100], data[:2000] + bytes(8) + data[2008:]):
        path.write_bytes(corrupt)
        with pytest.raises(jaxdip.FileError, match="Cannot read"):
            jaxdip.read_events(path)
    pq.write_table(pa.table({"weight": [1.0]}), path)
    with pytest.raises(jaxdip.FileError, match="jaxdip did not write it"):
        jaxdip.read_events(path)


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "awkward", None)
    events = make_z_jets_events(3)
    with pytest.raises(jaxdip.MissingExtraError, match=r"\[analysis\]"):
        events.to_awkward()
    with pytest.raises(jaxdip.MissingExtraError, match=r"\[analysis\]"):
        jaxdip.write_events(tmp_path / "events.parquet", events)


def list_cells(html):
    """Return the text of each table cell. Markup in a user's text would not be part of it."""
    return ["".join(cell.itertext()) for cell in ElementTree.fromstring(f"<p>{html}</p>").iter("td")]


def test_notebook_output_of_events_escapes_text():
    events = make_mixed_events(7, card=f'process = "{MARKUP}"', variations=(Variation("<b>"),))
    assert {MARKUP, "<b>", "2 21 → 11 -11", "σ = 175.25 ± 0.5 pb"} <= set(list_cells(events._repr_html_()))
    assert "0" in list_cells(make_decay_events(3)[:0]._repr_html_())
    assert "3" in list_cells(make_z_jets_events(3, card="not TOML")._repr_html_())


def test_notebook_output_of_a_generator(z_jet):
    cells = list_cells(z_jet._repr_html_())
    assert {z_jet.config.card.process, *(each.name for each in z_jet.config.subprocesses)} <= set(cells)


def test_events_are_a_pytree_of_device_arrays(tmp_path):
    batches = [make_z_jets_events(8, seed) for seed in range(2)]
    traces = []

    @jax.jit
    def select_first_half(events):
        # Tracers cannot be copied to the host, so this shows that none of these operations copies.
        traces.append(repr(events))
        rebuilt = replace(events, helicities=jnp.zeros((0, 0), int), process_ids=jnp.zeros(0, int))
        return rebuilt[: len(events) // 2]

    for events in batches:
        half = select_first_half(jax.device_put(events))
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(half))
        assert_equal_events(jax.device_get(half), events[:4])
    assert traces == [repr(events)]
    mask = np.array([True, False, True, False])
    assert half[jnp.asarray(mask)].cross_section == events[:4][mask].cross_section
    assert half._repr_html_() == events[:4]._repr_html_()
    with pytest.raises(IndexError, match="index 4 is out of range"):
        half[4]
    jaxdip.write_events(tmp_path / "events.parquet", half)
    assert_equal_events(jaxdip.read_events(tmp_path / "events.parquet"), events[:4])
