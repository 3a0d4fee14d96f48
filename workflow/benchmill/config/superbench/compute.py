"""SuperBench's kernel-launch, gpu-burn, the matmuls, overlap and dist-inference."""

from typing import Any, Literal, get_args

from benchmill.config.superbench.entry import Common, Entry, Tool, Unsupported
from benchmill.spec.values import Count, Index, NonNegative

Gemm = Literal[
    "fp64", "fp32", "fp16", "fp64_tc", "tf32_tc", "bf16_tc", "fp16_tc", "int8_tc", "int4_tc",
    "fp32_xdlops", "fp16_xdlops", "bf16_xdlops", "int8_xdlops",
]  # fmt: skip
Sharding = Literal["nosharding", "all-reduce", "all-gather"]
OVERLAP_ROUNDS = 100
_BURN_SIDE = 8192


class _KernelLaunch(Tool):
    num_warmup: Index = 100
    num_steps: Count = 2_000_000
    interval: NonNegative = 2000


class _GemmFlops(Tool):
    m: Count = 16384
    n: Count = 16384
    k: Count = 16384
    num_warmup: Index = 5
    precision: tuple[Gemm, ...] = tuple(name for name in get_args(Gemm) if "xdlops" not in name)


class _Distributed(Common):
    distributed_impl: Literal["ddp", "horovod"] = "ddp"
    distributed_backend: Literal["nccl", "mpi", "gloo"] = "nccl"


class _Matmul(_Distributed):
    n: Count = 12288
    k: Count = 12288
    m: Count = 16000
    num_warmup: Index = 10
    num_steps: Count = 500
    mode: tuple[Sharding, ...] | None = None


class _Overlap(_Distributed):
    m: Count = 640
    k: Count = 1024
    n: Count = 1880
    p: Count = 5000
    q: Count = 1400
    ratio: Count = 30
    kernel: tuple[Literal["mul", "matmul"], ...] = ("mul", "matmul")
    num_warmup: Index = 64
    num_steps: Count = 2048


class _GpuBurn(Tool):
    time: Count = 10
    doubles: bool = False
    tensor_core: bool = False


class _DistInference(_Distributed, Tool):
    use_pytorch: bool = False
    batch_size: Count = 64
    input_size: Count = 1024
    hidden_size: Count = 1024
    num_layers: Count = 1
    alpha: float = 1.0
    beta: float = 1.0
    computation_kernel: Literal["addmm", "matmul", "mul"] = "matmul"
    communication_kernel: Literal["all-gather", "all-reduce", "all-to-all"] = "all-reduce"
    activation_kernel: Literal["relu", "sigmoid", "tanh"] = "relu"
    precision: Literal["fp64", "fp32", "fp16", "bf16"] = "fp32"
    num_warmup: Index = 50
    num_steps: Count = 10000
    use_cuda_graph: bool = False
    tune_gemm: bool = False


def kernel_launch(entry: Entry) -> None:
    given = entry.read(_KernelLaunch)
    keys = {"task": "kernel-launch", "pause": given.interval / 1000} | entry.mode.each_gpu()
    entry.add(keys | _counts(given), {"names": "kernel-launch"})


def gemm_flops(entry: Entry) -> None:
    given = entry.read(_GemmFlops)
    sides = given.model_dump(include={"m", "n", "k"})
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys(given.precision):
        precision, _, cores = name.partition("_")
        groups.setdefault(cores, []).append(precision)
    for cores, precisions in groups.items():
        keys = {"task": "matmul", "precision": precisions, "tensor_cores": bool(cores)}
        keys |= {"size": given.m} if len(set(sides.values())) == 1 else sides
        keys |= entry.mode.each_gpu() | {"warmup_steps": given.num_warmup}
        entry.add(keys, {"names": "gemm-flops"})


def matmul(entry: Entry, usual: tuple[Sharding, ...] = ("nosharding",)) -> None:
    given = entry.read(_Matmul)
    modes = list(dict.fromkeys(given.mode or usual))
    # SuperBench multiplies an n by k matrix with a k by m one.
    keys = {"m": given.n, "n": given.m, "k": given.k} | _precision(entry) | _counts(given)
    if "nosharding" in modes:
        modes.remove("nosharding")
        entry.add({"task": "matmul"} | keys | entry.mode.each_gpu(), {"names": "matmul"})
    if modes:
        sharded = {"task": "sharded-matmul", "operation": modes} | keys
        try:
            entry.add(sharded | _together(entry, given), {"names": "matmul"})
        except Unsupported as error:
            entry.unsupported(str(error))


def sharding_matmul(entry: Entry) -> None:
    matmul(entry, ("all-reduce", "all-gather"))


def overlap(entry: Entry) -> None:
    given = entry.read(_Overlap)
    keys: dict[str, Any] = {"task": "overlap", "kernel": given.kernel}
    keys |= given.model_dump(include={"m", "n", "k", "p", "q", "ratio"} & entry.given.keys())
    keys |= _precision(entry) | _together(entry, given) | _counts(given)
    entry.add(keys | {"calls_per_step": OVERLAP_ROUNDS}, {"names": "overlap"})


def gpu_burn(entry: Entry) -> None:
    given, mode = entry.read(_GpuBurn), entry.mode
    precision = "fp64" if given.doubles else "fp16" if given.tensor_core else "fp32"
    keys: dict[str, Any] = {"task": "matmul", "precision": precision, "size": _BURN_SIDE}
    keys |= mode.all_gpus() | {"parallel": None} if mode.processes == 1 else mode.each_gpu()
    record = {"names": "gpu-burn", "time": given.time, "fixed_length": True}
    entry.add(keys | {"duration": given.time * given.run_count}, record)


def dist_inference(entry: Entry) -> None:
    given = entry.read(_DistInference)
    entry.ignore(tune_gemm="torch chooses the kernels")
    if (given.alpha, given.beta) != (1, 1):
        entry.note(f"{entry.key}: alpha and beta are always 1")
    keys: dict[str, Any] = {"task": "tensor-parallel", "layers": given.num_layers}
    keys |= given.model_dump(include={"batch_size", "input_size", "hidden_size"})
    if given.use_pytorch:
        entry.ignore(use_cuda_graph="as in SuperBench, use_pytorch captures no graph")
        keys |= {"kernel": given.computation_kernel, "operation": given.communication_kernel}
        keys |= {"activation": given.activation_kernel, "precision": given.precision}
        keys |= _precision(entry) if given.precision == "fp32" else {}
    else:  # SuperBench's own program has one kind of layer, in half precision.
        keys["cuda_graph"] = given.use_cuda_graph or None
    keys |= _together(entry, given) | _counts(given) | {"calls_per_step": 1}
    entry.add(keys, {"names": "dist-inference"})


def ranks_of(entry: Entry, each: int = 1) -> dict[str, Any]:
    keys = entry.mode.together(each)
    if keys["ranks"] == entry.mode.nodes == 1:
        raise Unsupported("it has one GPU, and so nobody to exchange data with")
    return keys


def _together(entry: Entry, given: _Distributed) -> dict[str, Any]:
    forced = entry.mode.name == "torch.distributed"
    if not forced and (given.distributed_impl, given.distributed_backend) != ("ddp", "nccl"):
        raise Unsupported("benchmill's ranks use torch.distributed, with NCCL on GPUs")
    return ranks_of(entry)


def _precision(entry: Entry) -> dict[str, Any]:
    """Return the precision that torch would use: TF32 is off unless a variable turns it on."""
    return {"precision": "tf32"} if entry.mode.tf32 else {}


def _counts(given: _KernelLaunch | _Matmul | _Overlap | _DistInference) -> dict[str, Any]:
    return {"warmup_steps": given.num_warmup, "steps": given.num_steps}
