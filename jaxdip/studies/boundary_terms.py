"""Step functions whose first derivative includes the boundary term.

Autodiff gives a step θ(m) the derivative zero, and so misses the term δ(m) ∂m of the points that cross a cut or a
bin edge. Here a step keeps its exact value, and a narrow polynomial kernel replaces the δ function in its derivative.
The kernels are not differentiated: `derivative_rules` rejects the second derivatives that would need that.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Shaped

# Distributions change on a scale of 1 in rapidity and in ln pT. Beyond it, the bias is not cubic in the bandwidth.
_MAX_BANDWIDTH, _MAX_BANDWIDTH_COUNT = 1.28, 24


def _compute_displacement(margin: Array, bandwidth: float) -> Array:
    """Return zeros whose derivative is ∂margin where |margin| < `bandwidth`, and zero elsewhere."""
    nearby_margin = jnp.where(jnp.abs(margin) < bandwidth, margin, 0.0)
    return nearby_margin - lax.stop_gradient(nearby_margin)


def _evaluate_kernel(polynomial: Callable[[Array], Array], t: Array) -> Array:
    """Return polynomial(t) where |t| < 1 and zero elsewhere, as a constant for autodiff."""
    t = lax.stop_gradient(t)
    return jnp.where(jnp.abs(t) < 1, polynomial(t), 0.0)


def _evaluate_cut_polynomial(t: Array) -> Array:
    """Evaluate a kernel on [0, 1], one-sided because points outside a cut have zero weight.

    Its first two moments vanish, so the bias is of third order in the bandwidth.
    """
    return 9 - 36 * t + 30 * t**2


def _evaluate_edge_polynomial(t: Array) -> Array:
    """Evaluate a kernel on [-1, 1] whose first three moments vanish."""
    return 15 / 32 * (3 - 10 * t**2 + 7 * t**4)


def list_bandwidths(narrowest: float) -> Float[np.ndarray, " bandwidths"]:
    """Return the bandwidths among which a derivative by a threshold chooses. Each is twice the one before it."""
    bandwidths = _MAX_BANDWIDTH / 2.0 ** np.arange(_MAX_BANDWIDTH_COUNT)[::-1]
    return bandwidths[bandwidths >= narrowest]


def compute_cut_terms(
    margins: Float[Array, "boundaries n"], bandwidths: Float[np.ndarray, " bandwidths"]
) -> Float[Array, "bandwidths n"]:
    """Return zeros whose derivative is the sum of the boundary terms of all cuts, for each of `bandwidths`."""
    scales = bandwidths[:, None, None]
    margins = lax.optimization_barrier(margins)  # or XLA would compute them again for each bandwidth
    kernels = _evaluate_kernel(_evaluate_cut_polynomial, margins[None] / scales) / scales
    return jnp.sum(kernels * _compute_displacement(margins, bandwidths.max())[None], 1)


def compute_bin_indicators(
    values: Shaped[Array, " n"], edges: Float[Array, " edges"], smoothing: float
) -> Float[Array, "bins n"]:
    """Return 1 where a value lies in a bin and 0 elsewhere, with the edges' boundary terms as the derivative."""
    constant_edges = lax.stop_gradient(edges)
    bin_widths = jnp.pad(jnp.diff(constant_edges), 1, constant_values=jnp.inf)
    min_widths = jnp.minimum(bin_widths[1:], bin_widths[:-1])
    # However wide the bins are, an edge may lie on a resonance, whose width is a few per cent of its mass.
    half_edges = jnp.abs(constant_edges) / 2
    bandwidths = jnp.where(
        jnp.isfinite(min_widths),
        smoothing * jnp.minimum(jnp.maximum(half_edges, min_widths), 10 * min_widths),
        smoothing * jnp.maximum(half_edges, 1),
    )
    is_finite = jnp.isfinite(constant_edges)[:, None]
    distances = values[None] - jnp.where(is_finite, edges[:, None], 0.0)
    distances /= jnp.where(is_finite, bandwidths[:, None], 1.0)
    kernels = is_finite * _evaluate_kernel(_evaluate_edge_polynomial, distances)
    boundary_terms = kernels * _compute_displacement(distances, 1.0)
    is_above = (values[None] >= edges[:, None]) + boundary_terms
    return is_above[:-1] - is_above[1:]
