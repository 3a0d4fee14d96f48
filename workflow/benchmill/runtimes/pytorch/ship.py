"""Ship a module as an exported program, which loads without the code that defined it."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmill.graphs.examples import Axes, examples_for
from benchmill.graphs.export import Flat
from benchmill.models import store
from benchmill.models.tensors import Tensors
from benchmill.results.status import TargetError
from benchmill.runtimes import torch_modes
from benchmill.runtimes.package import Packed, Tensor
from benchmill.runtimes.pytorch import int8
from benchmill.runtimes.session import Request

_PROGRAM_FILE = "model.pt2"


@torch.no_grad()
def pack(request: Request, folder: Path) -> Packed:
    settings, facts = request.settings, request.facts
    quantized = settings.precision in ("int8", "fp8")
    floats = int8.float_precision(request.device) if quantized else settings.precision
    layout = (floats, settings.memory_format, request.device)
    measured = torch_modes.place_inputs(request.inputs, *layout)
    axes: Axes = tuple({} for _ in measured)
    program = None
    if quantized:
        module = int8.quantized(request, measured)
    else:
        module = store.load_module(request.job.model, settings.batch_size)
        # The last of them has fixed shapes, which is also what a CUDA graph needs.
        makers = [] if settings.cuda_graph else [*examples_for(request.job.model, module, facts)]
        module = torch_modes.place_module(module, *layout)
        for make_example in makers[:-1]:
            try:
                example = make_example()
                inputs = torch_modes.place_inputs(example.inputs, *layout)
                program, axes = _export(module, inputs, example.axes), example.axes
                break
            except TargetError:
                traceback.print_exc()
    program = program or _export(module, measured, axes)
    program.example_inputs = None  # They may be the user's data.
    torch.export.save(program, folder / _PROGRAM_FILE)

    inputs_side = [
        Tensor.of(name, _type(x), [free.get(i, n) for i, n in enumerate(x.shape)], list(x.shape))
        for name, x, free in zip(facts.input_names, measured, axes, strict=True)
    ]
    packages = ["torch", "torchao"] if quantized else ["torch"]
    frozen = {"freezing": quantized and bool(torch._inductor.config.freezing)}
    outputs = _outputs(program, request, axes)
    return Packed(_PROGRAM_FILE, _open, inputs_side, outputs, packages, frozen)


def _export(module: torch.nn.Module, inputs: Tensors, axes: Axes) -> torch.export.ExportedProgram:
    dynamic = tuple(dict.fromkeys(free, torch.export.Dim.DYNAMIC) for free in axes)
    try:
        return torch.export.export(Flat(module), inputs, dynamic_shapes=(dynamic,))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise TargetError(
            f"torch.export cannot save the module, so it cannot run without its code: {cause}"
        ) from error


def _outputs(program: torch.export.ExportedProgram, request: Request, axes: Axes) -> list[Tensor]:
    """Name each output's axes after those of the inputs that they follow."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    inputs, outputs = (
        [values[str(name)] for name in side]
        for side in (program.graph_signature.user_inputs, program.graph_signature.user_outputs)
    )
    names = {
        str(x.shape[i]): name
        for x, free in zip(inputs, axes, strict=True)
        for i, name in free.items()
    }
    tensors = []
    for name, value, example in zip(
        request.facts.output_names, outputs, request.outputs, strict=True
    ):
        shape = [n if isinstance(n, int) else names.get(str(n), str(n)) for n in value.shape]
        tensors.append(Tensor.of(name, _type(value), shape, list(example.shape)))
    return tensors


def _type(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _open(artifact: Path, manifest: dict[str, Any], specialised: bool) -> Callable[..., Any]:
    import ctypes
    import importlib
    import os
    import platform

    import torch

    settings, place = manifest["settings"], torch.device(manifest["device"]["kind"])
    precision = settings["precision"]
    torch.set_num_threads(settings["threads"])
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = not settings["deterministic"]
    if settings["deterministic"]:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if precision in ("int8", "fp8"):  # It has their operators, and the compiler's patterns.
        importlib.import_module("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
        importlib.import_module("torch._inductor.config").freezing = settings["freezing"]  # type: ignore[attr-defined]
    module: Any = torch.export.load(artifact).module()
    module = torch.compile(module, dynamic=False) if settings["compile"] else module
    if place.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # glibc would return each large tensor to the kernel, and every call would fault it in anew.
        mmap_max, trim_threshold, top_pad = -4, -1, -2
        for option, value in ((mmap_max, 0), (trim_threshold, -1), (top_pad, 2**26)):
            ctypes.CDLL(None).mallopt(option, value)
    amp = {"amp-fp16": torch.float16, "amp-bf16": torch.bfloat16}.get(precision)
    last = {4: torch.channels_last, 5: torch.channels_last_3d}
    layouts = last if settings["memory_format"] == "channels_last" else {}
    types = {item["name"]: getattr(torch, item["runtime_dtype"]) for item in manifest["inputs"]}

    def placed(name: str, array: Any) -> torch.Tensor:
        layout = layouts.get(array.ndim, torch.contiguous_format)
        tensor = torch.as_tensor(array)
        if place.type == "cuda":  # Torch keeps its pinned buffers. The GPU then does the cast.
            tensor = tensor.pin_memory().to(place, non_blocking=True)
        return tensor.to(types[name], memory_format=layout, copy=place.type == "cpu")

    @(torch.inference_mode() if settings.get("inference_mode") else torch.no_grad())
    @torch.autocast(place.type, amp, enabled=amp is not None, cache_enabled=False)
    def forward(inputs: list[torch.Tensor]) -> Any:
        return module(*inputs)

    call: Callable[..., Any] = forward
    if settings["cuda_graph"]:
        buffers = [placed(x["name"], torch.zeros(x["shape"])) for x in manifest["inputs"]]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):  # Autotuning and allocation must be over before the capture.
                forward(buffers)
        with torch.cuda.graph(graph, stream=stream):
            results = forward(buffers)

        # The graph has only the addresses of the weights.
        def call(inputs: list[torch.Tensor], alive: object = module) -> Any:
            for buffer, tensor in zip(buffers, inputs, strict=True):
                buffer.copy_(tensor)
            graph.replay()
            return results

    def run(feed: dict[str, Any]) -> list[Any]:
        outputs = zip(
            call([placed(*pair) for pair in feed.items()]), manifest["outputs"], strict=True
        )
        return [x.to(getattr(torch, item["dtype"])).cpu().numpy() for x, item in outputs]

    return run
