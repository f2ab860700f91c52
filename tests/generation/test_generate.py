"""Generated samples: event counts, seeds, cross sections and distributions."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdip
from jaxdip.config.card import build_card
from jaxdip.generation import stages
from jaxdip.surrogate.factorised import FACTORISED_SPEC
from jaxdip.training.calibration import calibrate_subprocesses
from jaxdip.training.trainer import SubprocessTrainer
from tests import references
from tests.amplitudes.evaluation import compute_reference_amplitudes
from tests.comparisons import compute_mean_and_error, compute_shape_p_value


def compute_pt(p):
    return np.hypot(p[..., 1], p[..., 2])


def compute_mass(p):
    return np.sqrt(p[..., 0] ** 2 - np.sum(p[..., 1:] ** 2, -1))


OBSERVABLES = {
    "jet pT": lambda p: compute_pt(p[:, 4]),
    "top pT": lambda p: compute_pt(p[:, 2]),
    "pair mass": lambda p: compute_mass(p[:, 2] + p[:, 3]),
    "jet pz": lambda p: p[:, 4, 3],
}


def find_disagreements(events, reference):
    """Return the names of the cross sections and observables in which `events` differ from the weighted `reference`."""
    expected, summary = reference.summary["run_cross_section_pb"], events.summary
    mean, error = compute_mean_and_error(events.weights)
    estimates = {
        "set-up's σ": (events.cross_section, events.error),
        "the run's σ": (summary["run_cross_section_pb"], summary["run_error_pb"]),
        "mean weight": (mean, np.hypot(error, events.error)),
    }
    failed = {
        name
        for name, (value, value_error) in estimates.items()
        if abs(value - expected) > 4 * np.hypot(value_error, reference.summary["run_error_pb"])
    }
    for name, observable in OBSERVABLES.items():
        actual_values, reference_values = observable(events.momenta), observable(reference.momenta)
        if compute_shape_p_value(actual_values, events.weights, reference_values, reference.weights) < 1e-4:
            failed.add(name)
    return failed


def test_cross_section_and_normalisation(z_jet):
    assert z_jet.error < 0.003 * z_jet.cross_section
    assert abs(references.compute_pull("pp_emepj", z_jet.cross_section, z_jet.error)) < 4
    assert abs(references.compute_pull("pp_emepj", 1.02 * z_jet.cross_section, z_jet.error)) > 4
    events = jaxdip.generate(z_jet, 20_000, seed=2)
    summary = events.summary
    assert (
        abs(references.compute_pull("pp_emepj", summary["run_cross_section_pb"], summary["run_error_pb"])) < 4
    )
    mean, error = compute_mean_and_error(events.weights)
    assert abs(mean - events.cross_section) < 4 * np.hypot(error, events.error)
    assert summary["overweight_share"] < 0.01 and summary["efficiency_stage2"] == 1


@pytest.mark.parametrize("name", ["pp_emep", "epem_jjj"])
def test_reference_cross_sections(name):
    result = jaxdip.cross_section(references.get_card_path(name), 0.003, seed=1)
    assert result.error <= 0.003 * result.value
    assert abs(references.compute_pull(name, result.value, result.error)) < 4


def test_top_width_matches_the_analytic_formula():
    model = jaxdip.StandardModel()
    ratio = (model.w_mass / model.top_mass) ** 2
    expected = (
        model.fermi_constant * model.top_mass**3 / (8 * np.pi * 2**0.5) * (1 - ratio) ** 2 * (1 + 2 * ratio)
    )
    events = jaxdip.generate("t > b w+", 100, seed=1)
    np.testing.assert_allclose(events.summary["width_gev"], expected, rtol=0, atol=4 * events.error + 1e-9)


@pytest.mark.parametrize("n", [1, 4096, 9001])
def test_n_events_are_a_prefix_of_a_longer_run(z_jet, n):
    events, longer = jaxdip.generate(z_jet, n, seed=3), jaxdip.generate(z_jet, 9500, seed=3)
    assert len(events) == events.summary["events"] == n
    np.testing.assert_array_equal(events.momenta, longer.momenta[:n])


@pytest.mark.parametrize("fixture_name", ["z_jet", "top_pair_jet"])
def test_events_depend_on_the_seed_and_not_on_the_thread_count(fixture_name, request):
    generator = request.getfixturevalue(fixture_name)
    serial, threaded = (jaxdip.generate(generator, 5000, seed=2**70, threads=threads) for threads in (1, 2))
    for name in ("momenta", "weights", "pdg", "colours"):
        np.testing.assert_array_equal(getattr(serial, name), getattr(threaded, name))
    samples = [serial, *(jaxdip.generate(generator, 5000, seed=seed) for seed in (0, 1, 2, 2**70 + 1, None))]
    assert np.unique([sample.momenta[:, 0, 0] for sample in samples]).size == 6 * 5000


def test_records_are_physical(z_jet):
    events = jaxdip.generate(z_jet, 20_000, seed=4)
    p, pdg, colours = events.momenta, events.pdg, events.colours
    np.testing.assert_allclose(p[:, :2].sum(1), p[:, 2:].sum(1), atol=1e-8)
    assert np.all(p[:, 0, 3] > 0) and np.all(p[:, 1, 3] < 0)
    assert np.all(compute_pt(p[:, 4]) >= 20 - 1e-9) and np.all(compute_mass(p[:, 2] + p[:, 3]) >= 66 - 1e-9)
    assert np.all(events.resonances == 23) and np.all(events.daughters == 0b01100)
    expected_xf = jaxdip.load_pdf().xfx(pdg[:, :2], p[:, :2, 0] / 6500, events.mu_f[:, None])
    np.testing.assert_allclose(events.pdf_values, expected_xf, rtol=1e-12)
    is_quark = np.abs(pdg) < 7
    np.testing.assert_array_equal(colours[..., 0] > 0, (pdg == 21) | (is_quark & (pdg > 0)))
    np.testing.assert_array_equal(colours[..., 1] > 0, (pdg == 21) | (is_quark & (pdg < 0)))
    colour_sources = np.hstack([colours[:, :2, 0], colours[:, 2:, 1]])
    colour_sinks = np.hstack([colours[:, :2, 1], colours[:, 2:, 0]])
    np.testing.assert_array_equal(np.sort(colour_sources), np.sort(colour_sinks))
    assert set(pdg[:, 0]) == {21, *range(1, 6), *range(-5, 0)}
    # These are odd under beam exchange or an azimuthal rotation, so their means must vanish.
    for asymmetry in (
        np.sign(p[:, 4, 3]),
        np.sign(p[:, 4, 1]),
        np.sign(p[:, 2, 2]),
        1.0 * (pdg[:, 0] == 21) - (pdg[:, 1] == 21),
    ):
        mean, error = compute_mean_and_error(asymmetry)
        assert abs(mean) < 4 * error


def test_subprocess_mixture_is_independent_of_the_calibration(z_jet):
    """A subprocess with a lower maximum has fewer events, some overweight, and the same fraction of Σw."""
    lowered = [
        calibration._replace(weight_max=calibration.weight_max / 5) for calibration in z_jet.calibrations[:3]
    ]
    miscalibrated = replace(z_jet, calibrations=(*lowered, *z_jet.calibrations[3:]))
    expected, actual = jaxdip.generate(z_jet, 20_000, seed=0), jaxdip.generate(miscalibrated, 20_000, seed=1)
    expected_states, actual_states = (np.sort(events.pdg[:, :2]) @ [30, 1] for events in (expected, actual))
    assert compute_shape_p_value(expected_states, expected.weights, actual_states, actual.weights) > 1e-4
    assert (
        compute_shape_p_value(expected_states, expected.weights, actual_states, np.ones(len(actual))) < 1e-4
    )


@jax.tree_util.register_pytree_node_class
class BiasedSurrogate:
    """A surrogate that is 5 times too small for jet pT > 60 GeV."""

    spec = FACTORISED_SPEC

    def __init__(self, surrogate):
        self.surrogate = surrogate

    def __call__(self, momenta):
        return self.surrogate(momenta) * jnp.where(jnp.hypot(momenta[4, 1], momenta[4, 2]) > 60, 0.2, 1.0)

    def tree_flatten(self):
        return (self.surrogate,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def with_biased_surrogate(generator, overweight_share):
    card = build_card(
        generator.config.card.to_settings() | {"unweighting.overweight_share": overweight_share}
    )
    evaluator = replace(generator.evaluators[0], surrogate=BiasedSurrogate(generator.evaluators[0].surrogate))
    trainer = SubprocessTrainer(evaluator, replace(generator.config, card=card), seed=5, subprocess_index=0)
    trainer.measure_weights(20_000)
    return replace(
        generator,
        evaluators=(evaluator,),
        calibrations=tuple(calibrate_subprocesses([trainer], 1, 0.003, 5, 1, False)),
    )


@pytest.fixture(scope="module")
def weighted_reference(top_pair_jet):
    """Weighted events from the exact amplitude, with no surrogate and no rejection."""
    exact = replace(top_pair_jet, evaluators=(replace(top_pair_jet.evaluators[0], surrogate=None),))
    return jaxdip.generate(exact, 200_000, seed=6, weighted=True)


@pytest.mark.parametrize("overweight_share", [1e-3, 0.3])
def test_biased_surrogate_leaves_the_sample_unbiased(top_pair_jet, weighted_reference, overweight_share):
    events = jaxdip.generate(with_biased_surrogate(top_pair_jet, overweight_share), 30_000, seed=7)
    assert not find_disagreements(events, weighted_reference)
    assert events.summary["heavy_tail"] == (overweight_share > 0.01)
    if overweight_share > 0.01:
        assert events.summary["overweight_share"] > 0.3
        clipped = replace(events, weights=np.minimum(events.weights, events.info.unit_weight))
        assert find_disagreements(clipped, weighted_reference)


def test_skipped_second_stage_is_detected(top_pair_jet, weighted_reference, monkeypatch):
    biased = with_biased_surrogate(top_pair_jet, 1e-3)
    monkeypatch.setattr(
        stages,
        "_compute_stage2_factors",
        lambda _, count, m2, *__: (np.where(np.arange(m2.size) < count, 1.0, 0.0), [0, count]),
    )
    with pytest.raises(jaxdip.SamplingError, match="contradicts set-up"):
        jaxdip.generate(biased, 30_000, seed=7)
    monkeypatch.setattr("jaxdip.generation.run.Run.check_cross_section", lambda _: None)
    events = jaxdip.generate(biased, 30_000, seed=7)
    assert find_disagreements(events, weighted_reference) >= {"the run's σ", "jet pT"}


def test_colour_flows_follow_the_partial_amplitudes(top_pair_jet):
    events, amplitude = jaxdip.generate(top_pair_jet, 4096, seed=8), top_pair_jet.evaluators[0].amplitude
    flow_weights = np.sum(compute_reference_amplitudes(amplitude, events.momenta) ** 2, 1)
    chosen = np.all(events.colours[None] == amplitude.recorded.colour_tags[:, None], (2, 3))
    probability = flow_weights / flow_weights.sum(0)
    mean, error = compute_mean_and_error(np.sum(probability * (chosen - probability), 0))
    assert np.all(chosen.sum(0) == 1) and abs(mean) < 4 * error
    mean, error = compute_mean_and_error(np.sum(probability * (np.roll(chosen, 1, 1) - probability), 0))
    assert abs(mean) > 4 * error


def test_scale_variation_agrees_with_a_direct_run(z_jet):
    events = jaxdip.generate(z_jet, 20_000, seed=9, settings={"variations.scales": True})
    names = [variation.name.split("_PDF")[0] for variation in events.info.variations]
    assert len(names) == 7
    np.testing.assert_allclose(events.variations[:, names.index("MUR1.0_MUF1.0")], events.weights, rtol=1e-12)
    factors = {"scales.mur_factor": 0.5, "scales.muf_factor": 0.5}
    direct = jaxdip.cross_section(references.get_card_path("pp_emepj"), 0.003, seed=9, settings=factors)
    for name, should_agree in (("MUR0.5_MUF0.5", True), ("MUR0.5_MUF1.0", False)):
        mean, error = compute_mean_and_error(events.variations[:, names.index(name)])
        assert (
            abs(mean - direct.value) < 4 * np.linalg.norm([error, events.error, direct.error])
        ) == should_agree
