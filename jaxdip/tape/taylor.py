"""Second-order Taylor expansion of a tape whose inputs depend on a few variables.

A monomial is a pair (i, j) with i <= j, in which 0 stands for the number 1 and k for the k-th variable. The expanded
tape has one row for each non-zero Taylor coefficient of each row, so a variable costs only the rows that depend on it.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxdip.tape.ir import ZERO, RowArray, SymbolicArray, Tape, Terms, concatenate_terms, prune_tape

NO_MONOMIAL = -1


def list_monomials(variable_count: int) -> Int[np.ndarray, "2 monomials"]:
    """Return the pairs (i, j). The constant has index 0, and the k-th variable has index k."""
    return np.array(np.triu_indices(variable_count + 1))


def multiply_monomials(left: RowArray, right: RowArray, variable_count: int) -> RowArray:
    """Return the index of each product of two monomials, or NO_MONOMIAL if its degree exceeds 2."""
    low, high = np.minimum(left, right), np.maximum(left, right)
    index = low * (2 * variable_count + 1 - low) // 2 + high
    return np.where((low == 0) | (high <= variable_count), index, NO_MONOMIAL)


def _split_levels(tape: Tape) -> list[Terms]:
    """Return the terms of each depth, in ascending order of depth."""
    depth = tape.depth[tape.terms.target]
    return [tape.terms.take(depth == level) for level in np.unique(depth)]


def compute_degrees(tape: Tape, input_degrees: Float[np.ndarray, " inputs"]) -> np.ndarray:
    """Return each output's polynomial degree. The degree is -inf for zero, and inf for a non-polynomial function."""
    degrees = np.pad(input_degrees, (0, tape.depth.size - tape.input_count), constant_values=-np.inf)
    degrees[ZERO] = -np.inf
    for target, left, right, _ in _split_levels(tape):
        is_non_zero = np.minimum(degrees[left], degrees[right]) > -np.inf
        np.maximum.at(degrees, target[is_non_zero], degrees[left[is_non_zero]] + degrees[right[is_non_zero]])
    return degrees[tape.outputs.row]


def _expand_ranges(counts: RowArray) -> tuple[RowArray, RowArray]:
    """Return all pairs (index, offset) with 0 <= offset < counts[index]."""
    index = np.repeat(np.arange(counts.size), counts)
    return index, np.arange(index.size) - (np.cumsum(counts) - counts)[index]


def expand_tape(
    tape: Tape, has_coefficient: Bool[np.ndarray, "inputs monomials"], variable_count: int
) -> tuple[Tape, Int[np.ndarray, "2 entries"]]:
    """Return the tape of the outputs' Taylor coefficients, and the (output index, monomial) of each of its outputs.

    The output index refers to the first axis of `tape.outputs`. Entries that are zero are omitted. The new inputs are
    the old ones at the origin, followed by the coefficients in the order of `np.nonzero(has_coefficient[:, 1:])`.
    """
    monomial_count = has_coefficient.shape[1]
    rows, monomials = np.nonzero(has_coefficient & (np.arange(tape.input_count) != ZERO)[:, None])
    input_count = tape.input_count + np.count_nonzero(monomials)
    # The coefficients of an old row are `counts[row]` consecutive entries of `monomials` and of `new_rows`.
    new_rows = np.where(monomials == 0, rows, tape.input_count - 1 + np.cumsum(monomials != 0))
    counts = np.bincount(rows, minlength=tape.depth.size)
    starts = np.cumsum(counts) - counts
    depth, parts = np.zeros(input_count, np.int32), [tape.terms.take(slice(0))]
    for target, left, right, factor in _split_levels(tape):
        term, offset = _expand_ranges(counts[left] * counts[right])
        left_offset, right_offset = np.divmod(offset, counts[right[term]])
        first, second = starts[left[term]] + left_offset, starts[right[term]] + right_offset
        product = multiply_monomials(monomials[first], monomials[second], variable_count)
        is_kept = product != NO_MONOMIAL
        keys = target[term].astype(np.int64) * monomial_count + product
        keys, key_index = np.unique(keys[is_kept], return_inverse=True)
        operands = Terms(term, new_rows[first], new_rows[second], factor[term]).take(is_kept)
        parts.append(
            operands._replace(target=depth.size + key_index).take(np.argsort(key_index, stable=True))
        )

        rows, first_keys, key_counts = np.unique(
            keys // monomial_count, return_index=True, return_counts=True
        )
        starts[rows], counts[rows] = monomials.size + first_keys, key_counts
        monomials = np.append(monomials, keys % monomial_count)
        new_rows = np.append(new_rows, depth.size + np.arange(keys.size))
        depth = np.append(depth, tape.depth[keys // monomial_count])

    old = tape.outputs.reshape(len(tape.outputs.row), -1)
    position, offset = _expand_ranges(counts[old.row.ravel()])
    index, column = np.divmod(position, old.row.shape[1])
    source = starts[old.row[index, column]] + offset
    entries, entry = np.unique([index, monomials[source]], axis=1, return_inverse=True)
    shape = entries.shape[1], old.row.shape[1]
    outputs = SymbolicArray(np.full(shape, ZERO), np.zeros(shape))
    outputs.row[entry, column], outputs.scale[entry, column] = new_rows[source], old.scale[index, column]
    outputs = outputs.reshape(shape[0], *tape.outputs.row.shape[1:])
    return prune_tape(Tape(int(input_count), concatenate_terms(parts), depth, outputs)), entries
