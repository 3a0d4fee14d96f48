"""Make a model's ONNX graph in fp32, fp16 or bf16, with its own names and with dynamic axes."""

import importlib
import traceback
from pathlib import Path

import onnx_ir as ir
import torch

from benchmill.graphs.adopt import adopt
from benchmill.graphs.attention import simplify_attention
from benchmill.graphs.axes import as_metadata
from benchmill.graphs.examples import Example, examples_for
from benchmill.graphs.files import publish
from benchmill.machine.sources import require_same_content
from benchmill.models import store
from benchmill.models.from_program import is_scripted, move_programs
from benchmill.models.tensors import Tensors, cast_floats, flatten, weight_type
from benchmill.results.status import TargetError
from benchmill.spec.jobs import GRAPH_FILE, WEIGHTS_FILE, ExportJob

# TensorRT 10 reads opsets up to 24. Conv takes bf16 from 22 on.
_OPSETS = {"fp32": 20, "fp16": 20, "bf16": 22}


class Flat(torch.nn.Module):
    """Returns the tensors of whatever the model returns, as the reference lists them."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> Tensors:
        return flatten(self.model(*inputs))


def preload() -> None:
    """Import what PyTorch's exporter would import in each job."""
    importlib.import_module("onnxscript.function_libs.torch_lib.ops")
    importlib.import_module("torch._dynamo")


def export(job: ExportJob) -> None:
    given = job.model.instance.spec.family == "onnx"
    graph = adopt(job) if given else _export_module(job)
    require_same_content(job.model.sources)
    publish(graph, job.folder, fuse=not given)


def _export_module(job: ExportJob) -> Path:
    facts = store.ensure(job.model)
    module = store.load_module(job.model)
    if job.precision != "fp32":
        move_programs(module.to(dtype := weight_type(job.precision)), torch.device("cpu"), dtype)
    flat = Flat(module)
    for make_example in examples_for(job.model, module, facts):
        try:
            example = make_example()
            model = _trace(job, flat.eval(), example, facts)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            traceback.print_exc()
            failure = error
            continue
        simplify_attention(model, example.shapes())
        model.metadata_props.update(as_metadata(example.sizes))
        ir.save(model, job.scratch / GRAPH_FILE, external_data=WEIGHTS_FILE)
        return job.scratch / GRAPH_FILE
    root: BaseException = failure
    while root.__cause__ is not None:
        root = root.__cause__
    cause = str(root).strip().partition("\n")[0]
    raise TargetError(
        f"PyTorch cannot export {job.model.instance.spec.name} to ONNX; measure it on `runtime: "
        "pytorch`, wrap the part that fails in a `factory`, or give a graph of your own under "
        f"`onnx`. {type(root).__name__}: {cause}"
    ) from failure


@torch.no_grad()
def _trace(job: ExportJob, flat: Flat, example: Example, facts: store.Facts) -> ir.Model:
    inputs = cast_floats(example.inputs, weight_type(job.precision))
    if is_scripted(flat):
        model = _convert_torchscript(job, flat, inputs, example, facts)
    else:
        program = torch.onnx.export(
            flat,
            inputs,
            dynamo=True,
            dynamic_shapes=(example.axes,) if any(example.axes) else None,
            input_names=facts.input_names,
            output_names=facts.output_names,
            opset_version=_OPSETS[job.precision],
        )
        assert program is not None
        model = program.model
    for value, axes in zip(model.graph.inputs, example.axes, strict=True):
        for index, name in axes.items():
            if value.shape is None or value.shape.is_static(index):
                raise TargetError(f"the exporter fixed the axis {name} of {value.name}")
    return model


def _convert_torchscript(
    job: ExportJob, flat: Flat, inputs: Tensors, example: Example, facts: store.Facts
) -> ir.Model:
    """torch.export refuses TorchScript, so the older exporter reads it."""
    path = job.scratch / "torchscript" / GRAPH_FILE
    path.parent.mkdir(exist_ok=True)
    torch.onnx.export(
        torch.jit.trace(flat, inputs, check_trace=False),
        inputs,
        path,
        dynamo=False,
        dynamic_axes=dict(zip(facts.input_names, example.axes, strict=True)),
        input_names=facts.input_names,
        output_names=facts.output_names,
        opset_version=_OPSETS["fp32"],  # It knows no later one.
    )
    model = ir.load(path)
    if unused := set(facts.input_names) - {value.name for value in model.graph.inputs}:
        raise TargetError(f"the TorchScript module never reads its input {min(unused)!r}")
    return model
