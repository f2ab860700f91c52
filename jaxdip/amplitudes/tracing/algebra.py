"""Bilinear algebra on symbolic complex arrays, whose operations are recorded on a tape.

A current has the axes [flow, one helicity axis for each leg, components]. Real and imaginary parts alternate along
the last axis, and a helicity axis has length one where the array does not depend on that leg. Arrays broadcast as
in NumPy, so one that is the same for every flow and helicity needs only the last axis.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxdip.tape.ir import ONE, ZERO, Recorder, SymbolicArray, Terms, concatenate_terms

_COMPLEX_PRODUCT = np.array([[[1, 0], [0, -1]], [[0, 1], [1, 0]]])


class Bilinear(NamedTuple):
    """The non-zero entries of a map `out[i] += value * x[j] * y[k]` between real components."""

    size: int
    i: NDArray[Any]
    j: NDArray[Any]
    k: NDArray[Any]
    value: NDArray[np.float64]


def build_bilinear(tensor: np.ndarray) -> Bilinear:
    """Return the real form of a complex tensor [out, x, y]."""
    tensor = np.asarray(tensor, complex)
    times_i = np.stack([-_COMPLEX_PRODUCT[1], _COMPLEX_PRODUCT[0]])
    real = np.kron(tensor.real, _COMPLEX_PRODUCT) + np.kron(tensor.imag, times_i)
    i, j, k = np.nonzero(real)
    return Bilinear(real.shape[0], i, j, k, real[i, j, k])


class Product(NamedTuple):
    """The unevaluated value `factor * map(x, y)`."""

    map: Bilinear
    x: SymbolicArray
    y: SymbolicArray
    factor: float = 1.0


_SCALAR_PRODUCT = {size: build_bilinear(np.eye(size)[:, None, :]) for size in (1, 4)}


def multiply_by_scalar(scalar: SymbolicArray, other: SymbolicArray, factor: float = 1.0) -> Product:
    """Return the product of a complex scalar with a scalar, spinor or vector."""
    return Product(_SCALAR_PRODUCT[other.row.shape[-1] // 2], scalar, other, factor)


def make_constant(values: ArrayLike) -> SymbolicArray:
    """Return complex constants as a symbolic array."""
    scale = np.asarray(values, complex).reshape(-1).view(float)
    return SymbolicArray(np.where(scale != 0, ONE, ZERO), scale)


UNITY = make_constant(1)


def _expand_terms(product: Product, targets: NDArray[Any]) -> Terms:
    x, y, rule = product.x, product.y, product.map
    live_x, live_y = (each.row.reshape(-1, each.row.shape[-1]).any(0) for each in (x, y))
    live = live_x[rule.j] & live_y[rule.k]
    x, y = x.take((..., rule.j[live])), y.take((..., rule.k[live]))
    target, left, right = np.broadcast_arrays(targets[..., None] + rule.i[live], x.row, y.row)
    factor = np.broadcast_to(x.scale * (product.factor * rule.value[live]) * y.scale, target.shape)
    return Terms(target, left, right, factor).take(factor != 0)


def sum_products(
    recorder: Recorder, products: Sequence[Product], flow_indices: Sequence[Any] | None = None
) -> SymbolicArray:
    """Record the sum of `products`. `flow_indices[k]` maps the flows of product k to those of the result."""
    shapes = [each.row.shape[:-1] for product in products for each in (product.x, product.y)]
    if flow_indices is None:
        shape = np.broadcast_shapes(*set(shapes))
    else:
        shape = (max(map(max, flow_indices)) + 1, *np.broadcast_shapes(*{each[1:] for each in shapes}))
    size = products[0].map.size
    targets = np.arange(0, math.prod(shape) * size, size, dtype=np.int32).reshape(shape)
    parts = [
        _expand_terms(product, targets if flow_indices is None else targets[flow_indices[n]])
        for n, product in enumerate(products)
    ]
    return recorder.record_sums(targets.size * size, concatenate_terms(parts)).reshape(*shape, size)
