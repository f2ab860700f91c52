"""Automatic widths, and the warnings about given ones."""

import math

import jax
import numpy as np
import pytest

import jaxdip
from jaxdip.amplitudes.decay_widths import (
    compute_widths,
    list_three_body_channels,
    list_two_body_channels,
    sum_partial_widths,
)
from jaxdip.config.card import read_card
from jaxdip.config.model_settings import load_card_model
from jaxdip.config.model_validation import list_width_warnings
from jaxdip.config.run_config import resolve_config
from jaxdip.models.parameters import ModelPoint
from jaxdip.models.particles import HIGGS
from tests.models.ufo_files import TOY

PROCESS = "u u~ > e- e+"


def load_toy(**parameters):
    return load_card_model(
        read_card({"process": PROCESS, "model": {"name": str(TOY), "parameters": parameters}}).model
    )


def test_a_scalar_width_and_its_derivative_match_the_formula():
    def compute_expected(mass):
        return 0.5**2 * mass * (1 - (100 / mass) ** 2) ** 2 / (16 * math.pi)

    model = load_toy(WS3="Auto", MS3=700)
    assert model.auto_widths == ("WS3",)
    assert model.parameters["WS3"] == pytest.approx(compute_expected(700), rel=1e-10)
    differentiate = jax.jit(
        jax.value_and_grad(lambda mass: compute_widths(model, ["WS3"], {"MS3": mass})["WS3"])
    )
    np.testing.assert_allclose(differentiate(600.0), jax.value_and_grad(compute_expected)(600.0), rtol=1e-10)
    assert differentiate(90.0) == (0, 0)


def test_an_automatic_width_follows_the_parameters_of_an_amplitude():
    model = load_toy(WZp="auto")
    me = jaxdip.matrix_element(PROCESS, model)
    momenta = 500.0 * np.array([[1, 0, 0, 1], [1, 0, 0, -1], [1, 1, 0, 0], [1, -1, 0, 0]])
    width = load_toy(WZp="auto", gVq=0.5).parameters["WZp"]
    assert width > 2 * model.parameters["WZp"]
    np.testing.assert_allclose(me(momenta, {"gVq": 0.5}), me(momenta, {"gVq": 0.5, "WZp": width}), rtol=1e-10)


def test_only_a_width_can_be_automatic():
    with pytest.raises(jaxdip.ModelError, match="'gVq' cannot be \"auto\""):
        load_toy(gVq="auto")


def test_the_higgs_branching_ratios_sum_to_at_most_one():
    point = jaxdip.StandardModel()
    fermions = sum_partial_widths(list_two_body_channels(point.model, HIGGS), point)
    bosons = sum_partial_widths(list_three_body_channels(point, HIGGS), point)
    yukawas = 3 * point.bottom_yukawa_mass**2 + point.tau_yukawa_mass**2
    assert fermions == pytest.approx(point.fermi_constant * 125 * yukawas / (4 * math.sqrt(2) * math.pi))
    assert 0.8 < (fermions + bosons) / point.higgs_width <= 1


def test_a_contradicting_width_is_named():
    groups = jaxdip.subprocesses(PROCESS, model := load_toy())
    assert list_width_warnings(groups, ModelPoint(model)) == []
    for changes in ({"MZp": 5000.0}, {"WZp": 100.0}):
        (warning,) = list_width_warnings(groups, ModelPoint(model, changes))
        assert "WZp" in warning


def test_the_top_width_is_checked_only_where_it_is_used():
    resolve_config(read_card("g g > t t~", {"model.top_mass": 250}))
    with pytest.raises(jaxdip.CardError, match=r"Set model\.top_width, .* about 4\.9\d GeV"):
        resolve_config(read_card("e+ e- > t w- b~", {"model.top_mass": 250, "beams.energy": 400}))
