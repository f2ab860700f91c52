"""The adaptation step of VEGAS, in NumPy.

At the minimum of ⟨|w|^p⟩, the mean of |w|^p is equal in every bin and for every index (for p = 2, see Kleiss and
Pittau, hep-ph/9405257). A step moves probability to where that mean is high, to the extent that the difference is
statistically significant.
"""

import functools
from types import ModuleType
from typing import Any

import numpy as np

# This fraction of the trials is spread evenly over the active indices. The same fraction of each grid's probability,
# divided among its axes, stays uniform. No region can therefore reach zero density.
UNIFORM_FRACTION = 0.02
# The power p is lowered until the values |w|^p have at least this effective sample size.
_MIN_EFFECTIVE_SIZE = 20.0
# A feature of a histogram is shrunk by half when it is this many standard errors high.
_SIGNIFICANCE_THRESHOLD = 2.5
# The running statistics decay by this factor in a step that leaves the grid unchanged, and by more in any other.
_EVIDENCE_DECAY = 0.8
# One step multiplies no probability by less than this.
_MIN_STEP_RATIO = 0.1


def compute_quantile(edge_index: Any, bin_count: int, xp: ModuleType = np) -> Any:
    """Return the cumulative probability at a bin edge. It grows quadratically from each end of the axis."""
    distance_to_end = xp.minimum(edge_index, bin_count - edge_index).astype(xp.float64)
    tail_probability = distance_to_end * distance_to_end * (2 / bin_count**2)
    return xp.where(2 * edge_index <= bin_count, tail_probability, 1 - tail_probability)


def compute_quantiles(bin_count: int) -> np.ndarray:
    """Return the cumulative probability at all `bin_count + 1` edges."""
    return compute_quantile(np.arange(bin_count + 1), bin_count)


def compute_tempered_scores(
    abs_weights: np.ndarray, max_power: float | int, min_effective_size: float
) -> tuple[np.ndarray, float | int]:
    """Return the scores |w|^p, normalised to unit mean, and p.

    Starting from `max_power`, p is lowered until the scores' effective sample size reaches `min_effective_size`, or a
    third of the number of non-zero weights.
    """
    is_non_zero = abs_weights > 0
    log_weights = np.log(abs_weights[is_non_zero]) - np.log(abs_weights.max())
    power, required_size = max_power, min(min_effective_size, log_weights.size / 3)
    while (powers := np.exp(power * log_weights)).sum() ** 2 < required_size * np.square(powers).sum():
        power *= 0.8
    scores = np.zeros(abs_weights.size)
    scores[is_non_zero] = powers * (abs_weights.size / powers.sum())
    return scores, power


@functools.cache
def _build_band_filters(bin_count: int) -> np.ndarray:
    """Return difference-of-Gaussians filters [scales, bins, bins], which decompose a histogram by feature width."""
    bin_probabilities = np.diff(compute_quantiles(bin_count))
    distance = np.subtract.outer(np.arange(bin_count), np.arange(bin_count))
    widths = [0.01, *(2.0 ** np.arange((bin_count // 4).bit_length())), np.inf]
    kernels = np.array([np.exp(-0.5 * (distance / width) ** 2) * bin_probabilities for width in widths])
    kernels /= kernels.sum(-1, keepdims=True)
    return kernels[:-1] - kernels[1:]


def _filter_noise(ratio: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Shrink the insignificant features of `ratio`, the optimal over the current bin probability [dim, bins].

    The noise of a grid multiplies over its axes, so an axis on which the integrand is constant must stay flat.
    """
    filters = _build_band_filters(ratio.shape[1])
    features = filters @ ratio.T
    significance = features**2 / (_SIGNIFICANCE_THRESHOLD**2 * (filters**2 @ variance.T) + 1e-300)
    return 1 + (features * (1 - 1 / (1 + significance**2))).sum(0).T


def _compute_cdf(bin_probabilities: np.ndarray) -> np.ndarray:
    return np.concatenate([[0.0], np.cumsum(bin_probabilities)])


def refine_grid(
    edges: np.ndarray,
    target: np.ndarray,
    evidence: float,
    u: np.ndarray,
    abs_weights: np.ndarray,
    max_power: float | int,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the new `edges`, `target` and `evidence` of one index (see `Vegas`), from its points `u` [dim, n]."""
    dim, bin_count = target.shape
    quantiles = compute_quantiles(bin_count)
    current = np.diff(quantiles)

    # Estimate each bin's optimal probability from this batch.
    scores, power = compute_tempered_scores(abs_weights, max_power, _MIN_EFFECTIVE_SIZE)
    bin_indices = [np.searchsorted(axis[1:-1], x, "right") for axis, x in zip(edges, u, strict=True)]
    counts, score_sums, squared_deviations = (
        np.array([np.bincount(bin_index, values, bin_count) for bin_index in bin_indices])
        for values in (None, scores, (scores - 1) ** 2)
    )
    step_size = 1 / max(power, 1.0)
    # Each bin gets one pseudo-count of score 1, so that an empty bin has a mean.
    measured = current * (1 - step_size + step_size * (score_sums + 1) / (counts + 1))
    measured /= measured.sum(1, keepdims=True)

    # Average with the earlier batches, weighted by inverse variance.
    score_variance = scores.var() + 1 / abs_weights.size
    batch_evidence = abs_weights.size / (step_size**2 * score_variance)
    target = (evidence * target + batch_evidence * measured) / (evidence + batch_evidence)
    # A bin that contains an outlier gets a correspondingly larger variance.
    excess_variance = (
        np.maximum(squared_deviations / (score_variance * (counts + 1)) - 1, 0)
        * batch_evidence
        / (evidence + batch_evidence)
    )
    evidence += batch_evidence

    # Move the edges so that the old bins get the probabilities `updated`.
    ratio = _filter_noise(target / current, (1 + excess_variance) / (evidence * current))
    updated = current * np.maximum(ratio, _MIN_STEP_RATIO)
    updated = np.maximum(updated / updated.sum(1, keepdims=True), UNIFORM_FRACTION / dim * np.diff(edges))
    updated /= updated.sum(1, keepdims=True)
    new_edges = np.array(
        [np.interp(quantiles, _compute_cdf(row), axis) for row, axis in zip(updated, edges, strict=True)]
    )
    # A small admixture of the uniform grid keeps neighbouring edges distinct in float64, however sharp a peak is.
    new_edges += 1e-10 * (quantiles - new_edges)
    new_edges[:, 0], new_edges[:, -1] = 0.0, 1.0
    target_cdf = [
        np.interp(new, old, _compute_cdf(row)) for new, old, row in zip(new_edges, edges, target, strict=True)
    ]
    # Statistics from a very different grid say little about the next step, so they decay with the χ² distance.
    distance = ((updated - current) ** 2 / current).sum()
    return new_edges, np.diff(target_cdf), evidence * _EVIDENCE_DECAY * np.exp(-distance)


def refine_probabilities(
    current: np.ndarray,
    index: np.ndarray,
    abs_weights: np.ndarray,
    max_power: float | int,
    uniform_fraction: float,
) -> np.ndarray:
    """Return the new probabilities of a discrete index, from each point's `index` and |weight|.

    An index of zero probability is padding, and stays at zero. Each other index keeps at least about
    `uniform_fraction` divided by their number.
    """
    scores, power = compute_tempered_scores(abs_weights, max_power, _MIN_EFFECTIVE_SIZE)
    # One effective point of score 1 is added to each index, which pulls one with few points towards the mean.
    pseudo_count = 1 + scores.var()
    counts = np.bincount(index, minlength=current.size)
    mean_scores = (np.bincount(index, scores, current.size) + pseudo_count) / (counts + pseudo_count)
    updated = current * np.maximum(mean_scores ** (1 / max(power, 2.0)), _MIN_STEP_RATIO)
    is_active = current > 0
    updated = np.maximum(updated / updated.sum(), uniform_fraction * is_active / is_active.sum())
    return updated / updated.sum()
