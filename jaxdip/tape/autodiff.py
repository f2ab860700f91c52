"""A JAX primitive for a scalar function of each point with a custom gradient.

JAX's reverse mode would store the work array at every step of the tape's loop, and its `vmap` would allocate one work
array per point. This primitive instead merges mapped axes into the batch axis, and computes a tangent as
gradient · dx. Second derivatives are Hessian-vector products, whose transpose is the same product by symmetry.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Float

# The values of the primitive's `order` parameter. Only _HESSIAN has a second operand, the direction.
_VALUE, _GRADIENT, _HESSIAN = range(3)


@dataclass(frozen=True)
class PointwiseFunction:
    """A twice differentiable function that maps each column of x [rows, n] to a scalar.

    Attributes:
        value: maps x to the values.
        value_and_gradient: maps x to the values in row 0, followed by their derivatives by each row of x.
    """

    value: Callable[[Array], Float[Array, "1 n"]]
    value_and_gradient: Callable[[Array], Float[Array, "1+rows n"]]

    def __call__(self, x: Float[Array, "rows n"]) -> Float[Array, " n"]:
        return _primitive.bind(x, function=self, order=_VALUE)[0]


def _evaluate_primitive(x: Array, *direction: Array, function: PointwiseFunction, order: int) -> Array:
    if order == _HESSIAN:
        return jax.jvp(function.value_and_gradient, (x,), direction)[1][1:]
    return function.value(x) if order == _VALUE else function.value_and_gradient(x)


def _infer_result_shape(x: Any, *_: Any, function: PointwiseFunction, order: int) -> Any:
    row_count, point_count = x.shape
    return x.update(shape=((1, 1 + row_count, row_count)[order], point_count), weak_type=False)


def _fold_mapped_axis(
    arrays: tuple[Array, ...], axes: tuple[int | None, ...], **params: Any
) -> tuple[Array, int]:
    axis_size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    aligned = [
        jnp.repeat(x[:, None], axis_size, 1) if axis is None else jnp.moveaxis(x, axis, 1)
        for x, axis in zip(arrays, axes, strict=True)
    ]
    result = _primitive.bind(*(x.reshape(len(x), -1) for x in aligned), **params)
    return result.reshape(len(result), axis_size, -1), 1


def _compute_jvp(
    primals: tuple[Array, ...], tangents: tuple[Any, ...], *, function: PointwiseFunction, order: int
) -> tuple[Array, Array]:
    def bind_order(order: int, *direction: Array) -> Array:
        return _primitive.bind(primals[0], *direction, function=function, order=order)

    if order == _HESSIAN:
        if not isinstance(tangents[0], ad.Zero):
            raise NotImplementedError("Amplitudes have first and second derivatives, but no higher ones.")
        return bind_order(_HESSIAN, primals[1]), bind_order(_HESSIAN, tangents[1])
    value_and_gradient = bind_order(_GRADIENT)
    value_tangent = jnp.sum(value_and_gradient[1:] * tangents[0], 0, keepdims=True)
    if order == _VALUE:
        return value_and_gradient[:1], value_tangent
    return value_and_gradient, jnp.concatenate([value_tangent, bind_order(_HESSIAN, tangents[0])])


def _transpose_hessian_product(cotangent: Any, x: Array, _: Any, **params: Any) -> tuple[None, Array]:
    return None, _primitive.bind(x, ad.instantiate_zeros(cotangent), **params)


_primitive = Primitive("pointwise")
_primitive.def_impl(_evaluate_primitive)
_primitive.def_abstract_eval(_infer_result_shape)
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate_primitive, multiple_results=False))
batching.primitive_batchers[_primitive] = _fold_mapped_axis
ad.primitive_jvps[_primitive] = _compute_jvp
ad.primitive_transposes[_primitive] = _transpose_hessian_product
