"""A two-dimensional histogram against generated events."""

import numpy as np

import jaxdip
from tests.studies.test_cross_section_function import (
    EDGES,
    compute_mass_and_positron_pz,
    generator,  # noqa: F401 (a fixture)
    sigma,  # noqa: F401 (a fixture)
)


def test_histogram_of_two_axes_matches_generated_events(generator, sigma):  # noqa: F811
    edges = EDGES, [-np.inf, 0, np.inf]
    value, error = sigma.estimate(observable=compute_mass_and_positron_pz, edges=edges, normalise=True)
    events = jaxdip.generate(generator, 4000, seed=2)
    columns = np.asarray(compute_mass_and_positron_pz(events.momenta, events.pdg)).T
    expected = np.histogram2d(*columns, edges, weights=events.weights / events.weights.sum())[0]
    error = np.hypot(error, np.sqrt(expected / len(events)))
    np.testing.assert_array_less(np.abs(value - expected), 4 * error)
    assert np.any(np.abs(value - expected[:, ::-1]) > 4 * error)
