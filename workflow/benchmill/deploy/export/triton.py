"""config.pbtxt: the measured batching and streams, for Triton Inference Server."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from benchmill.deploy.export.manifest import Manifest
from benchmill.runtimes.package import Tensor
from benchmill.runtimes.pipeline import MAX_QUEUE

TRITON_FILE = "config.pbtxt"
_ENUMS = ("data_type", "kind")


def triton_config(manifest: Manifest, backend: Mapping[str, Any]) -> str:
    """`backend` has the runtime's own fields of Triton's `ModelConfig`."""
    plan, tensors = manifest.pipeline, (*manifest.inputs, *manifest.outputs)
    # Triton batches only if the first axis of every tensor is the batch, and may have any size.
    batch = {x.shape[0] if x.shape else 0 for x in tensors}
    batches = plan is not None and len(batch) == 1 and isinstance(batch.pop(), str)
    kind = "KIND_CPU" if manifest.device["kind"] == "cpu" else "KIND_GPU"
    config = {
        **backend,
        "default_model_filename": manifest.artifact,
        "max_batch_size": plan.batch_size if plan and batches else 0,
        "input": [_tensor(x, batches) for x in manifest.inputs],
        "output": [_tensor(x, batches) for x in manifest.outputs],
        "instance_group": {"count": manifest.settings["streams"], "kind": kind},
        "parameters": [
            {"key": key, "value": {"string_value": str(value)}}
            for key, value in backend.get("parameters", {}).items()
        ],
    }
    if plan and batches and plan.batch_size > 1:
        config["dynamic_batching"] = {
            "max_queue_delay_microseconds": round(1000 * plan.max_delay),
            "default_queue_policy": {"max_queue_size": MAX_QUEUE},
        }
    return "".join(f"{line}\n" for line in _lines(config))


def _tensor(tensor: Tensor, batches: bool) -> dict[str, Any]:
    kind = tensor.runtime_dtype.replace("bfloat", "bf").replace("float", "fp").upper()
    dims = [size if isinstance(size, int) else -1 for size in tensor.shape[batches:]]
    # Triton has no tensor without axes.
    shape = {"dims": dims} if dims else {"dims": [1], "reshape": {}}
    return {"name": tensor.name, "data_type": f"TYPE_{kind}", **shape}


def _lines(message: Mapping[str, Any]) -> Iterator[str]:
    """Write Protocol Buffers' text format, in which JSON's strings, numbers and lists are valid."""
    for key, value in message.items():
        if isinstance(value, Mapping) or (isinstance(value, list) and key != "dims"):
            for item in value if isinstance(value, list) else [value]:
                yield from (f"{key} {{", *(f"  {line}" for line in _lines(item)), "}")
        else:
            yield f"{key}: {value if key in _ENUMS else json.dumps(value, ensure_ascii=False)}"
