"""The multichannel maps reach all of RAMBO's points, have autodiff's Jacobian, and have fractions that sum to 1."""

import copy
import itertools
import math
from dataclasses import replace
from functools import cache, cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdip.models.standard_model import StandardModel, build_point
from jaxdip.phasespace.channels.trees import FUSION, THRESHOLD
from jaxdip.phasespace.densities import AlignedDensity, ResonanceDensity, TwoPoleDensity
from jaxdip.phasespace.multichannel import multichannel
from jaxdip.phasespace.space import PhaseSpace, build_phase_spaces
from jaxdip.physics.cuts import Cuts, apply_cuts
from jaxdip.processes.subprocesses import parse_subprocess, resolve_model, subprocesses
from tests.phasespace.test_rambo import compute_jacobian, quick_jit, sample_reference_points

MODEL = StandardModel()
JETS = {"jet_pt": 20.0, "jet_dr": 0.4}
# The beam energy and the cuts of each process, and optionally its model and its coupling orders.
CASES = {
    "g g > t t~ g g": (400.0, JETS),
    "u g > e- e+ u g": (
        120.0,
        JETS | {"jet_y": 1.5, "dilepton_mass": [40.0, 150.0], "boson_pt": [10.0, 70.0]},
    ),
    "e+ e- > u u~ g g": (50.0, {"durham_y": 0.01}),
    "e- mu+ > e- vm~ w+": (150.0, {"lepton_pt": 10.0}),
    "b g > z b": (80.0, {"jet_pt": 3.0, "jet_y": 0.8}, "sm"),
    "u d~ > d d~ w+": (150.0, JETS, "sm", " QED<=3"),
    "u u > u d w+": (150.0, JETS | {"jet_y": 2.0}, "sm", " QCD=0"),
}
evaluate_maps = quick_jit(PhaseSpace.__call__)


class PhaseSpaceCase:
    def __init__(self, process, energy, cuts, model=None, orders=""):
        self.subprocess, self.energy = parse_subprocess(process + orders, resolve_model(model)), energy
        self.maps = multichannel(process + orders, energy, cuts, model)
        self.model = self.maps.model
        self.hadronic, self.cuts, self.legs = self.maps.space.hadronic, self.maps.cuts, self.maps.space.legs
        (self.symmetric,) = build_phase_spaces(
            [self.subprocess], self.hadronic, energy, self.cuts, self.model
        )
        self.apply_cuts = quick_jit(partial(apply_cuts, self.cuts, self.legs))

    @cached_property
    def reference(self):
        """RAMBO's momenta [legs, 4, n] and weights, which are zero outside the cuts."""
        momenta, weights = sample_reference_points(self.subprocess, self.energy, self.hadronic, 120_000)
        return momenta, weights * np.asarray(self.apply_cuts(momenta))

    def get_passing_points(self, n):
        momenta, weights = self.reference
        return momenta[..., weights > 0][..., :n]

    def check_inverse_and_jacobian(self):
        maps, rng, n = self.maps, np.random.default_rng(1), 400

        @quick_jit
        def map_with_tangents(u, index):
            def map_points(u):
                point = maps.space.map_forward(u, index, self.model, self.cuts)
                return point.momenta, point

            tangents = jnp.broadcast_to(jnp.eye(maps.dim)[..., None], (maps.dim, *u.shape))
            return jax.vmap(lambda t: jax.jvp(map_points, (u,), (t,), has_aux=True)[1:], out_axes=(0, None))(
                tangents
            )

        inverse = quick_jit(
            lambda momenta, index: maps.space.map_inverse(momenta, index, self.model, self.cuts)
        )
        index = np.arange(n, dtype=np.int32) % maps.channels

        # Every channel reaches every point inside the cuts.
        expected_momenta = np.resize(
            np.moveaxis(self.get_passing_points(n), -1, 0), (n, len(self.legs.roles), 4)
        ).transpose(1, 2, 0)
        u = np.asarray(inverse(expected_momenta, index))
        assert np.all((u > -1e-12) & (u < 1 + 1e-12))
        point = map_with_tangents(u, index)[1]
        assert np.all(point.weight > 0)
        np.testing.assert_allclose(point.momenta, expected_momenta, atol=1e-7 * self.energy, rtol=0)

        u = rng.uniform(0.01, 0.99, (maps.dim, n))
        derivatives, point = map_with_tangents(u, index)
        valid = np.asarray((point.weight > 0) & self.apply_cuts(point.momenta))
        assert valid.sum() >= 10
        np.testing.assert_allclose(inverse(point.momenta, index)[:, valid], u[:, valid], atol=1e-9, rtol=0)
        final = slice(self.legs.incoming, None)
        for k in np.flatnonzero(valid)[:60]:
            momenta, tangents = (
                np.asarray(point.momenta)[final, :, k],
                np.asarray(derivatives)[:, final, :, k],
            )
            expected = compute_jacobian(momenta, tangents, 2 * self.energy if self.hadronic else None)
            assert point.weight[k] == pytest.approx(expected, rel=1e-6)

    def check_fractions(self):
        """Averaged over permutations of identical particles, the symmetric channels' fractions sum to 1."""
        space, pdg, incoming = self.symmetric, self.subprocess.pdg, self.legs.incoming
        orders = [
            [*range(incoming), *order]
            for order in itertools.permutations(range(incoming, len(pdg)))
            if [pdg[leg] for leg in order] == list(pdg[incoming:])
        ]
        momenta = self.get_passing_points(200)
        compute_fraction = quick_jit(
            lambda p, channel: space.compute_fraction(
                p, jnp.full(p.shape[-1], channel), self.model, self.cuts
            )
        )
        fractions = np.array(
            [[compute_fraction(momenta[order], c) for c in range(space.channels)] for order in orders]
        )
        assert np.all(fractions >= 0)
        np.testing.assert_allclose(fractions.sum(1).mean(0), 1, rtol=1e-10)

    def check_integral(self):
        """Compare an integral with RAMBO's, and return the relative tolerance of that comparison."""
        space, rng, n = self.symmetric, np.random.default_rng(2), 120_000
        u, index = rng.random((space.dim, n)), rng.integers(space.channels, size=n, dtype=np.int32)
        # The corners and faces of the hypercube come first.
        u[:, :200] = np.where(
            rng.random((space.dim, 200)) < 0.5, u[:, :200], rng.integers(2, size=(space.dim, 200))
        )
        momenta, x, weights = map(np.asarray, evaluate_maps(space, u, index, self.model, self.cuts))
        assert np.isfinite(momenta).all() and np.isfinite(weights).all()
        assert np.all((weights >= 0) & (x > 0).all(0) & (x <= 1).all(0))
        weights = (space.channels * weights * np.asarray(self.apply_cuts(momenta)))[200:]
        valid = momenta[..., 200:][..., weights > 0]
        incoming = self.legs.incoming
        np.testing.assert_allclose(
            valid[:incoming].sum(0), valid[incoming:].sum(0), atol=1e-8 * self.energy, rtol=0
        )
        masses2 = np.array([self.model.mass(pdg) for pdg in self.subprocess.pdg])[:, None] ** 2
        assert np.abs(valid[:, 0] ** 2 - (valid[:, 1:] ** 2).sum(1) - masses2).max() < 1e-8 * self.energy**2

        def estimate_mean(momenta, weights):
            # Weight the events at low ŝ more, as a cross section does.
            values = weights / momenta[:incoming, 0].prod(0) ** (len(momenta) - 3)
            return values.mean(), values.std() / math.sqrt(len(values))

        (actual, error), (expected, expected_error) = (
            estimate_mean(momenta[..., 200:], weights),
            estimate_mean(*self.reference),
        )
        tolerance = 4 * math.hypot(error, expected_error) + 1e-9 * expected
        assert abs(actual - expected) < tolerance
        return tolerance / expected


@cache
def get_case(process):
    return PhaseSpaceCase(process, *CASES[process])


@pytest.mark.parametrize("process", ["g g > t t~ g g", "e+ e- > u u~ g g"])
def test_channels_are_surjective_invertible_and_match_autodiff_jacobian(process):
    get_case(process).check_inverse_and_jacobian()


@pytest.mark.parametrize("process", CASES)
def test_channel_fractions_sum_to_one(process):
    get_case(process).check_fractions()


@pytest.mark.parametrize("process", CASES)
def test_integral_with_cuts_matches_rambo(process):
    assert get_case(process).check_integral() < 0.25


@pytest.mark.parametrize("process", ["u u~ > e+ e- a a", "u u~ > e+ ve mu- vm~"])
def test_resonant_channels_have_no_fraction_far_above_the_peak(process):
    """Their maps rarely sample that region, so its contribution to the cross section would be missed."""
    subprocess, cuts = parse_subprocess(process), Cuts(photon_pt=20.0, photon_dr=0.4)
    (space,) = build_phase_spaces([subprocess], True, 200.0, cuts, MODEL, symmetric=False)
    momenta, _ = sample_reference_points(subprocess, 200.0, False, 1000)
    compute_fraction = quick_jit(
        lambda p, channel: space.compute_fraction(p, jnp.full(p.shape[-1], channel), MODEL, cuts)
    )
    fractions = np.array([compute_fraction(momenta, channel).mean() for channel in range(space.channels)])
    is_resonant = space.trees.lines.shape[:, 0] != THRESHOLD
    assert is_resonant.any() and fractions[is_resonant].sum() < 1e-3 and fractions.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("process", "cuts", "expected"),
    [
        ("u d > h u d QCD=0", {}, True),
        ("u b > d b w+ QCD=0", {}, True),
        ("u d > z u d QCD=0", {"boson_pt": [100.0, np.inf]}, False),
        ("u d > z u d QED<=3", {}, False),
        ("u b > d t", {}, False),
        ("u u~ > e+ e- a", {}, False),
    ],
)
def test_electroweak_scattering_of_partons_has_t_channel_maps(process, cuts, expected):
    space = multichannel(process, cuts=JETS | cuts).space
    assert (
        space.is_single_system == expected == (space.trees is not None and FUSION in space.trees.lines.shape)
    )


def test_forward_lepton_is_sampled_down_to_its_pt_cut():
    """∫ dΦ E / pT² is logarithmic, and its weights have a small variance only if the maps contain this pole."""
    space, rng, n = get_case("e- mu+ > e- vm~ w+").symmetric, np.random.default_rng(4), 120_000
    u, index = rng.random((space.dim, n)), rng.integers(space.channels, size=n, dtype=np.int32)
    momenta, _, weights = map(
        np.asarray, evaluate_maps(space, u, index, MODEL, Cuts(lepton_pt=np.array(1e-3)))
    )
    pt2 = momenta[2, 1] ** 2 + momenta[2, 2] ** 2
    # Each decade of pT contributes equally where the electron is forward.
    decades = np.array(
        [
            weights * momenta[2, 0] / pt2 * ((low**2 < pt2) & (pt2 < 100 * low**2) & (momenta[2, 3] > 0))
            for low in (1e-3, 1e-1)
        ]
    )
    values, errors = decades.mean(1), decades.std(1) / math.sqrt(n)
    assert abs(values[0] - values[1]) < 4 * math.hypot(*errors) < 0.3 * values[1]


def test_integral_check_detects_wrong_image_count():
    biased = copy.copy(get_case("e+ e- > u u~ g g"))
    trees = biased.symmetric.trees
    partition = trees.partition._replace(images=np.ones_like(trees.partition.images))
    biased.symmetric = replace(biased.symmetric, trees=trees._replace(partition=partition))
    with pytest.raises(AssertionError, match="abs"):
        biased.check_integral()


@pytest.mark.parametrize("process", ["p p > e- e+ j j", "e+ e- > j j j j", "p p > l+ l- l+ l-"])
def test_subprocesses_have_equal_shapes(process):
    spaces = build_phase_spaces(
        subprocesses(process), process.startswith("p"), 500.0, Cuts(jet_dr=0.4), MODEL
    )
    shapes = {(jax.tree.structure(space), *map(np.shape, jax.tree.leaves(space))) for space in spaces}
    assert len(shapes) == 1
    assert all(space.active[0] for space in spaces)
    assert any(space.active.all() for space in spaces)


def test_subprocesses_with_different_masses_share_one_program():
    groups = subprocesses("p p > z j", "sm-full")
    point, cuts = build_point(groups[0].model), Cuts(jet_pt=5.0)
    spaces = build_phase_spaces(groups, True, 500.0, cuts, point)
    assert len({jax.tree.structure(space) for space in spaces}) == 1
    u, index = np.full((spaces[0].dim, 1), 0.4), np.zeros(1, np.int32)
    for group, space in zip(groups, spaces, strict=True):
        p = np.asarray(evaluate_maps(space, u, index, point, cuts).momenta)[..., 0]
        expected = [point.mass(pdg) ** 2 for pdg in group.pdg]
        np.testing.assert_allclose(p[:, 0] ** 2 - (p[:, 1:] ** 2).sum(1), expected, atol=1e-8)
    assert any(4 in group.pdg for group in groups)


@pytest.mark.parametrize(
    ("density", "shape"),
    [
        (TwoPoleDensity(1.0, 50.0, 2.0, 7.0), lambda t: 1 / ((t + 2) * (t + 7))),
        (TwoPoleDensity(0.0, 50.0, 3.0, 3.0), lambda t: 1 / (t + 3) ** 2),
        (AlignedDensity(TwoPoleDensity(0.0, 50.0, 2.0, 7.0), 1.0, 20.0), None),
        (ResonanceDensity(1.0, 50.0, 0.0, 0.0, 20.0, 2.0), lambda s: 1 / ((s - 20) ** 2 + 4)),
        (ResonanceDensity(1.0, 50.0, -1.0, 60.0, 20.0, 2.0), lambda s: 1 / (s + 1)),
        (
            ResonanceDensity(1.0, 50.0, 0.0, 10.0, 20.0, 2.0),
            lambda s: np.where(s < 10, 10 / 104 / s, 1 / ((s - 20) ** 2 + 4)),
        ),
    ],
)
def test_one_dimensional_maps(density, shape):
    @quick_jit
    def evaluate_maps(u):
        (t, slope), (derivative, _) = jax.jvp(density.map_from_unit, (u,), (jnp.ones_like(u),))
        return t, slope, derivative, density.map_to_unit(t)

    u = np.linspace(1e-12, 1 - 1e-12, 60)
    t, slope, derivative, inverted = map(np.asarray, evaluate_maps(u))
    assert t[-1] == pytest.approx(50)
    np.testing.assert_allclose(inverted, u, atol=1e-12)
    np.testing.assert_allclose(slope, derivative, rtol=1e-9)
    if shape:
        np.testing.assert_allclose(slope * shape(t), slope[0] * shape(t[0]), rtol=1e-5)
