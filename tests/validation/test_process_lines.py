"""Process numbers and helicities of generated events, against MadEvent and the Standard Model's chirality.

The references are from MadGraph5_aMC@NLO 3.6.0 (MadEvent) at 13 TeV, with the model sm, NNPDF30_nnlo_as_0118, no cuts.
"""

import numpy as np
import pytest

import jaxdip
from tests.comparisons import compute_chi2_p_value, compute_mean_and_error
from tests.generation.test_whole_processes import check_showering

# The fractions of p p > t t~ with the helicities --, -+, +- and ++, and their errors. The scale is 173 GeV.
TOP_HELICITIES = {
    "gg": ([0.3549, 0.14339, 0.1372, 0.3645], [0.00364, 0.00267, 0.00262, 0.00366]),
    "qq": ([0.10033, 0.37293, 0.40723, 0.11951], [0.00579, 0.00931, 0.00945, 0.00623]),
}


def check_process_fractions(events):
    for process in events.info.processes:
        mean, error = compute_mean_and_error(events.weights * (events.process_ids == process.id))
        assert abs(mean - process.cross_section) < 4 * np.hypot(error, process.error)


def test_cross_section_of_each_line_matches_madevent():
    events = jaxdip.generate("p p > w+ h @1; p p > z h @2", 20_000, seed=1, settings={"model.name": "sm"})
    print(events.info.processes)
    expected = [(1, 0.73503, 0.00095), (2, 0.63596, 0.00085)]  # with the scale HT/2
    for process, (number, value, error) in zip(events.info.processes, expected, strict=True):
        assert process.id == number
        assert abs(process.cross_section - value) < 4 * np.hypot(process.error, error) < 0.02 * value
    np.testing.assert_array_equal(events.pdg[:, 2], np.where(events.process_ids == 1, 24, 23))
    check_process_fractions(events)


def test_top_helicities_match_madevent():
    events = jaxdip.generate("p p > t t~", 50_000, seed=1, settings={"model.name": "sm", "scales.mu": 173.0})
    is_gluonic = events.pdg[:, 0] == 21

    def compute_p_value(helicities, mask, fractions, errors):
        bins, weights = (helicities[mask, 2:] > 0) @ [2, 1], events.weights[mask] / events.weights[mask].sum()
        sums, squares = (np.bincount(bins, weights**power, 4) for power in (1, 2))
        return compute_chi2_p_value(sums, squares, fractions, np.square(errors), shape_only=True)

    for name, mask in (("gg", is_gluonic), ("qq", ~is_gluonic)):
        p_value = compute_p_value(events.helicities, mask, *TOP_HELICITIES[name])
        print(f"{name}: p = {p_value:.3g}")
        assert (
            p_value > 1e-4 > compute_p_value(events.helicities * [1, 1, 1, -1], mask, *TOP_HELICITIES[name])
        )


def test_two_multiplicities_are_left_handed_and_shower(tmp_path):
    settings = {"variations.scales": True}
    events = jaxdip.generate("p p > e+ ve @0; p p > e+ ve j @1", 1000, seed=1, settings=settings)
    np.testing.assert_array_equal(np.count_nonzero(events.pdg, axis=1), 4 + events.process_ids)
    assert not events.momenta[events.pdg == 0].any()
    np.testing.assert_allclose(events.momenta[:, :2].sum(1), events.momenta[:, 2:].sum(1), atol=1e-6)
    is_fermion = events.pdg != 21
    np.testing.assert_array_equal(events.helicities[is_fermion], -np.sign(events.pdg[is_fermion]))
    check_process_fractions(events)
    pythia = check_showering(events, tmp_path / "events.lhe")
    assert pythia.infoPython().nProcessesLHEF() == 2
    varied = jaxdip.reweight(jaxdip.read_events(tmp_path / "events.lhe"), {"wide": {"w_width": 2.2}})
    assert varied.variations[:, -1].mean() / events.weights.mean() == pytest.approx(2.0476 / 2.2, rel=0.03)
