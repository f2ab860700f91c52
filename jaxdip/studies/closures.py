"""Closure conversion: a user's function as a pytree, whose leaves are the arrays that it captures.

As a static argument of `jit`, a function would hide the tracers in its closure from the derivative rules, and a
change of a captured value would go unnoticed. So the function is traced on every call, and compared by its program.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxdip.errors import CardError


@dataclass(frozen=True)
class _Program:
    """A function of the captured arrays and the leaves of the arguments. Equal programs share compiled code."""

    jaxpr_text: str
    constants: tuple[bytes, ...]  # the text abbreviates literals, and omits the constants of nested jaxprs
    function: Callable[..., Array] = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Closure:
    """A function that returns one array, for fixed shapes of its arguments."""

    captured: tuple[Any, ...]
    program: _Program = field(metadata={"static": True})

    def __call__(self, *arguments: Any) -> Array:
        return self.program.function(*self.captured, *jax.tree.leaves(arguments))


def _iter_constants(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[bytes]:
    """Yield the bytes of every constant and literal in `jaxpr` and in the jaxprs nested in it."""
    operands = [*jaxpr.outvars, *(operand for equation in jaxpr.eqns for operand in equation.invars)]
    literals = [operand.val for operand in operands if isinstance(operand, Literal)]
    for value in (*getattr(jaxpr, "consts", ()), *literals):
        is_key = jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
        yield np.asarray(jax.random.key_data(value) if is_key else value).tobytes()
    for parameter in jax.tree.leaves([equation.params for equation in jaxpr.eqns]):
        if isinstance(parameter, Jaxpr | ClosedJaxpr):
            yield from _iter_constants(parameter)


def trace_closure(function: Callable[..., Any], *arguments: Any) -> tuple[Closure, list[tuple[int, ...]]]:
    """Trace `function` on pytrees with the shapes of `arguments`. Return it, and the shapes of its outputs."""
    leaves, structure = jax.tree.flatten(arguments)
    specs = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    # The lambda is a new object on each call, which bypasses JAX's cache of earlier traces of `function`.
    traced = jax.make_jaxpr(lambda flat: function(*jax.tree.unflatten(structure, flat)))(specs)
    # The second trace takes the captured arrays as arguments, so that the cached program refers to no tracer.
    captured = tuple(traced.consts)
    converted = jax.make_jaxpr(lambda arrays, flat: jax.core.eval_jaxpr(traced.jaxpr, arrays, *flat))(
        captured, specs
    )

    def evaluate_program(*flat: Any) -> Array:
        return jax.core.eval_jaxpr(converted.jaxpr, converted.consts, *flat)[0]

    program = _Program(str(converted), tuple(_iter_constants(converted)), evaluate_program)
    return Closure(captured, program), [each.shape for each in traced.out_avals]


def convert_closure(name: str, function: Callable[[Array], Any], shape: tuple[int, ...]) -> Closure:
    """Trace a function of momenta with this `shape` → [n], or raise CardError with the argument's `name`."""
    closure, output_shapes = trace_closure(function, jax.ShapeDtypeStruct(shape, float))
    if output_shapes != [shape[:1]]:
        raise CardError(
            f"`{name}` must map momenta {list(shape)} to one array of shape {list(shape[:1])}, "
            f"but its output shapes are {output_shapes}."
        )
    return closure
