"""Fusion of chains of linear ONNX nodes into matrix products, where that is faster for a single point.

Gathers, sums and multiplications by constants are affine maps of the rows of a [rows, batch] value. A chain of any
length is therefore equivalent to at most two nodes.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxdip.surrogate.export.graph import BATCH_AXIS, Graph, Node

# Run times in onnxruntime for a single point, in units of the time of one elementwise node.
_OPERATOR_COSTS = {"Concat": 1.4, "Gemm": 1.3, "MatMul": 1.3, "ReduceSum": 1.8, "Where": 3.6}
_MATRIX_BYTES_PER_UNIT = 12_000  # of a constant matrix, read in one unit of time
_GATHERED_ROWS_PER_UNIT = 80  # gathered in one unit of time

type Nodes = dict[str, Node]  # by output name, in topological order


class AffineForm(NamedTuple):
    """Σ matrices[name] @ value + offset, summed over the named input values."""

    matrices: dict[str, np.ndarray]
    offset: np.ndarray  # [rows, 1]

    def multiply_left(self, matrix: np.ndarray) -> AffineForm:
        return AffineForm({name: matrix @ term for name, term in self.matrices.items()}, matrix @ self.offset)

    def add_form(self, other: AffineForm) -> AffineForm:
        matrices = dict(self.matrices)
        for name, term in other.matrices.items():
            matrices[name] = matrices.get(name, 0) + term
        return AffineForm(matrices, self.offset + other.offset)


def fuse_linear_nodes(graph: Graph, output_name: str) -> Nodes:
    """Return the nodes that compute the value `output_name`, with each linear chain in its cheapest form."""
    nodes = _prune_nodes({name: node for node, name in graph.nodes.items()}, [output_name])
    forms = {name: form for name, node in nodes.items() if (form := _to_affine_form(graph, name, node))}
    # These values are computed in any case, so a fused chain can read them at no extra cost.
    computed = {
        output_name,
        *(source for name, node in nodes.items() if name not in forms for source in node.inputs),
    }
    fused_nodes: Nodes = {}
    for name, node in nodes.items():
        if name not in forms or name not in computed:
            fused_nodes[name] = node
            continue
        local_forms = {
            source: form for source, form in forms.items() if source == name or source not in computed
        }
        candidates = [_prune_nodes({source: nodes[source] for source in local_forms}, [name])]
        candidates += (
            _emit_nodes(graph, name, _expand_form(name, subset)) for subset in (local_forms, forms)
        )
        best = min(
            filter(None, candidates),
            key=lambda chain: sum(_estimate_cost(graph, link) for link in chain.values()),
        )
        computed.update(best)
        fused_nodes |= best
    return _prune_nodes(fused_nodes, [output_name])


def _prune_nodes(nodes: Nodes, outputs: Iterable[str]) -> Nodes:
    """Return the subset of `nodes` on which `outputs` depend."""
    needed = set(outputs)
    for name, node in reversed(nodes.items()):
        if name in needed:
            needed.update(node.inputs)
    return {name: node for name, node in nodes.items() if name in needed}


def _count_rows(graph: Graph, name: str) -> int:
    """Return the row count of a floating-point value [rows, batch], or 0 for any other value."""
    shape, dtype = graph.types.get(name, ((), np.dtype(bool)))
    return shape[0] if shape[1:] == (BATCH_AXIS,) and dtype.kind == "f" else 0


def _to_affine_form(graph: Graph, name: str, node: Node) -> AffineForm | None:
    """Return the output of `node` as an affine form of its inputs, or None if it is not one."""
    row_count, constants = _count_rows(graph, name), [graph.constants.get(source) for source in node.inputs]
    input_row_counts = [
        _count_rows(graph, source)
        for source, value in zip(node.inputs, constants, strict=True)
        if value is None
    ]
    if not row_count or not all(input_row_counts):
        return None

    def to_column(value: np.ndarray | float) -> np.ndarray:
        return np.broadcast_to(value, (row_count, 1)).astype(float)

    def multiply_operand(matrix: np.ndarray, operand: int) -> AffineForm:
        return AffineForm({node.inputs[operand]: matrix}, np.zeros((row_count, 1)))

    def scale_operand(factor: np.ndarray | float, operand: int) -> AffineForm:
        if (value := constants[operand]) is not None:
            return AffineForm({}, factor * to_column(value))
        return multiply_operand(
            factor
            * (
                np.eye(row_count) if _count_rows(graph, node.inputs[operand]) == row_count else to_column(1.0)
            ),
            operand,
        )

    match node.operator, constants:
        case "Add" | "Sub", _:
            return scale_operand(1.0, 0).add_form(scale_operand(1.0 if node.operator == "Add" else -1.0, 1))
        case "Neg", _:
            return scale_operand(-1.0, 0)
        case "Mul", [np.ndarray() as factor, None] | [None, np.ndarray() as factor]:
            return scale_operand(to_column(factor), int(constants[1] is None))
        case "Where", [np.ndarray() as mask, _, _]:
            return scale_operand(to_column(mask), 1).add_form(scale_operand(1 - to_column(mask), 2))
        case "MatMul", [np.ndarray() as matrix, None]:
            return multiply_operand(matrix.astype(float), 1)
        case "Gather", [None, np.ndarray() as row_indices]:
            return multiply_operand(np.eye(input_row_counts[0])[row_indices], 0)
        case "ReduceSum", _:
            return multiply_operand(np.ones((1, input_row_counts[0])), 0)
        case "Concat", _:
            form = AffineForm({}, np.zeros((row_count, 1)))
            for operand, block in enumerate(
                np.split(np.eye(row_count), np.cumsum(input_row_counts)[:-1], axis=1)
            ):
                form = form.add_form(multiply_operand(block, operand))
            return form
    return None


def _expand_form(name: str, forms: dict[str, AffineForm]) -> AffineForm:
    """Substitute `forms` recursively, to express the value `name` by values that are not in `forms`."""
    form = AffineForm({}, forms[name].offset)
    for source, matrix in forms[name].matrices.items():
        direct_term = AffineForm({source: matrix}, np.zeros_like(form.offset))
        form = form.add_form(
            _expand_form(source, forms).multiply_left(matrix) if source in forms else direct_term
        )
    return form


def _emit_nodes(graph: Graph, name: str, form: AffineForm) -> Nodes:
    """Return at most two nodes that compute `form` as the value `name`, or none if `form` is constant."""
    dtype, row_count = graph.types[name][1], len(form.offset)
    terms = {source: matrix for source, matrix in form.matrices.items() if matrix.any()}
    addend = [graph.get_name(form.offset.astype(dtype))] if form.offset.any() else []
    nodes: Nodes = {}
    if len(terms) > 2:
        nodes[f"{name}_0"] = Node("Concat", tuple(terms), (("axis", 0),))
        terms = {f"{name}_0": np.hstack(list(terms.values()))}
    for term_index, (source, matrix) in enumerate(terms.items(), 1):
        row_indices = matrix.argmax(1)
        if not addend and np.array_equal(matrix, np.eye(matrix.shape[1])[row_indices]):
            if term_index < len(terms) and np.array_equal(matrix, np.eye(row_count)):
                addend = [source]
                continue
            node = Node("Gather", (source, graph.get_name(row_indices)), ())
        else:
            node = Node("Gemm", (graph.get_name(matrix.astype(dtype)), source, *addend), ())
        addend = [name if term_index == len(terms) else f"{name}_{term_index}"]
        nodes[addend[0]] = node
    return nodes


def _estimate_cost(graph: Graph, node: Node) -> float:
    cost = _OPERATOR_COSTS.get(node.operator, 1.0)
    if node.operator in ("Gemm", "MatMul"):
        return cost + graph.constants[node.inputs[0]].nbytes / _MATRIX_BYTES_PER_UNIT
    if node.operator == "Gather":
        return cost + graph.constants[node.inputs[1]].size / _GATHERED_ROWS_PER_UNIT
    return cost
