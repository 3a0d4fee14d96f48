"""Copy a user's ONNX graph into the cache, in the form that every runtime and recipe can read."""

from pathlib import Path

import onnx

from benchmill.graphs.axes import as_metadata
from benchmill.graphs.files import save_graph
from benchmill.graphs.fp16 import to_fp16
from benchmill.models import store
from benchmill.models.model_files import layout_of
from benchmill.models.onnx_nodes import constant_tensor, graphs_in, inlined, name_nodes
from benchmill.models.reference import calibration_batches
from benchmill.models.signature import Layout
from benchmill.spec.jobs import ExportJob


def adopt(job: ExportJob) -> Path:
    """Its dynamic axes stay dynamic, so that what is measured is what would be served."""
    spec = job.model.instance.spec
    path, layout = Path(str(spec.path)), layout_of(spec)
    model = inlined(onnx.load(path, format="protobuf", load_external_data=False))
    onnx.load_external_data_for_model(model, str(path.parent))
    # Old exporters list weights as inputs too, which stops runtimes from folding them.
    inputs = [value for value in model.graph.input if value.name in layout.axes]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)
    _lift_weights(model.graph)
    name_nodes(model.graph)
    _name_axes(model.graph, layout, spec.static_shapes and job.model.batch)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, metadata | as_metadata(layout.sizes))
    graph = save_graph(model, job.scratch)
    if job.precision == "fp16":
        batches = calibration_batches(job.model, store.ensure(job.model).batch, None)
        names = [value.name for value in model.graph.input]
        feeds = ({n: x.numpy() for n, x in zip(names, batch, strict=True)} for batch in batches)
        graph = to_fp16(graph, feeds, job.scratch / "fp16")
    return graph


def _lift_weights(graph: onnx.GraphProto) -> None:
    """Turn the weights in Constant nodes into initializers, the only ones that are quantized."""
    outputs = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        tensor = constant_tensor(node)
        is_weight = tensor and tensor.data_type == onnx.TensorProto.FLOAT and tensor.dims
        if tensor and is_weight and node.output[0] not in outputs:
            tensor.name = node.output[0]
            graph.initializer.append(tensor)
            del graph.node[index]


def _name_axes(graph: onnx.GraphProto, layout: Layout, static_batch: int) -> None:
    """Give axes one name only where they have one size. With `static_batch`, fix all of them."""
    outdated = {"?"}
    for value in graph.input:
        shape, axes = value.type.tensor_type.shape, layout.axes[value.name]
        outdated |= {
            old.dim_param
            for old, x in zip(shape.dim, axes, strict=False)
            if old.dim_param != x.name
        }
        shape.Clear()
        for axis, size in zip(axes, layout.shape(value.name, static_batch), strict=True):
            if axis.name and not (static_batch and size):
                shape.dim.add(dim_param=axis.name)
            else:
                shape.dim.add(dim_value=size)
    for each in graphs_in(graph):
        for value in (*each.value_info, *each.output):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_value < 0 or (dim.dim_param and dim.dim_param in outdated):
                    dim.Clear()
