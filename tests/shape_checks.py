"""The checker that jaxtyping's import hook applies to every function of jaxdip during the tests.

It checks the shapes and dtypes of annotated arrays. All other annotations are left to mypy.
"""

import functools
import inspect
import operator
from typing import Any, TypeAliasType, Union, get_args, get_origin, get_type_hints

import jax
import jaxtyping
import numpy as np
from beartype import beartype
from jaxtyping import AbstractArray, jaxtyped


def extract_shapes(annotation):
    """Return the jaxtyping parts of an annotation, with `Any` for the rest. JAX and NumPy arrays are equivalent."""
    if isinstance(annotation, TypeAliasType):
        return extract_shapes(annotation.__value__)
    if isinstance(annotation, type) and issubclass(annotation, AbstractArray):
        is_array = annotation.array_type in (jax.Array, np.ndarray)
        return annotation.dtype[jax.Array | np.ndarray, annotation.dim_str] if is_array else annotation
    members = [None if each is type(None) else extract_shapes(each) for each in get_args(annotation)]
    if (
        get_origin(annotation) is tuple
        and ... not in get_args(annotation)
        and members != [Any] * len(members)
    ):
        return tuple[*members]
    if get_origin(annotation) is Union and Any not in members:
        return functools.reduce(operator.or_, members)
    return Any


def check_shapes(function):
    function.__annotations__ = {name: extract_shapes(each) for name, each in function.__annotations__.items()}
    return beartype(function)


_has_shapes_by_code = {}


def has_shapes(function):
    """Classes count as having none: JAX constructs pytrees with batched or placeholder leaves."""
    if not inspect.isfunction(function):
        return False
    if function.__code__ not in _has_shapes_by_code:
        try:
            annotations = get_type_hints(function).values()
        except NameError:  # a class that is still being defined
            return True
        _has_shapes_by_code[function.__code__] = any(extract_shapes(each) is not Any for each in annotations)
    return _has_shapes_by_code[function.__code__]


def instrument_function(typechecker):
    """Replace `jaxtyped`, whose wrapper around every other function would double the time of the tests."""
    return lambda function: jaxtyped(typechecker=typechecker)(function) if has_shapes(function) else function


jaxtyping.jaxtyped = instrument_function
