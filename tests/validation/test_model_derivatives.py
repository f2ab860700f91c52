"""Derivatives of |M|² by every free parameter, and automatic widths, for public models on JAXDIP_MODEL_PATH."""

import ast

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdip
from jaxdip.amplitudes.decay_widths import compute_widths, list_two_body_channels, sum_partial_widths
from jaxdip.config.model_validation import estimate_width, list_width_warnings
from jaxdip.models.parameters import ModelPoint
from jaxdip.models.particles import HIGGS
from tests.validation.test_ufo_loading import SMEFTSIM, require_model


def load_public_model(name):
    if (base := name.partition("-")[0]) not in ("sm", "heft"):
        require_model(base)
    return jaxdip.load_model(name)


def read_assignments(path):
    """Return the keyword arguments of each call that a UFO file assigns to a name, as syntax trees."""
    return {
        node.targets[0].id: {each.arg: each.value for each in node.value.keywords}
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)
    }


@pytest.mark.parametrize("name", ["mg_sm", SMEFTSIM + "-massless", "SM_HeavyN_CKM_AllMasses_LO"])
def test_two_body_widths_match_the_formulas_of_feynrules(name):
    directory, model = require_model(name.partition("-")[0]), load_public_model(name)
    codes = {}
    for variable, arguments in read_assignments(directory / "particles.py").items():
        if arguments:
            codes[variable] = previous = ast.literal_eval(arguments["pdg_code"])
        else:
            codes[variable] = -previous
    point, checked = ModelPoint(model), 0
    for arguments in read_assignments(directory / "decays.py").values():
        parent = codes[arguments["particle"].attr]
        formulas = arguments["partial_widths"]
        channels = {
            tuple(sorted(each.subprocess.pdg[1:])): each for each in list_two_body_channels(model, parent)
        }
        for products, formula in zip(formulas.keys, formulas.values, strict=True):
            state = tuple(sorted(codes[each.attr] for each in products.elts))
            if set(state) <= model.particles.keys() and sum(map(point.mass, state)) < point.mass(parent):
                width = sum_partial_widths([channels[state]] if state in channels else [], point)
                expected = point.evaluate_expression(formula.value).real
                assert width == pytest.approx(expected, rel=1e-9, abs=1e-20), (parent, state)
                checked += expected > 0
    assert checked > 15


@pytest.mark.parametrize("mass", [140.0, 150.0, 175.0, 300.0])
def test_the_higgs_width_is_near_that_with_two_off_shell_bosons(mass):
    point = jaxdip.StandardModel(higgs_mass=mass)
    width = compute_widths(point.model, ["WH"], point.values)["WH"]
    assert width == pytest.approx(estimate_width(point, HIGGS), rel=0.06)


def test_a_three_body_width_is_differentiable():
    model = jaxdip.load_model("sm")

    def compute_width(mass):
        return compute_widths(model, ["WH"], {"MH": mass})["WH"]

    expected = (compute_width(130.001) - compute_width(129.999)) / 0.002
    assert float(jax.jacfwd(compute_width)(130.0)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "name", ["sm", "sm-no_b_mass", "sm-no_masses", "sm-full", "heft", "MSSM_SLHA2", SMEFTSIM + "-massless"]
)
def test_default_widths_give_no_warning(name):
    model = load_public_model(name)
    higgs = model.get_particle(HIGGS).name
    groups = jaxdip.subprocesses([f"w+ w- > {higgs} > z z", "u u~ > z > e+ e-", "u d~ > b~ w+ b"], model)
    assert list_width_warnings(groups, ModelPoint(model)) == []


@pytest.mark.parametrize(
    ("name", "process", "zero_blocks"),
    [
        ("sm-full", "u s~ > ta+ vt h", ()),
        ("heft", "g g > h g", ()),
        (SMEFTSIM + "-massless", "g g > t t~ NP<=1", ("SMEFT", "SMEFTCPV")),
        (SMEFTSIM + "-massless", "u u~ > t t~ NP^2==1", ()),
        (SMEFTSIM + "-massless", "u d~ > w+ h NP<=1", ("SMEFT", "SMEFTCPV")),
        ("MSSM_SLHA2", "u u~ > n1 n3", ()),
        ("MSSM_SLHA2", "u g > ul go", ()),
        ("MSSM_SLHA2", "u d~ > x1+ n2", ()),
    ],
)
def test_derivatives_by_every_parameter_match_finite_differences(name, process, zero_blocks):
    model = load_public_model(name)
    me, names = jaxdip.matrix_element(process, model), list(model.parameters)
    center = np.array(
        [0.0 if model.externals[n].block in zero_blocks else model.parameters[n] for n in names]
    )
    pdg = me.subprocess.pdg
    u = jnp.asarray(np.random.default_rng(1).random(3 * len(pdg) - 10))

    def compute_m2(vector):
        values = dict(zip(names, vector, strict=True))
        first, second, *masses = map(ModelPoint(model, values).mass, pdg)
        momenta, _ = jaxdip.rambo(u, 2000.0, jnp.array(masses), beams=True)
        energy = 1000 + (first**2 - second**2) / 4000
        size = jnp.sqrt(energy**2 - first**2)
        return me(momenta.at[:2].set(jnp.array([[energy, 0, 0, size], [2000 - energy, 0, 0, -size]])), values)

    scales = np.where(center == 0, 1.0, np.abs(center))
    shifts = 1e-4 * np.diag(scales) * np.array([2, 1, -1, -2])[:, None, None]
    values = jax.jit(jax.vmap(compute_m2))((center + shifts).reshape(-1, len(names))).reshape(4, -1)
    expected = np.array([-1, 8, -8, 1]) @ values / 12e-4
    assert np.count_nonzero(np.abs(expected) > 1e-6 * np.abs(values).max()) >= 3
    for differentiate in (jax.grad, jax.jacfwd):
        derivatives = jax.jit(differentiate(compute_m2))(center) * scales
        # The absolute tolerance is the rounding error of the differences.
        np.testing.assert_allclose(derivatives, expected, rtol=1e-6, atol=1e-10 * np.abs(values).max())
