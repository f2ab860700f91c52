"""Sampled and summed helicities agree, with a trained and with a random network, also without parity symmetry."""

import jax
import numpy as np
import pytest

import jaxdip
from tests.generation.helicity_samples import find_disagreements, with_random_helicity_network


@pytest.mark.parametrize(("process", "is_symmetric"), [("u g > e+ ve d g", False), ("g g > t t~ g g", True)])
def test_sampled_and_summed_helicities_agree(process, is_symmetric, tmp_path):
    settings = {"surrogate.model": "default", "amplitudes.helicities": "summed"}
    generator = jaxdip.prepare(process, 20_000, seed=1, settings=settings)
    summed = jaxdip.generate(generator, 50_000, seed=2)
    jaxdip.prepare(
        process, 20_000, seed=3, settings={"amplitudes.helicities": "sampled"}, output=tmp_path / "sampled"
    )
    trained = jaxdip.prepare(tmp_path / "sampled")
    assert bool(trained.evaluators[0].helicity_sampler.is_parity_symmetric) == is_symmetric
    assert not find_disagreements(jaxdip.generate(trained, 50_000, seed=4), summed)
    # The states of a symmetric sampler are valid for every amplitude.
    random = with_random_helicity_network(generator, 2, True)
    assert not find_disagreements(jaxdip.generate(random, 20_000, seed=5), summed)


def test_sampled_and_summed_subprocesses_share_a_run_with_scale_weights():
    """The lines differ in multiplicity, only one has gluons, and the other mixes powers of α_s."""
    process = "u u~ > t t~ g; u u~ > t t~ QED<=2"
    settings = {"model.name": "sm", "variations.scales": True}
    sampled, summed = (
        jaxdip.prepare(process, 10_000, seed=1, settings=settings | {"amplitudes.helicities": choice})
        for choice in ("sampled", "summed")
    )
    assert [each.helicity_sampler is None for each in sampled.evaluators] == [False, True]
    events, expected = jaxdip.generate(sampled, 16_384, seed=2), jaxdip.generate(summed, 50_000, seed=3)
    assert not find_disagreements(events, expected)
    ratios = [each.variations / each.weights[:, None] for each in (events, expected)]
    error = np.hypot(*(each.std(0) / len(each) ** 0.5 for each in ratios))
    assert np.all(np.abs(ratios[0].mean(0) - ratios[1].mean(0)) <= 4 * error + 1e-12)
    compiled = jax.device_get(next(jaxdip.iter_events(sampled, 16_384, seed=2)))
    for pair in zip(jax.tree.leaves(compiled), jax.tree.leaves(events), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-12)
