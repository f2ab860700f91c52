"""The choice of each event's flavours, and the features that several process lines exclude."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxdip
from jaxdip.generation.flavours import build_flavour_table, sample_flavours
from jaxdip.integrands.weights import get_parton_rows
from tests.comparisons import compute_chi2_p_value

TWO_MULTIPLICITIES = "u u~ > e- e+; u u~ > e- e+ g"


def test_flavours_follow_the_luminosity_and_the_flavour_factors():
    groups = list(jaxdip.subprocesses(["p p > l- l+", "p p > l- l+ j"]))
    groups = [
        replace(each, flavour_factors=tuple(str(row % 3) for row in range(1, len(each.flavours) + 1)))
        for each in groups
    ]
    rng, point, count = np.random.default_rng(1), jaxdip.StandardModel(), 20_000
    table, pdf_values = build_flavour_table(groups, point), rng.uniform(-1, 1, (11, 2))
    for index, group in enumerate(groups):
        rows, partons = jax.jit(sample_flavours)(
            table, index, np.repeat(pdf_values[..., None], count, -1), rng.random((2, count))
        )
        np.testing.assert_array_equal(get_parton_rows(table.pdg[rows, :2]).T, partons)
        rows = np.asarray(rows) - sum(len(each.flavours) for each in groups[:index])
        first, second = get_parton_rows(np.array(group.flavours)[:, :2]).T
        luminosity = np.abs(pdf_values[first, 0] * pdf_values[second, 1])
        actual = np.bincount(rows, minlength=len(group.flavours))
        weights = luminosity * group.compute_flavour_factors(point)
        expected, biased = (count * each / each.sum() for each in (weights, luminosity))
        assert not actual[weights == 0].any()
        assert compute_chi2_p_value(actual, expected / 2, expected, expected / 2) > 1e-4
        assert compute_chi2_p_value(actual, biased / 2, biased, biased / 2) < 1e-4


@pytest.mark.parametrize(
    ("function", "process", "options", "message"),
    [
        ("integrand", TWO_MULTIPLICITIES, {}, "same kinds of legs"),
        ("subtracted_integrand", TWO_MULTIPLICITIES, {}, "one process line"),
        ("generate", TWO_MULTIPLICITIES, {"cut": lambda p: p[:, 2, 0] > 0}, "one multiplicity"),
        ("generate", TWO_MULTIPLICITIES, {"amplitudes": lambda p: p[:, 2, 0]}, "different multiplicity"),
        ("generate", "u u~ > e- e+; e- e+ > mu- mu+", {}, "same beams"),
        ("generate", "z > e- e+; w+ > e+ ve", {}, "same particle"),
    ],
)
def test_unsupported_combination_of_lines_is_refused(function, process, options, message):
    with pytest.raises(jaxdip.JaxdipError, match=message):
        getattr(jaxdip, function)(process, **options)
