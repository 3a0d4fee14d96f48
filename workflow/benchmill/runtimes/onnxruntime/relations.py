"""What `selftest` expects of ONNX Runtime."""

from collections.abc import Iterable

from benchmill.runtimes.relations import Relation, on_cpu, on_gpu


def relations(device: str) -> Iterable[Relation]:
    return on_gpu("onnxruntime") if device == "cuda" else on_cpu("onnxruntime", 0.45, int8=True)
