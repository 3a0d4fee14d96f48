"""Translate a mode, which says how many processes run and where, into placement keys."""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from benchmill.config.document import Node
from benchmill.config.fields import validate, value_of
from benchmill.config.spelling import known_entries, spelled
from benchmill.config.superbench.prefix import Prefix, PrefixError, read_prefix, read_value
from benchmill.runner.environment import TF32_OVERRIDES
from benchmill.spec.values import Count, Frozen, Text

_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_USES = {
    "local": ("prefix", "parallel"),
    "torch.distributed": ("node_num",),
    "mpi": ("node_num", "pattern"),
}
_PATTERNS = {"all-nodes": None, "pair-wise": "all-pairs", "k-batch": "groups"}
NEEDS_FLEET = "takes a run under Slurm with fleet=all"


class Unsupported(Exception):
    """benchmill cannot run this valid SuperBench entry. The message becomes a row's reason."""


class _ModeKeys(Frozen):
    name: Literal["local", "torch.distributed", "mpi"] = "local"
    proc_num: Annotated[Count, Field(le=256)] | None = None
    node_num: Count | Literal["all"] | None = None
    prefix: Text | None = None
    parallel: bool | None = None


class _Pattern(Frozen):
    batch: Annotated[Count, Field(ge=2)]


@dataclass(frozen=True)
class Mode:
    name: str = "local"
    processes: int = 1
    """The number of processes on each node."""
    nodes: int = 1
    parallel: bool = True
    pattern: str | None = None
    """Our name for the groups of nodes that work together, if not all do."""
    devices: list[list[str]] = field(default_factory=list)
    """The GPUs that each local process sees. Empty if all see all."""
    visible: str = _VISIBLE[0]
    numa: list[int] = field(default_factory=list)
    """The node of each local process. Empty if none is bound."""
    env: dict[str, str] = field(default_factory=dict)
    tf32: bool | None = None
    """The TF32 setting that environment variables force, if any."""

    def each_gpu(self) -> dict[str, Any]:
        """Return the placement for processes that each work alone on a GPU."""
        if self.name != "local":
            return self._keys([]) | self._count(self.processes)
        firsts = [seen[0] for seen in self.devices if seen]
        if self.processes > 1 and len(set(firsts)) < self.processes:
            raise Unsupported(
                f"its {self.processes} processes would share a GPU; give each its own with "
                "`prefix: CUDA_VISIBLE_DEVICES={proc_rank}`"
            )
        return self._keys(firsts) | self._count(self.processes)

    def all_gpus(self) -> dict[str, Any]:
        """Return the placement for one process that visits, in turn, every GPU that it sees."""
        seen = self.devices[0] if self.devices else []
        return self._keys(seen, hide=True) | {"gpus": "all", "parallel": False}

    def together(self, each: int = 1) -> dict[str, Any]:
        """Return the placement for ranks that work together, with `each` GPUs to a process."""
        if self.name == "local" and self.processes > 1:
            raise Unsupported("several groups of ranks cannot run side by side on one node")
        ranks = {"ranks": self.processes * each} | ({"nodes": self.nodes} if self.nodes > 1 else {})
        pattern = {"pattern": self.pattern} if self.pattern else {}
        return self._keys(self.devices[0] if self.devices else []) | ranks | pattern

    def on_host(self) -> dict[str, Any]:
        if self.processes > 1:
            raise Unsupported(f"benchmill runs one process on a CPU, and not {self.processes}")
        return self._keys([])

    def _count(self, count: int) -> dict[str, Any]:
        return (
            {} if count == 1 else {"gpus": count} | ({} if self.parallel else {"parallel": False})
        )

    def _keys(self, gpus: list[str], hide: bool = False) -> dict[str, Any]:
        # We take the first GPUs that are visible, so the usual prefix needs no variable.
        usual = not gpus or (not hide and gpus == [str(index) for index in range(len(gpus))])
        env = self.env | ({} if usual else {self.visible: ",".join(gpus)})
        keys: dict[str, Any] = {"env": env} if env else {}
        if self.numa:
            return keys | {"numa": self.numa[0] if len(set(self.numa)) == 1 else self.numa}
        return keys | ({"numa": "local"} if self.name == "mpi" else {})


def variables(node: Node) -> dict[str, str]:
    """Read the section `superbench.env`."""
    values: dict[str, str] = {}
    for name, value in node.entries("env").items():
        text = "" if value.value is None else value.name(name)
        try:
            values[name] = read_value(text.replace("{", "{{").replace("}", "}}"), 0, 1, values)
        except PrefixError as error:
            raise value.error(f"{name}: {error}") from None
    return values


def read_mode(
    node: Node, shared: dict[str, str], nodes: int | None, fleet: bool, notes: list[str]
) -> Mode:
    given = known_entries(
        node.entries("a mode"), [*_ModeKeys.model_fields, "env", "mca", "pattern"], "a mode"
    )
    given = {key: value for key, value in given.items() if value.value is not None}
    keys = validate(
        _ModeKeys, {k: v for k, v in given.items() if k in _ModeKeys.model_fields}, "a mode"
    )
    for key in given:
        if key not in ("name", "proc_num", "env", *_USES[keys.name]):
            why = "benchmill starts ranks with torchrun" if key == "mca" else f"in {keys.name} mode"
            notes.append(f"{given[key].where}: {key} has no effect ({why})")
    if keys.name == "mpi" and keys.proc_num is None:
        raise node.error("an mpi mode needs proc_num")
    pattern = None
    if keys.name == "mpi" and "pattern" in given and (groups := _pattern(given["pattern"], fleet)):
        pattern, nodes = groups
    local = keys.name == "local"
    spans = not local and keys.node_num != 1
    if spans and nodes is None:
        notes.append(
            f"{node.where}: this mode spans all hosts; it runs on one unless you set nodes=N"
        )
    count = keys.proc_num or (1 if local else 8)
    parallel = not local or keys.parallel is not False
    mode = Mode(keys.name, count, (spans and nodes) or 1, parallel, pattern if spans else None)
    exported = _exported(given.get("env", Node(None, node.where)), keys.name, notes)
    prefix = given.get("prefix") if local else None
    ranks = range(count if local else 1)
    return _placed(mode, [_process(rank, count, shared, exported, prefix) for rank in ranks])


def _pattern(node: Node, fleet: bool) -> tuple[str, int] | None:
    """Return our pattern and the nodes in each of its groups, or None for one group of all."""
    keys = node.entries("pattern")
    kind = keys.get("type", node).name("pattern type")
    if (name := spelled(kind, _PATTERNS)) is None:
        raise Unsupported(f"benchmill has no {kind} pattern, but only {', '.join(_PATTERNS)}")
    if (pattern := _PATTERNS[name]) is None:
        return None
    if not fleet:
        raise Unsupported(f"its {kind} pattern {NEEDS_FLEET}")
    batch = keys.get("batch", Node(None, node.where))
    return pattern, value_of(_Pattern, "batch", batch) if name == "k-batch" else 2


def _exported(env: Node, mode: str, notes: list[str]) -> dict[str, Node]:
    entries = env.entries("env")
    for name, node in entries.items():
        if not isinstance(node.value, str) and (mode != "mpi" or node.value is not None):
            notes.append(f"{node.where}: {name} is not set: a mode exports only quoted values")
    return {name: node for name, node in entries.items() if isinstance(node.value, str)}


def _process(
    rank: int, count: int, shared: dict[str, str], env: dict[str, Node], prefix: Node | None
) -> Prefix:
    ours, values = {"PROC_RANK": str(rank), "LOCAL_RANK": str(rank)}, dict(shared)
    for name, node in env.items():
        try:
            values[name] = read_value(node.value, rank, count, ours | values)
        except PrefixError as error:
            raise node.error(f"{name}: {error}") from None
    if prefix is None:
        return Prefix(values)
    try:
        own = read_prefix(prefix.name("prefix"), rank, count, ours | values)
    except PrefixError as error:
        raise prefix.error(f"prefix: {error}") from None
    return Prefix(values | own.variables, own.numactl)


def _placed(mode: Mode, processes: list[Prefix]) -> Mode:
    env = dict(processes[0].variables)
    env.pop("PROC_RANK", None)
    visible = [name for name in _VISIBLE if name in env]
    devices = (
        [re.findall(r"[^,\s]+", p.variables[visible[0]]) for p in processes] if visible else []
    )
    for name in visible:
        del env[name]
    if [] in devices:
        raise Unsupported(
            f"its {visible[0]} is empty, which hides every GPU; no_gpu asks for a CPU"
        )
    if mode.name != "local" and devices:
        env[visible[0]], devices = ",".join(devices[0]), []
    for name in env:
        if any(process.variables[name] != env[name] for process in processes):
            raise Unsupported(f"benchmill cannot give each process its own {name}")
    # Our `precision` sets what these two would override.
    forbidden, allowed = (env.pop(name, None) for name in TF32_OVERRIDES)
    return replace(
        mode,
        devices=devices,
        visible=visible[0] if visible else mode.visible,
        numa=[_numa_node(process.numactl) for process in processes if process.numactl],
        env=env,
        tf32=False if forbidden == "0" else allowed == "1" or None,
    )


def _numa_node(options: dict[str, str]) -> int:
    """Read the NUMA binding. benchmill binds CPUs, and memory then comes from their node."""
    node = options.get("cpunodebind", "")
    others = {name: value for name, value in options.items() if name != "cpunodebind"}
    same = {"membind": node, "preferred": node, "localalloc": ""}
    if not re.fullmatch(r"[0-9]{1,4}", node) or not others.items() <= same.items():
        asked = " ".join(f"{name} {value}".strip() for name, value in options.items())
        raise Unsupported(
            f"benchmill binds to one NUMA node's CPUs and memory; numactl asks {asked}"
        )
    return int(node)
