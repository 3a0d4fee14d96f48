"""Pass marks: what every node must reach, whatever its peers do."""

from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import Field

from benchmill.config.document import ConfigError, Node, nearest
from benchmill.config.fields import validate
from benchmill.config.reading import read_document
from benchmill.config.spelling import respelled
from benchmill.spec.registry import TASKS
from benchmill.spec.values import Bytes, Count, Frozen, Name, Positive

KEY = "pass_marks"
Link = Literal["pcie", "port", "fabric"]


class Floor(Frozen):
    task: Name
    """The task whose results it holds for."""
    metric: Name
    """A rate, such as `flops`, `bandwidth` or `busbw`."""
    min: Positive
    """The lowest value that passes, in the metric's unit."""
    gpu: tuple[Name, ...] = ()
    """The node's GPU, as its `device_name` or a short name such as `H100 SXM`. By default any."""
    when: dict[Name, bool | int | Name] = Field(default_factory=dict)
    """Settings, keys of a case or the `benchmark` that must be equal. `ranks` counts all nodes'.
    `all_gpus` is true with a rank on each GPU, and `nvls` if NCCL used NVLink SHARP."""
    at_least: dict[Name, Bytes] = Field(default_factory=dict)
    """The same for sizes that must be reached, such as `{bytes: 64M}`. The best size counts."""
    scales_with: dict[Link, Positive] = Field(default_factory=dict)
    """The GB/s of the link that `min` is for, such as `{pcie: 63}`. On a slower link the floor is
    lower in proportion. `health` finds the GPU's `pcie` link to the CPU, the adapter's `port`, and
    the whole `fabric`. Where it cannot, the floor does not apply."""
    source: Name = "the config"
    """Where the number is from. A finding quotes this."""


class PassMarks(Frozen):
    gpus: Count | None = None
    """How many GPUs each node must have."""
    transport: Literal["gpudirect", "rdma", "sockets"] | None = None
    """The slowest way for NCCL to join nodes that still passes. By default `rdma`; but `gpudirect`
    where `health` finds both NVLinks and RDMA ports, and `sockets` where it finds neither."""
    builtin_floors: bool = True
    """Apply the floors that come with benchmill."""
    floors: tuple[Floor, ...] = ()
    """Your own floors. Where one applies, it replaces the built-in ones."""


def parse_pass_marks(node: Node | None) -> PassMarks | None:
    if node is None or node.value is None:
        return None
    return validate(PassMarks, node.entries(KEY), KEY)


def check_pass_marks(node: Node | None) -> PassMarks | None:
    """Parse the marks, and refuse a floor that names no rate of an installed task."""
    if node is None or (marks := parse_pass_marks(node)) is None:
        return None
    items = respelled(node.value, ["floors"]).get("floors", node).each()
    for floor, item in zip(marks.floors, items, strict=False):
        if floor.task not in TASKS.usable:
            raise item.error(f"unknown task {floor.task!r}. {nearest(floor.task, TASKS)}")
        metrics = TASKS[floor.task].metrics
        rates = [name for name, metric in metrics.items() if metric.better == "higher"]
        if floor.metric not in rates:
            valid = nearest(floor.metric, rates) if rates else ""
            raise item.error(f"{floor.task} has no rate {floor.metric!r}. {valid}".strip())
    return marks


def read_pass_marks(path: Path) -> PassMarks:
    """Read the marks of a config, or of a file that has no other key."""
    entries = respelled(read_document(path).entries("a config"), [KEY])
    if (marks := check_pass_marks(entries.get(KEY))) is None:
        raise ConfigError(f"{path}: has no `{KEY}`")
    return marks


@cache
def builtin_floors() -> tuple[Floor, ...]:
    return read_pass_marks(Path(__file__).with_name("floors.yaml")).floors
