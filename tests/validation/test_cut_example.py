"""The example that optimises a cut."""

from pathlib import Path

import numpy as np

from examples import cut_optimisation
from tests.test_examples import MODEL, in_empty_directory, parse_numbers  # noqa: F401 (a fixture)


def test_cut_optimisation(capsys):
    """The expected window is the optimum for a Breit-Wigner peak of 300 pb."""
    half_widths = np.linspace(1, 5, 401)
    signal = 300 * 2 / np.pi * np.arctan(2 * half_widths / MODEL.z_width)
    best = half_widths[np.argmax(signal**2 / (signal + cut_optimisation.BACKGROUND * 2 * half_widths))]
    window = cut_optimisation.main()
    np.testing.assert_allclose(window, [MODEL.z_mass - best, MODEL.z_mass + best], atol=0.25)
    np.testing.assert_allclose(parse_numbers(capsys.readouterr().out), window, atol=0.05)
    assert Path("cut_optimisation.png").is_file()
