"""What a runtime's `pack(request, folder)` returns, and its ways to fill that in. Needs no torch.

A loader's source is copied into predict.py, so it imports for itself, and uses no other name of
its module.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from benchmill.spec.jobs import GRAPH_FILE, WEIGHTS_FILE

if TYPE_CHECKING:
    from benchmill.runtimes.session import Request


class Tensor(BaseModel):
    name: str
    dtype: str
    """NumPy's name for the type that `predict.py` takes or gives."""
    runtime_dtype: str
    """Torch's name for the artifact's own type."""
    shape: list[int | str]
    """A size, or the name of an axis that may vary. Axes of one name have one size."""
    measured_shape: list[int]

    @classmethod
    def of(cls, name: str, dtype: str, shape: list[int | str], measured: list[int]) -> Tensor:
        # NumPy lacks bfloat16, and takes longer to cast to float16 than a GPU to run the model.
        outside = "float32" if dtype in ("float16", "bfloat16") else dtype
        return cls(
            name=name, dtype=outside, runtime_dtype=dtype, shape=shape, measured_shape=measured
        )

    def fixed(self) -> Tensor:
        return self.model_copy(update={"shape": self.measured_shape})


@dataclass(frozen=True)
class Packed:
    artifact: str
    loader: Callable[[Path, dict[str, Any], bool], Callable[[dict[str, Any]], Sequence[Any]]]
    """It takes the artifact, the manifest, and whether to specialise for the measured shapes. Its
    result takes NumPy arrays by name, and returns the outputs in order. It is called on each
    stream's thread, and for each bucket with that bucket's `measured_shape`s. These calls all
    get one dict as the manifest's `shared`, and the number of streams as its `open_streams`."""
    inputs: list[Tensor]
    outputs: list[Tensor]
    packages: list[str]
    settings: dict[str, Any] = field(default_factory=dict)
    """What the loader reads, beside the target's own keys."""
    has_buckets: bool = False
    """Though its shapes are fixed, it can be loaded at each of the target's buckets."""
    triton: dict[str, Any] = field(default_factory=dict)
    """Its own fields of config.pbtxt, with `parameters` as a dict, if Triton has its `backend`."""


class PipelinePlan(BaseModel):
    """How `load_pipeline` makes its batches."""

    batch_size: int
    streams: int
    max_delay: float
    """The ms for which a submitted request may wait for others to fill its batch."""
    full_batches: bool
    """The model takes one batch size, so a smaller batch is filled up."""
    buckets: list[int]
    """A batch is padded to the first of these that holds it, or else to its longest text."""
    per_token: dict[str, list[str]]
    """The `inputs` and `outputs` whose second axis counts tokens."""


def copy_graph(graph: Path, folder: Path) -> str:
    shutil.copyfile(graph, folder / GRAPH_FILE)
    if (weights := graph.with_name(WEIGHTS_FILE)).stat().st_size:
        shutil.copyfile(weights, folder / WEIGHTS_FILE)
    return GRAPH_FILE


def interface_of(request: Request) -> tuple[list[Tensor], list[Tensor]]:
    """Return the inputs and outputs of a target's graph, or without one, those that it measured."""
    import onnx

    def declared(value: onnx.ValueInfoProto, example: Any) -> Tensor:
        kind = value.type.tensor_type
        shape: list[int | str] = [
            axis.dim_value or axis.dim_param or f"{value.name}[{index}]"
            for index, axis in enumerate(kind.shape.dim)
        ]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name
        return Tensor.of(value.name, dtype, shape, list(example.shape))

    def measured(name: str, example: Any) -> Tensor:
        return Tensor.of(name, example.numpy().dtype.name, list(example.shape), list(example.shape))

    sides: list[Any] = [request.facts.input_names, request.facts.output_names]
    if request.job.graph:
        graph = onnx.load(request.job.graph, load_external_data=False).graph
        sides = [graph.input, graph.output]
    describe = declared if request.job.graph else measured
    inputs, outputs = (
        [describe(*pair) for pair in zip(side, examples, strict=True)]
        for side, examples in zip(sides, (request.inputs, request.outputs), strict=True)
    )
    return inputs, outputs
