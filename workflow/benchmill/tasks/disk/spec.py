"""The keys of `disk`."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer

from benchmill.spec.metrics import Metric, standard
from benchmill.spec.model import ModelSpec
from benchmill.spec.settings import Effort
from benchmill.spec.task import Contradiction, Display
from benchmill.spec.values import Bytes, Count, NonNegative
from benchmill.spec.variants import fingerprint
from benchmill.tasks.reported import Reported
from benchmill.timing.stopping import MIN_REPEATS

PERCENTILES = {"p95": 95.0, "p99": 99.0, "p999": 99.9}
_ALL = ("seq-read", "seq-write", "rand-read", "rand-write")
_SECTOR = 512
_SMOKE_BYTES = 2**22


class DiskSettings(Reported):
    """A case is named `test=seq-read bytes=131072`, where `bytes` is the block size."""

    task: Literal["disk"] = "disk"
    # The reuse key needs the whole path.
    folder: Annotated[Path, PlainSerializer(str)] | None = None
    """A folder on the file system to measure, in which a temporary file is made. By default, the
    target's own folder among the results."""
    test: Literal[
        "all", "seq-read", "seq-write", "seq-mixed", "rand-read", "rand-write", "rand-mixed"
    ] = "all"
    """Sequential or random access. `all` is the four tests that are not mixed."""
    size: Bytes = 2**32
    """Bytes in the file, as a number or like `64G`. It should be far larger than the disk's own
    cache."""
    block_size: Bytes | None = None
    """Bytes in each request. By default 128 KiB if sequential, and 4 KiB if random."""
    queue_depth: Annotated[Count, Field(le=2**12)] = 64
    """Requests that each job keeps in flight."""
    jobs: Annotated[Count, Field(le=2**10)] | None = None
    """Threads that send requests. By default 1 if sequential, and 4 if random."""
    read_percent: Annotated[Count, Field(lt=100)] = 80
    """The share of reads in a mixed test."""
    ramp_time: NonNegative = 1.0
    """Seconds of each test that are not counted, in each repeat."""
    run_time: Annotated[NonNegative, Field(ge=0.01)] = 4.0
    """Seconds of each test that are counted, in each repeat."""

    metrics = standard("bandwidth") | {
        "iops": Metric("IO/s", "higher"),
        **{f"{way}_iops": Metric("IO/s") for way in ("read", "write")},
        **{
            f"{way}_latency_{name}": Metric("us")
            for way in ("read", "write")
            for name in ("mean", *PERCENTILES)
        },
    }
    display = Display("Disks")

    @property
    def tests(self) -> tuple[str, ...]:
        return _ALL if self.test == "all" else (self.test,)

    def block_of(self, test: str) -> int:
        return self.block_size or (2**17 if test.startswith("seq") else 2**12)

    def applied(self, model: ModelSpec | None) -> dict[str, Any]:
        """/a/scratch and /b/scratch are different disks, so the whole path counts."""
        values = super().applied(model)
        if self.folder:
            values["folder"] = self.folder.name + fingerprint(str(self.folder))
        return values

    def name_parts(self) -> list[str]:
        return [self.folder.name if self.folder else "", self.test]

    def unused_keys(self) -> list[str]:
        return [] if self.test.endswith("mixed") else ["read_percent"]

    def check(self, model: ModelSpec | None) -> None:
        if self.folder:
            path = Path(os.path.realpath(self.folder))
            if path.is_relative_to("/dev") or (os.path.exists(path) and not path.is_dir()):  # noqa: PTH110
                raise Contradiction(
                    "folder",
                    f"{self.folder} is not a folder on a disk. benchmill never reads or writes a "
                    "raw device: mount it, and set `folder` to a folder on it",
                )
        if self.block_size and self.block_size % _SECTOR:
            raise Contradiction("block_size", f"direct I/O needs a multiple of {_SECTOR} bytes")
        if self.size < (block := max(map(self.block_of, self.tests))):
            raise Contradiction("size", f"size is less than one block of {block} bytes")

    def effort_for(self, effort: Effort) -> tuple[Effort, dict[str, str]]:
        """Raise the budget to what the fewest repeats take, so that it bounds the run."""
        effort, ignored = super().effort_for(effort)
        repeats = effort.repeats_or(MIN_REPEATS)
        least = repeats * len(self.tests) * (self.ramp_time + self.run_time)
        return effort.model_copy(update={"budget": max(effort.budget, least)}), ignored

    def smoke_values(self, model: ModelSpec | None) -> dict[str, Any]:
        size = min(self.size, max(_SMOKE_BYTES, self.block_size or 0))
        return {"size": size, "ramp_time": 0.0, "run_time": min(self.run_time, 0.05)}

    def programs(self) -> dict[str, str]:
        return {"fio": "fio"}
