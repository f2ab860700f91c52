"""Samples of processes with many subprocesses, compared with Sherpa's events and showered by Pythia."""

import json

import numpy as np
import pytest
import pythia8mc

import jaxdip
from tests import observables, references
from tests.comparisons import compute_chi2_p_value, compute_mean_and_error


@pytest.fixture(scope="module")
def z_two_jets():
    return jaxdip.prepare(references.get_card_path("pp_emepjj"), 50_000, seed=1)


def check_showering(events, path, *extra_options):
    """Assert that Pythia showers and hadronises the events, and reports their cross section. Return its instance."""
    jaxdip.write_events(path, events)
    pythia = pythia8mc.Pythia("", False)
    options = ["Print:quiet = on", "Beams:frameType = 4", f"Beams:LHEF = {path}", "PDF:lepton = off"]
    for option in [*options, "PartonLevel:MPI = off", *extra_options]:
        assert pythia.readString(option)
    assert pythia.init()
    showered_count = 0
    while not pythia.infoPython().atEndOfFile():
        showered_count += pythia.next()
    assert showered_count >= 0.995 * len(events)
    sigma, (mean, error) = 1e9 * pythia.infoPython().sigmaGen(), compute_mean_and_error(events.weights)
    assert sigma == pytest.approx(mean, abs=0.005 * np.abs(events.weights).mean())
    assert abs(sigma - events.cross_section) < 4 * np.hypot(error, events.error)
    return pythia


def test_distributions_agree_with_sherpa(z_two_jets):
    assert abs(references.compute_pull("pp_emepjj", z_two_jets.cross_section, z_two_jets.error)) < 4
    sherpa = json.loads((references.DATA_DIRECTORY / "sherpa_pp_emepjj.json").read_text())["histograms"]
    events = jaxdip.generate(z_two_jets, 50_000, seed=2)

    def find_failing_histograms(weights):
        actual, failed = observables.fill_histograms(events.momenta, events.pdg, weights), set()
        for name in actual:
            columns = [
                histogram[column]
                for histogram in (actual[name], sherpa[name])
                for column in ("sum_weights", "sum_squared_weights")
            ]
            if compute_chi2_p_value(*columns, shape_only=True) < 1e-4:
                failed.add(name)
        return failed

    assert not find_failing_histograms(events.weights)
    bias = (
        1
        + 0.2 * observables.compute_cos_theta(events.momenta, events.pdg)
        + 0.2 * np.all(events.pdg[:, :2] == 21, 1)
    )
    assert find_failing_histograms(events.weights * bias) >= {"cos_theta"}

    # The order of two identical particles is independent of their momenta.
    identical = events.momenta[events.pdg[:, 4] == events.pdg[:, 5], 4:]
    for quantity in (np.hypot(identical[..., 1], identical[..., 2]), identical[..., 0], identical[..., 3]):
        mean, error = compute_mean_and_error(np.sign(quantity[:, 0] - quantity[:, 1]))
        assert abs(mean) < 4 * error


@pytest.mark.parametrize("fixture_name", ["z_two_jets", "top_pair_jet"])
def test_pythia_showers_prepared_processes(fixture_name, request, tmp_path):
    events = jaxdip.generate(request.getfixturevalue(fixture_name), 600, seed=3)
    check_showering(events, tmp_path / "events.lhe")


def test_pythia_showers_lepton_collisions(tmp_path):
    events = jaxdip.generate(references.get_card_path("epem_jjj"), 600, seed=1)
    check_showering(events, tmp_path / "events.lhe")
    assert not events.resonances.size
