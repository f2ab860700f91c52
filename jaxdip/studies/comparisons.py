"""The observables that the report compares between two samples, and the χ² of each comparison."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax.scipy.stats import chi2

from jaxdip.formats.events import Events
from jaxdip.models.model import Model

MIN_EFFECTIVE_ENTRIES = 20  # in each sample, for a bin of its own in the χ²
_BIN_COUNT = 24
_ROLE_NAMES = {"heavy": "massive particle", "lepton": "charged lepton", "jet": "jet", "photon": "photon"}


class Quantity(NamedTuple):
    """An observable's description, symbol and unit. The unit is empty if it has none."""

    description: str
    symbol: str
    unit: str


class Histogram(NamedTuple):
    """The cross section in each bin, and its variance."""

    sums: np.ndarray
    variances: np.ndarray


class Comparison(NamedTuple):
    """One observable's histogram in the reference sample and in the tested sample."""

    quantity: Quantity
    edges: np.ndarray
    reference: Histogram
    tested: Histogram


class ChiSquared(NamedTuple):
    """The result of a χ² test. Without a degree of freedom, `p_value` is NaN."""

    value: float
    degrees_of_freedom: int
    p_value: float


def _compute_mass(p: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(p[:, 0] ** 2 - np.sum(p[:, 1:] ** 2, 1), 0))


def _iter_observables(events: Events, model: Model) -> Iterator[tuple[Quantity, np.ndarray]]:
    """Yield the leading pT of each kind of leg, the total mass and rapidity, and the minimum pair mass."""
    final = events.momenta[:, events.info.incoming :]
    pdgs, indices = np.unique(events.pdg[:, events.info.incoming :], return_inverse=True)
    roles = np.array([model.get_particle(pdg).role if pdg else "" for pdg in pdgs.tolist()])[indices]
    pt, total = np.hypot(final[..., 1], final[..., 2]), final.sum(1)
    for role, name in _ROLE_NAMES.items():
        if (has_role := roles == role).any(1).all():
            yield Quantity(f"transverse momentum of the hardest {name}", "pT", "GeV"), (pt * has_role).max(1)
    yield Quantity("invariant mass of the final state", "m", "GeV"), _compute_mass(total)
    yield Quantity("rapidity of the final state", "y", ""), np.arctanh(total[:, 3] / total[:, 0])
    # With two final legs, the only pair is the whole final state.
    if final.shape[1] > 2 and final[:, 1, 0].all():
        masses = [
            np.where(final[:, b, 0] > 0, _compute_mass(final[:, a] + final[:, b]), np.inf)
            for a, b in itertools.combinations(range(final.shape[1]), 2)
        ]
        yield Quantity("smallest invariant mass of two final particles", "m", "GeV"), np.min(masses, 0)


def fill_histogram(values: np.ndarray, weights: np.ndarray, edges: np.ndarray) -> Histogram:
    """Return the histogram of a sample whose mean weight is its cross section."""
    return Histogram(*(np.histogram(values, edges, weights=(weights / weights.size) ** k)[0] for k in (1, 2)))


def iter_comparisons(reference: Events, tested: Events, model: Model) -> Iterator[Comparison]:
    """Yield each observable that both samples have and that is not constant. The bins omit the extreme tails."""
    reference_values = dict(_iter_observables(reference, model))
    for quantity, values in _iter_observables(tested, model):
        low, high = np.quantile(values, (0.001, 0.995))
        if quantity in reference_values and high - low > 1e-6 * max(1, abs(high)):
            edges = np.linspace(low, high, _BIN_COUNT + 1)
            yield Comparison(
                quantity,
                edges,
                fill_histogram(reference_values[quantity], reference.weights, edges),
                fill_histogram(values, tested.weights, edges),
            )


def compute_chi_squared(first: Histogram, second: Histogram) -> ChiSquared:
    """Compare the shapes of two histograms. Their relative normalisation is fitted, and sparse bins are pooled."""

    def find_populated_bins(table: np.ndarray) -> np.ndarray:
        return np.all(table[::2] ** 2 > MIN_EFFECTIVE_ENTRIES * table[1::2], 0)

    table = np.array([*first, *second])
    is_populated = find_populated_bins(table)
    table = np.hstack([table[:, is_populated], table[:, ~is_populated].sum(1, keepdims=True)])
    a, a_variances, b, b_variances = table[:, find_populated_bins(table)]
    if a.size < 2:
        return ChiSquared(0.0, 0, math.nan)
    variances = a_variances + b_variances
    scale = np.sum(a * b / variances) / np.sum(b**2 / variances)
    value = float(np.sum((a - scale * b) ** 2 / (a_variances + scale**2 * b_variances)))
    return ChiSquared(value, a.size - 1, float(chi2.sf(value, a.size - 1)))
