"""SOAP (arXiv:2409.11321): Adam in the eigenbasis of Shampoo's preconditioner, as an optax transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array


class _MatrixState(NamedTuple):
    """The optimiser state of one weight matrix. Both Adam moments are stored in the eigenbasis."""

    first_moment: Array
    second_moment: Array
    covariances: tuple[Array, Array]  # of the gradient's rows and of its columns
    eigenbases: tuple[Array, Array]


class SoapState(NamedTuple):
    step_count: Array
    matrices: list[_MatrixState]


def scale_by_soap(b1: float = 0.95, b2: float = 0.99, period: int = 32) -> optax.GradientTransformation:
    """Precondition a pytree of matrices with Adam's decay rates `b1` and `b2`, rediagonalising every `period` steps."""

    def init_matrix(matrix: Array) -> _MatrixState:
        left, right = (jnp.eye(size, dtype=matrix.dtype) for size in matrix.shape)
        return _MatrixState(0 * matrix, 0 * matrix, (0 * left, 0 * right), (left, right))

    def init_state(parameters: Any) -> SoapState:
        return SoapState(
            jnp.zeros((), jnp.int32), [init_matrix(matrix) for matrix in jax.tree.leaves(parameters)]
        )

    def update_matrix(gradient: Array, state: _MatrixState, step_count: Array) -> tuple[Array, _MatrixState]:
        left, right = state.eigenbases
        rotated = left.T @ gradient @ right
        first_moment = b1 * state.first_moment + (1 - b1) * rotated
        second_moment = b2 * state.second_moment + (1 - b2) * rotated**2
        direction = (
            first_moment / (1 - b1**step_count) / (jnp.sqrt(second_moment / (1 - b2**step_count)) + 1e-12)
        )
        row_covariance, column_covariance = state.covariances
        covariances = (
            b2 * row_covariance + gradient @ gradient.T,
            b2 * column_covariance + gradient.T @ gradient,
        )
        return left @ direction @ right.T, _MatrixState(
            first_moment, second_moment, covariances, state.eigenbases
        )

    def update_eigenbases(state: _MatrixState) -> _MatrixState:
        left, right = (
            jnp.linalg.eigh(covariance, symmetrize_input=False)[1] for covariance in state.covariances
        )
        left_rotation, right_rotation = left.T @ state.eigenbases[0], state.eigenbases[1].T @ right
        first_moment = left_rotation @ state.first_moment @ right_rotation
        second_moment = left_rotation**2 @ state.second_moment @ right_rotation**2
        return _MatrixState(first_moment, second_moment, state.covariances, (left, right))

    def update_state(gradients: Any, state: SoapState, parameters: Any = None) -> tuple[Any, SoapState]:
        leaves, tree = jax.tree.flatten(gradients)
        step_count = state.step_count + 1
        updates = [
            update_matrix(gradient, matrix, step_count.astype(jnp.float32))
            for gradient, matrix in zip(leaves, state.matrices, strict=True)
        ]
        matrices = jax.lax.cond(
            step_count % period == 2,
            lambda matrices: [update_eigenbases(matrix) for matrix in matrices],
            lambda matrices: matrices,
            [matrix for _, matrix in updates],
        )
        return jax.tree.unflatten(tree, [direction for direction, _ in updates]), SoapState(
            step_count, matrices
        )

    return optax.GradientTransformation(init_state, update_state)
