"""The width scheme keeps the photon's Ward identity, and leaves other amplitudes as MadGraph has them."""

from dataclasses import replace

import numpy as np
import pytest

import jaxdip
from jaxdip.amplitudes import recursion
from jaxdip.amplitudes.correlations import PolarisedAmplitude
from jaxdip.processes.subprocesses import parse_subprocess
from jaxdip.processes.widths import WidthScheme, assign_widths

MODEL = jaxdip.StandardModel()
NARROW_MODEL = replace(MODEL, w_width=1e-9, z_width=1e-9)


def draw_momenta(subprocess, energy=500.0):
    masses = [float(MODEL.mass(pdg)) for pdg in subprocess.pdg[2:]]
    u = np.random.default_rng(1).random((16, 3 * len(masses) - 4))
    return np.asarray(jaxdip.rambo(u, energy, masses, beams=True)[0])


def compute_ward_violation(process):
    """Return the largest |M·k|² / (E² |M·ε|²) for the photon, which is the last leg."""
    subprocess = parse_subprocess(process)
    momenta = draw_momenta(subprocess).transpose(1, 2, 0)
    amplitude, photon = PolarisedAmplitude(subprocess, len(momenta) - 1), momenta[-1]
    transverse = np.stack([0 * photon[0], -photon[2], photon[1], 0 * photon[0]]) / np.hypot(*photon[1:3])
    longitudinal, physical = (
        amplitude(momenta, each, MODEL, 16) for each in (photon / photon[0], transverse)
    )
    return np.max(longitudinal / physical)


WARD_PROCESSES = ["e+ e- > w+ w- a", "e+ e- > w+ mu- vm~ a", "e+ e- > mu- vm~ u d~ a"]


@pytest.mark.parametrize("process", [*WARD_PROCESSES, "u d~ > w+ z a", "u d~ > e+ ve a a"])
def test_ward_identity_holds_with_physical_widths(process):
    assert compute_ward_violation(process) < 1e-20


@pytest.mark.parametrize("process", WARD_PROCESSES)
def test_ward_identity_fails_with_a_width_on_every_propagator(process, monkeypatch):
    def assign_every_width(subprocess):
        lines = subprocess.diagrams.lines
        return WidthScheme(frozenset(x for x in lines if abs(x.pdg) in (23, 24)), frozenset(), frozenset())

    monkeypatch.setattr(recursion, "assign_chain_widths", assign_every_width)
    assert compute_ward_violation(process) > 1e-8


@pytest.mark.parametrize("process", ["e- mu+ > e- vm~ w+", "e+ e- > e- ve~ w+", "e- mu+ > e- vm~ u d~"])
def test_a_forward_lepton_has_a_logarithmic_singularity(process):
    """|M|² grows as 1/pT², and as 1/pT⁴ if the nearly real photon's Ward identity is broken."""
    subprocess, energy, pt = parse_subprocess(process), 1500.0, np.array([1e-1, 1e-2])
    side = 1 if subprocess.pdg[0] == 11 else -1
    beams = np.array([[energy, 0, 0, energy], [energy, 0, 0, -energy]])
    masses = [float(MODEL.mass(pdg)) for pdg in subprocess.pdg[3:]]
    events = []
    for each in pt:
        lepton = np.array([1000.0, each, 0, side * np.sqrt(1000.0**2 - each**2)])
        recoil = beams.sum(0) - lepton
        mass = np.sqrt(recoil[0] ** 2 - recoil[1:] @ recoil[1:])
        u = np.full((1, 3 * len(masses) - 4), 0.3)
        at_rest = np.asarray(jaxdip.rambo(u, mass, masses)[0])[0]
        boosted_energy = at_rest @ recoil / mass
        shift = (at_rest[:, 0] + boosted_energy) / (recoil[0] + mass)
        events.append([*beams, lepton, *np.c_[boosted_energy, at_rest[:, 1:] + shift[:, None] * recoil[1:]]])
    scaled = np.asarray(jaxdip.matrix_element(process)(np.array(events))) * pt**2
    assert scaled[1] == pytest.approx(scaled[0], rel=0.01)


def test_boson_scattering_without_a_resonance_has_no_widths():
    process = "e- mu+ > ve vm~ w+ w-"
    momenta, amplitude = draw_momenta(parse_subprocess(process), 1e4), jaxdip.matrix_element(process)
    np.testing.assert_allclose(amplitude(momenta), amplitude(momenta, NARROW_MODEL), rtol=1e-12)


@pytest.mark.parametrize(
    "process",
    ["u d~ > w+ z g", "u u~ > z h", "u d > d u h", "e+ e- > e- ve~ u d~", "u d~ > e+ ve a", "t > b e+ ve"],
)
def test_other_processes_keep_every_width(process):
    subprocess = parse_subprocess(process)
    scheme = assign_widths(subprocess.diagrams)
    bosons = {line for line in subprocess.diagrams.propagators if abs(line.pdg) in (23, 24, 25)}
    assert bosons and bosons <= scheme.with_width and not scheme.complex_numerator
