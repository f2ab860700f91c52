"""Derivatives of amplitudes, cross sections and event weights. tests/validation holds the larger checks."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdip
from tests import references
from tests.comparisons import compute_mean_and_error


def perturb_momenta(momenta, masses, steps):
    """Shift each final three-momentum, and adjust the beams to keep the momenta on shell and conserved."""
    incoming = 1 if masses[0] else 2
    shifts = steps[incoming : len(masses)] - steps[incoming : len(masses)].mean(0, keepdims=True)
    spatial = momenta[:, incoming:, 1:] + shifts[None]

    def add_energies(spatial):
        energies = jnp.sqrt(jnp.sum(spatial**2, -1) + jnp.array(masses[incoming:])[None] ** 2)
        return jnp.concatenate([energies[..., None], spatial], -1)

    if incoming == 1:  # a decay at rest to massless particles, scaled to its mass
        final = add_energies(spatial)
        final *= masses[0] / final[..., 0].sum(1)[:, None, None]
        return jnp.concatenate([final.sum(1, keepdims=True), final], 1)
    final = add_energies(spatial)
    total, beam_signs = final.sum(1), jnp.sign(momenta[:, :2, 3])
    energies = (total[:, :1] + beam_signs * total[:, 3:]) / 2
    return jnp.concatenate(
        [jnp.stack([energies, 0 * beam_signs, 0 * beam_signs, beam_signs * energies], -1), final], 1
    )


def check_amplitude_gradient(name):
    """Compare with a finite difference along a random direction that changes every parameter and momentum."""
    process, momenta, _, model = references.load_matrix_element(name)
    me, rng = jaxdip.matrix_element(process), np.random.default_rng(1)
    slopes, shifts = jax.tree.map(lambda x: x * rng.uniform(0.05, 0.1), model), rng.normal(size=(9, 3))

    def build_inputs(t):
        shifted_model = jax.tree.map(lambda x, slope: x + t * slope, model, slopes)
        masses = [shifted_model.mass(pdg) if model.mass(pdg) else 0.0 for pdg in me.subprocess.pdg]
        return perturb_momenta(momenta, masses, t * shifts), shifted_model

    # The direction is a finite difference too, because `perturb_momenta` has no derivative for a particle at rest.
    step = 1e-5
    up, down = build_inputs(step), build_inputs(-step)
    direction = jax.tree.map(lambda a, b: (a - b) / (2 * step), up, down)
    centre = jax.tree.map(lambda a, b: (a + b) / 2, up, down)
    difference = (np.log(me(*up)) - np.log(me(*down))) / (2 * step)
    by_momenta, by_model = jax.vmap(jax.grad(lambda p, m: jnp.log(me(p, m)), (0, 1)), (0, None))(*centre)
    terms = [np.sum(by_momenta * direction[0], (1, 2))]
    terms += [a * b for a, b in zip(*map(jax.tree.leaves, (by_model, direction[1])), strict=True)]
    assert np.isfinite(by_momenta).all()
    np.testing.assert_array_less(np.abs(np.sum(terms, 0) - difference), 1e-6 * np.abs(terms).sum(0))


def test_amplitude_gradient_matches_finite_differences():
    check_amplitude_gradient("dg_emepd")


def test_second_derivative_and_tops_at_rest():
    me, at_threshold = (
        jaxdip.matrix_element("u u~ > t t~"),
        173.4 * np.array([[1, 0, 0, 1], [1, 0, 0, -1], [1, 0, 0, 0], [1, 0, 0, 0]]),
    )

    def compute_m2(alpha_s, p):
        return me(p, jaxdip.StandardModel(alpha_s=alpha_s))

    (by_coupling, by_momenta), (second, _) = jax.jvp(
        lambda alpha_s: jax.grad(compute_m2, (0, 1))(alpha_s, at_threshold), (0.118,), (1.0,)
    )
    exact = (4 * np.pi) ** 2 * 4 / 9  # times α_s²
    np.testing.assert_allclose([by_coupling, second], [2 * 0.118 * exact, 2 * exact], rtol=1e-9)
    assert np.isfinite(by_momenta).all()


def test_scores_and_weights_for_another_model(z_jet, tmp_path):
    events, wider = jaxdip.generate(z_jet, 4000, seed=1), jaxdip.StandardModel(z_width=2.6)
    direct = jaxdip.cross_section(
        references.get_card_path("pp_emepj"), 0.003, settings={"model.z_width": 2.6}, seed=2
    )
    from_card = jaxdip.generate(z_jet, 4000, seed=1, settings={"variations.models": [{"z_width": 2.6}]})
    jaxdip.write_events(tmp_path / "events.lhe", jaxdip.reweight(events, {"z_width=2.6": wider}))
    stored = jaxdip.read_events(tmp_path / "events.lhe")
    assert stored.info.variations == from_card.info.variations
    np.testing.assert_allclose(stored.variations, from_card.variations, rtol=1e-10)
    ratio, error = compute_mean_and_error(stored.variations[:, 0] / events.weights)
    error = np.linalg.norm([error, direct.error / direct.value, z_jet.error / z_jet.cross_section])
    assert abs(ratio - direct.value / z_jet.cross_section) < 4 * error < abs(ratio - 1)

    subset, step = events[np.all(events.pdg == events.pdg[0], 1)], 1e-6
    nearby = jaxdip.reweight(subset, {"nearby": replace(wider, z_width=jaxdip.StandardModel.z_width + step)})
    difference = np.log(nearby.variations[:, 0] / subset.weights) / step
    np.testing.assert_allclose(jaxdip.score(subset, ["z_width"])[:, 0], difference, atol=1e-5)


def test_an_external_mass_has_no_score(top_pair_jet):
    events = jaxdip.generate(top_pair_jet, 10, seed=1)
    with pytest.raises(jaxdip.CardError, match="top_mass moves the mass of the external t"):
        jaxdip.score(events, ["top_mass"])
    with pytest.raises(jaxdip.CardError, match="top_mass moves"):
        jaxdip.reweight(events, {"lighter": jaxdip.StandardModel(top_mass=170.0)})
