"""The compiled loop that runs programs, and the batch sizes of each kind of device.

The work array, of shape [rows, points], holds the value of every live row for one block of points.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxdip.tape.ir import Tape
from jaxdip.tape.scheduler import TERM_COUNTS, Program, round_up_to_power_of_two

# The rows of a large work array are short, so that it stays in the cache. Longer rows need fewer instructions.
_CPU_WORK_BYTES, _CPU_ROW_BYTES = 1 << 20, (256, 1024)
_MIN_LANE_COUNT = 32


class DeviceLayout(NamedTuple):
    """The sizes that suit one kind of device."""

    lane_count: int  # the number of rows in one instruction
    batch_size: int  # the number of points in one call


def get_layout() -> DeviceLayout:
    """Return the layout for JAX's default back end. An accelerator needs few, large instructions."""
    return DeviceLayout(8, 1024) if jax.default_backend() == "cpu" else DeviceLayout(1024, 32_768)


def choose_lane_count(tape: Tape) -> int:
    """Return the lanes for `tape`. On an accelerator, narrow layers get fewer, or most would be padding."""
    mean_layer_width = (tape.depth.size - tape.input_count) // max(int(tape.depth.max()), 1)
    return min(get_layout().lane_count, max(round_up_to_power_of_two(mean_layer_width // 2), _MIN_LANE_COUNT))


def _mask_rows(work: Array, rows: Any) -> Any:
    # The mask proves to XLA that the rows are in range, so it omits a clamp that would cost more than the product.
    return rows & (work.shape[0] - 1)


def _read_rows(work: Array, rows: Any) -> Array:
    return work.at[_mask_rows(work, rows)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _write_rows(work: Array, rows: Any, values: Array) -> Array:
    return work.at[_mask_rows(work, rows)].set(values, mode="promise_in_bounds", wrap_negative_indices=False)


def _run_instruction(program: Program, step: Array, work: Array) -> Array:
    def select_step(column: Any) -> Array:
        return lax.dynamic_index_in_dim(column, step, keepdims=False, allow_negative_indices=False)

    def sum_products(term_count: int) -> Array:
        _, base, left, right, factor = map(select_step, program.instructions)
        products = (
            factor[:, k, None] * _read_rows(work, left[:, k]) * _read_rows(work, right[:, k])
            for k in range(term_count)
        )
        return sum(products, _read_rows(work, base))

    if jax.default_backend() == "cpu":
        branches = [partial(sum_products, term_count) for term_count in TERM_COUNTS]
        values = lax.switch(select_step(program.term_count_index), branches)
    else:  # an accelerator would wait for the host to select the branch
        values = sum_products(TERM_COUNTS[-1])
    # The barrier orders all reads before the write, which XLA can then do in place.
    work, values = lax.optimization_barrier((work, values))
    return _write_rows(work, select_step(program.instructions.target), values)


def run_program(program: Program, work: Array, inputs: Array) -> tuple[Array, Array]:
    """Run `program` on one block of `inputs` [rows, points]. Return the work array, for reuse, and the outputs."""
    work = lax.dynamic_update_slice(work, inputs, (0, 0))
    work = lax.fori_loop(np.int32(0), program.length, partial(_run_instruction, program), work)
    return work, _read_rows(work, program.output_row) * program.output_scale[..., None]


def _allocate_work(programs: tuple[Program, ...], point_count: int) -> Array:
    """Return a work array for a block of up to `point_count` points, with enough rows for all `programs`."""
    row_count, dtype = max(len(program.work) for program in programs), programs[0].work.dtype
    if jax.default_backend() == "cpu":
        row_bytes = int(np.clip(_CPU_WORK_BYTES // row_count, *_CPU_ROW_BYTES))
    else:  # several workers share the device, so each work array takes at most 1/32 of its memory
        row_bytes = round_up_to_power_of_two(
            jax.local_devices()[0].memory_stats()["bytes_limit"] // (64 * row_count)
        )
    return jnp.zeros((row_count, min(row_bytes // dtype.itemsize, point_count)), dtype)


def map_blocks(
    body: Callable[[Array, Array], tuple[Array, Array]],
    programs: tuple[Program, ...],
    inputs: Float[Array, "rows n"],
    count: Array | int | None = None,
) -> Float[Array, "results n"]:
    """Apply `body(work, block) -> (work, results)`, which runs `programs`, to each block of points of `inputs`.

    If `count` is given, only the results of the first `count` points are defined.
    """
    point_count = inputs.shape[1]
    work = _allocate_work(programs, max(point_count, 1))
    block_size = work.shape[1]
    block_count = -(-point_count // block_size)
    padded = jnp.pad(inputs.astype(work.dtype), ((0, 0), (0, block_count * block_size - point_count)))
    blocks = lax.optimization_barrier(padded).reshape(-1, block_count, block_size)
    results = jnp.zeros((block_count, *jax.eval_shape(body, work, blocks[:, 0])[1].shape), work.dtype)

    def run_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        work, values = body(carry[0], blocks[:, index])
        return work, carry[1].at[index].set(values)

    used_block_count = block_count if count is None else -(-count // block_size)
    _, results = lax.fori_loop(0, used_block_count, run_block, (work, results))
    return results.swapaxes(0, 1).reshape(results.shape[1], -1)[:, :point_count].astype(inputs.dtype)
