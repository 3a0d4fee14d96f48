"""SuperBench's ib-loopback, ib-traffic and tcp-connectivity."""

from typing import Any, Literal

from benchmill.config.superbench.entry import Common, Entry, Tool, Unsupported
from benchmill.config.superbench.modes import NEEDS_FLEET
from benchmill.config.superbench.prefix import PrefixError, read_value
from benchmill.spec.values import Count, Index, Positive, Text

_MEMORIES = {
    "gpu-to-gpu": "gpu",
    "cpu-to-cpu": "host",
    "cpu-to-gpu": "host-to-gpu",
    "gpu-to-cpu": "gpu-to-host",
}
_OWN_NODES = "only the job's own nodes are contacted"


class _Loopback(Tool):
    ib_index: Index = 0
    iters: Count = 20000
    msg_size: Count | None = None
    commands: tuple[Literal["write", "read", "send"], ...] = ("write",)
    gid_index: Index = 0


class _Traffic(Tool):
    ib_dev: Text = "mlx5_0"
    gpu_dev: Text | None = None
    numa_dev: Text | None = None
    set_ib_devices: bool = False
    timeout: Positive = 120
    iters: Count = 5000
    msg_size: tuple[Index, ...] = (8388608,)
    bidirectional: bool = False
    command: tuple[
        Literal[
            "ib_write_bw", "ib_read_bw", "ib_send_bw", "ib_write_lat", "ib_read_lat", "ib_send_lat"
        ],
        ...,
    ] = ("ib_write_bw",)
    direction: tuple[Literal["gpu-to-gpu", "cpu-to-cpu", "cpu-to-gpu", "gpu-to-cpu"], ...] = (
        "gpu-to-gpu",
    )
    pattern: Literal["one-to-one", "one-to-many", "many-to-one", "topo-aware"] = "one-to-one"
    config: Text | None = None
    hostfile: Text | None = None
    min_dist: Index = 2
    max_dist: Index = 6
    ibstat: Text | None = None
    ibnetdiscover: Text | None = None


class _Tcp(Common):
    hostfile: Text | None = None
    port: Count = 22
    count: Count = 10
    timeout: Positive = 1
    parallel: int = -1


def ib_loopback(entry: Entry) -> None:
    given, mode = entry.read(_Loopback), entry.mode
    env = dict(mode.env)
    adapters = _each_rank(entry, "IB_DEVICES", env) or [given.ib_index] * mode.processes
    # SuperBench's own binding wins over numactl's, and the variable over the parameter.
    bound = mode.numa if given.numa is None else [given.numa] * mode.processes
    numa = _each_rank(entry, "NUMA_NODES", env) or bound
    entry.common = given.model_copy(update={"numa": None})
    for rank, adapter in enumerate(adapters):
        keys = {"task": "rdma", "operation": given.commands, "adapter": adapter}
        keys |= {"size": given.msg_size or "all", "iterations": given.iters}
        keys |= {"gid_index": given.gid_index, "numa": numa[rank] if numa else None}
        # SuperBench numbers a metric again where several processes report it.
        again = f":{adapters[:rank].count(adapter)}" if adapters.count(adapter) > 1 else ""
        record = {"names": "ib-loopback", "rank": rank, "suffix": f":{adapter}{again}"}
        entry.add(keys | {"env": env or None}, record, {"iterations": "iters"})


def _each_rank(entry: Entry, name: str, env: dict[str, str]) -> list[int]:
    """Take a variable with a number for each process out of `env`."""
    if not (text := env.pop(name, "")):
        return []
    words = [word.strip() for word in text.split(",")][: entry.mode.processes]
    if len(words) < entry.mode.processes or not all(w.isdecimal() and len(w) < 5 for w in words):
        raise entry.error(
            f"{name}={text} needs a number for each of {entry.mode.processes} processes"
        )
    return list(map(int, words))


def ib_traffic(entry: Entry) -> None:
    given, mode = entry.read(_Traffic), entry.mode
    entry.ignore(hostfile=_OWN_NODES)
    if given.pattern != "one-to-one" or given.config or given.set_ib_devices:
        raise Unsupported(
            "benchmill has one-to-one traffic alone, with no config or set_ib_devices"
        )
    if not entry.fleet:
        raise Unsupported(f"its traffic between all pairs of nodes {NEEDS_FLEET}")
    # With no gpu_dev, SuperBench uses the host's memory, whatever the direction says.
    memories = {way: _MEMORIES[way] if given.gpu_dev else "host" for way in given.direction}
    for rank in range(mode.processes):
        own = {key: _for_rank(entry, key, rank) for key in ("ib_dev", "gpu_dev", "numa_dev")}
        keys: dict[str, Any] = {"task": "rdma", "pattern": "all-pairs", "adapter": own["ib_dev"]}
        keys |= {"memory": list(dict.fromkeys(memories.values())), "gpu": own["gpu_dev"]}
        keys |= {"size": [size or "all" for size in given.msg_size], "iterations": given.iters}
        keys |= {"bidirectional": given.bidirectional or None, "command_timeout": given.timeout}
        keys |= {"numa": own["numa_dev"], "env": mode.env or None}
        record = {"names": "ib-traffic", "rank": rank, "suffix": f":{rank}", "memories": memories}
        for command in dict.fromkeys(given.command):
            _, operation, test = command.split("_")
            kind = {"operation": operation, "test": "bandwidth" if test == "bw" else "latency"}
            entry.add(keys | kind, record, {"gpu": "gpu_dev", "numa": "numa_dev"})


def _for_rank(entry: Entry, key: str, rank: int) -> str | None:
    """Expand a parameter such as `mlx5_$LOCAL_RANK`."""
    if (text := getattr(entry.common, key)) is None:
        return None
    known = entry.mode.env | dict.fromkeys(("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"), str(rank))
    try:
        return read_value(text.replace("{", "{{").replace("}", "}}"), rank, 1, known).strip("\"'")
    except PrefixError as error:
        raise entry.given[key].error(f"{key}: {error}") from None


def tcp_connectivity(entry: Entry) -> None:
    given = entry.read(_Tcp)
    entry.ignore(hostfile=_OWN_NODES, parallel="each node tries one other at a time")
    keys = {"task": "tcp", "port": given.port, "connections": given.count, "repeats": None}
    keys |= {"connect_timeout": given.timeout} | entry.mode.on_host()
    if entry.fleet:
        keys["pattern"] = "all-nodes"
    else:
        entry.note(f"{entry.key} tries its own node; trying the others {NEEDS_FLEET}")
    entry.add(keys, {"names": "tcp"})
