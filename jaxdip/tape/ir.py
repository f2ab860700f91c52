"""The tape: a straight-line program in which each real number is a sum of products of two earlier ones.

Each number is identified by a row index. A computation is traced once, symbolically and in NumPy. Zero terms are
dropped, and sums that are equal up to a constant factor share one row. For amplitudes, this common-subexpression
elimination finds the reflection identity of gluon currents, parity, and the chiral zeros of massless fermions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ZERO, ONE = 0, 1  # the indices of the two input rows that hold these constants
type RowArray = NDArray[Any]


class SymbolicArray(NamedTuple):
    """An array of symbolic real numbers: each is the constant `scale` times the tape's row `row`."""

    row: RowArray
    scale: NDArray[np.float64]

    def take(self, index: Any) -> SymbolicArray:
        return SymbolicArray(self.row[index], self.scale[index])

    def reshape(self, *shape: int) -> SymbolicArray:
        return SymbolicArray(self.row.reshape(shape), self.scale.reshape(shape))


class Terms(NamedTuple):
    """The products in `target += factor * left * right`."""

    target: RowArray
    left: RowArray
    right: RowArray
    factor: NDArray[np.float64]

    def take(self, index: Any) -> Terms:
        return Terms(*(column[index] for column in self))


class Tape(NamedTuple):
    """A straight-line program: row r is the sum of the terms whose target is r."""

    input_count: int  # the number of input rows, which come first
    terms: Terms  # sorted by target
    depth: RowArray  # of each row; the operands of a row have a smaller depth
    outputs: SymbolicArray


def concatenate_terms(parts: Sequence[Terms]) -> Terms:
    return Terms(*map(np.concatenate, zip(*parts, strict=True)))


def find_run_starts(*columns: RowArray) -> RowArray:
    """Return the index at which each run of consecutive equal entries of `columns` begins."""
    changes = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return np.flatnonzero(np.concatenate([[True], changes]))


def hash_uint64(bits: Any) -> Any:
    """Hash 64-bit words, in NumPy or JAX, with the finaliser of SplitMix64."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def _combine_like_terms(terms: Terms) -> tuple[Terms, NDArray[np.uint64]]:
    """Return the terms in canonical order with like terms added, and the hash of each term's pair of operands."""
    low, high = np.minimum(terms.left, terms.right), np.maximum(terms.left, terms.right)
    pair_hash = hash_uint64(high.astype(np.uint64) << 32 | low.astype(np.uint64))
    order = np.argsort(terms.target.astype(np.uint64) << 36 | pair_hash >> 28)
    terms, pair_hash = Terms(terms.target, high, low, terms.factor).take(order), pair_hash[order]
    starts = find_run_starts(terms.target, pair_hash)
    total = np.add.reduceat(terms.factor, starts)
    is_non_zero = np.abs(total) > 1e-12 * np.abs(terms.factor[starts])
    return terms.take(starts[is_non_zero])._replace(factor=total[is_non_zero]), pair_hash[starts[is_non_zero]]


class Recorder:
    """Assigns a row to each distinct sum of products, and builds the tape of the rows that the outputs depend on."""

    def __init__(self, input_count: int) -> None:
        self._input_count = self._row_count = input_count
        self._depth = np.zeros(2 * input_count, np.int32)
        self._row_by_hash: dict[int, int] = {}
        self._terms: list[Terms] = [Terms(*np.zeros((3, 0), np.int32), np.zeros(0))]  # type: ignore[call-arg]

    def record_sums(self, size: int, terms: Terms) -> SymbolicArray:
        """Record `size` sums and return them. The targets of `terms` are indices from 0 to `size` - 1."""
        result = SymbolicArray(np.zeros(size, np.int32), np.zeros(size))
        if terms.target.size:
            terms, pair_hash = _combine_like_terms(terms)
        if not terms.target.size:
            return result
        starts = find_run_starts(terms.target)
        term_counts = np.diff(starts, append=terms.target.size)
        leading_terms = terms.take(starts)
        ratio = terms.factor / np.repeat(leading_terms.factor, term_counts)
        # Sums are identified by a 64-bit hash. Among ten million sums, a collision has a probability of 3e-6.
        hashes = np.add.reduceat(hash_uint64(pair_hash + ratio.astype(np.float32).view(np.uint32)), starts)
        is_copy = (term_counts == 1) & (leading_terms.right == ONE)
        rows, row_by_hash, previous_row_count = leading_terms.left.copy(), self._row_by_hash, self._row_count
        rows[~is_copy] = [
            row_by_hash.setdefault(key, self._input_count + len(row_by_hash))
            for key in hashes[~is_copy].tolist()
        ]
        result.row[leading_terms.target], result.scale[leading_terms.target] = rows, leading_terms.factor

        self._row_count = self._input_count + len(row_by_hash)
        if self._row_count > self._depth.size:
            self._depth = np.pad(self._depth, (0, self._row_count))
        is_new = rows > np.maximum.accumulate(np.concatenate([[previous_row_count - 1], rows[:-1]]))
        depth = np.maximum(self._depth[terms.left], self._depth[terms.right])
        self._depth[rows[is_new]] = np.maximum.reduceat(depth, starts)[is_new] + 1
        self._terms.append(
            terms._replace(target=np.repeat(rows, term_counts), factor=ratio).take(
                np.repeat(is_new, term_counts)
            )
        )
        return result

    def build_tape(self, outputs: SymbolicArray) -> Tape:
        return prune_tape(
            Tape(self._input_count, concatenate_terms(self._terms), self._depth[: self._row_count], outputs)
        )


def prune_tape(tape: Tape) -> Tape:
    """Return `tape` without the rows that no output depends on."""
    is_needed = np.zeros(tape.depth.size, bool)
    is_needed[: tape.input_count] = is_needed[tape.outputs.row] = True
    depth = tape.depth[tape.terms.target]
    for level in range(tape.depth.max(), 0, -1):
        term_indices = np.flatnonzero(depth == level)
        term_indices = term_indices[is_needed[tape.terms.target[term_indices]]]
        is_needed[tape.terms.left[term_indices]] = is_needed[tape.terms.right[term_indices]] = True
    new_index = (np.cumsum(is_needed) - 1).astype(np.int32)
    target, left, right, factor = tape.terms.take(is_needed[tape.terms.target])
    terms = Terms(new_index[target], new_index[left], new_index[right], factor)
    return Tape(
        tape.input_count, terms, tape.depth[is_needed], tape.outputs._replace(row=new_index[tape.outputs.row])
    )


def select_inputs(tape: Tape, old_rows: Sequence[int]) -> Tape:
    """Return `tape` with new input rows. New row k replaces `old_rows[k]`, or is unused if that is negative."""
    computed_depth, old = tape.depth[tape.input_count :], np.array(old_rows)
    new_rows = np.arange(tape.depth.size, dtype=np.int32) + np.int32(old.size - tape.input_count)
    new_rows[old[old >= 0]] = np.flatnonzero(old >= 0)
    target, left, right, factor = tape.terms
    terms = Terms(new_rows[target], new_rows[left], new_rows[right], factor)
    outputs = tape.outputs._replace(row=new_rows[tape.outputs.row])
    return Tape(old.size, terms, np.pad(computed_depth, (old.size, 0)), outputs)


def transpose_tape(tape: Tape) -> Tape:
    """Return the reverse-mode tape: it maps the inputs, followed by the output cotangents, to the input cotangents."""
    output_count, row_count = tape.outputs.row.size, tape.depth.size
    input_count = tape.input_count + output_count
    value_row = np.arange(row_count, dtype=np.int32)
    value_row[tape.input_count :] += output_count
    cotangent_row = np.arange(row_count, dtype=np.int32) + row_count + output_count
    target, left, right, factor = tape.terms
    flat_outputs = tape.outputs.reshape(-1)
    terms = concatenate_terms(
        [
            Terms(value_row[target], value_row[left], value_row[right], factor),
            Terms(cotangent_row[left], cotangent_row[target], value_row[right], factor),
            Terms(cotangent_row[right], cotangent_row[target], value_row[left], factor),
            Terms(
                cotangent_row[flat_outputs.row],
                np.arange(tape.input_count, input_count),
                np.full(output_count, ONE),
                flat_outputs.scale,
            ),
        ]
    )
    terms = terms.take(np.argsort(terms.target, kind="stable"))
    depth = np.concatenate(
        [np.zeros(output_count, np.int32), tape.depth, 2 * tape.depth.max() + 1 - tape.depth]
    )
    has_cotangent = np.isin(cotangent_row[: tape.input_count], terms.target) & (
        np.arange(tape.input_count) > ONE
    )
    outputs = SymbolicArray(
        np.where(has_cotangent, cotangent_row[: tape.input_count], ZERO), has_cotangent.astype(float)
    )
    return prune_tape(Tape(input_count, terms, depth, outputs))
