"""Comparisons of weighted samples."""

import jax
import numpy as np


def compute_chi2_p_value(a, variance_a, b, variance_b, *, shape_only=False):
    """Return the χ² p-value of two histograms. Bins with under 20 effective entries in either are merged."""
    a, variance_a, b, variance_b = (np.asarray(each, float) for each in (a, variance_a, b, variance_b))
    if shape_only:
        scale = a.sum() / b.sum()
        b, variance_b = b * scale, variance_b * scale**2
    is_populated = (
        np.minimum(a**2 / np.maximum(variance_a, 1e-300), b**2 / np.maximum(variance_b, 1e-300)) >= 20
    )
    difference, variance = (
        np.append(x[is_populated], x[~is_populated].sum()) for x in (a - b, variance_a + variance_b)
    )
    chi2 = np.sum(difference[variance > 0] ** 2 / variance[variance > 0])
    return float(jax.scipy.special.gammaincc((np.sum(variance > 0) - shape_only) / 2, chi2 / 2))


def compute_shape_p_value(values_a, weights_a, values_b, weights_b, bins=12):
    """Return the p-value that two weighted samples have the same shape, in bins of about equal content."""
    edges = np.unique(np.quantile(values_a, np.linspace(0, 1, bins + 1))[1:-1])
    histograms = [
        np.bincount(np.searchsorted(edges, values), weights**power, len(edges) + 1)
        for values, weights in ((values_a, weights_a), (values_b, weights_b))
        for power in (1, 2)
    ]
    return compute_chi2_p_value(*histograms, shape_only=True)


def compute_mean_and_error(values):
    return np.mean(values), np.std(values) / np.sqrt(len(values))
