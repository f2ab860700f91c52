"""The generation step: a pure function from the plan of a block to its finished events.

It is written with `control_flow`, so that it gives the same events as one compiled program, or kernel by kernel.
"""

import operator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxdip.amplitudes.bound import UNIFORM_COUNT
from jaxdip.compiling import compile_with_wide_vectors
from jaxdip.config.parameters import Parameters
from jaxdip.control_flow import (
    apply_to_entry,
    is_traced,
    prevent_hoisting,
    read_scalars,
    repeat_for,
    repeat_while,
    select_minimum,
)
from jaxdip.generation import stages
from jaxdip.generation.event_builder import AcceptedEvents, EventBuilder, build_records
from jaxdip.generation.packing import Packed, pack_leaves, unpack_leaves
from jaxdip.generation.stages import Sizes, StageTables
from jaxdip.generation.variations import compute_varied_couplings
from jaxdip.generation.work_units import MAX_UNIT_COUNT, Plan, WorkUnit
from jaxdip.random_keys import wrap_key_data
from jaxdip.unweighting.kernels import slice_buffer

COUNT_NAMES = ("passed", "survivors", "non_finite", "events")


@jax.tree_util.register_static
class Capacity(int):
    """The number of events that a block's buffers hold, as static data of a pytree."""


class StepInputs(NamedTuple):
    """Everything that the step reads besides its plan."""

    tables: StageTables
    parameters: Parameters
    builder: EventBuilder
    sizes: Sizes
    # None, unless the run has variations and some amplitudes mix powers of α_s.
    mixes_powers: Bool[Any, " subprocesses"] | None


class Block(NamedTuple):
    """The events of one plan, in no particular order. They are valid only if their number is within the capacity."""

    records: Packed  # transposed
    counts: Int[Any, "units 4"]  # for each unit, as in `COUNT_NAMES`


class _State(NamedTuple):
    """The buffers of a block, and the progress of one of its units."""

    survivors: Packed  # a queue, as is the next
    accepted: Packed
    records: Packed
    record_count: Any
    survivor_count: Any = 0
    accepted_count: Any = 0
    batch_index: Any = 0  # the number of trial batches so far
    round_index: Any = 0  # the number of survivor batches so far
    counts: tuple[Any, ...] = (0,) * len(COUNT_NAMES)


def _run_unit(inputs: StepInputs, unit: WorkUnit, key: Array, state: _State) -> _State:
    """Append the records of `unit`. Each stage runs until the next has a full batch, which it takes from the end."""
    tables, sizes, batch_size = inputs.tables, inputs.sizes, inputs.sizes.survivor_batch

    def has_trials(state: _State) -> Any:
        return state.batch_index < unit.batch_count

    def has_survivors(state: _State) -> Any:
        return has_trials(state) | (state.survivor_count > 0)

    def add_counts(state: _State, *counts: Any) -> tuple[Any, ...]:
        return tuple(map(operator.add, state.counts, counts))

    def run_stage1(state: _State) -> _State:
        parameters, own_unit = prevent_hoisting((inputs.parameters, unit), state.batch_index)
        queued = state.survivors, state.survivor_count
        queue, counts = stages.run_stage1(tables, parameters, sizes, own_unit, key, state.batch_index, queued)
        passed_count, survivor_count, non_finite_count = read_scalars(counts)
        return state._replace(
            survivors=queue,
            survivor_count=state.survivor_count + survivor_count,
            batch_index=state.batch_index + 1,
            counts=add_counts(state, passed_count, survivor_count, non_finite_count, 0),
        )

    def run_stage2(state: _State) -> _State:
        state = repeat_while(
            lambda each: has_trials(each) & (each.survivor_count < batch_size), run_stage1, state
        )
        count = select_minimum(state.survivor_count, batch_size)
        queued = state.survivors, state.survivor_count - count, count
        accepted, own_unit = (state.accepted, state.accepted_count), prevent_hoisting(unit, state.round_index)
        queue, counts = stages.run_stage2(tables, sizes, own_unit, key, state.round_index, queued, accepted)
        non_finite_count, event_count = read_scalars(counts)
        return state._replace(
            accepted=queue,
            survivor_count=state.survivor_count - count,
            accepted_count=state.accepted_count + event_count,
            round_index=state.round_index + 1,
            counts=add_counts(state, 0, 0, non_finite_count, event_count),
        )

    def build_batch(state: _State) -> _State:
        state = repeat_while(
            lambda each: has_survivors(each) & (each.accepted_count < batch_size), run_stage2, state
        )
        builder, index = prevent_hoisting((inputs.builder, unit.subprocess_index), state.round_index)
        count = select_minimum(state.accepted_count, batch_size)
        start = state.accepted_count - count
        ratios = _compute_coupling_ratios(inputs, index, state.accepted, start, count)
        arguments = builder, sizes, index, state.accepted, start, ratios
        records = _append_records(state.records, state.record_count, *arguments)
        return state._replace(records=records, record_count=state.record_count + count, accepted_count=start)

    return repeat_while(lambda each: has_survivors(each) | (each.accepted_count > 0), build_batch, state)


def _compute_coupling_ratios(
    inputs: StepInputs, index: Any, accepted: Packed, start: Any, count: Any
) -> Array | None:
    """Return |M|² at each varied α_s over the nominal one, beyond the overall power, for one batch of `accepted`."""
    if inputs.mixes_powers is None or inputs.builder.variations is None:
        return None
    events: AcceptedEvents = unpack_leaves(slice_buffer(accepted, start, inputs.sizes.survivor_batch))
    trial, draws = events.trial, stages.create_single_draw(events.states[2])
    ratios = jnp.concatenate(
        [trial.alpha_s_ratio[None], compute_varied_couplings(inputs.builder.variations, trial.mu_r)]
    )
    uniforms = jnp.full((UNIFORM_COUNT, len(events.time)), -1.0, float)

    def evaluate_row(row: Any, m2: Array) -> Array:
        points = stages.AmplitudeInputs(trial.momenta, trial.colours, ratios[row])
        values, _ = apply_to_entry(
            lambda amplitude: stages.evaluate_amplitude(amplitude, points, count, uniforms, draws),
            inputs.tables.amplitudes,
            index,
        )
        return m2.at[row].set(values)

    m2 = repeat_for(len(ratios) * inputs.mixes_powers[index], evaluate_row, jnp.ones(ratios.shape))
    return m2[1:] / m2[:1]


def _build_rows(
    builder: EventBuilder, sizes: Sizes, index: Any, accepted: Packed, start: Any, ratios: Any
) -> Packed:
    """Return the transposed records of one batch of `accepted`."""
    events = unpack_leaves(slice_buffer(accepted, start, sizes.survivor_batch))
    packed = pack_leaves(build_records(builder, index, events, ratios))
    # Rows whose length is a power of two would compete for the same cache lines in the transposition.
    padded = jax.lax.optimization_barrier(jnp.pad(packed.matrix, ((0, 0), (0, 8))))
    return replace(packed, matrix=padded[:, :-8].T)


@partial(jax.jit, donate_argnames="records")
def _append_records(records: Packed, offset: Any, *arguments: Any) -> Packed:
    rows = _build_rows(*arguments).matrix
    return replace(records, matrix=jax.lax.dynamic_update_slice_in_dim(records.matrix, rows, offset, 0))


@jax.jit
def _allocate_buffers(
    builder: EventBuilder, sizes: Sizes, capacity: Capacity
) -> tuple[Packed, Packed, Packed]:
    """Return the buffers of `_State`. The last is one batch longer than `capacity`, since batches are copied whole."""
    survivors, accepted = stages.allocate_queues(sizes)
    example = jax.eval_shape(_build_rows, builder, sizes, 0, accepted, 0, None)
    matrix = jnp.zeros((capacity + sizes.survivor_batch, example.matrix.shape[1]))
    return survivors, accepted, replace(example, matrix=matrix)


def generate_block(inputs: StepInputs, plan: Plan, capacity: Capacity) -> Block:
    """Run the units of `plan`, and return their events."""
    xp = jnp if is_traced(plan.unit_count) else np

    def run_unit(unit_index: Any, carry: tuple[tuple[Any, ...], Any]) -> tuple[tuple[Any, ...], Any]:
        buffers, counts = carry
        unit: WorkUnit = jax.tree.map(lambda column: read_scalars(column[unit_index]), plan.units)
        state = _run_unit(inputs, unit, wrap_key_data(xp.asarray(unit.key_data, np.uint32)), _State(*buffers))
        is_unit = xp.arange(MAX_UNIT_COUNT)[:, None] == unit_index
        return state[:4], xp.where(is_unit, xp.array([state.counts]), counts)

    buffers: tuple[Any, ...] = (*_allocate_buffers(inputs.builder, inputs.sizes, capacity), 0)
    counts = np.zeros((MAX_UNIT_COUNT, len(COUNT_NAMES)), int)
    (_, _, records, _), counts = repeat_for(plan.unit_count, run_unit, (buffers, counts))
    return Block(records, counts)


generate_compiled_block = compile_with_wide_vectors(generate_block)
