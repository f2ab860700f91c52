"""Choose each event's flavour assignment: first the incoming pair by its luminosity, then a row with that pair."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdip.amplitudes.helicities import draw_index
from jaxdip.integrands.weights import get_parton_rows
from jaxdip.models.parameters import ParameterPoint
from jaxdip.processes.subprocesses import Subprocess

_PARTON_COUNT = 11  # the rows of an array of PDF values


class FlavourTable(NamedTuple):
    """The flavour assignments of all subprocesses, one after another. A draw is logarithmic in their number.

    A group is the set of assignments with one subprocess and one incoming pair of partons.
    """

    pdg: Int[Any, "assignments legs"]  # padded with 0 to the largest leg count
    grouped_rows: Int[Any, " entries"]  # the assignments with a positive flavour factor, group by group
    cumulative: Float[Any, " entries"]  # their factors, which in group g add up from g to exactly g + 1
    first_groups: Int[Any, " subprocesses"]
    group_factors: Float[Any, "subprocesses pairs"]  # the summed factors of each group, padded with 0
    parton_rows: Int[
        Any, "subprocesses 2 pairs"
    ]  # the rows of each group's partons in an array of PDF values


def build_flavour_table(subprocesses: Sequence[Subprocess], point: ParameterPoint) -> FlavourTable:
    """Return the table of `subprocesses`, with their flavour factors at `point`."""
    leg_count = max(len(subprocess.pdg) for subprocess in subprocesses)
    pdg = np.concatenate(
        [np.pad(each.flavours, ((0, 0), (0, leg_count - len(each.pdg)))) for each in subprocesses]
    )
    factors = np.concatenate([subprocess.compute_flavour_factors(point) for subprocess in subprocesses])

    shape = len(subprocesses), _PARTON_COUNT, _PARTON_COUNT
    partons = get_parton_rows(pdg[:, [0, subprocesses[0].incoming - 1]])
    row_counts = [len(subprocess.flavours) for subprocess in subprocesses]
    keys = np.ravel_multi_index((np.repeat(np.arange(shape[0]), row_counts), *partons.T), shape)
    rows = np.flatnonzero(np.isfinite(factors) & (factors > 0))
    rows = rows[np.argsort(keys[rows], kind="stable")]
    group_keys, starts = np.unique(keys[rows], return_index=True)
    sums = [np.cumsum(each) for each in np.split(factors[rows], starts[1:])]

    owners, *group_partons = np.unravel_index(group_keys, shape)
    first_groups = np.searchsorted(owners, np.arange(shape[0]))
    pair_indices = np.arange(owners.size) - first_groups[owners]
    group_factors = np.zeros((shape[0], pair_indices.max() + 1))
    group_factors[owners, pair_indices] = [each[-1] for each in sums]
    parton_rows = np.zeros((shape[0], 2, group_factors.shape[1]), np.int32)
    parton_rows[owners, :, pair_indices] = np.transpose(group_partons)
    cumulative = np.concatenate([group + each / each[-1] for group, each in enumerate(sums)])
    return FlavourTable(pdg.astype(np.int32), rows, cumulative, first_groups, group_factors, parton_rows)


def sample_flavours(
    table: FlavourTable, subprocess_index: Any, pdf_values: Float[Any, "11 2 n"], uniforms: Float[Any, "2 n"]
) -> tuple[Int[Array, " n"], Int[Array, "2 n"]]:
    """Draw in proportion to |luminosity| × |M|². Return the rows of `table.pdg`, and both partons' PDF rows."""
    parton_rows = table.parton_rows[subprocess_index]
    luminosity = pdf_values[parton_rows[0], 0] * pdf_values[parton_rows[1], 1]
    pair_index = draw_index(jnp.abs(luminosity) * table.group_factors[subprocess_index][:, None], uniforms[0])
    group = table.first_groups[subprocess_index] + pair_index
    position = jnp.minimum(group + uniforms[1], jnp.nextafter(group + 1.0, 0))
    return table.grouped_rows[jnp.searchsorted(table.cumulative, position, "right")], parton_rows[
        :, pair_index
    ]


def gather_pdf_values(
    pdf_values: Float[Array, "11 2 n"], parton_rows: Int[Array, "2 n"]
) -> Float[Array, "2 n"]:
    """Return the PDF value of each event's two partons."""
    return jnp.take_along_axis(pdf_values, parton_rows[None], 0)[0]
