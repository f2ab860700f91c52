"""Compile a tape to arrays of fixed-shape instructions, which reuse the rows of a small work array.

Instructions are data, padded to a few sizes, so that one compiled loop runs many tapes. An instruction computes
several rows of one depth, each in one lane:

    work[target] = work[base] + Σₖ factor[k] work[left[k]] work[right[k]]

A sum with more terms than an instruction holds continues in the next one, whose base is then its target.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxdip.tape.ir import ZERO, RowArray, Tape, Terms, find_run_starts

TERM_COUNTS = (2, 4, 6, 8)  # the numbers of terms that an instruction can sum
_MAX_TERM_COUNT = TERM_COUNTS[-1]


class Instructions(NamedTuple):
    """Instructions of one shape. `left`, `right` and `factor` have the axes [instruction, lane, term]."""

    target: Array | np.ndarray  # [instruction, lane]
    base: Array | np.ndarray  # [instruction, lane]
    left: Array | np.ndarray
    right: Array | np.ndarray
    factor: Array | np.ndarray


class Program(NamedTuple):
    """A scheduled tape."""

    length: Array | np.ndarray  # the number of instructions, without padding
    term_count_index: Array | np.ndarray  # of each instruction, into TERM_COUNTS
    instructions: Instructions
    output_row: Array | np.ndarray
    output_scale: Array | np.ndarray
    work: Array | np.ndarray  # [rows, 0]: carries the static row count, which is a power of two


def round_up_to_power_of_two(size: int | np.integer) -> int:
    """Return the smallest power of two that is at least `size`."""
    return 1 << max(int(size) - 1, 0).bit_length()


def _allocate_rows(tape: Tape) -> tuple[RowArray, int]:
    """Return the work-array index of each tape row, and the first unused index.

    An index is reused once the last reader of its row lies in an earlier layer.
    """
    last_read = tape.depth.copy()
    for operand in (tape.terms.left, tape.terms.right):
        np.maximum.at(last_read, operand, tape.depth[tape.terms.target])
    last_read[: tape.input_count] = last_read[tape.outputs.row] = tape.depth.max() + 1
    work_index = np.arange(tape.depth.size, dtype=np.int32)
    free, size = work_index[:0], tape.input_count
    for depth in range(1, tape.depth.max() + 1):
        layer = np.flatnonzero(tape.depth == depth)
        missing_count = max(layer.size - free.size, 0)
        free, size = np.concatenate([free, np.arange(size, size + missing_count)]), size + missing_count
        work_index[layer], free = free[: layer.size], free[layer.size :]
        free = np.sort(np.concatenate([free, work_index[last_read == depth]]))
    return work_index, size


class _Packing(NamedTuple):
    """The assignment of tape rows to lanes. A group is the set of rows that share their instructions."""

    rows: RowArray  # [group, lane]; -1 in an unused lane
    group: RowArray  # of each instruction
    first_term: RowArray  # of each instruction: the number of terms that the group has summed before it


def _pack_rows(
    rows: RowArray, depth: RowArray, term_counts: RowArray, lane_count: int, term_count: int
) -> _Packing:
    """Split each layer of `rows`, which are sorted by depth, into groups of `lane_count` consecutive rows."""
    layer_starts = find_run_starts(depth[rows])
    lane = (
        np.arange(rows.size) - np.repeat(layer_starts, np.diff(layer_starts, append=rows.size))
    ) % lane_count
    grouped = np.full((np.count_nonzero(lane == 0), lane_count), -1, np.int32)
    grouped[np.cumsum(lane == 0) - 1, lane] = rows
    # The caller sorts long sums first, so lane 0 determines the number of instructions.
    instruction_counts = -(-term_counts[grouped[:, 0]] // term_count)
    group = np.repeat(np.arange(len(grouped)), instruction_counts)
    first_instruction = np.cumsum(instruction_counts) - instruction_counts
    return _Packing(grouped, group, (np.arange(group.size) - first_instruction[group]) * term_count)


def _build_instructions(
    terms: Terms, term_counts: RowArray, work_index: RowArray, packing: _Packing, term_count: int, dtype: type
) -> Instructions:
    """Gather the operands of each instruction. Unused lanes and terms read the ZERO row, and target it."""
    rows = packing.rows[packing.group].clip(ZERO)
    position = (packing.first_term[:, None] + np.arange(term_count)).astype(np.int32)[:, None]
    is_used = position < term_counts[rows][..., None]
    term_index = ((np.cumsum(term_counts) - term_counts)[rows][..., None] + position)[is_used]
    left, right = np.zeros((2, *is_used.shape), np.int32)
    factor: RowArray = np.zeros(is_used.shape, dtype)
    left[is_used], right[is_used] = work_index[terms.left[term_index]], work_index[terms.right[term_index]]
    factor[is_used] = terms.factor[term_index]
    target = work_index[rows]
    return Instructions(target, np.where(packing.first_term[:, None] > 0, target, ZERO), left, right, factor)


def _pad_array(array: Any, shape: Sequence[int]) -> RowArray:
    widths = [(0, size - own_size) for size, own_size in zip(shape, array.shape, strict=True)]
    return np.pad(array, widths) if array.ndim else array


def schedule_tape(tape: Tape, lane_count: int, dtype: type) -> Program:
    """Return the program of `tape`, with `lane_count` rows of one depth and similar length per instruction."""
    work_index, scratch_row = _allocate_rows(tape)
    term_counts = np.bincount(tape.terms.target, minlength=tape.depth.size)
    even_counts, rows = (term_counts + 1) // 2 * 2, np.flatnonzero(term_counts)
    # The sort is stable, so neighbouring rows, which read the same operands, stay together.
    rows = rows[np.lexsort((-even_counts[rows], tape.depth[rows]))]
    packing = _pack_rows(rows, tape.depth, term_counts, lane_count, _MAX_TERM_COUNT)
    instructions = _build_instructions(tape.terms, term_counts, work_index, packing, _MAX_TERM_COUNT, dtype)
    instructions.target[packing.rows[packing.group] < 0] = scratch_row

    length = packing.group.size
    padded_length = max(round_up_to_power_of_two(length), 256)
    # Small tapes have one of two work sizes, so that they share compiled programs.
    row_count = 256 if scratch_row < 256 else max(round_up_to_power_of_two(scratch_row + 1), 1024)
    remaining_counts = even_counts[packing.rows[packing.group, 0]] - packing.first_term
    term_count_index = np.searchsorted(TERM_COUNTS, np.minimum(remaining_counts, _MAX_TERM_COUNT))
    return Program(
        np.array(length, np.int32),
        _pad_array(term_count_index.astype(np.int32), [padded_length]),
        Instructions(*(_pad_array(column, (padded_length, *column.shape[1:])) for column in instructions)),
        work_index[tape.outputs.row],
        tape.outputs.scale.astype(dtype),
        np.zeros((row_count, 0), dtype),
    )


def pad_programs(programs: Sequence[Program]) -> list[Program]:
    """Return `programs` padded to common shapes, so that they share one compiled loop."""
    shapes = jax.tree.map(lambda *arrays: np.max([array.shape for array in arrays], 0).tolist(), *programs)
    return [jax.tree.map(_pad_array, program, shapes) for program in programs]
