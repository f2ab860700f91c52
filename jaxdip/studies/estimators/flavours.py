"""Draw each point's flavour assignment, with a weight factor that keeps the derivatives unbiased.

The probabilities are constants for autodiff. The factor is the assignment's fraction of the weight over its
probability, so its derivative is that of the fraction: by the PDFs, the momenta and the model's flavour factors.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxdip.integrands.weights import get_parton_rows
from jaxdip.models.parameters import ParameterPoint
from jaxdip.processes.subprocesses import Subprocess

# A flavour factor near zero, such as |V_ub|², can have a large derivative. It is sampled as if it had this size.
_MIN_RELATIVE_FACTOR = 0.01


def sample_flavours(
    subprocesses: Sequence[Subprocess],
    subprocess_index: Int[Array, ""],
    point: ParameterPoint,
    pdf_values: Float[Array, "11 2 n"],
    uniform: Float[Array, " n"],
) -> tuple[Int[Array, "legs n"], Float[Array, " n"]]:
    """Return the PDG ids in the leg order of the amplitude, and the factor on each weight."""
    row_counts = [len(each.flavours) for each in subprocesses]
    row_count, incoming = max(row_counts), subprocesses[0].incoming
    tables = np.stack([np.resize(each.flavours, (row_count, len(each.pdg))) for each in subprocesses])
    factors = jnp.stack(
        [
            jnp.pad(each.compute_flavour_factors(point), (0, row_count - len(each.flavours)))
            for each in subprocesses
        ]
    )[subprocess_index]
    first, second = jnp.asarray(get_parton_rows(tables[..., [0, incoming - 1]]))[subprocess_index].T
    luminosities = pdf_values[first, 0] * pdf_values[second, 1]

    is_row = jnp.arange(row_count) < jnp.asarray(row_counts)[subprocess_index]
    floored_factors = is_row * jnp.maximum(factors, _MIN_RELATIVE_FACTOR * factors.max())
    odds = lax.stop_gradient(floored_factors[:, None] * jnp.abs(luminosities))
    cumulative = jnp.cumsum(odds, 0)
    rows = jnp.sum(cumulative[:-1] < (uniform * cumulative[-1])[None], 0)

    columns = jnp.arange(rows.size)
    denominator = (factors @ luminosities) * odds[rows, columns]
    numerator = factors[rows] * luminosities[rows, columns] * cumulative[-1]
    pdg = jnp.asarray(tables)[subprocess_index, rows].T
    return pdg, numerator / jnp.where(denominator != 0, denominator, 1.0)
