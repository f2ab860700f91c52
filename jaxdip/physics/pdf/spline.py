"""LHAPDF's cubic Hermite spline in a logarithmic variable, expressed as weights on four neighbouring values.

The slope at a knot is the mean of the two adjacent secants. The spline is therefore linear in the tabulated values,
with weights that depend only on the knots: there is no coefficient table, and gradients by the values are exact.
"""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SplineAxis:
    """The knots of one axis, and the spline coefficients of each cell between two knots.

    Attributes:
        knots: positive and increasing. A repeated knot is a flavour threshold, across which no slope is computed.
        inverse_widths: 1 / ln(upper knot / lower knot) of each cell; 0 at a threshold.
        slope_weights: for each end of a cell, the slope minus the cell's secant, as weights on the four values.
        is_cubic: whether a cell has a neighbour in its subgrid. Otherwise the interpolation is bilinear.
    """

    knots: Float[Array, " knots"]
    inverse_widths: Float[Array, " cells"]
    slope_weights: Float[Array, "2 4 cells"]
    is_cubic: Bool[Array, " cells"]

    @staticmethod
    def from_knots(knots: Float[np.ndarray, " knots"]) -> SplineAxis:
        widths = np.log(knots[1:] / knots[:-1])
        scales = np.divide(1, widths, out=np.zeros_like(widths), where=widths > 0)
        left, right = widths * np.pad(scales, 1)[:-2], widths * np.pad(scales, 1)[2:]
        zero, one = np.zeros_like(widths), np.ones_like(widths)
        # At the edge of a subgrid the slope is the secant itself.
        lower = np.array([-left, left + 1, -one, zero]) / 2 * (left > 0)
        upper = np.array([zero, one, -right - 1, right]) / 2 * (right > 0)
        return SplineAxis(
            *jax.device_put((knots, scales, np.array([lower, upper]), (left > 0) | (right > 0)))
        )

    def clamp_points(self, points: Float[Array, " n"]) -> Float[Array, " n"]:
        """Return the nearest points in range. `jnp.clip` would halve the derivative at the first and last knot."""
        low, high = self.knots[0], self.knots[-1]
        return jnp.where(points < low, low, jnp.where(points > high, high, points))

    def find_cells(self, points: Float[Array, " n"]) -> Int[Array, " n"]:
        """Return the cell index of each point, by bisection. A point at a threshold belongs to the upper subgrid."""
        cells, remaining_count = jnp.zeros(points.shape, jnp.int32), len(self.inverse_widths)
        while remaining_count > 1:
            half = remaining_count // 2
            cells += half * (take_rows(self.knots, cells + half) <= points).astype(jnp.int32)
            remaining_count -= half
        return lax.optimization_barrier(cells)

    def compute_weights(
        self, points: Float[Array, " n"], cells: Int[Array, " n"], is_cubic: Bool[ArrayLike, "*#n"] = True
    ) -> Float[Array, "4 n"]:
        """Return the weights of the values at knots `cells` - 1 to `cells` + 2; zero for those outside the subgrid."""
        t = lax.optimization_barrier(
            jnp.log(points / take_rows(self.knots, cells)) * take_rows(self.inverse_widths, cells)
        )
        cubic_factor = jnp.where(is_cubic, t * (1 - t), 0.0)[None]
        rows = jnp.arange(4, dtype=jnp.int32)[:, None]
        index = rows * len(self.inverse_widths) + cells[None]
        lower, upper = (
            take_rows(self.slope_weights.ravel(), index),
            take_rows(self.slope_weights.ravel(), index + 4 * len(self.inverse_widths)),
        )
        t = t[None]
        linear_weights = jnp.where(rows == 1, 1 - t, jnp.where(rows == 2, t, 0.0))
        # Without the barrier XLA would recompute the weights for every flavour.
        return lax.optimization_barrier(linear_weights + cubic_factor * ((1 - t) * lower - t * upper))


def take_rows(table: Array, index: Array) -> Array:
    """Return `table[index]`, with out-of-range indices clipped to the first or last row."""
    return table.at[index].get(mode="clip", wrap_negative_indices=False)
