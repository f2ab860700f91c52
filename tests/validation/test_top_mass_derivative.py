"""The derivative of a cross section by the top mass."""

from dataclasses import replace

import jax
import pytest

import jaxdip
from tests import references


def test_top_mass_derivative_of_a_cross_section():
    sigma = jaxdip.cross_section_function(references.get_card_path("uux_ttx"), seed=1)
    value, gradient = jax.value_and_grad(sigma)(jaxdip.StandardModel())
    exact = references.CROSS_SECTIONS["derivatives"]["uux_ttx"]["top_mass"]
    assert gradient.top_mass == pytest.approx(exact, rel=0.01)
    assert gradient.alpha_s == pytest.approx(2 * value / 0.118)
    assert gradient.z_mass == 0
    with pytest.raises(jaxdip.CardError, match="not add or remove"):
        sigma(cuts=replace(sigma.cuts, lepton_pt=10.0))
