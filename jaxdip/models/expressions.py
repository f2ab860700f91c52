"""An interpreter for the arithmetic expressions that define a model's parameters and couplings.

The syntax is the subset of Python that UFO models use. Nothing is executed: the syntax tree is interpreted, in NumPy
for concrete values and in JAX for traced ones.
"""

import ast
import graphlib
import operator
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, reduce
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdip.errors import ModelError

MAX_EXPRESSION_LENGTH = 200_000
MAX_DEFINITION_DEPTH = 64
MAX_CALL_EXPANSION = 2_000_000  # the characters that inlining every call of a model's own functions would add
_MAX_INTEGER_EXPONENT = 64
_IDENTIFIER = re.compile(r"(?<![\w.])[^\W\d]\w*+")  # but no attribute


class Function(NamedTuple):
    """A function that a model defines by an expression in its arguments."""

    arguments: tuple[str, ...]
    expression: str


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: lambda value: value == 0,
    ast.And: lambda a, b: (a != 0) & (b != 0),
    ast.Or: lambda a, b: (a != 0) | (b != 0),
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: lambda a, b: a.real < b.real,
    ast.LtE: lambda a, b: a.real <= b.real,
    ast.Gt: lambda a, b: a.real > b.real,
    ast.GtE: lambda a, b: a.real >= b.real,
}
_COMPLEX_FUNCTIONS = ("sqrt", "log", "log10", "asin", "acos", "acosh", "atanh")
_REAL_FUNCTIONS = ("exp", "sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh", "abs")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: lambda xp, z, name=name: getattr(xp, name)(z + 0j) for name in _COMPLEX_FUNCTIONS},
    **{name: lambda xp, z, name=name: getattr(xp, name)(z) for name in _REAL_FUNCTIONS},
    "complex": lambda xp, real, imaginary=0.0: real + 1j * imaginary,
    "complexconjugate": lambda xp, z: xp.conj(z),
    "conjugate": lambda xp, z: xp.conj(z),
    "re": lambda xp, z: xp.real(z),
    "im": lambda xp, z: xp.imag(z),
    "float": lambda xp, z: xp.real(z),
    "phase": lambda xp, z: xp.angle(z),
    "sec": lambda xp, z: 1 / xp.cos(z),
    "csc": lambda xp, z: 1 / xp.sin(z),
    "cot": lambda xp, z: 1 / xp.tan(z),
    "asec": lambda xp, z: xp.acos(1 / z + 0j),
    "acsc": lambda xp, z: xp.asin(1 / z + 0j),
    "min": lambda xp, *values: reduce(xp.minimum, map(xp.real, values)),
    "max": lambda xp, *values: reduce(xp.maximum, map(xp.real, values)),
}
_CONSTANTS = {"pi": np.float64(np.pi), "e": np.float64(np.e)}


@lru_cache(maxsize=1 << 16)
def parse_expression(text: str) -> ast.expr:
    """Return the syntax tree of `text`, or raise ModelError."""
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise ModelError(f"An expression has at most {MAX_EXPRESSION_LENGTH} characters, not {len(text)}.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ModelError(f"The expression {text[:80]!r} cannot be parsed: {error}.") from None


def list_names(text: str) -> frozenset[str]:
    """Return the identifiers in an expression: parameters, functions and modules."""
    return frozenset(node.id for node in ast.walk(parse_expression(text)) if isinstance(node, ast.Name))


def check_expression_cost(
    definitions: Mapping[str, str], functions: Mapping[str, Function], expressions: Iterable[str]
) -> None:
    """Raise ModelError if a definition is circular or too deep, or if function calls expand past the limit.

    A parameter is evaluated once, but a function at each call, so nested functions can take exponential time.
    """

    def list_references(text: str, arguments: tuple[str, ...] = ()) -> list[str]:
        names = _IDENTIFIER.findall(unicodedata.normalize("NFKC", text))
        return [
            name for name in names if name in functions or (name in definitions and name not in arguments)
        ]

    if shared := sorted(definitions.keys() & functions.keys()):
        raise ModelError(f"The model defines {shared[0]!r} both as a parameter and as a function.")
    graph = {name: list_references(text) for name, text in definitions.items()}
    graph |= {name: list_references(each.expression, each.arguments) for name, each in functions.items()}
    try:
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(reversed(error.args[1]))
        raise ModelError(f"The model's definitions are circular: {cycle[:200]}.") from None
    depths: dict[str, int] = {}
    call_sizes: dict[str, int] = {}
    for name in order:
        depths[name] = 1 + max((depths[each] for each in graph[name]), default=0)
        if depths[name] > MAX_DEFINITION_DEPTH:
            raise ModelError(f"The definition of {name!r} is over {MAX_DEFINITION_DEPTH} levels deep.")
        if name in functions:
            call_sizes[name] = len(functions[name].expression) + sum(
                call_sizes.get(each, 0) for each in graph[name]
            )
    users = [
        *(graph[name] for name in definitions),
        *map(list_references, set(expressions) if functions else ()),
    ]
    if sum(call_sizes.get(name, 0) for references in users for name in references) > MAX_CALL_EXPANSION:
        raise ModelError(f"The model's function calls expand to more than {MAX_CALL_EXPANSION} characters.")


def _select_array_module(*values: Any) -> ModuleType:
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def _raise_to_power(base: Any, exponent: Any) -> Any:
    """An integral exponent becomes an int, so that the derivative is finite where `base` is zero."""
    if isinstance(exponent, np.float64) and exponent.is_integer() and abs(exponent) <= _MAX_INTEGER_EXPONENT:
        return base ** int(exponent)
    return base**exponent


def _call_library_function(name: str, arguments: list[Any]) -> Any:
    if name not in _FUNCTIONS:
        raise ModelError(f"The function {name!r} is not supported.")
    return _FUNCTIONS[name](_select_array_module(*arguments), *arguments)


class _Interpreter(NamedTuple):
    lookup: Callable[[str], Any]
    functions: Mapping[str, Function]

    def call_function(self, name: str, arguments: list[Any]) -> Any:
        if name not in self.functions:
            return _call_library_function(name, arguments)
        names, expression = self.functions[name]
        local = dict(zip(names, arguments, strict=True))
        inner = self._replace(lookup=lambda key: local[key] if key in local else self.lookup(key))
        return inner.evaluate_node(parse_expression(expression))

    def evaluate_node(self, node: ast.expr) -> Any:
        evaluate = self.evaluate_node
        match node:
            case ast.Constant(value=complex() as number):
                return np.complex128(number)
            case ast.Constant(value=int() | float() as number):
                return np.float64(number)
            case ast.Name(id=name):
                return self.lookup(name)
            case ast.BinOp(left, ast.Pow(), right):
                return _raise_to_power(evaluate(left), evaluate(right))
            case ast.BinOp():
                # A long sum is a left-deep tree. Iterating over it keeps the recursion shallow.
                operations = []
                while isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
                    operations.append((_OPERATORS[type(node.op)], node.right))
                    node = node.left
                if operations:
                    value = evaluate(node)
                    for operation, right in reversed(operations):
                        value = operation(value, evaluate(right))
                    return value
            case ast.UnaryOp(unary, operand) if type(unary) in _OPERATORS:
                return 1.0 * _OPERATORS[type(unary)](evaluate(operand))
            case ast.BoolOp(connective, operands):
                return 1.0 * reduce(_OPERATORS[type(connective)], map(evaluate, operands))
            case ast.Compare(left, [relation], [right]) if type(relation) in _OPERATORS:
                return 1.0 * _OPERATORS[type(relation)](evaluate(left), evaluate(right))
            case ast.IfExp(test, body, orelse):
                condition = evaluate(test) != 0
                if isinstance(condition, np.bool):
                    return evaluate(body if condition else orelse)
                branches = evaluate(body), evaluate(orelse)
                return _select_array_module(condition, *branches).where(condition, *branches)
            case ast.Attribute(ast.Name(id="cmath" | "math"), name) if name in _CONSTANTS:
                return _CONSTANTS[name]
            case ast.Attribute(owner, "real" | "imag" as part):
                return getattr(evaluate(owner), part)
            case ast.Call(ast.Attribute(owner, "conjugate"), [], []):
                return _call_library_function("conjugate", [evaluate(owner)])
            case ast.Call(ast.Attribute(ast.Name(id="cmath" | "math"), name), arguments, []):
                return _call_library_function(name, list(map(evaluate, arguments)))
            case ast.Call(ast.Name(id=name), arguments, []):
                return self.call_function(name, list(map(evaluate, arguments)))
        raise ModelError(f"The expression {ast.unparse(node)[:80]!r} is not supported.")


def evaluate_expression(text: str, lookup: Callable[[str], Any], functions: Mapping[str, Function]) -> Any:
    """Return the value of `text`. Division is true division, and a singular operation gives infinity or NaN.

    Args:
        text: the expression.
        lookup: returns a parameter's value, as a NumPy scalar or array, or a traced JAX array.
        functions: the model's own functions.

    Raises:
        ModelError: `text` is malformed, nested too deeply, or uses unsupported syntax or an unknown function.
    """
    try:
        with np.errstate(all="ignore"):
            return _Interpreter(lookup, functions).evaluate_node(parse_expression(text))
    except RecursionError:
        raise ModelError(f"The expression {text[:80]!r} is circular or nested too deeply.") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"The expression {text[:80]!r} cannot be evaluated: {error}.") from None
