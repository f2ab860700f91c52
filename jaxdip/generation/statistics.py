"""The sums of a run's weights, and the counts of its trials up to the last event."""

import math
from collections.abc import Sequence

import numpy as np

from jaxdip.generation.step import COUNT_NAMES
from jaxdip.generation.work_units import Plan
from jaxdip.integrands.evaluator import get_trial_batch_size


class RunStatistics:
    """Accumulates the chunks of a run.

    Attributes:
        event_count: the number of events so far.
        weight_sums: in units of the unit weight: Σw, Σw² and Σ|w|, then Σ|w| of the overweights of either stage, of
            stage 1 and of stage 2.
    """

    def __init__(self) -> None:
        self.event_count, self.weight_sums, self._last_time = 0, np.zeros(6), 0.0
        # For each unit that ends after the last event: its start and end time, then its counts that are not events.
        self._open_units = np.zeros((0, 7))
        self._closed_counts = np.zeros(5)

    def add_events(self, weights: np.ndarray, factors: np.ndarray, last_time: float) -> None:
        """Add events, with their `weights` in units of the unit weight and their `Records.factors`."""
        abs_weights = np.abs(weights)
        overweights = np.flatnonzero(abs_weights != 1)
        is_overweight = np.abs(factors[overweights]).T > 1
        self.weight_sums += (
            weights.sum(),
            np.square(weights).sum(),
            abs_weights.sum(),
            *(abs_weights[overweights[mask]].sum() for mask in (is_overweight.any(0), *is_overweight)),
        )
        self.event_count, self._last_time = self.event_count + len(weights), last_time
        is_closed = self._open_units[:, 1] <= last_time
        self._closed_counts += self._open_units[is_closed, 2:].sum(0)
        self._open_units = self._open_units[~is_closed]

    def add_blocks(self, blocks: Sequence[tuple[Plan, np.ndarray]]) -> None:
        """Add finished blocks, before any of their events."""
        for plan, unit_counts in blocks:
            units, counts = plan.units, dict(zip(COUNT_NAMES, unit_counts.T, strict=True))
            survivors = np.where(units.has_surrogate, counts["survivors"], counts["events"])
            totals = (
                units.batch_count * get_trial_batch_size(),
                counts["passed"],
                counts["survivors"],
                survivors,
            )
            rows = [
                units.start_time,
                units.end_time,
                *(each - counts["events"] for each in totals),
                counts["non_finite"],
            ]
            self._open_units = np.concatenate([self._open_units, np.transpose(rows)[: plan.unit_count]])

    def compute_counts(self) -> dict[str, int]:
        """Return the counts up to the last event. A rejected trial has no time, so it counts with its probability."""
        start, end = self._open_units[:, :2].T
        fractions = np.clip((self._last_time - start) / (end - start), 0, 1)
        *rejected, non_finite = (self._closed_counts + fractions @ self._open_units[:, 2:]).tolist()
        names = "trials", "passed", "exact_evaluations", "survivors"
        counts = {name: self.event_count + round(each) for name, each in zip(names, rejected, strict=True)}
        return counts | {"non_finite": math.ceil(non_finite)}
