"""What `selftest` expects of OpenVINO."""

from collections.abc import Iterable

from benchmill.runtimes.relations import Relation, on_cpu


def relations(device: str) -> Iterable[Relation]:
    return on_cpu("openvino", 0.45, int8=True) if device == "cpu" else ()
