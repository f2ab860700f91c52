"""Event files of other models: long PDG ids, masses that differ between events, coloured resonances and SLHA cards."""

import xml.etree.ElementTree as ET
from dataclasses import replace

import numpy as np
import pyhepmc
import pylhe
import pytest

import jaxdip
from jaxdip.models.slha import format_param_card
from tests import references
from tests.sample_events import make_z_jets_events


def make_cascade_events(event_count, **settings):
    """u g > g ~u, ~u > u X, X > χ χ, with new particles in the second half only."""
    events = make_z_jets_events(event_count, **settings)
    is_new = np.arange(event_count)[:, None] >= event_count // 2
    return replace(
        events,
        pdg=np.where(is_new, [2, 21, -1000024, 999999999, 2, 21], events.pdg),
        masses=np.where(is_new, [0, 0, 181.5, 96.25, 0, 0], [0, 0, 0.000511, 0.000511, 0, 0]),
        resonances=np.where(is_new, [9000006, -100], [23, 0]),
        daughters=np.where(is_new, [0b011100, 0b001100], [0b001100, 0]),
    )


@pytest.mark.parametrize("extension", [".lhe", ".h5", ".hepmc"])
def test_round_trip(tmp_path, extension):
    events, path = make_cascade_events(20, slha="BLOCK MASS\n 6 173 # <t>\n"), tmp_path / f"events{extension}"
    jaxdip.write_events(path, events)
    actual = jaxdip.read_events(path)
    assert actual.info == events.info and actual[3:5].masses.shape == (2, 6)
    for name in ("pdg", "masses", "colours", "resonances", "daughters"):
        np.testing.assert_allclose(getattr(actual, name), getattr(events, name), rtol=1e-12)


def test_other_readers_see_nested_coloured_resonances(tmp_path):
    for name in ("events.lhe", "events.hepmc"):
        jaxdip.write_events(tmp_path / name, make_cascade_events(2))
    _, event = pylhe.LHEFile.fromfile(tmp_path / "events.lhe").events
    assert [
        (each.id, each.status, each.mother1, each.color1, each.color2) for each in event.particles[2:]
    ] == [
        (9000006, 2, 1, 503, 0),
        (-100, 2, 3, 0, 0),
        (-1000024, 1, 4, 0, 0),
        (999999999, 1, 4, 0, 0),
        (2, 1, 3, 503, 0),
        (21, 1, 1, 502, 503),
    ]
    with pyhepmc.open(tmp_path / "events.hepmc") as file:
        _, event = file
        squark = event.particles[4]
        assert (squark.pid, squark.attributes["flow1"].astype(int)) == (9000006, 503)
        assert [each.pid for each in squark.children] == [-100, 2]


def test_pdg_id_beyond_32_bits_is_refused(tmp_path):
    events = make_z_jets_events(2)
    with pytest.raises(jaxdip.FileError, match="PDG id"):
        jaxdip.write_events(tmp_path / "events.lhe", replace(events, pdg=events.pdg * 10**9))


def test_mssm_header_lets_pythia_compute_sparticle_decays(tmp_path):
    widths = "DECAY    6 1.5e+00\nDECAY 1000021 5.5e+00\nDECAY 1000022 0.0e+00\n"
    card, path = f"BLOCK NMIX\nBLOCK UMIX\nBLOCK VMIX\n{widths}", tmp_path / "events.lhe"
    jaxdip.write_events(path, make_cascade_events(2, slha=card))
    header = ET.parse(path).find("header/slha").text
    assert header.startswith("\nBLOCK MODSEL\n") and jaxdip.read_events(path).info.slha == card
    assert header.endswith(widths.replace("DECAY 1000021", "# DECAY 1000021"))


def test_merge_keeps_the_slha_block(tmp_path):
    card = format_param_card(jaxdip.load_model(references.DATA_DIRECTORY / "ufo" / "toy"), {"MZp": 750.0})
    paths = [tmp_path / "first.h5", tmp_path / "second.lhe"]
    for seed, path in enumerate(paths):
        jaxdip.write_events(path, make_cascade_events(4, slha=card, seed=seed))
    jaxdip.merge(paths, tmp_path / "merged.lhe")
    assert ET.parse(tmp_path / "merged.lhe").find("header/slha").text == "\n" + card
    assert "BLOCK QNUMBERS 9000032" in card and jaxdip.read_events(tmp_path / "merged.lhe").masses.shape == (
        8,
        6,
    )
