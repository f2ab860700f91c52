"""Cross sections with cuts by observable and class, and with asymmetric or polarised beams."""

import math

import numpy as np
import pytest

import jaxdip
from jaxdip.models.standard_model import StandardModel


def assert_consistent(result, expected, expected_error=0.0):
    print(result, expected, expected_error)
    assert abs(result.value - expected) < 4 * math.hypot(result.error, expected_error)


def test_vector_boson_fusion_agrees_with_madgraph():
    settings = {
        "model.name": "sm",
        "scales.mu": 125,
        "cuts": {"jet_pt": 20, "jet_dr": 0, "jet_y": 5, "mass.jet_jet": 200, "max_jet_flavour": 4},
    }
    result = jaxdip.cross_section("p p > h j j $$ w+ w- z QCD=0", 0.005, seed=1, settings=settings)
    assert_consistent(result, 2.5961, 0.0091)


def test_polarised_beams_of_unequal_energy_agree_with_the_helicity_amplitudes():
    """The muon's rapidity is limited in the laboratory, where the beams' frame has the rapidity ln 2."""
    model, s, (electron, positron) = StandardModel(), 4 * 120.0 * 30.0, (-0.8, 0.3)
    settings = {"beams.energy": [120, 30], "beams.polarisation": [electron, positron], "cuts.lepton_eta": 1.5}
    sin2 = 1 - float(model.mass(24) / model.z_mass) ** 2
    couplings = {-1: sin2 - 0.5, 1: sin2}
    propagator = s / (s - model.z_mass**2 + 1j * model.z_mass * model.z_width) / (sin2 * (1 - sin2))
    max_cos, expected = math.tanh(1.5 - math.log(2)), 0.0
    for helicity, coupling in couplings.items():
        probability = (1 + helicity * electron) * (1 - helicity * positron) / 4
        strength = sum(abs(1 + coupling * each * propagator) ** 2 for each in couplings.values())
        expected += probability * strength * (2 * max_cos + 2 * max_cos**3 / 3)
    expected *= 0.3893793721e9 * math.pi / (2 * s * model.alpha_inverse**2)
    assert_consistent(jaxdip.cross_section("e- e+ > mu- mu+", 0.002, seed=1, settings=settings), expected)


def test_antiproton_of_unequal_energy_agrees_with_the_luminosity_integral():
    energies, pdf, model = (1500.0, 500.0), jaxdip.load_pdf(), StandardModel()
    mass = float(model.mass(24))
    settings = {"beams.energy": energies, "beams.particles": ["p", "p~"], "scales.mu": 80.0}
    events = jaxdip.generate("p p > w+", 4000, seed=1, settings=settings | {"cuts.abs_rapidity.24": [0, 1]})
    y = np.linspace(-1, 1, 2001)[1::2]
    first, second = (
        np.asarray(pdf.partons(mass * np.exp(sign * y) / (2 * energy), np.full(y.shape, 80.0)))
        for sign, energy in zip((1, -1), energies, strict=True)
    )
    # The antiproton's antiquarks have the density of the proton's quarks.
    pairs = ((2, -1), (-1, 2), (4, -3), (-3, 4))
    density = sum(first[5 + a] * second[5 - b] for a, b in pairs)
    expected = 0.3893793721e9 * math.pi / 3 * math.sqrt(2) * model.fermi_constant * 2 * density.mean()
    assert (events.info.beams, events.info.energies) == ((2212, -2212), energies)
    print(events.info.cross_section, events.info.error, expected)
    assert abs(events.info.cross_section - expected) < 4 * events.info.error
    rapidity = np.arctanh(events.momenta[:, -1, 3] / events.momenta[:, -1, 0])
    assert abs(rapidity).max() <= 1
    assert abs(rapidity.mean() - np.average(y, weights=density)) < 4 * rapidity.std() / math.sqrt(len(events))


@pytest.mark.parametrize(
    ("process", "cuts", "loose_cuts"),
    [
        ("u u~ > d d~ g", {"sum_pt.jet": [200, 400], "pt.jet2": 60}, {"jet_pt": 40}),
        ("e+ e- > z h, z > j j", {"cut_decays": True, "max_jet_flavour": 4, "pt.b": 50, "jet_pt": 20}, {}),
    ],
)
def test_cut_agrees_with_the_selection_of_events(process, cuts, loose_cuts):
    beams = {"beams.energy": 150.0} if process.startswith("e+") else {}
    events = jaxdip.generate(process, 10000, seed=1, settings=beams | {"cuts": loose_cuts})
    pt, flavours = np.hypot(*events.momenta[:, 2:, 1:3].transpose(2, 0, 1)), abs(events.pdg[:, 2:])
    if loose_cuts:
        passes = (abs(pt.sum(1) - 300) < 100) & (np.sort(pt, 1)[:, 1] > 60)
    else:
        passes = (pt > np.select([flavours == 5, flavours < 5], [50, 20])).all(1)
    fraction, total = np.average(passes, weights=events.weights), events.info.cross_section
    error = math.hypot(total * passes.std() / math.sqrt(len(events)), fraction * events.info.error)
    assert 0.05 < fraction < 0.9
    result = jaxdip.cross_section(process, 0.005, seed=2, settings=beams | {"cuts": loose_cuts | cuts})
    assert_consistent(result, fraction * total, error)
