"""Derivatives against finite differences: of every reference amplitude, and of independent runs."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdip
from examples import top_mass_fit
from examples.top_mass_fit import compute_pair_mass
from jaxdip.studies import boundary_terms, gradients
from tests import references
from tests.comparisons import compute_mean_and_error
from tests.studies.test_cross_section_function import EDGES
from tests.studies.test_gradients import check_amplitude_gradient

MODEL = jaxdip.StandardModel()


@pytest.mark.parametrize("name", references.MATRIX_ELEMENTS)
def test_amplitude(name):
    check_amplitude_gradient(name)


def compute_central_difference(process, settings, key, centre, step, precision):
    """Return the central difference of two independent runs, with its error."""
    up, down = (
        jaxdip.cross_section(
            process, precision, settings=settings | {key: centre + sign * step}, seed=11 + sign
        )
        for sign in (1, -1)
    )
    return gradients.Estimate(
        (up.value - down.value) / (2 * step), np.hypot(up.error, down.error) / (2 * step)
    )


def is_compatible(a, b):
    """Return whether two estimates agree within 4 standard errors. The error must be below 5%."""
    error = np.hypot(a[1], b[1])
    print(f"{a[0]} ± {a[1]} against {b[0]} ± {b[1]}")
    assert np.all(error < 0.05 * np.abs(b[0]))
    return np.all(np.abs(a[0] - b[0]) < 4 * error)


def disable_boundary_terms(monkeypatch):
    """Make cuts and bin edges plain step functions, and the phase-space maps independent of the cuts."""
    monkeypatch.setattr(boundary_terms, "_compute_displacement", lambda margin, _: jnp.zeros_like(margin))
    original_limits = jaxdip.phasespace.space.PhaseSpace.build_cut_bounds
    monkeypatch.setattr(
        jaxdip.phasespace.space.PhaseSpace,
        "build_cut_bounds",
        lambda space, model, cuts, stage=None: original_limits(
            space, model, jax.lax.stop_gradient(cuts), stage
        ),
    )


def test_derivative_by_the_jet_cut(monkeypatch):
    process = "p p > e- e+ j"
    expected, generator = (
        compute_central_difference(process, {}, "cuts.jet_pt", 20, 1, 1e-3),
        jaxdip.prepare(process, 1, seed=1),
    )

    def estimate_derivative():
        return [
            each.jet_pt[0] for each in jaxdip.cross_section_function(generator, seed=1).estimate(by="cuts")
        ]

    assert is_compatible(estimate_derivative(), expected)
    disable_boundary_terms(monkeypatch)
    assert not is_compatible(estimate_derivative(), expected)


def test_derivative_by_the_top_mass_with_a_jet_cut():
    process = "u u~ > t t~ g"
    actual = [each.top_mass for each in jaxdip.cross_section_function(process, seed=1).estimate(by="model")]
    assert is_compatible(
        actual, compute_central_difference(process, {}, "model.top_mass", MODEL.top_mass, 3, 1e-3)
    )


def test_derivative_by_the_z_mass_in_a_window():
    """The window's lower edge is near the peak, so that the events which cross it make most of the derivative."""
    process, settings = "u u~ > e- e+", {"cuts.dilepton_mass": [88.0, 116.0]}
    sigma = jaxdip.cross_section_function(process, points=1e6, settings=settings, seed=1)
    expected = compute_central_difference(process, settings, "model.z_mass", MODEL.z_mass, 0.2, 2e-4)
    assert is_compatible([each.z_mass for each in sigma.estimate(by="model")], expected)


def test_the_bias_of_a_bin_edge_on_the_z_peak():
    """The maps follow a mass window, so the same boundary as a cut has a negligible bias."""
    process, edges = "u u~ > e- e+", np.array([66.0, 91.0, 116.0])
    window, whole = (
        jaxdip.cross_section_function(
            process, points=1e6, settings={"cuts.dilepton_mass": [66.0, high]}, seed=seed
        )
        for seed, high in enumerate(edges[1:])
    )
    actual = whole.estimate(by="model", observable=compute_pair_mass, edges=edges)
    assert is_compatible(
        [each.z_mass[0] for each in actual], [each.z_mass for each in window.estimate(by="model")]
    )


def test_each_bin_of_the_pair_mass_by_the_top_mass(monkeypatch):
    process, edges, step = "g g > t t~", np.array([300.0, 380, 420, 480, 600]), 3.0

    def fill_histogram(seed, mass):
        events = jaxdip.generate(process, 3e6, weighted=True, settings={"model.top_mass": mass}, seed=seed)
        weights = events.weights * events.summary["run_cross_section_pb"] / events.weights.sum()
        return [np.histogram(compute_pair_mass(events.momenta), edges, weights=weights**k)[0] for k in (1, 2)]

    def estimate_derivative():
        sigma = jaxdip.cross_section_function(process, points=1.5e6, seed=1)
        return [
            each.top_mass for each in sigma.estimate(by="model", observable=compute_pair_mass, edges=edges)
        ]

    up, down = fill_histogram(2, MODEL.top_mass + step), fill_histogram(3, MODEL.top_mass - step)
    expected = (up[0] - down[0]) / (2 * step), np.sqrt(up[1] + down[1]) / (2 * step)
    assert is_compatible(estimate_derivative(), expected)
    disable_boundary_terms(monkeypatch)
    assert not is_compatible(estimate_derivative(), expected)


def test_the_mean_score_is_the_derivative_of_log_sigma():
    names, generator = (
        ["z_mass", "z_width", "alpha_inverse", "alpha_s"],
        jaxdip.prepare("u g > e- e+ u", 1, seed=1),
    )
    events, sigma = (
        jaxdip.generate(generator, 100_000, seed=2),
        jaxdip.cross_section_function(generator, seed=3),
    )
    slope, error = (
        np.array([getattr(each, name) for name in names]) / sigma() for each in sigma.estimate(by="model")
    )
    for scores, expected, expected_error in zip(jaxdip.score(events, names).T, slope, error, strict=True):
        mean, deviation = compute_mean_and_error(scores * events.weights / events.weights.mean())
        assert abs(mean - expected) < 4 * np.hypot(deviation, expected_error)
    assert abs(1.05 * mean - expected) > 4 * np.hypot(deviation, expected_error)


def test_derivative_by_the_pdf_and_the_scale():
    """σ is a quadratic form in the grid's values."""
    sigma = jaxdip.cross_section_function("u u~ > t t~", points=20_000, seed=1)
    grid, scales = sigma.pdf.grid, sigma.scales

    def evaluate_with_grid(values):
        return sigma(pdf=replace(sigma.pdf, grid=replace(grid, values=values)))

    def evaluate_with_scale_factor(factor):
        return sigma(scales=replace(scales, mur_factor=factor, muf_factor=factor))

    np.testing.assert_allclose(
        np.sum(jax.grad(evaluate_with_grid)(grid.values) * grid.values), 2 * sigma(), rtol=1e-9
    )
    np.testing.assert_allclose(
        jax.grad(evaluate_with_scale_factor)(1.0),
        (evaluate_with_scale_factor(1.0001) - evaluate_with_scale_factor(0.9999)) / 2e-4,
        rtol=1e-5,
    )


def test_the_top_mass_fit_has_unit_pulls():
    truth = jaxdip.prepare(
        top_mass_fit.PROCESS, 1e6, settings={"model.top_mass": top_mass_fit.TRUE_MASS}, seed=2
    )
    predict = top_mass_fit.build_prediction(300_000)
    masses, errors = np.array(
        [top_mass_fit.fit_mass(predict, top_mass_fit.generate_pseudo_data(truth, seed)) for seed in range(20)]
    ).T
    pulls = (masses - top_mass_fit.TRUE_MASS) / errors
    print(f"mean {pulls.mean():.2f}, width {pulls.std(ddof=1):.2f}")
    assert abs(pulls.mean()) < 4 / 20**0.5
    assert abs(pulls.std(ddof=1) - 1) < 4 / 38**0.5 < abs(3 * pulls.std(ddof=1) - 1)


def test_a_million_points_fit_in_two_gigabytes(monkeypatch):
    """Compilation sets the peak memory, so it is measured without a compilation cache, which is the default."""
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    script = """import jax, jaxdip
sigma = jaxdip.cross_section_function("g g > t t~ g", points=1e6, seed=1)
assert jax.grad(sigma)(jaxdip.StandardModel()).top_mass < 0
print(open("/proc/self/status").read())"""
    status = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    print(kilobytes := int(status.partition("VmHWM:")[2].split()[0]))
    assert kilobytes < 2e6


def compute_second_difference(function, centre, step):
    return float(function(centre + step) - 2 * function(centre) + function(centre - step)) / step**2


def vary_model(sigma, name, **arguments):
    """Return the cross section as a function of the model parameter `name`."""
    return lambda value: sigma(replace(MODEL, **{name: value}), **arguments)


@pytest.fixture(scope="module")
def drell_yan():
    return jaxdip.cross_section_function("u u~ > e- e+", seed=1)


def test_hessian_of_a_histogram(drell_yan):
    """The maps follow a mass window, so a second difference with each bin as the window is precise."""
    windows = [replace(drell_yan.cuts, dilepton_mass=EDGES[k : k + 2]) for k in range(len(EDGES) - 1)]
    expected = [
        compute_second_difference(vary_model(drell_yan, "z_mass", cuts=cuts), MODEL.z_mass, 0.05)
        for cuts in windows
    ]
    value, error = drell_yan.estimate(by=("model", "model"), observable=compute_pair_mass, edges=EDGES)
    np.testing.assert_allclose(expected, [4.64, 8.05, -20.58, 8.47], rtol=0.02)
    np.testing.assert_array_less(np.abs(value.z_mass.z_mass - np.array(expected)), 4 * error.z_mass.z_mass)
    np.testing.assert_array_less(error.z_mass.z_mass, 1.0)


def test_hessian_of_a_total_cross_section(drell_yan):
    hessian = jax.hessian(drell_yan)(MODEL)
    for name, step in (("z_mass", 1.0), ("z_width", 0.05), ("alpha_inverse", 0.1)):
        expected = compute_second_difference(vary_model(drell_yan, name), getattr(MODEL, name), step)
        assert getattr(getattr(hessian, name), name) == pytest.approx(expected, rel=0.02)
    assert hessian.z_mass.z_width == pytest.approx(float(hessian.z_width.z_mass), rel=0.02)


def test_second_derivative_by_an_external_mass():
    function = vary_model(jaxdip.cross_section_function("u u~ > t t~", points=20_000, seed=1), "top_mass")
    expected = compute_second_difference(function, MODEL.top_mass, 1.0)
    assert jax.grad(jax.grad(function))(MODEL.top_mass) == pytest.approx(expected, rel=1e-3)


def test_second_derivatives_where_a_cut_crosses_the_points():
    sigma = jaxdip.cross_section_function(
        "u u~ > e- e+", points=20_000, settings={"cuts.lepton_pt": 40}, seed=1
    )

    def compute_cross_section(z_mass, lepton_pt=40.0, alpha_inverse=MODEL.alpha_inverse):
        model = replace(MODEL, z_mass=z_mass, alpha_inverse=alpha_inverse)
        return sigma(model, cuts=replace(sigma.cuts, lepton_pt=lepton_pt))

    for differentiate in (
        lambda: jax.grad(jax.grad(vary_model(sigma, "z_mass")))(MODEL.z_mass),
        lambda: jax.jacrev(jax.jacfwd(compute_cross_section), 1)(MODEL.z_mass, 40.0),
        lambda: jax.hessian(compute_cross_section, 1)(MODEL.z_mass, 40.0),
        lambda: jax.jacfwd(lambda model: sigma.estimate(model, by="model").value)(MODEL),
    ):
        with pytest.raises(jaxdip.CardError, match="moves points across"):
            differentiate()

    # A coupling only rescales the weights, so its mixed derivative with a boundary term is exact.
    cut_derivative = partial(jax.grad(compute_cross_section, 1), MODEL.z_mass, 40.0)
    expected = (
        cut_derivative(MODEL.alpha_inverse + 1e-3) - cut_derivative(MODEL.alpha_inverse - 1e-3)
    ) / 2e-3
    assert jax.grad(cut_derivative)(MODEL.alpha_inverse) == pytest.approx(float(expected), rel=1e-5)


def test_derivative_by_a_value_that_the_users_cut_reads():
    state = {"lepton_pt": 30.0}

    def compute_margin(momenta):
        return jnp.log(jnp.hypot(momenta[:, 2, 1], momenta[:, 2, 2]) / state["lepton_pt"])

    def compute_cross_section(lepton_pt):
        state["lepton_pt"] = lepton_pt
        return sigma()

    sigma = jaxdip.cross_section_function("u u~ > e- e+", smoothing=0.1, cut=compute_margin, seed=1)
    expected = (compute_cross_section(jnp.array(31.0)) - compute_cross_section(jnp.array(29.0))) / 2
    assert jax.grad(compute_cross_section)(30.0) == pytest.approx(float(expected), rel=0.1)
