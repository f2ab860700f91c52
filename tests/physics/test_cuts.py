"""Cuts against a NumPy reference, their margins and gradients, and the refusal of singular or empty settings."""

import itertools
import math
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxdip.errors import CardError
from jaxdip.models.standard_model import StandardModel, build_point
from jaxdip.physics import kinematics as kin
from jaxdip.physics.cuts import Cuts, apply_cuts, classify_legs, compute_margins
from jaxdip.physics.singularities import check_finite
from jaxdip.processes.subprocesses import Subprocess, subprocesses
from tests.phasespace.test_rambo import quick_jit

# Only the roles matter: three jets, e+ e- mu-, a neutrino, a photon and a top.
PDG = (21, 21, 21, 21, 1, -11, 11, 13, -14, 22, 6)
JETS, LEPTONS, NEUTRINO, PHOTON, TOP = (2, 3, 4), (5, 6, 7), 8, 9, 10
LEGS = classify_legs(Subprocess((PDG,)))


def draw_momenta(n=200):
    """Momenta [legs, 4, n] on shell, with beams that carry the final state's E and pz."""
    p = np.random.default_rng(0).normal(size=(len(PDG), 4, n)) * np.array([0, 40, 40, 80])[None, :, None]
    p[4, 1:3] -= p[2:, 1:3].sum(0)
    p[:, 0] = np.sqrt((p[:, 1:] ** 2).sum(1) + (np.array(PDG) == 6)[:, None] * 173.4**2)
    e, _, _, pz = p[2:].sum(0)
    p[0], p[1] = np.outer([1, 0, 0, 1], (e + pz) / 2), np.outer([1, 0, 0, -1], (e - pz) / 2)
    return p


def compute_pt(p):
    return math.hypot(p[1], p[2])


def compute_rapidity(p):
    return math.atanh(p[3] / p[0])


def compute_mass(p):
    return math.sqrt(max(p[0] ** 2 - p[1:] @ p[1:], 0))


def compute_delta_r(p, q):
    return math.hypot(
        compute_rapidity(p) - compute_rapidity(q),
        math.acos((p[1:3] @ q[1:3]) / (compute_pt(p) * compute_pt(q))),
    )


def compute_reference_ht(p):
    systems = [*p[[*JETS, PHOTON, TOP]], p[[*LEPTONS, NEUTRINO]].sum(0)]
    return sum(math.sqrt(each[0] ** 2 - each[3] ** 2) for each in systems)


def iter_jet_pairs(p):
    return itertools.combinations(p[list(JETS)], 2)


def compute_durham_y(p):
    total = p[0] + p[1]
    rapidity, values = compute_rapidity(total), []
    for pair in iter_jet_pairs(p):
        a, b = (np.array([q[1], q[2], q[3] * math.cosh(rapidity) - q[0] * math.sinh(rapidity)]) for q in pair)
        ea, eb = np.linalg.norm(a), np.linalg.norm(b)
        values.append(2 * min(ea, eb) ** 2 * (1 - a @ b / (ea * eb)) / compute_mass(total) ** 2)
    return min(values)


def compute_kt(p):
    return min(
        *(compute_pt(p[j]) for j in JETS),
        *(min(compute_pt(a), compute_pt(b)) * compute_delta_r(a, b) / 1.5 for a, b in iter_jet_pairs(p)),
    )


def compute_window_margin(value, low, high):
    return min(math.log(value / low), math.log(high / value))


# Each cut, and its smallest margin for one event [legs, 4].
REFERENCE_MARGINS = [
    (Cuts(jet_pt=np.array([25.0])), lambda p: math.log(min(compute_pt(p[j]) for j in JETS) / 25)),
    (
        Cuts(jet_pt=np.array([90.0, 20.0])),
        lambda p: min(np.log(np.sort([compute_pt(p[j]) for j in JETS]) / [20, 20, 90])),
    ),
    (Cuts(jet_y=1.5), lambda p: 1.5 - max(abs(compute_rapidity(p[j])) for j in JETS)),
    (Cuts(jet_dr=1.2), lambda p: math.log(min(compute_delta_r(*pair) for pair in iter_jet_pairs(p)) / 1.2)),
    (Cuts(jet_kt=25.0, jet_kt_radius=1.5), lambda p: math.log(compute_kt(p) / 25)),
    (Cuts(durham_y=0.003), lambda p: math.log(compute_durham_y(p) / 0.003)),
    (Cuts(lepton_pt=25.0), lambda p: math.log(min(compute_pt(p[k]) for k in LEPTONS) / 25)),
    (Cuts(lepton_eta=1.5), lambda p: 1.5 - max(abs(compute_rapidity(p[k])) for k in LEPTONS)),
    (Cuts(missing_pt=40.0), lambda p: math.log(compute_pt(p[NEUTRINO]) / 40)),
    (
        Cuts(dilepton_mass=np.array([66.0, 116.0])),
        lambda p: compute_window_margin(compute_mass(p[5] + p[6]), 66, 116),
    ),
    (Cuts(ht=np.array([700.0, 900.0])), lambda p: compute_window_margin(compute_reference_ht(p), 700, 900)),
    (Cuts(boson_pt=np.array([90.0, np.inf])), lambda p: math.log(compute_pt(p[5:10].sum(0)) / 90)),
    (Cuts(photon_pt=40.0), lambda p: math.log(compute_pt(p[PHOTON]) / 40)),
    (Cuts(photon_eta=1.0), lambda p: 1 - abs(compute_rapidity(p[PHOTON]))),
    (
        Cuts(photon_dr=0.9),
        lambda p: math.log(min(compute_delta_r(p[PHOTON], p[k]) for k in JETS + LEPTONS) / 0.9),
    ),
]


@pytest.mark.parametrize(("cuts", "compute_margin"), REFERENCE_MARGINS)
def test_each_cut_agrees_with_its_numpy_reference(cuts, compute_margin):
    momenta = draw_momenta()
    expected = np.array([compute_margin(event) for event in np.moveaxis(momenta, -1, 0)])
    inside, distances = quick_jit(lambda *args: (apply_cuts(*args), compute_margins(*args)))(
        cuts, LEGS, momenta
    )
    assert 0.1 < np.mean(expected > 0) < 0.9
    np.testing.assert_array_equal(inside, expected > 0)
    np.testing.assert_allclose(np.min(np.asarray(distances), 0), expected, atol=1e-8)


def test_cuts_on_massive_jets_and_leptons():
    """The reference functions above hold for any mass, except for the energies in the Durham distance."""
    legs, momenta = replace(LEGS, massive_roles=("jet", "lepton")), draw_momenta()
    light = [*JETS, *LEPTONS]
    momenta[light, 0] = np.hypot(momenta[light, 0], 15.0)
    for cuts, compute_margin in REFERENCE_MARGINS:
        if cuts.durham_y is None:
            expected = [compute_margin(event) for event in np.moveaxis(momenta, -1, 0)]
            actual = np.min(np.asarray(quick_jit(compute_margins)(cuts, legs, momenta)), 0)
            np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_no_cuts_have_no_margins():
    assert compute_margins(Cuts(), LEGS, draw_momenta(3)).shape == (0, 3)
    assert np.all(apply_cuts(Cuts(), LEGS, draw_momenta(3)))


def test_margins_have_finite_gradients_along_the_beam_and_for_open_windows():
    momenta = draw_momenta(2)
    momenta[2, :, 0], momenta[TOP, :, 0] = [50, 0, 0, 50], [173.4, 0, 0, 0]
    cuts = Cuts(jet_pt=20.0, jet_y=5.0, jet_dr=0.0, ht=np.array([0.0, np.inf]))
    by_cuts, by_momenta = quick_jit(jax.grad(lambda c, p: compute_margins(c, LEGS, p).sum(), (0, 1)))(
        cuts, momenta
    )
    assert by_cuts.jet_pt == pytest.approx(-6 / 20)
    np.testing.assert_array_equal(by_cuts.ht, 0)
    assert np.isfinite(by_cuts.jet_dr) and np.isfinite(by_momenta).all()


def test_kinematics():
    p, top = draw_momenta()[2], draw_momenta()[TOP]

    @quick_jit
    def evaluate_kinematics(p, top):
        at_rest = kin.boost_to_rest(p, top)
        return kin.compute_azimuth(p), at_rest, kin.boost_from_rest(at_rest, top)

    phi, at_rest, back = map(np.asarray, evaluate_kinematics(p, top))
    np.testing.assert_allclose(phi, np.arctan2(p[2], p[1]), atol=1e-14)
    np.testing.assert_allclose(at_rest[0] * 173.4, p[0] * top[0] - (p[1:] * top[1:]).sum(0))
    np.testing.assert_allclose(back, p, atol=1e-10)


def check_process(process, energy=6500.0, model=None, name=None, **cuts):
    for each in subprocesses(process, name):
        check_finite(each, Cuts(**cuts), build_point(each.model, model), energy, each.roles[0] == "jet")


TOY = str(Path(__file__).parents[1] / "data" / "ufo" / "toy")

WINDOW = {"dilepton_mass": (66.0, math.inf)}


@pytest.mark.parametrize(
    ("process", "cuts"),
    [
        ("e+ e- > j j", {}),
        ("e+ e- > t w- b~", {}),
        ("g g > b b~ h", {"name": "sm"}),
        ("b b~ > h", {"name": "sm"}),
        ("p p > ta+ ta-", {"name": "sm"}),
        ("u u~ > ta+ e- ve~ vt", {"name": "sm"}),
        ("u d > z z u d QCD=0, z > e+ e-", {"name": "sm", "jet_pt": 20.0, "jet_dr": 0.4}),
        ("h > g g", {"name": "heft"}),
        ("u u~ > h a", {"name": "heft"}),
        ("e+ e- > a a", {"name": "sm-lepton_masses", "energy": 50.0}),
        ("u u~ > e+ e-", {"name": TOY} | WINDOW),
        ("p p > t t~", {}),
        ("p p > z", {}),
        ("p p > e+ ve", {}),
        ("p p > w+ w-", {}),
        ("h > e+ e- mu+ mu-", {}),
        ("t > b e+ ve", {}),
        ("p p > j j", {"jet_pt": 20.0}),
        ("p p > j j", {"ht": (100.0, 200.0)}),
        ("p p > e- e+", {"lepton_pt": 20.0}),
        ("p p > e- e+ j", {"boson_pt": (50.0, 100.0)} | WINDOW),
        ("u g > e- e+ u g", {"jet_kt": 20.0} | WINDOW),
        ("e+ e- > j j j", {"durham_y": 0.01}),
        ("e+ e- > e+ e-", {"lepton_eta": 2.0}),
        ("e+ e- > t t~ g", {"jet_pt": 5.0}),
        ("e+ e- > u u~ d d~", {"jet_dr": 0.4, "jet_pt": (5.0, 5.0, 5.0, 0.0)}),
        ("e+ e- > t t~ u u~", {"durham_y": 0.001}),
        ("e+ e- > z u u~", {"jet_dr": 0.4, "jet_y": 3.0}),
        ("e+ e- > u u~ a", {"jet_dr": 0.4, "photon_dr": 0.4, "photon_pt": 5.0}),
        ("u u~ > z d d~", {"jet_dr": 0.4, "boson_pt": (50.0, math.inf)}),
        ("e+ e- > e- ve~ w+", {"lepton_pt": 0.01}),
        ("w+ > e+ ve a", {"photon_pt": 0.1, "photon_dr": 0.1}),
        ("e- mu+ > e- mu+ w+ ta- vt~", {"energy": 1500.0, "lepton_pt": 20.0}),
        ("e- mu+ > e- mu+ w+ ta- vt~", {"energy": 250.0, "lepton_eta": 2.5}),
    ],
)
def test_finite_settings_pass(process, cuts):
    assert check_process(process, **cuts) is None


@pytest.mark.parametrize(
    ("process", "settings", "message"),
    [
        ("g g > g g g", {"jet_pt": 20.0}, "collinear. Set cuts.jet_dr"),
        ("g g > g g g", {"jet_pt": (50.0, 0.0), "jet_dr": 0.4}, "cuts.jet_pt"),
        ("p p > t t~ j", {"jet_pt": 0.0, "jet_y": 2.0}, "cuts.jet_pt"),
        ("p p > e- e+", {}, "cuts.dilepton_mass"),
        ("p p > e- e+ j", {"jet_pt": 20.0, "lepton_pt": 20.0}, "cuts.dilepton_mass"),
        ("e+ e- > e+ e-", WINDOW, "collinear to a beam. Set cuts.lepton_pt"),
        ("e+ e- > j j j", {}, "cuts.durham_y"),
        ("e+ e- > j j j", {"jet_dr": 0.4}, "soft"),
        ("e+ e- > t t~ g", {"durham_y": 0.01}, "soft"),
        ("e+ e- > u u~ d d~", {"jet_dr": 0.4}, "Set cuts.jet_pt"),
        ("e+ e- > u u~ d d~", {"jet_dr": 0.4, "jet_y": 2.0}, "are soft. Set cuts.jet_pt"),
        ("e+ e- > u u~ d d~", {"jet_dr": 0.4, "jet_pt": (5.0, 5.0, 0.0)}, "Set cuts.jet_pt"),
        ("e+ e- > z u u~", {"jet_dr": 0.4}, "are collinear to a beam. Set cuts.jet_pt"),
        ("e+ e- > ve ve~ u u~", {"jet_dr": 0.4, "jet_y": 2.0}, "are soft"),
        ("t > b w+ u u~", {"jet_dr": 0.4}, "are soft"),
        ("z > e+ e- u u~", {"jet_dr": 0.4, "dilepton_mass": (10.0, math.inf)}, "are soft"),
        ("u u~ > t t~ d d~", {"jet_dr": 0.4}, "Set cuts.jet_pt"),
        ("u u~ > d d~", {"jet_dr": 0.4}, "are soft. Set cuts.jet_pt"),
        ("u u~ > d d~", {"durham_y": 0.01}, "are soft"),
        ("e- mu+ > e- mu+ w+ ta- vt~", {"energy": 1500.0, "lepton_pt": 5.0}, "cuts.lepton_pt to at least 16"),
        ("e+ e- > mu+ mu- a", {"photon_pt": 5.0} | WINDOW, "cuts.photon_dr"),
        ("e+ e- > t w- b~", {"model": StandardModel(top_width=0.0)}, "internal t~, which has no width"),
        ("p p > e- e+", WINDOW | {"model": StandardModel(z_width=0.0)}, "internal z"),
        ("g g > h g", {"name": "heft"}, "cuts.jet_pt"),
        ("b b > b b", {"name": "sm"}, "collinear to a beam. Set cuts.jet_pt"),
        ("e+ e- > b b~ g", {"name": "sm"}, "soft"),
        ("e+ e- > e+ e-", {"name": "sm-lepton_masses"}, "collinear to a beam"),
        ("mu+ mu- > w+ e- ve~", {"name": "sm-lepton_masses"}, "incoming mu- decays to"),
        ("p p > t t~", {"energy": 100.0}, "masses add up"),
        ("p p > j j", {"jet_pt": 7000.0}, "no phase space"),
        ("p p > e- e+", {"dilepton_mass": (100.0, 80.0)}, "is empty"),
        ("p p > e- e+", {"boson_pt": (10.0, 80.0)} | WINDOW, "recoil"),
        ("p p > t t~", {"ht": (0.0, 300.0)}, "cuts.ht ends below"),
        ("e+ e- > j j j", {"durham_y": 0.4}, "too large"),
        ("e+ e- > z", {}, "hadron beams"),
    ],
)
def test_singular_and_empty_settings_name_their_cause(process, settings, message):
    with pytest.raises(CardError, match=message) as error:
        check_process(process, **settings)
    assert "\n" not in str(error.value)
