"""What `benchmill tune` tries for a language model in this process."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, get_args

from benchmill.machine.fingerprint import Machine
from benchmill.runtimes.registry import BASELINE, RUNTIMES
from benchmill.spec.quantization import WeightRecipe
from benchmill.spec.target import Target
from benchmill.spec.values import DeviceKind
from benchmill.tasks.generation.in_process import LIMITS, QUANTIZED
from benchmill.tasks.search import SearchKey, SearchRules, Values

# A search starts at the most accurate, which is the likeliest to fit, and steps to faster ones.
_RECIPES = get_args(WeightRecipe)[::-1]
_PRECISIONS = {"cpu": QUANTIZED, "cuda": ("fp16", "bf16", *QUANTIZED)}


class RecipeSearch(SearchRules):
    goals: ClassVar[dict[str, Values]] = {"throughput": {}, "latency": {}}
    family_keys, error_metric = ("runtime", "precision"), "kl_divergence"
    halves = ({"scored_half": "first"}, {"scored_half": "second"})
    recipes = ({"block_size": 16},)

    def __init__(self, like: Target, device: DeviceKind, machine: Machine, facts: Values) -> None:
        self._device, cpus = device, machine.cpus
        self._runtime = _shipping(like) or BASELINE
        threads = [None, *(cpus >> n for n in range(1, cpus.bit_length()) if device == "cpu")]
        self.keys = {
            "recipe": SearchKey(1.2, _RECIPES, _RECIPES.index, jumps=True),
            "block_size": SearchKey(1.1, [32, 64, 128], int),
            # Decoding waits for memory, so many cores may be no faster than half of them.
            "threads": SearchKey(1.05, threads if cpus > 2 else [], lambda n: -(n or 2**20)),
        }

    @staticmethod
    def covers(like: Target) -> bool:
        return not like.instance.spec.endpoint

    @staticmethod
    def bounds_problem(like: Target, bounds: Values) -> str | None:
        runtime = _shipping(like)
        problem = RUNTIMES[runtime].generation_problem() if runtime else None
        return problem and f"{like.instance.spec.name} would ship on {runtime}, but {problem}"

    def families(self, named: Values) -> list[Values]:
        """A runtime that cannot be shipped is searched only if the config names it."""
        precisions = [named["precision"]] if "precision" in named else _PRECISIONS[self._device]
        runtime = named.get("runtime", self._runtime)
        return [{"runtime": runtime, "precision": precision} for precision in precisions]

    def first_values(self, values: Mapping[str, Sequence[Any]], small: bool) -> list[Values]:
        return [{"recipe": values["recipe"][0]}]

    def baselines(self, like: Target, given: Sequence[Target]) -> list[tuple[Target, Values]]:
        """It is fp32 on the same runtime, so that the speed-up is that of the precision alone."""
        return [(like, {"precision": "fp32", "compile": False})]

    def build_cost(self, target: Target) -> int:
        keys: dict[str, Any] = dict(target.settings)
        return int(RUNTIMES[keys["runtime"]].builds_generator or keys["compile"])

    def error_limit(self, target: Target) -> float | None:
        precision = target.settings.columns()["precision"]
        return LIMITS[precision] if precision in QUANTIZED else None

    def screening_effort(self, target: Target) -> Values:
        """A call takes hundreds of steps, so a few calls are enough."""
        return {"repeats": 2, "steps": 2, "warmup_steps": 1}

    def final_efforts(self) -> Sequence[Values]:
        return [{"repeats": repeats, "steps": 2, "warmup_steps": 1} for repeats in (5, 4, 3)]


def _shipping(like: Target) -> str | None:
    """Name the runtime that could ship the model. Only pretrained weights can be built."""
    able = (name for name, runtime in RUNTIMES.usable.items() if runtime.has("ship_generator"))
    return next(able, None) if like.instance.spec.weights == "pretrained" else None
