"""Device kernels for unweighting: accept-reject, and compaction of the accepted points.

`Points` is any pytree of arrays whose last axis runs over the points of a batch.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxdip.unweighting.random_numbers import sample_uniform

# On a CPU, compaction copies only as many chunks as the survivors fill. An accelerator copies the whole batch, because
# the host would have to read the number of chunks.
_CPU_CHUNK_SIZE = 128


def compute_acceptance_factors(
    key: PRNGKeyArray, values: Float[Array, " n"], maximum: ArrayLike
) -> Float[Array, " n"]:
    """Return the accept-reject factors: 0 where rejected, and else sign(value) max(1, |value| / maximum).

    The expectation of a factor is value / maximum for any `maximum`. NaN and infinite values are rejected, so the
    caller must count them.
    """
    ratio = jnp.abs(values).astype(jnp.float64) / maximum
    is_accepted = (ratio > sample_uniform(key, values.shape)) & jnp.isfinite(ratio)
    return jnp.where(is_accepted, jnp.sign(values) * jnp.maximum(1.0, ratio), 0.0)


def _find_selected(
    mask: Bool[Array, " n"], chunk_size: int
) -> tuple[Int[Array, "chunks chunk_size"], Int[Array, ""]]:
    """Return the ascending indices where `mask` is true, padded with n to whole chunks, and their count."""
    n, rank = len(mask), jnp.cumsum(mask, dtype=jnp.int32)
    indices = jnp.full(-(-n // chunk_size) * chunk_size, n, jnp.int32)
    destinations = jnp.where(mask, rank - 1, indices.size)
    indices = indices.at[destinations].set(jnp.arange(n, dtype=jnp.int32), mode="drop")
    return indices.reshape(-1, chunk_size), rank[-1]


def _count_chunks(selected_count: Array, indices: Int[Array, "chunks chunk_size"]) -> Array | int:
    """Return the number of chunks to process. It is static if there is only one."""
    return 1 if len(indices) == 1 else -(-selected_count // indices.shape[1])


def map_selected(
    function: Callable[[Array], Array], points: Array, mask: Bool[Array, " n"], chunk_size: int
) -> Float[Array, " n"]:
    """Return `function(points)` where `mask` is true and 0 elsewhere, at a cost proportional to the true count."""
    indices, selected_count = _find_selected(mask, chunk_size)

    def evaluate_chunk(step: Array, values: Array) -> Array:
        chunk = lax.optimization_barrier(jnp.take(points, indices[step], axis=-1, mode="clip"))
        return values.at[indices[step]].set(function(chunk), mode="drop")

    chunk_count = _count_chunks(selected_count, indices)
    return lax.fori_loop(0, chunk_count, evaluate_chunk, jnp.zeros(mask.shape))


@partial(jax.jit, donate_argnames="buffer")
def append_selected[Points](
    buffer: Points, count: int | Array, points: Points, mask: Array
) -> tuple[Points, Int[Array, ""]]:
    """Append the points where `mask` is non-zero, in order, after the first `count` entries of `buffer`.

    Return the buffer and its new count. The buffer must hold `count + len(mask)` entries, and those beyond the new
    count are unspecified. The cost is proportional to the number of selected points.
    """
    chunk_size = math.gcd(len(mask), _CPU_CHUNK_SIZE) if jax.default_backend() == "cpu" else len(mask)
    indices, selected_count = _find_selected(mask != 0, chunk_size)

    def append_chunk(step: Array, buffer: Points) -> Points:
        def copy_leaf(destination: Array, source: Array) -> Array:
            chunk = jnp.take(source, indices[step], axis=-1, mode="clip")
            return lax.dynamic_update_slice_in_dim(destination, chunk, count + step * chunk_size, axis=-1)

        return jax.tree.map(copy_leaf, buffer, points)

    chunk_count = _count_chunks(selected_count, indices)
    return lax.fori_loop(0, chunk_count, append_chunk, buffer), count + selected_count


@partial(jax.jit, static_argnames="extra_size")
def _allocate_buffer[Points](points: Points, extra_size: int) -> Points:
    """Return a buffer that is `extra_size` longer than `points`, padded with copies of the first point."""
    return jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf[..., :1], (*leaf.shape[:-1], extra_size + leaf.shape[-1])), points
    )


@partial(jax.jit, static_argnames="size")
def slice_buffer[Points](buffer: Points, start: int | Array, size: int) -> Points:
    """Return `size` points from the index `start`."""
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size, axis=-1), buffer)


@partial(jax.jit, donate_argnames="buffer")
def _write_prefix[Points](buffer: Points, prefix: Points) -> Points:
    return jax.tree.map(partial(lax.dynamic_update_slice_in_dim, start_index=0, axis=-1), buffer, prefix)


def compact_batches[Points](
    batches: Iterable[tuple[Points, Array]], batch_size: int
) -> Iterator[tuple[Points, int]]:
    """Regroup batches of (points, mask) into batches of `batch_size` selected points, and yield (points, count).

    Only the last batch has count < `batch_size`, and it is padded. The points stay on the device and none is
    dropped. Only their count is transferred to the host.
    """
    buffer, count = None, 0
    for points, mask in batches:
        if buffer is None:
            buffer = _allocate_buffer(points, 2 * batch_size)
        buffer, buffered_count = append_selected(buffer, count, points, mask)
        full_batch_count, count = divmod(int(buffered_count), batch_size)
        for index in range(full_batch_count):
            yield slice_buffer(buffer, index * batch_size, batch_size), batch_size
        if full_batch_count:
            buffer = _write_prefix(buffer, slice_buffer(buffer, full_batch_count * batch_size, batch_size))
    if buffer is not None:
        yield slice_buffer(buffer, 0, batch_size), count
