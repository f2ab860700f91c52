"""Monotonic maps of the unit interval, for coupling layers.

Each map y(x) is the cumulative distribution function of a density on (0, 1), and is the identity when its raw
parameters are zero. Parameters and knots are float32. The map is evaluated in the precision of its argument from the
two knots of one bin, so the returned slope is exact however the knots were rounded.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxdip.sampling.sampler import clip_to_interior

TRANSFORMS = ("affine", "linear", "quadratic", "rational")
# Bin widths, heights and slopes stay within a factor exp(±_MAX_LOG_SCALE) of their initial values.
_MAX_LOG_SCALE = 5.0
# Each spline is mixed with this fraction of the identity. That bounds its Jacobian, and so the tail of the weights.
IDENTITY_FRACTION = 0.02


def count_parameters(transform: str, bin_count: int) -> int:
    """Return the number of raw parameters for one coordinate."""
    return {"affine": 2, "linear": bin_count, "quadratic": 2 * bin_count + 1, "rational": 3 * bin_count + 1}[
        transform
    ]


def apply_transform(
    transform: str,
    raw_parameters: Float[Array, "parameters rows n"],
    value: Float[Array, "rows n"],
    *,
    inverse: bool,
) -> tuple[Float[Array, "rows n"], Float[Array, "rows n"]]:
    """Return y(value), or x(value) if `inverse`, and in both cases dy/dx at that point."""
    parameters = jnp.exp(raw_parameters / (1 + jnp.abs(raw_parameters) / _MAX_LOG_SCALE))
    if transform == "affine":
        return _apply_affine(parameters.astype(value.dtype), value, inverse)
    xs, ys, slopes = lax.optimization_barrier(_compute_knots(transform, lax.optimization_barrier(parameters)))
    bin_index = sum((value >= knot).astype(jnp.int32) for knot in (ys if inverse else xs)[1:-1])
    bin_index = lax.optimization_barrier(jnp.zeros(value.shape, jnp.int32) + bin_index)
    x0, x1, y0, y1, d0, d1 = (
        _select_knot(knots, bin_index + end).astype(value.dtype)
        for knots in (xs, ys, slopes)
        for end in (0, 1)
    )
    mean_slope = (y1 - y0) / (x1 - x0)
    fraction = jnp.clip((value - y0) / (y1 - y0) if inverse else (value - x0) / (x1 - x0), 0, 1)
    if transform == "rational":
        fraction, slope = _apply_rational(fraction, d0 / mean_slope, d1 / mean_slope, inverse)
    else:
        fraction, slope = _apply_quadratic(fraction, 2 * d0 / (d0 + d1), inverse)
    return (x0 + (x1 - x0) * fraction if inverse else y0 + (y1 - y0) * fraction), slope * mean_slope


def _apply_affine(parameters: Array, value: Array, inverse: bool) -> tuple[Array, Array]:
    """Apply an affine map (arXiv:1605.08803) to logit(x), so that the result stays in the unit interval."""
    scale, shift = parameters[0] ** (1 / _MAX_LOG_SCALE), jnp.log(parameters[1])
    logit = jax.scipy.special.logit(clip_to_interior(value))
    x, y = ((logit - shift) / scale, logit) if inverse else (logit, scale * logit + shift)
    return jax.nn.sigmoid(x if inverse else y), scale * jnp.square(jnp.cosh(x / 2) / jnp.cosh(y / 2))


def _compute_knots(transform: str, parameters: Array) -> tuple[Array, Array, Array]:
    """Return x, y and dy/dx at the knots of a spline, from its positive `parameters`."""
    if transform == "linear":
        widths, heights = jnp.ones_like(parameters), parameters
        slopes = jnp.ones_like(parameters, shape=(len(parameters) + 1, *parameters.shape[1:]))
    elif transform == "quadratic":
        widths, slopes = jnp.split(parameters, [len(parameters) // 2])
        heights = widths * (slopes[:-1] + slopes[1:]) / 2
    else:
        widths, heights, slopes = jnp.split(parameters, [len(parameters) // 3, 2 * (len(parameters) // 3)])
    (xs, total_width), (ys, total_height) = _accumulate_bins(widths), _accumulate_bins(heights)
    if transform == "quadratic":
        slopes = slopes * (total_width / total_height)
    return xs, ys + IDENTITY_FRACTION * (xs - ys), slopes + IDENTITY_FRACTION * (1 - slopes)


def _accumulate_bins(relative_sizes: Array) -> tuple[Array, Array]:
    """Return the cumulative bin sizes over the first axis, normalised from exactly 0 to exactly 1, and their total."""
    bin_count = len(relative_sizes)
    # The initial bins are narrower towards both ends of the interval, where large weights concentrate.
    initial_sizes = 2 * np.minimum(np.arange(bin_count), np.arange(bin_count)[::-1]) + 1
    matrix = (np.tri(bin_count + 1, bin_count, -1) * initial_sizes).astype(relative_sizes.dtype)
    cumulative = jnp.tensordot(matrix, relative_sizes, 1, precision="highest")
    total = cumulative[-1:]
    return jnp.where(cumulative == total, 1, cumulative / total), total


@jax.custom_jvp
def _select_knot(knots: Float[Array, "knots rows n"], index: Int[Array, "rows n"]) -> Float[Array, "rows n"]:
    """Return knots[index] by a chain of selects, which XLA vectorises, unlike a gather."""
    selected = knots[0]
    for k in range(1, len(knots)):
        selected = jnp.where(index == k, knots[k], selected)
    return selected


@_select_knot.defjvp
def _select_knot_jvp(primals: tuple[Array, Array], tangents: tuple[Array, object]) -> tuple[Array, Array]:
    # The transpose of this masked sum is a single broadcast, which keeps the backward pass cheap.
    knots, index = primals
    mask = lax.broadcasted_iota(jnp.int32, knots.shape, 0) == index[None]
    return _select_knot(knots, index), jnp.where(mask, tangents[0], 0).sum(0)


def _apply_quadratic(value: Array, d0: Array, inverse: bool) -> tuple[Array, Array]:
    """Evaluate a quadratic bin scaled to the unit square, with slope d0 at its start (arXiv:1808.03856)."""
    curvature = 1 - d0
    if inverse:
        slope = jnp.sqrt(d0 * d0 + 4 * curvature * value)
        return 2 * value / (d0 + slope), slope
    return value * (d0 + curvature * value), d0 + 2 * curvature * value


def _apply_rational(value: Array, d0: Array, d1: Array, inverse: bool) -> tuple[Array, Array]:
    """Evaluate a rational-quadratic bin scaled to the unit square, with end slopes d0 and d1 (arXiv:1906.04032)."""
    x, slope_excess = value, d0 + d1 - 2
    if inverse:
        b = d0 - value * slope_excess
        x = 2 * value / (b + jnp.sqrt(jnp.maximum(b * b + 4 * (1 - b) * value, 0)))
    cross_term = x * (1 - x)
    denominator = 1 + slope_excess * cross_term
    slope = (d1 * x * x + 2 * cross_term + d0 * (1 - x) ** 2) / denominator**2
    return (x if inverse else (x * x + d0 * cross_term) / denominator), slope
