"""Sums over batches with their Monte Carlo covariance, and the choice of a kernel bandwidth from those."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

# Two bandwidths agree if their estimates differ by less than this many errors of the difference.
_MAX_PULL = 4.0


class Moments(NamedTuple):
    """Monte Carlo sums, and for each entry the covariance between the rows. Autodiff treats that as a constant."""

    value: Float[Array, "rows *entries"]
    covariance: Float[Array, "rows rows *entries"]

    def get_row(self, row: int) -> tuple[Array, Array]:
        """Return the value and the standard error of one row."""
        return self.value[row], jnp.sqrt(jnp.maximum(self.covariance[row, row], 0))

    def drop_rows(self, count: int) -> "Moments":
        """Return the moments without their first `count` rows."""
        return Moments(self.value[count:], self.covariance[count:, count:])

    def transform_rows(self, function: Callable[[Array], Array]) -> "Moments":
        """Apply a function that mixes rows but not entries, and propagate the covariance to first order."""
        _, linear = jax.linearize(function, lax.stop_gradient(self.value))
        return Moments(function(self.value), jax.vmap(linear)(jax.vmap(linear, 1, 1)(self.covariance)))


def accumulate_batches(evaluate_batch: Callable[[Array], Array], batch_counts: np.ndarray) -> Moments:
    """Sum over all batches. The covariance is that within each stratum, of `batch_counts` consecutive batches."""
    strata = np.repeat(np.arange(batch_counts.size), batch_counts)

    # Recomputing each batch in reverse mode limits the memory to that of one batch.
    @jax.checkpoint
    def add_batch(
        carry: tuple[Array, Array], indices: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], None]:
        (sums, products), (batch_index, stratum) = carry, indices
        terms, count = evaluate_batch(batch_index), jnp.asarray(batch_counts)[stratum]
        constants = lax.stop_gradient(terms)
        products += count / (count - 1) * constants[:, None] * constants[None]
        return (sums.at[stratum].add(terms), products), None

    batch_indices = jnp.arange(strata.size)
    shape = jax.eval_shape(evaluate_batch, batch_indices[0]).shape
    zeros = jnp.zeros((batch_counts.size, *shape)), jnp.zeros((shape[0], *shape))
    (sums, products), _ = lax.scan(add_batch, zeros, (batch_indices, jnp.asarray(strata)))
    constants = lax.stop_gradient(sums)
    mean_products = jnp.einsum("s,si...,sj...->ij...", 1 / (batch_counts - 1), constants, constants)
    return Moments(sums.sum(0), products - mean_products)


def select_bandwidth(moments: Moments) -> tuple[Array, Array]:
    """Return the value and the error of row 0 plus the boundary term of the best bandwidth, for each entry.

    The rows after the first are the boundary term with bandwidths that double from row to row. As in Lepski's method,
    a bandwidth is accepted if all neighbours agree up to four times that bandwidth. With only twice, the bias would
    reach the size of the error. The accepted one with the least variance is the best.
    """
    terms, covariance = lax.stop_gradient(moments.value[1:]), moments.covariance
    rows = np.arange(1, len(covariance))
    variances, neighbour_covariances = covariance[rows, rows], covariance[rows[:-1], rows[1:]]
    change_variances = variances[:-1] + variances[1:] - 2 * neighbour_covariances
    is_accepted = jnp.cumsum(jnp.diff(terms, axis=0) ** 2 > _MAX_PULL**2 * change_variances, 0)[1:] == 0
    total_variances = covariance[0, :1] + 2 * covariance[0, 1:] + variances
    # A kernel without any point in its support has the variance 0, but is no better for that.
    scores = jnp.where(is_accepted & (variances[:-2] > 0), total_variances[:-2], jnp.inf)
    best = jnp.argmin(scores, 0, keepdims=True)
    value = moments.value[0] + jnp.take_along_axis(moments.value[1:], best, 0)[0]
    return value, jnp.sqrt(jnp.maximum(jnp.take_along_axis(total_variances, best, 0)[0], 0))
