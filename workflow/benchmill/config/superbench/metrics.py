"""SuperBench's name and unit for each of benchmill's metrics."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from benchmill.config.superbench.compute import OVERLAP_ROUNDS
from benchmill.results.rows import Row
from benchmill.results.samples import Repeat
from benchmill.results.status import Status
from benchmill.spec.cases import parse_case
from benchmill.spec.pairs import all_pairs
from benchmill.spec.registry import TASKS
from benchmill.summary.cases import Summary, summarise_cases
from benchmill.tasks.disk.spec import PERCENTILES

Metrics = Iterator[tuple[str, float]]
NodeMetrics = Iterator[tuple[str, str, float]]

_PERCENTS = (50, 90, 95, 99, 99.9)
_MIXES = {"all-reads": "all_reads", "triad": "stream-triad_like"}
_COPIES = {"htod": "h2d_bw", "dtoh": "d2h_bw", "dtod": "d2d_bw"}
_TCP = {
    "connected": "successed_count",
    "not_connected": "failed_count",
    "success_rate": "success_rate",
    "connect_time_min": "time_min",
    "connect_time_max": "time_max",
    "connect_time_mean": "time_avg",
}
_ENDS = {
    "htod": ("cpu", "gpu{own}"),
    "dtoh": ("gpu{own}", "cpu"),
    "dtod": ("gpu{own}", "gpu{own}"),
    "write": ("gpu{own}", "gpu{peer}_write"),
    "read": ("gpu{peer}", "gpu{own}_read"),
    "one-to-all": ("gpu{own}", "gpu_all_write"),
    "all-to-one": ("gpu_all", "gpu{own}_write"),
    "all-to-all": ("gpu_all", "gpu_all_write"),
}


@dataclass(frozen=True)
class Measured:
    """What one of SuperBench's processes would report on, in one run."""

    record: Mapping[str, Any]
    row: Row
    rank: int
    repeats: list[Repeat]
    hosts: Sequence[str]
    """All the nodes that ran the target, in order."""

    @property
    def precision(self) -> str:
        return "fp32" if self.row.precision == "tf32" else self.row.precision

    def setting(self, key: str) -> Any:
        return json.loads(self.row.params).get(key, TASKS[self.row.task].model_fields[key].default)

    def group(self, pattern: str) -> str:
        """Return SuperBench's round and number for these nodes, such as `2_0`."""
        nodes = list(self.row.nodes)
        if pattern == "all-pairs":
            return _pair_numbers(tuple(self.hosts)).get(frozenset(nodes), "0_0")
        start = self.hosts.index(nodes[0])
        whole = start % len(nodes) == 0 and nodes == self.hosts[start : start + len(nodes)]
        return f"0_{start // len(nodes)}" if whole else f"1_{start}"

    def calls_ms(self, clock: str = "calls") -> np.ndarray:
        series = filter(None, (repeat.whole.series.get(clock) for repeat in self.repeats))
        return np.array([time for each in series for time in each.values]) / 1e6

    def sweep(self) -> dict[str, Summary]:
        return summarise_cases(self.repeats, TASKS[self.row.task].metrics)

    def cases(self, metric: str) -> Iterator[tuple[dict[str, str], float]]:
        for name, case in self.sweep().items():
            if metric in case.estimates:
                yield parse_case(name), case.estimates[metric].value


@cache
def _pair_numbers(hosts: tuple[str, ...]) -> dict[frozenset[str], str]:
    rounds = enumerate(all_pairs(hosts))
    return {frozenset(pair): f"{i}_{j}" for i, pairs in rounds for j, pair in enumerate(pairs)}


def _with_tail(name: str, mean: float, values: np.ndarray) -> Metrics:
    yield name, mean
    for percent in _PERCENTS:
        yield f"{name}_{percent}", np.percentile(values, percent, method="nearest")


def _training(measured: Measured) -> Metrics:
    step = measured.calls_ms().mean()
    name = measured.precision
    name += f"_{measured.setting('fp8_format')}" if name == "fp8" else ""
    yield f"{name}_train_step_time", step
    yield f"{name}_train_throughput", (measured.row.batch_size or 1) * 1e3 / step


def _inference(measured: Measured) -> Metrics:
    steps, work = measured.calls_ms(), (measured.row.batch_size or 1) * 1e3
    name = f"{measured.precision}_inference"
    yield from _with_tail(f"{name}_step_time", steps.mean(), steps)
    yield from _with_tail(f"{name}_throughput", work / steps.mean(), work / steps)


def _ort(measured: Measured) -> Metrics:
    steps = measured.calls_ms()
    return _with_tail(f"{measured.precision}_{measured.row.model}_time", steps.mean(), steps)


def _tensorrt(measured: Measured) -> Metrics:
    for name, steps in (("gpu", measured.calls_ms("device")), ("host", measured.calls_ms())):
        if len(steps):
            yield f"{measured.row.model}_{name}_time_mean", steps.mean()
            yield f"{measured.row.model}_{name}_time_99", np.percentile(steps, 99, method="nearest")


def _kernel_launch(measured: Measured) -> Metrics:
    for case, ms in measured.cases("latency_mean"):
        yield "event_time" if case["clock"] == "events" else "wall_time", round(ms, 5)


def _gemm_flops(measured: Measured) -> Metrics:
    precision = measured.row.precision
    on_amd = re.search("AMD|Instinct|Radeon", measured.row.device_name)
    cores = measured.setting("tensor_cores") and ("xdlops" if on_amd else "tc")
    words = (precision, cores, "iops" if "int" in precision else "flops")
    return (("_".join(filter(None, words)), tera * 1e3) for _, tera in measured.cases("flops"))


def _matmul(measured: Measured) -> Metrics:
    sharded = "operation" in TASKS[measured.row.task].model_fields
    mode = measured.setting("operation") if sharded else "nosharding"
    return ((f"{mode.replace('-', '')}_time", ms) for _, ms in measured.cases("latency_mean"))


def _overlap(measured: Measured) -> Metrics:
    for case, ms in measured.cases("latency_mean"):
        if case["part"] == "both":
            yield f"{measured.setting('kernel')}_time", ms * OVERLAP_ROUNDS


def _library(measured: Measured) -> Metrics:
    for case, result in measured.sweep().items():
        for name in measured.record["cases"].get(case, []):
            if result.status == Status.OK:
                yield f"{name}_time", result.estimates["latency_mean"].value * 1e3
            if measured.record.get("correctness") and result.status in (Status.OK, Status.INVALID):
                yield f"{name}_correctness", int(result.status == Status.OK)


def _nccl(measured: Measured) -> Metrics:
    operation, pattern = measured.setting("operation").replace("-", ""), measured.record["pattern"]
    group = f"{measured.group(pattern)}:" if pattern else ""
    for metric, name, scale in (
        ("latency_mean", "time", 1e3),
        ("algbw", "algbw", 1),
        ("busbw", "busbw", 1),
    ):
        for case, value in measured.cases(metric):
            yield f"{operation}_{group}{case['bytes']}_{name}", value * scale


def _cpu_memory(measured: Measured) -> Metrics:
    for case, giga in measured.cases("bandwidth"):
        if mix := case.get("mix"):
            name = _MIXES.get(mix, f"{mix.replace(':', '_')}_reads-writes")
            yield f"mem_max_bandwidth_{name}_bw", giga * 1e3
        else:
            yield f"mem_bandwidth_matrix_numa_{case['cpus']}_{case['memory']}_bw", giga * 1e3
    for case, ns in measured.cases("latency"):
        yield f"mem_latency_matrix_numa_{case['cpus']}_{case['memory']}_lat", ns


def _mem_bw(measured: Measured) -> Metrics:
    """Yield the best size's bandwidth, with host memory on the process's NUMA node, if any."""
    bound = measured.record["numa"] and "smoke" not in measured.row.flag_names
    node = str(measured.record["numa"][measured.rank]) if bound else None
    cases = measured.cases("bandwidth")
    if values := [value for case, value in cases if node in (None, case.get("numa", node))]:
        yield _COPIES[measured.setting("direction")], max(values)


def _gpu_copy(measured: Measured) -> Metrics:
    # Several processes each see one GPU, and call it 0.
    own = measured.rank if measured.record["processes"] == 1 else 0
    link = "_and_" if measured.setting("bidirectional") else "_to_"
    method = "sm" if measured.setting("method") == "kernel" else "dma"
    for case, value in measured.cases("bandwidth"):
        ends = link.join(_ENDS[case.get("op", measured.setting("direction"))])
        node = f"_under_numa{case['numa']}" if "numa" in case else ""
        yield f"{ends.format(own=own, peer=case.get('peer'))}_by_{method}{node}_bw", value


def _blaslt(measured: Measured) -> Metrics:
    record = measured.record
    for case, result in measured.sweep().items():
        if "flops" in result.estimates:
            yield record.get("metric") or record["cases"][case], result.estimates["flops"].value


def _dist_inference(measured: Measured) -> Metrics:
    cases = (case for repeat in measured.repeats for case in repeat.cases.values() if case.series)
    steps = np.array([time for case in cases for time in case.series["calls"].values]) / 1e6
    yield from _with_tail("step_times", steps.mean(), steps) if len(steps) else ()


def _nvbandwidth(measured: Measured) -> Metrics:
    """Yield this GPU's cells of each test's matrix, and its part of their sum."""
    own, cases = measured.rank, list(measured.cases("bandwidth"))
    for test in measured.record["tests"] if cases else ():
        if measured.setting("direction") == "peer":
            cells = {f"gpu{own}_gpu{case['peer']}": bw for case, bw in cases if case["op"] in test}
        else:  # nvbandwidth binds itself to the NUMA node of each GPU.
            cells = {f"{'cpu' if 'host' in test else 'gpu'}0_gpu{own}": max(bw for _, bw in cases)}
        yield from ((f"{test}_{cell}_bw", value) for cell, value in cells.items())
        yield f"{test}_sum_bw", sum(cells.values())


def _ib_loopback(measured: Measured) -> Metrics:
    for case, value in measured.cases("bandwidth"):
        yield f"ib_{measured.setting('operation')}_bw_{case['bytes']}", value


def _ib_traffic(measured: Measured) -> Metrics:
    test, memory = measured.setting("test"), measured.setting("memory")
    kind, scale = ("bw", 1) if test == "bandwidth" else ("lat", 1e-3)
    pair = f"{measured.group('all-pairs')}:{'_'.join(measured.row.nodes)}"
    for case, value in measured.cases(test):
        for way in (way for way, used in measured.record["memories"].items() if used == memory):
            name = f"ib_{measured.setting('operation')}_{kind}_{case['bytes']}_{way}_{pair}"
            yield name, value * scale


def _disk(measured: Measured) -> Metrics:
    job = measured.record["job"]
    for case, result in measured.sweep().items():
        if "iops" not in (values := {name: e.value for name, e in result.estimates.items()}):
            continue
        yield f"{job}_bs", int(parse_case(case)["bytes"])
        for way in ("read", "write"):
            yield f"{job}_{way}_iops", values.get(f"{way}_iops", 0)
            for name, percent in PERCENTILES.items():
                if (microseconds := values.get(f"{way}_latency_{name}")) is not None:
                    yield f"{job}_{way}_lat_ns_{percent}", microseconds * 1e3


def _gpu_burn(record: Mapping[str, Any], rows: Sequence[Row]) -> NodeMetrics:
    node, alone = rows[0].node, record["processes"] == 1
    passed: dict[str, bool] = {}
    for row in rows:
        if row.device and row.status != Status.SKIPPED:
            gpu = row.device.partition(":")[2] or "0"
            name = f"gpu_{gpu}_pass" if alone else f"gpu_0_pass:{gpu}"
            passed[name] = passed.get(name, True) and row.status == Status.OK
    yield from ((node, name, int(value)) for name, value in passed.items())
    yield node, "abort", int(any(row.status not in (Status.OK, Status.INVALID) for row in rows))
    if "smoke" not in rows[0].flag_names:
        yield node, "time", record["time"]


def _tcp(record: Mapping[str, Any], rows: Sequence[Row]) -> NodeMetrics:
    for row in rows:
        if row.metric in _TCP and row.value is not None:
            yield row.point["from"], f"{row.point['to']}_{_TCP[row.metric]}", row.value


# These need the rows that failed, or report under each node of a group.
FROM_ROWS: dict[str, Callable[[Mapping[str, Any], Sequence[Row]], NodeMetrics]] = {
    "gpu-burn": _gpu_burn,
    "tcp": _tcp,
}
NAMES: dict[str, Callable[[Measured], Metrics]] = {
    "training": _training,
    "inference": _inference,
    "ort": _ort,
    "tensorrt": _tensorrt,
    "kernel-launch": _kernel_launch,
    "gemm-flops": _gemm_flops,
    "matmul": _matmul,
    "overlap": _overlap,
    "library": _library,
    "nccl": _nccl,
    "cpu-memory": _cpu_memory,
    "mem-bw": _mem_bw,
    "gpu-copy": _gpu_copy,
    "blaslt": _blaslt,
    "dist-inference": _dist_inference,
    "nvbandwidth": _nvbandwidth,
    "ib-loopback": _ib_loopback,
    "ib-traffic": _ib_traffic,
    "disk": _disk,
}
