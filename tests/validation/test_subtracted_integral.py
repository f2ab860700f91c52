"""A subtracted integral against Sherpa."""

from tests.integrands.test_real import compute_sherpa_pull, integrate_with_technical_cuts


def test_integral_matches_sherpa_and_is_independent_of_the_technical_cut():
    result, (fine_pull, coarse_pull) = integrate_with_technical_cuts(
        "p p > e- e+", (1e-6, 1e-8, 0.1), 0.02, 100_000
    )
    assert (
        compute_sherpa_pull("p p > e- e+", result.value, result.error)
        < 4
        < compute_sherpa_pull("p p > e- e+", 1.1 * result.value, result.error)
    )
    assert fine_pull < 4 < coarse_pull
    assert 0 < result.negative_fraction < 1
