"""What `benchmill tune` tries for inference."""

import shutil
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from benchmill.machine.fingerprint import Machine
from benchmill.runtimes.registry import (
    BASELINE,
    ONNX_BASELINE,
    RUNTIMES,
    best_memory_format,
    suited_precisions,
)
from benchmill.spec.quantization import EIGHT_BIT
from benchmill.spec.target import Target
from benchmill.spec.values import DeviceKind
from benchmill.tasks.inference.spec import LIMITS
from benchmill.tasks.search import CAPACITY, SearchKey, SearchRules, Values
from benchmill.timing.rate_search import search_seconds

_FIRST_BATCH = {"cpu": 4, "cuda": 32}
_LARGEST_BATCH = {"cpu": 128, "cuda": 2048}
_GPU_STREAMS = (1, 2, 4)
# Texts at their own lengths are short, and so need larger batches.
_TEXT_BATCH_FACTOR = 4
_FEW_CORES = 4
_DELAY_SHARES = (0, 0.05, 0.2)
_BATCHED = ("throughput", CAPACITY)
_SCREENING_QUERIES = 150
# What one process typically takes before its first trial, apart from loading the model.
_OPENING_SECONDS = 6.0


class InferenceSearch(SearchRules):
    goals: ClassVar[dict[str, Values]] = {
        "latency": {"scenario": "online"},
        "throughput": {"scenario": "offline"},
        CAPACITY: {"scenario": "server", "boundary": "raw"},
    }
    bound_keys: ClassVar[Mapping[str, str]] = {"latency": "max_latency"}
    family_keys, size_key, layers_key = ("runtime", "precision"), "batch_size", "float_layers"
    halves = ({"scored_half": "first"}, {"scored_half": "second"})
    uncalibrated: ClassVar[Values] = {"quantization": "dynamic"}
    recipes = (uncalibrated, {"calibrator": "percentile"})

    def __init__(self, like: Target, device: DeviceKind, machine: Machine, facts: Values) -> None:
        self._device, self._has_layouts = device, facts.get("channels_last")
        texts = dict(like.settings)["seq_len"] is None and like.instance.texts is not None
        self._first_batch = _FIRST_BATCH[device] * (_TEXT_BATCH_FACTOR if texts else 1)
        self._spreads = texts and device == "cpu" and machine.cpus <= _FEW_CORES
        self._suited = suited_precisions(machine, device, like.instance.spec.family == "onnx")
        on_cpu, cpus = device == "cpu", machine.cpus
        batches = [2**n for n in range(_LARGEST_BATCH[device].bit_length())]
        threads = [None, *(cpus >> n for n in range(1, cpus.bit_length()) if on_cpu)]
        streams = [n for n in range(1, cpus + 1) if cpus % n == 0] if on_cpu else _GPU_STREAMS
        has_compiler = shutil.which("g++") or shutil.which("clang++")
        has_convolutions = facts["convolution_flops"] > facts["flops"] / 2 or any(
            len(shape) > 3 for shape in facts["input_shapes"]
        )
        # Where one request keeps a core busy, a batch only makes each wait for the others.
        self.capacity_jumps = [{"batch_size": 1}] * on_cpu
        self.keys = {
            "cuda_graph": SearchKey(4.0),  # `auto` captures whatever can be captured.
            "batch_size": SearchKey(1.3, batches, int, reach=2, goal=_BATCHED),
            "threads": SearchKey(1.1, threads, lambda count: -(count or 2**20)),  # None is all.
            # On many cores, a stream for each is often the best, and is many steps away.
            "streams": SearchKey(1.2, streams, int, jumps=True, goal=_BATCHED),
            # A busy CPU fills its batches unasked, and gains little from a larger one when idle.
            "max_delay": SearchKey(1.05 if on_cpu else 1.3, order=float, goal=CAPACITY),
            "buckets": SearchKey(1.2, [] if on_cpu else [None, 8]),
            "memory_format": SearchKey(1.2),
            "compile": SearchKey(1.5, [False, True] if has_compiler else []),
            "quantization": SearchKey(1.1, [] if has_convolutions else ["static", "dynamic"]),
            "optimization": SearchKey(1.1),
        }

    @staticmethod
    def bounds_problem(like: Target, bounds: Values) -> str | None:
        spec, keys = like.instance.spec, dict(like.settings)
        if bounds["top1_loss"] is None:
            return None
        if spec.random_weights:
            return f"--max-top1-loss needs trained weights, and {spec.name} has none"
        has_data = keys["data_dir"] or keys["data_file"]
        return None if has_data else "--max-top1-loss needs labelled samples; give them with --data"

    def families(self, named: Values) -> list[Values]:
        """A runtime that cannot be shipped is searched only if the config names it."""
        shipping = [name for name in self._suited if RUNTIMES[name].has("ship")]
        own = [named["precision"]] if "precision" in named else []
        return [
            {"runtime": runtime, "precision": precision}
            for runtime in ([named["runtime"]] if "runtime" in named else shipping)
            for precision in own or self._suited.get(runtime, ["fp32"])
        ]

    def first_values(self, values: Mapping[str, Sequence[Any]], small: bool) -> list[Values]:
        batches = values["batch_size"]
        usual = [batch for batch in batches if batch <= self._first_batch]
        first = usual[-1] if usual and not small else batches[0]
        start = {"batch_size": first, "threads": values["threads"][0]}
        # Short texts use several cores poorly, so each of a few cores starts with a stream.
        spread = [start | {"streams": values["streams"][-1]}] * (self._spreads and not small)
        return [*spread, start, {"batch_size": batches[0]}]

    def baselines(self, like: Target, given: Sequence[Target]) -> list[tuple[Target, Values]]:
        """It is plain fp32, with a candidate's batch, threads and streams, and the user's keys."""
        plain = like.settings.model_dump(include={"batch_size", "threads", "streams"})
        plain |= {"precision": "fp32", "compile": False}
        # Only a target of that runtime has kept the user's values of the runtime's own keys.
        own = {target.settings.columns()["runtime"]: target for target in reversed(given)}
        return [(own.get(x, like), plain | {"runtime": x}) for x in (BASELINE, ONNX_BASELINE)]

    def values_for(self, target: Target, key: str) -> Sequence[Any]:
        """A search starts at the layout `auto`, so only the other one is left to try."""
        if key == "max_delay":
            bound = dict(target.settings)["max_latency"] or 0
            return [round(share * bound, 3) for share in _DELAY_SHARES]
        if key != "memory_format":
            return super().values_for(target, key)
        runtime, precision = (target.settings.columns()[name] for name in self.family_keys)
        if not self._has_layouts or (self._device == "cpu" and RUNTIMES[runtime].takes != "module"):
            return []
        usual = best_memory_format(runtime, precision, self._device, convnet=True)
        return ["contiguous" if usual == "channels_last" else "channels_last"]

    def screening_effort(self, target: Target) -> Values:
        """Short trials cannot vouch for a p99, but do rank the candidates."""
        brief = {"repeats": 1, "steps": _SCREENING_QUERIES}
        serves = target.settings.columns()["scenario"] == "server"
        return {**super().screening_effort(target), **(brief if serves else {})}

    def largest_size(self, target: Target, metrics: Mapping[str, float]) -> float:
        """No more requests are waiting than arrive within the bound, so no larger batch fills."""
        if (keys := dict(target.settings))["scenario"] != "server":
            return super().largest_size(target, metrics)
        return metrics["throughput"] * keys["max_latency"] / 1000 / keys["streams"]

    def repeat_seconds(self, target: Target, metrics: Mapping[str, float]) -> float | None:
        keys, rate = dict(target.settings), metrics.get("throughput")
        if keys["scenario"] != "server" or not rate:
            return None
        bound, pipeline = keys["max_latency"] / 1000, keys["boundary"] == "raw"
        trials = search_seconds(rate, bound, target.effort, pipeline)
        return _OPENING_SECONDS + metrics.get("load_time", 0) + trials

    def build_cost(self, target: Target) -> int:
        keys = dict(target.settings)
        if (takes := RUNTIMES[keys["runtime"]].takes) == "engine":
            return 3 if keys["precision"] in ("fp32", "tf32", "bf16") else 2
        return int(takes == "graph" or keys["compile"])

    def error_limit(self, target: Target) -> float | None:
        precision = target.settings.columns()["precision"]
        return LIMITS[precision] if precision in EIGHT_BIT else None
