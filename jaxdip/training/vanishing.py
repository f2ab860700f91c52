"""Detect a subprocess whose |M|² is zero at the card's parameters, so that it is not trained on rounding errors."""

import jax
import numpy as np
from jaxtyping import Float

from jaxdip.amplitudes.inputs import compute_externals
from jaxdip.amplitudes.kernel import compute_m2
from jaxdip.errors import ModelError
from jaxdip.integrands.evaluator import (
    SubprocessEvaluator,
    get_exact_batch_size,
    get_trial_batch_size,
    map_batches,
)
from jaxdip.random_keys import derive_key
from jaxdip.unweighting.trials import draw_batch

_POINT_COUNT, _MIN_POINT_COUNT, _MAX_BATCH_COUNT = 64, 16, 64
_AZIMUTHS = (0.0, 1.0, 2.0)
_MAX_ROTATION_ERROR = 1e-4  # the relative change under a rotation, above which a value is a rounding error
_MIN_INTERFERENCE = 1e-13  # relative to its Cauchy-Schwarz bound
_MIN_SIGNIFICANT_FRACTION = 0.2  # rounding errors can coincide at a few points


def _sample_momenta(evaluator: SubprocessEvaluator) -> Float[np.ndarray, "legs 4 n"]:
    """Return up to `_POINT_COUNT` seed-independent points inside the cuts."""
    key, selections = derive_key(0, "vanishing amplitude"), []
    for batch_index in range(_MAX_BATCH_COUNT):
        draw = draw_batch(evaluator.sampler, key, batch_index, get_trial_batch_size())
        trial = evaluator.build_trial(draw, key, batch_index)
        selections.append(np.asarray(trial.momenta)[..., np.asarray(trial.abs_weight) != 0])
        if sum(each.shape[-1] for each in selections) >= _MIN_POINT_COUNT:
            break
    return np.concatenate(selections, -1)[
        ..., : _MIN_POINT_COUNT if evaluator.helicity_sampler else _POINT_COUNT
    ]


def _rotate_momenta(momenta: Float[np.ndarray, "legs 4 n"], azimuth: float) -> Float[np.ndarray, "legs 4 n"]:
    (e, x, y, z), cos, sin = momenta.swapaxes(0, 1), np.cos(azimuth), np.sin(azimuth)
    return np.stack([e, cos * x - sin * y, sin * x + cos * y, z], 1)


def _compute_interference_bound(
    evaluator: SubprocessEvaluator, momenta: Float[np.ndarray, "legs 4 n"]
) -> Float[np.ndarray, " n"]:
    """Return Σ |M_i| |M_j| over the pairs of diagram classes whose products are part of |M|²."""
    amplitude = evaluator.amplitude
    kernel, values = amplitude.get_kernel(), amplitude.get_input_values(evaluator.parameters.model)

    def evaluate_classes(batch: np.ndarray, count: int) -> np.ndarray:
        external = compute_externals(amplitude.subprocess, batch, values)
        ratio = np.ones(batch.shape[-1]) if amplitude.mixes_alpha_s_powers else None
        selectors = (jax.device_put(np.diag(row)) for row in np.eye(len(kernel.order_matrix)))
        return np.array(
            [
                compute_m2(kernel._replace(order_matrix=each), external, values, count, ratio)
                for each in selectors
            ]
        )

    moduli = np.sqrt(map_batches(evaluate_classes, momenta, get_exact_batch_size()))
    return np.einsum("in,ij,jn->n", moduli, amplitude.recorded.order_matrix, moduli)


def is_m2_zero(evaluator: SubprocessEvaluator) -> bool:
    """Whether the colour-summed, built-in |M|² is zero up to rounding errors, at points inside the cuts.

    A rounding error either changes when the event is rotated, or is a negligible part of the terms that cancel.

    Raises:
        ModelError: |M|² is zero for the representative flavours, but not for others that are scaled from them.
    """
    if not evaluator.is_traceable or not (momenta := _sample_momenta(evaluator)).size:
        return False
    rotated = np.concatenate([_rotate_momenta(momenta, azimuth) for azimuth in _AZIMUTHS], -1)
    m2 = evaluator.evaluate_exact(rotated, np.ones(rotated.shape[-1])).reshape(len(_AZIMUTHS), -1)
    if not np.isfinite(m2).all():
        return False
    threshold = np.ptp(m2, 0) / _MAX_ROTATION_ERROR
    if evaluator.tape_amplitude.is_indefinite:
        threshold = np.maximum(threshold, _MIN_INTERFERENCE * _compute_interference_bound(evaluator, momenta))
    if np.sum(np.abs(m2[0]) > threshold) > _MIN_SIGNIFICANT_FRACTION * np.count_nonzero(m2.any(0)):
        return False
    subprocess = evaluator.amplitude.subprocess
    if not m2.any() and any(stage.filters.vetoed_s_channels for stage, _ in subprocess.list_stages()):
        return False  # every point may lie inside a vetoed mass window
    if np.isinf(subprocess.compute_flavour_factors(evaluator.parameters.model)).any():
        raise ModelError(
            f"A coupling of {subprocess.name!r} is zero, but other flavours are computed as multiples of its |M|². "
            "Give that coupling a small non-zero value, or remove it with a restriction card."
        )
    return True
