"""Ship the engine that was measured. It runs only on its own GPU model and TensorRT version."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmill.runtimes.package import Packed, interface_of
from benchmill.runtimes.session import Request
from benchmill.runtimes.tensorrt.build import BuildRecord
from benchmill.spec.jobs import BUILD_FILE, ENGINE_FILE


def pack(request: Request, folder: Path) -> Packed:
    shutil.copyfile(request.job.engines[request.device.name], folder / ENGINE_FILE)
    inputs, outputs = ([tensor.fixed() for tensor in side] for side in interface_of(request))
    record = request.job.engines[request.device.name].with_name(BUILD_FILE)
    lengths = BuildRecord.model_validate_json(record.read_bytes()).lengths
    settings = {"profile_lengths": lengths}
    graphs = {"cuda": {"graphs": request.settings.cuda_graph}}
    triton = {"backend": "tensorrt", "optimization": graphs}
    packages = ["tensorrt", "torch"]
    return Packed(ENGINE_FILE, _open, inputs, outputs, packages, settings, bool(lengths), triton)


def _open(artifact: Path, manifest: dict[str, Any], specialised: bool) -> Callable[..., Any]:
    import tensorrt as trt
    import torch  # It holds the buffers and the stream.

    index, shared = manifest["device"].get("index", 0), manifest.get("shared", {})
    gpu = torch.cuda.get_device_properties(index).name if torch.cuda.device_count() else "no GPU"
    if gpu != manifest["device"]["name"]:
        raise ValueError(f"the engine was built for {manifest['device']['name']}, but found {gpu}")
    if trt.__version__ != (version := manifest["versions"]["tensorrt"]):
        raise ValueError(f"the engine needs TensorRT {version}, but this is {trt.__version__}")
    if "engine" not in shared:  # All streams and buckets share the weights.
        logger = trt.Logger(trt.Logger.WARNING)
        trt.init_libnvinfer_plugins(logger, "")
        runtime = trt.Runtime(logger)
        shared["engine"] = logger, runtime, runtime.deserialize_cuda_engine(artifact.read_bytes())
    logger, runtime, engine = shared["engine"]
    if engine is None or (context := engine.create_execution_context()) is None:
        raise RuntimeError(f"TensorRT cannot load {artifact}; its log above says why")
    context.nvtx_verbosity = trt.ProfilingVerbosity.NONE
    place, buffers = torch.device(manifest["device"]["kind"], index), {}
    stream = torch.cuda.Stream(place)
    # A context starts with the first profile, which is that of the measured length.
    for item in manifest["inputs"]:
        if item["measured_shape"] != item["shape"]:
            profile = manifest["settings"]["profile_lengths"].index(item["measured_shape"][1])
            if not context.set_optimization_profile_async(profile, stream.cuda_stream):
                raise RuntimeError("TensorRT cannot choose a profile; its log above says why")
            break
    for item in manifest["inputs"]:
        context.set_input_shape(item["name"], tuple(item["measured_shape"]))
    for item in (*manifest["inputs"], *manifest["outputs"]):
        dtype = getattr(torch, item["runtime_dtype"])
        buffers[item["name"]] = torch.zeros(item["measured_shape"], dtype=dtype, device=place)
        context.set_tensor_address(item["name"], buffers[item["name"]].data_ptr())

    def enqueue() -> None:
        if not context.execute_async_v3(stream.cuda_stream):
            raise RuntimeError("TensorRT cannot run the engine; its log above says why")

    launch: Callable[[], None] = enqueue
    torch.cuda.synchronize(place)
    if manifest["settings"]["cuda_graph"]:
        enqueue()  # Its first call allocates, which a capture does not allow.
        torch.cuda.synchronize(place)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            enqueue()
        launch = graph.replay

    # A graph has only the addresses of the engine's weights and of the context's memory.
    def run(feed: dict[str, Any], alive: object = (logger, runtime, engine, context)) -> list[Any]:
        with torch.cuda.stream(stream):
            for name, array in feed.items():
                # Torch keeps its pinned buffers for the next call. The last copy casts, on the GPU.
                staged = torch.from_numpy(array).pin_memory().to(place, non_blocking=True)
                buffers[name].copy_(staged)
            launch()
            pairs = ((buffers[x["name"]], getattr(torch, x["dtype"])) for x in manifest["outputs"])
            return [buffer.to(dtype).to("cpu", copy=True).numpy() for buffer, dtype in pairs]

    return run
