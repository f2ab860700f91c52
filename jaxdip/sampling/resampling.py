"""Importance resampling on top of a VEGAS grid: a small network discards the candidates whose weights will be small.

The network sees only the uniform random numbers behind a candidate, so a discarded one costs no phase-space map, PDF
or amplitude. Out of `ratio` × n candidates, n are selected in proportion to the network's acceptance a, and the
density of each is multiplied by a over the mean of a in that batch. For any network, the mean of f / density then
has the integral of f as its expectation. That factor depends on the batch, so there is no density function.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxdip.sampling.network import apply_packed_mlp
from jaxdip.sampling.sampler import Draw, choose_index
from jaxdip.sampling.vegas import Vegas
from jaxdip.unweighting.random_numbers import sample_uniform

MIN_ACCEPTANCE = 0.01  # no weight grows by more than its inverse
_CELL_BITS = (
    16  # of each coordinate, which the network sees. The other bits are drawn only for selected candidates.
)


def predict_log_acceptance(
    parameters: dict[str, Any], r: Float[Array, "dim n"], index: Int[Array, " n"]
) -> Float[Array, " n"]:
    """Return the network's output for the grid's input `r`, in float32."""
    x = 2 * r - 1
    one_hot = jax.nn.one_hot(index, parameters["layer0"].shape[1] - 2 * len(r) - 1, dtype=r.dtype, axis=0)
    features = jnp.concatenate([1.7 * x, 3 * (x**4 - 0.2), 2 * one_hot])  # each has a variance of order 1
    return apply_packed_mlp(parameters, features, jax.nn.hard_swish)[0]


def compute_acceptance(log_acceptance: Any, xp: Any = np) -> Any:
    """Return the acceptance, from `MIN_ACCEPTANCE` to 1, for any value of `log_acceptance`."""
    return MIN_ACCEPTANCE + (1 - MIN_ACCEPTANCE) * xp.exp(xp.where(log_acceptance < 0, log_acceptance, 0))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Resampler:
    """A grid and its network. The mean acceptance exceeds 1 / `ratio`, so that no candidate is selected twice."""

    base: Vegas
    parameters: dict[str, Any]  # for `predict_log_acceptance`
    ratio: int = field(metadata={"static": True})  # candidates for each selected point

    @property
    def dim(self) -> int:
        return self.base.dim

    def sample(self, key: PRNGKeyArray, n: int) -> Draw:
        """Draw n points. Each has the same marginal distribution."""
        (cell_key, index_key, point_key), candidate_count = jax.random.split(key, 3), self.ratio * n
        words = jax.random.bits(cell_key, (-(-self.dim * _CELL_BITS // 64), candidate_count), jnp.uint64)
        words = jax.lax.optimization_barrier(words)
        cells = jnp.concatenate([(words >> shift).astype(jnp.uint16) for shift in range(0, 64, _CELL_BITS)])
        index = choose_index(self.base.probabilities, sample_uniform(index_key, (candidate_count,)))
        cells, index = jax.lax.optimization_barrier((cells[: self.dim], index))
        centres = (cells.astype(jnp.float32) + 0.5) / 2**_CELL_BITS
        acceptance = compute_acceptance(predict_log_acceptance(self.parameters, centres, index), jnp).astype(
            float
        )

        # Systematic resampling, from a random position on the circle of all candidates.
        uniforms, cumulative = sample_uniform(point_key, (self.dim + 1, n)), jnp.cumsum(acceptance)
        positions = (uniforms[-1, 0] + jnp.arange(n) / n) % 1 * cumulative[-1]
        selected = jax.lax.optimization_barrier(jnp.searchsorted(cumulative[:-1], positions, "right"))
        r, index = jax.lax.optimization_barrier(
            ((cells[:, selected] + uniforms[:-1]) / 2**_CELL_BITS, index[selected])
        )
        u, density = self.base.forward(r, index)
        factor = acceptance[selected] * candidate_count / cumulative[-1]
        return Draw(u, index, density * self.base.probabilities[index] * factor)
