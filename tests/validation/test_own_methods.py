"""Users' samplers and surrogates through the public entry points, with the default calibration."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxdip
from jaxdip.generation import stream
from jaxdip.methods import adapters, substitution
from tests.comparisons import compute_shape_p_value
from tests.methods.bad_methods import MappedSampler, SkewedSampler

PROCESS, SETTINGS = "e+ e- > u u~ g", {"beams.energy": 45.594, "cuts.durham_y": 0.02}


@pytest.fixture(scope="module")
def baseline():
    return jaxdip.prepare(PROCESS, 20_000, settings=SETTINGS, seed=1)


def compute_min_p_value(events, reference):
    """Compare the energy and the longitudinal momentum of each final leg."""
    return min(
        compute_shape_p_value(
            events.momenta[:, leg, axis], events.weights, reference.momenta[:, leg, axis], reference.weights
        )
        for leg in (2, 3, 4)
        for axis in (0, 3)
    )


def check_cross_section(value, error, baseline):
    assert abs(value - baseline.cross_section) < 4 * np.hypot(error, baseline.error)


def estimate_m2_badly(momenta):
    """It has no collinear singularity, a wrong sign and normalisation, and is NaN for a forward quark."""
    return jnp.where(momenta[2, 3] > 35, jnp.nan, -1e80 / momenta[4, 0])


def test_bad_methods_give_the_right_file(baseline, tmp_path, monkeypatch):
    generator = jaxdip.prepare(baseline, sampler=SkewedSampler, surrogate=estimate_m2_badly, seed=2)
    monkeypatch.setattr(stream, "MIN_COMPILED_EVENTS", 1)
    summary = jaxdip.generate_file(generator, 20_000, tmp_path / "events.h5", seed=3)
    assert summary["efficiency_stage2"] < 0.2 and not summary["non_finite"]
    check_cross_section(generator.cross_section, generator.error, baseline)
    check_cross_section(summary["run_cross_section_pb"], summary["run_error_pb"], baseline)
    monkeypatch.undo()
    events, reference = jaxdip.read_events(tmp_path / "events.h5"), jaxdip.generate(baseline, 50_000, seed=4)
    assert compute_min_p_value(events, reference) > 1e-4
    planted = replace(events, weights=events.weights * np.where(events.momenta[:, 2, 3] > 0, 0.85, 1))
    assert compute_min_p_value(planted, reference) < 1e-4
    with pytest.raises(jaxdip.CardError, match="cannot be exported"):
        jaxdip.export(generator, tmp_path / "surrogate.onnx")


class KeylessSampler(MappedSampler):
    def sample(self, key, n):
        return super().sample(jax.random.key(0), n)


class InconsistentSampler(MappedSampler):
    def density(self, u, index):
        return 2 * u[0]


def correlate_axes(r):
    """Keep each marginal distribution uniform, and move u[1] into the half of its axis that u[0] is in."""
    return r.at[1].set((r[1] + (r[0] > 0.5)) / 2)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (MappedSampler(4, compute_density=lambda u: jnp.full(u.shape[1], 1.02)), "does not match"),
        (MappedSampler(4, compute_density=lambda u: 0.95 + 0.1 * u[2]), "does not match"),
        (MappedSampler(4, lambda r: r.at[3].multiply(0.98)), "does not match"),
        (MappedSampler(4, correlate_axes), "does not match"),
        (MappedSampler(4, compute_density=lambda u: jnp.log(100 * u[0])), "not positive and finite"),
        (KeylessSampler(4), "points repeat"),
        (InconsistentSampler(4), "differs from the density that sample returns"),
    ],
)
def test_wrong_density_is_refused(baseline, sampler, message):
    with pytest.raises(jaxdip.SamplingError, match=f"is refused: .*{message}"):
        jaxdip.generate(baseline, 100, sampler=sampler, seed=1)


def test_cross_sections_are_compared_if_the_density_check_passes(baseline, monkeypatch):
    monkeypatch.setattr(substitution, "check_density", lambda *_: None)
    sampler = MappedSampler(4, compute_density=lambda u: jnp.full(u.shape[1], 1.2))
    with pytest.raises(jaxdip.SamplingError, match="contradicts the generator's own"):
        jaxdip.cross_section(baseline, 0.01, sampler=sampler, seed=1)


def compute_features(momenta):
    """Return the logarithms of all products of two momenta, as [n, 10]."""
    first, second = (momenta[legs] for legs in np.triu_indices(5, 1))
    return jnp.log(first[:, 0] * second[:, 0] - (first[:, 1:] * second[:, 1:]).sum(1)).T / 2 - 3


class NnxSurrogate(nnx.Module):
    training_steps, learning_rate = 400, 0.05

    def __init__(self, integrand):
        self.layer = nnx.Linear(10, 1, rngs=nnx.Rngs(0))

    def __call__(self, momenta):
        return jnp.exp(self.layer(compute_features(momenta))[:, 0])


class LinenSurrogate(linen.Module):
    training_steps: int = 400
    learning_rate: float = 0.05

    @linen.compact
    def __call__(self, momenta):
        return jnp.exp(linen.Dense(1)(compute_features(momenta))[:, 0])


def create_linen_surrogate(integrand):
    momenta = integrand.sample_training_data(1, seed=1).momenta.transpose(1, 2, 0)
    return LinenSurrogate().bind(LinenSurrogate().init(jax.random.key(0), momenta))


@pytest.mark.parametrize("factory", [NnxSurrogate, create_linen_surrogate])
def test_flax_surrogates_are_trained(baseline, factory):
    row = jaxdip.compare_methods(baseline, {"own": {"surrogate": factory}}, 5000, seed=1).rows["own"]
    check_cross_section(row.cross_section, row.error, baseline)
    assert row.efficiency_stage2 > 0.3 and row.x_max < 3 and row.gain_factor > 0 and row.events_per_second > 0


class PowerSampler(NamedTuple):
    """A pytree with the density Π a u^(a - 1), where ln a is trained."""

    log_powers: jax.Array
    training_steps: int = 300
    learning_rate: float = 0.05

    def sample(self, key, n):
        u = jax.random.uniform(key, (len(self.log_powers), n)) ** jnp.exp(-self.log_powers)
        return u, None, self.density(u, None)

    def density(self, u, index):
        return jnp.prod(jnp.exp(self.log_powers) * u ** jnp.expm1(self.log_powers), 0)


def test_pytree_sampler_is_trained_by_maximum_likelihood(baseline):
    generator = jaxdip.prepare(baseline, sampler={PROCESS: PowerSampler(jnp.ones((4, 1)))}, seed=1)
    check_cross_section(generator.cross_section, generator.error, baseline)
    data = baseline.get_integrand().sample_training_data(50_000, seed=2)
    expected = -1 / np.average(np.log(data.hypercube_points), 0, data.weights)
    np.testing.assert_allclose(
        np.exp(generator.get_integrand().sampler.original.log_powers[:, 0]), expected, 0.05
    )


def test_later_changes_to_an_object_have_no_effect():
    factors = np.ones(5)
    frozen = adapters.FrozenSurrogate(lambda momenta: factors @ momenta[:, 0], (5, 4), tuple(range(5)))
    factors[:] = 2
    np.testing.assert_array_equal(frozen(jnp.ones((5, 4, 3))), [5, 5, 5])


def test_integrand_reproduces_the_training_data(baseline):
    integrand = baseline.get_integrand()
    data = integrand.sample_training_data(1000, seed=1)
    momenta, values = jax.jit(integrand)(data.hypercube_points.T, data.channel_indices)
    np.testing.assert_allclose(momenta.transpose(2, 0, 1), data.momenta, atol=1e-9)
    np.testing.assert_allclose(values, data.weights * data.densities, rtol=1e-9)


def test_surrogate_replaces_sampled_helicities():
    settings = SETTINGS | {"amplitudes.helicities": "sampled"}
    sampled = jaxdip.prepare(PROCESS, 1000, settings=settings, seed=1)
    generator = jaxdip.prepare(sampled, surrogate=lambda integrand: integrand.surrogate, seed=2)
    assert sampled.evaluators[0].helicity_sampler and not generator.evaluators[0].helicity_sampler
    summary = jaxdip.generate(generator, 5000, seed=3).summary
    check_cross_section(summary["run_cross_section_pb"], summary["run_error_pb"], sampled)
    assert summary["efficiency_stage2"] > 0.7


def test_methods_for_single_subprocesses_of_an_unprepared_source():
    options = {
        "sampler": {"d d~ > e- e+": lambda integrand: MappedSampler(integrand.dim)},
        "surrogate": {"u u~ > e+ e-": lambda momenta: 1 + (momenta[2, 3] / momenta[2, 0]) ** 2},
    }
    settings = {"cuts.dilepton_mass": [88, 94]}
    result = jaxdip.cross_section("p p > e- e+", 0.01, settings=settings, seed=1, **options)
    expected = jaxdip.cross_section("p p > e- e+", 0.01, settings=settings, seed=2)
    assert result.summary["surrogates"] == 1
    for name, (value, error) in result.subprocesses.items():
        assert abs(value - expected.subprocesses[name][0]) < 4 * np.hypot(
            error, expected.subprocesses[name][1]
        )
