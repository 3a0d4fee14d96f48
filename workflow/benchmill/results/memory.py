"""memory.json: a target's predicted peak of tensors on one rank, and the room that it needs."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from benchmill.spec.values import DeviceKind

MEMORY_FILE = "memory.json"

Part = Literal["weights", "gradients", "optimizer", "communication", "activations"]

# Neither has been measured on a GPU. cuBLAS and cuDNN take their workspaces from the allocator.
ALLOCATOR_SHARE = 0.1
CONTEXT_BYTES = NCCL_BYTES = 2**30


class MemoryPrediction(BaseModel):
    parts: dict[Part, int]
    """The bytes of each, at the moment when their sum is highest."""
    largest_batch: int | None = None
    """0 if no batch fits, and None if the model could not be tried at other sizes."""
    upper_bound: bool = False
    """The real activations may be much smaller, and so a larger batch may fit."""
    notes: list[str] = Field(default_factory=list)

    @property
    def total(self) -> int:
        return sum(self.parts.values())


class Capacity(NamedTuple):
    """The memory of the device that one of a target's ranks runs on."""

    size: int
    device: DeviceKind
    ranks: int

    @property
    def for_tensors(self) -> int:
        """The bytes that are left after the margin."""
        fixed = CONTEXT_BYTES + NCCL_BYTES * (self.ranks > 1) if self.device == "cuda" else 0
        return max(int((self.size - fixed) / (1 + ALLOCATOR_SHARE)), 0)
