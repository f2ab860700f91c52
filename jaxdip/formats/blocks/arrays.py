"""The few array operations that NumPy and JAX do not spell alike."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, Shaped

Array = Any  # a NumPy array, or a JAX array or tracer


def get_namespace(*arrays: Array) -> Any:
    """Return `jax.numpy` if any of `arrays` is a JAX array, and else `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def prevent_fusion[Tree](arrays: Tree) -> Tree:
    """Return `arrays`, which XLA then computes once instead of once in each consumer."""
    return jax.lax.optimization_barrier(arrays) if get_namespace(*jax.tree.leaves(arrays)) is jnp else arrays


def scatter_rows(
    buffer: Shaped[Array, " size"],
    offsets: Int[Array, "n rows"],
    rows: Shaped[Array, "n rows width"],
    is_used: Bool[Array, "n rows"],
) -> Shaped[Array, " size"]:
    """Return `buffer` with each used row copied to its offset. Rows must not overlap. NumPy works in place."""
    if isinstance(buffer, np.ndarray):
        windows = np.lib.stride_tricks.sliding_window_view(buffer, rows.shape[-1], writeable=True)
        windows[offsets[is_used]] = rows[is_used]
        return buffer
    dimensions = jax.lax.ScatterDimensionNumbers((1,), (), (0,))
    indices = jnp.where(is_used, offsets, buffer.size).reshape(-1, 1)
    updates = prevent_fusion(rows.reshape(-1, rows.shape[-1]))
    return jax.lax.scatter(buffer, indices, updates, dimensions, unique_indices=True, mode="drop")
