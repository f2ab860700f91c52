"""The polynomial degree of |M|² in some parameters, from the model's expressions and the amplitude's tape.

A degree is an upper bound. It is -inf for a quantity that is zero, and inf for one that is not a polynomial.
"""

import ast
import math
from collections.abc import Callable, Collection
from functools import cache

import numpy as np

from jaxdip.amplitudes.amplitude_tape import AmplitudeTape
from jaxdip.models.expressions import parse_expression
from jaxdip.models.parameters import ParameterPoint
from jaxdip.tape.taylor import compute_degrees

type DegreeFunction = Callable[[str], float]
_LINEAR_FUNCTIONS = ("complex", "complexconjugate", "conjugate", "re", "im", "float")


def _multiply_degrees(first: float, second: float) -> float:
    return -math.inf if -math.inf in (first, second) else first + second


def build_degree_function(
    origin: ParameterPoint, variables: Collection[str], widths: Collection[str] = ()
) -> DegreeFunction:
    """Return a function from an expression to its degree in `variables`.

    The other parameters have their values at `origin`, except for `widths`, which are not polynomials in `variables`.
    """
    model = origin.model
    evaluate = model.build_evaluator(origin.values)

    @cache
    def get_name_degree(name: str) -> float:
        if name in model.definitions:
            return get_degree(model.definitions[name])
        if name in variables:
            return 1
        return math.inf if name in widths else 0 if evaluate(name) else -math.inf

    def visit_node(node: ast.AST, local: dict[str, float]) -> float:
        match node:
            case ast.Name(id=name) if name not in ("cmath", "math"):
                return local[name] if name in local else get_name_degree(name)
            case ast.BinOp(left, ast.Pow(), ast.Constant(int() | float() as power)) if power % 1 == 0 < power:
                return power * visit_node(left, local)
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                # A long sum is a left-deep tree. Iterating over it keeps the recursion shallow.
                degree = -math.inf
                while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
                    degree, node = max(degree, visit_node(node.right, local)), node.left
                return max(degree, visit_node(node, local))
            case ast.BinOp(left, ast.Mult(), right):
                return _multiply_degrees(visit_node(left, local), visit_node(right, local))
            case ast.BinOp(left, ast.Div(), right):
                return _multiply_degrees(
                    visit_node(left, local), math.inf if visit_node(right, local) > 0 else 0
                )
            case (
                ast.UnaryOp(ast.UAdd() | ast.USub(), operand)
                | ast.Attribute(operand, "real" | "imag")
                | ast.Call(ast.Attribute(operand, "conjugate"), [])
            ):
                return visit_node(operand, local)
            case ast.Call(ast.Name(id=name), arguments) if name in model.functions:
                names, expression = model.functions[name]
                degrees = (visit_node(each, local) for each in arguments)
                return visit_node(parse_expression(expression), dict(zip(names, degrees, strict=True)))
            case ast.Call(ast.Name(id=name), arguments) if name in _LINEAR_FUNCTIONS:
                return max(visit_node(each, local) for each in arguments)
        children = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
        return math.inf if any(visit_node(each, local) > 0 for each in children) else 0

    @cache
    def get_degree(expression: str) -> float:
        degree = visit_node(parse_expression(expression), {})
        return -math.inf if degree == 0 and not evaluate(expression) else degree

    return get_degree


def compute_m2_degree(recorded: AmplitudeTape, get_degree: DegreeFunction) -> float:
    """Return the degree of an amplitude's |M|². It is inf if a variable moves a pole."""
    table, tape = recorded.input_table, recorded.tape
    vetoes = table.vetoed_masses or [()] * len(table.poles)
    pole_degrees = (
        max(map(get_degree, (pole, *veto))) for pole, veto in zip(table.poles, vetoes, strict=True)
    )
    degrees = [*(math.inf if degree > 0 else 0 for degree in pole_degrees), *map(get_degree, table.constants)]
    output_degrees = compute_degrees(
        tape, np.pad(np.array(degrees, float), (tape.input_count - len(degrees), 0))
    )
    by_class = output_degrees.reshape(len(recorded.order_matrix), -1).max(1).tolist()
    return max(_multiply_degrees(by_class[i], by_class[j]) for i, j in np.argwhere(recorded.order_matrix))
