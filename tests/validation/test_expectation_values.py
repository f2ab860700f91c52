"""Derivatives of expectation values and by cuts, against finite differences of independently generated events."""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdip
from tests.validation.test_gradients import compute_central_difference, disable_boundary_terms, is_compatible


def generate_weighted(source, event_count, **options):
    """Return events whose weights sum to the cross section of their own run."""
    events = jaxdip.generate(source, event_count, weighted=True, seed=7, **options)
    return replace(
        events, weights=events.weights * events.summary["run_cross_section_pb"] / events.weights.sum()
    )


def sum_events(events, values):
    """Return Σ w × values [..., n], and its error."""
    terms = np.asarray(values) * events.weights[(None,) * (np.ndim(values) - 1)]
    return terms.sum(-1), np.sqrt(np.sum(terms**2, -1))


def compute_pulls(actual, expected):
    return (actual[0] - expected[0]) / np.hypot(actual[1], expected[1])


@pytest.fixture(scope="module")
def w_boson():
    generator = jaxdip.prepare("p p > e+ ve", 1, settings={"model.name": "sm-ckm"}, seed=1)
    return generator, generate_weighted(generator, 400_000)


def evaluate_network(parameters, momenta, pdg):
    """A perceptron on the positron's pT and pz, and on whether the +z parton is a quark. It has 41 parameters."""
    pt = jnp.hypot(momenta[:, 2, 1], momenta[:, 2, 2])
    features = jnp.stack([jnp.log(pt / 30), jnp.arcsinh(momenta[:, 2, 3] / pt) / 2, jnp.sign(pdg[:, 0])], 1)
    hidden = jnp.tanh(features @ parameters[:24].reshape(3, 8) + parameters[None, 24:32])
    return hidden @ parameters[32:40] + parameters[40]


def test_gradient_by_the_parameters_of_a_network(w_boson, monkeypatch):
    generator, events = w_boson
    parameters, step = np.random.default_rng(1).normal(0, 0.5, 41), 0.02
    outputs = evaluate_network(parameters, events.momenta, events.pdg)
    edges = np.array([-np.inf, *np.quantile(outputs, (0.3, 0.7)).round(1), np.inf])
    arguments = {"observable": evaluate_network, "edges": edges}

    @jax.jit
    def compute_difference(shift, momenta, pdg):
        up, down = (
            jnp.digitize(evaluate_network(parameters + x, momenta, pdg), edges) for x in (shift, -shift)
        )
        return jnp.stack([(1.0 * (up == k) - (down == k)) / (2 * step) for k in range(1, len(edges))])

    differences = (compute_difference(step * row, events.momenta, events.pdg) for row in np.eye(41))
    expected = np.stack([sum_events(events, each) for each in differences], -1)

    sigma = jaxdip.cross_section_function(generator, points=400_000, smoothing=0.05, seed=1)
    actual = sigma.estimate(by="parameters", parameters=parameters, **arguments)
    pulls = compute_pulls(actual, expected)
    print(f"pulls: rms {np.sqrt(np.mean(pulls**2)):.2f}, largest {np.abs(pulls).max():.2f}")
    print(f"median relative error {np.median(actual.error / np.abs(actual.value)):.3f}")
    assert np.abs(pulls).max() < 4
    gradient = jax.grad(lambda x: sigma(parameters=x, **arguments)[1])(parameters)
    np.testing.assert_allclose(gradient, actual.value[1], rtol=1e-8)

    disable_boundary_terms(monkeypatch)
    sigma = jaxdip.cross_section_function(generator, points=20_000, smoothing=0.05, seed=1)
    pulls = compute_pulls(sigma.estimate(by="parameters", parameters=parameters, **arguments), expected)
    print(f"without boundary terms: {np.sum(np.abs(pulls) > 4)} beyond 4, largest {np.abs(pulls).max():.0f}")
    assert np.mean(np.abs(pulls) > 4) > 0.5


def test_derivative_of_flavour_fractions_by_a_mixing_angle(w_boson):
    """The derivative of a mean is the covariance of the observable with the score."""
    generator, events = w_boson

    def classify_flavours(_, pdg):
        return jnp.stack([pdg[:, 0] == 2, pdg[:, 1] == -3, (pdg[:, 0] == 4) & (pdg[:, 1] == -1)], 1)

    sigma, events = jaxdip.cross_section_function(generator, seed=1), events[:100_000]
    events = replace(events, weights=events.weights / events.weights.sum())
    factors = np.vstack([classify_flavours(None, events.pdg).T, jaxdip.score(events, ["lamWS"]).T])
    residuals = factors - sum_events(events, factors)[0][:, None]
    estimate = sigma.estimate({"lamWS": 0.2253}, by="model", observable=classify_flavours, normalise=True)
    actual, expected = (
        [each["lamWS"] for each in estimate],
        sum_events(events, residuals[:-1] * residuals[-1:]),
    )
    print(actual, expected)
    assert np.abs(compute_pulls(actual, expected)).max() < 4 < np.abs(expected[0] / expected[1]).min()


def compute_cut_observables(momenta):
    """Return the quantity that each cut of `u g > e- e+ u g` limits."""
    final = momenta[:, 2:]
    pt, phi = np.hypot(final[..., 1], final[..., 2]), np.arctan2(final[..., 2], final[..., 1])
    rapidity = np.arctanh(final[..., 3] / final[..., 0])

    def compute_distance(a, b):
        return np.hypot(rapidity[:, a] - rapidity[:, b], np.arccos(np.cos(phi[:, a] - phi[:, b])))

    return {
        "jet_pt": pt[:, 2:].min(1),
        "jet_y": np.abs(rapidity[:, 2:]).max(1),
        "lepton_pt": pt[:, :2].min(1),
        "lepton_eta": np.abs(rapidity[:, :2]).max(1),
        "mass.jet_jet": np.sqrt(final[:, 2:].sum(1) ** 2 @ [1, -1, -1, -1]),
        "dr.lepton_lepton": compute_distance(0, 1),
        "dr.jet_lepton": np.min([compute_distance(*pair) for pair in itertools.product((0, 1), (2, 3))], 0),
    }


def test_derivatives_by_thresholds_and_range_cuts():
    process = "u g > e- e+ u g"
    # Each threshold, and the step of its central difference towards the looser cut.
    cuts = {
        "jet_pt": (30.0, -1.0),
        "jet_y": (4.0, 0.15),
        "lepton_pt": (25.0, -1.0),
        "lepton_eta": (2.5, 0.1),
        "mass.jet_jet": (100.0, -5.0),
        "dr.lepton_lepton": (0.6, -0.05),
        "dr.jet_lepton": (0.4, -0.05),
    }
    nominal, loose = (
        {f"cuts.{name}": value + k * step for name, (value, step) in cuts.items()}
        | {"surrogate.model": "none"}
        for k in (0, 1)
    )
    events = generate_weighted(process, 800_000, settings=loose)
    margins = {
        name: (cuts[name][0] - values) / cuts[name][1]
        for name, values in compute_cut_observables(events.momenta).items()
    }
    generator = jaxdip.prepare(process, 1, settings=nominal, seed=1)
    estimate = jaxdip.cross_section_function(generator, seed=1).estimate(by="cuts")
    for name, (_, step) in cuts.items():
        passes_others = np.all([margins[other] > 0 for other in cuts if other != name], 0)
        expected = sum_events(events, passes_others * (np.abs(margins[name]) < 1) / (2 * step))
        actual = [np.ravel((vars(each) | each.ranges)[name])[0] for each in estimate]
        print(f"{name}: {actual[0]:.4g} ± {actual[1]:.2g} against {expected[0]:.4g} ± {expected[1]:.2g}")
        assert abs(compute_pulls(actual, expected)) < 4 < abs(compute_pulls((0, actual[1]), expected))


def test_derivatives_of_a_decay_chain():
    process, settings = "u u~ > t t~, t > b w+", {"cuts.jet_pt": 60, "cuts.cut_decays": True}
    model = {"top_mass": 173.4, "top_width": 1.5}
    sigma = jaxdip.cross_section_function(process, settings=settings | {"model.top_width": 1.5}, seed=1)
    estimate = sigma.estimate(model, by="model")
    for name, step in (("top_mass", 3.0), ("top_width", 0.075)):
        expected = compute_central_difference(
            process, settings | {"model.top_width": 1.5}, f"model.{name}", model[name], step, 1e-3
        )
        actual = [each[name] for each in estimate]
        print(name, actual, expected)
        assert abs(compute_pulls(actual, expected)) < 4 < abs(compute_pulls((0, actual[1]), expected))
    with pytest.raises(jaxdip.CardError, match="top_width moves the mass window of t"):
        sigma.estimate({"top_width": 1.5}, by=("model", "model"))


def test_lines_of_different_multiplicity_are_padded():
    """The events have the extra jet above the looser threshold, so they give the derivative too."""
    process = "u u~ > z @0; u u~ > z g @1"
    events = generate_weighted(process, 400_000, settings={"cuts.jet_pt": 19})
    jet_pt = np.hypot(events.momenta[:, 3, 1], events.momenta[:, 3, 2])
    sigma = jaxdip.cross_section_function(process, seed=1)

    def classify_lines(momenta, pdg):
        return jnp.stack([(pdg[:, 3] == 0) & (momenta[:, 3, 0] == 0), pdg[:, 3] == 21], 1)

    expected = sum_events(events, [jet_pt == 0, jet_pt > 20])
    assert is_compatible(sigma.estimate(observable=classify_lines), expected)
    actual = [each.jet_pt[0] for each in sigma.estimate(by="cuts")]
    assert is_compatible(actual, sum_events(events, (np.abs(jet_pt - 20) < 1) / -2))


def test_a_vetoed_resonance_keeps_the_points_fixed():
    """|M|² has steps at the veto's window, which points would cross if the maps followed the threshold."""
    process = "u u~ > e- e+ $ z"
    sigma = jaxdip.cross_section_function(process, settings={"cuts.dilepton_mass": 40}, seed=1)
    expected = compute_central_difference(process, {}, "cuts.dilepton_mass", 40, 2, 1e-3)
    assert is_compatible([each.dilepton_mass[0] for each in sigma.estimate(by="cuts")], expected)
    with pytest.raises(jaxdip.CardError, match="z_mass moves the mass window of z"):
        jax.grad(sigma)({"z_mass": 91.0})
