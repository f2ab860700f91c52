"""A user's observable, and its weighted sum or histogram over a batch of points."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxdip.errors import CardError
from jaxdip.studies.boundary_terms import compute_bin_indicators
from jaxdip.studies.closures import Closure, trace_closure

type Edges = Array | tuple[Array, Array]  # of a histogram with one or with two axes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Observable:
    """A function of (parameters, momenta, pdg). `shape` is that of its sum or histogram."""

    closure: Closure
    uses_pdg: bool = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})


def _list_axes(edges: Edges) -> tuple[Array, ...]:
    return edges if isinstance(edges, tuple) else (edges,)


def _validate_axis(edges: Any) -> Array:
    array = jnp.asarray(edges, float)
    if array.ndim != 1 or array.size < 2:
        raise CardError(f"Each axis of `edges` needs at least 2 numbers, not the shape {list(array.shape)}.")
    if not isinstance(array, jax.core.Tracer) and not np.all(
        (values := np.asarray(array))[1:] >= values[:-1]
    ):
        raise CardError(f"`edges` must be in ascending order, not {values.tolist()}.")
    return array


def validate_edges(edges: Any) -> Edges:
    """Return `edges` as one array, or as a pair of arrays if its entries are sequences."""
    is_nested = isinstance(edges, list | tuple) and any(map(np.ndim, edges))
    if not is_nested and np.ndim(edges) < 2:
        return _validate_axis(edges)
    if len(edges) != 2:
        raise CardError(f"`edges` must be one array of bin edges or a pair of them, not {len(edges)} arrays.")
    return _validate_axis(edges[0]), _validate_axis(edges[1])


def _count_required_arguments(function: Callable[..., Any]) -> int:
    return sum(
        each.default is each.empty and each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        for each in inspect.signature(function).parameters.values()
    )


def convert_observable(
    function: Callable[..., Any], parameters: Any, edges: Edges | None, momentum_shape: tuple[int, ...]
) -> Observable:
    """Trace `function([parameters,] momenta[, pdg])`. Raise CardError if its arguments or its shape are invalid."""
    if not callable(function):
        raise CardError(f"`observable` must be a function, not {type(function).__name__}.")
    leading = [] if parameters is None else ["parameters"]
    required_count = _count_required_arguments(function)
    if required_count > len(leading) + 2 or 0 < required_count <= len(leading):
        names = ", ".join([*leading, "momenta"])
        raise CardError(
            f"`observable` must take ({names}) or ({names}, pdg), but it has {required_count} required arguments."
        )
    uses_pdg = required_count == len(leading) + 2

    def evaluate_function(parameters: Any, momenta: Array, pdg: Array) -> Array:
        arguments = (parameters, momenta, pdg)[1 - len(leading) : 2 + uses_pdg]
        if not isinstance(values := function(*arguments), Array | np.ndarray):
            raise CardError(f"`observable` must return one array, not {type(values).__name__}.")
        return jnp.asarray(values, float)

    closure, (shape,) = trace_closure(
        evaluate_function,
        parameters,
        jax.ShapeDtypeStruct(momentum_shape, float),
        jax.ShapeDtypeStruct(momentum_shape[:2], int),
    )
    value_shape = shape[1:] if edges is None else (2,) if isinstance(edges, tuple) else ()
    if shape != (expected := (momentum_shape[0], *value_shape)):
        raise CardError(
            f"`observable` must map momenta {list(momentum_shape)} to one array of shape {list(expected)}, "
            f"but its output shape is {list(shape)}."
        )
    sum_shape = value_shape if edges is None else tuple(axis.size - 1 for axis in _list_axes(edges))
    return Observable(closure, uses_pdg, sum_shape)


def sum_observable(
    values: Float[Array, "n components"],
    weights: Float[Array, "rows n"],
    edges: Edges | None,
    smoothing: float,
) -> Float[Array, "rows entries"]:
    """Return Σ weights × values for each row of `weights`, or with `edges` the flattened histogram of `values`."""
    if edges is None:
        return weights @ values
    indicators = [
        compute_bin_indicators(column, axis, smoothing)
        for column, axis in zip(values.T, _list_axes(edges), strict=True)
    ]
    if len(indicators) == 1:
        return weights @ indicators[0].T
    return jnp.einsum("rn,in,jn->rij", weights, *indicators).reshape(len(weights), -1)
