"""Ship the graph that OpenVINO compiled, with the options that it was compiled with."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmill.runtimes.openvino.session import compile_options
from benchmill.runtimes.package import Packed, copy_graph, interface_of
from benchmill.runtimes.session import Request


def pack(request: Request, folder: Path) -> Packed:
    artifact = copy_graph(Path(str(request.job.graph)), folder)
    options = compile_options(request.settings.precision, request.threads)
    settings = {"compile_options": options, "specialised": True}
    chosen = ("INFERENCE_NUM_THREADS", "NUM_STREAMS", "INFERENCE_PRECISION_HINT")
    # Triton's instances share one compiled model, so that has the streams.
    streams = dict(request.job.target.settings)["streams"]
    shared = compile_options(request.settings.precision, request.threads, streams)
    triton = {"backend": "openvino", "parameters": {name: shared[name] for name in chosen}}
    return Packed(artifact, _open, *interface_of(request), ["openvino"], settings, triton=triton)


def _open(artifact: Path, manifest: dict[str, Any], specialised: bool) -> Callable[..., Any]:
    import os
    import sys

    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    # Older releases of this package ignore the opt-out. Without it, OpenVINO uses a stub.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import numpy as np
    import openvino as ov

    # Two threads that are the first to read a tensor's data deadlock on the GIL and a C++ static.
    _ = ov.Tensor(np.zeros(1, np.float32)).data
    # Cores that are freed out of order leave a thread an unmapped signal stack, so one is kept.
    core = vars(ov).setdefault("_kept_core", ov.Core())
    settings, streams = manifest["settings"], manifest.get("open_streams", 1)
    shapes = tuple(tuple(item["measured_shape"]) for item in manifest["inputs"] if specialised)
    shared = manifest.get("shared", {})
    if shapes not in shared:  # All streams share a compiled model, and so the weights.
        model = core.read_model(artifact)
        if specialised:
            model.reshape({n: ov.PartialShape(list(shape)) for n, shape in enumerate(shapes)})
        options = {"INFERENCE_NUM_THREADS": settings["threads"] * streams}
        if streams > 1:
            options |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(streams)}
        shared[shapes] = core.compile_model(model, "CPU", settings["compile_options"] | options)
    call = shared[shapes].create_infer_request()

    def run(feed: dict[str, Any]) -> Any:
        if streams == 1:
            return call.infer(list(feed.values())).to_tuple()
        call.start_async(list(feed.values()))  # Only such a call runs on one of the streams.
        call.wait()
        return call.results.to_tuple()

    return run
