"""SuperBench's nccl-bw, mem-bw, gpu-copy-bw and cpu-memory-bw-latency."""

from typing import Any, Literal, get_args

from benchmill.config.superbench.compute import ranks_of
from benchmill.config.superbench.entry import Entry, Tool, Unsupported, timed_together
from benchmill.spec.values import Bytes, Count, Index, NonNegative

Route = Literal["htod", "dtoh", "dtod", "one-to-all", "all-to-one", "all-to-all"]

# What the CUDA sample behind mem-bw copies, and how often.
_SAMPLE_BYTES, _SAMPLE_COPIES, _SWEEP = 32_000_000, 100, (2**10, 2**26)
_TESTS = {"bandwidth_matrix": "bandwidth", "latency_matrix": "latency", "max_bandwidth": "mixes"}
_ALWAYS_CHECKED = "results are always checked"


class _Nccl(Tool):
    operation: Literal[
        "all-reduce", "all-gather", "broadcast", "reduce", "reduce-scatter", "all-to-all"
    ] = "all-reduce"
    ngpus: Count = 1
    minbytes: Bytes = 8
    maxbytes: Bytes = 2**33
    stepfactor: Count = 2
    iters: Count = 20
    warmup_iters: Index = 5
    check: Index = 0
    graph_iters: Index = 0
    in_place: bool = False
    data_type: Literal[
        "fp64", "fp32", "fp16", "bf16", "int64", "int32", "int8", "uint8", "uint32", "uint64"
    ] = "fp32"


class _MemBw(Tool):
    mem_type: tuple[Literal["htod", "dtoh", "dtod"], ...] = ("htod", "dtoh", "dtod")
    memory: Literal["pinned", "unpinned"] = "pinned"
    shmoo_mode: bool = False
    sleep: NonNegative = 0


class _GpuCopy(Tool):
    mem_type: tuple[Route, ...] = get_args(Route)
    copy_type: tuple[Literal["sm", "dma"], ...] = ("sm", "dma")
    size: Bytes = 2**28
    num_warm_up: Index = 20
    num_loops: Count = 100
    bidirectional: bool = False
    check_data: bool = False
    all_to_all_num_thread_blocks_per_rank: Index = 0
    all_to_all_thread_block_size: Index = 0


class _CpuMemory(Tool):
    tests: tuple[Literal["bandwidth_matrix", "latency_matrix", "max_bandwidth"], ...] = (
        "bandwidth_matrix",
    )
    size: Bytes | None = None
    num_warm_up: Index | None = None
    num_loops: Count | None = None
    check_data: bool = False


def nccl(entry: Entry) -> None:
    given = entry.read(_Nccl)
    entry.ignore(check=_ALWAYS_CHECKED)
    if given.data_type in ("uint32", "uint64"):
        raise Unsupported(f"torch has no collectives of {given.data_type}")
    if given.stepfactor == 1:
        raise Unsupported("sizes grow by a factor here, so stepfactor must be 2 or more")
    keys: dict[str, Any] = {"task": "collective", "operation": given.operation}
    if given.operation in ("all-gather", "reduce-scatter"):
        keys["in_place"] = given.in_place or None
    elif given.in_place != (placed := given.operation != "all-to-all"):
        how = "in place" if placed else "out of place"
        entry.note(f"{entry.key}: torch's {given.operation} always works {how}")
    keys |= {"precision": given.data_type, "min_bytes": given.minbytes, "max_bytes": given.maxbytes}
    keys |= {"step_factor": given.stepfactor, "cuda_graph": bool(given.graph_iters) or None}
    keys |= ranks_of(entry, given.ngpus) | timed_together(given.warmup_iters, given.iters)
    keys["steps"] = given.graph_iters or 1
    entry.add(keys, {"names": "nccl", "pattern": entry.mode.pattern}, {"min_bytes": "minbytes"})


def mem_bw(entry: Entry) -> None:
    given = entry.read(_MemBw)
    entry.ignore(sleep="each direction starts in a process of its own")
    least, size = _SWEEP if given.shmoo_mode else (None, _SAMPLE_BYTES)
    keys: dict[str, Any] = {"task": "copy", "direction": given.mem_type}
    keys |= {
        "size": size,
        "min_bytes": least,
        "pinned": None if given.memory == "pinned" else False,
    }
    keys |= entry.mode.each_gpu() | timed_together(1, _SAMPLE_COPIES)
    bound = entry.mode.numa if given.numa is None else [given.numa] * entry.mode.processes
    entry.add(keys, {"names": "mem-bw", "numa": bound}, {"pinned": "memory"})


def gpu_copy(entry: Entry) -> None:
    given, mode = entry.read(_GpuCopy), entry.mode
    entry.ignore(check_data=_ALWAYS_CHECKED)
    alone = mode.processes == 1
    if not alone and (mode.name != "local" or any(len(seen) > 1 for seen in mode.devices)):
        raise Unsupported("several processes that each visit several GPUs would measure each other")
    keys = {"size": given.size} | (mode.all_gpus() if alone else mode.each_gpu())
    keys |= timed_together(given.num_warm_up, given.num_loops)
    record = {"names": "gpu-copy"}
    pairs: list[str] = [name for name in given.mem_type if "all" not in name]
    if pairs:
        pairs += ["peer"] if "dtod" in pairs and alone else []
        methods = ["kernel" if name == "sm" else name for name in given.copy_type]
        both = {"bidirectional": given.bidirectional or None}
        entry.add({"task": "copy", "direction": pairs, "method": methods} | both | keys, record)
    if not (many := [name for name in given.mem_type if "all" in name]):
        return
    if "sm" not in given.copy_type or not alone:
        needs = "copy_type sm, and one process that sees all GPUs"
        entry.note(f"{entry.key} leaves out {', '.join(many)}, which take {needs}")
        if not pairs:
            entry.unsupported(f"its copies take {needs}")
        return
    kernel = {
        "thread_blocks": given.all_to_all_num_thread_blocks_per_rank or 8,
        "block_threads": given.all_to_all_thread_block_size or None,
    }
    keys = {"task": "copy", "direction": many, "method": "kernel"} | kernel | keys
    entry.add(keys, record, {"block_threads": "all_to_all_thread_block_size"})


def cpu_memory(entry: Entry) -> None:
    given = entry.read(_CpuMemory)
    entry.ignore(check_data=_ALWAYS_CHECKED)
    keys = {"task": "host-memory", "test": [_TESTS[name] for name in given.tests]}
    counts = {"size": given.size, "warmup_steps": given.num_warm_up, "steps": given.num_loops}
    entry.add(keys | counts | entry.mode.on_host(), {"names": "cpu-memory"})
