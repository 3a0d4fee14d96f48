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
    model = core.read_model(artifact)
    if specialised:
        shapes = [ov.PartialShape(item["measured_shape"]) for item in manifest["inputs"]]
        model.reshape(dict(enumerate(shapes)))
    settings = manifest["settings"]
    options = settings["compile_options"] | {"INFERENCE_NUM_THREADS": settings["threads"]}
    compiled = core.compile_model(model, "CPU", options)
    call = compiled.create_infer_request()
    return lambda feed: call.infer(list(feed.values())).to_tuple()
