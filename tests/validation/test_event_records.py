"""Generated events of named models: flavours, masses, signs and variation weights."""

import json

import numpy as np
import pylhe
import pytest

import jaxdip
from tests import references
from tests.cli.conftest import run_command as run_command
from tests.comparisons import compute_mean_and_error

TOY = str(references.DATA_DIRECTORY / "ufo" / "toy")


def test_flavours_follow_the_ckm_matrix():
    settings = {"model.name": "sm-ckm", "model.parameters.lamWS": 0.4}
    events = jaxdip.generate("w+ > j j", 4000, seed=1, settings=settings)
    pairs = np.sort(events.pdg[:, 1:], 1)
    counts = [np.all(pairs == pair, 1).sum() for pair in ([-1, 2], [-3, 4], [-3, 2], [-1, 4])]

    def compute_max_pull(wolfenstein_lambda):
        expected = np.repeat([1 - wolfenstein_lambda**2 / 2, wolfenstein_lambda], 2) ** 2
        expected *= len(events) / expected.sum()
        return np.max(np.abs(counts - expected) / np.sqrt(expected * (1 - expected / len(events))))

    assert compute_max_pull(0.4) < 4 < compute_max_pull(0.3)


def test_masses_follow_the_flavours():
    settings = {"model.name": "sm-lepton_masses", "model.parameters.MM": 20.0}
    events = jaxdip.generate("z > l+ l-", 500, seed=1, settings=settings)
    np.testing.assert_array_equal(events.masses[:, 1], np.where(events.pdg[:, 1] == -13, 20, 0.000511))
    np.testing.assert_allclose(events.momenta**2 @ [1, -1, -1, -1], events.masses**2, atol=1e-8)
    assert set(events.pdg[:, 1]) == {-11, -13} and events.info.alpha_qed == pytest.approx(1 / 132.507)


@pytest.mark.parametrize("colour", ["summed", "sampled"])
def test_scale_variation_of_mixed_orders_equals_a_run_at_that_scale(colour):
    process = "u u~ > d d~ QED<=2"
    settings = {"model.name": "sm", "amplitudes.colour": colour, "cuts.jet_pt": 40, "cuts.ht": [80, 95]}
    settings |= {"scales.mu": 10, "cuts.jet_y": 1}
    events = jaxdip.generate(process, 20_000, seed=1, settings=settings | {"variations.scales": True})
    expected = jaxdip.cross_section(process, 0.002, seed=2, settings=settings | {"scales.mur_factor": 2})
    column = [(each.mur, each.muf) for each in events.info.variations].index((2, 1))
    ratio, ratio_error = compute_mean_and_error(events.variations[:, column] / events.weights.mean())
    error = np.hypot(np.hypot(ratio_error * events.cross_section, ratio * events.error), expected.error)
    assert abs(ratio * events.cross_section - expected.value) < 4 * error
    # Without a new evaluation of the amplitude, the weights would scale like those of pure QCD.
    pdf = jaxdip.load_pdf()
    qcd_ratio = float(pdf.alpha_s(20.0) / pdf.alpha_s(10.0)) ** 2
    assert abs(qcd_ratio * events.cross_section - expected.value) > 10 * error
    np.testing.assert_allclose(events.variations[:, 0], events.weights, rtol=1e-6)


def test_interference_has_negative_weights_in_every_format(run_command, tmp_path):
    process = "u u~ > t t~ NP^2==1"
    me = jaxdip.matrix_element(process, TOY)
    point = 500 * np.array([[1, 0, 0, 1], [1, 0, 0, -1], [1, 0.93823, 0, 0], [1, -0.93823, 0, 0]])
    ctg = -float(np.sign(me(point, {"ctG": 1.0})))
    options = ["-s", f"model.name={TOY}", "--set", f"model.parameters.ctG={ctg}", "--seed", 1, "--json"]
    code, stdout, _ = run_command("generate", process, "-n", 500, "-o", "events.lhe", *options)
    summary = json.loads(stdout)
    assert code == 0 and summary["cross_section_pb"] < 0 and summary["model_parameters"] == {"ctG": ctg}
    file = pylhe.LHEFile.fromfile("events.lhe")
    init = file.init
    assert len(list(file.events)) == 500  # reading to the end closes the file
    assert init.initInfo.weightingStrategy == -4
    assert init.procInfo[0].xSection == pytest.approx(summary["cross_section_pb"])
    for name in ("events.h5", "events.hepmc"):
        jaxdip.merge(["events.lhe"], name)
        events = jaxdip.read_events(name)
        assert events.weights.max() < 0 and events.weights.mean() == pytest.approx(
            events.cross_section, rel=0.02
        )
        # The top has the quark's colour after a gluon, and the antitop's after a photon or a Z'.
        top_colour = events.colours[:, 2, 0]
        is_octet = top_colour == events.colours[:, :2, 0].max(1)
        assert np.all(is_octet ^ (top_colour == events.colours[:, 3, 1])) and is_octet.mean() > 0.5
    jaxdip.report(
        process, tmp_path / "report.html", seed=1, settings={"model.name": TOY, "model.parameters.ctG": ctg}
    )
