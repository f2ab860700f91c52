"""The interface of a sampler on the unit hypercube, and helpers that all samplers use."""

from typing import NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray


class Draw(NamedTuple):
    """A batch of points. mean(f(u, index) / density) estimates the integral of f, summed over the index."""

    u: Float[Array, "dim n"]  # strictly inside (0, 1)
    index: Int[Array, " n"]  # type: ignore[assignment]  # a discrete choice, such as a phase-space channel
    density: Float[Array, " n"]  # the joint density of u and the index


@runtime_checkable
class Sampler(Protocol):
    """A distribution of points in the unit hypercube and of a discrete index, with their joint density.

    For the keyword `sampler` of `prepare` and `generate`, it may be a plain object, a pytree, a Flax NNX module or a
    bound Linen module, whose methods work under `jax.jit`. The index is the phase-space channel. With `indices` = 1,
    the generator draws the channel itself. A sampler whose density does not match its points is refused.

    With an attribute `training_steps`, set-up first trains a copy of it, by default by maximum likelihood.
    docs/tutorials/prototyping.md describes the training. `unweight` and `integrate` need a pytree.

    Example:
        >>> isinstance(jaxdip.Vegas.uniform(2), jaxdip.Sampler)
        True
    """

    @property
    def dim(self) -> int:
        """The number of continuous coordinates."""

    @property
    def indices(self) -> int:
        """The number of values of the discrete index, including any padding."""

    def sample(self, key: PRNGKeyArray, n: int) -> Draw:
        """Return the tuple (u [dim, n], index [n], density [n]) of n points, distributed with that density."""

    def density(self, u: Float[Array, "dim n"], index: Int[Array, " n"]) -> Float[Array, " n"]:
        """Return the joint density of the points `u` and their `index`."""


def clip_to_interior(u: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Move coordinates that were rounded to 0 or 1 just inside the open unit interval."""
    epsilon = jnp.finfo(u.dtype).epsneg
    return jnp.clip(u, epsilon**2, 1 - epsilon)


def choose_index(probabilities: Float[Array, " indices"], r: Float[Array, " n"]) -> Int[Array, " n"]:
    """Map uniform random numbers `r` to indices. An index of zero probability is never returned."""
    if probabilities.shape[0] == 1:
        return jnp.zeros(r.shape, jnp.int32)
    # The search runs over active indices only, so that rounding in the cumulative sum cannot select padding.
    active_indices = jnp.nonzero(probabilities, size=probabilities.shape[0])[0].astype(jnp.int32)
    position = jnp.searchsorted(jnp.cumsum(probabilities[active_indices]), r, method="scan_unrolled")
    return active_indices.at[position].get(mode="clip")


def multiply_rows(factors: Float[Array, "dim n"]) -> Float[Array, " n"]:
    """Return the product over the first axis. It is unrolled, since XLA's reduction over that axis is slow on a CPU."""
    result = factors[0]
    for factor in factors[1:]:
        result = result * factor
    return result
