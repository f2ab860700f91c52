"""Sampled helicities give the same sample as summed ones, however bad the network is."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdip
from jaxdip.surrogate.helicities.sampler import HelicitySampler, compute_inclusion_probabilities
from tests.generation.helicity_samples import find_disagreements, with_random_helicity_network


def test_bad_network_leaves_the_sample_unbiased(top_pair_jet, monkeypatch):
    summed, generator = (
        jaxdip.generate(top_pair_jet, 20_000, seed=1),
        with_random_helicity_network(top_pair_jet, 3, False),
    )
    momenta = summed.momenta[:50].transpose(1, 2, 0)
    actual, expected = (each.evaluators[0].evaluate_exact(momenta) for each in (generator, top_pair_jet))
    np.testing.assert_allclose(actual, expected, rtol=1e-10)
    assert abs(generator.cross_section - summed.cross_section) < 4 * np.hypot(generator.error, summed.error)
    assert not find_disagreements(jaxdip.generate(generator, 20_000, seed=2), summed)

    def draw_without_probabilities(*arguments, draw_helicities=HelicitySampler.draw_helicities):
        draws = draw_helicities(*arguments)
        return draws._replace(weights=jnp.where(draws.weights > 0, 8 / 3, 0.0).astype(float))

    monkeypatch.setattr(HelicitySampler, "draw_helicities", draw_without_probabilities)
    monkeypatch.setattr("jaxdip.generation.run.Run.check_cross_section", lambda _: None)
    assert "helicities" in find_disagreements(jaxdip.generate(generator, 10_000, seed=2), summed)


def test_inclusion_probabilities_are_positive_and_fit_the_draws():
    probabilities = np.random.default_rng(0).dirichlet(np.full(16, 0.2), 100).T * 0.99 + 0.01 / 16
    inclusion = np.asarray(compute_inclusion_probabilities(jnp.asarray(probabilities), jnp.int32(4)))
    assert np.all((inclusion >= 4 * np.minimum(probabilities, 0.25) * (1 - 1e-12)) & (inclusion <= 1))
    assert np.all((inclusion.sum(0) > 3.5) & (inclusion.sum(0) < 4 + 1e-12))


def test_sampled_helicities_need_the_default_surrogate():
    settings = {"amplitudes.helicities": "sampled", "surrogate.model": "none"}
    with pytest.raises(jaxdip.CardError, match="default surrogate"):
        jaxdip.prepare("g g > t t~", 100, settings=settings)
