"""The splittings and the massive emitters and spectators that tests/dipoles/test_limits.py does not cover."""

import pytest

from tests.dipoles.test_limits import check_collinear, check_quasi_collinear, check_soft


@pytest.mark.parametrize(
    ("process", "i", "j"),
    [
        ("u g > t t~ u", 0, 4),  # incoming q → g q
        ("e+ e- > t t~ g g", 4, 5),  # g → g g
        ("e+ e- > t t~ u u~", 4, 5),  # g → q q̄
    ],
)
def test_collinear_limit_with_massive_spectators(process, i, j):
    check_collinear(process, i, j)


@pytest.mark.parametrize(("process", "i", "j"), [("e+ e- > t t~ g g", 2, 5), ("e+ e- > t t~ u u~", 2, 3)])
def test_quasi_collinear_limit(process, i, j):
    check_quasi_collinear(process, i, j)


@pytest.mark.parametrize("process", ["e+ e- > t t~ g g", "a g > t t~ g"])
def test_soft_limit_with_three_partons_and_masses(process):
    check_soft(process)
