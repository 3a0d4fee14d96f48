"""Words for measurements: what flags mean, and how a run went."""

from collections import Counter
from collections.abc import Iterable
from functools import cache

from benchmill.results.rows import UNITS, Row
from benchmill.results.status import Status
from benchmill.spec.registry import task_named
from benchmill.table.measurements import Measurement, pluralize

FLAG_MEANINGS = {
    "smoke": "a smoke run at tiny sizes; the numbers mean nothing",
    "noisy": "noise could change which row is best, or whether its speed-up is real; raise "
    "`budget`, or `repeats` if you set it",
    "unsteady": "the budget ended the warm-up before the time was steady; raise budget",
    "throttled": "the GPU slowed itself for heat or a hardware fault",
    "shared-device": "another process was using the GPU, or the CPUs",
    "stalls": "it had far more slow calls than its baseline, which `speedup` does not count",
    "split-group": "its group did not fit in memory together, so the members took turns in "
    "smaller groups that share the baseline",
    "retried": "an earlier attempt in this run failed; see its failed-attempt.log",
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
    "hidden-reasoning": "the model reasoned without streaming it; TTFT includes that time",
    "rate-limited": "the server refused requests with 429, so this shows its quota, not its speed",
    "short-output": "the server generated fewer tokens than `output_len`",
    "prompt-length": "the prompts are over 5% off `prompt_len`; see `prompt_tokens`",
    "no-usage": "the server did not count its tokens, so a `tokenizer` did, or each chunk is one",
    "unstreamed": "most replies came in one piece, so TTFT is the whole request and has no TPOT",
    "overloaded": "requests arrived faster than they were served, so the times grow with the run",
    "failed-requests": "some requests failed, and are in no time; see `error_rate`",
    "plain-sockets": "NCCL used TCP sockets; check InfiniBand, libibverbs and NCCL_IB_DISABLE",
    "no-gpudirect": "NCCL sent through host memory, since a GPU had no GPUDirect RDMA",
    "unverified-transport": "how NCCL joined the nodes could not be found out",
    "loader-bound": "over a tenth of each step was spent waiting for data; add workers",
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
OPERATION_KEYS = ("operation", "direction")


def metric_title(metric: str, unit: str = "") -> str:
    """`unit` is that of a plugin's metric."""
    unit = UNITS.get(metric, unit)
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
    hosts = {node for node in nodes if node and ";" not in node}
    sound = hosts - failing if failing & hosts else set()
    spared = f"; {len(sound):,} of {len(hosts):,} nodes had no failure of their own" * bool(sound)
    return f"{pluralize(len(states), 'target')}: {parts}{cases}{spared}"


def device_text(device: str) -> str:
    return f"{device.count(';') + 1} GPUs" if ";" in device else device


def operation_of(m: Measurement) -> str:
    """Such as `all-reduce` or `htod`, which `params` leaves out where it is the default."""
    found = (m.settings.get(key, default) for key, default in _operation_defaults(m.row.task))
    return " ".join(name for name in found if isinstance(name, str))


@cache
def _operation_defaults(task: str) -> list[tuple[str, object]]:
    fields = task_named(task).model_fields
    return [(key, fields[key].default) for key in OPERATION_KEYS if key in fields]


def devices_text(measurements: Iterable[Measurement]) -> str:
    """Such as "16 x NVIDIA L4 on 2 nodes"."""
    places = {(m.row.device_name, m.row.node, m.row.device, m.row.device_id) for m in measurements}
    devices: dict[str, set[object]] = {}
    for name, nodes, labels, uuids in places:
        if name and ";" not in name:
            # Which of several nodes holds a GPU is not in the row, but its UUID is.
            each = uuids.split(";") if uuids else labels.split(";")
            own = each if uuids else [(node, one) for node in nodes.split(";") for one in each]
            devices.setdefault(name, set()).update(own)
    kinds = [
        name if len(own) == 1 else f"{len(own):,} \N{MULTIPLICATION SIGN} {name}"
        for name, own in sorted(devices.items(), key=lambda item: (-len(item[1]), item[0]))
    ]
    hosts = sorted({node for _, nodes, _, _ in places for node in nodes.split(";") if node})
    where = hosts[0] if len(hosts) == 1 else pluralize(len(hosts), "node")
    return " on ".join(filter(None, [" and ".join(kinds), where if hosts else ""]))
