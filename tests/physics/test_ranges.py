"""Cuts by observable and class against a NumPy reference, their bounds, pole checks and flavour groups."""

import itertools
import math

import jax
import numpy as np
import pytest

from jaxdip.config.card import read_card
from jaxdip.config.description import describe_config
from jaxdip.config.run_config import resolve_config
from jaxdip.errors import CardError, PdfError
from jaxdip.models.standard_model import StandardModel
from jaxdip.physics.cuts import Cuts, apply_cuts, classify_legs, compute_margins
from jaxdip.physics.scales import Scales
from jaxdip.physics.singularities import build_host_bounds
from jaxdip.processes.subprocesses import Subprocess, parse_subprocess
from tests.phasespace.test_rambo import quick_jit
from tests.physics import test_cuts
from tests.physics.test_cuts import compute_delta_r, compute_mass, compute_pt, compute_rapidity

SUBPROCESS = Subprocess(((21, 21, 21, -5, 1, -11, 11, 13, -14, 22, 6),))
JETS, B, LEPTONS, NEUTRINO, PHOTON, TOP = [2, 4], 3, [5, 6, 7], 8, 9, 10
MOMENTA = test_cuts.draw_momenta()
EVENTS = np.moveaxis(MOMENTA, -1, 0)


def rank_legs(p, legs):
    return sorted(p[legs], key=compute_pt, reverse=True)


def boost_to_partonic_frame(p, q):
    y = compute_rapidity(p[0] + p[1])
    return np.array(
        [q[0] * math.cosh(y) - q[3] * math.sinh(y), *q[1:3], q[3] * math.cosh(y) - q[0] * math.sinh(y)]
    )


def compute_opposite_rapidity(p):
    first, second = map(compute_rapidity, rank_legs(p, LEPTONS)[:2])
    return [min(abs(first), abs(second)) * (1 if first * second < 0 else -1)]


# Each cut with max_jet_flavour = 4, and the values that must be in its range for one event [legs, 4].
REFERENCE_VALUES = [
    ("pt.b", (20, 70), lambda p: [compute_pt(p[B])]),
    ("pt.jet2", (30, 70), lambda p: [compute_pt(rank_legs(p, JETS)[1])]),
    ("pt.11", (30, math.inf), lambda p: map(compute_pt, p[5:7])),
    ("pt.heavy1", (40, math.inf), lambda p: [compute_pt(p[TOP])]),
    ("energy.jet", (50, 200), lambda p: [boost_to_partonic_frame(p, q)[0] for q in p[JETS]]),
    ("abs_rapidity.6", (0.1, 0.5), lambda p: [abs(compute_rapidity(p[TOP]))]),
    ("abs_rapidity.lepton2", (0, 1), lambda p: [abs(compute_rapidity(rank_legs(p, LEPTONS)[1]))]),
    ("dr.b_jet", (1.5, 4), lambda p: [compute_delta_r(p[B], q) for q in p[JETS]]),
    ("mass.jet_jet", (120, math.inf), lambda p: [compute_mass(p[JETS].sum(0))]),
    ("mass.11_antiparticle", (60, 150), lambda p: [compute_mass(p[5] + p[6])]),
    ("pair_pt.lepton_neutrino", (40, math.inf), lambda p: [compute_pt(q + p[NEUTRINO]) for q in p[LEPTONS]]),
    ("delta_rapidity.jet1_jet2", (1, math.inf), lambda p: [np.ptp(list(map(compute_rapidity, p[JETS])))]),
    ("opposite_rapidity.lepton1_lepton2", (0, math.inf), compute_opposite_rapidity),
    ("total_mass.lepton_neutrino", (300, 400), lambda p: [compute_mass(p[5:9].sum(0))]),
    ("total_pt.b_photon", (50, 100), lambda p: [compute_pt(p[B] + p[PHOTON])]),
    ("sum_pt.jet", (150, 300), lambda p: [sum(map(compute_pt, p[JETS]))]),
    ("sum_pt.lepton1_lepton2", (120, 200), lambda p: [sum(map(compute_pt, rank_legs(p, LEPTONS)[:2]))]),
]


@pytest.mark.parametrize(("key", "window", "list_values"), REFERENCE_VALUES)
def test_range_agrees_with_its_reference_and_its_bounds(key, window, list_values):
    cuts = Cuts(ranges={key: np.array(window, float)}, max_jet_flavour=4)
    expected = np.array([all(window[0] <= value <= window[1] for value in list_values(p)) for p in EVENTS])
    inside, margins = quick_jit(lambda *args: (apply_cuts(*args), compute_margins(*args)))(
        cuts, classify_legs(SUBPROCESS), MOMENTA
    )
    assert 0.1 < expected.mean() < 0.9
    np.testing.assert_array_equal(inside, expected)
    np.testing.assert_array_equal(np.min(np.asarray(margins), 0) > 0, expected)
    bounds, final = build_host_bounds(SUBPROCESS, cuts, StandardModel(), 6500.0, True), range(2, 11)
    for group in (*itertools.combinations(final, 1), *itertools.combinations(final, 2), (5, 6, 7, 8), final):
        totals, (low, high) = EVENTS[expected][:, group].sum(1), bounds.compute_mass_range(*group)
        assert min(map(compute_pt, totals)) >= bounds.compute_min_pt(*group)
        assert low <= min(map(compute_mass, totals)) and max(map(compute_mass, totals)) <= high


def is_isolated(p, legs):
    cone = sorted((compute_delta_r(p[PHOTON], q), compute_pt(q)) for q in p[legs])
    limits = [0.8 * compute_pt(p[PHOTON]) * ((1 - math.cos(r)) / (1 - math.cos(1.5))) ** 2 for r, _ in cone]
    return all(r > 1.5 or sum(pt for _, pt in cone[: k + 1]) <= limits[k] for k, (r, _) in enumerate(cone))


@pytest.mark.parametrize("has_leptons", [False, True])
def test_frixione_isolation(has_leptons):
    cuts = Cuts(isolation_radius=1.5, isolation_epsilon=0.8, isolation_exponent=2.0, isolation_em=has_leptons)
    expected = [is_isolated(p, [*JETS, B]) and (not has_leptons or is_isolated(p, LEPTONS)) for p in EVENTS]
    assert 0.1 < np.mean(expected) < 0.9
    np.testing.assert_array_equal(quick_jit(apply_cuts)(cuts, classify_legs(SUBPROCESS), MOMENTA), expected)


@pytest.mark.parametrize("cut_decays", [False, True])
def test_chain_has_a_mass_window_and_skips_decay_products(cut_decays):
    legs, momenta = classify_legs(parse_subprocess("u u~ > z g, z > e+ e-")), MOMENTA[:5]
    cuts, model = Cuts(lepton_pt=30.0, jet_pt=20.0, cut_decays=cut_decays), StandardModel()
    distances = np.array([abs(compute_mass(p[2] + p[3]) - model.z_mass) for p in EVENTS])
    pt = np.hypot(momenta[2:, 1], momenta[2:, 2])
    expected = (distances < 15 * model.z_width) & (pt[2] > 20) & (pt[:2] > 30 * cut_decays).all(0)
    np.testing.assert_array_equal(quick_jit(apply_cuts)(cuts, legs, momenta, model), expected)
    gradient = quick_jit(jax.grad(lambda point: compute_margins(cuts, legs, momenta, point)[-1].mean()))(
        model
    )
    assert gradient.z_width == pytest.approx(1 / model.z_width)


def test_scales_that_sum_over_legs():
    legs, event = classify_legs(SUBPROCESS), EVENTS[0]
    sum_mt = sum(math.hypot(compute_mass(q), compute_pt(q)) for q in event[2:])
    boosted = [boost_to_partonic_frame(event, q) for q in event[2:]]
    sum_et = sum(q[0] * compute_pt(q) / np.linalg.norm(q[1:]) for q in boosted)
    for kind, expected in (("sum(ET)", sum_et), ("sum(mT)", sum_mt), ("sum(mT)/2", sum_mt / 2)):
        mu_r, mu_f = quick_jit(Scales.__call__)(
            Scales(kind, None, 2.0, 0.5, muf=80.0), MOMENTA[..., :1], legs
        )
        np.testing.assert_allclose([mu_r[0], mu_f[0]], [2 * expected, 40.0])


def resolve_settings(process, settings):
    return resolve_config(read_card(process, settings))


@pytest.mark.parametrize(
    ("process", "cuts", "further_cuts", "message"),
    [
        ("u g > u g z", {"jet_dr": 0}, {"mass.jet_jet": 100}, "collinear"),
        ("u g > u g z", {"jet_pt": 0, "mass.jet_jet": 100}, {"pt.jet2": 10}, "Set cuts.jet_pt"),
        ("u g > u g z", {"jet_pt": 0, "sum_pt.jet": 100, "pt.jet1": 50}, {"pt.jet": 10}, "Set cuts.jet_pt"),
        ("g g > b b~ z", {"max_jet_flavour": 4, "dr.b_b": 0.4}, {"pt.b": 10}, "cuts.pt.b"),
        ("u u~ > b b~ z", {"max_jet_flavour": 4, "pt.b": 10}, {"mass.b_b": 10}, "cuts.dr.b_b"),
        ("u u~ > e+ e-", {"dilepton_mass": 0, "dr.lepton_lepton": 0.4}, {"total_mass.all": 10}, "soft"),
        ("u g > u a z", {"photon_pt": 20}, {"isolation_radius": 0.4}, "cuts.photon_dr"),
        (
            "u g > u a z",
            {"photon_pt": 20, "isolation_radius": 0.4, "isolation_exponent": 0},
            {"dr.jet_photon": 0.1},
            "collinear",
        ),
        ("u u~ > z h, z > d d~ g", {}, {"cut_decays": True}, "cuts.cut_decays = true"),
        (
            "u u~ > z h, z > e+ e-",
            {"cut_decays": True, "dilepton_mass": 200},
            {"cut_decays": False},
            "windows",
        ),
        ("u u~ > z h", {"pt.jet1": 20}, {"pt.jet1": [0, 20]}, "no such particle"),
    ],
)
def test_pole_check_sees_the_cuts(process, cuts, further_cuts, message):
    with pytest.raises(CardError, match=message):
        resolve_settings(process, {"cuts": cuts})
    assert resolve_settings(process, {"cuts": cuts | further_cuts}).subprocesses


def count_assignments(config):
    return sum(
        each.compute_flavour_factors(config.model).sum() * (1 + each.mirrored) for each in config.subprocesses
    )


@pytest.mark.parametrize("process", ["p p > z j", "u u~ > z h, z > j j"])
def test_flavours_that_cuts_distinguish_have_separate_subprocesses(process):
    config = resolve_settings(
        process, {"cuts": {"max_jet_flavour": 4, "pt.b": 30, "pt.3": 25, "cut_decays": True}}
    )
    assert count_assignments(config) == count_assignments(resolve_settings(process, {}))
    for each in config.subprocesses:
        rows = abs(np.array(each.flavours)[each.compute_flavour_factors(config.model) > 0, 2:])
        assert len({tuple(row * np.isin(row, (3, 5))) for row in rows}) == 1
    assert {"pt.b", "pt.3", "max_jet_flavour"} <= describe_config(config)["cuts"].keys()


@pytest.mark.parametrize("decay", ["", ", z > d d~"])
def test_rejected_line_is_dropped(decay):
    config = resolve_settings(f"u u~ > z{decay}; u u~ > z g{decay}", {"cuts.sum_pt.jet": [180, 300]})
    assert [each.name for each in config.subprocesses] == [f"u u~ > z g{decay}"]


def test_pdf_number_gives_the_same_fingerprint():
    numbered, named = (resolve_settings("u u~ > z", settings) for settings in ({"beams.pdf": 261000}, {}))
    assert numbered.card == named.card and numbered.compute_fingerprint() == named.compute_fingerprint()
    with pytest.raises(PdfError, match="LHAPDF number 999"):
        resolve_settings("u u~ > z", {"beams.pdf": 999})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cuts.mmjj": 100}, "'cuts.mass.jet_jet'"),
        ({"ptj": 100}, "'cuts.jet_pt'"),
        ({"cuts.mass.jet": 100}, "two particle classes"),
        ({"cuts.mass.jet_leptons": 100}, "'lepton'"),
        ({"cuts.mas.jet_jet": 100}, "'mass'"),
        ({"cuts.pt.b": [30, 20]}, "cuts.pt.b = .* empty"),
        ({"cuts.isolation_epsilon": 0.5}, "cuts.isolation_radius"),
        ({"beams.polarisation": [0.8, 0]}, "needs lepton beams"),
        ({"beams.energy": [1, 2, 3]}, "list of two"),
    ],
)
def test_invalid_key_is_named(settings, message):
    with pytest.raises(CardError, match=message):
        resolve_settings("u u~ > z", settings)
