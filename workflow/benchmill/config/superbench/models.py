"""SuperBench's model benchmarks."""

from typing import Any, Literal

from benchmill.config.document import Node, suggestion
from benchmill.config.spelling import spelled
from benchmill.config.superbench.entry import Common, Entry, Unsupported
from benchmill.models.catalog import BUILT_IN
from benchmill.spec.values import Count, Index, Name

Precision = Literal[
    "fp32",
    "fp16",
    "bf16",
    "fp64",
    "fp8_hybrid",
    "fp8_e4m3",
    "fp8_e5m2",
    "fp4_e2m1",
    "int8",
    "uint8",
    "int16",
    "int32",
    "int64",
]

_TRANSFORMER = {
    "seq_len": "seq_len",
    "num_classes": "num_classes",
    "hidden_size": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
}
# For each kind of model, our keys and the parameters behind them.
_SIZES = {
    "bert": _TRANSFORMER | {"intermediate_size": "intermediate_size"},
    "gpt2": _TRANSFORMER,
    "lstm": {
        key: key for key in ("seq_len", "num_classes", "hidden_size", "input_size", "bidirectional")
    }
    | {"layers": "num_layers"},
    "cnn": {"image_size": "image_size"},
}
_FP8 = {"fp8_hybrid": "hybrid", "fp8_e4m3": "e4m3"}
_IMAGE_SIZE = 224
_NO_LOADER = "fetching a batch is not timed, so benchmill needs no loader"


class _Models(Common):
    num_warmup: Index = 64
    num_steps: int = 2048
    batch_size: Count = 32
    precision: tuple[Precision, ...] = ("fp32", "fp16")
    model_action: tuple[Literal["training", "inference"], ...] = ("training",)
    sample_count: Count | None = None
    num_workers: Index | None = None
    pin_memory: bool = False
    no_gpu: bool = False
    force_fp32: bool = False
    exclude_copy_time: bool = False
    enable_determinism: bool = False
    deterministic_seed: Index = 42
    check_frequency: Count | None = None
    log_n_steps: Index = 0
    distributed_impl: Literal["ddp", "horovod"] | None = None
    distributed_backend: Literal["nccl", "mpi", "gloo"] | None = None
    model_type: Name | None = None
    image_size: Count | None = None
    seq_len: Count | None = None
    num_classes: Count | None = None
    hidden_size: Count | None = None
    num_hidden_layers: Count | None = None
    num_attention_heads: Count | None = None
    intermediate_size: Count | None = None
    input_size: Count | None = None
    num_layers: Count | None = None
    bidirectional: bool | None = None


def model_benchmarks(entry: Entry) -> None:
    parameters = entry.read(_Models, of_models=True)
    if not (nodes := entry.names("models")):
        raise Node(None, entry.where).error(f"{entry.key} needs `models`")
    frameworks = [node.name("a framework") for node in entry.names("frameworks")]
    if not frameworks:
        entry.note(f"{entry.key} names no framework, so it runs in PyTorch")
    others = [name for name in frameworks if not spelled(name, ["pytorch"])]
    for name in others:
        entry.unsupported(f"benchmill runs model benchmarks in PyTorch, and not in {name}")
    if others and others == frameworks:
        return
    if parameters.model_type:
        entry.note("model_type replaces the models, also in names", at="model_type")
        nodes = [entry.given["model_type"]]
    entry.ignore(
        sample_count=_NO_LOADER,
        num_workers=_NO_LOADER,
        log_n_steps="every step's time is in samples.json",
        check_frequency="the time limit is checked as the steps run",
    )
    kinds = by_kind(entry, nodes, "pytorch-")
    used = {parameter for kind in kinds for parameter in _SIZES[kind].values()}
    unused = {parameter for sizes in _SIZES.values() for parameter in sizes.values()} - used
    entry.ignore(**dict.fromkeys(sorted(unused), f"no model of {entry.key} is sized by it"))
    for kind, names in kinds.items():
        ours = [name for name in parameters.precision if name in ("fp32", "fp16", "bf16")]
        fp8 = [x for x in parameters.precision if x in _FP8 and kind in ("bert", "gpt2")]
        for name in (name for name in parameters.precision if name not in (*ours, *fp8)):
            if ours or fp8:
                entry.note(f"{name} is left out, as in SuperBench", at="precision")
            else:
                _unsupported(entry, names, f"in {name}")
        for action in dict.fromkeys(parameters.model_action):
            if ours:
                keys = precision_keys(entry, ours, parameters.force_fp32)
                _add_models(entry, parameters, kind, names, keys, action)
            if fp8 and action == "training":
                keys = {"precision": "fp8", "fp8_format": [_FP8[name] for name in fp8]}
                _add_models(entry, parameters, kind, names, keys, action)
            elif fp8:
                _unsupported(entry, names, f"in {' or '.join(fp8)} for inference in PyTorch")


def _unsupported(entry: Entry, models: list[str], how: str) -> None:
    for model in models:
        entry.unsupported(f"benchmill cannot run {model} {how}", f"/pytorch-{model}")


def _add_models(
    entry: Entry,
    given: _Models,
    kind: str,
    names: list[str],
    precision: dict[str, Any],
    action: str,
) -> None:
    keys = {"task": action, "model": names, **precision}
    keys["memory_format"] = "contiguous"  # As in SuperBench, which captures no CUDA graph either.
    if action == "inference":
        keys |= scenario_keys(given.batch_size) | {"cuda_graph": False}
    else:
        keys |= {"batch_size": given.batch_size, "bn_weight_decay": kind == "cnn" or None}
        keys["fused_optimizer"] = False if kind in ("bert", "gpt2") else None
    keys |= {key: getattr(given, source) for key, source in _SIZES[kind].items()}
    keys["image_size"] = keys.get("image_size") or common_image_size(names)
    if not given.exclude_copy_time:
        keys |= {"boundary": "input", "pin_memory": given.pin_memory}
    if given.enable_determinism:
        keys |= {"seed": given.deterministic_seed, "deterministic": True}
    else:
        entry.ignore(deterministic_seed="enable_determinism is off")
    keys |= _placement(entry, given, action) | {"warmup_steps": given.num_warmup}
    if given.num_steps > 0:
        keys |= {"steps": given.num_steps, "time_limit": given.duration or None}
    elif given.duration:
        keys["duration"] = given.duration * given.run_count
    else:
        raise entry.given["num_steps"].error("with no limit on steps, a duration is needed")
    record = {"names": action, "scope": "/pytorch-{model}"}
    entry.add(keys, record, _SIZES[kind] | {"seed": "deterministic_seed"})


def _placement(entry: Entry, given: _Models, action: str) -> dict[str, Any]:
    mode = entry.mode
    if mode.name == "mpi" and given.distributed_impl == "horovod":
        raise Unsupported("benchmill trains with DDP, and not with Horovod")
    shared = mode.name == "torch.distributed" or (mode.name == "mpi" and given.distributed_impl)
    if not shared:
        entry.ignore(distributed_impl=f"the processes of this {mode.name} mode work alone")
    if not shared or given.distributed_backend != ("gloo" if given.no_gpu else "nccl"):
        entry.ignore(distributed_backend="ranks use NCCL on GPUs, and gloo on a CPU")
    # `sb run` gives each process one thread, which matters only where the CPU does the work.
    threads = None if "OMP_NUM_THREADS" in mode.env else 1
    keys = {"device": "cpu", "threads": threads} if given.no_gpu else {}
    if shared and action == "training":
        return keys | mode.together()
    return keys | (mode.on_host() if given.no_gpu else mode.each_gpu())


def by_kind(entry: Entry, nodes: list[Node], scope: str) -> dict[str, list[str]]:
    """Group the built-in models by their kind. Any other gets an `unsupported` row."""
    kinds: dict[str, list[str]] = {}
    for word in dict.fromkeys(node.name("a model") for node in nodes):
        if name := spelled(word, BUILT_IN):
            kind = name.partition("-")[0] if BUILT_IN[name].sizes else "cnn"
            kinds.setdefault(kind, []).append(name)
        else:
            hint = suggestion(word, BUILT_IN, cutoff=0.8)
            reason = f"benchmill has no built-in model {word}. {hint}"
            entry.unsupported(reason, scope and f"/{scope}{word}")
    return kinds


def precision_keys(entry: Entry, names: list[Any], force_fp32: bool) -> dict[str, Any]:
    """Translate a precision. SuperBench's float32 lets every library use TF32."""
    if force_fp32 or entry.mode.tf32 is False or "fp32" not in names:
        return {"precision": names}
    return {
        "precision": ["tf32" if name == "fp32" else name for name in names],
        "tf32_optional": True,
    }


def scenario_keys(batch_size: int) -> dict[str, Any]:
    if batch_size == 1:
        return {"scenario": "online"}
    return {"scenario": "offline", "batch_size": batch_size}


def common_image_size(names: list[str]) -> int | None:
    """Use SuperBench's one image size, even for a model that has another default."""
    return _IMAGE_SIZE if any(BUILT_IN[n].image_size != _IMAGE_SIZE for n in names) else None
