"""The scripts in examples/, and the Python in the README."""

import re
from pathlib import Path

import numpy as np
import pytest

import jaxdip
from examples import fisher_information
from tests import references

ROOT = Path(__file__).parents[1]
MODEL = jaxdip.StandardModel()


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse_numbers(text):
    return [float(match) for match in re.findall(r"-?\d+(?:\.\d+)?", text)]


def test_fisher_information(capsys):
    """A Breit-Wigner is a Cauchy distribution, whose Fisher information is 2/Γ² for the mass and 1/(2Γ²) for Γ."""
    information, expected = fisher_information.main(), np.array([2, 0.5]) / MODEL.z_width**2
    np.testing.assert_allclose(np.diag(information), expected, rtol=0.15)
    event_count, *errors = parse_numbers(capsys.readouterr().out)
    np.testing.assert_allclose(errors, (event_count * expected) ** -0.5, rtol=0.1)
    assert Path("fisher_information.png").is_file()


def check_gluon_fusion_cross_section(value, error):
    """Compare σ(g g > t t~) for the default card with the quadrature of the analytic partonic cross section."""
    nodes, weights = np.polynomial.legendre.leggauss(32)
    a, b, cosine = (grid.ravel() for grid in np.meshgrid((nodes + 1) / 2, nodes, nodes, indexing="ij"))
    weights = np.einsum("i,j,k->ijk", weights / 2, weights, weights).ravel()
    # ln τ is quadratic in `a`, which removes the square root at threshold. The rapidity is linear in `b`.
    log_threshold = 2 * np.log(2 * MODEL.top_mass / 13_000)
    log_tau = log_threshold * (1 - a**2)
    s, jacobian = 13_000**2 * np.exp(log_tau), a * log_threshold * log_tau
    rho = 4 * MODEL.top_mass**2 / s
    beta = np.sqrt(1 - rho)
    t1, t2 = (1 - beta * cosine) / 2, (1 + beta * cosine) / 2
    m2 = (1 / (6 * t1 * t2) - 3 / 8) * (t1**2 + t2**2 + rho - rho**2 / (4 * t1 * t2))
    pdf, scale = jaxdip.load_pdf("NNPDF30_nnlo_as_0118"), np.sqrt(s * t1 * t2)  # HT/2 is the transverse mass
    luminosity = np.prod([pdf.xfx(21, np.exp(log_tau * (1 + sign * b) / 2), scale) for sign in (1, -1)], 0)
    partonic = np.pi * np.asarray(pdf.alpha_s(scale)) ** 2 * beta * m2 / (2 * s)
    expected = 0.3893793721e9 * np.sum(weights * jacobian * luminosity * partonic)
    assert abs(value - expected) < 4 * error < 0.03 * expected


def test_readme():
    namespace = {}
    exec("\n".join(extract_code_blocks("README.md", "python")), namespace)
    events = namespace["events"]
    assert events.momenta.shape == (10_000, 4, 4)
    check_gluon_fusion_cross_section(events.cross_section, events.error)
    expected_slope = references.CROSS_SECTIONS["derivatives"]["uux_ttx"]["top_mass"]
    assert namespace["slope"] == pytest.approx(expected_slope, rel=0.01)
