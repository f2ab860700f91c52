"""A table of cells on top of a VEGAS grid, which captures the correlations of an integrand with few dimensions.

The uniform random numbers behind the grid are divided into equal cells, and the probability of each cell follows
the largest weight in it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from jaxdip.sampling.sampler import Draw
from jaxdip.sampling.vegas import Vegas
from jaxdip.unweighting.random_numbers import sample_uniform

_MAX_CELL_COUNT = 1024  # for each index
_MIN_DIVISIONS = 5  # of each axis; fewer would not resolve a correlation
_MIN_MAXIMUM = 0.1  # the lower limit on a cell's largest weight, in units of the mean weight
_ENTRIES_PER_CELL = 64


def count_divisions(dim: int) -> int:
    """Return the number of cells along each axis, or 0 if a table cannot improve a grid of `dim` dimensions."""
    divisions = int(_MAX_CELL_COUNT ** (1 / dim))
    return divisions if dim > 1 and divisions >= _MIN_DIVISIONS else 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CellSampler:
    """A grid, and a table from which an entry is drawn uniformly. It is faster than a search in probabilities."""

    base: Vegas
    entries: Int[Any, " entries"]  # flat indices into `probabilities`
    probabilities: Float[Any, "indices *divisions"]  # the fraction of `entries` with each index and cell
    ratio: ClassVar[int] = 1  # as for a `Resampler`: no candidate is discarded

    @property
    def dim(self) -> int:
        return self.base.dim

    @classmethod
    def from_weights(
        cls, base: Vegas, r: Float[np.ndarray, "n dim"], index: Int[np.ndarray, " n"], weights: np.ndarray
    ) -> CellSampler:
        """Fit the table to the non-negative `weights` of points that `base` produced from the random numbers `r`."""
        divisions = count_divisions(base.dim)
        shape = (base.indices, *[divisions] * base.dim)
        cells = np.ravel_multi_index((index, *(r.T * divisions).astype(int)), shape, mode="clip")
        maxima = np.where(np.bincount(cells, minlength=math.prod(shape)), _MIN_MAXIMUM, 1.0)
        np.maximum.at(maxima, cells, weights.astype(float) / weights.mean())
        targets = maxima * np.repeat(np.asarray(base.probabilities), divisions**base.dim)
        # Every cell of an active index gets one entry, and the others are distributed by cumulative rounding.
        entry_count, is_active = _ENTRIES_PER_CELL * targets.size, targets > 0
        ends = np.rint(np.cumsum(targets) / targets.sum() * (entry_count - is_active.sum())).astype(int)
        counts = np.diff(ends, prepend=0) + is_active
        entries = np.repeat(np.arange(counts.size, dtype=np.int32), counts)
        return cls(base, entries, (counts / entry_count).reshape(shape))

    def sample(self, key: PRNGKeyArray, n: int) -> Draw:
        """Draw n independent points."""
        uniforms, shape = sample_uniform(key, (self.dim + 1, n)), self.probabilities.shape
        cells = jnp.take(self.entries, (uniforms[-1] * len(self.entries)).astype(jnp.int32), mode="clip")
        index, *coordinates = jnp.unravel_index(jax.lax.optimization_barrier(cells), shape)
        r = jax.lax.optimization_barrier((jnp.stack(coordinates) + uniforms[:-1]) / shape[1])
        u, density = self.base.forward(r, index)
        return Draw(
            u, index, density * jnp.take(self.probabilities, cells, mode="clip") * shape[1] ** self.dim
        )
