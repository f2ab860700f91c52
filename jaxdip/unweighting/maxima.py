"""Reduced maxima of weights, and the efficiencies that follow from them (arXiv:2301.13562, section 3).

The reduced maximum is the smallest value such that the trials above it (the overweights) carry at most a given
fraction of Σ|w|.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from jaxdip.errors import SamplingError

DEFAULT_OVERWEIGHT_SHARE = 1e-3
# A reduced maximum counts as well measured once this many trials lie above it.
MIN_OVERWEIGHT_COUNT = 30
# Later batches can lower the reduced maximum, so the stored tail extends below it: by this multiple of the
# overweights' fraction of Σ|w|, and then by a fixed number of trials.
_TAIL_MARGIN_FACTOR = 4
_TAIL_MARGIN_COUNT = 4096
_MAX_INVERSE_EXPONENT = 1 / 3  # of a tail, since a steep extrapolation from 30 weights would be noise


@dataclass(frozen=True, eq=False)
class WeightStatistics:
    """Streaming statistics of trials: sums of the weights, and the largest values for the reduced maximum.

    Each trial has a value, whose maximum is sought, and a weight. They are equal except for x_max, where the value
    is x = w/s. A trial whose value or weight is NaN or infinite contributes only to `trial_count` and
    `non_finite_count`. Instances are immutable: `add_batch` returns a new one.
    """

    overweight_share: float = (
        DEFAULT_OVERWEIGHT_SHARE  # the fraction of Σ|w| allowed above the reduced maximum
    )
    trial_count: int = 0
    non_zero_count: int = 0
    non_finite_count: int = 0
    weight_sum: float = 0.0  # Σw
    abs_weight_sum: float = 0.0  # Σ|w|
    squared_weight_sum: float = 0.0  # Σw²
    # The largest |values| in descending order, their |weights|, and an upper bound on all discarded |values|.
    tail_values: np.ndarray = field(default_factory=lambda: np.zeros(0), repr=False)
    tail_weights: np.ndarray = field(default_factory=lambda: np.zeros(0), repr=False)
    tail_threshold: float = field(default=0.0, repr=False)

    def __post_init__(self) -> None:
        if not 0 <= self.overweight_share < 1:
            raise SamplingError(f"The overweight share must be in [0, 1), but is {self.overweight_share}.")

    def add_batch(self, values: ArrayLike, weights: ArrayLike | None = None) -> WeightStatistics:
        """Return the statistics with one more batch included. `weights` defaults to `values`."""
        values = np.asarray(values, np.float64).ravel()
        weights = values if weights is None else np.asarray(weights, np.float64).ravel()
        if weights.shape != values.shape:
            raise SamplingError(f"There are {values.size} values, but {weights.size} weights.")
        is_finite = np.isfinite(values) & np.isfinite(weights)
        abs_values, weights = np.abs(values)[is_finite], weights[is_finite]
        abs_weight_sum = self.abs_weight_sum + float(np.abs(weights).sum())

        is_in_tail = abs_values > self.tail_threshold
        tail_values = np.concatenate([self.tail_values, abs_values[is_in_tail]])
        tail_weights = np.concatenate([self.tail_weights, np.abs(weights[is_in_tail])])
        order = np.argsort(-tail_values, kind="stable" if self.trial_count else None)
        tail_values, tail_weights = tail_values[order], tail_weights[order]
        # The margin starts at the reduced maximum, so that a few outliers cannot exhaust it.
        cumulative = np.cumsum(tail_weights)
        below_maximum = cumulative[
            np.searchsorted(cumulative, self.overweight_share * abs_weight_sum, "right") :
        ]
        margin_count = np.searchsorted(
            below_maximum,
            below_maximum[:1].sum() + _TAIL_MARGIN_FACTOR * self.overweight_share * abs_weight_sum,
        )
        tail_size = tail_values.size - below_maximum.size + int(margin_count) + _TAIL_MARGIN_COUNT
        return WeightStatistics(
            overweight_share=self.overweight_share,
            trial_count=self.trial_count + values.size,
            non_zero_count=self.non_zero_count + int(np.count_nonzero(weights)),
            non_finite_count=self.non_finite_count + values.size - abs_values.size,
            weight_sum=self.weight_sum + float(weights.sum()),
            abs_weight_sum=abs_weight_sum,
            squared_weight_sum=self.squared_weight_sum + float(np.square(weights).sum()),
            tail_values=tail_values[:tail_size].copy(),
            tail_weights=tail_weights[:tail_size].copy(),
            tail_threshold=float(tail_values[tail_size])
            if tail_size < tail_values.size
            else self.tail_threshold,
        )

    @property
    def overweight_count(self) -> int:
        """The number of trials above the reduced maximum."""
        return int(
            np.searchsorted(
                np.cumsum(self.tail_weights), self.overweight_share * self.abs_weight_sum, "right"
            )
        )

    @property
    def maximum(self) -> float:
        """The reduced maximum: the smallest |value| above which trials carry at most `overweight_share` of Σ|w|."""
        index = self.overweight_count
        return float(self.tail_values[index]) if index < self.tail_values.size else self.tail_threshold

    @property
    def mean(self) -> float:
        """The mean weight, which estimates the integral."""
        return self.weight_sum / max(self.trial_count, 1)

    @property
    def error(self) -> float:
        """The standard error of the mean."""
        if self.trial_count < 2:
            return math.inf
        return math.sqrt(
            max(self.squared_weight_sum / self.trial_count - self.mean**2, 0.0) / (self.trial_count - 1)
        )

    @property
    def efficiency(self) -> float:
        """The unweighting efficiency ⟨|w|⟩ / w_max over all trials (equation 15), if the values are the weights."""
        return self.abs_weight_sum / (self.trial_count * self.maximum) if self.abs_weight_sum else 0.0

    @property
    def robust_efficiency(self) -> float:
        """⟨|w|⟩ over the mean of the largest weights (the overweights, and at least 30), for ranking samplers.

        It fluctuates less than `efficiency` in a small sample, and unlike `efficiency` depends on every outlier.
        """
        largest = self.tail_values[: max(self.overweight_count, MIN_OVERWEIGHT_COUNT)]
        return (
            self.abs_weight_sum / (self.trial_count * float(largest.mean())) if self.abs_weight_sum else 0.0
        )

    @property
    def extrapolated_efficiency(self) -> float:
        """`robust_efficiency` as a much larger sample would have it, for planning.

        If the 30 largest weights carry more than `overweight_share`, the tail beyond them is taken to be a power law,
        whose exponent is the maximum-likelihood estimate from those weights (Hill's estimator).
        """
        largest = self.tail_values[:MIN_OVERWEIGHT_COUNT]
        if not self.abs_weight_sum:
            return 0.0
        excess = max(largest.sum() / (max(self.overweight_share, 1e-6) * self.abs_weight_sum), 1.0)
        inverse_exponent = min(float(np.log(largest / largest[-1]).mean()), _MAX_INVERSE_EXPONENT)
        return float(self.robust_efficiency / excess ** (inverse_exponent / (1 - inverse_exponent)))

    @property
    def effective_size(self) -> float:
        """Kish's effective sample size, (Σw)² / Σw²."""
        return self.weight_sum**2 / self.squared_weight_sum if self.squared_weight_sum else 0.0

    @property
    def negative_fraction(self) -> float:
        """The fraction of Σ|w| in negative weights, which equals the fraction of negative unweighted events."""
        return max(0.0, (1 - self.weight_sum / self.abs_weight_sum) / 2) if self.abs_weight_sum else 0.0


def compute_reduced_maximum(values: ArrayLike, weights: ArrayLike | None = None) -> float:
    """Return the smallest |value| above which the points carry at most 0.1% of Σ|weights|.

    `weights` defaults to `values`. For x_max the values are x = w/s and the weights are w.
    """
    statistics = WeightStatistics().add_batch(values, weights)
    if statistics.non_finite_count:
        raise SamplingError(
            f"{statistics.non_finite_count} of {statistics.trial_count} weights are NaN or infinite."
        )
    return statistics.maximum


def compute_gain_factor(
    *,
    t_exact: float,
    t_phase_space: float,
    t_surrogate: float,
    efficiency_full: float,
    efficiency_stage1: float,
    efficiency_stage2: float,
) -> float:
    """Return f_eff, the time per event with one stage divided by that with two stages (equation 13)."""
    one_stage_time = (t_exact + t_phase_space) / efficiency_full
    two_stage_time = ((t_surrogate + t_phase_space) / efficiency_stage1 + t_exact) / efficiency_stage2
    return one_stage_time / two_stage_time
