"""Cross sections that a W width in the wrong propagator changes by large factors."""

import numpy as np
import pytest

import jaxdip

FORWARD_LEPTON = {"beams.energy": 1500.0, "cuts.lepton_pt": 0.01}


# The expected values, in pb, are from runs with both widths at 1e-9 GeV. The s-channel diagrams that
# e+ e- > e- ve~ w+ has in addition contribute about 0.01 pb at this energy.
@pytest.mark.parametrize(
    ("process", "settings", "precision", "expected", "expected_error"),
    [
        ("e- mu+ > e- vm~ w+", FORWARD_LEPTON, 0.02, 10.12, 0.10),
        ("e+ e- > e- ve~ w+", FORWARD_LEPTON, 0.02, 10.12, 0.10),
        ("e+ e- > w+ w- a", {"beams.energy": 250.0, "cuts.photon_pt": 0.05}, 0.005, 2.148, 0.017),
    ],
)
def test_physical_widths_give_the_narrow_width_result(process, settings, precision, expected, expected_error):
    result = jaxdip.cross_section(process, precision, settings=settings, seed=1)
    assert abs(result.value - expected) < 4 * np.hypot(result.error, expected_error)


def test_a_decayed_w_gives_the_cross_section_times_the_branching_ratio():
    model = jaxdip.StandardModel()
    partial_width = model.fermi_constant * model.w_mass**3 / (6 * np.pi * 2**0.5)
    result = jaxdip.cross_section("e- mu+ > e- vm~ ta+ vt", 0.02, settings=FORWARD_LEPTON, seed=1)
    # Non-resonant diagrams and the tails of the resonance are corrections of order Γ/M.
    systematic_error = model.w_width / model.w_mass * result.value
    assert abs(result.value - 10.12 * partial_width / model.w_width) < 4 * np.hypot(
        result.error, systematic_error
    )
