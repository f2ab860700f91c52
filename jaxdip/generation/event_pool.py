"""A pool of finished events on the device, which merges the blocks of all workers in the order of their times.

Events are packed and transposed, so that each is one row, whose first number is its time.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdip.generation.event_builder import Records
from jaxdip.generation.packing import Packed, unpack_leaves


class EventPool(NamedTuple):
    """Slots of events."""

    records: Packed
    times: Float[Any, " slots"]  # infinite where the slot is free
    order: Int[Any, " slots"]  # the slots by ascending time, as of the last insertion


@partial(jax.jit, static_argnames="slot_count")
def resize_pool(pool: EventPool, slot_count: int) -> EventPool:
    """Return `pool` with more free slots."""
    padding = 0, slot_count - len(pool.times)
    records = replace(pool.records, matrix=jnp.pad(pool.records.matrix, (padding, (0, 0))))
    return EventPool(
        records, jnp.pad(pool.times, padding, constant_values=jnp.inf), jnp.pad(pool.order, padding)
    )


@partial(jax.jit, static_argnames="slot_count")
def create_pool(records: Packed, slot_count: int) -> EventPool:
    """Return an empty pool for events like `records`."""
    empty = EventPool(replace(records, matrix=records.matrix[:0]), jnp.zeros(0), jnp.zeros(0, jnp.int32))
    return resize_pool(empty, slot_count)


@partial(jax.jit, donate_argnames="pool")
def insert_events(
    pool: EventPool, records: Packed, count: Any, completed_time: Any
) -> tuple[EventPool, Array]:
    """Add the first `count` of `records`, for which the pool must have free slots.

    Return the pool, and the number of its events up to `completed_time`.
    """
    slot_count, size = len(pool.times), len(records.matrix)
    (free_slots,) = jnp.nonzero(jnp.isinf(pool.times), size=size)
    slots = jnp.where(jnp.arange(size) < count, free_slots, slot_count)
    matrix = pool.records.matrix.at[slots].set(records.matrix, mode="drop")
    times = pool.times.at[slots].set(records.matrix[:, 0], mode="drop")
    # The bits of a positive float sort as the float does, and integers are sorted faster.
    order = jnp.argsort(jax.lax.bitcast_convert_type(times, jnp.int64), stable=False, dtype=jnp.int32)
    return EventPool(replace(records, matrix=matrix), times, order), jnp.sum(times <= completed_time)


@partial(jax.jit, static_argnames="size", donate_argnames="pool")
def take_events(pool: EventPool, start: Any, count: Any, size: int) -> tuple[EventPool, Records]:
    """Remove the `count` events that follow the first `start` in `pool.order`, and return them padded to `size`."""
    slots = pool.order.at[start + jnp.arange(size)].get(mode="clip")
    rows = jax.lax.optimization_barrier(pool.records.matrix.at[slots].get(mode="promise_in_bounds"))
    freed = jnp.where(jnp.arange(size) < count, slots, len(pool.order))
    taken = unpack_leaves(replace(pool.records, matrix=rows), is_transposed=True)
    return pool._replace(times=pool.times.at[freed].set(jnp.inf, mode="drop")), taken
