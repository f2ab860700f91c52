"""The dipoles against the papers' formulas, written out term by term, and their momentum mappings."""

import json
import math
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxdip.dipoles.dipoles import dipoles
from jaxdip.errors import ProcessError
from jaxdip.models.standard_model import StandardModel

CA, CF, TR = 3, 4 / 3, 1 / 2
METRIC = np.array([1, -1, -1, -1])


def load_reference(name):
    data = json.loads((Path(__file__).parents[1] / "data" / "matrix_elements" / f"{name}.json").read_text())
    generic = [kind in ("generic", "boosted") for kind in data["kinds"]]
    return dipoles(data["process"]), np.array(data["momenta"])[generic][:4]


def compute_dot_product(p, q):
    return (p * q) @ METRIC


def evaluate_final_final(p_i, p_j, p_k, m_i, m_j, m_k, m_ij, flavours):
    """hep-ph/0201036, section 5.1, with κ = 0. Masses are squared, and a quark comes last."""
    q2 = compute_dot_product(p_i + p_j + p_k, p_i + p_j + p_k)
    mu_i, mu_j, mu_k, mu_ij = np.array([m_i, m_j, m_k, m_ij]) / q2
    y = compute_dot_product(p_i, p_j) / (
        compute_dot_product(p_i, p_j) + compute_dot_product(p_i, p_k) + compute_dot_product(p_j, p_k)
    )
    z_i = compute_dot_product(p_i, p_k) / (compute_dot_product(p_i, p_k) + compute_dot_product(p_j, p_k))
    z_j, reduced_q2 = 1 - z_i, 1 - mu_i - mu_j - mu_k
    v = math.sqrt((2 * mu_k + reduced_q2 * (1 - y)) ** 2 - 4 * mu_k) / (reduced_q2 * (1 - y))
    v_i = math.sqrt(reduced_q2**2 * y**2 - 4 * mu_i * mu_j) / (reduced_q2 * y + 2 * mu_i)
    v_mapped = math.sqrt((1 - mu_ij - mu_k) ** 2 - 4 * mu_ij * mu_k) / (1 - mu_ij - mu_k)
    z_limit_product = ((2 * mu_i + reduced_q2 * y) / (2 * (mu_i + mu_j + reduced_q2 * y))) ** 2 * (
        1 - (v_i * v) ** 2
    )
    return {
        "gq": CF * (2 / (1 - z_j * (1 - y)) - v_mapped / v * (1 + z_j + m_j / compute_dot_product(p_i, p_j))),
        "qq": TR / v * (1 - 2 * (z_i * z_j - z_limit_product)),
        "gg": 2
        * CA
        * (1 / (1 - z_i * (1 - y)) + 1 / (1 - z_j * (1 - y)) + (z_i * z_j - z_limit_product - 2) / v),
    }[flavours] / (compute_dot_product(p_i + p_j, p_i + p_j) - m_ij), y


def evaluate_final_initial(p_i, p_j, p_a, m_i, m_j, _, m_ij, flavours):
    total = compute_dot_product(p_a, p_i + p_j)
    x = (total - compute_dot_product(p_i, p_j) + (m_ij - m_i - m_j) / 2) / total
    z_i, z_j = compute_dot_product(p_a, p_i) / total, compute_dot_product(p_a, p_j) / total
    root = math.sqrt(max(1 - 4 * m_i / compute_dot_product(p_i + p_j, p_i + p_j), 0))
    return {
        "gq": CF * (2 / (2 - x - z_j) - 1 - z_j - m_j / compute_dot_product(p_i, p_j)),
        "qq": TR * (1 - 2 * ((1 + root) / 2 - z_i) * (z_i - (1 - root) / 2)),
        "gg": 2 * CA * (1 / (2 - x - z_i) + 1 / (2 - x - z_j) - 2 + z_i * z_j),
    }[flavours] / (compute_dot_product(p_i + p_j, p_i + p_j) - m_ij) / x, x


def evaluate_initial_emitter(p_a, p_i, p_k, m_k, kind, flavours):
    if kind == "IF":
        x = 1 - compute_dot_product(p_i, p_k) / compute_dot_product(p_a, p_i + p_k)
        u = compute_dot_product(p_a, p_i) / compute_dot_product(p_a, p_i + p_k)
        mass_term = m_k / (2 * compute_dot_product(p_k + p_i - (1 - x) * p_a, p_a)) / x * u / (1 - u)
    else:
        x, u, mass_term = 1 - compute_dot_product(p_i, p_a + p_k) / compute_dot_product(p_a, p_k), 0, 0
    return {
        "qg": CF * (2 / (1 - x + u) - 1 - x),
        "gq": TR * (1 - 2 * x * (1 - x)),
        "qq": CF * (x + 2 * (1 - x) / x - 2 * mass_term),
        "gg": 2 * CA * (1 / (1 - x + u) - 1 + x * (1 - x) + (1 - x) / x - mass_term),
    }[flavours] / (2 * compute_dot_product(p_a, p_i) * x), x


def evaluate_reference_dipole(term, pdg, p):
    i, j, k = term.legs
    mass = [StandardModel().mass(each) ** 2 for each in pdg]
    if term.kind[0] == "F" and pdg[j] == 21:
        i, j = j, i
    flavours = "".join("g" if pdg[leg] == 21 else "q" for leg in (i, j))
    if term.kind[0] == "I":
        return evaluate_initial_emitter(p[i], p[j], p[k], mass[k], term.kind, flavours)
    parent = mass[j] if flavours == "gq" else 0
    formula = evaluate_final_final if term.kind == "FF" else evaluate_final_initial
    return formula(p[i], p[j], p[k], mass[i], mass[j], mass[k], parent, flavours)


def test_values_and_mappings_of_every_kind():
    dipole_set, momenta = load_reference("ug_ttxgu")
    values, pdg = jax.device_get(dipole_set(momenta)), dipole_set.subprocess.pdg
    assert {term.kind for term in dipole_set.terms} == {"FF", "FI", "IF", "II"}
    expected = np.array(
        [[evaluate_reference_dipole(term, pdg, p) for term in dipole_set.terms] for p in momenta]
    )
    np.testing.assert_allclose(values.value, 8 * np.pi * 0.118 * expected[..., 0], rtol=1e-8)
    np.testing.assert_allclose(values.mapping, expected[..., 1], rtol=1e-9)

    born, scale = values.born, momenta[:, :2, 0].sum(axis=1).max()
    masses = np.array([[StandardModel().mass(each) for each in term.born] for term in dipole_set.terms])
    assert np.abs(compute_dot_product(born, born) - masses**2).max() < 1e-10 * scale**2
    assert np.abs(born[:, :, :2].sum(axis=2) - born[:, :, 2:].sum(axis=2)).max() < 1e-11 * scale
    assert (born[..., 0] > 0).all() and not born[:, :, :2, 1:3].any()


def test_gradient_matches_a_finite_difference():
    dipole_set, momenta = load_reference("epem_ttxg")

    def sum_outputs(p, mass):
        values = dipole_set(p, StandardModel(top_mass=mass))
        return 1e4 * values.value.sum() + values.born[..., 0].std()

    masses = 173.4 + np.array([0, 1e-4, -1e-4])
    values, (by_momenta, by_mass) = jax.jit(jax.vmap(jax.value_and_grad(sum_outputs, (0, 1)), (None, 0)))(
        momenta[0], masses
    )
    assert np.isfinite(by_momenta).all()
    np.testing.assert_allclose(by_mass[0], (values[1] - values[2]) / 2e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("process", "counts"),
    [
        # The quark pair does not merge, because e⁺e⁻ → g g has no tree diagram.
        ("e+ e- > u u~ g", {"FF": 2}),
        ("e+ e- > u u~ g g", {"FF": 10}),
        ("u u~ > z g", {"II": 2}),
        ("u g > e- e+ u", {"II": 1}),
        ("g g > g g g", {"FF": 3, "FI": 6, "IF": 12, "II": 6}),
    ],
)
def test_enumeration(process, counts):
    assert Counter(term.kind for term in dipoles(process).terms) == counts


@pytest.mark.parametrize(
    ("process", "message"),
    [("g g > t t~", "no dipoles"), ("u u~ > e- e+", "no dipoles"), ("t > b w+ g", "massive incoming")],
)
def test_processes_without_dipoles_are_rejected(process, message):
    with pytest.raises(ProcessError, match=message):
        dipoles(process)


def test_wrong_shape_is_rejected():
    with pytest.raises(ProcessError, match=r"\[\.\.\., 5, 4\]"):
        dipoles("g g > t t~ g")(np.ones((4, 5)))
