"""Export of a surrogate as one ONNX graph that computes the dipoles and |M|² from the momenta."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdip.errors import FileError, import_extra
from jaxdip.surrogate.export.fusion import fuse_linear_nodes
from jaxdip.surrogate.export.graph import BATCH_AXIS, Graph, Tensor
from jaxdip.surrogate.export.lowering import TRACED_BATCH_SIZE, lower_jaxpr
from jaxdip.surrogate.surrogate import NeuralSurrogate
from jaxdip.version import __version__

FORMAT_VERSION = "1"
# Low enough for the onnxruntime versions in the experiments' software stacks.
_OPSET, _IR_VERSION = 17, 8
_CONVENTIONS = (
    "momenta: float64 [batch, legs, 4] as (E, px, py, pz) in GeV, incoming legs first, beams along z. "
    "m2: float64 [batch], summed over final and averaged over initial colours and helicities, "
    "with the identical-particle factor."
)


def export(surrogate: NeuralSurrogate, path: str | Path, metadata: Mapping[str, str]) -> None:
    """Write the graph `momenta` [batch, legs, 4] → `m2` [batch], both float64, and `metadata` to `path`."""
    model = _build_model(surrogate)
    format_metadata = {
        "format_version": FORMAT_VERSION,
        "conventions": _CONVENTIONS,
        "surrogate": surrogate.kind,
    }
    import_extra("onnx", extra="onnx").helper.set_model_props(model, {**format_metadata, **metadata})
    try:
        Path(path).write_bytes(model.SerializeToString())
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}.") from error


def _build_model(surrogate: NeuralSurrogate) -> Any:
    onnx = import_extra("onnx", extra="onnx")
    helper, leg_count = onnx.helper, surrogate.layout.leg_count
    traced = jax.make_jaxpr(lambda momenta: surrogate(momenta.transpose(1, 2, 0)))(
        jax.ShapeDtypeStruct((TRACED_BATCH_SIZE, leg_count, 4), np.float64)
    )
    graph, shape = Graph("momenta"), (BATCH_AXIS, leg_count, 4)
    (result,) = lower_jaxpr(graph, traced.jaxpr, traced.consts, [Tensor("momenta", shape, shape)])
    output_name = graph.get_name(graph.broadcast_to(result, (BATCH_AXIS,)))
    nodes = []
    for name, node in fuse_linear_nodes(graph, output_name).items():
        attributes = dict(node.attributes)
        if "to" in attributes:
            attributes["to"] = helper.np_dtype_to_tensor_dtype(attributes["to"])
        nodes.append(helper.make_node(node.operator, node.inputs, [name], **attributes))
    used_names = {name for node in nodes for name in node.input}
    onnx_graph = helper.make_graph(
        [*nodes, helper.make_node("Identity", [output_name], ["m2"])],
        "surrogate",
        [helper.make_tensor_value_info("momenta", onnx.TensorProto.DOUBLE, ["batch", leg_count, 4])],
        [helper.make_tensor_value_info("m2", onnx.TensorProto.DOUBLE, ["batch"])],
        [
            onnx.numpy_helper.from_array(array, name)
            for name, array in graph.constants.items()
            if name in used_names
        ],
    )
    return helper.make_model(
        onnx_graph,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="jaxdip",
        producer_version=__version__,
    )
