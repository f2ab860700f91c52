"""The squared amplitude of one colour assignment: the coherent sum of its flows, summed over helicities.

Flows that differ by a permutation of the outgoing gluons share one small tape. The points of a batch are grouped
by the tapes that they need, so that each runs on full blocks.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxdip.amplitudes.colour import Links
from jaxdip.amplitudes.colour_assignments import build_link_table, list_flows, match_link_indices
from jaxdip.amplitudes.inputs import Externals, InputValues, compute_externals, compute_input_rows
from jaxdip.amplitudes.kernel import Kernel, compute_normalisation
from jaxdip.amplitudes.recursion import record_flows
from jaxdip.compiling import LastCallCache, compile_with_wide_vectors
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.particles import GLUON
from jaxdip.processes.subprocesses import Subprocess
from jaxdip.tape import executor
from jaxdip.tape.scheduler import pad_programs, schedule_tape

_BATCH_SIZE = 256  # points in one call of a tape


class _FlowImage(NamedTuple):
    """`flow` is evaluated by the tape of `representative`, with its legs permuted by `order`."""

    flow: Links
    representative: Links
    order: tuple[int, ...]


def _iter_flow_images(subprocess: Subprocess) -> Iterator[_FlowImage]:
    legs = range(len(subprocess.pdg))
    gluons = [leg for leg in legs[subprocess.incoming :] if subprocess.pdg[leg] == GLUON]
    gluons = [leg for leg in gluons if subprocess.identical_leg_ids[leg] == gluons[0]]
    seen = set()
    for flow in list_flows(subprocess):
        for permuted in itertools.permutations(gluons) if flow not in seen else ():
            order = tuple(permuted[gluons.index(leg)] if leg in gluons else leg for leg in legs)
            if (image := frozenset((order[right], order[left]) for right, left in flow)) not in seen:
                seen.add(image)
                yield _FlowImage(image, flow, order)


@compile_with_wide_vectors
def _compute_partial_amplitudes(
    kernel: Kernel, external: Externals, values: InputValues, count: Array, alpha_s_ratio: Array | None
) -> Array:
    rows = compute_input_rows(external, values, alpha_s_ratio)
    amplitudes = executor.map_blocks(
        partial(executor.run_program, kernel.program), (kernel.program,), rows, count
    )
    return (amplitudes * compute_normalisation(kernel, external, values)[None] ** 0.5).T


class SampledAmplitude:
    """Its sum over all assignments is the |M|² of the colour-summed amplitude."""

    def __init__(self, subprocess: Subprocess, get_summed_kernel: Callable[[type], Kernel]) -> None:
        self._subprocess, self._get_summed_kernel = subprocess, get_summed_kernel
        images = list(_iter_flow_images(subprocess))
        self._tapes, table = record_flows(subprocess, {each.representative for each in images})
        self._get_input_values = LastCallCache(partial(table.evaluate_expressions, subprocess))
        images, known = [each for each in images if each.representative in self._tapes], list(self._tapes)
        self._links = build_link_table(tuple(each.flow for each in images), len(subprocess.pdg))
        self._tape_indices = np.array([known.index(each.representative) for each in images])
        self._orders = np.array([each.order for each in images])
        shape = self._tapes[known[0]].outputs.row.shape
        columns = np.arange(np.prod(shape)).reshape(shape)
        self._columns = np.array([columns.transpose(*np.argsort(each), -1).ravel() for each in self._orders])
        self._kernels: dict[tuple, list[Kernel]] = {}

    @cached_property
    def operation_counts(self) -> tuple[int, int]:
        """As `Amplitude.operation_counts`, for an assignment in which the three colours are equally frequent."""
        links = int(self._links[0].sum())
        colours = np.arange(links) % 3
        fraction = np.mean(
            [np.array_equal(colours[list(each)], colours) for each in itertools.permutations(range(links))]
        )
        products = np.array([tape.terms.target.size for tape in self._tapes.values()])
        return round(2 * fraction * products[self._tape_indices].sum()), 0

    def _get_kernels(self, dtype: type) -> list[Kernel]:
        if (key := (dtype, jax.config.jax_default_device)) not in self._kernels:
            shared = self._get_summed_kernel(dtype)
            flat = (tape._replace(outputs=tape.outputs.reshape(-1)) for tape in self._tapes.values())
            programs = pad_programs(
                [schedule_tape(tape, executor.get_layout().lane_count, dtype) for tape in flat]
            )
            self._kernels[key] = [jax.device_put(shared._replace(program=each)) for each in programs]
        return self._kernels[key]

    def __call__(
        self,
        points: Float[np.ndarray, "legs 6 n"],
        model: ParameterPoint,
        dtype: type = np.float64,
        alpha_s_ratio: Float[np.ndarray, " n"] | None = None,
    ) -> Float[np.ndarray, " n"]:
        """Return |M|² for `points`, which hold each leg's momentum and then its two colour indices.

        `alpha_s_ratio` is as in `Amplitude.evaluate_batch`.
        """
        inputs = self._get_input_values(model)
        flow, point = np.nonzero(self._links @ ~match_link_indices(points[:, 4:]) == 0)
        momenta, sums = points[:, :4].transpose(2, 0, 1), np.zeros((points.shape[-1], self._columns.shape[1]))
        for tape_index, kernel in enumerate(self._get_kernels(dtype)):
            selected = np.flatnonzero(self._tape_indices[flow] == tape_index)
            for start in range(0, selected.size, _BATCH_SIZE):
                group = selected[start : start + _BATCH_SIZE]
                padded = np.resize(group, _BATCH_SIZE)
                permuted = momenta[point[padded, None], self._orders[flow[padded]]].transpose(1, 2, 0)
                ratio = None if alpha_s_ratio is None else alpha_s_ratio[point[padded]]
                external = compute_externals(self._subprocess, permuted, inputs)
                values = _compute_partial_amplitudes(kernel, external, inputs, group.size, ratio)
                values = np.take_along_axis(np.asarray(values)[: group.size], self._columns[flow[group]], 1)
                # A point occurs once for each flow, so the indices of one in-place addition are distinct.
                for rows in np.split(np.arange(group.size), np.flatnonzero(np.diff(flow[group])) + 1):
                    sums[point[group[rows]]] += values[rows]
        return np.einsum("pc,pc->p", sums, sums)
