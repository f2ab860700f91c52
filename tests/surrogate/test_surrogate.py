"""The default surrogate: accuracy, symmetries, positivity, and the reuse of compiled programs."""

from functools import cache

import jax
import numpy as np
import pytest

from jaxdip.amplitudes.amplitude import matrix_element
from jaxdip.dipoles.dipoles import dipoles
from jaxdip.errors import CardError, ProcessError, SamplingError
from jaxdip.models.standard_model import StandardModel
from jaxdip.processes.subprocesses import parse_subprocess, subprocesses
from jaxdip.surrogate import training
from jaxdip.surrogate.feature_layout import build_layout
from jaxdip.surrogate.invariants import compute_dipole_kernels, compute_invariants
from jaxdip.surrogate.lepton_pair import compute_pair_couplings
from jaxdip.surrogate.safety_margin import estimate_stage2_efficiency
from jaxdip.surrogate.symmetry import canonicalise_momenta
from jaxdip.surrogate.training import evaluate_surrogate, train_surrogate
from tests.dipoles.test_dipoles import load_reference

MODEL = StandardModel()
QUARK_PROCESS, GLUON_PROCESS = "u u~ > e- e+ g g", "g g > e- e+ d d~"
FAMILY = (parse_subprocess(QUARK_PROCESS), parse_subprocess(GLUON_PROCESS))
POINT_COUNT = 10_000
predict_m2 = jax.jit(lambda surrogate, momenta: surrogate(momenta))


def build_massless_momenta(pt, y, phi):
    return pt[:, None] * np.stack([np.cosh(y), np.cos(phi), np.sin(phi), np.sinh(y)], axis=1)


def add_beams(final):
    """Prepend the two incoming momenta that balance `final`."""
    energy, _, _, pz = final.sum(axis=0)
    zero = 0 * energy
    beams = [[(energy + sign * pz) / 2, zero, zero, (sign * energy + pz) / 2] for sign in (1, -1)]
    return np.concatenate([beams, final])


def add_lepton_pair(jets, mass, y, direction):
    """Return momenta [legs, 4, n] in which a lepton pair with `mass`, rapidity `y` and `direction` balances `jets`."""
    _, px, py, _ = -jets.sum(axis=0)
    mt = np.sqrt(mass**2 + px**2 + py**2)
    pair = np.array([mt * np.cosh(y), px, py, mt * np.sinh(y)])
    rest_frame_momentum = mass / 2 * direction / np.linalg.norm(direction, axis=0)
    energy = pair[0] / 2 + (pair[1:] * rest_frame_momentum).sum(axis=0) / mass
    lepton = np.array([energy, *(rest_frame_momentum + (mass / 2 + energy) / (pair[0] + mass) * pair[1:])])
    return add_beams(np.array([lepton, pair - lepton, *jets]))


def sample_momenta(seed, point_count=POINT_COUNT, decay_seed=None):
    rng = np.random.default_rng(seed)
    jets = build_massless_momenta(
        20 + rng.exponential(30, (2, point_count)),
        rng.normal(0, 1.2, (2, point_count)),
        rng.uniform(0, 2 * np.pi, (2, point_count)),
    )
    mass, y = np.clip(91 + 3 * rng.standard_cauchy(point_count), 66, 200), rng.normal(size=point_count)
    return add_lepton_pair(
        jets, mass, y, np.random.default_rng([seed, decay_seed or 0]).normal(size=(3, point_count))
    )


def sample_extreme_momenta(seed, point_count=POINT_COUNT):
    """Sample soft, collinear, forward and very hard momenta over many decades. The first three are unphysical."""
    rng = np.random.default_rng(seed)
    separation = 10 ** rng.uniform(-12, 1, point_count)
    y, phi = (
        rng.uniform(-size, size, point_count) + separation * rng.normal(size=(2, point_count))
        for size in (15, np.pi)
    )
    jets = build_massless_momenta(10 ** rng.uniform(-9, 6, (2, point_count)), y, phi)
    momenta = add_lepton_pair(
        jets,
        10 ** rng.uniform(-4, 5, point_count),
        rng.uniform(-8, 8, point_count),
        rng.normal(size=(3, point_count)),
    )
    momenta[..., 0], momenta[..., 1], momenta[..., 2] = 0, 1e100, rng.normal(size=(6, 4))
    return momenta


def compute_exact_m2(process, momenta):
    return np.asarray(matrix_element(process)(momenta.transpose(2, 0, 1)))


def train_on_sample(process, point_count=POINT_COUNT, **options):
    momenta = sample_momenta(1)
    data = momenta[..., :point_count], compute_exact_m2(process, momenta)[:point_count], np.ones(point_count)
    return train_surrogate(
        parse_subprocess(process), MODEL, *data, jax.random.key(0), family=FAMILY, **options
    )


@cache
def get_trained_surrogate(process):
    return train_on_sample(process, steps=500)


def test_second_stage_weights_each_ratio_by_the_surrogate():
    x, s = np.array([1.0, 2.0, 50.0]), np.array([3.0, 1.0, 1e-5])
    x_max, efficiency = estimate_stage2_efficiency(x, x * s)
    assert x_max == 2
    assert efficiency == pytest.approx(np.average(x, weights=s) / 2)


@pytest.mark.parametrize("process", [QUARK_PROCESS, GLUON_PROCESS])
def test_predicts_unseen_points(process):
    surrogate, history = get_trained_surrogate(process)
    momenta = sample_momenta(2)
    x = compute_exact_m2(process, momenta) / predict_m2(surrogate, momenta)
    assert np.std(np.log(x)) < 0.2 and abs(np.median(x) - 1) < 0.15
    assert history[-1].step == 500 and history[-1].validation_loss < history[0].validation_loss / 3
    np.testing.assert_allclose(
        evaluate_surrogate(surrogate, momenta), predict_m2(surrogate, momenta), rtol=1e-4
    )


def test_training_is_reproducible_and_never_recompiles():
    start, _ = get_trained_surrogate(QUARK_PROCESS)
    programs = (training._compute_block_inputs, training._train_block, training._evaluate_block)
    cache_sizes = [program._cache_size() for program in programs]
    first, second = (train_on_sample(GLUON_PROCESS, 777, steps=21)[0] for _ in range(2))
    _, continued = train_on_sample(QUARK_PROCESS, 9000, steps=8, start=start)
    assert [program._cache_size() for program in programs] == cache_sizes
    jax.tree.map(np.testing.assert_array_equal, first, second)
    assert continued[0].training_loss < get_trained_surrogate(QUARK_PROCESS)[1][0].training_loss / 3


def rotate_about_x(momenta):
    """Rotate by π about x, so that leg 0 points along +z again after a beam exchange."""
    return momenta * np.array([1, 1, -1, -1])[None, :, None]


def rotate_about_z(momenta):
    return momenta[:, [0, 2, 1, 3]] * np.array([1, -1, 1, 1])[None, :, None]


@pytest.mark.parametrize(
    ("process", "transform"),
    [
        (QUARK_PROCESS, rotate_about_z),
        (QUARK_PROCESS, lambda p: p[[0, 1, 2, 3, 5, 4]]),
        (QUARK_PROCESS, lambda p: rotate_about_x(p[[1, 0, 3, 2, 4, 5]])),
        (GLUON_PROCESS, lambda p: rotate_about_x(p[[1, 0, 2, 3, 4, 5]])),
        (GLUON_PROCESS, lambda p: p[[0, 1, 3, 2, 5, 4]]),
    ],
    ids=["azimuth", "identical gluons", "beams and charges", "beams", "charges"],
)
def test_has_the_symmetries_of_the_exact_amplitude(process, transform):
    surrogate, momenta = get_trained_surrogate(process)[0], sample_momenta(3)
    np.testing.assert_allclose(
        compute_exact_m2(process, transform(momenta)), compute_exact_m2(process, momenta), rtol=1e-6
    )
    np.testing.assert_allclose(
        predict_m2(surrogate, transform(momenta)), predict_m2(surrogate, momenta), rtol=1e-3
    )


def test_canonical_order_matches_sorting_by_rapidity():
    rng = np.random.default_rng(4)
    momenta = add_beams(build_massless_momenta(*rng.uniform(0.1, 2, (3, 6, 50))))
    momenta[4, :, 0] = momenta[2, :, 0]  # a tie
    ordered = jax.jit(canonicalise_momenta)(
        build_layout(parse_subprocess("u g > g u g u g u~"), MODEL), momenta
    )
    for point, actual in zip(momenta.transpose(2, 0, 1), np.transpose(ordered, (2, 0, 1)), strict=True):
        expected = point.copy()
        for legs in ([2, 4, 6], [3, 5]):
            expected[legs] = sorted(point[legs], key=lambda p: p[3] / p[0])
        # The canonical order is ascending or descending in rapidity, depending on the point.
        descending = expected[[0, 1, 6, 5, 4, 3, 2, 7]]
        assert (actual == expected).all() or (actual == descending).all()


def test_coefficients_ignore_the_direction_of_the_leptons():
    surrogate = get_trained_surrogate(QUARK_PROCESS)[0]
    compute_inputs = jax.jit(surrogate.spec.compute_inputs)
    first, second = (
        compute_inputs(surrogate.layout, sample_momenta(5, 64, decay_seed)) for decay_seed in (1, 2)
    )
    np.testing.assert_allclose(first.features, second.features, atol=1e-3)
    assert np.abs(first.basis[-1] - second.basis[-1]).max() > 0.5


def test_positive_and_finite_on_a_million_extreme_points():
    surrogate = get_trained_surrogate(QUARK_PROCESS)[0]
    for seed in range(100):
        values = np.asarray(predict_m2(surrogate, sample_extreme_momenta(seed)))
        assert (values > 0).all() and np.isfinite(values).all()


def test_basis_matches_the_public_dipoles():
    process = "e+ e- > t t~ g"
    momenta = load_reference("epem_ttxg")[1]
    layout = build_layout(parse_subprocess(process), MODEL)

    @jax.jit
    def compute_basis(momenta):
        invariants = compute_invariants(layout, momenta)
        return compute_dipole_kernels(layout, invariants).value / invariants.s

    expected = dipoles(process)(momenta).value / (8 * np.pi * MODEL.alpha_s)
    np.testing.assert_allclose(compute_basis(momenta.transpose(1, 2, 0)).T, expected, rtol=1e-4)


@pytest.mark.parametrize("process", ["u u~ > e- e+", "d d~ > mu- mu+"])
def test_pair_couplings_reproduce_the_drell_yan_line_shape_and_asymmetry(process):
    boson, couplings = compute_pair_couplings(parse_subprocess(process), MODEL, (2, 3))
    mass, cos_theta = np.array([60.0, 85.0, 91.0, 100.0, 300.0]), 0.6
    directions = np.array([[1, 0, 0, 1], [1, 0, 0, -1], [1, 0.8, 0, cos_theta], [1, -0.8, 0, -cos_theta]])
    chi = mass**2 / (mass**2 - MODEL.z_mass**2 + 1j * MODEL.z_mass * MODEL.z_width)
    even, odd = couplings @ np.array([np.ones(len(mass)), chi.real, abs(chi) ** 2])
    ratio = compute_exact_m2(process, directions[..., None] * mass / 2) / (
        even * (1 + cos_theta**2) + 2 * odd * cos_theta
    )
    assert boson == 23
    np.testing.assert_allclose(ratio, ratio[0], rtol=1e-9)


@pytest.mark.parametrize("process", ["p p > e+ ve j j", "p p > t t~ j", "p p > j j", "e+ e- > j j j j"])
def test_a_family_shares_one_structure(process):
    family = subprocesses(process)
    layouts = [build_layout(member, MODEL, family) for member in family]
    structures = {
        (jax.tree.structure(layout), *((a.shape, a.dtype) for a in jax.tree.leaves(layout)))
        for layout in layouts
    }
    assert len(family) > 1 and len(structures) == 1


def test_invalid_arguments_raise():
    with pytest.raises(CardError, match="Did you mean 'paper'"):
        train_on_sample(QUARK_PROCESS, steps=1, kind="papr")
    with pytest.raises(CardError, match="steps must be at least 1"):
        train_on_sample(QUARK_PROCESS, steps=0)
    with pytest.raises(SamplingError, match="needs 16 points"):
        train_on_sample(QUARK_PROCESS, 5, steps=1)
    with pytest.raises(SamplingError, match="1 of 20 training points are NaN"):
        m2 = np.array([np.nan, *np.ones(19)])
        train_surrogate(FAMILY[0], MODEL, sample_momenta(1, 20), m2, np.ones(20), jax.random.key(0), steps=1)
    with pytest.raises(ProcessError, match=r"\[6, 4, n\]"):
        get_trained_surrogate(QUARK_PROCESS)[0](np.ones((10, 6, 4)))
