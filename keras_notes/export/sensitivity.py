"""Gives a graph's `sensitivity` input a default.

An input with an initializer would be simpler, but ONNX Runtime prints a warning for one whenever it loads the graph.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

from keras_notes.core.constants import DEFAULT_SENSITIVITY
from keras_notes.export.optimization import rename_tensors
from keras_notes.runtime.graph import SENSITIVITY_STATE_KEY

VALUE_NAME = "sensitivity_value"


def make_sensitivity_optional(model: onnx.ModelProto) -> None:
    """Make the `sensitivity` input of `model` an ONNX optional that defaults to DEFAULT_SENSITIVITY."""

    def build_branch(node: onnx.NodeProto) -> onnx.GraphProto:
        output = helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, ())
        return helper.make_graph([node], node.output[0], [], [output])

    provided_value_branch = build_branch(helper.make_node("OptionalGetElement", ["sensitivity"], ["given_sensitivity"]))
    nodes = [
        helper.make_node("OptionalHasElement", ["sensitivity"], ["has_sensitivity"]),
        helper.make_node(
            "If",
            ["has_sensitivity"],
            [VALUE_NAME],
            then_branch=provided_value_branch,
            else_branch=build_branch(_build_default_node()),
        ),
    ]
    optional_type = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, ()))
    _replace_input(model.graph, helper.make_value_info("sensitivity", optional_type), nodes)


def move_sensitivity_to_state(model: onnx.ModelProto) -> None:
    """Replace the `sensitivity` input of `model` by a state that holds its offset from DEFAULT_SENSITIVITY."""
    state_name = f"state_{sum(tensor.name.startswith('state_') for tensor in model.graph.input)}"
    nodes = [
        _build_default_node(),
        helper.make_node("Add", [state_name, "default_sensitivity"], [VALUE_NAME]),
        helper.make_node("Identity", [state_name], [f"new_{state_name}"]),
    ]
    _replace_input(model.graph, helper.make_tensor_value_info(state_name, TensorProto.FLOAT, (1,)), nodes)
    model.graph.output.append(helper.make_tensor_value_info(f"new_{state_name}", TensorProto.FLOAT, (1,)))
    model.metadata_props.add(key=SENSITIVITY_STATE_KEY, value=state_name)


def _build_default_node() -> onnx.NodeProto:
    default_tensor = onnx.numpy_helper.from_array(np.array(DEFAULT_SENSITIVITY, np.float32))
    return helper.make_node("Constant", [], ["default_sensitivity"], value=default_tensor)


def _replace_input(graph: onnx.GraphProto, new_input: onnx.ValueInfoProto, nodes: list[onnx.NodeProto]) -> None:
    """Replace the input `sensitivity` by `new_input`, from which `nodes` compute `VALUE_NAME`."""
    rename_tensors(graph.node, {"sensitivity": VALUE_NAME})
    inputs, constants = ([x for x in items if x.name != "sensitivity"] for items in (graph.input, graph.initializer))
    graph.CopyFrom(helper.make_graph([*nodes, *graph.node], graph.name, [*inputs, new_input], graph.output, constants))
