"""An ONNX model that runs a recorded graph on each row in turn, so that no row can affect another."""

import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from string import ascii_lowercase
from typing import NamedTuple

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


class Special(NamedTuple):
    """Another way to answer some rows. Both modules take the tensors of one row."""

    condition: fx.GraphModule  # gives one boolean
    module: fx.GraphModule


def over_rows(
    module: fx.GraphModule,
    row: Mapping[str, Tensor],
    outputs: Sequence[str],
    about: Mapping[str, object],
    special: Special | None = None,
) -> onnx.ModelProto:
    """Translate a function of one row into an ONNX model of any number of rows.

    Args:
        module: From the tensors of `row` to the outputs.
        row: An example of each input, by name, with no dimension of rows.
        outputs: The outputs' names.
        about: Values for the file's metadata, which holds them as JSON.
        special: What takes the place of `module` for some rows.
    """
    size = sum(constant.nbytes for constant in module.buffers())
    if size > _MOST_BYTES:
        raise ValueError(
            f"The draws take {size / 1e9:.1f} GB, and an ONNX file holds 2. Export fewer of them, with "
            + Message("num_samples=.", "--samples.")
        )
    example = tuple(row.values())
    model = _translated(module, example)
    body = _body(model, "row/")
    if special is not None:
        condition = _translated(special.condition, example)
        other = _translated(special.module, example)
        body = _either(_body(condition, "if/"), _body(other, "special/"), body)

    scan = helper.make_node("Scan", list(row), outputs, body=body, num_scan_inputs=len(row))
    given = list(map(_with_rows, row, body.input))
    found = list(map(_with_rows, outputs, body.output))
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
    """Run a serialised model in ONNX Runtime, on inputs by name, and return its outputs in order."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return session.run(None, {name: values.numpy() for name, values in x.items()})
    except (errors.NotImplemented, errors.Fail, errors.InvalidGraph, errors.InvalidArgument) as error:
        raise refusal(f"ONNX Runtime cannot run it ({str(error)[:300]})") from error


def _body(model: onnx.ModelProto, prefix: str) -> onnx.GraphProto:
    body = onnx.compose.add_prefix_graph(model.graph, prefix)
    _name_the_types_of_casts(body)
    _avoid_faults_of_old_runtimes(body)
    _narrow_where_needed(body)
    return body


def _either(condition: onnx.GraphProto, first: onnx.GraphProto, second: onnx.GraphProto) -> onnx.GraphProto:
    """From graphs with the same inputs, one that runs `first` if `condition` holds, or else `second`."""
    shared: dict[bytes, TensorProto] = {}  # the two have the same weights, which the file holds once
    for branch in (first, second):
        names = {own.name: outer.name for own, outer in zip(branch.input, condition.input, strict=True)}
        for constant in branch.initializer:
            unnamed = TensorProto(
                dims=constant.dims, data_type=constant.data_type, raw_data=constant.raw_data
            )
            key = unnamed.SerializeToString() if constant.raw_data else constant.name.encode()
            names[constant.name] = shared.setdefault(key, constant).name
        for node in branch.node:
            node.input[:] = [names.get(name, name) for name in node.input]
        described = [value for value in branch.value_info if value.name not in names]
        for field in ("input", "initializer", "value_info"):
            branch.ClearField(field)
        branch.value_info.extend(described)
    outputs = [helper.make_value_info(f"either/{at}", value.type) for at, value in enumerate(second.output)]
    choice = helper.make_node(
        "If",
        [condition.output[0].name],
        [value.name for value in outputs],
        then_branch=first,
        else_branch=second,
    )
    constants = [*condition.initializer, *shared.values()]
    return helper.make_graph([*condition.node, choice], "row", condition.input, outputs, constants)


def _translated(module: fx.GraphModule, row: tuple[Tensor, ...]) -> onnx.ModelProto:
    try:
        with _quietly():
            program = torch.onnx.export(
                module, row, dynamo=True, opset_version=_OPSET, verbose=False, optimize=False
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).splitlines()[0]
        raise refusal(f"torch cannot translate it ({reason[:300]})") from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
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
    shape = [dim.dim_value for dim in kind.shape.dim]
    return helper.make_tensor_value_info(name, kind.elem_type, ["rows", *shape])


def _types(graph: onnx.GraphProto) -> dict[str, int]:
    values = [*graph.input, *graph.value_info, *graph.output]
    described = {v.name: v.type.tensor_type.elem_type for v in values}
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
    """Cast to float32 and back around each operation that ONNX Runtime lacks in float64."""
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
