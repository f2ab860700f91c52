"""Cross sections against every reference value, and their quoted errors against the scatter over seeds."""

import json

import numpy as np
import pytest

import jaxdip
from tests import references
from tests.comparisons import compute_mean_and_error

SEED_COUNT = 30
SHERPA_REFERENCES = json.loads((references.DATA_DIRECTORY / "sherpa_cross_sections.json").read_text())[
    "processes"
]


@pytest.mark.parametrize("name", references.CROSS_SECTIONS["cross_sections"])
def test_cross_section_matches_the_reference(name):
    result = jaxdip.cross_section(references.get_card_path(name), 0.003, seed=1)
    pull = references.compute_pull(name, result.value, result.error)
    print(f"{name}: {result.value:.6g} ± {result.error:.2g}, pull {pull:.1f}")
    assert result.error <= 0.003 * result.value and abs(pull) < 4


@pytest.mark.parametrize("process", SHERPA_REFERENCES)
def test_cross_section_matches_sherpa(process):
    reference = SHERPA_REFERENCES[process]
    result = jaxdip.cross_section(
        process, 0.003, settings=reference["settings"] | {"scales.mu": 91.188}, seed=1
    )
    pull, biased_pull = (
        (factor * result.value - reference["sigma_pb"]) / np.hypot(result.error, reference["error_pb"])
        for factor in (1, 1.06)
    )
    print(f"{process}: {result.value:.6g} ± {result.error:.2g}, pull {pull:.1f}")
    assert abs(pull) < 4 < abs(biased_pull)


@pytest.mark.parametrize("name", ["uux_ttx", "ug_ug", "epem_jjj"])
def test_scatter_over_seeds_matches_the_quoted_error(name):
    """These three references come from quadrature, so they are much more precise than one run."""
    generators = [
        jaxdip.prepare(references.get_card_path(name), 1000, seed=seed) for seed in range(SEED_COUNT)
    ]
    values, errors = np.array([(generator.cross_section, generator.error) for generator in generators]).T
    width, (mean, error) = np.std((values - values.mean()) / errors, ddof=1), compute_mean_and_error(values)
    print(f"{name}: width {width:.2f}, pull of the mean {references.compute_pull(name, mean, error):.1f}")
    tolerance = 4 / (2 * SEED_COUNT - 2) ** 0.5
    assert abs(width - 1) < tolerance < abs(3 * width - 1)
    assert (
        abs(references.compute_pull(name, mean, error))
        < 4
        < abs(references.compute_pull(name, 1.003 * mean, error))
    )
