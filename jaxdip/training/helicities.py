"""Train the helicity network of a subprocess, and choose how many helicities to evaluate for each survivor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxdip.integrands.born import Trial
from jaxdip.integrands.evaluator import (
    SubprocessEvaluator,
    Survivors,
    concatenate_points,
    get_exact_batch_size,
    map_batches,
)
from jaxdip.sampling.network import init_packed_mlp
from jaxdip.surrogate.factorised import compute_asymmetric_loss
from jaxdip.surrogate.helicities.features import HelicityFeatures, compute_features
from jaxdip.surrogate.helicities.sampler import (
    MAX_DRAW_COUNT,
    UNIFORM_COUNT,
    HelicityNetwork,
    HelicitySampler,
)
from jaxdip.surrogate.surrogate import NeuralSurrogate
from jaxdip.training import costs
from jaxdip.unweighting.maxima import WeightStatistics

_HIDDEN_WIDTHS = (64, 64, 64)
_LABEL_DRAW_COUNT, _EXPLORATION_FRACTION = (
    6,
    0.2,
)  # the draws for a training point, and their uniform fraction
_MIN_SHARE = 0.03  # of an average state; the loss ignores the size of smaller shares
_MAX_TRAINING_POINTS = 150_000
_DRAW_COUNTS = (1, 2, 3, 4, 6, 8)
_TYPICAL_DRAW_COUNT = 2  # for the cost model, until `choose_draw_count` measures the best
_SIMULATED_DRAWS = 32_768  # of each draw count, to measure its efficiency


class HelicityData(NamedTuple):
    """Training points. One that has more evaluated states than `MAX_DRAW_COUNT` is repeated."""

    momenta: Float[np.ndarray, "legs 4 n"]
    flip_masks: Int[np.ndarray, "draws n"]  # -1 where there was no draw
    shares: Float[np.ndarray, "draws n"]  # |M_h|² / |M|²


def apply_parity_symmetry(evaluator: SubprocessEvaluator, trial: Trial) -> SubprocessEvaluator:
    """Halve the states of an untrained sampler, if opposite helicities have equal |M_h|² at these points."""
    sampler, legs = evaluator.helicity_sampler, evaluator.tape_amplitude.sampled_legs
    assert sampler is not None
    if sampler.network is None:
        masks = HelicitySampler.create_uniform(legs).state_masks
        m2 = evaluator.evaluate_helicities(trial.momenta, trial.alpha_s_ratio, masks)
        is_symmetric = bool(np.all(np.abs(m2[::2] - m2[1::2]) <= 1e-3 * m2.sum(0, keepdims=True)))
        sampler = HelicitySampler.create_uniform(legs, is_symmetric)
    return replace(evaluator, helicity_sampler=sampler)


def estimate_label_seconds(evaluator: SubprocessEvaluator) -> float:
    """Return the time of the exact values for one training point, with sampled or with summed helicities."""
    if not (sampler := evaluator.helicity_sampler):
        return costs.estimate_exact_seconds(evaluator)
    draw_count = _LABEL_DRAW_COUNT if sampler.network else len(sampler.state_masks)
    return draw_count * costs.estimate_amplitude_seconds(evaluator.tape_amplitude, evaluator.use_float32)


def _evaluate_all_states(evaluator: SubprocessEvaluator, trial: Trial) -> tuple[np.ndarray, np.ndarray]:
    """Return |M|², and |M_h|² [states, n] of each of the sampler's states."""
    sampler = evaluator.helicity_sampler
    assert sampler is not None
    m2 = evaluator.evaluate_helicities(trial.momenta, trial.alpha_s_ratio, np.asarray(sampler.state_masks))
    return m2.sum(0) * (1 + bool(sampler.is_parity_symmetric)), m2


def collect_helicity_data(
    evaluator: SubprocessEvaluator, trial: Trial, rng: np.random.Generator
) -> tuple[np.ndarray, HelicityData]:
    """Return an estimate of |M|² at each point, and the data of the states behind it.

    Without a network the estimate from a few states would be too noisy, so all are evaluated.
    """
    sampler = evaluator.helicity_sampler
    assert sampler is not None
    if sampler.network is None:
        total, m2 = _evaluate_all_states(evaluator, trial)
        masks = np.broadcast_to(np.asarray(sampler.state_masks)[:, None], m2.shape)
    else:
        exploring = replace(
            evaluator, helicity_sampler=sampler.replace_draw_count(_LABEL_DRAW_COUNT, _EXPLORATION_FRACTION)
        )
        total, masks, m2 = exploring.evaluate_draws(trial.momenta, trial.alpha_s_ratio, rng)
    is_usable, padding = np.isfinite(total) & (total > 0), ((0, -len(masks) % MAX_DRAW_COUNT), (0, 0))
    masks = np.pad(masks[:, is_usable], padding, constant_values=-1)
    shares = np.pad(m2[:, is_usable] / total[None, is_usable], padding).astype(np.float32)
    groups = (slice(start, start + MAX_DRAW_COUNT) for start in range(0, len(masks), MAX_DRAW_COUNT))
    return total, concatenate_points(
        HelicityData(trial.momenta[..., is_usable], masks[rows], shares[rows]) for rows in groups
    )


def _find_state_indices(sampler: HelicitySampler, masks: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Return the row of `states` [states, n] that each of `masks` [draws, n] stands for."""
    matches = (states == row[None] for row in masks)
    if sampler.is_parity_symmetric:
        matches = ((states == row[None]) | (states == row[None] ^ int(sampler.leg_mask)) for row in masks)
    return np.array([match.argmax(0) for match in matches], np.int32)


def _compute_loss(
    parameters: Any, network: HelicityNetwork, features: Array, indices: Array, targets: Array
) -> Array:
    """The loss has no inverse probabilities: they would add noise, and are not needed for a fit at given points."""
    predicted = jnp.take_along_axis(replace(network, parameters=parameters)(features), indices, 0)
    residuals = jnp.log((jnp.abs(targets) + _MIN_SHARE) / (jnp.exp(predicted) + _MIN_SHARE))
    return jnp.sum((targets >= 0) * compute_asymmetric_loss(residuals)) / targets.shape[1]


def create_network(
    evaluator: SubprocessEvaluator, features: np.ndarray, rng: np.random.Generator
) -> HelicityNetwork:
    """Return an untrained network, whose inputs are standardised on `features`."""
    assert isinstance(evaluator.surrogate, NeuralSurrogate) and evaluator.helicity_sampler is not None
    layout, pdg = evaluator.surrogate.layout, evaluator.amplitude.subprocess.pdg
    state_count = len(evaluator.helicity_sampler.state_masks)
    mlp = init_packed_mlp((len(features), *_HIDDEN_WIDTHS, state_count), rng)
    mlp[f"layer{len(_HIDDEN_WIDTHS)}"] *= 0.1
    return HelicityNetwork(
        layout,
        np.array([tuple(np.take(pdg, order)) != pdg for order in (layout.beam_exchange, layout.conjugation)]),
        features.mean(1, keepdims=True, dtype=float).astype(np.float32),
        1 / (features.std(1, keepdims=True, dtype=float) + 0.01).astype(np.float32),
        {"mlp": mlp, "skip": np.zeros((state_count, len(features)), np.float32)},
    )


def train_helicity_network(
    evaluator: SubprocessEvaluator,
    batches: Sequence[HelicityData],
    step_count: int | float,
    rng: np.random.Generator,
) -> HelicitySampler:
    """Return the evaluator's helicity sampler, with its network created or trained further on the latest points."""
    from jaxdip.training.network_fit import fit_network  # imports optax, which generation does not need

    sampler, surrogate = evaluator.helicity_sampler, evaluator.surrogate
    assert sampler is not None and isinstance(surrogate, NeuralSurrogate)
    momenta, masks, shares = (column[..., -_MAX_TRAINING_POINTS:] for column in concatenate_points(batches))
    features: HelicityFeatures = map_batches(
        lambda batch, _: compute_features(surrogate.layout, batch), momenta, get_exact_batch_size()
    )
    network = sampler.network or create_network(evaluator, features.values, rng)
    sampler = jax.device_get(replace(sampler, network=network))
    states = sampler.restore_leg_order(sampler.state_masks[:, None], features)
    targets = np.where(masks < 0, -1, shares * 2 ** int(sampler.leg_mask).bit_count()).astype(np.float32)
    columns = tuple(
        np.ascontiguousarray(each.T)
        for each in (features.values, _find_state_indices(sampler, masks, states), targets)
    )
    parameters = fit_network(
        _compute_loss, network.parameters, network, columns, np.ones(len(columns[0])), step_count, rng
    )
    trained = replace(sampler, network=replace(network, parameters=parameters))
    return jax.device_put(trained.replace_draw_count(_TYPICAL_DRAW_COUNT))


def choose_draw_count(
    evaluator: SubprocessEvaluator, survivors: Survivors, efficiency_stage1: float, rng: np.random.Generator
) -> tuple[HelicitySampler, float]:
    """Return the helicity sampler with the lowest cost of an event, and its efficiency of stage 2.

    Every state is evaluated once for each of `survivors`, and the draws are then simulated.
    """
    sampler = evaluator.helicity_sampler
    assert sampler is not None
    _, m2 = _evaluate_all_states(evaluator, survivors.trial)
    repeated = np.resize(np.arange(m2.shape[1]), _SIMULATED_DRAWS)
    momenta, x = (
        survivors.trial.momenta[..., repeated],
        np.nan_to_num(m2 / survivors.estimate[None])[:, repeated],
    )
    uniforms, results = rng.random((UNIFORM_COUNT, repeated.size)), []
    for draw_count in _DRAW_COUNTS:
        candidate = sampler.replace_draw_count(draw_count)
        masks, weights = map_batches(
            lambda batch, _, candidate=candidate: candidate.draw_helicities(*batch)[:2],  # type: ignore[misc]
            (momenta, uniforms),
            get_exact_batch_size(),
        )
        indices = _find_state_indices(sampler, masks[:draw_count], np.asarray(sampler.state_masks)[:, None])
        estimates = np.sum(weights[:draw_count] * np.take_along_axis(x, indices, 0), 0)
        factors = survivors.factor[repeated]
        x_max = WeightStatistics().add_batch(estimates, estimates * factors).maximum
        efficiency = float(np.average(estimates, weights=factors)) / (x_max or 1.0)
        seconds = costs.estimate_event_seconds(
            replace(evaluator, helicity_sampler=candidate), efficiency_stage1, efficiency
        )
        results.append((seconds, candidate, efficiency))
        if seconds > 1.1 * min(result[0] for result in results):
            break
    return min(results, key=lambda result: result[0])[1:]
