"""A PDF grid, with LHAPDF6's rules for interpolation and extrapolation (arXiv:1412.7420)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Real

from jaxdip.physics.pdf.spline import SplineAxis, take_rows

PARTONS = (-5, -4, -3, -2, -1, 21, 1, 2, 3, 4, 5)

# Maps flat indices of the (x, Q) grid to the values of the requested flavours.
type Lookup = Callable[[Int[Array, " n"]], Float[Array, "n flavours"]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Grid:
    """The tabulated values of one PDF member. All members of a set have the same shapes, and share compiled code.

    Attributes:
        x_axis: the knots in the momentum fraction.
        q_axis: the knots in Q, in GeV. A repeated one is a flavour threshold.
        values: x·f for the flavours in `columns`.
        alpha_s_axis: the knots of α_s in Q.
        alpha_s_values: α_s at those knots.
        flavours: the PDG ids that the set provides.
        force_positive: LHAPDF's ForcePositive: 1 sets a lower limit of 0 on x·f, and 2 one of 1e-10.
    """

    x_axis: SplineAxis
    q_axis: SplineAxis
    values: Float[Array, "x q columns"]
    alpha_s_axis: SplineAxis
    alpha_s_values: Float[Array, " knots"]
    flavours: tuple[int, ...] = field(metadata={"static": True})
    force_positive: int = field(metadata={"static": True})

    @property
    def columns(self) -> tuple[int, ...]:
        """The PDG id of each column of `values`."""
        return order_flavours(self.flavours)

    @jax.jit
    def partons(self, x: Real[ArrayLike, "..."], q: Real[ArrayLike, "..."]) -> Float[Array, "11 ..."]:
        """Return x·f for PDG ids -5 to 5 in rows 0 to 10, with the gluon in row 5."""
        x, q = jnp.broadcast_arrays(jnp.asarray(x, float), jnp.asarray(q, float))
        # With a twelfth column, a row is a whole number of SIMD vectors.
        table = jnp.pad(self.values[..., : len(PARTONS)].reshape(-1, len(PARTONS)), ((0, 0), (0, 1)))
        table = lax.optimization_barrier(table)
        is_provided = jnp.array([[*(pid in self.flavours for pid in PARTONS), False]])
        xf = self._evaluate_xf(lambda index: take_rows(table, index), is_provided, x.ravel(), q.ravel())
        return xf.T[:-1].reshape(len(PARTONS), *x.shape)

    @jax.jit
    def xfx(self, pid: Int[ArrayLike, "..."], x: Real[ArrayLike, "..."], q: Real[ArrayLike, "..."]) -> Array:
        """Return x·f(x, Q) of parton `pid`, with Q in GeV. The gluon is 21 or 0. A flavour not in the set gives 0."""
        pid, x, q = jnp.broadcast_arrays(jnp.asarray(pid), jnp.asarray(x, float), jnp.asarray(q, float))
        pid = jnp.where(pid == 0, 21, pid).reshape(-1, 1)
        column = jnp.argmax(pid == jnp.array([self.columns]), axis=1)
        is_provided = jnp.any(pid == jnp.array([self.flavours]), axis=1, keepdims=True)

        def lookup_values(index: Array) -> Array:
            return take_rows(self.values.ravel(), index * len(self.columns) + column)[:, None]

        return self._evaluate_xf(lookup_values, is_provided, x.ravel(), q.ravel()).reshape(x.shape)

    @jax.jit
    def alpha_s(self, q: Real[ArrayLike, "*n"]) -> Float[Array, "*n"]:
        """Return α_s at Q in GeV: constant above the last knot, and a power law below the first."""
        axis, values = self.alpha_s_axis, self.alpha_s_values
        shape, q = jnp.shape(q), jnp.asarray(q, float).ravel()
        cells = axis.find_cells(q)
        weights = axis.compute_weights(axis.clamp_points(q), cells)
        inside = sum(weights[k] * take_rows(values, cells + (k - 1)) for k in range(4))
        power = jnp.log(values[1] / values[0]) * axis.inverse_widths[0]
        below = jnp.where(q < axis.knots[0], q / axis.knots[0], 1.0)
        return (inside * jnp.exp(power * jnp.log(below))).reshape(shape)

    def _evaluate_xf(
        self,
        lookup: Lookup,
        is_provided: Bool[Array, "#n flavours"],
        x: Float[Array, " n"],
        q: Float[Array, " n"],
    ) -> Float[Array, "n flavours"]:
        x_knots, q_knots = self.x_axis.knots, self.q_axis.knots
        is_unphysical = (x > x_knots[-1]) | (x <= 0) | (q <= 0)
        x, q = jnp.where(is_unphysical, x_knots[-1], x), jnp.where(is_unphysical, q_knots[0], q)
        outside = (x < x_knots[0]) | (q < q_knots[0]) | (q > q_knots[-1])
        # Extrapolation costs four interpolations, so it runs only for a batch with a point outside the grid.
        xf = lax.cond(
            jnp.any(outside),
            lambda: self._extrapolate_xf(lookup, x, q),
            lambda: self._interpolate_xf(lookup, x, q),
        )
        if self.force_positive:
            xf = jnp.maximum(xf, 0.0 if self.force_positive == 1 else 1e-10)
        return jnp.where(is_provided & ~is_unphysical[:, None], xf, 0.0)

    def _interpolate_xf(
        self, lookup: Lookup, x: Float[Array, " n"], q: Float[Array, " n"]
    ) -> Float[Array, "n flavours"]:
        """Interpolate bicubically in ln x and ln Q, or bilinearly in a subgrid with only two Q knots."""
        x_cell, q_cell = self.x_axis.find_cells(x), self.q_axis.find_cells(q)
        x_weights = self.x_axis.compute_weights(x, x_cell, take_rows(self.q_axis.is_cubic, q_cell))[..., None]
        q_weights = self.q_axis.compute_weights(q, q_cell)[..., None]
        stride = len(self.q_axis.knots)
        first_index = (x_cell - 1) * stride + (q_cell - 1)
        rows = [
            sum(q_weights[j] * lookup(first_index + (i * stride + j)) for j in range(4)) for i in range(4)
        ]
        return lax.optimization_barrier(sum(x_weights[i] * row for i, row in enumerate(rows)))

    def _extrapolate_xf(
        self, lookup: Lookup, x: Float[Array, " n"], q: Float[Array, " n"]
    ) -> Float[Array, "n flavours"]:
        """Extrapolate from the two knots at each edge, as LHAPDF does. Interior points are interpolated."""
        x_knots, q_knots = self.x_axis.knots, self.q_axis.knots
        x_edge, q_edge = self.x_axis.clamp_points(x), self.q_axis.clamp_points(q)
        below = q < q_knots[0]
        q_next = jnp.where(below, q_knots[0] * 1.01**0.5, q_knots[-2])

        def evaluate_corner(corner_index: Array) -> Array:
            inner_x, inner_q = corner_index // 2 == 1, corner_index % 2 == 1
            corner = jnp.where(inner_x, x_knots[1], x_edge), jnp.where(inner_q, q_next, q_edge)
            return self._interpolate_xf(lookup, *corner).T

        corner_values = jax.vmap(evaluate_corner)(
            jnp.arange(4)
        )  # [corner, flavour, n], so that the logarithms vectorise
        x_steps = (jnp.log(x / x_edge) * self.x_axis.inverse_widths[0])[None]
        log_q = jnp.log(q / q_edge)[None]
        q_steps = jnp.where(below[None], 0.0, -log_q * self.q_axis.inverse_widths[-1])
        # Above the Q range, Q is extrapolated before x; below it, after x.
        edge, inner = (
            _extrapolate_linearly(corner_values[0], corner_values[1], q_steps),
            _extrapolate_linearly(corner_values[2], corner_values[3], q_steps),
        )
        at_edge, at_next = (
            _extrapolate_linearly(edge, inner, x_steps),
            _extrapolate_linearly(corner_values[1], corner_values[3], x_steps),
        )
        is_non_negligible = jnp.abs(at_edge) >= 1e-5
        growth = (at_next - at_edge) / jnp.where(is_non_negligible, at_edge, 1.0) / 0.01
        anomalous_dimension = jnp.where(is_non_negligible, jnp.maximum(growth, -2.5), 1.0)
        log_r = jnp.where(below[None], 2 * log_q, 0.0)
        return lax.optimization_barrier(
            at_edge * jnp.exp(log_r * (1 + (anomalous_dimension - 1) * jnp.exp(log_r)))
        ).T


def order_flavours(flavours: tuple[int, ...]) -> tuple[int, ...]:
    """Return the PDG ids of a grid's columns: the eleven partons, then any other flavours of the set."""
    return PARTONS + tuple(pid for pid in flavours if pid not in PARTONS)


def _extrapolate_linearly(edge: Array, inner: Array, steps: Array) -> Array:
    """Move `steps` knot spacings from `edge` towards `inner`: in ln(x·f) if both exceed 1e-3, else in x·f."""
    use_logarithm = (edge > 1e-3) & (inner > 1e-3)
    ratio = jnp.where(use_logarithm, inner, 1.0) / jnp.where(use_logarithm, edge, 1.0)
    return jnp.where(use_logarithm, edge * jnp.exp(steps * jnp.log(ratio)), edge + steps * (inner - edge))
