"""Plan the work of a run: units of trials of one subprocess, and the blocks of units that one call generates.

The trials of each subprocess form a Poisson process in a fictitious time, with rate weight_max · x_max. Its accepted
events then arrive at a rate equal to its true cross section, independent of the estimate from set-up, and all
subprocesses share one unit weight. Sorting by time makes every prefix of the stream an unbiased sample.

A work unit is a whole number of trial batches with its own random key, so the events do not depend on the number of
workers. A minor subprocess thus runs ahead in time, and rarely, instead of filling a part of a batch in each block.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt

from jaxdip.integrands.evaluator import SubprocessEvaluator, get_trial_batch_size
from jaxdip.random_keys import derive_key_data
from jaxdip.training import costs
from jaxdip.training.calibration import Calibration
from jaxdip.workers import get_process_index, is_cpu_backend

MAX_UNIT_COUNT = 64  # in one block
_MAX_SECONDS = 0.25  # the estimated time of a unit or a block
_MAX_FILL = 0.8  # the expected events of a unit or a block, over the capacity of the block
_MIN_SURVIVORS = 256  # of a unit that has grown to its full size; fewer would waste lanes of the tape


def get_block_capacity() -> int:
    """Return the number of events that the buffer of one block holds on this kind of device."""
    return 1 << 15 if is_cpu_backend() else 1 << 19


class WorkUnit(NamedTuple):
    """Consecutive trial batches of one subprocess. Units sort by `start_time`.

    In a `Plan`, each field is an array with one entry for each unit.
    """

    start_time: Float[Any, "*units"] | float  # the time of the first trial
    end_time: Float[Any, "*units"] | float  # the `start_time` of the subprocess's next unit
    subprocess_index: Int[Any, "*units"] | int
    batch_count: Int[Any, "*units"] | int
    key_data: UInt[Any, "*units 2"]
    weight_max: Float[Any, "*units"] | float
    x_max: Float[Any, "*units"] | float
    has_surrogate: Bool[Any, "*units"] | bool


class Plan(NamedTuple):
    """The work of one block."""

    units: WorkUnit  # padded to `MAX_UNIT_COUNT`
    unit_count: Any
    completed_time: Any  # no later block has an event before this time
    seconds: Any  # the estimated time of the block


class _BatchCost(NamedTuple):
    """The expected yield and time of one trial batch of a subprocess, and the most batches in one unit."""

    event_count: float
    seconds: float
    max_batch_count: int


def _estimate_batch_cost(
    evaluator: SubprocessEvaluator, calibration: Calibration, fraction: float
) -> _BatchCost:
    """Return the cost for a subprocess with this `fraction` of all events.

    A unit spans at most the time of one block, which bounds the pool, and fills at most a third of a block, so that
    blocks are almost full.
    """
    batch_size, max_events = get_trial_batch_size(), _MAX_FILL * get_block_capacity() * min(fraction, 1 / 3)
    survivor_count = calibration.efficiency_stage1 * batch_size
    event_count = survivor_count * calibration.efficiency_stage2
    if evaluator.surrogate is None:
        survivor_count = calibration.cut_efficiency * batch_size
    seconds = event_count * costs.estimate_event_seconds(
        evaluator, calibration.efficiency_stage1, calibration.efficiency_stage2
    )
    seconds /= 1 if is_cpu_backend() or not evaluator.is_traceable else costs.ACCELERATOR_SPEEDUP
    batch_count = min(max(max_events / event_count, _MIN_SURVIVORS / survivor_count), _MAX_SECONDS / seconds)
    return _BatchCost(event_count, seconds, max(math.floor(batch_count), 1))


class Planner:
    """The endless sequence of blocks for one seed. It differs between the processes of a distributed run."""

    def __init__(
        self, evaluators: Sequence[SubprocessEvaluator], calibrations: Sequence[Calibration], seed: int
    ) -> None:
        self._evaluators, self._calibrations, self._seed = evaluators, calibrations, seed
        self._event_rate = total = math.fsum(calibration.unit_weight for calibration in calibrations)
        self._costs = {
            index: _estimate_batch_cost(evaluator, calibration, calibration.unit_weight / total)
            for index, (evaluator, calibration) in enumerate(zip(evaluators, calibrations, strict=True))
            if calibration.unit_weight
        }
        self._units = heapq.merge(*map(self._iter_units, self._costs))
        self._next_unit = next(self._units)

    def estimate_pending_events(self) -> float:
        """Return about the most events that units can have generated beyond the completed time."""
        return sum(cost.event_count * cost.max_batch_count for cost in self._costs.values())

    def _iter_units(self, index: int) -> Iterator[WorkUnit]:
        """Yield one subprocess's units. The first are small, because a minor subprocess may need only one, or none."""
        calibration, has_surrogate = self._calibrations[index], self._evaluators[index].surrogate is not None
        maxima, counters = (calibration.weight_max, calibration.x_max), (get_process_index(), index)
        rng = np.random.default_rng(derive_key_data(self._seed, "unit times", *counters))
        start_time = rng.exponential() / math.prod(maxima)
        for unit_index in itertools.count():
            batch_count = min(2 ** min(unit_index // 2, 30), self._costs[index].max_batch_count)
            end_time = start_time + rng.gamma(batch_count * get_trial_batch_size()) / math.prod(maxima)
            key_data = derive_key_data(self._seed, "trials", *counters, unit_index)
            yield WorkUnit(start_time, end_time, index, batch_count, key_data, *maxima, has_surrogate)
            start_time = end_time

    def iter_plans(self, event_count: int | float) -> Iterator[Plan]:
        """Yield the next blocks, until they are likely to complete `event_count` more events, which may be infinite.

        The units are in the order of their start times. How they are divided into blocks does not affect the events.
        """
        end_time = self._next_unit.start_time + (event_count + 2 * math.sqrt(event_count)) / self._event_rate
        limits = MAX_UNIT_COUNT, _MAX_FILL * get_block_capacity(), _MAX_SECONDS
        while self._next_unit.start_time <= end_time:
            units, totals = list[WorkUnit](), np.zeros(3)
            while (unit := self._next_unit).start_time <= end_time:
                cost = self._costs[unit.subprocess_index]
                sizes = 1, unit.batch_count * cost.event_count, unit.batch_count * cost.seconds
                if units and np.any(totals + sizes > limits):
                    break
                units.append(unit)
                totals, self._next_unit = totals + sizes, next(self._units)
            padding = np.minimum(np.arange(MAX_UNIT_COUNT), len(units) - 1)
            columns = WorkUnit(*(np.array(column)[padding] for column in zip(*units, strict=True)))
            yield Plan(columns, len(units), unit.start_time, float(totals[2]))
