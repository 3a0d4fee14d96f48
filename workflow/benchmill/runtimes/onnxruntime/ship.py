"""Ship the graph that ONNX Runtime was given, with its session's options."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmill.runtimes.onnxruntime.session import LEVELS, cuda_options, graph_for
from benchmill.runtimes.package import Packed, copy_graph, interface_of
from benchmill.runtimes.session import Request

_TRITON_LEVELS = {"none": 2, "basic": -1, "extended": 1, "all": 0}


def pack(request: Request, folder: Path) -> Packed:
    artifact, (inputs, outputs) = copy_graph(graph_for(request), folder), interface_of(request)
    settings: dict[str, Any] = {"optimization_level": LEVELS[request.settings.optimization].name}
    triton: dict[str, Any] = {
        "backend": "onnxruntime",
        "optimization": {"graph": {"level": _TRITON_LEVELS[request.settings.optimization]}},
        "parameters": {"intra_op_thread_count": request.threads},
    }
    if request.job.device == "cpu":
        settings["any_length"] = True
        return Packed(artifact, _on_cpu, inputs, outputs, ["onnxruntime"], settings, triton=triton)
    provider = cuda_options(request.settings, 0, 0)
    del provider["user_compute_stream"]
    settings |= {"provider_options": provider, "specialised": not request.shapes_vary}
    chosen = ("use_tf32", "prefer_nhwc")
    cuda = {"name": "cuda", "parameters": [{"key": x, "value": provider[x]} for x in chosen]}
    triton["optimization"]["execution_accelerators"] = {"gpu_execution_accelerator": cuda}
    # The session for other shapes returns NumPy's arrays, which lack this type.
    if any(x.runtime_dtype == "bfloat16" for x in outputs):
        inputs = [tensor.fixed() for tensor in inputs]
    return Packed(
        artifact, _on_cuda, inputs, outputs, ["onnxruntime", "torch"], settings, triton=triton
    )


def _on_cpu(artifact: Path, manifest: dict[str, Any], specialised: bool) -> Callable[..., Any]:
    import os

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read as the library loads.
    import onnxruntime as ort

    settings, options = manifest["settings"], ort.SessionOptions()
    options.intra_op_num_threads = settings["threads"]
    level = getattr(ort.GraphOptimizationLevel, settings["optimization_level"])
    options.graph_optimization_level = level
    # Streams share a session, and so the weights, unless each needs a pool of threads.
    shared = manifest.get("shared", {}) if settings["threads"] == 1 else {}
    if "session" not in shared:
        shared["session"] = ort.InferenceSession(artifact, options, ["CPUExecutionProvider"])
    session = shared["session"]
    types = {item["name"]: item["runtime_dtype"] for item in manifest["inputs"]}

    def run(feed: dict[str, Any]) -> list[Any]:
        return session.run(None, {k: x.astype(types[k], copy=False) for k, x in feed.items()})

    return run


def _on_cuda(artifact: Path, manifest: dict[str, Any], specialised: bool) -> Callable[..., Any]:
    import os

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read as the library loads.
    import onnxruntime as ort
    import torch  # It brings the CUDA libraries, and holds the buffers.

    ort.preload_dlls()
    settings, options = manifest["settings"], ort.SessionOptions()
    options.intra_op_num_threads = settings["threads"]
    level = getattr(ort.GraphOptimizationLevel, settings["optimization_level"])
    options.graph_optimization_level = level
    for item in manifest["inputs"] if specialised else ():
        for axis, size in zip(item["shape"], item["measured_shape"], strict=True):
            if isinstance(axis, str):
                options.add_free_dimension_override_by_name(axis, size)
    graphed = {"enable_cuda_graph": str(int(specialised and settings["cuda_graph"]))}
    index = manifest["device"].get("index", 0)
    place, chosen = torch.device("cuda", index), {"device_id": str(index)}
    providers = [("CUDAExecutionProvider", settings["provider_options"] | graphed | chosen)]
    # That pass makes int32 biases, which overflow in fp16 and have no kernel on a GPU.
    unwanted = ["WeightBiasQuantization"]
    session = ort.InferenceSession(
        artifact, options, providers, enable_fallback=False, disabled_optimizers=unwanted
    )
    if session.get_providers()[0] != "CUDAExecutionProvider":
        raise RuntimeError("ONNX Runtime cannot start its CUDA provider, and would run on the CPU")

    onnx_types = {
        "float32": 1, "uint8": 2, "int8": 3, "int16": 5, "int32": 6, "int64": 7, "bool": 9,
        "float16": 10, "float64": 11, "bfloat16": 16,
    }  # fmt: skip
    items = {item["name"]: item for item in (*manifest["inputs"], *manifest["outputs"])}
    binding, buffers = session.io_binding(), dict[str, Any]()

    def buffer_for(name: str, shape: Any) -> Any:
        if name not in buffers or buffers[name].shape != tuple(shape):
            dtype = getattr(torch, items[name]["runtime_dtype"])
            buffers[name] = torch.empty(shape, dtype=dtype, device=place)
        return buffers[name]

    def bind(method: Callable[..., None], name: str) -> None:
        kind, buffer = onnx_types[items[name]["runtime_dtype"]], buffers[name]
        method(name, "cuda", index, kind, list(buffer.shape), buffer.data_ptr())

    def run(feed: dict[str, Any]) -> list[Any]:
        for name, array in feed.items():
            # Torch keeps its pinned buffers for the next call. The last copy casts, on the GPU.
            staged = torch.from_numpy(array).pin_memory().to(place, non_blocking=True)
            buffer_for(name, array.shape).copy_(staged)
        torch.cuda.current_stream().synchronize()
        for name, array in feed.items():  # One that a CPU kernel reads is copied now.
            if array.size:
                bind(binding.bind_input, name)
            else:  # An empty buffer has no address.
                binding.bind_cpu_input(name, array.astype(items[name]["runtime_dtype"]))
        if not specialised:
            for item in manifest["outputs"]:
                binding.bind_output(item["name"], "cpu")
        session.run_with_iobinding(binding)
        if not specialised:
            return binding.copy_outputs_to_cpu()
        outputs = ((buffers[x["name"]], getattr(torch, x["dtype"])) for x in manifest["outputs"])
        return [buffer.to(dtype).to("cpu", copy=True).numpy() for buffer, dtype in outputs]

    for item in manifest["outputs"] if specialised else ():
        buffer_for(item["name"], item["measured_shape"])
        bind(binding.bind_output, item["name"])
    return run
