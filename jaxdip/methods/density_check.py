"""Test that a user's sampler draws its points from the density that it reports.

Pool equally many points from the sampler, with the reported density q, and from the grid, with the density r. A point
at u then comes from the sampler with probability h = q / (q + r). So in any region, the sum of 1 - h over the
sampler's points and the sum of h over the grid's have the same expectation, if and only if q is right there. The terms
lie in [0, 1], so the errors are reliable for any sampler.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxdip.errors import SamplingError
from jaxdip.integrands.evaluator import concatenate_points, get_trial_batch_size
from jaxdip.methods.adapters import DefensiveSampler
from jaxdip.sampling.vegas import Vegas
from jaxdip.unweighting.trials import draw_batch

MAX_POINT_COUNT, _MIN_POINT_COUNT = 1 << 18, 1 << 14  # of each sample
_MAX_PULL = 6.0
_MAX_EXCESS = 30.0  # is added to the limit on a difference of sums, which is not Gaussian in a sparse region
_TOLERANCE = 1e-3  # of a density, for rounding errors and iterative inverses
_MAX_REPEATED_FRACTION = 0.01
_FINE_BIN_COUNT, _COARSE_BIN_COUNT = 16, 4
_COSINE_COUNT = 4

_sample_proposal = jax.jit(DefensiveSampler.sample_proposal, static_argnums=2)
_compute_proposal_density = jax.jit(DefensiveSampler.compute_proposal_density)
_compute_grid_density = jax.jit(Vegas.density)


class DensitySample(NamedTuple):
    """Points with both densities."""

    u: Any
    index: Any
    proposal_density: Any  # q
    grid_density: Any  # r


def _sample_batch(sampler: DefensiveSampler, key: Array) -> tuple[DensitySample, DensitySample]:
    """Return one batch from the user's sampler, and one from the grid."""
    draw, is_outside = _sample_proposal(sampler, jax.random.fold_in(key, 0), get_trial_batch_size())
    grid_density = np.where(is_outside, 0.0, _compute_grid_density(sampler.base, draw.u, draw.index))
    u, index, density = draw_batch(sampler.base, key, 1, get_trial_batch_size())
    return DensitySample(draw.u, draw.index, draw.density, grid_density), DensitySample(
        u, index, _compute_proposal_density(sampler, u, index), density
    )


def _find_invalid_values(
    sampler: DefensiveSampler, proposed: DensitySample, reference: DensitySample
) -> str | None:
    """Return a description of the first defect that needs no statistical test, if there is one."""
    if invalid_count := np.isnan(proposed.proposal_density).sum():
        return (
            f"{invalid_count} of its {len(proposed.index)} points have a NaN coordinate, an index outside "
            f"[0, {sampler.indices}), or a density that is not positive and finite"
        )
    if invalid_count := np.isnan(reference.proposal_density).sum():
        return f"density(u, index) is negative, NaN or infinite at {invalid_count} of {len(reference.index)} points"
    is_inside = proposed.grid_density > 0
    if len(np.unique(proposed.u.sum(0)[is_inside][:_MIN_POINT_COUNT])) < (1 - _MAX_REPEATED_FRACTION) * min(
        is_inside.sum(), _MIN_POINT_COUNT
    ):
        return (
            "its points repeat. sample(key, n) must draw independent points from `key`, in float32 or float64"
        )
    u, index, returned, is_inside = (
        column[..., : get_trial_batch_size()] for column in (*proposed[:3], is_inside)
    )
    deviations = np.fmin(np.abs(np.asarray(_compute_proposal_density(sampler, u, index)) / returned - 1), 1)
    if deviations[is_inside].sum() > _TOLERANCE * is_inside.sum():
        return (
            f"density(u, index) differs from the density that sample returns by {deviations[is_inside].mean():.2%} on "
            f"average, above the limit of {_TOLERANCE:.1%}"
        )
    return None


def _iter_partitions(pooled: DensitySample, h: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name of each partition of the hypercube, and the index of each point's region."""
    yield "in its normalisation or support", np.zeros_like(pooled.index)
    yield "in the probability of an index", pooled.index
    coarse_bins = {"the index": pooled.index}
    for name, values in [*((f"u[{axis}]", row) for axis, row in enumerate(pooled.u)), ("the density", h)]:
        subsample = values[:: max(len(values) // 4096, 1)]
        edges = np.quantile(subsample, np.arange(1, _FINE_BIN_COUNT) / _FINE_BIN_COUNT)
        bins = np.searchsorted(edges, values)
        coarse_bins[name] = bins // (_FINE_BIN_COUNT // _COARSE_BIN_COUNT)
        yield f"as a function of {name}", bins
    for (first, first_bins), (second, second_bins) in itertools.combinations(coarse_bins.items(), 2):
        yield f"as a function of {first} and {second}", first_bins * _COARSE_BIN_COUNT + second_bins


def _build_contrasts(region_count: int) -> np.ndarray:
    """Return the coefficients [tests, regions] of each region alone, and of cosines, which detect smooth errors."""
    phases = np.pi * (np.arange(region_count) + 0.5) / region_count
    return np.concatenate([np.eye(region_count), np.cos(np.outer(np.arange(1, _COSINE_COUNT + 1), phases))])


def find_disagreement(proposed: DensitySample, reference: DensitySample) -> str | None:
    """Return a description of the first partition in which the reported density contradicts the points, if any."""
    pooled, count = concatenate_points([proposed, reference]), len(proposed.index)
    h = pooled.proposal_density / (pooled.proposal_density + pooled.grid_density)
    terms = np.concatenate([1 - h[:count], h[count:]])
    squared_terms = terms**2
    for name, regions in _iter_partitions(pooled, h):
        sums, squares = (
            np.array(
                [np.bincount(regions[part], each[part], regions.max() + 1) for part in np.s_[:count, count:]]
            )
            for each in (terms, squared_terms)
        )
        contrasts = _build_contrasts(sums.shape[1])
        observed, expected = totals = sums @ contrasts.T
        errors = np.sqrt(np.maximum(squares @ contrasts.T**2 - totals**2 / count, 0).sum(0))
        excess = (
            np.abs(observed - expected) - _MAX_PULL * errors - _TOLERANCE * np.abs(contrasts) @ sums.mean(0)
        )
        if excess[worst := excess.argmax()] > _MAX_EXCESS:
            return (
                f"its density does not match its points {name}. A sum over them is {observed[worst]:.0f}, where the "
                f"density predicts {expected[worst]:.0f} ± {errors[worst]:.0f}"
            )
    return None


def check_density(
    sampler: DefensiveSampler, subprocess_name: str, key: Array, point_count: int | float
) -> None:
    """Raise SamplingError unless the proposal passes the tests on a small sample, and then on `point_count` points."""
    batches: list[tuple[DensitySample, DensitySample]] = []
    for count in (_MIN_POINT_COUNT, point_count):
        if len(batches) * get_trial_batch_size() >= count:
            break
        while len(batches) * get_trial_batch_size() < count:
            batches.append(_sample_batch(sampler, jax.random.fold_in(key, len(batches))))
        samples = concatenate_points(batches)
        if defect := _find_invalid_values(sampler, *samples) or find_disagreement(*samples):
            raise SamplingError(f"The sampler for {subprocess_name!r} is refused: {defect}.")
