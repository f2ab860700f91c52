"""Adapt a user's sampler or surrogate to the pytrees that generation passes to its compiled programs.

Each method is traced once, with its arrays copied. Any kind of object therefore works, and changing it afterwards
cannot make the generator differ from its calibration.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxdip.errors import JaxdipError, SamplingError
from jaxdip.integrands.evaluator import get_trial_batch_size
from jaxdip.sampling.sampler import Draw, choose_index, clip_to_interior
from jaxdip.sampling.vegas import Vegas
from jaxdip.unweighting.random_numbers import sample_uniform

DEFENSIVE_PERIOD = 16  # one trial in this many comes from the generator's own grid


@contextmanager
def trace_user_code(description: str) -> Iterator[None]:
    """Use full float32 matrix products, and turn an exception into a SamplingError that names `description`."""
    try:
        with jax.default_matmul_precision("highest"):
            yield
    except JaxdipError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise SamplingError(
            f"{description} failed under jax.jit, with {type(error).__name__}: {reason}"
        ) from error


def _freeze_function(
    description: str, function: Callable[..., Any], *examples: Any
) -> Callable[..., list[Array]]:
    """Return a function that gives the leaves of `function`'s result, for arguments shaped like `examples`."""
    with trace_user_code(description):
        traced = jax.make_jaxpr(function)(*examples)
    constants = [each if isinstance(each, jax.Array) else np.array(each) for each in traced.consts]
    return lambda *arguments: jax.core.eval_jaxpr(traced.jaxpr, constants, *arguments)


def _convert_result(description: str, value: Any, shape: tuple[int, ...], dtype: Any = jnp.float64) -> Array:
    """Return `value` as `dtype`, or raise SamplingError unless it has `shape` and a matching kind of dtype."""
    array, kinds = jnp.asarray(value), "iu" if dtype is jnp.int32 else "iufV"  # V is bfloat16
    if array.shape != shape or array.dtype.kind not in kinds:
        raise SamplingError(
            f"{description} must be {'integers' if kinds == 'iu' else 'real numbers'} of shape {list(shape)} for "
            f"n = {shape[-1]}, not {array.dtype} of shape {list(array.shape)}."
        )
    return array.astype(dtype)


def _get_chunk_size() -> int:
    """Return the number of points in each call of a user's method."""
    return get_trial_batch_size() // DEFENSIVE_PERIOD


def _join_chunks(chunks: Array, point_count: int) -> Array:
    """Return the first `point_count` points of [chunks, ..., chunk size], with the points on the last axis."""
    return jnp.moveaxis(chunks, 0, -2).reshape(*chunks.shape[1:-1], -1)[..., :point_count]


def _map_chunks(function: Callable[..., list[Array]], *columns: Array) -> Array:
    """Apply a frozen function with one result to any number of points, which are on the last axis of `columns`."""
    point_count, size = columns[0].shape[-1], _get_chunk_size()

    def split_column(column: Array) -> Array:
        padded = jnp.pad(column, [(0, 0)] * (column.ndim - 1) + [(0, -point_count % size)], "edge")
        return jnp.moveaxis(padded.reshape(*column.shape[:-1], -1, size), -2, 0)

    values = jax.lax.map(lambda chunk: function(*chunk)[0], [split_column(each) for each in columns])
    return _join_chunks(values, point_count)


class FrozenSurrogate:
    """A user's surrogate `original`, for points of shape [*`point_shape`, n] whose legs it takes in `leg_order`."""

    def __init__(self, original: Any, point_shape: tuple[int, int], leg_order: tuple[int, ...]) -> None:
        def evaluate_chunk(points: Array) -> Array:
            return _convert_result(
                "The surrogate's values", original(points[np.array(leg_order)]), points.shape[-1:]
            )

        self.original = original
        self._evaluate = _freeze_function(
            "The surrogate", evaluate_chunk, np.ones((*point_shape, _get_chunk_size()))
        )

    def __call__(self, points: Array) -> Array:
        return _map_chunks(self._evaluate, points.astype(jnp.float64))


class FrozenSampler:
    """A user's sampler `original`, on a hypercube of dimension `dim`."""

    def __init__(self, original: Any, dim: int) -> None:
        self.original, self.indices, size = original, getattr(original, "indices", 1), _get_chunk_size()

        def sample_chunk(key: PRNGKeyArray) -> tuple[Array, ...]:
            u, index, density = original.sample(key, size)
            return (
                _convert_result("The sampler's points u", u, (dim, size)),
                jnp.zeros(size, jnp.int32)
                if self.indices == 1
                else _convert_result("The sampler's indices", index, (size,), jnp.int32),
                _convert_result("The sampler's densities", density, (size,)),
            )

        def evaluate_chunk(u: Array, index: Array) -> Array:
            index = jnp.zeros_like(index) if self.indices == 1 else index
            return _convert_result("The sampler's densities", original.density(u, index), (size,))

        self._sample = _freeze_function(
            "The sampler's sample(key, n), which must return (u, index, density),",
            sample_chunk,
            jax.random.key(0),
        )
        self._evaluate = _freeze_function(
            "The sampler's density(u, index)", evaluate_chunk, np.ones((dim, size)), np.zeros(size, np.int32)
        )

    def sample(self, key: PRNGKeyArray, n: int) -> Draw:
        keys = jax.random.split(key, -(-n // _get_chunk_size()))
        return Draw(*(_join_chunks(each, n) for each in jax.lax.map(self._sample, keys)))

    def density(self, u: Array, index: Array) -> Array:
        return _map_chunks(self._evaluate, u.astype(jnp.float64), index.astype(jnp.int32))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DefensiveSampler:
    """The mixture of a user's sampler (the proposal) with a trained grid.

    No weight exceeds `DEFENSIVE_PERIOD` times the grid's, so a gap in the proposal's support costs time and adds no
    bias. A proposal with one index gets its channels from the grid's probabilities.
    """

    base: Vegas
    proposal: FrozenSampler = field(metadata={"static": True})

    @property
    def dim(self) -> int:
        return self.base.dim

    @property
    def indices(self) -> int:
        return self.base.indices

    @property
    def original(self) -> Any:
        """The user's object, or its trained copy."""
        return self.proposal.original

    def _include_channel(self, density: Array, index: Array) -> Array:
        return density * self.base.probabilities[index] if self.proposal.indices == 1 else density

    def sample_proposal(self, key: PRNGKeyArray, n: int) -> tuple[Draw, Bool[Array, " n"]]:
        """Draw from the proposal alone, and return which points lie outside the hypercube or the active channels.

        The density is NaN where the proposal returned a NaN coordinate, an invalid index or an invalid density.
        """
        point_key, index_key = jax.random.split(key)
        u, index, density = self.proposal.sample(point_key, n)
        if self.proposal.indices == 1:
            index = choose_index(self.base.probabilities, sample_uniform(index_key, (n,)))
        channel = jnp.clip(index, 0, self.indices - 1)
        is_valid = (density > 0) & jnp.isfinite(density) & ~jnp.isnan(u).any(0) & (channel == index)
        is_outside = is_valid & (((u < 0) | (u > 1)).any(0) | (self.base.probabilities[channel] == 0))
        density = jnp.where(is_valid, self._include_channel(density, channel), jnp.nan)
        channel = jnp.where(is_outside, jnp.argmax(self.base.probabilities).astype(jnp.int32), channel)
        return Draw(jnp.where(is_valid & ~is_outside, clip_to_interior(u), 0.5), channel, density), is_outside

    def compute_proposal_density(self, u: Float[Any, "dim n"], index: Int[Any, " n"]) -> Float[Array, " n"]:
        """Return the joint density of the proposal alone, or NaN where that is negative or infinite."""
        density = self.proposal.density(jnp.asarray(u), jnp.asarray(index))
        return jnp.where(
            (density >= 0) & jnp.isfinite(density), self._include_channel(density, index), jnp.nan
        )

    def sample(self, key: PRNGKeyArray, n: int) -> Draw:
        """Draw n points. One outside the integrand's domain gets an infinite density, and so the weight 0."""
        (proposal_key, base_key, shift_key), base_count = jax.random.split(key, 3), -(-n // DEFENSIVE_PERIOD)
        proposed, is_outside = self.sample_proposal(proposal_key, (DEFENSIVE_PERIOD - 1) * base_count)
        density = _mix_densities(proposed.density, self.base.density(proposed.u, proposed.index))
        proposed = proposed._replace(density=jnp.where(is_outside, jnp.inf, density))
        u, index, base_density = self.base.sample(base_key, base_count)
        defensive = Draw(u, index, _mix_densities(self.compute_proposal_density(u, index), base_density))
        # The grid's points are evenly spaced with a random shift, so that each position has the mixture's distribution.
        shift = jax.random.randint(shift_key, (), 0, DEFENSIVE_PERIOD)

        def interleave_points(*parts: Array) -> Array:
            groups = jnp.concatenate([part.reshape(*part.shape[:-1], base_count, -1) for part in parts], -1)
            return jnp.roll(groups.reshape(*groups.shape[:-2], -1), shift, -1)[..., :n]

        return jax.tree.map(interleave_points, proposed, defensive)

    def density(self, u: Float[Any, "dim n"], index: Int[Any, " n"]) -> Float[Array, " n"]:
        """Return the joint density of the mixture."""
        return _mix_densities(self.compute_proposal_density(u, index), self.base.density(u, index))


def _mix_densities(proposal_density: Array, base_density: Array) -> Array:
    return proposal_density + (base_density - proposal_density) / DEFENSIVE_PERIOD
