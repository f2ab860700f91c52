"""Amplitudes of named models, with coupling orders, filters, polarisations and decay chains."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxdip
from jaxdip.amplitudes import inputs
from jaxdip.amplitudes.amplitude import Amplitude
from jaxdip.models.model import Particle, Vertex
from jaxdip.models.standard_model import build_point
from jaxdip.processes.subprocesses import parse_subprocess
from tests import references
from tests.amplitudes.evaluation import compute_reference_m2, sample_momenta

REFERENCES = json.loads((references.DATA_DIRECTORY / "model_amplitudes.json").read_text())
TOY = str(references.DATA_DIRECTORY / "ufo" / "toy")
# One of each kind. tests/validation/test_model_amplitudes.py has all of them, with the public UFO models.
QUICK_NAMES = """
heft_gg_hg sm_ckm_ub_dt sm_leptonmasses_mupmum_taptam sm_gg_ttx_top_width sm_ud_udepem__qcdsq2 sm_ud_udepem__qed4
sm_epem_epem__viaz sm_udx_udxh_vbf sm_pol_uux_wpLwmR sm_pol_chain_uux_wp0wmT sm_chain_uux_zz_eeee__once
sm_chain_uux_ttx_dileptonic
"""


@pytest.mark.parametrize("name", QUICK_NAMES.split())
def test_agrees_with_madgraph(name):
    reference = REFERENCES[name]
    amplitude = jaxdip.matrix_element(reference["process"], reference["model"], keep_widths=True)
    values = compute_reference_m2(amplitude, np.array(reference["momenta"]), reference["parameters"])
    np.testing.assert_allclose(values, reference["m2"], rtol=1e-9)


@pytest.mark.parametrize(
    ("process", "model"),
    [("g g > h1 g g", "heft"), ("g g > w+ w- b b~", "sm-no_b_mass"), ("g g > t t~ g NP<=2", TOY)],
)
def test_gluon_ward_identity(process, model):
    amplitude = jaxdip.matrix_element(process, model)
    momenta, leg_count = sample_momenta(amplitude.subprocess, 3), len(amplitude.subprocess.pdg)
    # With a selected helicity the beam's wavefunction is read from its rows, where its momentum can replace it.
    polarised = Amplitude(replace(amplitude.subprocess, polarisations=((1,), *[()] * (leg_count - 1))))

    def replace_polarisation(rows):
        for component in range(8):
            source = inputs.get_leg_row(0, inputs.MOMENTUM + component % 4, leg_count)
            rows[inputs.get_leg_row(0, inputs.POLARISATIONS + component, leg_count)] = rows[source]

    violation = compute_reference_m2(polarised, momenta, edit=replace_polarisation)
    assert np.all(violation < 1e-20 * compute_reference_m2(amplitude, momenta))


def test_squared_orders_add_up_and_have_the_derivative_of_the_whole():
    whole = jaxdip.matrix_element("g g > t t~ NP<=1", TOY)
    momenta, model = sample_momenta(whole.subprocess, 3), whole.subprocess.model
    parts = [jaxdip.matrix_element(f"g g > t t~ NP<=1 NP^2=={power}", TOY) for power in range(3)]
    values = [compute_reference_m2(part, momenta) for part in parts]
    np.testing.assert_allclose(sum(values), compute_reference_m2(whole, momenta), rtol=1e-11)
    assert whole.mixes_alpha_s_powers and parts[1].is_indefinite and not whole.is_indefinite
    coefficients = {name: value for name, value in model.parameters.items() if name.startswith("c")}
    slope = jax.jacfwd(
        lambda scale: whole(momenta, {name: scale * each for name, each in coefficients.items()})
    )(0.0)
    np.testing.assert_allclose(slope, values[1], rtol=1e-10)


def test_running_of_mixed_powers_equals_another_alpha_s():
    amplitude = jaxdip.matrix_element("u u~ > t t~ QED<=2", "sm")
    momenta, point = sample_momenta(amplitude.subprocess, 3), build_point(amplitude.subprocess.model)
    running = amplitude.evaluate_points(momenta.transpose(1, 2, 0), point, 3, alpha_s_ratio=np.full(3, 0.5))
    expected = compute_reference_m2(amplitude, momenta, {"aS": 0.059})
    np.testing.assert_allclose(running * 0.5**amplitude.alpha_s_power, expected, rtol=1e-12)


def test_flavour_factors_give_each_assignment_its_amplitude():
    parameters, compared_count = {"lamWS": 0.4, "rhoWS": -0.3}, 0
    for group in jaxdip.subprocesses("p p > l+ vl j", "sm-ckm_no_b_mass"):
        momenta = sample_momenta(group, 2)
        first = compute_reference_m2(Amplitude(group), momenta, parameters)
        factors = group.compute_flavour_factors(build_point(group.model, parameters))
        for row, factor in zip(group.flavours, factors, strict=True):
            value = compute_reference_m2(Amplitude(replace(group, flavours=(row,))), momenta, parameters)
            np.testing.assert_allclose(value, factor * first, rtol=1e-11)
            compared_count += factor != 1
    assert compared_count > 20


def test_a_vetoed_s_channel_vanishes_inside_its_window():
    vetoed = Amplitude(parse_subprocess("u u~ > e+ e- $ z"))
    for energy, equivalent in ((100.0, "u u~ > e+ e- / z"), (130.0, "u u~ > e+ e-")):
        momenta = sample_momenta(vetoed.subprocess, 2, energy=energy)
        expected = compute_reference_m2(jaxdip.matrix_element(equivalent), momenta)
        np.testing.assert_allclose(compute_reference_m2(vetoed, momenta), expected, rtol=1e-12)


def test_a_custom_propagator_equal_to_the_standard_one_changes_nothing():
    model = jaxdip.load_model("sm")
    denominator = "P('mu', id)*P('mu', id) - Mass(id)**2 + complex(0,1)*Mass(id)*Width(id)"
    numerators = {
        6: "Gamma('mu', 1, 2)*P('mu', id) + Mass(id)*Identity(1, 2)",
        23: "-Metric(1, 2) + P(1, id)*P(2, id)/Mass(id)**2",
    }
    # Each is multiplied and divided by its denominator, to have a double pole.
    particles = {
        pdg: each._replace(propagator=(f"({numerators[abs(pdg)]})*({denominator})", f"({denominator})**2"))
        for pdg, each in model.particles.items()
        if abs(pdg) in numerators
    }
    custom = replace(model, particles={**model.particles, **particles})
    standard, changed = (
        jaxdip.matrix_element("e+ e- > t t~ h", each, keep_widths=True) for each in (model, custom)
    )
    momenta = sample_momenta(standard.subprocess, 3)
    np.testing.assert_allclose(
        compute_reference_m2(changed, momenta), compute_reference_m2(standard, momenta), rtol=1e-11
    )


@pytest.mark.parametrize(
    ("spin", "colour", "lorentz", "cause"),
    [
        (5, 1, "1", "spin 2"),
        (1, 6, "1", "sextet"),
        (1, 1, "FormFactor(P(-1,1)*P(-1,2))*Identity(2,1)", "not a polynomial"),
        (1, 1, "Gamma(3,2,1)", "indices do not match"),
        (1, 1, "Unknown(2,1)", "indices do not match"),
    ],
)
def test_unsupported_parts_are_refused_only_where_needed(spin, colour, lorentz, cause):
    model = jaxdip.load_model("sm")
    (term,) = next(each.terms for each in model.vertices if each.particles == (-15, 15, 25))
    extended = replace(
        model,
        particles={**model.particles, 39: Particle(39, "y", spin, colour, 0, "MH", "WH")},
        vertices=(*model.vertices, Vertex((-15, 15, 39), (term._replace(lorentz=lorentz),))),
    )
    assert jaxdip.matrix_element("e+ e- > ta+ ta-", extended).operation_counts[0] > 0
    with pytest.raises(jaxdip.ModelError, match=cause):
        jaxdip.matrix_element("e+ e- > ta+ ta- y", extended)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"lamws": 0.1}, "Did you mean 'lamWS'"),
        ({"MW": 80.0}, "derived"),
        ({"MC": 1.0}, "fixed by its restriction"),
        (jaxdip.StandardModel(), "belong to"),
    ],
)
def test_wrong_parameters_are_named(parameters, cause):
    with pytest.raises(jaxdip.ModelError, match=cause):
        jaxdip.matrix_element("u s~ > e+ ve", "sm-ckm")(np.zeros((4, 4)), parameters)
