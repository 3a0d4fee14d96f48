"""Nest a Concat that is too wide for ONNX Runtime to capture in a CUDA graph."""

import onnx_ir as ir

from benchmill.graphs.traversal import is_op

MAX_INPUTS = 32


def nest_wide_concats(graph: ir.Graph) -> None:
    """Where the graph already joins the first inputs, as DenseNet does, this adds no copy."""
    joined: dict[object, ir.Value] = {}
    for node in [node for node in graph if node.op_type == "Concat"]:
        inputs, axis = list(node.inputs), node.attributes.get_int("axis")
        if any(is_op(value, "DequantizeLinear") for value in inputs):
            continue  # A CPU's int8 kernel takes them all.
        while len(inputs) > MAX_INPUTS:
            if (first := (axis, *inputs[:MAX_INPUTS])) not in joined:
                name = f"{node.outputs[0].name}_first_{len(inputs)}"
                output = ir.val(name, node.outputs[0].dtype)
                node.prepend(
                    ir.node(
                        "Concat", inputs[:MAX_INPUTS], {"axis": axis}, outputs=[output], name=name
                    )
                )
                joined[first] = output
            inputs = [joined[first], *inputs[MAX_INPUTS:]]
        joined.setdefault((axis, *inputs), node.outputs[0])
        node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)
