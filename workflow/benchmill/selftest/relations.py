"""Gather the relations of all runtimes."""

from benchmill.runtimes.registry import ranked_runtimes
from benchmill.runtimes.relations import Relation
from benchmill.spec.values import DeviceKind


def relations(device: DeviceKind) -> list[Relation]:
    having = (runtime for runtime in ranked_runtimes().values() if runtime.has("relations"))
    return [one for runtime in having for one in runtime.part("relations").relations(device)]
