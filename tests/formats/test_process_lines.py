"""Samples with helicities and with several process lines of different multiplicity, in every format."""

from dataclasses import replace

import h5py
import numpy as np
import pyhepmc
import pylhe
import pytest

from jaxdip.errors import FileError
from jaxdip.formats.events import ProcessInfo
from jaxdip.formats.merge import merge
from jaxdip.formats.reader import read_events
from jaxdip.formats.writer import write_events
from tests.sample_events import make_z_jets_events

PROCESSES = (ProcessInfo(0, 100.0, 0.3, 4), ProcessInfo(1200, 75.25, 0.4, 6))


def make_mixed_events(event_count, rng_seed=0, **settings):
    """Z + 2 jets with the process number 1200, and the same events without their jets with the number 0."""
    events = make_z_jets_events(event_count, rng_seed, **{"processes": PROCESSES} | settings)
    rng = np.random.default_rng(rng_seed + 100)
    has_jets = rng.random(event_count) < 0.4
    is_leg = has_jets[:, None] | (np.arange(6) < 4)
    return replace(
        events,
        momenta=np.where(is_leg[..., None], events.momenta, 0),
        pdg=events.pdg * is_leg,
        colours=events.colours * is_leg[..., None],
        helicities=rng.integers(-1, 2, is_leg.shape) * is_leg,
        process_ids=1200 * has_jets,
    )


@pytest.mark.parametrize("has_decay_chains", [False, True])
@pytest.mark.parametrize("extension", [".lhe", ".h5", ".hepmc"])
def test_round_trip_preserves_padding_helicities_and_process_numbers(tmp_path, extension, has_decay_chains):
    events, path = make_mixed_events(60, has_decay_chains=has_decay_chains), tmp_path / f"events{extension}"
    write_events(path, events)
    restored = read_events(path)
    assert restored.info == events.info
    for name in ("pdg", "momenta", "colours", "helicities", "process_ids", "resonances", "daughters"):
        np.testing.assert_allclose(getattr(restored, name), getattr(events, name), rtol=1e-12, err_msg=name)


@pytest.mark.parametrize("extension", [".lhe", ".h5"])
def test_pylhe_reads_only_real_particles(tmp_path, extension):
    events, path = make_mixed_events(40, has_decay_chains=True), tmp_path / f"events{extension}"
    write_events(path, events)
    file = pylhe.LHEFile.fromfile(path)
    assert [(each.procId, each.xSection, each.error) for each in file.init.procInfo] == [
        each[:3] for each in PROCESSES
    ]
    for index, event in zip(range(40), file.events, strict=True):
        is_leg = events.pdg[index] != 0
        legs = [(each.id, each.spin) for each in event.particles if each.status != 2]
        assert legs == list(zip(events.pdg[index, is_leg], events.helicities[index, is_leg], strict=True))
        assert len(event.particles) - len(legs) == np.count_nonzero(events.resonances[index])
        assert event.eventinfo.pid == events.process_ids[index]
    if extension == ".h5":
        with h5py.File(path) as tables:
            assert len(tables["particles"]) == 40 * tables["procInfo"][:, 1].max()


def test_pyhepmc_reads_process_numbers_and_helicities(tmp_path):
    events, path = make_mixed_events(20), tmp_path / "events.hepmc"
    write_events(path, events)
    with pyhepmc.open(path) as file:
        for index, event in zip(range(20), file, strict=True):
            assert event.attributes["signal_process_id"].astype(int) == events.process_ids[index]
            helicities = map(int, event.attributes["helicities"].astype(str).split())
            legs = zip((each.pid for each in event.particles), helicities, strict=True)
            expected = zip(events.pdg[index], events.helicities[index], strict=True)
            assert [pair for pair in legs if pair[1] != 9] == [pair for pair in expected if pair[0]]


def test_selection_has_the_cross_section_of_each_process(tmp_path):
    events = make_mixed_events(500)
    mask = events.momenta[:, 2, 3] > 0
    assert type(events).concatenate([events[mask], events[~mask]]).cross_section == events.cross_section
    assert np.unique(events[mask].selection.keys).size == 500
    write_events(tmp_path / "events.lhe", events[mask])
    processes = read_events(tmp_path / "events.lhe").info.processes
    expected = [events[mask & (events.process_ids == each.id)].cross_section for each in PROCESSES]
    assert [each.cross_section for each in processes] == pytest.approx(expected)


def test_merge_combines_each_process(tmp_path):
    other = (ProcessInfo(0, 101.0, 0.3, 4), ProcessInfo(1200, 74.25, 0.4, 6))
    write_events(tmp_path / "a.lhe", make_mixed_events(30, seed=1))
    write_events(tmp_path / "b.h5", make_mixed_events(10, 1, seed=2, generator="other", processes=other))
    merge([tmp_path / "a.lhe", tmp_path / "b.h5"], tmp_path / "both.lhe")
    merge([tmp_path / "both.lhe"], tmp_path / "both.h5")
    first, second = read_events(tmp_path / "both.h5").info.processes
    assert first == pytest.approx((0, 100.25, 0.3 * np.hypot(0.75, 0.25), 4))
    assert second.cross_section == pytest.approx(75.0)


def test_unlisted_process_number_is_refused(tmp_path):
    with pytest.raises(FileError, match="process number"):
        write_events(tmp_path / "events.lhe", make_mixed_events(10, processes=()))
