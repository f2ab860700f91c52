"""Decide whether a subprocess's tape is accurate in float32."""

from dataclasses import replace

import numpy as np
from jax import Array

from jaxdip.integrands.born import Trial
from jaxdip.integrands.evaluator import SubprocessEvaluator

_MAX_MEAN_ERROR, _MAX_ERROR = 1e-4, 1e-2


def is_float32_accurate(evaluator: SubprocessEvaluator, trial: Trial, mean_weight: float, key: Array) -> bool:
    """Whether |M|² in float32 agrees with float64 at these points. `mean_weight` is the integral of |w|."""
    m2_float32, m2_float64 = (
        replace(evaluator, use_float32=flag).estimate_exact(trial.pack_points(), trial.alpha_s_ratio, key, 0)
        for flag in (True, False)
    )
    evaluator.tape_amplitude.release_kernels()  # only one precision is needed from here on
    scale = np.abs(m2_float64)
    if evaluator.tape_amplitude.is_indefinite:
        # Near a zero of |M|², the error of a weight is compared with the mean weight instead of its own.
        scale = np.maximum(scale, mean_weight / trial.abs_weight)
    if evaluator.helicity_sampler:
        # A sampled helicity can vanish, so that its value is a rounding error.
        scale = np.maximum(scale, 1e-3 * mean_weight / trial.abs_weight)
    with np.errstate(invalid="ignore", divide="ignore"):
        error = np.abs(m2_float32 - m2_float64) / scale
    return bool(error.size and error.mean() < _MAX_MEAN_ERROR and error.max() < _MAX_ERROR)
