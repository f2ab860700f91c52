"""Decay chains, polarised legs and vetoed resonances against MadEvent and the narrow-width approximation."""

import math

import numpy as np
import pytest

import jaxdip
from tests.comparisons import compute_chi2_p_value

NO_CUTS = {"model.name": "sm", "cuts.jet_pt": 0, "cuts.jet_dr": 0, "cuts.dilepton_mass": [0, math.inf]}
DILEPTONIC = "p p > t t~, (t > w+ b, w+ > e+ ve), (t~ > w- b~, w- > mu- vm~)"
# From MadGraph5_aMC@NLO 3.6.0 (MadEvent) at 13 TeV, with NNPDF30_nnlo_as_0118, μR = μF = scales.mu and
# bwcutoff = 15: σ and its error in pb. The last value is a quadrature without the Z diagram inside the window.
REFERENCE_RESULTS = {
    "dileptonic": (DILEPTONIC, {"scales.mu": 173.0}, 5.4327, 0.0085),
    "four_leptons": ("p p > z z, z > e+ e-, z > mu+ mu-", {"scales.mu": 91.188}, 0.024015, 0.000061),
    "polarised": ("p p > w+{0} w-{T}", {"scales.mu": 80.419}, 7.7314, 0.0208),
    "vetoed": ("p p > e+ e- $ z", {"scales.mu": 91.188, "cuts.dilepton_mass": [40, math.inf]}, 196.92, 0.0),
}
# From 20,000 unweighted MadEvent events of the dileptonic run: the range of ten equal bins, and their fractions.
MADEVENT_EVENT_COUNT = 20_000
MADEVENT_HISTOGRAMS = {
    "delta_phi": (
        (0, math.pi),
        [0.07522, 0.07226, 0.07672, 0.08482, 0.09172, 0.10032, 0.10812, 0.12032, 0.12643, 0.14408],
    ),
    "cos_opening_angle": (
        (-1, 1),
        [0.08272, 0.08377, 0.09067, 0.09377, 0.09682, 0.10397, 0.10787, 0.11012, 0.11322, 0.11707],
    ),
    "lepton_bottom_mass": (
        (0, 160),
        [0.00845, 0.03261, 0.05766, 0.08957, 0.12317, 0.16038, 0.18624, 0.18404, 0.12733, 0.03016],
    ),
}


@pytest.mark.parametrize("name", REFERENCE_RESULTS)
def test_cross_section_matches_reference(name):
    process, settings, expected, error = REFERENCE_RESULTS[name]
    result = jaxdip.cross_section(process, 0.002, seed=1, settings=NO_CUTS | settings)
    print(f"{process}: {result.value:.5g} ± {result.error:.2g} pb")
    assert abs(result.value - expected) < 4 * math.hypot(result.error, error) < 0.015 * expected


@pytest.mark.parametrize(
    ("production", "decay", "width", "settings"),
    [
        ("u d~ > w+", "w+ > u d~", "WW", {}),
        ("g g > t t~", "t > b e+ ve", "WT", {}),
        ("u u~ > z g", "z > mu+ mu-", "WZ", {"cuts.jet_pt": 30}),
        ("e+ e- > w+ w-", "w+ > mu+ vm", "WW", {"beams.energy": 250.0}),
        ("t > b w+", "w+ > e+ ve", "WW", {}),
    ],
    ids=["two_to_one", "three_body", "jet", "lepton_beams", "decay"],
)
def test_narrow_chain_is_production_times_branching_ratio(production, decay, width, settings):
    """At a width of 1 keV and a window of 15,000 widths, σ is the production's times Γ(decay) / Γ."""
    model = {"model.name": "sm", f"model.parameters.{width}": 1e-6}
    settings = model | settings | {"scales.mu": 100.0, "cuts.bwcutoff": 15_000}
    if production[0] in "ug":
        settings = NO_CUTS | settings
    chain, on_shell = (
        jaxdip.cross_section(each, 0.003, seed=1, settings=settings)
        for each in (f"{production}, {decay}", production)
    )
    partial_width = jaxdip.cross_section(decay, 0.001, seed=1, settings=model)
    ratio = chain.value / (on_shell.value * partial_width.value / 1e-6)
    error = math.hypot(*(each.error / each.value for each in (chain, on_shell, partial_width)), 1e-4)
    print(f"{production}, {decay}: ratio {ratio:.4f} ± {error:.4f}")
    assert abs(ratio - 1) < 4 * error < 0.02


@pytest.mark.parametrize(
    ("chain", "process", "settings"),
    [
        ("e+ e- > z, z > mu+ mu-", "e+ e- > z > mu+ mu-", {"beams.energy": 46.0}),
        ("h > w+ w-, w+ > e+ ve, w- > mu- vm~", "h > e+ ve mu- vm~", {}),
    ],
    ids=["fixed_mass", "below_threshold"],
)
def test_chain_without_window_equals_its_diagrams(chain, process, settings):
    settings = settings | {"model.name": "sm", "cuts.bwcutoff": 15_000}
    result, expected = (
        jaxdip.cross_section(each, 0.003, seed=1, settings=settings) for each in (chain, process)
    )
    print(f"{chain}: ratio {result.value / expected.value:.4f}")
    assert (
        abs(result.value - expected.value)
        < 4 * math.hypot(result.error, expected.error)
        < 0.02 * expected.value
    )


def compute_mass(momentum):
    return np.sqrt(momentum[:, :1] ** 2 - np.sum(momentum[:, 1:] ** 2, 1, keepdims=True))


def boost_to_rest(momentum, frame):
    """Apply the pure boost that brings `frame` [n, 4] to rest."""
    mass, product = compute_mass(frame), np.sum(momentum[:, 1:] * frame[:, 1:], 1, keepdims=True)
    energy = (momentum[:, :1] * frame[:, :1] - product) / mass
    return np.hstack(
        [energy, momentum[:, 1:] - frame[:, 1:] * (momentum[:, :1] + energy) / (frame[:, :1] + mass)]
    )


def compute_p_value(name, values, weights):
    """Return the p-value of the two-sample χ² test against MadEvent's histogram `name`."""
    bounds, expected = MADEVENT_HISTOGRAMS[name]
    fractions = np.histogram(values, 10, bounds, weights=weights)[0] / weights.sum()
    variance, expected = fractions * np.sum(weights**2) / weights.sum() ** 2, np.array(expected)
    return compute_chi2_p_value(
        fractions, variance, expected, expected / MADEVENT_EVENT_COUNT, shape_only=True
    )


def test_top_spin_correlations_match_madevent(tmp_path):
    jaxdip.prepare(
        DILEPTONIC, 40_000, output=tmp_path / "tops", seed=1, settings=NO_CUTS | {"scales.mu": 173.0}
    )
    events = jaxdip.generate(tmp_path / "tops", 40_000, seed=2)
    legs = {pdg: events.momenta[events.pdg == pdg] for pdg in (-11, 12, 5, 13, -14, -5)}
    leptons, tops = (legs[-11], legs[13]), (legs[-11] + legs[12] + legs[5], legs[13] + legs[-14] + legs[-5])
    directions = []
    for lepton, top in zip(leptons, tops, strict=True):
        vector = boost_to_rest(*(boost_to_rest(each, sum(tops)) for each in (lepton, top)))[:, 1:]
        directions.append(vector / np.linalg.norm(vector, axis=1, keepdims=True))
    transverse = [each[:, 1] + 1j * each[:, 2] for each in leptons]
    observables = {
        "delta_phi": np.abs(np.angle(transverse[0] / transverse[1])),
        "cos_opening_angle": np.sum(directions[0] * directions[1], 1),
        "lepton_bottom_mass": compute_mass(legs[-11] + legs[5])[:, 0],
    }
    p_values = {name: compute_p_value(name, values, events.weights) for name, values in observables.items()}
    # An isotropic decay of the top is this decay, rotated at random in the top's rest frame.
    isotropic = np.random.default_rng(0).normal(size=directions[0].shape)
    cosines = np.sum(isotropic * directions[1], 1) / np.linalg.norm(isotropic, axis=1)
    isotropic_p_value = compute_p_value("cos_opening_angle", cosines, events.weights)
    print(p_values, isotropic_p_value)
    assert min(p_values.values()) > 1e-4 > isotropic_p_value


def test_higgs_pair_fusion_unweights_efficiently(monkeypatch):
    """The maps for vector-boson fusion give the σ of the other t-channel maps, at an efficiency above 3%."""
    process, settings = "mu+ mu- > vm vm~ h h", {"model.name": "sm", "beams.energy": 5000.0}
    generator = jaxdip.prepare(process, 10_000, seed=1, settings=settings)
    assert generator.calibrations[0].efficiency_full > 0.03
    monkeypatch.setattr("jaxdip.phasespace.channels.trees._has_fusion", lambda *_: False)
    expected = jaxdip.cross_section(process, 0.005, seed=1, settings=settings)
    assert abs(generator.cross_section - expected.value) < 4 * math.hypot(generator.error, expected.error)
