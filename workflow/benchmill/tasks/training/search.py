"""What `benchmill tune` tries for training. Every candidate makes the same update."""

import shutil
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, cast

from benchmill.machine import host
from benchmill.machine.fingerprint import Machine
from benchmill.runtimes.registry import BASELINE, best_memory_format, lacks_precision
from benchmill.spec.target import Target
from benchmill.spec.values import DeviceKind
from benchmill.tasks.search import SearchKey, SearchRules, Values
from benchmill.tasks.training.spec import TrainingSettings

# About a second of work, on texts of a guessed length.
_FLOPS_TIMED, _TOKENS, _MAX_STEPS = {"cpu": 2e11, "cuda": 1e14}, 128, 30
_ONLY_AS_LISTED = ("threads", "prefetch", "pin_memory", "gpu_affinity", "launcher")
_BATCH_NORM = (
    "the model has batch norm, whose statistics depend on the micro-batch, so only a `batch_size` "
    "that the config lists was tried"
)


class TrainingSearch(SearchRules):
    goals: ClassVar[dict[str, Values]] = {"throughput": {"epochs": None}}
    family_keys, size_key = ("precision",), "batch_size"
    error_metric, tunes_own = "gradient_error", True
    memory_savers = ({"activation_checkpointing": True}, {"sharding": "fsdp"})

    def __init__(self, like: Target, device: DeviceKind, machine: Machine, facts: Values) -> None:
        self._device, self._facts, self._gpus = device, facts, machine.gpus.usable
        self._model, self._effort = like.model, like.effort
        here = like.settings.resolved(device, self._gpus, smoke=False)
        self._own = own = cast(TrainingSettings, like.settings.model_copy(update=here))
        self.fixed = {"ranks": own.ranks, **self.same_work(dict(own), own.world)}
        # With batch norm, a sample's gradient depends on the others of its micro-batch.
        splits = not facts.get("batch_norm")
        self.notes = [] if splits else [_BATCH_NORM]
        batches = _splits(own.accumulation * own.batch_size, own.batch_size)
        cpus = max(machine.cpus // own.launch.per_node, 1)
        workers = sorted({0, cpus, *(2**n for n in range(1, cpus.bit_length(), 2))})
        has_compiler = shutil.which("g++") or shutil.which("clang++")
        self.keys = {
            "workers": SearchKey(1.0, workers),  # `max_gain` reads its own from each row.
            "batch_size": SearchKey(1.5, batches if splits else [own.batch_size], int, free=True),
            "group_by_length": SearchKey(1.5, [False, True] if splits else []),
            "memory_format": SearchKey(1.3),
            "sharding": SearchKey(1.2, ["ddp", "fsdp"]),
            "activation_checkpointing": SearchKey(1.3, [False]),  # It only ever saves memory.
            "compile": SearchKey(1.5, [False, True] if has_compiler else []),
            **dict.fromkeys(_ONLY_AS_LISTED, SearchKey(1.2)),
        }

    @staticmethod
    def same_work(values: Values, ranks: int) -> Values:
        at_once = ranks * values["batch_size"]
        whole = values.get("optimizer_batch_size") or at_once
        return {"optimizer_batch_size": whole - whole % at_once}

    @staticmethod
    def config_problem(given: Sequence[Target]) -> str | None:
        every = [cast(TrainingSettings, target.settings) for target in given]
        if every[0].mode == "evaluate":
            return "`mode: evaluate` trains nothing; tune the model as `task: inference`"
        if len({(x.ranks, x.nodes) for x in every}) > 1:
            return "`tune` keeps the number of ranks, and the config has several; choose one"
        if len(sizes := {x.accumulation * x.batch_size * x.world for x in every}) > 1:
            return (
                f"`tune` keeps the global batch, and the config has {len(sizes)}; give one "
                "`batch_size`, or an `optimizer_batch_size` that each of them divides"
            )
        return None

    def families(self, named: Values) -> list[Values]:
        """The weights stay in fp32: a gradient does not show the updates that 16 bits lose."""
        if named:
            return [named]
        if self._device == "cpu":
            narrow = ["amp-bf16"] if host.cpu_computes_in("bf16") else []
        else:
            narrow = ["amp-bf16", "tf32"] if self._has("bf16") else ["amp-fp16"]
        families: list[Values] = [{"precision": x} for x in (*narrow, self._own.precision)]
        mostly_linear = self._facts.get("linear_flops", 1) > self._facts.get("flops", 0) / 2
        if self._device != "cpu" and self._has("fp8") and mostly_linear:
            families.append({"precision": "fp8", "compile": True})  # Eager fp8 is slower than bf16.
        return families

    def _has(self, precision: str) -> bool:
        return not any(lacks_precision(precision, self._device, gpu) for gpu in self._gpus)

    def first_values(self, values: Mapping[str, Sequence[Any]], small: bool) -> list[Values]:
        """Grouping gains only where an update has several batches, so the two start together."""
        own = self._own
        grouped = dict(own) | {"group_by_length": True}
        groups = own.applicable(grouped, self._model).get("group_by_length")
        if not (groups and True in values["group_by_length"]):
            return []
        smaller = [size for size in values["batch_size"] if size < own.batch_size]
        size = smaller[-1] if smaller and own.accumulation * own.world == 1 else own.batch_size
        return [{"group_by_length": True, "batch_size": size}]

    def values_for(self, target: Target, key: str) -> Sequence[Any]:
        """Of the layouts, only the one that `auto` does not give is left to try."""
        if key != "memory_format":
            return super().values_for(target, key)
        if not self._facts.get("channels_last"):
            return []
        precision = cast(TrainingSettings, target.settings).autocast
        usual = best_memory_format(BASELINE, precision, self._device, convnet=True)
        return ["contiguous" if usual == "channels_last" else "channels_last"]

    def max_gain(self, key: str, metrics: Mapping[str, float]) -> float:
        """Workers can only take away the wait for data."""
        if key != "workers" or not (step := metrics.get("step_time")):
            return super().max_gain(key, metrics)
        return step / max(step - metrics.get("data_time", 0), step / 1e3)

    def screening_effort(self, target: Target) -> Values:
        """A process makes at least three updates, and each may take seconds."""
        return {**super().screening_effort(target), "repeats": 1, **self._same_updates()}

    def final_efforts(self) -> Sequence[Values]:
        same = {} if self._effort.steps else self._same_updates()
        return [{**effort, **same} for effort in super().final_efforts()]

    def _same_updates(self) -> Values:
        """Texts differ in length, so a ratio is only sharp where both sides time the same ones."""
        if not (own := self._own).has_texts:
            return {}
        tokens = own.accumulation * own.batch_size * min(own.seq_len or _TOKENS, _TOKENS)
        flops = 6 * self._facts.get("parameters", 1e9) * tokens
        steps = min(max(round(_FLOPS_TIMED[self._device] / flops), 2), _MAX_STEPS)
        return {"steps": steps, "warmup_steps": max(steps // 3, 1)}

    def build_cost(self, target: Target) -> int:
        return int(cast(TrainingSettings, target.settings).compile)


def _splits(per_rank: int, own: int) -> list[int]:
    """Return micro-batches that divide a rank's share of an update, each about twice the last."""
    divisors = [size for size in range(1, per_rank + 1) if per_rank % size == 0]
    steps = (own * 2.0**n for n in range(-per_rank.bit_length(), per_rank.bit_length() + 1))
    return sorted({min(divisors, key=lambda size: max(size / x, x / size)) for x in steps})
