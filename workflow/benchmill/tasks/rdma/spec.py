"""The keys of `rdma`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from benchmill.spec.metrics import standard
from benchmill.spec.model import ModelSpec
from benchmill.spec.task import Contradiction, Display
from benchmill.spec.values import Bytes, Count, DeviceKind, Gpu, Index, Name, Positive
from benchmill.tasks.micro import SMOKE_BYTES
from benchmill.tasks.ranked import Ranked
from benchmill.tasks.reported import Reported

_MIN_ITERATIONS, _MAX_MESSAGE = 5, 2**31 - 1


class RdmaSettings(Reported, Ranked):
    """A case is named `adapter=mlx5_0 bytes=8388608`. Of two nodes, the first is the server."""

    task: Literal["rdma"] = "rdma"
    ranks: Literal[1] = 1
    """One process on each node."""
    nodes: Annotated[Count, Field(le=2)] = 1
    """With 1, each adapter sends to itself. With 2, it sends to its namesake on the other node."""
    operation: Literal["write", "read", "send"] = "write"
    """The RDMA verb."""
    test: Literal["bandwidth", "latency"] = "bandwidth"
    """perftest's `ib_OPERATION_bw` or `ib_OPERATION_lat`."""
    memory: Literal["host", "gpu", "host-to-gpu", "gpu-to-host"] = "host"
    """Where the client's and the server's buffers are. A GPU's memory needs GPUDirect, and a
    perftest that was built with CUDA."""
    size: Bytes | Literal["all"] | None = None
    """Bytes in each message, or `all` for a sweep from 2 to 8 MiB. By default 8 MiB for
    bandwidth, and 2 for latency."""
    iterations: Annotated[Count, Field(ge=_MIN_ITERATIONS, le=10**8)] = 5000
    """Messages of each size, in each repeat."""
    bidirectional: bool = False
    """Send both ways at once, and add the two."""
    adapter: Index | Name | None = None
    """A name such as `mlx5_0`, several such as `mlx5_[0-3],mlx5_8`, or a position among the node's
    adapters. By default each port of the compute fabric, which is found as for `health`."""
    gpu: Index | None = None
    """The GPU whose memory is used. By default, the nearest to each adapter on the PCI bus, or
    else in its NUMA node. Adapters with the same choice take the GPUs in order."""
    gid_index: Index | None = None
    """The GID to use, which RoCE may need. By default perftest chooses."""
    command_timeout: Positive = 120.0
    """Seconds after which one run of perftest has failed."""

    metrics = standard("bandwidth", "latency")
    display = Display("RDMA", plateau=("bandwidth", "bytes"))

    @property
    def program(self) -> str:
        return f"ib_{self.operation}_{'bw' if self.test == 'bandwidth' else 'lat'}"

    @property
    def message_size(self) -> int | Literal["all"]:
        return self.size or (2**23 if self.test == "bandwidth" else 2)

    @property
    def sees_gpus(self) -> bool:
        return self.memory != "host"

    def name_parts(self) -> list[str]:
        both, adapter = "both" * self.bidirectional, "" if self.adapter is None else self.adapter
        where = "pair" if self.nodes > 1 else "loopback"
        return [self.operation, self.test, self.memory, both, str(adapter), where]

    def unused_keys(self) -> list[str]:
        return ["gpu"] * (self.memory == "host") + ["bidirectional"] * (self.test == "latency")

    def check(self, model: ModelSpec | None) -> None:
        if self.pattern == "all-nodes":
            raise Contradiction("pattern", "perftest joins two nodes; use all-pairs or spread")
        if isinstance(self.size, int) and self.size > _MAX_MESSAGE:
            raise Contradiction("size", "an RDMA message must be smaller than 2 GiB")

    def smoke_values(self, model: ModelSpec | None) -> dict[str, Any]:
        size = SMOKE_BYTES if self.message_size == "all" else min(self.message_size, SMOKE_BYTES)
        small = {"ranks": 1, "size": size, "iterations": min(self.iterations, 100)}
        return super().smoke_values(model) | small

    def skip_reason(
        self, model: ModelSpec | None, device: DeviceKind, gpu: Gpu | None
    ) -> str | None:
        if self.sees_gpus and self.program == "ib_write_lat":
            return "ib_write_lat polls its buffer from the CPU, so it cannot use a GPU's memory"
        return None

    def programs(self) -> dict[str, str]:
        return {self.program: "perftest"}
