"""A safety margin: an increase of the predicted ln |M|² that is linear in the distance from the training data.

x_max is set by sparsely populated regions of phase space, where the network's error is largest. They contribute little
to the cross section, so a higher prediction there lowers x_max by more than it lowers ⟨x⟩.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdip.unweighting.maxima import compute_reduced_maximum

# The distance is |metric @ features - centre|, and the margin is size × distance + shift. The keys are stored.
type SafetyMargin = dict[str, Any]

_PROJECTION_COUNT = 48  # random projections that estimate the distance with sufficient accuracy
_MAX_DISTANCE = 4.0  # in units of the median distance
_CANDIDATE_SLOPES = (0.0, 1.0, 1.5, 2.0, 2.5, 3.0)  # in standard deviations of ln x for each unit of distance


def estimate_stage2_efficiency(x: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return x_max and the stage-2 efficiency ε2 = ⟨x⟩/x_max, from x = exact/surrogate and the exact `weights`.

    The mean is over stage-1 survivors, which are distributed as the surrogate weight, `weights` / x.
    """
    x_max = compute_reduced_maximum(x, weights)
    return x_max, float(np.sum(weights) / np.sum(weights / x) / x_max)


def init_margin(features: Float[np.ndarray, "features n"], rng: np.random.Generator) -> SafetyMargin:
    """Return a margin of zero whose distance is the Mahalanobis distance of the sample `features`."""
    mean = features.mean(axis=1, keepdims=True, dtype=np.float64)
    centred = features - mean
    cholesky = np.linalg.cholesky(centred @ centred.T / centred.shape[1] + 1e-4 * np.eye(len(centred)))
    directions = np.linalg.qr(rng.normal(size=(len(centred), min(len(centred), _PROJECTION_COUNT))))[0]
    metric = np.linalg.solve(cholesky.T, directions).T
    metric /= max(np.median(np.linalg.norm(metric @ centred, axis=0)), 1.0)
    margin = {"metric": metric, "centre": metric @ mean, "size": 0, "shift": 0}
    return {name: np.asarray(value, np.float32) for name, value in margin.items()}


def compute_distance(margin: SafetyMargin, features: Float[Array, "features n"]) -> Float[Array, " n"]:
    """Return the distance of each point from the mean of the training data, up to `_MAX_DISTANCE`."""
    offset = margin["metric"] @ features - margin["centre"]
    return jnp.minimum(jnp.sqrt(jnp.sum(offset * offset, axis=0)), _MAX_DISTANCE)


def evaluate_margin(margin: SafetyMargin, distances: Any) -> Any:
    """Return the term that is added to the predicted ln |M|² at `distances`."""
    return margin["size"] * distances + margin["shift"]


def fit_margin(
    margin: SafetyMargin, residuals: np.ndarray, distances: np.ndarray, weights: np.ndarray
) -> SafetyMargin:
    """Return `margin` with the slope that maximises ε2 on validation points, whose `residuals` are ln x.

    The shift is chosen so that the surrogate reproduces the cross section of those points.
    """
    slopes = np.array(_CANDIDATE_SLOPES) * min(float(np.std(residuals)), 0.25)
    best_slope = max(
        slopes,
        key=lambda slope: estimate_stage2_efficiency(np.exp(residuals - slope * distances), weights)[1],
    )
    shift = -np.log(np.average(np.exp(best_slope * distances - residuals), weights=weights))
    return margin | {"size": np.array(best_slope, np.float32), "shift": np.array(shift, np.float32)}
