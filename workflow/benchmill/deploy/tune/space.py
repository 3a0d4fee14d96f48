"""The deployments that may be tried: where a search starts, and each one's neighbours."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, Literal

from benchmill.config import ConfigError
from benchmill.config.matrix import BENCHMARK_KEYS
from benchmill.config.quick import suited_precisions
from benchmill.config.spelling import spelled
from benchmill.machine.fingerprint import Machine
from benchmill.plan.devices import device_of
from benchmill.runtimes.defaults import best_memory_format
from benchmill.runtimes.registry import RUNTIMES
from benchmill.spec.hashing import digest
from benchmill.spec.target import Suite, Target
from benchmill.spec.task import Contradiction, Task
from benchmill.table.measurements import list_text

Goal = Literal["latency", "throughput"]

BENCHMARK = "tune"
# The precisions that can be repaired, with the output errors past which they are `invalid`.
QUANTIZED_LIMITS = {"int8": 0.15, "fp8": 0.25}
# The most that changing each key is expected to gain. It decides what is a clear loser.
MAX_GAIN = {
    "cuda_graph": 4.0,
    "batch_size": 1.3,
    "threads": 1.1,
    "streams": 1.2,
    "memory_format": 1.2,
    "compile": 1.5,
    "quantization": 1.1,
}
_SEARCHED = (*MAX_GAIN, "runtime", "precision", "calibrator", "float_layers", "optimization")
_RECIPES = ({"quantization": "dynamic"}, {"calibrator": "percentile"})
_FIRST_BATCH = {"cpu": 4, "cuda": 32}
_GPU_STREAMS = (1, 2, 4)
_LARGEST_BATCH = {"cpu": 128, "cuda": 2048}


class Build(IntEnum):
    """What has to be built before a target can be measured, in the order in which it is tried."""

    NOTHING = 0
    GRAPH = 1
    ENGINE = 2
    WIDE_ENGINE = 3


def build_of(target: Target) -> Build:
    takes = RUNTIMES[value_of(target, "runtime")].takes
    if takes == "engine":
        wide = value_of(target, "precision") in ("fp32", "tf32", "bf16")
        return Build.WIDE_ENGINE if wide else Build.ENGINE
    return Build.GRAPH if takes == "graph" or value_of(target, "compile") else Build.NOTHING


def goal_of(suite: Suite) -> Goal:
    offline = any(
        target.settings.columns().get("scenario") == "offline" for target in suite.targets
    )
    return "throughput" if offline else "latency"


def inference_targets(suite: Suite) -> list[Target]:
    """Return the targets to start from, and refuse a config that is not about one workload."""
    targets = [t for t in suite.selected if t.settings.display.section == "inference"]
    if not targets:
        raise ConfigError("the config has no inference benchmark, so there is nothing to tune")
    if targets[0].smoke or suite.fleet:
        raise ConfigError("`tune` cannot search with `smoke` or `fleet`; unset it")
    workloads = {digest(_workload(target)): target.name for target in reversed(targets)}
    if len(workloads) > 1:
        raise ConfigError(
            f"`tune` searches one model at one size, and the config has {len(workloads)}; choose "
            f"one with --set only=PATTERN. They include {list_text(workloads.values())}"
        )
    return targets


def _workload(target: Target) -> list[object]:
    settings = target.settings
    how = set(settings.deployment_keys) - {"data_dir", "seed"}
    return [settings.model_dump(mode="json", exclude=how), target.placement.device]


def value_of(target: Target, key: str) -> Any:
    return dict(target.settings)[key]


class Space:
    """A key that the config names keeps to the config's values. All others are searched."""

    def __init__(
        self, suite: Suite, goal: Goal, machine: Machine, facts: Mapping[str, Any]
    ) -> None:
        """`facts` are those of the built model."""
        self._given = inference_targets(suite)
        first = self._given[0]
        self._device = device = device_of(first, machine.gpus)
        self._gpu = next(iter(machine.gpus.usable), None)
        is_onnx = bool(first.model and first.model.family == "onnx")
        self._suited = suited_precisions(machine, device, is_onnx)
        self._has_layouts = bool(facts.get("channels_last"))
        self._scenario = "offline" if goal == "throughput" else "online"
        self._named = _named_keys(suite.config).intersection(_SEARCHED)
        if goal == "latency" or goal_of(suite) == "latency":
            self._named -= {"batch_size", "streams"}
        batches = [2**n for n in range(_LARGEST_BATCH[device].bit_length())]
        fewer_threads = [machine.cpus >> n for n in range(1, machine.cpus.bit_length())]
        equal_shares = [n for n in range(1, machine.cpus + 1) if machine.cpus % n == 0]
        has_convolutions = facts["convolution_flops"] > facts["flops"] / 2 or any(
            len(shape) > 3 for shape in facts["input_shapes"]
        )
        # `cuda_graph` is left at `auto`, which captures whatever can be captured.
        self._values: dict[str, Sequence[Any]] = {
            "batch_size": batches,
            "threads": [None, *(fewer_threads if device == "cpu" else [])],
            "streams": equal_shares if device == "cpu" else _GPU_STREAMS,
            "compile": [False, True] if shutil.which("g++") or shutil.which("clang++") else [],
            "quantization": [] if has_convolutions else ["static", "dynamic"],
        }
        for key in self._named:
            self._values[key] = list(dict.fromkeys(value_of(t, key) for t in self._given))
        for key in ("batch_size", "streams"):
            self._values[key] = sorted(self._values[key])
        if threads := self._values.get("threads"):  # None is all of them.
            self._values["threads"] = sorted(threads, key=lambda count: -(count or 2**20))

    def starts(self, small: bool) -> list[Target]:
        """Return one candidate for each runtime and precision, at the least batch if `small`."""
        batches = self._values["batch_size"]
        usual = [batch for batch in batches if batch <= _FIRST_BATCH[self._device]]
        first = {"batch_size": usual[-1] if usual and not small else batches[0]}
        first |= {"threads": self._values["threads"][0]}
        starts: dict[tuple[str, str], Target] = {}
        # A config may leave out those first values for some runtime, which then starts as it is.
        for changes in (first, {"batch_size": batches[0]}, {}):
            for given in self._given:
                for runtime, precision in self._pairs(given):
                    start = self.changed(given, runtime=runtime, precision=precision, **changes)
                    if start and (runtime, precision) not in starts:
                        starts[runtime, precision] = start
        return list(starts.values())

    def baseline(self, like: Target) -> Target:
        """Return plain fp32 with a candidate's batch, threads and streams, and the user's keys.

        It is on PyTorch, if that can run the model.
        """
        plain = {key: value_of(like, key) for key in ("batch_size", "threads", "streams")}
        plain |= {"precision": "fp32", "compile": False}
        for runtime in ("pytorch", "onnxruntime"):
            # Only a target of that runtime has kept the user's values of the runtime's own keys.
            given = next((t for t in self._given if value_of(t, "runtime") == runtime), like)
            if found := self._make(given, plain | {"runtime": runtime}):
                return found
        raise ConfigError("the model cannot run in fp32 on this device")

    def neighbours(self, target: Target) -> Iterator[tuple[str, Target]]:
        """Yield the candidates that differ in one key, with that key. A count moves by steps."""
        for key in (*MAX_GAIN, "optimization"):
            values, own = self._values_for(target, key), value_of(target, key)
            if key in ("batch_size", "threads", "streams") and own in values:
                place, reach = values.index(own), 2 if key == "batch_size" else 1
                # On many cores, a stream for each is often the best, and is many steps away.
                most = values[-1:] if key == "streams" and place == 0 else []
                values = [*values[place + 1 : place + 1 + reach], *values[:place][-1:]]
                values += [count for count in most if count not in values]
            for value in values:
                if (other := self.changed(target, **{key: value})) and other.name != target.name:
                    yield key, other

    def recipes(self, target: Target) -> list[Target]:
        """Return the other ways to make a candidate's int8, which may be more accurate."""
        keys = self._named & {"quantization", "calibrator", "float_layers"}
        named = [{key: value} for key in sorted(keys) for value in self._values[key]]
        others = (self.changed(target, **recipe) for recipe in (*_RECIPES, *named))
        return [other for other in others if other and other.name != target.name]

    def smaller(self, target: Target) -> Target | None:
        """Return a candidate at the next batch size down."""
        below = [n for n in self._values["batch_size"] if n < value_of(target, "batch_size")]
        return self.changed(target, batch_size=below[-1]) if below else None

    def changed(self, target: Target, **changes: Any) -> Target | None:
        """Return the candidate with these values, or None if the space has no such one."""
        other = self._make(target, changes)
        return other if other and self.holds(other) else None

    def holds(self, target: Target) -> bool:
        """Tell whether it has the named values of some given target, as far as they apply to it."""
        named = ({key: value_of(given, key) for key in self._named} for given in self._given)
        own = self._settings(target, {})
        return any(self._settings(target, values) == own for values in named)

    def _values_for(self, target: Target, key: str) -> Sequence[Any]:
        """A search starts at `auto`, so only the layout that this does not give is left to try."""
        if key != "memory_format" or key in self._named:
            return self._values.get(key, [])
        runtime, precision = value_of(target, "runtime"), value_of(target, "precision")
        if not self._has_layouts or (self._device == "cpu" and RUNTIMES[runtime].takes != "module"):
            return []
        usual = best_memory_format(runtime, precision, self._device, convnet=True)
        return ["contiguous" if usual == "channels_last" else "channels_last"]

    def _pairs(self, given: Target) -> Iterator[tuple[str, str]]:
        for runtime in [value_of(given, "runtime")] if "runtime" in self._named else self._suited:
            own = [value_of(given, "precision")]
            for precision in own if "precision" in self._named else self._suited.get(runtime, own):
                yield runtime, precision

    def _settings(self, target: Target, changes: Mapping[str, Any]) -> Task:
        kind = type(target.settings)
        values = dict(target.settings) | {"scenario": self._scenario} | dict(changes)
        return kind(**kind.applicable(values, target.model))

    def _make(self, target: Target, changes: Mapping[str, Any]) -> Target | None:
        settings, model = self._settings(target, changes), target.model
        try:
            settings.check(model)
        except Contradiction:  # Such as a batch size that a graph does not allow.
            return None
        if settings.skip_reason(model, self._device, self._gpu):
            return None
        update = {"benchmark": BENCHMARK, "settings": settings, "variant": {}}
        return target.model_copy(update=update).named()


def _named_keys(config: Mapping[str, Any]) -> set[str]:
    tables = [config.get("defaults") or {}]
    for benchmark in config["benchmarks"].values():
        tables += benchmark if isinstance(benchmark, list) else [benchmark]
    return {spelled(key, BENCHMARK_KEYS) or key for table in tables for key in table}
