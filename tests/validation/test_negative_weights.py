"""Negative weights, from a user's amplitude to Pythia."""

import numpy as np

import jaxdip
from tests.comparisons import compute_mean_and_error
from tests.generation.test_whole_processes import check_showering


def test_negative_weights_pass_through_a_positive_surrogate_and_pythia(top_pair_jet, tmp_path):
    """The surrogate is always positive, and this |M|² is negative for a top with |pz| > 400 GeV."""

    def compute_sign(momenta):
        return np.where(np.abs(momenta[:, 2, 3]) > 400, -1.0, 1.0)

    def compute_signed_m2(momenta):
        return compute_sign(momenta) * top_pair_jet.evaluators[0].evaluate_exact(momenta.transpose(1, 2, 0))

    amplitude, settings = (
        jaxdip.ExternalAmplitude(compute_signed_m2, seconds=2e-6),
        {"surrogate.model": "default"},
    )
    events = jaxdip.generate("g g > t t~ g", 5000, seed=1, amplitudes=amplitude, settings=settings)
    np.testing.assert_array_equal(np.sign(events.weights), compute_sign(events.momenta))
    assert events.summary["negative_fraction"] > 0.1 and events.summary["efficiency_stage2"] < 1
    unsigned = jaxdip.generate(top_pair_jet, 20_000, seed=2)
    mean, error = compute_mean_and_error(unsigned.weights * compute_sign(unsigned.momenta))
    assert (
        abs(events.cross_section - mean) < 4 * np.hypot(error, events.error) < unsigned.cross_section - mean
    )
    check_showering(events[:800], tmp_path / "events.lhe")
