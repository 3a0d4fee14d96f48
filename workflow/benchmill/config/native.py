"""The top level of a config in benchmill's own format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from benchmill.config.document import ConfigError, Node
from benchmill.config.fields import validate
from benchmill.config.matrix import BENCHMARK_KEYS, Context, Matrix
from benchmill.config.models import notes_on, read_models
from benchmill.config.naming import with_names
from benchmill.config.pass_marks import PassMarks, check_pass_marks
from benchmill.config.spelling import known_entries, respelled, spelled
from benchmill.spec.target import Suite, Target
from benchmill.spec.values import DeviceChoice, Frozen, Name, Positive

MAX_TARGETS = 50_000
# Translating a matrix is far slower than counting its targets, so it has a limit of its own.
MAX_TRANSLATED = 1000
_SMOKE_SECONDS = 0.2
_SECTIONS = ("defaults", "models", "benchmarks")


class Monitor(Frozen):
    interval: Positive = 1.0


class TopLevel(Frozen):
    name: Name | None = None
    """The run's folder under `results`. By default, the file's name."""
    device: DeviceChoice = "auto"
    """`auto` is a GPU if there is one. On the command line, it wins over every benchmark's."""
    results: Name = "results"
    """The folder for results and the cache, relative to the working folder."""
    only: Name | None = None
    """A regular expression. Only targets with a match in their name run."""
    smoke: bool = False
    """Run the same targets at their smallest sizes, as a check, in the folder `<name>-smoke`."""
    fresh: bool = False
    """Build and measure everything again, trusting nothing in the cache. The history stays."""
    interleave: bool | None = None
    """Measure in turns the targets that differ only in how one workload is run. By default, those
    on a CPU."""
    fleet: Literal["all"] | tuple[Name, ...] | None = None
    """Under Slurm, run every target on each of these nodes, or on `all` of the partition."""
    only_nodes: tuple[Name, ...] | None = None
    """Measure these nodes of the fleet again, and keep the rows of the others."""
    max_wait: Positive | None = None
    """Under Slurm, the seconds to wait for a job to start while none of the run's jobs is running.
    By default 600 for a held job. One that only waits its turn has no limit."""
    max_job_time: Annotated[Positive, Field(ge=600)] | None = None
    """On a cluster, the most seconds that one job asks for. By default, all that Slurm allows."""
    container: Name | None = None
    """With `--sdm apptainer`, the image that jobs run in: a file or a sandbox folder, relative to
    the working folder. By default, `benchmill.sif`."""
    monitor: bool | Monitor = True
    """Read the host and the GPUs while measuring: `false`, or `{interval: SECONDS}` (default 1)."""
    pass_marks: PassMarks | None = None
    """What each node must reach to pass, in `benchmill fleet` and in the report."""


TOP_KEYS = (*TopLevel.model_fields, *_SECTIONS)
Part = tuple[str, int]
"""A benchmark's name, and the index of one of its matrices."""


@dataclass(frozen=True)
class Native:
    """A config in our own format, as it was written or as it was translated."""

    document: Node
    overrides: dict[str, Node]
    notes: list[str] = field(default_factory=list)
    summary: dict[Part, dict[str, Any]] = field(default_factory=dict)
    """What `write_summary` needs to know about the targets of each part."""

    def merged(self) -> Node:
        document = Node(respelled(self.document.entries("a config"), TOP_KEYS), self.document.where)
        return document.merged(Node(respelled(self.overrides, TOP_KEYS), "command line"))


def check_matrix_count(translated: int, where: str) -> None:
    if translated > MAX_TRANSLATED:
        raise ConfigError(f"{where}: the config makes over {MAX_TRANSLATED:,} matrices; split it")


def to_suite(config: Native, path: Path) -> Suite:
    document = config.document
    if document.value is None:
        raise document.error("the config is empty; it needs a `benchmarks` section")
    merged = config.merged()
    entries = {key: node for key, node in merged.value.items() if key[:2].lower() != "x-"}
    for key in entries.keys() & BENCHMARK_KEYS.keys() - {*TOP_KEYS, "model"}:
        raise entries[key].error(f"{key!r} belongs in a benchmark, or under `defaults`")
    known_entries(entries, TOP_KEYS, "the config")
    sections = {key: entries.pop(key, Node(None, document.where)) for key in _SECTIONS}
    fleet = entries.get("fleet")
    if fleet and fleet.value is not None and not spelled(str(fleet.value), ["all"]):
        entries["fleet"] = Node(fleet.each(), fleet.where)
    check_pass_marks(entries.get("pass_marks"))
    top = validate(TopLevel, entries, "the config")

    defaults = known_entries(sections["defaults"].entries("defaults"), BENCHMARK_KEYS, "defaults")
    base = path.absolute().parent
    models = read_models(sections["models"], base)
    forced = "device" in respelled(config.overrides, TOP_KEYS)
    context = Context(base, models, defaults, top.device, forced, list(config.notes))
    benchmarks = sections["benchmarks"].entries("benchmarks")
    if not benchmarks:
        raise sections["benchmarks"].error("`benchmarks` is empty, so there is nothing to measure")
    parts = _expand(benchmarks, context)
    targets = [target for part in parts.values() for target in part]
    used = {target.model.name: target.model for target in targets if target.model}
    context.notes += notes_on(sections["models"], used.values())
    summary = {t.name: record for part, record in config.summary.items() for t in parts[part]}

    name = _folder_name(top.name or path.stem, entries.get("name", document))
    if re.search(r"[{}]", top.results):
        raise entries["results"].error("Snakemake cannot use a results folder with { or } in it")
    monitor = Monitor() if top.monitor is True else top.monitor
    suite = Suite(
        name=f"{name}-smoke" if top.smoke else name,
        results=Path(top.results).expanduser(),
        targets=tuple(map(_for_smoke_run, targets) if top.smoke else targets),
        only=top.only,
        fresh=top.fresh,
        interleave=top.interleave,
        fleet=top.fleet,
        only_nodes=top.only_nodes,
        max_wait=top.max_wait,
        max_job_time=top.max_job_time,
        monitor_interval=monitor.interval if isinstance(monitor, Monitor) else None,
        config=merged.plain(),
        notes=tuple(dict.fromkeys(context.notes)),
        summary=summary or None,
    )
    try:
        selected = suite.selected
    except re.error as error:
        raise entries["only"].error(f"only is not a regular expression: {error}") from None
    if not selected:
        example = targets[0].name
        raise entries["only"].error(f"only={top.only!r} matches no target; one is named {example}")
    return suite


def _expand(benchmarks: Mapping[str, Node], context: Context) -> dict[Part, list[Target]]:
    matrices: dict[Part, Matrix] = {}
    count = 0
    for name, node in benchmarks.items():
        if not node.each():
            raise node.error(f"the benchmark {name!r} is an empty list")
        for number, item in enumerate(node.each()):
            matrices[name, number] = Matrix(name, item, context)
            if (count := count + matrices[name, number].size()) > MAX_TARGETS:
                raise item.error(
                    f"with {name!r} the matrix has {count:,} combinations, and the limit is "
                    f"{MAX_TARGETS:,} targets; split the config"
                )
    return with_names({part: matrix.targets() for part, matrix in matrices.items()})


def _for_smoke_run(target: Target) -> Target:
    """Return the same target under the same name, cut to the least that still runs."""
    settings = target.settings
    duration = min(target.effort.duration, _SMOKE_SECONDS)
    effort = {"repeats": 1, "warmup_steps": 1, "steps": 2, "duration": duration}
    return target.model_copy(
        update={
            "settings": settings.model_copy(update=settings.smoke_values(target.model)),
            "effort": target.effort.model_copy(update=effort),
            "placement": target.placement.model_copy(update={"numa": None, "ray_address": None}),
            "smoke": True,
        }
    )


def _folder_name(name: str, node: Node) -> str:
    if name in (".", "..", "cache") or re.search(r"[/{}\x00-\x1f]", name) or len(name) > 100:
        raise node.error(f"{name!r} cannot name a run's folder; set `name` to something plain")
    return name
