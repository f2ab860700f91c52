"""The second-order Taylor expansion of one subprocess's |M|² in some parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxdip.amplitudes.amplitude import Amplitude
from jaxdip.amplitudes.helicities import contract_columns
from jaxdip.amplitudes.inputs import Externals, InputValues, compute_externals, compute_input_rows
from jaxdip.amplitudes.kernel import Kernel, compute_normalisation
from jaxdip.compiling import compile_with_wide_vectors
from jaxdip.errors import CardError
from jaxdip.models.parameters import ParameterPoint
from jaxdip.reweighting.degrees import DegreeFunction
from jaxdip.reweighting.matching import Points, compute_prefactors
from jaxdip.tape import executor
from jaxdip.tape.scheduler import schedule_tape
from jaxdip.tape.taylor import NO_MONOMIAL, expand_tape, list_monomials, multiply_monomials


class _Arrays(NamedTuple):
    """The data of an expansion's compiled program.

    Attributes:
        kernel: the amplitude's kernel, with the program of the partial amplitudes' Taylor coefficients.
        values: the input values at the origin.
        term_values: those values, with one denominator or constant for each further input row of the program.
        directions: three pairs of tangents (a, b, h) of the poles and of the constants of `term_values`. A further
            input row is the derivative by s and t, at 0, of the row whose values are shifted by s a + t b + s t h.
        pairs: [2, pairs], the indices of two outputs whose product is part of |M|².
        pair_factors: the number of times that each product occurs.
        pair_terms: the index of each product's monomial in `terms`.
        terms: the monomials that |M|² has.
    """

    kernel: Kernel
    values: InputValues
    term_values: InputValues
    directions: Any
    pairs: Any
    pair_factors: Any
    pair_terms: Any
    terms: Any


def compute_taylor_coefficients(
    function: Callable[[Array], Any], variable_count: int, is_linear: bool = False
) -> Float[np.ndarray, "values monomials"]:
    """Return the coefficients at 0 of a function from [variables] to [values], by automatic differentiation."""
    origin, (first, second) = (
        jnp.zeros(variable_count),
        list_monomials(variable_count)[:, 1 + variable_count :],
    )
    value, gradient = np.asarray(function(origin)), np.asarray(jax.jacfwd(function)(origin))
    quadratic = np.zeros((len(value), len(first)))
    if not is_linear:
        hessian = np.asarray(jax.jacfwd(jax.jacfwd(function))(origin))
        quadratic = hessian[:, first - 1, second - 1] / (1 + (first == second))
    coefficients = np.column_stack([value, gradient, quadratic])
    if not np.isfinite(coefficients).all():
        raise CardError(
            "The weights have no expansion: the model is singular where the polynomial's variables are 0."
        )
    return coefficients


def _compute_term_rows(arrays: _Arrays, external: Externals, alpha_s_ratio: Array) -> Array:
    """Return the input rows that hold the non-constant Taylor coefficients of the denominators and constants."""
    values = arrays.term_values

    def compute_rows(s: Array, t: Array) -> Array:
        poles, constants = (
            start + s * a + t * b + s * t * h
            for start, (a, b, h) in zip((values.poles, values.constants), arrays.directions, strict=True)
        )
        rows = compute_input_rows(external, values._replace(poles=poles, constants=constants), alpha_s_ratio)
        return rows[len(external.rows) :]

    return jax.jvp(lambda s: jax.jvp(partial(compute_rows, s), (0.0,), (1.0,))[1], (0.0,), (1.0,))[1]


def _compute_block(arrays: _Arrays, work: Array, inputs: Array) -> tuple[Array, Array]:
    """Return the work array, and the colour sum's coefficient of each monomial in `arrays.terms`."""
    work, amplitudes = executor.run_program(arrays.kernel.program, work, inputs)
    entry_count, flow_count, *_ = amplitudes.shape
    components = jnp.matmul(
        jnp.broadcast_to(
            arrays.kernel.colour_matrix_sqrt, (entry_count, *arrays.kernel.colour_matrix_sqrt.shape)
        ),
        amplitudes.reshape(entry_count, flow_count, -1),
        precision="highest",
    ).reshape(entry_count, -1, inputs.shape[1])
    products = jax.lax.map(
        lambda pair: contract_columns(components[pair[0]], components[pair[1]]), arrays.pairs.T
    )
    return work, jax.ops.segment_sum(
        arrays.pair_factors[:, None] * products, arrays.pair_terms, len(arrays.terms)
    )


@compile_with_wide_vectors
def _compute_terms(arrays: _Arrays, external: Externals, alpha_s_ratio: Array, count: Array) -> Array:
    rows = compute_input_rows(external, arrays.values, alpha_s_ratio)
    rows = jnp.concatenate([rows, _compute_term_rows(arrays, external, alpha_s_ratio)])
    sums = executor.map_blocks(partial(_compute_block, arrays), (arrays.kernel.program,), rows, count)
    return sums * compute_normalisation(arrays.kernel, external, arrays.values)[None]


def _build_directions(
    coefficients: np.ndarray, rows: np.ndarray, monomials: np.ndarray, variable_count: int
) -> Any:
    """Return the tangents (a, b, h) for the `monomials` of the `rows` of `coefficients` [..., rows, monomials]."""
    first, second = list_monomials(variable_count)[:, monomials]
    # The coefficient of a square is half of the second derivative.
    a = coefficients[..., rows, first] * (first > 0) / (1 + (first == second))
    return np.stack([a, coefficients[..., rows, second], coefficients[..., rows, monomials]])


def _list_pairs(entries: np.ndarray, order_matrix: np.ndarray, variable_count: int) -> tuple[np.ndarray, ...]:
    """Return the pairs of `entries` (class, monomial) that contribute to |M|², their factors and their monomials."""
    classes, monomials = entries
    pairs = np.array(np.triu_indices(len(classes)))
    products = multiply_monomials(monomials[pairs[0]], monomials[pairs[1]], variable_count)
    factors = order_matrix[classes[pairs[0]], classes[pairs[1]]] * (1 + (pairs[0] != pairs[1]))
    is_used = (products != NO_MONOMIAL) & (factors != 0)
    return pairs[:, is_used], factors[is_used], products[is_used]


class Expansion:
    """The Taylor coefficients of an amplitude's |M|² at `origin`, in the variables of `build_point`."""

    def __init__(
        self,
        amplitude: Amplitude,
        origin: ParameterPoint,
        build_point: Callable[[Array], ParameterPoint],
        variable_count: int,
        get_degree: DegreeFunction,
    ) -> None:
        self._amplitude, self._origin = amplitude, origin
        subprocess, tape, table = (
            amplitude.subprocess,
            amplitude.recorded.tape,
            amplitude.recorded.input_table,
        )
        values, pole_count = table.evaluate_expressions(subprocess, origin), len(table.poles)

        def evaluate_inputs(variables: Array) -> Array:
            varied = table.evaluate_expressions(subprocess, build_point(variables))
            return jnp.concatenate([jnp.ravel(varied.poles), varied.constants])

        is_linear = max(map(get_degree, (*table.poles, *table.constants))) <= 1
        coefficients = compute_taylor_coefficients(evaluate_inputs, variable_count, is_linear)
        poles, constants = (
            coefficients[: 2 * pole_count].reshape(2, pole_count, -1),
            coefficients[2 * pole_count :],
        )
        # A denominator has each term of its pole, and each product of two linear ones.
        in_pole, (first, second) = poles.any(0), list_monomials(variable_count)
        in_pole[:, 0] = True
        in_denominator = in_pole | (in_pole[:, first] & in_pole[:, second])
        in_legs = np.tile(second == 0, (tape.input_count - pole_count - len(constants), 1))
        has_coefficient = np.concatenate([in_legs, in_denominator, constants != 0])

        by_class = tape.outputs.reshape(len(amplitude.recorded.order_matrix), -1, tape.outputs.row.shape[1])
        expanded, entries = expand_tape(tape._replace(outputs=by_class), has_coefficient, variable_count)
        pairs, pair_factors, products = _list_pairs(entries, amplitude.recorded.order_matrix, variable_count)
        self.terms, pair_terms = np.unique(products, return_inverse=True)
        if not self.terms.size:
            return
        pole_rows, pole_terms = np.nonzero(in_denominator & (second > 0))
        constant_rows, constant_terms = np.nonzero((constants != 0) & (second > 0))
        term_values = values._replace(
            **{
                name: np.take(column, rows, axis)
                for names, rows, axis in (
                    (("denominator_legs", "is_imaginary"), pole_rows, 0),
                    (("poles", "vetoed_masses"), pole_rows, 1),
                    (("constants", "dimensions", "strong_powers"), constant_rows, 0),
                )
                for name in names
                if (column := getattr(values, name)) is not None
            }
        )
        directions = (
            _build_directions(poles, pole_rows, pole_terms, variable_count),
            _build_directions(constants, constant_rows, constant_terms, variable_count),
        )
        program = schedule_tape(expanded, executor.get_layout().lane_count, np.float64)
        kernel = amplitude.get_kernel()._replace(program=program)
        # On the host, the arrays can go to the device of any worker.
        self._arrays = jax.tree.map(
            np.asarray,
            _Arrays(kernel, values, term_values, directions, pairs, pair_factors, pair_terms, self.terms),
        )

    def evaluate_batch(self, points: Points, count: int) -> Float[np.ndarray, "terms n"]:
        """Return the coefficient in |M|² of each monomial in `terms`, for the first `count` points."""
        if not self.terms.size:
            return np.zeros((0, len(points.assignment)))
        external = compute_externals(self._amplitude.subprocess, points.momenta, self._arrays.values)
        terms = np.asarray(_compute_terms(self._arrays, external, points.alpha_s_ratio, count))
        return terms * compute_prefactors(self._amplitude, points, self._origin)
