"""The compiled programs that evaluate any amplitude's tape and colour sum."""

import itertools
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdip.amplitudes.helicities import HelicityTable, compute_spin_rotations, contract_columns, draw_states
from jaxdip.amplitudes.inputs import Externals, InputValues, compute_input_rows
from jaxdip.compiling import compile_with_wide_vectors
from jaxdip.tape import executor
from jaxdip.tape.scheduler import Program
from jaxdip.workers import is_cpu_backend


class Kernel(NamedTuple):
    """The arrays that define an amplitude, in one precision. Kernels of equal shapes share compiled programs."""

    program: Program
    colour_matrix_sqrt: Array | np.ndarray  # R, for which RᵀR is the colour matrix
    order_matrix: Array | np.ndarray  # which classes of diagrams interfere
    is_leading_flow: Array | np.ndarray  # for each flow, whether an event may be given it
    averaging_factor: (
        Array | np.ndarray
    )  # over initial colours and helicities, with the identical-particle factor
    alpha_s_power: Array | np.ndarray


class _ColourSum(NamedTuple):
    """The colour sum [1, n]. The other fields belong to the sum of all classes of diagrams."""

    total: Array
    components: Array  # in an orthonormal colour basis, [rank, columns, n]
    squared_norms: Array  # of the components, [rank, n]
    flows: Array  # the partial amplitudes, [flows, columns, n]


def _sum_colours(kernel: Kernel, amplitudes: Array) -> _ColourSum:
    by_class = jnp.split(amplitudes, len(kernel.order_matrix))
    rotated = [jnp.tensordot(kernel.colour_matrix_sqrt, each, 1, precision="highest") for each in by_class]
    components = reduce(jnp.add, rotated)
    terms = squared_norms = contract_columns(components, components)
    if len(rotated) > 1:
        pairs = itertools.product(enumerate(rotated), repeat=2)
        terms = reduce(
            jnp.add, (kernel.order_matrix[i, j] * contract_columns(a, b) for (i, a), (j, b) in pairs)
        )
    return _ColourSum(terms.sum(0, keepdims=True), components, squared_norms, reduce(jnp.add, by_class))


def _compute_colour_sum(kernel: Kernel, work: Array, inputs: Array) -> tuple[Array, Array]:
    """Return the work array and the colour sum."""
    work, amplitudes = executor.run_program(kernel.program, work, inputs)
    return work, _sum_colours(kernel, amplitudes).total


def _compute_colour_sum_gradient(
    kernel: Kernel, adjoint: Program, work: Array, inputs: Array
) -> tuple[Array, Array]:
    """Return the work array, and the colour sum followed by its derivative by each input row."""
    work, amplitudes = executor.run_program(kernel.program, work, inputs)
    amplitudes = amplitudes.reshape(len(amplitudes), -1)
    matrix = jnp.kron(kernel.order_matrix, kernel.colour_matrix_sqrt.T @ kernel.colour_matrix_sqrt)
    coloured = jnp.matmul(matrix, amplitudes, precision="highest")
    total = jnp.sum((coloured * amplitudes).reshape(-1, inputs.shape[1]), 0, keepdims=True)
    seeds = 2 * coloured.reshape(-1, inputs.shape[1])
    work, gradient = executor.run_program(adjoint, work, jnp.concatenate([inputs, seeds]))
    return work, jnp.concatenate([total, gradient])


def compute_normalisation(kernel: Kernel, external: Externals, values: InputValues) -> Array:
    """Return the factor from the colour sum to |M|²: averaging, the strong coupling and the energy unit."""
    dimension = 8 - 2 * len(external.momenta)
    return (
        kernel.averaging_factor
        * (4 * jnp.pi * values.alpha_s) ** kernel.alpha_s_power
        * external.unit**dimension
    )


@compile_with_wide_vectors
def compute_m2(
    kernel: Kernel, external: Externals, values: InputValues, count: Array, alpha_s_ratio: Array | None = None
) -> Array:
    """Return |M|² for the first `count` points."""
    colour_sum = executor.map_blocks(
        partial(_compute_colour_sum, kernel),
        (kernel.program,),
        compute_input_rows(external, values, alpha_s_ratio),
        count,
    )
    return colour_sum[0] * compute_normalisation(kernel, external, values)


def compute_m2_and_states(
    kernel: Kernel,
    table: HelicityTable,
    external: Externals,
    values: InputValues,
    count: Array,
    alpha_s_ratio: Array | None,
    uniforms: Array,
) -> tuple[Array, Array]:
    """Return |M|², and the indices [2, n] of the helicities and the flow that three rows of `uniforms` select.

    Negative `uniforms` request only |M|². A CPU then skips the draw; on an accelerator, a branch would stall the host.
    """
    rows = compute_input_rows(external, values, alpha_s_ratio)

    def run_block(work: Array, inputs: Array) -> tuple[Array, Array]:
        work, amplitudes = executor.run_program(kernel.program, work, inputs[: len(rows)])
        total, components, squared_norms, flows = _sum_colours(kernel, amplitudes)

        def draw_indices() -> Array:
            is_leading_flow = jnp.asarray(kernel.is_leading_flow)
            indices = draw_states(
                table, components, squared_norms, flows, is_leading_flow, inputs[len(rows) :]
            )
            return jnp.stack(indices).astype(total.dtype)

        if is_cpu_backend():
            indices = jax.lax.cond(
                uniforms[0, 0] < 0, lambda: jnp.zeros((2, total.shape[1]), total.dtype), draw_indices
            )
        else:
            indices = draw_indices()
        return work, jnp.concatenate([total, indices])

    rotations = compute_spin_rotations(table.rotated_legs, external, jnp.asarray(values.masses))
    inputs = jnp.concatenate([rows, uniforms[:3], rotations])
    result = executor.map_blocks(run_block, (kernel.program,), inputs, count)
    return result[0] * compute_normalisation(kernel, external, values), result[1:].astype(jnp.int32)


@jax.jit
def map_colour_sums(kernel: Kernel, adjoint: Program | None, rows: Array) -> Array:
    """Return the colour sum for the input `rows`, followed by its gradient if `adjoint` is given."""
    if adjoint is None:
        return executor.map_blocks(partial(_compute_colour_sum, kernel), (kernel.program,), rows)
    return executor.map_blocks(
        partial(_compute_colour_sum_gradient, kernel, adjoint), (kernel.program, adjoint), rows
    )
