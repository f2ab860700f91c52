"""Pythia showers the colour flows, resonances and new particles of generated events."""

import numpy as np
import pytest
import pythia8mc

import jaxdip
from tests.generation.test_whole_processes import check_showering
from tests.validation.test_ufo_loading import require_model


def test_pythia_showers_a_w_with_two_jets(tmp_path):
    events = jaxdip.generate("p p > e+ ve j j", 600, seed=1)
    check_showering(events, tmp_path / "events.lhe")
    assert set(events.resonances.ravel()) == {24}


def test_pythia_showers_top_pairs_with_two_jets(tmp_path):
    check_showering(jaxdip.generate("p p > t t~ j j", 600, seed=1), tmp_path / "events.lhe")


@pytest.mark.parametrize(
    ("model", "process", "parameters", "pdg", "options"),
    [
        pytest.param("heft", "p p > h j", {"MH": 130.0}, 25, [], id="heft"),
        pytest.param("sm", "g g > b b~ h", {}, 25, [], id="bbh"),
        pytest.param(
            "SMEFTsim_topU3l_MwScheme_UFO-massless",
            "p p > t t~ j NP<=1",
            {"ctGRe": 1.0},
            6,
            [],
            id="smeft",
        ),
        pytest.param("MSSM_SLHA2", "p p > go go", {}, 1000021, [], id="mssm"),
        pytest.param(
            "sleptoquark_UE_UFO",
            "p p > s1 s1~",
            {},
            1000,
            ["HadronLevel:all = off"],  # it has no decays
            id="leptoquark",
        ),
    ],
)
def test_pythia_takes_the_particles_of_a_named_model(tmp_path, model, process, parameters, pdg, options):
    if model not in ("sm", "heft"):
        require_model(model.partition("-")[0])
    events = jaxdip.generate(
        process, 300, seed=1, settings={"model": {"name": model, "parameters": parameters}}
    )
    pythia = check_showering(events, tmp_path / "events.lhe", *options)
    if pdg not in jaxdip.load_model("sm").particles:  # Pythia keeps its own pole masses of the Standard Model
        assert pythia.particleData.m0(pdg) == pytest.approx(events.masses[np.abs(events.pdg[0]) == pdg][0])


@pytest.mark.parametrize(
    ("process", "settings", "expected"),
    [
        (
            "e+ e- > mu+ mu- b b~",
            {"beams.energy": 125, "cuts.dilepton_mass": 60, "cuts.durham_y": 0.01},
            {23, 25},
        ),
        ("u d~ > b e+ ve b~ QCD=0", {}, {6, 24}),
    ],
)
def test_shower_preserves_the_masses_of_resonances(tmp_path, process, settings, expected):
    events, path = jaxdip.generate(process, 200, seed=1, settings=settings), tmp_path / "events.lhe"
    jaxdip.write_events(path, events)
    assert expected <= set(events.resonances.ravel())
    pythia = pythia8mc.Pythia("", False)
    options = ["Print:quiet = on", "Beams:frameType = 4", f"Beams:LHEF = {path}", "PDF:lepton = off"]
    assert all(map(pythia.readString, [*options, "PartonLevel:MPI = off", "HadronLevel:all = off"]))
    assert pythia.init()
    for momenta, pdgs, masks in zip(events.momenta, events.resonances, events.daughters, strict=True):
        assert pythia.next()
        record = [pythia.event[index] for index in range(pythia.event.size())]
        actual = [
            sum(
                (record[each].p() for each in particle.daughterListRecursive() if record[each].isFinal()),
                pythia8mc.Vec4(),
            )
            for particle in record
            if particle.status() == -22
        ]
        totals = (masks[pdgs != 0, None] >> np.arange(len(momenta)) & 1) @ momenta
        np.testing.assert_allclose(
            sorted(each.mCalc() for each in actual), np.sort(np.sqrt(totals**2 @ [1, -1, -1, -1])), rtol=1e-5
        )


@pytest.mark.parametrize(
    ("process", "expected"),
    [
        pytest.param(
            "p p > t t~, (t > w+ b, w+ > l+ vl), (t~ > w- b~, w- > l- vl~)",
            {(2, 3): 24, (2, 3, 4): 6, (5, 6): -24, (5, 6, 7): -6},
            id="dileptonic",
        ),
        pytest.param("u u~ > z z, z > j j, z > e+ e-", {(2, 3): 23, (4, 5): 23}, id="hadronic"),
    ],
)
def test_decay_chain_has_all_its_resonances(tmp_path, process, expected):
    events = jaxdip.generate(process, 400, seed=1, settings={"model.name": "sm"})
    lines = sorted((sum(1 << leg for leg in legs), pdg) for legs, pdg in expected.items())
    for extension in (".lhe", ".h5", ".hepmc"):
        jaxdip.write_events(path := tmp_path / f"record{extension}", events)
        restored = jaxdip.read_events(path)
        np.testing.assert_array_equal(restored.helicities, events.helicities)
        for masks, pdgs in zip(restored.daughters, restored.resonances, strict=True):
            assert sorted(zip(masks[pdgs != 0], pdgs[pdgs != 0], strict=True)) == lines
    is_neutrino = np.isin(np.abs(events.pdg), (12, 14))
    np.testing.assert_array_equal(events.helicities[is_neutrino], -np.sign(events.pdg[is_neutrino]))
    check_showering(events, tmp_path / "events.lhe")
