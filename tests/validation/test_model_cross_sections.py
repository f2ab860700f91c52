"""Cross sections of named models against MadEvent, and resonances against the narrow-width approximation."""

import math

import pytest

import jaxdip
from tests.validation.test_ufo_loading import SMEFTSIM, require_model

NO_CUTS = {"cuts.jet_pt": 0, "cuts.jet_dr": 0}
# From MadGraph5_aMC@NLO 3.6.0 (MadEvent) at 13 TeV, with NNPDF30_nnlo_as_0118 and μR = μF = scales.mu:
# the model, the process, further settings, and σ and its error in pb.
MADEVENT_RESULTS = [
    ("sm", "g g > b b~ h", NO_CUTS | {"scales.mu": 62.5}, 0.51512, 0.0010916),
    ("sm", "p p > t t~", {"scales.mu": 173.0}, 483.14, 0.3038),
    ("heft", "g g > h j", {"scales.mu": 125.0, "cuts.jet_pt": 30}, 5.8007, 0.011274),
    ("MSSM_SLHA2", "p p > go go", {"scales.mu": 600.0}, 4.221, 0.0056362),
    (
        f"{SMEFTSIM}-massless",
        "g g > t t~ NP^2==1 SMHLOOP=0",
        {"scales.mu": 172.76, "model.parameters.cG": 0.5, "model.parameters.ctGRe": -1.0},
        100.95,
        0.11881,
    ),
]


def compute_cross_section(model, process, settings, precision=0.002):
    if model not in ("sm", "heft"):
        require_model(model.partition("-")[0])
    return jaxdip.cross_section(process, precision, seed=1, settings={"model.name": model} | settings)


@pytest.mark.parametrize(("model", "process", "settings", "expected", "error"), MADEVENT_RESULTS)
def test_cross_section_matches_madevent(model, process, settings, expected, error):
    if model.startswith(SMEFTSIM):
        require_model(SMEFTSIM)
        # The restriction's defaults are not zero, and the reference has only the two coefficients above.
        coefficients = (name for name in jaxdip.load_model(model).parameters if name.startswith("c"))
        settings = {f"model.parameters.{name}": 0.0 for name in coefficients} | settings
    result = compute_cross_section(model, process, settings)
    print(f"{model} {process}: {result.value:.5g} ± {result.error:.2g} pb")
    tolerance = 4 * math.hypot(result.error, error)
    assert abs(result.value - expected) < tolerance < 0.015 * expected


@pytest.mark.parametrize(
    ("model", "process", "production", "decays", "width"),
    [
        ("sm", "u u~ > z b b~ QCD=0 / a", "u u~ > z h", ["h > b b~"], "WH"),
        ("sm", "g g > w+ w- b b~", "g g > t t~", ["t > w+ b"] * 2, "WT"),
    ],
)
def test_narrow_resonance_with_coloured_products(model, process, production, decays, width):
    """At a width of 1 keV, the peak is all of σ, and σ is the production's times each branching ratio."""
    settings = NO_CUTS | {"scales.mu": 150.0, f"model.parameters.{width}": 1e-6}
    result, on_shell = (compute_cross_section(model, each, settings, 0.004) for each in (process, production))
    widths = [jaxdip.cross_section(each, 0.001, seed=1, settings={"model.name": model}) for each in decays]
    factor = math.prod(each.value / 1e-6 for each in widths)
    print(f"{process}: ratio {result.value / factor / on_shell.value:.4f}")
    tolerance = 4 * math.hypot(result.error / factor, on_shell.error)
    assert abs(result.value / factor - on_shell.value) < tolerance < 0.025 * on_shell.value
