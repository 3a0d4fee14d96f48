"""Translate a SuperBench config. docs/superbench.md says what maps to what."""

from collections.abc import Callable
from itertools import count
from typing import Any

from benchmill.config.document import Node, nearest, suggestion
from benchmill.config.fields import validate, value_of
from benchmill.config.native import Native, Part, TopLevel
from benchmill.config.overrides import nested
from benchmill.config.spelling import known_entries, respelled, spelled
from benchmill.config.superbench import (
    blaslt,
    compute,
    disk,
    libraries,
    models,
    network,
    nvbandwidth,
    runtimes,
    transfers,
)
from benchmill.config.superbench.entry import Entry, Piece, Unsupported, structure
from benchmill.config.superbench.interpolation import Interpolator
from benchmill.config.superbench.modes import read_mode, variables
from benchmill.spec.values import Count, Frozen, NonNegative, Positive

BENCHMARKS: dict[str, Callable[[Entry], None]] = {
    "model-benchmarks": models.model_benchmarks,
    "ort-inference": runtimes.ort_inference,
    "tensorrt-inference": runtimes.tensorrt_inference,
    "kernel-launch": compute.kernel_launch,
    "gemm-flops": compute.gemm_flops,
    "matmul": compute.matmul,
    "sharding-matmul": compute.sharding_matmul,
    "computation-communication-overlap": compute.overlap,
    "cublas-function": libraries.cublas,
    "cudnn-function": libraries.cudnn,
    "cublaslt-gemm": blaslt.cublaslt,
    "hipblaslt-gemm": blaslt.hipblaslt,
    "gpu-burn": compute.gpu_burn,
    "dist-inference": compute.dist_inference,
    "nccl-lat": transfers.nccl,
    "nccl-bw": transfers.nccl,
    "rccl-bw": transfers.nccl,
    "mem-bw": transfers.mem_bw,
    "gpu-copy-bw": transfers.gpu_copy,
    "cpu-memory-bw-latency": transfers.cpu_memory,
    "nvbandwidth": nvbandwidth.nvbandwidth,
    "ib-loopback": network.ib_loopback,
    "ib-traffic": network.ib_traffic,
    "tcp-connectivity": network.tcp_connectivity,
    "disk-benchmark": disk.disk,
}
_SECTIONS = ("enable", "var", "env", "monitor", "benchmarks")
_ENTRY_KEYS = ("enable", "timeout", "modes", "frameworks", "models", "parameters")
_MIN_TIMEOUT = 60
_MAX_HINTS = 20


class Options(Frozen):
    """Overrides that only a SuperBench file takes."""

    adaptive: bool = False
    """Swap the file's counts of steps and runs for benchmill's stopping rule."""
    nodes: Count | None = None
    """The hosts of a mode that spans them all, which SuperBench takes from its host file."""


class _Switches(Frozen):
    enable: bool | None = None
    timeout: NonNegative | None = None
    sample_interval: Positive | None = None


def translate(document: Node, overrides: dict[str, Node]) -> Native:
    document = Node(respelled(document.value, ["superbench"]), document.where)
    for key in [key for key in overrides if key.partition(".")[0] == "superbench"]:
        document = document.merged(nested(key, overrides.pop(key)))
    allowed = [*TopLevel.model_fields, *Options.model_fields, "defaults"]
    overrides = known_entries(overrides, allowed, "the overrides of a SuperBench config")
    chosen = {key: overrides.pop(key) for key in Options.model_fields if key in overrides}
    options = validate(Options, chosen, "the overrides")

    notes: list[str] = []
    top = structure(document, ["version", "superbench", *TopLevel.model_fields], "the file", notes)
    resolve = Interpolator(document).resolve
    sections = structure(top.pop("superbench"), _SECTIONS, "superbench", notes)
    nothing = Node(None, document.where)
    env = variables(resolve(sections.get("env", nothing)))
    benchmarks: dict[str, Node] = {}
    summary: dict[Part, dict[str, Any]] = {}
    counter, ours = count(1), top | overrides
    smoke = "smoke" in ours and value_of(TopLevel, "smoke", ours["smoke"])
    fleet = smoke or ours.get("fleet", nothing).value is not None
    for key, node in _enabled(sections, resolve, document, notes).items():
        keys = structure(resolve(node), _ENTRY_KEYS, f"the entry {key!r}", notes)
        limit = value_of(_Switches, "timeout", keys.get("timeout", nothing))
        timeout = None if limit is None else max(limit, _MIN_TIMEOUT)
        entry = Entry(key, node.where, keys, notes, options.adaptive, timeout, counter, fleet)
        pieces = _pieces(entry, env, options.nodes)
        if options.nodes and not any({"nodes", "pattern"} & {*p.keys.value} for p in pieces):
            entry.note(f"{key} runs on one node; `fleet` runs it on each")
        benchmarks[key] = Node([piece.keys for piece in pieces], node.where)
        summary |= {(key, number): piece.record for number, piece in enumerate(pieces)}

    top.pop("version", None)
    # With no GPU, SuperBench would run on the CPU under the same names. Here that takes asking.
    native = {
        "device": "cuda",
        "interleave": False,
        "monitor": _monitor(resolve(sections.get("monitor", nothing)), notes),
    }
    whole = Node.of(native | top | {"benchmarks": benchmarks}, document.where)
    return Native(whole, overrides, notes, summary)


def _enabled(
    sections: dict[str, Node], resolve: Callable[[Node], Node], document: Node, notes: list[str]
) -> dict[str, Node]:
    section = sections.get("benchmarks", Node(None, document.where))
    entries = (section if isinstance(section.value, dict) else resolve(section)).entries(
        "benchmarks"
    )
    asked = resolve(sections.get("enable", Node(None, section.where)))
    wanted = [node for node in asked.each() if node.value not in (None, "", False)]
    names = set()
    for node in wanted:
        if name := spelled(node.name("enable"), entries):
            names.add(name)
        else:
            hint = "" if notes[_MAX_HINTS:] else nearest(node.name("enable"), entries)
            notes.append(f"{node.where}: enable: there is no entry {node.name('enable')!r}. {hint}")
    for key, node in {} if wanted else entries.items():
        resolved = node if isinstance(node.value, dict) else resolve(node)
        switch = respelled(resolved.entries(f"the entry {key!r}"), ["enable"]).get("enable")
        if switch is None:
            notes.append(f"{node.where}: {key} has no `enable: true`, so it is off")
        elif value_of(_Switches, "enable", resolve(switch)):
            names.add(key)
    if not names:
        why = notes[-1].partition(": ")[2] if wanted else "No entry has `enable: true`."
        raise asked.error(f"no benchmark is enabled, so there is nothing to measure. {why}")
    return {key: node for key, node in entries.items() if key in names}


def _pieces(entry: Entry, env: dict[str, str], nodes: int | None) -> list[Piece]:
    key, where, keys = entry.key, entry.where, entry.keys
    base = key.partition(":")[0]
    old_style = ":" not in key and key.lower().endswith("_models")
    name = "model-benchmarks" if old_style else spelled(base, BENCHMARKS)
    if name is None:
        close = suggestion(base, BENCHMARKS, cutoff=0.8)
        entry.unsupported(f"benchmill has no benchmark like SuperBench's {base}. {close}")
        return entry.pieces
    modes = [mode for mode in keys.get("modes", Node(None, where)).each() if mode.value is not None]
    if not modes:
        entry.note(f"{key} has no modes, so it runs as one process, as under `sb exec`")
    if name == "ib-traffic":  # Its own pattern chooses the nodes.
        nodes = 2
    for node in modes or [Node.of({"name": "local", "parallel": False}, where)]:
        before = len(entry.pieces)
        try:
            entry.mode = read_mode(node, env, nodes, entry.fleet, entry.notes)
            BENCHMARKS[name](entry)
        except Unsupported as error:
            del entry.pieces[before:]
            entry.unsupported(str(error))
    return entry.pieces


def _monitor(node: Node, notes: list[str]) -> object:
    keys = structure(node, ("enable", "sample_duration", "sample_interval"), "monitor", notes)
    window = keys.pop("sample_duration", None)
    monitor = validate(_Switches, keys, "monitor")
    if monitor.enable and window:
        notes.append(
            f"{window.where}: sample_duration has no effect: CPU load is over each interval"
        )
    return bool(monitor.enable) and {"interval": monitor.sample_interval or 1}
