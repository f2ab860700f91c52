"""A builder for ONNX graphs with one batch axis.

For a single point, the run time is dominated by a fixed overhead for each node. The builder therefore deduplicates
nodes, merges adjacent ones, and defers reshapes and broadcasts until an operator requires them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

BATCH_AXIS = -1  # the size of the batch axis in a shape, which ONNX's Reshape infers
type Shape = tuple[int, ...]


class Node(NamedTuple):
    operator: str
    inputs: tuple[str, ...]
    attributes: tuple[tuple[str, Any], ...]


_NO_NODE = Node("", (), ())


class Tensor(NamedTuple):
    """The ONNX value `name` of shape `stored_shape`, with a deferred reshape to `shape`.

    An axis of length 1 in `shape` may be a deferred broadcast to any length.
    """

    name: str
    stored_shape: Shape
    shape: Shape


class SliceSum(NamedTuple):
    """A linear combination of the slices of `operand` along `axis`, with coefficients `factors`."""

    operand: Value
    axis: int
    factors: np.ndarray


type Value = Tensor | np.ndarray


class Graph:
    """The nodes in topological order, each mapped to the name of its output, and the constants by name."""

    def __init__(self, input_name: str) -> None:
        self.nodes: dict[Node, str] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.types: dict[str, tuple[Shape, np.dtype]] = {}  # by value name, filled in by the caller
        self._constant_names: dict[tuple[str, Shape, bytes], str] = {}
        self._keepdims_shapes: dict[str, Shape] = {}  # the shape of each reduction with keepdims=1
        self._slice_sums: dict[str, SliceSum] = {}
        self._input_name = input_name  # the graph input, whose first axis is the batch

    def get_name(self, value: Value | list[int]) -> str:
        """Return the ONNX name of `value`, after adding its deferred reshape or registering it as a constant."""
        if isinstance(value, Tensor):
            if value.shape == value.stored_shape:
                return value.name
            producer = self._find_producer(value.name)
            if producer.operator.startswith("Reduce") and value.shape == self._keepdims_shapes.get(
                value.name
            ):
                return self._add_node(
                    producer.operator, *producer.inputs, **dict(producer.attributes, keepdims=1)
                )
            return self._add_node("Reshape", value.name, self.get_name(list(value.shape)))
        array = np.asarray(value)
        name = self._constant_names.setdefault(
            (array.dtype.str, array.shape, array.tobytes()), f"c{len(self._constant_names)}"
        )
        self.constants[name] = array
        return name

    def _add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.nodes.setdefault(Node(operator, inputs, tuple(attributes.items())), f"v{len(self.nodes)}")

    def _find_producer(self, name: str) -> Node:
        """Return the node whose output is `name`, or `_NO_NODE` for a graph input or a constant."""
        return next((node for node, output in self.nodes.items() if output == name), _NO_NODE)

    def apply_operator(
        self, operator: str, shape: Shape, *inputs: Value | list[int], **attributes: Any
    ) -> Tensor:
        return Tensor(self._add_node(operator, *map(self.get_name, inputs), **attributes), shape, shape)

    def apply_elementwise(self, operator: str, *inputs: Value, **attributes: Any) -> Tensor:
        if len(inputs) == 1 and isinstance(operand := inputs[0], Tensor):
            return operand._replace(name=self._add_node(operator, operand.name, **attributes))
        rank = max(len(operand.shape) for operand in inputs)
        padded_shapes = ((1,) * (rank - len(operand.shape)) + operand.shape for operand in inputs)
        shape = tuple(
            next((size for size in sizes if size != 1), 1) for sizes in zip(*padded_shapes, strict=True)
        )
        # ONNX broadcasts over leading axes, so a reshape that only adds or drops those stays deferred.
        operands = [_drop_leading_reshape(operand) for operand in inputs]
        stored_shape = ((1,) * max(len(operand.shape) for operand in operands) + shape)[len(shape) :]
        if any(operand.shape == stored_shape for operand in operands):
            # onnxruntime is faster on equal shapes, so constants are broadcast to the shape for a batch of one.
            point_shape = [abs(size) for size in stored_shape]
            operands = [x if isinstance(x, Tensor) else np.broadcast_to(x, point_shape) for x in operands]
        return self.apply_operator(operator, shape, *operands, **attributes)._replace(
            stored_shape=stored_shape
        )

    def broadcast_to(self, value: Value, shape: Shape) -> Value:
        """Return `value` expanded to `shape`, with no broadcast left deferred."""
        if value.shape == shape:
            return value
        sizes = self.get_name([abs(size) for size in shape])
        if BATCH_AXIS in shape and BATCH_AXIS not in value.shape:
            batch = self._add_node("Shape", self._input_name, end=1)
            sizes = self._add_node("Where", self.get_name(np.array(shape) == BATCH_AXIS), batch, sizes)
        return Tensor(self._add_node("Expand", self.get_name(value), sizes), shape, shape)

    def gather_indices(self, x: Value, indices: Sequence[int], axis: int = 0) -> Value:
        """Select `indices` along `axis`. For a few entries, Gather is faster than Slice or Split."""
        if [*indices] == [*range(x.shape[axis])]:
            return x
        shape = (*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
        return self.apply_operator("Gather", shape, x, np.array(indices, np.int64), axis=axis)

    def split_axis(self, x: Value, axis: int, sizes: Sequence[int], dtype: np.dtype) -> list[Value]:
        slices = [
            self.gather_indices(x, range(*bounds), axis) for bounds in pairwise(accumulate(sizes, initial=0))
        ]
        if set(sizes) == {1}:
            for slice_value, factors in zip(slices, np.eye(len(slices), dtype=dtype), strict=True):
                self._slice_sums[self.get_name(slice_value)] = SliceSum(x, axis, factors)
        return slices

    def _find_squared_operand(self, name: str) -> str | None:
        """Return the name of x if the value `name` is x * x, else None."""
        producer = self._find_producer(name)
        return producer.inputs[0] if producer.operator == "Mul" and len(set(producer.inputs)) == 1 else None

    def apply_sqrt(self, x: Tensor) -> Tensor:
        producer = self._find_producer(x.name)
        if producer.operator == "ReduceSumSquare":
            return x._replace(name=self._add_node("ReduceL2", *producer.inputs, **dict(producer.attributes)))
        if base := self._find_squared_operand(x.name):
            return x._replace(name=self._add_node("Abs", base))
        return self.apply_elementwise("Sqrt", x)

    def apply_where(self, condition: Value, x: Value, y: Value) -> Value:
        comparison = self._find_producer(condition.name) if isinstance(condition, Tensor) else _NO_NODE
        if comparison.operator == "Greater" and isinstance(x, Tensor) and isinstance(y, np.ndarray):
            left, right = comparison.inputs
            if left == x.name and not y.any() and not np.any(self.constants.get(right, 1)):
                return self.apply_elementwise("ThresholdedRelu", x, alpha=0.0)
        return self.apply_elementwise("Where", condition, x, y)

    def simplify_with_constant(self, operator: str, x: Tensor, constant: np.ndarray) -> Value | None:
        """Return a cheaper form of a commutative `operator` with a uniform `constant`, or None if there is none."""
        scalar = np.asarray(constant.flat[0])
        if (constant != scalar).any():
            return None
        if (operator, scalar) in (("Add", 0), ("Mul", 1)):
            return x
        if operator not in ("Max", "Min"):
            return None
        operands = (
            (x.name, self.get_name(scalar)) if operator == "Max" else (x.name, "", self.get_name(scalar))
        )
        producer = self._find_producer(x.name)
        if operator == "Min" and producer.operator == "Clip" and len(producer.inputs) == 2:
            operands = (*producer.inputs, self.get_name(scalar))
        return x._replace(name=self._add_node("Clip", *operands))

    def apply_add_or_sub(self, operator: str, x: Value, y: Value) -> Value:
        """Return x ± y. A signed sum of all the slices of a split becomes a single MatMul or reduction."""
        result = self.apply_elementwise(operator, x, y)
        a, b = (
            self._slice_sums.get(operand.name) if isinstance(operand, Tensor) else None for operand in (x, y)
        )
        if not (a and b and a.operand is b.operand and a.axis == b.axis and x.shape == y.shape):
            return result
        operand, axis = a.operand, a.axis
        factors = a.factors + b.factors if operator == "Add" else a.factors - b.factors
        if not factors.all():
            self._slice_sums[result.name] = SliceSum(operand, axis, factors)
            return result
        leading_shape, trailing_shape = operand.shape[:axis], operand.shape[axis + 1 :]
        if (factors == 1).all() and self._find_squared_operand(self.get_name(operand)):
            return reshape_lazily(
                self.apply_reduction("ReduceSum", operand, (axis,), leading_shape + trailing_shape),
                result.shape,
            )
        if trailing_shape != (BATCH_AXIS,):
            return result
        # ReduceSum over an inner axis is several times slower.
        matrix = np.kron(np.eye(math.prod(leading_shape), dtype=factors.dtype), factors)
        flat = reshape_lazily(operand, (matrix.shape[1], BATCH_AXIS))
        return reshape_lazily(
            self.apply_operator("MatMul", (len(matrix), BATCH_AXIS), matrix, flat), result.shape
        )

    def apply_reduction(self, operator: str, x: Value, axes: tuple[int, ...], shape: Shape) -> Tensor:
        operand = self.get_name(x)
        keepdims = int(shape == (BATCH_AXIS,) and len(x.shape) == 2)  # the shape [1, batch] can feed a MatMul
        if operator == "ReduceMax":
            name = self._add_node("ReduceMax", operand, axes=axes, keepdims=keepdims)
        elif base := self._find_squared_operand(operand):
            name = self._add_node("ReduceSumSquare", base, axes=axes, keepdims=keepdims)
        else:
            name = self._add_node("ReduceSum", operand, self.get_name(list(axes)), keepdims=keepdims)
        self._keepdims_shapes[name] = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return Tensor(name, self._keepdims_shapes[name] if keepdims else shape, shape)

    def concatenate_values(self, inputs: list[Value], axis: int, shape: Shape) -> Tensor:
        """Return one Concat node, with any nested Concat along the same axis inlined."""
        names: list[str] = []
        for name in map(self.get_name, inputs):
            producer = self._find_producer(name)
            is_nested = producer.operator == "Concat" and producer.attributes == (("axis", axis),)
            names += producer.inputs if is_nested else [name]
        return Tensor(self._add_node("Concat", *names, axis=axis), shape, shape)


def reshape_lazily(value: Value, shape: Shape) -> Value:
    return value._replace(shape=shape) if isinstance(value, Tensor) else value.reshape(shape)


def _drop_leading_reshape(value: Value) -> Value:
    """Drop a deferred reshape that only adds or removes leading axes of length 1."""
    if isinstance(value, Tensor):
        rank = max(len(value.shape), len(value.stored_shape))
        if ((1,) * rank + value.shape)[-rank:] == ((1,) * rank + value.stored_shape)[-rank:]:
            return value._replace(shape=value.stored_shape)
    return value
