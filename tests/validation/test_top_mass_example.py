"""The example that fits the top mass."""

from pathlib import Path

import pytest

from examples import top_mass_fit
from tests.test_examples import in_empty_directory, parse_numbers  # noqa: F401 (a fixture)


def test_top_mass_fit(capsys):
    mass, error = top_mass_fit.main()
    assert abs(mass - top_mass_fit.TRUE_MASS) < 4 * error < abs(mass - top_mass_fit.INITIAL_MASS)
    # About 4,000 events with σ ∝ m^-4.8 give 0.56 GeV from the rate alone, and the shape improves on that.
    assert 0.25 < error < 0.56
    assert parse_numbers(capsys.readouterr().out) == pytest.approx([mass, error, 171], abs=0.005)
    assert Path("top_mass_fit.png").is_file()
