"""samples.json: the raw record of a target. Every metric is computed from it."""

import json
import statistics
from collections.abc import Iterable
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from benchmill.results.files import write_text
from benchmill.results.migrate import samples_from_format_1
from benchmill.results.status import Cause, Status

SAMPLES_FILE = "samples.json"
MONITOR_FILE = "monitor.jsonl"
FORMAT: Literal[3] = 3


class Findings(BaseModel):
    """What was learnt about a workload, other than its speed."""

    metrics: dict[str, float] = Field(default_factory=dict)
    flags: list[str] = Field(default_factory=list)
    evidence: dict[str, Any] = Field(default_factory=dict)
    texts: dict[str, str] = Field(default_factory=dict)
    """The metrics whose value is a text, such as a version or a hash."""
    notes: list[str] = Field(default_factory=list)
    """Sentences that explain a flag. They become the `reason` of rows that are `ok`."""
    applied: dict[str, Any] = Field(default_factory=dict)
    """The value that each `auto` setting took. It replaces `auto` in the row's `params`."""

    def __or__(self, other: "Findings") -> "Findings":
        return Findings(
            metrics=self.metrics | other.metrics,
            flags=sorted({*self.flags, *other.flags}),
            evidence=self.evidence | other.evidence,
            texts=self.texts | other.texts,
            notes=list(dict.fromkeys([*self.notes, *other.notes])),
            applied=self.applied | other.applied,
        )


class Reading(BaseModel):
    """One look at a GPU, or at the host. What a device does not support is None."""

    time: float
    device_id: str = ""
    """Empty for the host."""
    utilization: float | None = None
    memory_mib: float | None = None
    temperature: float | None = None
    memory_temperature: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    clock_reasons: int | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    processes: int | None = None
    xids: list[int] | None = None
    """The Xid errors since the reading before."""
    other_load: float | None = None
    """How many of the target's `cpus` other processes kept busy, since the last such value."""
    cpus: int | None = None


class Energy(BaseModel):
    joules: float
    seconds: float
    calls: int


class Trial(BaseModel):
    """One rate tried in the `server` scenario."""

    rate: float
    p99_ns: int
    held: bool


class Place(BaseModel):
    """Where one rank ran."""

    node: str
    device: str
    name: str
    uuid: str = ""
    serial: str = ""
    pci_address: str = ""


class Series(BaseModel):
    """Times in nanoseconds. Of a long series, `values` is a random sample, in order."""

    values: list[int]
    count: int
    total: int
    slowest: list[int] = Field(default_factory=list)
    """The longest of all times, where `values` is a sample."""

    @classmethod
    def of(cls, values: list[int]) -> "Series":
        return cls(values=values, count=len(values), total=sum(values))

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def longest(self) -> int:
        return max(self.slowest or self.values)


class Blocks(BaseModel):
    """One case's turns in one round. Each list has an item for each block."""

    calls: list[int]
    ns: list[float]
    """The mean time of one sample."""
    median_ns: list[float]
    """That of a step, like `longest_ns`."""
    longest_ns: list[float]

    @property
    def mean_ns(self) -> float:
        return statistics.fmean(self.ns, self.calls)

    def only(self, places: Iterable[int]) -> "Blocks":
        kept = list(places)
        return Blocks(**{name: [values[n] for n in kept] for name, values in self})

    @staticmethod
    def key(device: str, case: str) -> str:
        return f"{device}|{case}"

    @staticmethod
    def case_of(key: str) -> str:
        return key.partition("|")[2]


class Paired(BaseModel):
    """A member's blocks, and those that its group's baseline ran next to them."""

    against: str
    own: Blocks
    baseline: Blocks | None = None
    """None for the baseline itself."""


class Headline(NamedTuple):
    """One process's value of the metric whose interval decides when to stop."""

    value: float
    weight: int = 1


class CaseSamples(BaseModel):
    """One case of a target, in one round. Every driver returns these."""

    status: Status = Status.OK
    reason: str = ""
    series: dict[str, Series] = Field(default_factory=dict)
    """`calls` has the steps that the metrics come from, and `device` the same by CUDA events.
    Where a step is several calls in flight, `latency` has the time of each."""
    calls_per_step: int = 1
    work: dict[str, float] = Field(default_factory=dict)
    """What one call does, by metric: the amount for a rate, and the number of parts for a time."""
    findings: Findings = Field(default_factory=Findings)
    started: float | None = None
    """When the timed calls began, in seconds since the epoch."""
    ended: float | None = None
    first_call_ns: int = 0
    warmup_steps: int = 0
    steady: bool = True
    disturbance: float = 0.0
    """The CPU time that these calls lost to neighbours, over the most that is tolerated."""
    remeasured: int = 0
    """How often calls were dropped and timed again, since a neighbour had disturbed them."""
    energy: Energy | None = None
    rate: float | None = None
    """Under arrivals, the most calls a second that held the bound; `calls` has their latencies."""
    trials: list[Trial] = Field(default_factory=list)
    resumed_after: list[int] = Field(default_factory=list)
    block_calls: list[int] | None = None
    """Where it alternated with other targets, the number of steps in each of its turns."""
    paired: Paired | None = None
    place: Place | None = None
    """The GPU that the case is about, if the target ran on the host. Its key is `Blocks.key`."""

    def blocks(self) -> Blocks | None:
        """Summarise each turn. A process that did not alternate is one block."""
        if not self.series:
            return None
        series, samples = self.series["calls"], self.work.get("throughput", 1)
        ends = pairwise([0, *accumulate(self.block_calls or [len(series.values)])])
        parts = [series.values[start:end] for start, end in ends]
        if self.block_calls:
            ns = [statistics.fmean(part) / self.calls_per_step for part in parts]
        else:
            ns = [1e9 / self.rate if self.rate else self.call_ns]
        return Blocks(
            calls=list(map(len, parts)),
            ns=[max(time, 1.0) / samples for time in ns],
            median_ns=[max(statistics.median(part), 1) for part in parts],
            longest_ns=list(map(max, parts)) if self.block_calls else [series.longest],
        )

    @property
    def call_ns(self) -> float:
        return self.series["calls"].mean / self.calls_per_step

    @property
    def calls(self) -> int:
        return self.series["calls"].count * self.calls_per_step

    @property
    def headline(self) -> Headline:
        return Headline(self.call_ns, self.calls) if self.rate is None else Headline(self.rate)


class Repeat(BaseModel):
    """One round: a process, or one launch of all the ranks."""

    pid: int
    measuring_seconds: float
    cases: dict[str, CaseSamples]
    readings: list[Reading] = Field(default_factory=list)
    """The GPU right after the timed calls, which a slow monitor could miss."""
    places: list[Place] = Field(default_factory=list)
    ready: float | None = None
    """When all ranks had started and met."""
    findings: Findings | None = None
    """Those of a launched run, which has no process apart to inspect it."""

    @property
    def whole(self) -> CaseSamples:
        """The case with no name: a model's only timed one, or what is about a whole sweep."""
        return self.cases.setdefault("", CaseSamples())

    def headlines(self) -> dict[str, Headline]:
        timed = (pair for pair in self.cases.items() if pair[1].series or pair[1].rate is not None)
        return {name: case.headline for name, case in timed}


class DeviceSamples(BaseModel):
    device: str
    device_name: str
    device_id: str = ""
    serial: str = ""
    pci_address: str = ""
    node: str | None = None
    """Like the device's columns, a list with `;` for several ranks."""
    status: Status = Status.OK
    reason: str = ""
    cause: Cause | None = None
    findings: Findings = Field(default_factory=Findings)
    repeats: list[Repeat] = Field(default_factory=list)
    stop_reason: str = ""


class Samples(BaseModel):
    format: Literal[2, 3] = FORMAT
    """Beside the samples of format 2, a mean in the rows is that of the processes' means."""
    node: str
    measured_at: str
    start_method: str
    software: dict[str, str]
    driver: str = ""
    group_size: int = 1
    """How many targets took turns on the device."""
    devices: list[DeviceSamples]

    def save(self, folder: Path) -> None:
        write_text(folder / SAMPLES_FILE, self.model_dump_json(exclude_none=True))


def read_samples(folder: Path) -> Samples:
    saved = json.loads((folder / SAMPLES_FILE).read_bytes())
    return Samples.model_validate(samples_from_format_1(saved) if saved["format"] == 1 else saved)


def read_monitor(folder: Path) -> list[Reading]:
    path = folder / MONITOR_FILE
    # What follows the last newline is empty, or a line that a kill cut short.
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [Reading.model_validate_json(line) for line in lines]
