"""The features and symmetries of a surrogate follow the model, and so do the checks of a user's amplitude."""

import numpy as np
import pytest

import jaxdip
from jaxdip.config.user_functions import assign_amplitudes
from jaxdip.errors import CardError
from jaxdip.models.parameters import ModelPoint
from jaxdip.models.standard_model import build_point
from jaxdip.surrogate.feature_layout import build_layout
from tests.dipoles.test_limits import TOY


def build_model_layout(process, model):
    (subprocess,) = jaxdip.subprocesses(process, model)
    return build_layout(subprocess, build_point(subprocess.model))


def test_lepton_pair_has_the_pole_of_a_new_boson():
    layout = build_model_layout("u u~ > e- e+ g", TOY)
    assert layout.lepton_pair == (2, 3)
    np.testing.assert_allclose(layout.boson_pole, [1000.0**2, 1000 * 18.8])
    assert layout.pair_couplings[0, 0] > 0


def test_lepton_pair_with_a_higgs_resonance_is_not_factorised():
    layout = build_model_layout("b b~ > ta- ta+", "sm")
    assert layout.lepton_pair == ()
    assert 125.0**2 in layout.propagator_poles[0]


def test_coloured_resonance_is_a_feature():
    poles = build_model_layout("g u > u chi chi", TOY).propagator_poles
    assert [500.0**2, 500 * 2.292] in poles.T.tolist()


def test_massive_bottom_has_massive_dipoles():
    assert build_model_layout("g g > b b~ g", "sm").roles == ("jet", "jet", "heavy", "heavy", "jet")


@pytest.mark.parametrize(("model", "expected"), [("sm", [1, 0]), ("sm-full", [0, 1])])
def test_conjugation_needs_real_couplings(model, expected):
    assert build_model_layout("u u~ > w+ w-", model).beam_exchange[:2].tolist() == expected


def test_user_amplitude_needs_a_flavour_factor_of_one():
    (group,) = jaxdip.subprocesses("p p > e+ ve", "sm-ckm")
    factors = group.compute_flavour_factors(ModelPoint(group.model))
    assert factors.min() < 0.1
    assert assign_amplitudes({group.name: np.sum}, [group])[0] is not None
    with pytest.raises(CardError, match="times that of"):
        assign_amplitudes({"u s~ > e+ ve": np.sum}, [group])


def test_user_amplitude_needs_one_power_of_alpha_s():
    with pytest.raises(CardError, match="mixes powers"):
        assign_amplitudes(np.sum, jaxdip.subprocesses("u u > u u QED<=2"))
