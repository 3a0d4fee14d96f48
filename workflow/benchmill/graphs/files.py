"""A graph in the cache is three files: the model, its form for ONNX Runtime, and their weights."""

from pathlib import Path

import onnx
import onnx_ir as ir

from benchmill.graphs.concats import nest_wide_concats
from benchmill.spec.jobs import FUSED_FILE, GRAPH_FILE, WEIGHTS_FILE


def save_graph(model: onnx.ModelProto, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / WEIGHTS_FILE).unlink(missing_ok=True)  # onnx would append to it.
    onnx.save(model, folder / GRAPH_FILE, save_as_external_data=True, location=WEIGHTS_FILE)
    return folder / GRAPH_FILE


def publish(graph: Path, folder: Path, fuse: bool) -> None:
    """Move a finished graph into place, the model last. `fuse` fuses its attention."""
    from benchmill.graphs.attention import fuse_for_onnx_runtime  # onnxscript is slow to import.

    model = fuse_for_onnx_runtime(graph) if fuse else ir.load(graph)
    nest_wide_concats(model.graph)
    ir.save(model, fused := graph.with_name(FUSED_FILE))  # The two files share their weights.
    fused.replace(folder / FUSED_FILE)
    weights = graph.with_name(WEIGHTS_FILE)
    weights.touch()  # A model of only tiny weights has none outside.
    weights.replace(folder / WEIGHTS_FILE)
    graph.replace(folder / GRAPH_FILE)


def opset(model: onnx.ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def load_inferred(path: Path, min_opset: int = 0) -> onnx.ModelProto:
    """Load a graph with types and shapes inferred, and raise its opset if that is too low.

    Both steps serialise the model, which protobuf refuses above 2 GB, so the weights come last.
    """
    model = onnx.load(path, load_external_data=False)
    if opset(model) < min_opset:
        model = onnx.version_converter.convert_version(model, min_opset)
        needed = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
        model.ir_version = max(model.ir_version, needed)
    model = onnx.shape_inference.infer_shapes(model)
    onnx.load_external_data_for_model(model, str(path.parent))
    return model
