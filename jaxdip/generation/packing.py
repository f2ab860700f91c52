"""Many arrays of one batch as a single matrix, so that copying points takes one operation instead of one for each."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """The leaves of a pytree as rows of one float64 matrix, which holds their integers and booleans exactly."""

    matrix: Array  # [rows, n], or its transpose if the points are copied one by one
    structure: Any = field(metadata={"static": True})
    leaf_types: tuple[tuple[tuple[int, ...], Any], ...] = field(metadata={"static": True})  # for one point


def pack_leaves(tree: Any) -> Packed:
    """Pack a pytree of arrays whose last axis runs over the points."""
    leaves, structure = jax.tree.flatten(tree)
    rows = [leaf.reshape(math.prod(leaf.shape[:-1]), leaf.shape[-1]).astype(float) for leaf in leaves]
    return Packed(jnp.concatenate(rows), structure, tuple((leaf.shape[:-1], leaf.dtype) for leaf in leaves))


def unpack_leaves(packed: Packed, *, is_transposed: bool = False) -> Any:
    """Invert `pack_leaves`. If the matrix `is_transposed`, the points are on the first axis of every array."""
    ends = list(itertools.accumulate(math.prod(shape) for shape, _ in packed.leaf_types))
    parts, point_count = (
        jnp.split(packed.matrix, ends[:-1], int(is_transposed)),
        packed.matrix.shape[not is_transposed],
    )
    leaves = (
        part.reshape((point_count, *shape) if is_transposed else (*shape, point_count)).astype(dtype)
        for part, (shape, dtype) in zip(parts, packed.leaf_types, strict=True)
    )
    return jax.tree.unflatten(packed.structure, leaves)
