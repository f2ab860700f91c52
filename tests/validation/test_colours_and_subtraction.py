"""The larger cases of tests/amplitudes/test_colour_sampling.py and tests/integrands/test_real.py."""

import pytest

import jaxdip
from tests import references
from tests.amplitudes.test_colour_sampling import check_sum_over_assignments
from tests.integrands.test_real import find_failing_limits, integrate_with_technical_cuts


@pytest.mark.parametrize(
    "name", ["gg_gggg", "gg_ttxuux", "udx_epveuux", "epem_ddxggg", "gg_emepggddx", "gg_ttxggg"]
)
def test_sum_over_assignments(name):
    process, momenta, m2, model = references.load_matrix_element(name)
    check_sum_over_assignments(jaxdip.matrix_element(process), momenta[:1], m2[:1], model)


@pytest.mark.parametrize("process", ["p p > e+ ve", "p p > e- ve~", "p p > e- ve~ j", "p p > e- e+ j"])
def test_dipoles_match_the_real_emission_in_every_limit(process):
    assert not find_failing_limits(process)


def test_technical_cut_with_a_jet():
    result, (fine_pull, coarse_pull) = integrate_with_technical_cuts(
        "p p > e+ ve j", (1e-6, 1e-8, 0.01), 0.03, 600_000
    )
    print(f"{result.value:.4g} ± {result.error:.2g}, pulls {fine_pull:.1f} and {coarse_pull:.1f}")
    assert fine_pull < 4 < coarse_pull
