"""The factors of an event weight besides |M|² and the Jacobian: flux, scales, PDFs and the running coupling."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxdip.config.parameters import Parameters
from jaxdip.models.parameters import ModelPoint, ParameterPoint
from jaxdip.models.particles import GLUON
from jaxdip.physics.cuts import LegClasses
from jaxdip.processes.subprocesses import Subprocess

PICOBARN = 0.3893793721e9  # pb per GeV⁻²
_PLACEHOLDER_SCALE = 100.0  # GeV, for points outside the cuts


class ScaleFactors(NamedTuple):
    """The scales of a batch of points, and what depends on them. Only values where `inside` is true are physical."""

    inside: Bool[Array, " n"]
    mu_r: Float[Array, " n"]
    mu_f: Float[Array, " n"]
    pdf_values: Float[Array, "11 2 n"]
    alpha_s_ratio: Float[Array, " n"]  # α_s(μR) / model.alpha_s


def get_parton_rows(pdg: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
    """Return the row index of each particle in an array of PDF values. Gluons and non-partons have row 5."""
    return np.where((pdg == GLUON) | (np.abs(pdg) > 5), 0, pdg) + 5


def count_parton_pairs(subprocess: Subprocess, point: ParameterPoint | None = None) -> Float[Any, "11 11"]:
    """Return how many flavour assignments have each pair of incoming partons. A mirrored one counts twice.

    Each counts with its flavour factor at `point`, which may be traced. By default it is the model's defaults.
    """
    first, second = get_parton_rows(np.array(subprocess.flavours))[:, [0, subprocess.incoming - 1]].T
    factors = subprocess.compute_flavour_factors(point or ModelPoint(subprocess.model))
    count_bins = partial(jnp.bincount, length=121) if isinstance(factors, Array) else np.bincount
    counts = count_bins(11 * first + second, factors, 121)
    return (1 + subprocess.mirrored) * counts.reshape(11, 11)


def compute_flux(momenta: Float[Array, "legs 4 n"], incoming: int) -> Float[Array, " n"]:
    """Return 1 / 2√λ(ŝ, m₁², m₂²) in pb for beams along z, or 1 / 2M in GeV⁻¹ for a decay at rest."""
    if incoming == 1:
        return 1 / (2 * momenta[0, 0])
    return PICOBARN / (4 * jnp.abs(momenta[0, 3] * momenta[1, 0] - momenta[0, 0] * momenta[1, 3]))


def compute_scale_factors(
    parameters: Parameters,
    legs: LegClasses,
    momenta: Float[Array, "legs 4 n"],
    x: Float[Array, "2 n"],
    inside: Bool[Array, " n"],
    user_scale: Array | None = None,
) -> ScaleFactors:
    """Return μR, μF, the PDFs and the running coupling. `user_scale` [n] replaces the card's central scale."""
    if user_scale is None:
        mu_r, mu_f = parameters.scales(momenta, legs)
    else:
        mu_r, mu_f = parameters.scales.apply_factors(user_scale)
    # One scale outside the PDF's grid would send the whole batch through the slower extrapolation.
    mu_r, mu_f = jnp.where(inside, mu_r, _PLACEHOLDER_SCALE), jnp.where(inside, mu_f, _PLACEHOLDER_SCALE)
    inside, mu_r, mu_f = jax.lax.optimization_barrier((inside, mu_r, mu_f))
    return ScaleFactors(
        inside, mu_r, mu_f, parameters.evaluate_pdfs(x, mu_f), parameters.compute_alpha_s_ratio(mu_r)
    )


def compute_luminosity(
    pair_counts: Float[Array | np.ndarray, "11 11 ..."], pdf_values: Float[Array, "11 2 n"]
) -> Array:
    """Return Σ_ab pair_counts[a, b] f_a(x₁) f_b(x₂). `pair_counts` is [11, 11], or [11, 11, n] for each point."""
    first_beam, second_beam = pdf_values[:, 0], pdf_values[:, 1]
    if pair_counts.ndim == 3:
        return jnp.sum(first_beam[:, None] * pair_counts * second_beam[None], (0, 1))
    return jnp.asarray(sum(first_beam * jnp.matmul(pair_counts, second_beam)))
