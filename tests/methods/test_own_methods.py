"""Users' samplers and surrogates in the generator: poor ones leave it unbiased, and wrong ones are refused."""

import jax
import numpy as np
import pytest

import jaxdip
from jaxdip.api.sources import ensure_generator
from jaxdip.formats.training import read_training_data
from jaxdip.methods import substitution
from jaxdip.methods.density_check import DensitySample, find_disagreement
from jaxdip.methods.selection import assign_providers
from jaxdip.training import budget
from tests.generation.test_generate import find_disagreements
from tests.methods.bad_methods import MappedSampler, SkewedSampler, estimate_m2_badly


def test_bad_sampler_and_surrogate_leave_the_sample_unbiased(top_pair_jet, monkeypatch):
    monkeypatch.setattr(budget, "_MAX_CALIBRATION_EVENTS", 500)
    monkeypatch.setattr(substitution, "MAX_POINT_COUNT", 16_384)
    monkeypatch.setattr(substitution, "_PILOT_TRIALS", 8192)
    options = {"sampler": SkewedSampler, "surrogate": estimate_m2_badly, "seed": 2}
    generator = ensure_generator(top_pair_jet, options, 1, 0.02)
    calibration, expected = generator.calibrations[0], top_pair_jet.calibrations[0]
    assert calibration.efficiency_stage2 < 0.2 * expected.efficiency_stage2
    assert calibration.efficiency_full < 0.5 * expected.efficiency_full
    events, reference = (
        jaxdip.generate(each, 20_000, seed=3, weighted=True) for each in (generator, top_pair_jet)
    )
    assert not find_disagreements(events, reference) and not events.summary["non_finite"]
    with pytest.raises(jaxdip.CardError, match="cannot be stored"):
        jaxdip.prepare(generator, output="never_written")


def test_sampler_with_a_wrong_density_is_refused(top_pair_jet):
    sampler = MappedSampler(top_pair_jet.get_integrand().dim, compute_density=lambda u: 0.5 + u[2])
    with pytest.raises(jaxdip.SamplingError, match="its density does not match its points"):
        jaxdip.generate(top_pair_jet, sampler=sampler, seed=1)


@pytest.mark.parametrize(
    ("transform", "compute_density", "expected"),
    [
        (lambda r: r / 300, lambda u: 9e4 * (u < 1 / 300).all(0), "None"),
        (np.sqrt, lambda u: 4 * u.prod(0), "None"),
        (lambda r: r, lambda u: 1.01 + 0 * u[0], "normalisation"),
        (lambda r: r * [[1], [0.95]], lambda u: 1 + 0 * u[0], "function of u[1]"),
        (lambda r: r[[0, 0]], lambda u: 1 + 0 * u[0], "function of u[0] and u[1]"),
    ],
)
def test_density_test_against_a_uniform_grid(transform, compute_density, expected):
    first, second = np.random.default_rng(1).random((2, 2, 16_384))
    samples = [
        DensitySample(u, np.zeros(u.shape[1], int), compute_density(u), np.ones(u.shape[1]))
        for u in (transform(first), second)
    ]
    assert expected in str(find_disagreement(*samples))


def test_invalid_methods_are_refused(top_pair_jet):
    with pytest.raises(jaxdip.CardError, match="has no method sample"):
        jaxdip.generate(top_pair_jet, sampler=lambda key, n: None)
    with pytest.raises(jaxdip.CardError, match="not a subprocess"):
        jaxdip.generate(top_pair_jet, surrogate={"g g > t t~": estimate_m2_badly})
    with pytest.raises(jaxdip.SamplingError, match="but has dim = 2"):
        jaxdip.generate(top_pair_jet, sampler=MappedSampler(2))
    with pytest.raises(jaxdip.SamplingError, match=r"surrogate's values must be real numbers of shape"):
        jaxdip.generate(top_pair_jet, surrogate=lambda momenta: momenta[0])
    with pytest.raises(jaxdip.SamplingError, match=r"failed under jax\.jit, with TracerArrayConversionError"):
        jaxdip.generate(top_pair_jet, surrogate=lambda momenta: np.asarray(momenta)[0, 0])


def test_mapping_selects_subprocesses_by_flavours_in_any_leg_order(z_jet):
    groups = z_jet.config.subprocesses
    ((index, choice),) = assign_providers("surrogate", {"c c~ > g e+ e-": estimate_m2_badly}, groups).items()
    assert [groups[index].pdg[leg] for leg in choice.leg_order] == [2, -2, 21, -11, 11]
    assert z_jet.get_integrand("c c~ > g e+ e-").name == groups[index].name
    with pytest.raises(jaxdip.CardError, match="exactly one"):
        z_jet.get_integrand()


def test_training_data_has_hypercube_points_and_densities(top_pair_jet, tmp_path):
    jaxdip.prepare(top_pair_jet, training_data=tmp_path / "data.npz", training_points=5000)
    data, integrand = read_training_data(tmp_path / "data.npz"), top_pair_jet.get_integrand()
    assert data.hypercube_points.shape == (5000, integrand.dim)
    densities = jax.jit(jaxdip.Vegas.density)(integrand.grid, data.hypercube_points.T, data.channel_indices)
    np.testing.assert_allclose(data.densities, densities, rtol=1e-9)
    error = np.linalg.norm(data.weights) / data.trial_count
    assert abs(data.weights.sum() / data.trial_count - top_pair_jet.cross_section) < 4 * error
