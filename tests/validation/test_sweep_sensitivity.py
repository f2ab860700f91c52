"""The checks of the sweep detect a planted bias."""

import numpy as np

from tests.sweep.test_sweep_small import (
    checker,  # noqa: F401 (a fixture)
    collect_statuses,
)


def test_sampler_and_slice_checks_detect_a_missing_region(checker):  # noqa: F811
    """The total lacks the events with the softest photons, as if their channel were never sampled."""
    sample = checker.reference_sample
    (photon_pt,) = checker.integrator.build_final_state(sample.momenta).compute_values("photon_pt")
    threshold = np.quantile(photon_pt, 0.15, weights=sample.weights, method="inverted_cdf")
    checker.cross_section = checker.compute_cross_section(checker.case.cuts | {"photon_pt": float(threshold)})
    assert collect_statuses(checker.check_sampler()) == {"sampler": "fail"}
    assert collect_statuses(checker.check_slices()) == {"slices": "fail", "sampler/slice": "pass"}
