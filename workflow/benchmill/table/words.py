"""Words for measurements: their settings, what flags mean, and how a run went."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import product

from benchmill.results.cells import items_of
from benchmill.results.rows import UNITS, Row
from benchmill.results.status import Status
from benchmill.table.measurements import Measurement, defaults_of, number_text, pluralize
from benchmill.table.workloads import SAMPLE_KEYS, workload_keys

FLAG_MEANINGS = {
    "smoke": "a smoke run at tiny sizes; the numbers mean nothing",
    "noisy": "noise could change which row is best, or whether its speed-up is real",
    "unsteady": "the budget ended the warm-up before the time was steady; raise budget",
    "throttled": "the GPU slowed itself for heat or a hardware fault",
    "shared-device": "another process was using the GPU, or the CPUs",
    "stalls": "it had far more slow calls than its baseline, which `speedup` does not count",
    "split-group": "its group did not fit in memory together, so the members took turns in "
    "smaller groups that share the baseline",
    "retried": "an earlier attempt in this run failed; see its failed-attempt.log",
    "interrupted": "it was cancelled, preempted or killed, or the results filled their disk",
    "emulated": "the device or provider only imitates this precision",
    "unverified-precision": "how much ran in int8 or fp8 could not be found out",
    "random-calibration": "it was calibrated on random inputs, so its error on real ones is "
    "unknown; set `data_file` or `data_dir`",
    "truncated-text": "some texts of `data_file` were cut to the model's length",
    "no-speedup": "this precision is no faster than a wider one on the same runtime",
    "unfused-attention": "the runtime fused no attention layer, so it is slower than it could be",
    "unverified-attention": "whether attention was fused could not be found out",
    "cpu-fallback": "ONNX Runtime ran some layers of a GPU target on the CPU",
    "forward-pass": "this times one forward pass of a language model, which generates no text; "
    "use `task: generation` for that",
    "partly-quantized": "under 80% of the FLOPs, or of a language model's weights, are in this "
    "precision",
    "slow-client": "the client woke over 5 ms late, so part of each time may be its own; give it "
    "an idle core, or lower the load",
    "prefix-cache": "the server took part of the prompts from its cache, so TTFT is too short",
    "unverified-cache": "the prompts repeat, and the server does not say whether it cached them",
    "unchecked-output": "no reply could be checked, so the server's tokens may be wrong",
    "hidden-reasoning": "the model reasoned without streaming it; TTFT includes that time",
    "rate-limited": "the server refused requests with 429, so this shows its quota, not its speed",
    "short-output": "the server generated fewer tokens than were asked for",
    "prompt-length": "the prompts are over 5% off `prompt_len`; see `prompt_tokens`",
    "no-usage": "the server did not count its tokens, so a `tokenizer` did, or each chunk is one",
    "unstreamed": "most replies came in one piece, so TTFT is the whole request and has no TPOT",
    "overloaded": "requests arrived faster than they were served, so the times grow with the run",
    "failed-requests": "some requests failed, and are in no time; see `error_rate`",
    "plain-sockets": "NCCL used TCP sockets; check InfiniBand, libibverbs and NCCL_IB_DISABLE",
    "no-gpudirect": "NCCL sent through host memory, since a GPU had no GPUDirect RDMA",
    "unverified-transport": "how NCCL joined the nodes could not be found out",
    "loader-bound": "over a tenth of each step was spent waiting for data; add workers",
    "unused-labels": "the data's labels fit no output, so a random target stood in; set `loss`",
    "slow-launcher": "Ray took over 1.15 times as long as torchrun",
    "stand-in-data": "the data set is not on this machine, so the smoke run ran on noise",
    "cache-resident": "the data fits in a cache, so this is not the speed of memory",
    "implausible": "faster than the vendor's peak allows; check the device's name and its clocks",
    "still-rising": "the largest size was clearly the fastest, so the ceiling may be higher",
    "guessed-input": "an input's value was guessed and may change the work; set it with the "
    "model's `inputs`",
    "unknown-flops": "the model has an operator whose FLOPs cannot be counted",
    "weak-check": "the model's output ignores its input, or is random, so the check proves little",
}
# A sweep of which no case fits has no metric, and is no failure either.
_TOO_LARGE = "too large"
# These say which samples or requests count, and are no way to run a model.
_UNNAMED = (*SAMPLE_KEYS, "concurrency", "request_rate", "stall_timeout", "max_error_rate")
ELLIPSIS = "..."
_HASH = re.compile("[0-9a-f]{8,}")
OPERATION_KEYS = ("operation", "direction")


def settings_of(m: Measurement) -> dict[str, str]:
    """Return the words for each setting that it takes to run a model's workload in this way."""
    row, hidden = m.row, {*workload_keys(m), *_UNNAMED}
    if (rate := m.settings.get("request_rate")) == "search":
        words = {"load": f"{number_text(m.positive('throughput'))} requests/s by search"}
    elif rate:
        words = {"load": f"{rate:g} requests/s"}
    elif m.settings.get("trace"):
        words = {"load": "replay"}
    elif users := users_of(m):
        words = {"load": users_text(users) + " by search" * (row.scenario == "search")}
    else:
        words = {"runtime": f"{row.runtime} {row.precision}".strip()}
        words |= {"load": f"batch {row.batch_size or 1}"}
        words |= {"scenario": "server"} if row.scenario == "server" else {}
    if (row.ranks or 1) > 1:
        words["ranks"] = f"{row.ranks} ranks"
    chosen = {key: value for key, value in m.chosen.items() if key not in {*hidden, *words}}
    tables = [chosen.pop(key) for key in m.task.table_keys if key in chosen]
    chosen |= {key: value for table in tables for key, value in table.items()}
    return words | {key: setting_text(key, value) for key, value in chosen.items()}


def setting_text(key: str, value: object) -> str:
    """Write a setting as --set takes it."""
    return f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def name_of(m: Measurement) -> str:
    """Describe how a target is run, such as "onnxruntime int8, batch 1, threads=2" or "8 users"."""
    return ", ".join(settings_of(m).values())


def users_of(m: Measurement) -> float:
    """Return the requests that a server had in flight together, or 0 if that was not set."""
    users = m.settings.get("concurrency")
    return m.positive("users") or (users if isinstance(users, int) else 0)


def users_text(users: float) -> str:
    """The mean of several searches need not be a whole number."""
    return pluralize(int(users), "user") if users == int(users) else f"{number_text(users)} users"


def short_names(names: Collection[str]) -> dict[str, str]:
    """Map each target to the hash that ends its name, which is enough for `export` and `profile`.

    A name stays whole if it has no such end, or if another name holds it too.
    """
    hashes = Counter(found for name in names for found in set(_HASH.findall(name)))
    ends = {name: name.rpartition("-")[2] for name in names}
    return {name: end if hashes[end] == 1 else name for name, end in ends.items()}


def matching(part: str, names: Collection[str]) -> list[str]:
    """Return the names that a user means by `part`, in which "..." stands for any text."""
    pattern = re.compile(".*".join(map(re.escape, part.split(ELLIPSIS))))
    return [part] if part in names else list(filter(pattern.search, names))


def metric_title(metric: str, unit: str = "") -> str:
    """`unit` is that of the rows, since a task may have its own."""
    unit = unit or UNITS.get(metric, "")
    return f"{metric} ({unit})" if unit else metric


def tally(rows: Iterable[Row]) -> str:
    """Such as "9 targets: 7 ok, 2 skipped". A target counts as its first row that fails."""
    states: dict[str, tuple[int, str]] = {}
    unfit, nodes, failing = set(), set(), set()
    for row in rows:
        nodes.add(row.node)
        state: tuple[int, str] = (0, row.status)
        if row.status == Status.OK:
            state = 2, row.status
        elif row.fails:
            state = 3, row.status
            failing.add(row.node)
        elif row.status == Status.OOM:
            state = 1, _TOO_LARGE
            unfit.add((row.target, row.case))
        if state[0] > states.get(row.target, (-1, ""))[0]:
            states[row.target] = state
    counts = Counter(name for _, name in states.values())
    parts = ", ".join(f"{counts[name]:,} {name}" for name in (*Status, _TOO_LARGE) if counts[name])
    cases = f"; {pluralize(len(unfit), 'case')} did not fit in memory" if unfit else ""
    # One bad node fails every target of a fleet, which would otherwise read as a total loss.
    hosts = {node for node in nodes if len(items_of(node)) == 1}
    sound = hosts - failing if failing & hosts else set()
    spared = f"; {len(sound):,} of {len(hosts):,} nodes had no failure of their own" * bool(sound)
    return f"{pluralize(len(states), 'target')}: {parts}{cases}{spared}"


def device_text(device: str) -> str:
    return f"{count} GPUs" if (count := len(items_of(device))) > 1 else device


def operation_of(m: Measurement) -> str:
    """Such as `all-reduce` or `htod`, which `params` leaves out where it is the default."""
    defaults = defaults_of(m.row.task)
    found = (m.settings.get(key, defaults[key]) for key in OPERATION_KEYS if key in defaults)
    return " ".join(name for name in found if isinstance(name, str))


def devices_text(measurements: Iterable[Measurement]) -> str:
    """Such as "16 x NVIDIA L4 on 2 nodes"."""
    places = {(m.row.device_name, m.row.node, m.row.device, m.row.device_id) for m in measurements}
    devices: dict[str, set[object]] = {}
    for name, nodes, labels, uuids in places:
        if len(items_of(name)) == 1:
            # Which of several nodes holds a GPU is not in the row, but its UUID is.
            devices.setdefault(name, set()).update(
                items_of(uuids) or product(items_of(nodes) or [""], items_of(labels) or [""])
            )
    kinds = [
        name if len(own) == 1 else f"{len(own):,} \N{MULTIPLICATION SIGN} {name}"
        for name, own in sorted(devices.items(), key=lambda item: (-len(item[1]), item[0]))
    ]
    hosts = sorted({node for _, nodes, _, _ in places for node in items_of(nodes)})
    where = hosts[0] if len(hosts) == 1 else pluralize(len(hosts), "node")
    return " on ".join(filter(None, [" and ".join(kinds), where if hosts else ""]))
