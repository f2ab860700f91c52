"""The host's loop: it submits the plans of a run to the workers, and takes their events from the pool in order."""

import math
import threading
from collections.abc import Generator as Stream
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdip.control_flow import stack_trees
from jaxdip.generation import event_pool, step
from jaxdip.generation.event_builder import EventBuilder, Records
from jaxdip.generation.stages import Sizes, StageTables, list_stage_entries
from jaxdip.generation.step import Block, Capacity, StepInputs
from jaxdip.generation.work_units import Plan, Planner, get_block_capacity
from jaxdip.integrands.evaluator import SubprocessEvaluator, get_trial_batch_size
from jaxdip.tape.scheduler import round_up_to_power_of_two
from jaxdip.workers import is_cpu_backend, map_ordered

# On a CPU, a shorter run would not regain the time of compiling the whole step. It runs the kernels of set-up instead.
MIN_COMPILED_EVENTS = 1_000_000
# Above this number of products on all tapes, a CPU also runs those kernels, since the whole step would copy the tapes.
_MAX_COMPILED_PRODUCTS = 5_000_000
_MAX_CHUNK_SECONDS = 0.5  # the estimated time after which a chunk is yielded although it is not full


class Chunk(NamedTuple):
    """Consecutive events of the stream."""

    records: Records  # on the device, and padded to the chunk size
    event_count: int
    blocks: list[tuple[Plan, np.ndarray]]  # those finished since the last chunk, with their counts


def should_compile_step(evaluators: Sequence[SubprocessEvaluator], event_count: int | float) -> bool:
    """Whether a run of `event_count` events uses the step as one program, instead of kernel by kernel."""
    if not all(each.is_traceable for each in evaluators):
        return False
    product_count = sum(each.tape_amplitude.operation_counts[0] for each in evaluators)
    return not is_cpu_backend() or (
        event_count >= MIN_COMPILED_EVENTS and product_count < _MAX_COMPILED_PRODUCTS
    )


class BlockGenerator:
    """Runs the generation step on the default device of the calling thread."""

    def __init__(
        self, evaluators: Sequence[SubprocessEvaluator], builder: EventBuilder, event_count: int | float
    ) -> None:
        self._evaluators, self._builder = evaluators, builder
        self._is_compiled = should_compile_step(evaluators, event_count)
        self._inputs: dict[Any, StepInputs] = {}
        self._lock = threading.Lock()
        self._capacity = Capacity(get_block_capacity())

    def _build_inputs(self) -> StepInputs:
        evaluators, tables = self._evaluators, list_stage_entries(self._evaluators)
        if self._is_compiled:
            tables = jax.device_put(StageTables(*map(stack_trees, tables)))
        sizes = Sizes(
            get_trial_batch_size(),
            max(each.survivor_batch_size for each in evaluators),
            max(each.sampler.dim for each in evaluators),
            max(len(each.amplitude.subprocess.pdg) for each in evaluators),
            any(each.assignments is not None for each in evaluators),
            any(each.helicity_sampler for each in evaluators),
        )
        mixes_powers = np.array(
            [each.tape_amplitude.mixes_alpha_s_powers and not each.external for each in evaluators]
        )
        needs_ratios = self._builder.variations and mixes_powers.any()
        parameters, builder = jax.device_put((evaluators[0].parameters, self._builder))
        return StepInputs(tables, parameters, builder, sizes, mixes_powers if needs_ratios else None)

    def __call__(self, plan: Plan) -> tuple[Plan, Block]:
        """Return `plan` with its block, whose counts are on the host."""
        with self._lock:
            if (device := jax.config.jax_default_device or jax.local_devices()[0]) not in self._inputs:
                self._inputs[device] = self._build_inputs()
        generate_block = step.generate_compiled_block if self._is_compiled else step.generate_block
        while True:
            capacity = self._capacity
            records, counts = generate_block(self._inputs[device], plan, capacity)
            counts = np.asarray(counts)
            if counts[:, -1].sum() <= capacity:
                return plan, Block(records, counts)
            # The calibration underestimated an efficiency. The repeated block has the same events, and drops none.
            self._capacity = Capacity(round_up_to_power_of_two(counts[:, -1].sum()))


def iter_chunks(
    planner: Planner,
    generate_block: BlockGenerator,
    event_count: int | float,
    chunk_size: int,
    worker_count: int,
    *,
    allow_short_chunks: bool,
) -> Stream[Chunk]:
    """Yield exactly `event_count` events, which may be infinite, in time order.

    Each chunk but the last has `chunk_size` events. With `allow_short_chunks`, a slow process yields smaller ones, so
    that the caller can report progress and stop in time.
    """
    pool: Any = None
    step_size = get_block_capacity() // 2  # rounding lets similar runs share compiled programs
    slot_count = step_size * (2 + math.ceil((chunk_size + planner.estimate_pending_events()) / step_size))
    pooled_count, ready_count, seconds, blocks = 0, 0, 0.0, []

    def iter_blocks() -> Stream[tuple[Plan, Block]]:
        """Plan only as far as needed, because the run would have to wait for any block that a worker has started."""
        while True:
            plans = planner.iter_plans(event_count - ready_count)
            yield from map_ordered(generate_block, plans, worker_count, 2 * worker_count)

    with closing(iter_blocks()) as results:
        for plan, (records, counts) in results:
            new_count = int(counts[:, -1].sum())
            pooled_count, seconds = pooled_count + new_count, seconds + plan.seconds
            blocks.append((plan, counts))
            pool = pool or event_pool.create_pool(records, slot_count)
            if pooled_count > len(pool.order):
                pool = event_pool.resize_pool(pool, round_up_to_power_of_two(pooled_count))
            pool, ready = event_pool.insert_events(pool, records, new_count, plan.completed_time)
            start, ready_count = 0, int(ready)
            while count := int(min(ready_count, chunk_size, event_count)):
                is_overdue = allow_short_chunks and seconds > _MAX_CHUNK_SECONDS
                if count < min(chunk_size, event_count) and not is_overdue:
                    break
                pool, taken = event_pool.take_events(pool, start, count, chunk_size)
                yield Chunk(taken, count, blocks)
                start, pooled_count, event_count = start + count, pooled_count - count, event_count - count
                ready_count, seconds, blocks = ready_count - count, 0.0, []
            if not event_count:
                return
