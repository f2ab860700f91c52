"""JVP rules for a Monte Carlo sum on fixed random numbers. They track which inputs are differentiated at each order.

A first derivative is a forward-mode Jacobian where that is small, because it compiles in far less memory than
reverse mode. How a second derivative is computed depends on the inputs of its two orders:

- If those of either order only rescale the weights, autodiff is exact.
- If both move the points, but never across a cut or a bin edge, it is a central difference of the first derivative.
  The phase-space maps are defined piecewise, and autodiff would miss the δ terms at the moving breakpoints.
- Otherwise it needs the derivative of a boundary term, whose variance is too large to be useful, and is rejected.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxdip.errors import CardError

MAX_FORWARD_SIZE = 32

# From a pytree of inputs to (auxiliary outputs, main outputs). Finite differences apply to the main outputs only.
type Estimator = Callable[[Any], tuple[Any, Any]]


class InputEffect(NamedTuple):
    """What a change of one input does at fixed random numbers."""

    moves_geometry: bool  # it changes the momenta, a cut, a bin edge or the observable
    crosses_boundary: bool = False  # points enter or leave the cuts or a bin
    relative_step: float = 0.0  # for a central difference; it is absolute for an input of zero


def get_leaf_names(tree: Any) -> list[str]:
    """Return the path of each leaf, such as "model.z_mass"."""
    return [
        jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(tree)
    ]


def _get_active_tangents(tangents: list[Any]) -> dict[int, Any]:
    """Return the tangents that are not symbolic zeros, by index."""
    return {
        index: tangent
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero) and jnp.issubdtype(tangent.dtype, jnp.inexact)
    }


def _apply_with_jvp(function: Callable[[Any], Any], rule: Callable[..., tuple[Any, Any]], inputs: Any) -> Any:
    """Return `function(inputs)`, whose JVP is `rule(inputs, indices, names, direction)`.

    `indices` and `names` identify the leaves whose tangents are not symbolic zeros, and `direction` is those tangents
    as one vector. JAX sees a flat list, so that no data class is constructed from symbolic zeros.
    """
    (leaves, structure), names = jax.tree.flatten(inputs), get_leaf_names(inputs)

    def compute_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        active = _get_active_tangents(tangents[0])
        active_names = tuple(names[index] for index in active)
        return rule(
            jax.tree.unflatten(structure, primals[0]), tuple(active), active_names, ravel_pytree(active)[0]
        )

    wrapped = jax.custom_jvp(lambda leaves: function(jax.tree.unflatten(structure, leaves)))
    wrapped.defjvp(compute_jvp, symbolic_zeros=True)
    return wrapped(leaves)


def select_leaves(inputs: Any, indices: tuple[int, ...]) -> tuple[Array, Callable[[Array], Any]]:
    """Return the leaves at `indices` as one vector, and a function that rebuilds `inputs` from such a vector."""
    leaves, structure = jax.tree.flatten(inputs)
    vector, unravel = ravel_pytree({index: leaves[index] for index in indices})
    return vector, lambda x: jax.tree.unflatten(structure, (dict(enumerate(leaves)) | unravel(x)).values())


@dataclass(frozen=True)
class DerivativeRules:
    """The rules for an estimator that is already differentiated by the leaves named in each entry of `orders`."""

    get_effect: Callable[[str], InputEffect]
    orders: tuple[tuple[str, ...], ...] = ()
    # It gets the leaf names of each order, and raises for a leaf that has no derivative.
    validate_order: Callable[[tuple[str, ...]], None] | None = None

    def wrap_estimator(
        self, estimator: Estimator, compute_jacobian: Callable[[tuple[int, ...], Any], Any] | None = None
    ) -> Estimator:
        """Return `estimator` with these rules as its JVP.

        For a first derivative, `compute_jacobian(indices, inputs)` may replace the forward-mode Jacobian. It returns
        the outputs, and their Jacobians by the leaves at `indices` as a last axis.
        """

        def compute_jvp(
            inputs: Any, indices: tuple[int, ...], names: tuple[str, ...], direction: Array
        ) -> Any:
            is_small = direction.size <= MAX_FORWARD_SIZE
            steps = self._choose_steps(names, allow_differences=is_small)
            next_rules = self.add_order(names)
            if not is_small:
                vector, rebuild = select_leaves(next_rules._wrap_inputs(inputs), indices)
                return jax.jvp(lambda x: estimator(rebuild(x)), (vector,), (direction,))
            differentiate = (
                partial(compute_jacobian, indices)
                if compute_jacobian
                else partial(_compute_jacobian, estimator, indices, steps)
            )
            outputs, jacobian = next_rules.wrap_estimator(differentiate)(inputs)
            return outputs, jax.tree.map(lambda matrix: matrix @ direction, jacobian)

        return partial(_apply_with_jvp, estimator, compute_jvp)

    def add_order(self, names: tuple[str, ...]) -> DerivativeRules:
        """Return the rules for the derivative by the leaves in `names`."""
        if self.validate_order:
            self.validate_order(names)
        return replace(self, orders=(*self.orders, names))

    def _wrap_inputs(self, inputs: Any) -> Any:
        """Return `inputs`, with a JVP that raises unless plain autodiff is exact."""

        (leaves, structure), names = jax.tree.flatten(inputs), get_leaf_names(inputs)
        return jax.tree.unflatten(structure, self._wrap_leaves(names, leaves))

    def _wrap_leaves(self, names: list[str], leaves: list[Any]) -> list[Any]:
        def compute_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
            active_names = tuple(names[index] for index in _get_active_tangents(tangents[0]))
            self._choose_steps(active_names, allow_differences=False)
            return self.add_order(active_names)._wrap_leaves(names, primals[0]), tangents[0]

        identity = jax.custom_jvp(lambda leaves: leaves)
        identity.defjvp(compute_jvp, symbolic_zeros=True)
        return identity(leaves)

    def _choose_steps(self, names: tuple[str, ...], *, allow_differences: bool) -> dict[str, float]:
        """Return the relative step of each leaf that needs a central difference, or raise CardError."""
        if not self.orders:
            return {}
        if len(self.orders) > 1:
            raise CardError("A cross section has first and second derivatives, but no higher ones.")
        inner, outer = (
            {name: effect for name in order if (effect := self.get_effect(name)).moves_geometry}
            for order in (self.orders[0], names)
        )
        if not inner or not outer:
            return {}
        if crossing := [name for name, effect in (inner | outer).items() if effect.crosses_boundary]:
            raise CardError(
                f"This second derivative is not supported: {crossing[0]} moves points across a cut or a bin edge, "
                'and only first derivatives include that term. For the model, use estimate(by=("model", "model")). '
                "Otherwise take a finite difference of the first derivative."
            )
        if not allow_differences:
            raise CardError(
                f"The second derivative by {next(iter(outer))} is supported only with at most "
                f"{MAX_FORWARD_SIZE} differentiated numbers at each order. Differentiate by `pdf` separately."
            )
        return {name: effect.relative_step for name, effect in outer.items()}


def _compute_jacobian(
    estimator: Estimator, indices: tuple[int, ...], steps: dict[str, float], inputs: Any
) -> tuple[Any, Any]:
    """Return the outputs, and their Jacobian by the leaves at `indices` as a last axis.

    The main outputs' columns for the scalar leaves named in `steps` are central differences.
    """
    vector, rebuild = select_leaves(inputs, indices)

    def evaluate_at(x: Array) -> tuple[Any, Any]:
        return estimator(rebuild(x))

    def compute_column(direction: Array) -> tuple[Any, Any]:
        return jax.jvp(evaluate_at, (vector,), (direction,))

    outputs, jacobian = jax.vmap(compute_column, out_axes=(None, -1))(jnp.eye(vector.size))
    if not steps:
        return outputs, jacobian

    names, leaves = get_leaf_names(inputs), jax.tree.leaves(inputs)
    relative_steps = np.concatenate([np.full(leaves[k].size, steps.get(names[k], 0.0)) for k in indices])
    (columns,) = np.nonzero(relative_steps)
    step_sizes = relative_steps[columns] * jnp.where(vector[columns] == 0, 1.0, vector[columns])
    shifts = jnp.eye(vector.size)[columns] * step_sizes[:, None]
    shifted_outputs = lax.map(
        lambda shift: evaluate_at(vector + shift)[1], jnp.concatenate([shifts, -shifts])
    )

    def replace_columns(matrix: Array, shifted: Array) -> Array:
        upper, lower = jnp.split(jnp.moveaxis(shifted, 0, -1), 2, -1)
        return matrix.at[..., columns].set((upper - lower) / jnp.broadcast_to(2 * step_sizes, upper.shape))

    return outputs, (jacobian[0], jax.tree.map(replace_columns, jacobian[1], shifted_outputs))
