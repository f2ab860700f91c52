"""Lowering of a jaxpr with one batch axis to ONNX, with constant folding. It covers the primitives of surrogates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxdip.errors import JaxdipError
from jaxdip.surrogate.export.graph import BATCH_AXIS, Graph, Shape, Tensor, Value, reshape_lazily

TRACED_BATCH_SIZE = 4099  # identifies the batch axis in a jaxpr, as no other axis has this length
_LOOKUP_TABLE_COST = 8  # the approximate cost of a lookup table, in nodes
_ELEMENTWISE_OPERATORS = {
    "abs": "Abs", "add": "Add", "and": "And", "div": "Div", "eq": "Equal", "exp": "Exp", "ge": "GreaterOrEqual",
    "gt": "Greater", "le": "LessOrEqual", "log": "Log", "logistic": "Sigmoid", "lt": "Less", "max": "Max",
    "min": "Min", "mul": "Mul", "neg": "Neg", "not": "Not", "or": "Or", "sinh": "Sinh", "sub": "Sub", "tanh": "Tanh",
}  # fmt: skip
_IDENTITY_PRIMITIVES = ("optimization_barrier", "copy", "stop_gradient")


def _get_shape(variable: Any) -> Shape:
    return tuple(BATCH_AXIS if size == TRACED_BATCH_SIZE else size for size in variable.aval.shape)


def lower_jaxpr(
    graph: Graph, jaxpr: Jaxpr, constants: Sequence[Any], arguments: Sequence[Value]
) -> list[Value]:
    """Add the equations of `jaxpr` to `graph`, and return its outputs."""
    values: dict[Any, Value] = dict(zip(jaxpr.constvars, map(np.asarray, constants), strict=True))
    values |= zip(jaxpr.invars, arguments, strict=True)

    def read_atom(atom: Any) -> Value:
        dtype = atom.aval.dtype
        return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _lower_equation(graph, equation, [*map(read_atom, equation.invars)])
        for variable, value in zip(equation.outvars, results, strict=True):
            values[variable] = value
            if isinstance(value, Tensor):
                graph.types[value.name] = value.stored_shape, cast(Any, variable.aval).dtype
    return [*map(read_atom, jaxpr.outvars)]


def _lower_equation(graph: Graph, equation: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
    primitive, params = equation.primitive.name, equation.params
    if primitive in _IDENTITY_PRIMITIVES:
        return inputs
    if (inner := params.get("jaxpr", params.get("call_jaxpr"))) is not None:
        is_expensive = primitive == "jit" and len(inner.eqns) > _LOOKUP_TABLE_COST
        return (is_expensive and _lower_as_lookup(graph, equation, inputs)) or lower_jaxpr(
            graph, inner.jaxpr, inner.consts, inputs
        )
    shapes = [_get_shape(variable) for variable in equation.outvars]
    is_constant = all(isinstance(value, np.ndarray) for value in inputs)
    if is_constant and not any(BATCH_AXIS in shape for shape in shapes):
        operands = (
            np.broadcast_to(value, _get_shape(variable))
            for value, variable in zip(inputs, equation.invars, strict=True)
        )
        folded = equation.primitive.bind(*map(np.asarray, operands), **params)
        return [np.asarray(value) for value in (folded if equation.primitive.multiple_results else [folded])]
    if primitive == "broadcast_in_dim":
        sizes = dict(zip(params["broadcast_dimensions"], inputs[0].shape, strict=True))
        return [reshape_lazily(inputs[0], tuple(sizes.get(axis, 1) for axis in range(len(shapes[0]))))]
    aval: Any = equation.outvars[0].aval
    if (result := _lower_elementwise(graph, primitive, params, inputs, aval)) is not None:
        return [reshape_lazily(result, (1,) * (len(shapes[0]) - len(result.shape)) + result.shape)]
    inputs = [
        graph.broadcast_to(value, _get_shape(variable))
        for value, variable in zip(inputs, equation.invars, strict=True)
    ]
    if primitive == "split":
        return graph.split_axis(
            inputs[0], int(params["axis"]), [int(size) for size in params["sizes"]], aval.dtype
        )
    return [_lower_structural(graph, primitive, params, inputs, shapes[0])]


def _lower_as_lookup(graph: Graph, call: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """Lower `call` to table lookups if its only variable input is a few rows of booleans. Otherwise return []."""
    varying = [value for value in inputs if isinstance(value, Tensor)]
    if len(varying) != 1 or graph.types[(bits := varying[0]).name][1].kind != "b":
        return []
    if bits.shape[1:] != (BATCH_AXIS,) or 2 ** bits.shape[0] > TRACED_BATCH_SIZE:
        return []
    powers = 2 ** np.arange(bits.shape[0])
    bit_patterns = np.arange(TRACED_BATCH_SIZE)[None] & powers[:, None] != 0
    tables = call.primitive.bind(
        *(bit_patterns if value is bits else value for value in inputs), **call.params
    )
    float_bits = graph.apply_elementwise("Cast", bits, to=np.dtype(np.float32))
    float_index = graph.apply_operator("MatMul", (BATCH_AXIS,), powers.astype(np.float32), float_bits)
    table_index = graph.apply_elementwise("Cast", float_index, to=np.dtype(np.int32))
    return [
        graph.apply_operator(
            "Gather", _get_shape(variable), np.asarray(table)[..., : powers.sum() + 1], table_index, axis=-1
        )
        for table, variable in zip(tables, call.outvars, strict=True)
    ]


def _lower_elementwise(
    graph: Graph, primitive: str, params: dict[str, Any], inputs: list[Value], aval: Any
) -> Value | None:
    """Lower an elementwise primitive, or return None for any other."""
    operand = inputs[0]
    if primitive == "sub" and isinstance(inputs[1], np.ndarray):
        # onnxruntime fuses an Add into the preceding MatMul.
        primitive, inputs = "add", [operand, np.asarray(-inputs[1])]
    if primitive in ("add", "mul", "max", "min"):
        constant, other = inputs if isinstance(operand, np.ndarray) else inputs[::-1]
        if (
            isinstance(constant, np.ndarray)
            and isinstance(other, Tensor)
            and (
                simplified := graph.simplify_with_constant(_ELEMENTWISE_OPERATORS[primitive], other, constant)
            )
            is not None
        ):
            return simplified
    if primitive in ("add", "sub"):
        return graph.apply_add_or_sub(_ELEMENTWISE_OPERATORS[primitive], *inputs)
    if primitive in _ELEMENTWISE_OPERATORS:
        return graph.apply_elementwise(_ELEMENTWISE_OPERATORS[primitive], *inputs)
    match primitive, params.get("y"):
        case ("square", _) | ("integer_pow", 2):
            return graph.apply_elementwise("Mul", operand, operand)
        case "sqrt", _ if isinstance(operand, Tensor):
            return graph.apply_sqrt(operand)
        case "rsqrt", _:
            return graph.apply_elementwise("Reciprocal", graph.apply_elementwise("Sqrt", operand))
        case "ne", _:
            return graph.apply_elementwise("Not", graph.apply_elementwise("Equal", *inputs))
        case "convert_element_type", _:
            if isinstance(operand, np.ndarray):
                return operand.astype(aval.dtype)
            return graph.apply_elementwise("Cast", operand, to=np.dtype(aval.dtype))
        case "select_n", _:
            if isinstance(operand, np.ndarray) and operand.all() == operand.any():
                return inputs[1 + int(operand.all())]
            return graph.apply_where(operand, inputs[2], inputs[1])
    return None


def _lower_structural(
    graph: Graph, primitive: str, params: dict[str, Any], inputs: list[Value], shape: Shape
) -> Value:
    """Lower a reshaping, indexing, reduction or matrix primitive. Raise JaxdipError for any other."""
    operand = inputs[0]
    match primitive:
        case "reshape" | "squeeze":
            return reshape_lazily(operand, shape)
        case "transpose":
            return graph.apply_operator("Transpose", shape, operand, perm=tuple(params["permutation"]))
        case "concatenate":
            return graph.concatenate_values(inputs, params["dimension"], shape)
        case "reduce_max" | "reduce_sum":
            return graph.apply_reduction(
                primitive.title().replace("_", ""), operand, tuple(params["axes"]), shape
            )
        case "dot_general" if params["dimension_numbers"] == (((1,), (0,)), ((), ())):
            return graph.apply_operator("MatMul", shape, *inputs)
        case "slice" if set(params["strides"] or [1]) == {1}:
            for axis, start in enumerate(params["start_indices"]):
                operand = graph.gather_indices(operand, range(start, start + shape[axis]), axis)
            return operand
        case "gather" if params["dimension_numbers"].operand_batching_dims:
            return graph.apply_operator("GatherElements", shape, operand, reshape_lazily(inputs[1], shape))
        case "gather" if isinstance(inputs[1], np.ndarray) and shape[1:] == operand.shape[1:]:
            return graph.gather_indices(operand, inputs[1].ravel().tolist())
    raise JaxdipError(f"The primitive {primitive!r} has no lowering to ONNX in this form.")
