"""Ship a module as an exported program, or compiled, so that it loads without its own code."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmill.graphs.examples import Axes, Example, examples_for
from benchmill.graphs.export import Flat
from benchmill.models import store
from benchmill.models.tensors import Tensors, weight_type
from benchmill.results.status import TargetError
from benchmill.runtimes import torch_modes
from benchmill.runtimes.package import Packed, Tensor
from benchmill.runtimes.pytorch import int8
from benchmill.runtimes.session import Request
from benchmill.spec.quantization import EIGHT_BIT

_PROGRAM_FILE = "model.pt2"


@torch.no_grad()
def pack(request: Request, folder: Path) -> Packed:
    settings, facts = request.settings, request.facts
    quantized = settings.precision in EIGHT_BIT
    floats = int8.float_precision(request.device) if quantized else settings.precision
    layout = (floats, settings.memory_format, request.device)

    def placed(inputs: Tensors) -> Tensors:
        """Compiled code assumes its example's strides, so those are the ones of the loader."""
        return torch_modes.place_inputs(tuple(x.contiguous() for x in inputs), *layout)

    measured = placed(request.inputs)
    module = store.load_module(request.job.model, settings.batch_size)
    # Calibration fixes the shapes, and so does a GPU's choice of layers by their rows.
    fixed = quantized and (int8.is_static(request) or request.job.device != "cpu")
    examples = [] if fixed else _dynamic_examples(request, module)
    if quantized:
        module = int8.quantized(request, measured)
    else:
        module = torch_modes.place_module(module, *layout)
    if settings.compile and settings.precision.startswith("amp-"):
        module = _Autocast(module, request)
    axes: Axes = tuple({} for _ in measured)
    program = None
    for example in examples:
        try:
            program, axes = _export(module, placed(example.inputs), example.axes), example.axes
            break
        except TargetError:
            traceback.print_exc()
    program = program or _export(module, measured, axes)
    inputs_side = [
        Tensor.of(name, _type(x), [free.get(i, n) for i, n in enumerate(x.shape)], list(x.shape))
        for name, x, free in zip(facts.input_names, measured, axes, strict=True)
    ]
    outputs = _outputs(program, request, axes)
    more: dict[str, Any] = {"specialised": settings.cuda_graph}
    if settings.compile:
        more |= _compile(program, request, axes, folder / _PROGRAM_FILE)
    else:
        program.example_inputs = None  # They may be the user's data.
        torch.export.save(program, folder / _PROGRAM_FILE)
    return Packed(_PROGRAM_FILE, _open, inputs_side, outputs, ["torch"], more)


def _dynamic_examples(request: Request, module: torch.nn.Module) -> list[Example]:
    examples = []
    for make_example in [*examples_for(request.job.model, module, request.facts)][:-1]:
        try:
            examples.append(make_example())
        except TargetError:
            traceback.print_exc()
    return examples


class _Autocast(torch.nn.Module):
    """Compiled code does not see its caller's autocast."""

    def __init__(self, module: torch.nn.Module, request: Request) -> None:
        super().__init__()
        self.module = module
        self._place = request.device.place.type
        self._type = weight_type(request.settings.precision.removeprefix("amp-"))

    def forward(self, *inputs: torch.Tensor) -> Any:
        with torch.autocast(self._place, self._type):
            return self.module(*inputs)


def _compile(
    program: torch.export.ExportedProgram, request: Request, axes: Axes, file: Path
) -> dict[str, Any]:
    """Compile it with AOTInductor, and return what the loader must check before it runs that."""
    from torch._inductor import aoti_compile_and_package

    settings = request.settings
    torch_modes.set_switches(settings.precision, request.threads, settings.deterministic)
    largest = {
        name: int(limit)
        for x, free in zip(_values(program)[0], axes, strict=True)
        for i, name in free.items()
        if (limit := x.shape[i].node.shape_env.bound_sympy(x.shape[i].node.expr).upper).is_Integer
    }
    try:
        # Otherwise the count is compiled in, and each stream would take all of the threads.
        options = {"cpp.dynamic_threads": True}
        aoti_compile_and_package(program, package_path=str(file), inductor_configs=options)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise TargetError(f"AOTInductor cannot compile the module: {cause}") from error
    instructions = [name for name, has in torch.cpu.get_capabilities().items() if has is True]
    return {"largest_sizes": largest, "cpu_instructions": sorted(instructions)}


def _export(module: torch.nn.Module, inputs: Tensors, axes: Axes) -> torch.export.ExportedProgram:
    dynamic = tuple(dict.fromkeys(free, torch.export.Dim.DYNAMIC) for free in axes)
    try:
        return torch.export.export(Flat(module), inputs, dynamic_shapes=(dynamic,))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise TargetError(
            f"torch.export cannot save the module, so it cannot run without its code: {cause}"
        ) from error


def _values(program: torch.export.ExportedProgram) -> list[list[Any]]:
    """Return its inputs and its outputs, as tensors of symbolic sizes."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    sides = program.graph_signature.user_inputs, program.graph_signature.user_outputs
    return [[values[str(name)] for name in side] for side in sides]


def _outputs(program: torch.export.ExportedProgram, request: Request, axes: Axes) -> list[Tensor]:
    """Name each output's axes after those of the inputs that they follow."""
    inputs, outputs = _values(program)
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
    import os
    import platform
    import threading

    import torch

    settings, place = manifest["settings"], torch.device(manifest["device"]["kind"])
    precision = settings["precision"]
    torch.set_num_threads(settings["threads"])
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = not settings["deterministic"]
    if settings["deterministic"]:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    def compiled() -> Callable[..., Any]:
        """Torch's own loader needs a compiler, and only warns of another machine."""
        name, version = manifest["device"]["name"], manifest["versions"]["torch"]
        has, again = torch.cpu.get_capabilities(), "measure and export it again on this machine"
        if lacking := [x for x in settings["cpu_instructions"] if not has.get(x)]:
            raise ValueError(f"it was compiled for a CPU with {', '.join(lacking)}; {again}")
        if place.type == "cuda":
            gpu = torch.cuda.get_device_name() if torch.cuda.device_count() else "no GPU"
            if gpu != name:
                raise ValueError(f"it was compiled for {name}, but found {gpu}; {again}")
        if torch.__version__.partition("+")[0] != version.partition("+")[0]:
            raise ValueError(f"it was compiled for torch {version}, not {torch.__version__}")
        runners = 1 if specialised else settings["streams"]  # They share the weights.
        # Between several runners it waits on events, which a CUDA graph cannot capture.
        loader = torch._C._aoti.AOTIModelPackageLoader(
            str(artifact), "model", specialised, runners, -1
        )

        def module(*inputs: torch.Tensor) -> Any:
            for item, tensor in zip(manifest["inputs"], inputs, strict=True):
                for axis, size in zip(item["shape"], tensor.shape, strict=True):
                    # Compiled code would read past its tables.
                    if size > (most := settings["largest_sizes"].get(axis, size)):
                        raise ValueError(f"{axis} is {size}, and the model takes at most {most}")
            return loader.run(list(inputs))

        return module

    shared = manifest.setdefault("shared", {})
    key = ("module", threading.get_ident() if specialised and settings["compile"] else None)
    if key not in shared:
        shared[key] = compiled() if settings["compile"] else torch.export.load(artifact).module()
    module = shared[key]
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
    @torch.autocast(
        place.type, amp, enabled=bool(amp) and not settings["compile"], cache_enabled=False
    )
    def forward(inputs: list[torch.Tensor]) -> Any:
        return module(*inputs)

    call: Callable[..., Any] = forward
    if specialised:
        buffers = [placed(x["name"], torch.zeros(x["measured_shape"])) for x in manifest["inputs"]]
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
