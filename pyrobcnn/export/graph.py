"""An ONNX model that runs a recorded graph on each row in turn, so that no row can affect another."""

import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from string import ascii_lowercase

import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors
from torch import Tensor, fx

from pyrobcnn import __version__
from pyrobcnn.export.recording import refusal
from pyrobcnn.messages import Message

_OPSET = 18
_MOST_BYTES = 2 * 10**9  # that one protobuf holds
# ONNX Runtime has these only in float32.
_SINGLE = frozenset(
    ["Erf", "Cos", "Softplus", "Elu", "LeakyRelu", "Conv", "ConvTranspose", "AveragePool", "Resize"]
)


def over_rows(
    module: fx.GraphModule, row: Mapping[str, Tensor], outputs: Sequence[str], about: Mapping[str, object]
) -> onnx.ModelProto:
    """`module` takes the tensors of one `row`, which have no dimension of rows, and gives those outputs."""
    if (size := sum(constant.nbytes for constant in module.buffers())) > _MOST_BYTES:
        raise ValueError(
            f"The draws take {size / 1e9:.1f} GB, and an ONNX file holds 2. Export fewer of them, with "
            + Message("num_samples=.", "--samples.")
        )
    model = _translated(module, tuple(row.values()))
    body = onnx.compose.add_prefix_graph(model.graph, "row/")
    _name_the_types_of_casts(body)
    _avoid_faults_of_old_runtimes(body)
    _narrow_where_needed(body)
    scan = helper.make_node("Scan", list(row), outputs, body=body, num_scan_inputs=len(row))
    given, found = (
        list(map(_with_rows, names, own)) for names, own in ((row, body.input), (outputs, body.output))
    )
    whole = helper.make_model(
        helper.make_graph([scan], "pyrobcnn", given, found),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        functions=model.functions,
        producer_name="pyrobcnn",
        producer_version=__version__,
    )
    helper.set_model_props(whole, {key: json.dumps(value) for key, value in about.items()})
    return whole


def run(model: bytes, x: Mapping[str, Tensor]) -> list[NDArray]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return session.run(None, {name: values.numpy() for name, values in x.items()})
    except (errors.NotImplemented, errors.Fail, errors.InvalidGraph, errors.InvalidArgument) as error:
        raise refusal(f"ONNX Runtime cannot run it ({str(error)[:300]})") from error


def _translated(module: fx.GraphModule, row: tuple[Tensor, ...]) -> onnx.ModelProto:
    try:
        with _quietly():
            program = torch.onnx.export(
                module, row, dynamo=True, opset_version=_OPSET, verbose=False, optimize=False
            )
    except torch.onnx.OnnxExporterError as error:
        raise refusal(
            f"torch cannot translate it ({str(error.__cause__ or error).splitlines()[0][:300]})"
        ) from error
    assert program is not None
    for node in (model := program.model_proto).graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of this computer
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """Torch's exporter reports on its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _with_rows(name: str, of_row: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    kind = of_row.type.tensor_type
    return helper.make_tensor_value_info(
        name, kind.elem_type, ["rows", *(d.dim_value for d in kind.shape.dim)]
    )


def _types(graph: onnx.GraphProto) -> dict[str, int]:
    described = {
        v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)
    }
    return described | {v.name: v.data_type for v in graph.initializer}


def _name_the_types_of_casts(graph: onnx.GraphProto) -> None:
    """ONNX Runtime warns about each CastLike of a constant, whenever the file is opened."""
    types = _types(graph)
    for node in graph.node:
        if node.op_type == "CastLike" and types.get(node.input[1]):
            node.CopyFrom(helper.make_node("Cast", node.input[:1], node.output, to=types[node.input[1]]))


def _avoid_faults_of_old_runtimes(graph: onnx.GraphProto) -> None:
    """Say two things in other words, which ONNX Runtime 1.23 gets right too."""
    types = _types(graph)
    factors = {name for node in graph.node if node.op_type == "MatMul" for name in node.input}
    double_factors = {name for name in factors if types.get(name) == TensorProto.DOUBLE}
    for node in graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "AveragePool" and not any(attributes["pads"].ints):
            # It would count the part of a window that hangs over the edge as padding.
            attributes["count_include_pad"].i = 0
        elif node.op_type == "Transpose" and node.output[0] in double_factors:
            # It would fuse this and the product into an operation that it has only in float32.
            order = "".join(ascii_lowercase[dim] for dim in attributes["perm"].ints)
            equation = f"{''.join(sorted(order))}->{order}"
            node.CopyFrom(helper.make_node("Einsum", node.input, node.output, equation=equation))


def _narrow_where_needed(graph: onnx.GraphProto) -> None:
    doubles = {name for name, kind in _types(graph).items() if kind == TensorProto.DOUBLE}
    nodes = []
    for node in list(graph.node):
        if node.op_type not in _SINGLE or node.input[0] not in doubles:
            nodes.append(node)
            continue
        (result,) = node.output
        for at, name in enumerate(node.input):
            if name in doubles:
                node.input[at] = f"{result}/input_{at}"
                nodes.append(helper.make_node("Cast", [name], [node.input[at]], to=TensorProto.FLOAT))
        node.output[0] = f"{result}/single"
        nodes += [node, helper.make_node("Cast", node.output, [result], to=TensorProto.DOUBLE)]
    graph.ClearField("node")
    graph.node.extend(nodes)
