"""Channels as rows of tables, so that one compiled program evaluates every channel of every subprocess."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

type Table = np.ndarray | Array


class Partition(NamedTuple):
    """A partition of unity: each topology's fraction is its product of factors, divided by the sum of all products.

    The first topologies are the channels. The others are their images under permutations of identical particles, and
    are never sampled.

    Attributes:
        factors: the 1-based indices of each topology's factors, padded with 0.
        prior: a constant that multiplies each product. It is zero for padding rows.
        images: the number of topologies that each channel represents. It is zero for padding rows.
    """

    factors: Int[Table, "topologies max_factors"]
    prior: Float[Table, " topologies"]
    images: Float[Table, " channels"]

    @property
    def is_trivial(self) -> bool:
        return len(self.prior) == 1

    def compute_fraction(
        self, factors: Float[Array, "factors n"], index: Int[Array, " n"]
    ) -> Float[Array, " n"]:
        """Return the fraction of the channel `index` at each point, multiplied by its number of images."""
        rows = jax.lax.optimization_barrier(jnp.concatenate([jnp.ones_like(factors[:1]), factors]))
        terms = reduce(
            jnp.multiply,
            (rows.at[factor_indices].get(mode="promise_in_bounds") for factor_indices in self.factors.T),
        )
        terms = jax.lax.optimization_barrier(terms)
        channel_term = jnp.take_along_axis(terms, index[None], axis=0, mode="promise_in_bounds")[0]
        scale = self.images * self.prior[: len(self.images)]
        return gather_rows(scale, index) * channel_term / (self.prior @ terms)


def gather_rows(table: Table, index: Int[Array, " n"]) -> Array:
    """Return row `index` of `table` for each point, with the shape `[*row, n]`."""
    rows = jnp.moveaxis(jnp.asarray(table), 0, -1)
    if rows.shape[-1] == 1:
        return jnp.broadcast_to(rows, (*rows.shape[:-1], len(index)))
    return rows.at[..., index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def select_per_point(values: Sequence[Array] | Array, row_indices: Int[Array, "*rows n"]) -> Array:
    """Return `values[row_indices]` for each point. For a few values, `where` is faster than a gather."""
    chosen = jnp.broadcast_to(values[0], row_indices.shape)
    for k in range(1, len(values)):
        chosen = jnp.where(row_indices == k, jnp.broadcast_to(values[k], row_indices.shape), chosen)
    return chosen


def unpack_mask(mask: Int[Array, " n"], size: int) -> Array:
    """Return the lowest `size` bits of each point's mask, as booleans `[size, n]`."""
    return (mask[None] >> jnp.arange(size, dtype=mask.dtype)[:, None]) & 1 == 1


def sum_masked(mask: Table, values: Sequence[Any] | Array) -> Array:
    """Return the sum of the `values` whose bit is set in `mask`. Each value broadcasts against the mask."""
    terms = []
    for bit in range(len(values)):
        value = jnp.asarray(values[bit])
        value = jnp.expand_dims(value, range(mask.ndim - value.ndim))
        terms.append(jnp.where((mask >> bit) & 1 == 1, value, 0.0))
    return reduce(jnp.add, terms)


def pad_tables[Tree](trees: Sequence[Tree]) -> list[Tree]:
    """Pad pytrees of tables to common shapes. Padding repeats the last row, and is zero in a partition."""

    def pad_to_common_shape(mode: Any, *tables: np.ndarray) -> list[np.ndarray]:
        shape = np.max([table.shape for table in tables], axis=0)
        return [np.pad(table, [(0, n) for n in shape - table.shape], mode) for table in tables]

    def pad_leaves(*leaves: Any) -> list[Any]:
        if isinstance(leaves[0], Partition):
            fields = [pad_to_common_shape("constant", *tables) for tables in zip(*leaves, strict=True)]
            return [Partition(*tables) for tables in zip(*fields, strict=True)]
        return pad_to_common_shape("edge", *leaves)

    flat = [jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, Partition)) for tree in trees]
    columns = [pad_leaves(*leaves) for leaves in zip(*(leaves for leaves, _ in flat), strict=True)]
    return [
        jax.tree.unflatten(structure, [each[k] for each in columns]) for k, (_, structure) in enumerate(flat)
    ]
