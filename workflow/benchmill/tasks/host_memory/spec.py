"""The keys of `host-memory`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from benchmill.spec.metrics import standard
from benchmill.spec.task import Display
from benchmill.spec.values import Bytes
from benchmill.tasks.micro import SMOKE_BYTES, Micro


class HostMemorySettings(Micro):
    task: Literal["host-memory"] = "host-memory"
    test: Literal["all", "bandwidth", "latency", "mixes"] = "all"
    """Reading, and a chase of pointers, for each pair of NUMA nodes; or reads and writes mixed,
    on all nodes at once."""
    size: Annotated[Bytes, Field(ge=4096)] | None = None
    """Bytes on each node. By default 256 MiB. Where that is under four times the caches, it is
    four times their size, and at least 2 GiB."""

    metrics = standard("latency_mean", "bandwidth", "latency", "output_error")
    display = Display("Host memory")
    smoke_limits: ClassVar[dict[str, float]] = {"size": SMOKE_BYTES}
    on_host = True

    def name_parts(self) -> list[str]:
        return [self.test, str(self.size or "")]

    def packages(self) -> list[str]:
        return ["numba"]

    @classmethod
    def chosen_size(cls, params: Mapping[str, Any]) -> str | None:
        return None if "size" in params else "bytes"
