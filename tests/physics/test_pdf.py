"""PDF evaluation, compared with values from LHAPDF and with a scalar reference implementation."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdip.physics.pdf.grid import PARTONS
from jaxdip.physics.pdf.member import load_pdf

DATA = Path(__file__).parents[1] / "data"
TOY = DATA / "pdf" / "Toy"
EDGES = json.loads((DATA / "lhapdf_edges.json").read_text())["cases"]


def test_the_embedded_set_agrees_with_lhapdf():
    reference = json.loads((DATA / "lhapdf_values.json").read_text())
    pdf, x, q = load_pdf(), np.array(reference["x"]), np.array(reference["q"])
    rows = [PARTONS.index(pid) for pid in reference["pids"]]
    # At x = 1 the grid is zero, and LHAPDF returns rounding noise of about 1e-21.
    np.testing.assert_allclose(np.asarray(pdf.partons(x, q))[rows].T, reference["xfx"], rtol=1e-9, atol=1e-20)
    np.testing.assert_allclose(pdf.alpha_s(q), reference["alpha_s"], rtol=1e-9)
    assert (pdf.name, pdf.member, pdf.lhapdf_id, pdf.members) == ("NNPDF30_nnlo_as_0118", 0, 261000, 101)


@pytest.mark.parametrize("case", EDGES, ids=lambda case: f"{case['set']}/{case['member']}")
def test_edges_thresholds_floors_and_own_couplings_agree_with_lhapdf(case):
    pdf = load_pdf(TOY if case["set"] == "Toy" else case["set"], case["member"])
    x, q = np.array(case["x"]), np.array(case["q"])
    values = pdf.xfx(np.array(case["pids"])[None], x[:, None], q[:, None])
    np.testing.assert_allclose(values, case["xfx"], rtol=1e-9)
    np.testing.assert_allclose(pdf.alpha_s(q), case["alpha_s"], rtol=1e-9)


def evaluate_reference_spline(knots, values, point):
    """A cubic Hermite spline in the logarithm, on one subgrid."""
    u, i = np.log(knots), min(np.searchsorted(knots, point, "right") - 1, len(knots) - 2)
    secants = np.diff(values) / np.diff(u)
    low, high = (secants[max(k - 1, 0) : k + 1].mean() * (u[i + 1] - u[i]) for k in (i, i + 1))
    t = (np.log(point) - u[i]) / (u[i + 1] - u[i])
    ends = (2 * t**3 - 3 * t**2 + 1) * values[i] + (3 * t**2 - 2 * t**3) * values[i + 1]
    return ends + (t**3 - 2 * t**2 + t) * low + (t**3 - t**2) * high


def test_interpolation_equals_a_reference_implementation():
    pdf, rng = load_pdf(), np.random.default_rng(0)
    x_knots, q_knots, values = map(
        np.asarray, (pdf.grid.x_axis.knots, pdf.grid.q_axis.knots, pdf.grid.values)
    )
    subgrids = np.split(np.arange(len(q_knots)), np.flatnonzero(np.diff(q_knots) == 0) + 1)
    x, q = 10 ** rng.uniform(-9, 0, 144), 10 ** (5 * rng.random(144) ** 2)
    rows, actual = rng.integers(11, size=144), np.asarray(pdf.partons(x, q))
    for n, row in enumerate(rows):
        subgrid_indices = [subgrid for subgrid in subgrids if q_knots[subgrid[0]] <= q[n]][-1]
        along_q = [evaluate_reference_spline(x_knots, values[:, j, row], x[n]) for j in subgrid_indices]
        assert actual[row, n] == pytest.approx(
            evaluate_reference_spline(q_knots[subgrid_indices], along_q, q[n]), rel=1e-10, abs=1e-16
        )


def test_sum_rules():
    x = np.exp(np.linspace(np.log(1e-9), 0, 144 * 20)).reshape(20, 144)
    xf = np.hstack([load_pdf().partons(row, np.full(144, 100.0)) for row in x])
    log_x = np.log(x.ravel())
    assert np.trapezoid(xf.sum(axis=0) * x.ravel(), log_x) == pytest.approx(1, abs=0.01)
    assert np.trapezoid(xf[7] - xf[3], log_x) == pytest.approx(2, abs=0.02)


def test_zero_beyond_the_last_knot_and_nan_stays_nan():
    x = np.array([0.9, 0.90001, 1.0, 7.0, np.inf, 0.0, -1.0, np.nan])
    values = np.asarray(load_pdf(TOY, 3).partons(x, 30.0))
    assert values[5, 0] > 0
    assert np.all(values[:, 1:-1] == 0)
    assert np.isnan(values[5, -1])
    assert np.all(values[0] == 0), "a flavour that the set lacks is not floored"


def test_broadcasting_and_vmap():
    pdf, x = load_pdf(TOY), np.array([1e-5, 0.01, 0.5])
    mapped = jax.vmap(pdf.xfx, (None, 0, None))(0, x, 20.0)
    np.testing.assert_allclose(mapped, pdf.partons(x.tolist(), 20)[5], rtol=1e-13)
    assert pdf.alpha_s(91).shape == ()


def test_gradients_equal_finite_differences():
    grid, rng = load_pdf(TOY).grid, np.random.default_rng(1)
    x = np.array([1e-5, 1e-5, 1e-5, 0.003, 0.05, 0.3, 0.3, 0.95])
    q = np.array([0.9, 20.0, 3000.0, 3.5, 50.0, 0.9, 3000.0, 20.0])

    @jax.jit
    def compute_total(values, couplings, x, q):
        modified = replace(grid, values=values, alpha_s_values=couplings)
        return jnp.sum(modified.partons(x, q)) + jnp.sum(modified.alpha_s(q))

    point = [np.asarray(array) for array in (grid.values, grid.alpha_s_values, x, q)]
    for i, gradient in enumerate(jax.jit(jax.grad(compute_total, (0, 1, 2, 3)))(*point)):
        step = 1e-7 * point[i] * rng.normal(size=point[i].shape)
        up, down = (compute_total(*point[:i], point[i] + sign * step, *point[i + 1 :]) for sign in (1, -1))
        assert np.sum(gradient * step) == pytest.approx(float(up - down) / 2, rel=1e-5)


def test_members_share_one_compiled_program():
    traces = []

    @jax.jit
    def evaluate_alpha_s(grid):
        traces.append(grid)
        return grid.alpha_s(100.0)

    members = [load_pdf(TOY, member) for member in (0, 1)]
    assert [float(evaluate_alpha_s(pdf.grid)) for pdf in members] == pytest.approx([0.116, 0.118])
    assert len(traces) == 1
    assert [pdf.lhapdf_id for pdf in members] == [990000, 990001]


def test_the_checksum_depends_on_the_values():
    pdf = load_pdf(TOY)
    stored = jax.tree.map(np.array, pdf)
    assert stored.checksum == pdf.checksum
    stored.grid.values[2, 2, 5] *= 1 + 1e-15
    assert len({stored.checksum, pdf.checksum, load_pdf(TOY, 1).checksum}) == 3
