"""The keys of `collective`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from benchmill.spec.metrics import standard
from benchmill.spec.model import ModelSpec
from benchmill.spec.task import Contradiction, Display
from benchmill.spec.values import Bytes, Count
from benchmill.tasks.micro import Capability
from benchmill.tasks.ranked import Together


class CollectiveSettings(Together):
    task: Literal["collective"] = "collective"
    operation: Literal[
        "all-reduce", "all-gather", "broadcast", "reduce", "reduce-scatter", "all-to-all"
    ] = "all-reduce"
    """On NCCL between GPUs, and on gloo between CPU processes."""
    precision: Literal["fp64", "fp32", "fp16", "bf16", "int64", "int32", "int8", "uint8"] = "fp32"
    """The type of the elements."""
    min_bytes: Bytes = 8
    """The first size of the sweep, as a number or like `1M`. A size is a rank's larger buffer."""
    max_bytes: Bytes | None = None
    """The last size. By default 8 GiB, or 256 MiB on a CPU."""
    step_factor: Annotated[Count, Field(ge=2)] = 2
    """Each size over the one before."""
    in_place: bool = False
    """For `all-gather` and `reduce-scatter`. In torch, `all-to-all` never works in place, and the
    others always do."""
    cuda_graph: bool = False
    """Capture each step in a CUDA graph, and time its replay."""

    metrics = standard("latency_mean", "algbw", "busbw", "output_error")
    display = Display("Collectives", noun="in collectives", plateau=("busbw", "bytes"))
    smoke_limits: ClassVar[dict[str, float]] = {"min_bytes": 256, "max_bytes": 1024}

    def name_parts(self) -> list[str]:
        return [self.operation, self.precision, self._ranks()]

    def unused_keys(self) -> list[str]:
        return [] if self.operation in ("all-gather", "reduce-scatter") else ["in_place"]

    def check(self, model: ModelSpec | None) -> None:
        if self.max_bytes and self.min_bytes > self.max_bytes:
            raise Contradiction(
                "min_bytes", f"min_bytes is above max_bytes, which is {self.max_bytes}"
            )
        super().check(model)

    def lacks(self, on_gpu: bool, capability: Capability | None) -> str | None:
        if self.cuda_graph and not on_gpu:
            return "a CUDA graph needs a GPU"
        return super().lacks(on_gpu, capability)

    @classmethod
    def chosen_size(cls, params: Mapping[str, Any]) -> str | None:
        return None if "max_bytes" in params else "bytes"
