"""Expand a structure string into a sum of products of tensors."""

import ast
import itertools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from jaxdip.errors import ModelError
from jaxdip.models.expressions import evaluate_expression, list_names, parse_expression

MAX_MONOMIALS = 20_000
_MAX_POWER = 8
# The kind of an index, and its label. A positive integer label is a slot of the vertex, and any other is summed.
type Index = tuple[str, int | str]
SLOT = "p"  # the kind of an argument that names a slot, and is no index


class Tensor(NamedTuple):
    name: str
    indices: tuple[Index, ...]


class Monomial(NamedTuple):
    """The product of `coefficient`, the expressions `scalars` in the model's parameters, and `tensors`."""

    coefficient: complex
    scalars: tuple[str, ...] = ()
    tensors: tuple[Tensor, ...] = ()


def is_summed(index: Index) -> bool:
    return not (isinstance(index[1], int) and index[1] > 0)


class _Expander:
    def __init__(self, signatures: Mapping[str, str]) -> None:
        self._signatures, self._labels = signatures, itertools.count()

    def _rename_summed_indices(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Give new labels to the indices that are contracted within `tensors`, so that no other factor has them."""
        counts = Counter(index for tensor in tensors for index in tensor.indices if is_summed(index))
        renamed = {
            index: (index[0], f"#{next(self._labels)}") for index, count in counts.items() if count == 2
        }
        return tuple(
            Tensor(name, tuple(renamed.get(index, index) for index in indices)) for name, indices in tensors
        )

    def _multiply(self, left: list[Monomial], right: list[Monomial]) -> list[Monomial]:
        if len(left) * len(right) > MAX_MONOMIALS:
            raise ModelError(f"it has more than {MAX_MONOMIALS} terms")
        return [
            Monomial(
                a.coefficient * b.coefficient,
                a.scalars + b.scalars,
                self._rename_summed_indices(a.tensors) + self._rename_summed_indices(b.tensors),
            )
            for a, b in itertools.product(left, right)
        ]

    def _has_tensor(self, node: ast.expr) -> bool:
        calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
        return any(isinstance(each, ast.Name) and each.id in self._signatures for each in calls)

    def _read_tensor(self, name: str, arguments: list[ast.expr]) -> Tensor:
        try:
            labels = list(map(ast.literal_eval, arguments))
            indices = tuple(zip(self._signatures[name], labels, strict=True))
        except ValueError:
            labels = []
        if not labels or not all(isinstance(label, int | str) for label in labels):
            raise ModelError(f"{name} takes {len(self._signatures[name])} indices")
        return Tensor(name, indices)

    def expand_node(self, node: ast.expr) -> list[Monomial]:
        expand, negative = self.expand_node, [Monomial(-1)]
        match node:
            case ast.Call(ast.Name(id=name), arguments, []) if name in self._signatures:
                return [Monomial(1, (), (self._read_tensor(name, arguments),))]
            case ast.BinOp(_, ast.Add() | ast.Sub()):
                result: list[Monomial] = []
                # A long sum is a left-deep tree. Iterating over it keeps the recursion shallow.
                while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
                    right_terms = expand(node.right)
                    result += (
                        right_terms if isinstance(node.op, ast.Add) else self._multiply(negative, right_terms)
                    )
                    node = node.left
                return result + expand(node)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return (
                    self._multiply(negative, expand(operand))
                    if isinstance(sign, ast.USub)
                    else expand(operand)
                )
            case ast.BinOp(left, ast.Mult(), right):
                return self._multiply(expand(left), expand(right))
            case _ if not self._has_tensor(node):
                return [_read_scalar(ast.unparse(node))]
            case ast.BinOp(left, ast.Div(), right) if not self._has_tensor(right):
                return self._multiply(expand(left), [_read_scalar(f"1/({ast.unparse(right)})")])
            case ast.BinOp(left, ast.Pow(), ast.Constant(value=int() as power)) if power <= _MAX_POWER:
                result = [Monomial(1)]
                for _ in range(power):
                    result = self._multiply(result, expand(left))
                return result
        raise ModelError(f"{ast.unparse(node)[:80]!r} is not a polynomial in the momenta")


def _read_scalar(text: str) -> Monomial:
    if list_names(text) <= {"complex", "cmath"}:
        return Monomial(complex(evaluate_expression(text, float, {})))
    return Monomial(1, (text,))


def expand_structure(text: str, signatures: Mapping[str, str]) -> list[Monomial]:
    """Return the monomials of `text`. `signatures` has one letter for the kind of each index of each tensor."""
    try:
        return _Expander(signatures).expand_node(parse_expression(text))
    except RecursionError:
        raise ModelError("it is nested too deeply") from None
