"""The bookkeeping that gives a subset of events, selected by a boolean mask, its own cross section.

The estimate is the run's cross section times the fraction of the summed weight that the masks accepted. Events are
identified by a hash of their momenta, so that a union of selections counts each tested event once: selections
from the same events add up, and selections from different events are pooled.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt64

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class SelectionEstimate(NamedTuple):
    """A selection's cross section, its standard error, and the factor that makes it the mean accepted weight."""

    cross_section: float
    error: float
    weight_factor: float


@dataclass(frozen=True, eq=False)
class Selection:
    """One entry for each event that the masks tested.

    Attributes:
        keys: the hash of the event's momenta.
        weights: its nominal weight.
        accepted: whether it passed all masks.
        multiplicities: how many times it counts. This is 1, except where a selection was sliced and then masked
            again: the events rejected earlier then count in proportion to the slice.
    """

    keys: UInt64[np.ndarray, " tested"]
    weights: Float[np.ndarray, " tested"]
    accepted: Bool[np.ndarray, " tested"]
    multiplicities: Float[np.ndarray, " tested"]

    @staticmethod
    def from_mask(
        momenta: Float[np.ndarray, "n legs 4"], weights: Float[np.ndarray, " n"], mask: Bool[np.ndarray, " n"]
    ) -> Selection:
        """Record the result of `mask` for events that no earlier mask has filtered."""
        keys = np.zeros(len(mask), np.uint64)
        leg_counts = np.count_nonzero(momenta[..., 0], axis=1)  # padding has zero energy
        last_legs = momenta[np.arange(len(mask))[:, None], leg_counts[:, None] + [[-2, -1]]]
        for component in np.ascontiguousarray(last_legs, float).view(np.uint64).reshape(len(mask), 8).T:
            keys = (keys ^ (keys >> np.uint64(32)) ^ component) * _HASH_MULTIPLIER
        return Selection(keys, np.array(weights, float), mask.copy(), np.ones(len(mask)))

    def apply_mask(self, tested: Selection) -> Selection:
        """Return the selection after one more mask, whose result on a sample of the accepted events is `tested`."""
        before, after = float(self.weights[self.accepted].sum()), float(tested.weights.sum())
        # Signed weights can sum to zero or change sign in a small sample; the event counts cannot.
        sample_fraction = after / before if after * before > 0 else len(tested.keys) / self.accepted.sum()
        rejected = ~self.accepted
        return Selection(
            np.concatenate([tested.keys, self.keys[rejected]]),
            np.concatenate([tested.weights, self.weights[rejected]]),
            np.concatenate([tested.accepted, self.accepted[rejected]]),
            np.concatenate([tested.multiplicities, sample_fraction * self.multiplicities[rejected]]),
        )

    def estimate_cross_section(self, run_cross_section: float, run_error: float) -> SelectionEstimate:
        """Return the estimate, whose error combines `run_error` with the binomial error of the weight fraction."""
        accepted_sum, total = (
            float(self.weights[self.accepted].sum()),
            float(self.multiplicities @ self.weights),
        )
        tested_count, accepted_count = float(self.multiplicities.sum()), int(self.accepted.sum())
        if total * run_cross_section > 0:
            normalisation, fraction = run_cross_section / total, accepted_sum / total
        else:
            # The signed weights of a small sample cancel, so the plain mean replaces the ratio.
            normalisation, fraction = 1 / tested_count, 0.0
        # An empty selection has the error of one event, not zero.
        residuals = self.accepted - fraction if accepted_count else 1 / math.sqrt(tested_count)
        variance = float(self.multiplicities @ (self.weights * residuals) ** 2)
        error = math.hypot(fraction * run_error, normalisation * math.sqrt(variance))
        return SelectionEstimate(normalisation * accepted_sum, error, normalisation * accepted_count)

    def compute_id(self) -> str:
        """Return a hash of the set of accepted events."""
        return hashlib.sha256(np.sort(self.keys[self.accepted]).astype("<u8").tobytes()).hexdigest()[:16]


def combine_selections(selections: Sequence[Selection]) -> Selection | None:
    """Return the union, in which an event is accepted if any selection accepts it; None if all events are."""
    distinct = list(dict.fromkeys(selections))
    if len(distinct) == 1:
        return distinct[0]
    keys, weights, accepted, multiplicities = (
        np.concatenate([getattr(selection, name) for selection in distinct])
        for name in ("keys", "weights", "accepted", "multiplicities")
    )
    unique_keys, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    union = np.bincount(inverse, accepted) > 0
    if union.all():
        return None
    return Selection(
        unique_keys, weights[first_indices], union, np.minimum(np.bincount(inverse, multiplicities), 1)
    )
