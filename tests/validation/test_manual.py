"""Every code block of the manual runs as written, and gives the right numbers. A `text` block is not run."""

import json
import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxdip
from examples import ckkwl_merging
from tests import references
from tests.comparisons import compute_mean_and_error
from tests.test_examples import (
    MODEL,
    ROOT,
    check_gluon_fusion_cross_section,
    extract_code_blocks,
)

PAGES = sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))


def assert_compatible(value, expected, error, max_relative_error=0.02):
    assert abs(value - expected) < 4 * error < 4 * max_relative_error * abs(expected)


def check_top_pair_gluon_volume(weights):
    """Compare with the quadrature of dΦ₃ = dΦ₂(s; m², 0) dm²/(2π) dΦ₂(m²; m_t², m_t²) at √s = 1000 GeV."""
    m2 = np.linspace(4 * MODEL.top_mass**2, 1e6, 10_001)
    density = (1 - m2 / 1e6) * np.sqrt(1 - m2[0] / m2) / (128 * np.pi**3)
    mean, error = compute_mean_and_error(np.asarray(weights))
    assert_compatible(mean, np.trapezoid(density, m2), error, 0.05)


def check_analysis(blocks):
    leptons, momenta = blocks[0].leptons, blocks[0].events.momenta
    total = momenta[:, 2] + momenta[:, 3]
    masses = np.sqrt(total[:, 0] ** 2 - np.sum(total[:, 1:] ** 2, 1))
    np.testing.assert_allclose(np.asarray((leptons[:, 0] + leptons[:, 1]).mass), masses, rtol=1e-6)
    assert len(blocks[1].stored) == 1000
    assert float(blocks[2].printed[0][0]) == pytest.approx(momenta[:500, 2, 0].mean(), rel=0.05)


def check_batch(blocks):
    events = blocks[-1].events
    expected = jaxdip.cross_section("zjet.toml", 0.005, seed=4)
    assert len(events) == 3 * 20_000
    assert_compatible(events.cross_section, expected.value, np.hypot(events.error, expected.error))
    assert events.weights.mean() == pytest.approx(events.cross_section, rel=0.01)
    for job in (1, 2, 3):
        summary = json.loads(Path(f"job{job}.json").read_text())
        error = np.hypot(summary["run_error_pb"], expected.error)
        assert_compatible(summary["run_cross_section_pb"], expected.value, error)
    # α_s changes by about 10% for a factor of 2 in μR.
    ratios = events.variations.mean(0) / events.weights.mean()
    assert 0.8 < ratios.min() < 0.95 and 1.05 < ratios.max() < 1.2


def check_files(blocks):
    (value, error), (value_of_slice,) = blocks[-1].printed
    expected = jaxdip.cross_section("u u~ > e- e+", 0.005, settings={"cuts.lepton_pt": 30}, seed=2)
    assert_compatible(value, expected.value, np.hypot(error, expected.error), 0.05)
    assert value_of_slice == value


def check_gradients(blocks):
    amplitude, total, histogram, observable, _, hessian, scores, _ = blocks
    m2 = jaxdip.matrix_element("g g > t t~")(amplitude.momenta)
    assert float(amplitude.by_model.alpha_s) == pytest.approx(2 * float(m2) / MODEL.alpha_s)

    (mass_slope,), (cut_slope, cut_error) = total.printed
    sigma = total.sigma
    upper, lower = (sigma(jaxdip.StandardModel(top_mass=173.4 + step)) for step in (2, -2))
    assert float(mass_slope) == pytest.approx(float(upper - lower) / 4, rel=0.02)
    upper, lower = (
        jaxdip.cross_section("u u~ > t t~ g", 0.001, settings={"cuts.jet_pt": pt}, seed=pt) for pt in (21, 19)
    )
    error = np.hypot(cut_error[0], np.hypot(upper.error, lower.error) / 2)
    assert_compatible(cut_slope[0], (upper.value - lower.value) / 2, error, 0.05)

    expected = (histogram.compute_histogram(178.4) - histogram.compute_histogram(168.4)) / 10
    np.testing.assert_allclose(histogram.printed[0][0], expected, atol=0.1 * np.abs(expected).max())
    expected = (observable.compute_rescaled(1.05) - observable.compute_rescaled(0.95)) / 0.1
    np.testing.assert_allclose(observable.printed[0][0], expected, atol=0.15 * np.abs(expected).max())

    # These values are second differences of runs that have each bin as their mass window.
    value, error = hessian.printed[0]
    np.testing.assert_array_less(np.abs(value - np.array([4.64, 8.05, -20.58, 8.47])), 4 * error)

    # A Breit-Wigner has the Fisher information 2/Γ² for its mass, and its area is proportional to 1/Γ.
    assert scores.joint[:, 0].var() == pytest.approx(2 / MODEL.z_width**2, rel=0.15)
    stored = jaxdip.read_events("weighted.lhe")
    assert stored.variations.mean() / stored.weights.mean() == pytest.approx(MODEL.z_width / 2.6, rel=0.01)


def check_prototyping(blocks):
    parts, integral, with_cut, with_amplitude, with_methods, baselines, _ = blocks
    own, generator = with_methods.events, with_methods.generator
    assert_compatible(own.cross_section, generator.cross_section, np.hypot(own.error, generator.error))
    mean, error = compute_mean_and_error(np.asarray(baselines.values / baselines.density))
    assert_compatible(mean, generator.cross_section, error)
    check_top_pair_gluon_volume(parts.volume)
    assert parts.m2.shape == (1000,) and (parts.m2 > 0).all()
    assert parts.printed[0][1] == (1000, len(parts.dipoles.terms))
    check_gluon_fusion_cross_section(integral.result.value, integral.result.error)
    assert 190 < np.abs(with_cut.events.momenta[:, 2, 3]).max() < 200

    events, plain = with_amplitude.events, jaxdip.generate("g g > t t~", 20_000, seed=2)
    factor, factor_error = compute_mean_and_error(1 + np.sum(plain.momenta[:, 2, 1:3] ** 2, 1) / 1000**2)
    error = np.linalg.norm([events.error, plain.error, factor_error * plain.cross_section])
    assert_compatible(events.cross_section, factor * plain.cross_section, error)
    assert 1000 <= events.summary["exact_evaluations"] < 1500


def check_inference(blocks):
    polynomial, function = blocks
    expected = jaxdip.cross_section(
        "e+ e- > t t~ h", 0.005, seed=2, settings=polynomial.settings | {"model.parameters.ymt": 150.0}
    )
    mean, error = compute_mean_and_error(polynomial.weights)
    assert_compatible(mean, expected.value, np.linalg.norm([error, expected.error, polynomial.events.error]))
    slopes = polynomial.polynomial.linear[:, 0] + 2 * polynomial.polynomial.quadratic[:, 0] @ [150.0, 4.7]
    assert float(function.slope) == pytest.approx(slopes.mean(), rel=1e-9)
    np.testing.assert_allclose(function.scores[:, 0], slopes / polynomial.weights, rtol=1e-9)


def check_pdfs(blocks):
    pdf = blocks[-1].pdf
    assert pdf.alpha_s(91.188) == pytest.approx(0.118, rel=1e-3)
    assert pdf.partons(np.array([0.01, 0.1]), 100.0)[5, 0] == pytest.approx(pdf.xfx(21, 0.01, 100.0))
    gradient = jax.grad(lambda values: replace(pdf.grid, values=values).xfx(21, 0.01, 100.0))(pdf.grid.values)
    assert np.count_nonzero(gradient) == 4 * 4
    assert np.sum(gradient * pdf.grid.values) == pytest.approx(pdf.xfx(21, 0.01, 100.0))


def check_phasespace(blocks):
    flat, multichannel = blocks
    np.testing.assert_allclose(flat.back, flat.u, atol=1e-8)
    check_top_pair_gluon_volume(flat.weight)
    momenta = np.asarray(multichannel.momenta)[np.asarray(multichannel.weight) > 0]
    assert len(momenta) > 100 and np.hypot(momenta[:, 4:, 1], momenta[:, 4:, 2]).min() >= 20
    np.testing.assert_allclose(momenta[:, :2].sum(1), momenta[:, 2:].sum(1), atol=1e-6)


def check_sampling(blocks):
    integral, unweighted = blocks
    assert_compatible(integral.result.value, 1, integral.result.error)
    for coordinates, expected in zip(np.asarray(integral.points).T, (3 / 4, 2 / 3), strict=True):
        mean, error = compute_mean_and_error(coordinates)
        assert_compatible(mean, expected, error)
    assert_compatible(unweighted.events.value, 2 * math.gamma(5 / 4), unweighted.events.error, 0.05)


def check_subtraction(blocks):
    result = blocks[-1].result
    sherpa = json.loads((references.DATA_DIRECTORY / "sherpa_subtracted.json").read_text())["integrals_pb"][
        "p p > e- e+"
    ]
    assert_compatible(result.value, sherpa[0], np.hypot(result.error, sherpa[1]), 0.05)


def check_surrogate(blocks):
    with np.load("points.npz") as points:
        exact = np.asarray(jaxdip.matrix_element("g g > t t~ g")(points["momenta"]))
    assert np.median(np.abs(blocks[-1].m2.ravel() / exact - 1)) < 0.05
    assert 1 < float(blocks[-1].printed[0][0]) < 3  # x_max


CHECKS = {
    "analysis": check_analysis,
    "batch": check_batch,
    "files": check_files,
    "gradients": check_gradients,
    "inference": check_inference,
    "pdfs": check_pdfs,
    "phasespace": check_phasespace,
    "prototyping": check_prototyping,
    "sampling": check_sampling,
    "subtraction": check_subtraction,
    "surrogate": check_surrogate,
}


def execute_python_blocks(page):
    """Return the variables after each block, with the arguments of its `print` calls as `printed`."""
    namespace, snapshots = {}, []
    for code in extract_code_blocks(page, "python"):
        namespace["printed"] = []
        namespace["print"] = lambda *arguments: namespace["printed"].append(arguments)
        exec(code, namespace)
        snapshots.append(SimpleNamespace(**namespace))
    return snapshots


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page, "sh") or extract_code_blocks(page, "python")]
)
def test_page(page):
    assert Path(page).stem in CHECKS, f"{page} has code, so it needs an entry in CHECKS."
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["sh", "-ec", "\n".join(extract_code_blocks(page, "sh"))], env=environment, check=True)
    CHECKS[Path(page).stem](execute_python_blocks(page))


def test_merging_keeps_about_the_inclusive_cross_section():
    """CKKW-L is not unitary, but should stay within the size of the next order."""
    parts = ckkwl_merging.main(2000)
    assert parts == sorted(parts, reverse=True) and parts[-1] > 0
    assert sum(parts) == pytest.approx(
        references.CROSS_SECTIONS["cross_sections"]["pp_emep"]["sigma_pb"], rel=0.15
    )
    assert Path("ckkwl_merging.png").is_file()
