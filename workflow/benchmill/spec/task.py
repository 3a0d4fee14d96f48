"""The interface of a task. A task's class holds its keys, and answers all questions about it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol

from pydantic import Field

from benchmill.spec.calls import CallSize
from benchmill.spec.hashing import digest
from benchmill.spec.metrics import Metric, standard
from benchmill.spec.model import Dataset, ModelInstance, ModelSpec
from benchmill.spec.quantization import Quantization
from benchmill.spec.settings import Effort
from benchmill.spec.values import Count, DeviceKind, Frozen, Gpu, Index, portable


class Contradiction(Exception):
    """A target cannot be measured as it is written, and `key` is at fault."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


Pattern = Literal["neighbors", "all-nodes", "all-pairs", "groups", "spread"]


class Launch(NamedTuple):
    """The processes that work on a target together."""

    ranks: int | Literal["all"] = 1
    nodes: int = 1
    launcher: str = "torchrun"
    gpu_affinity: str = "none"
    pattern: Pattern = "neighbors"

    @property
    def per_node(self) -> int:
        """`all` counts as one until it has been resolved on a machine."""
        return 1 if self.ranks == "all" else self.ranks

    @property
    def world(self) -> int:
        return self.per_node * self.nodes

    @property
    def on_ray(self) -> bool:
        return self.launcher == "ray"

    @property
    def launched(self) -> bool:
        return self.world > 1 or self.on_ray


class Builder(Protocol):
    """Plans the files that a target needs, and returns where they will be."""

    def dataset(self, path: Path, calibration_samples: int) -> Dataset: ...
    def graph(
        self, precision: str, images: Dataset | None, quantization: Quantization = ...
    ) -> Path: ...
    def engines(
        self, graph: Path, precision: str, batch_size: int, buckets: int = 1
    ) -> dict[str, Path]: ...


class Artifacts(NamedTuple):
    images: Dataset | None = None
    data: Path | None = None
    graph: Path | None = None
    engines: Mapping[str, Path] = {}
    data_file: Dataset | None = None


class Display(NamedTuple):
    """How the report and the commands treat a task's rows."""

    title: str = ""
    """The title of its charts. By default, the task's name."""
    section: Literal["hardware", "inference", "training", "generation"] = "hardware"
    noun: str = ""
    """What its best rate is of, for the report's first screen. `{precision}` is filled in."""
    size_title: str = ""
    """What the size of a case counts, unless that is bytes."""
    plateau: tuple[str, str] | None = None
    """A metric that levels off as the size grows, and the key of that size in a case's name."""
    reaches_peak: bool = False
    """It is built to come near the vendor's peak, so the report sets it against that."""
    passes_peak: bool = False
    """Its FLOPs are nominal, and a fast algorithm may beat the peak."""
    marker: str = ""
    """Its Plotly symbol in the roofline."""
    summary_metrics: tuple[str, ...] = ()
    """The metrics that get columns of their own in the table that ends a run."""


class Task(Frozen):
    task: str
    threads: Count | None = None
    """CPU threads. By default, all that the process may use, shared out among its ranks."""
    seed: Annotated[Index, Field(lt=2**32)] = 0
    """Seeds the weights, the inputs and the choice of calibration samples."""

    metrics: ClassVar[dict[str, Metric]] = standard()
    """All that it may report. Any other metric fails the target."""
    display: ClassVar[Display] = Display()
    deployment_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that choose how a workload is run. All of its other keys define the workload."""
    list_keys: ClassVar[tuple[str, ...]] = ()
    """The keys whose list is one value, and not an axis of the matrix."""
    table_keys: ClassVar[tuple[str, ...]] = ()
    """The keys whose value is a mapping, in which each list is an axis of the matrix."""
    unused_errors: ClassVar[dict[str, str]] = {}
    """The keys that are an error where they affect no target, each with its advice."""
    on_host: ClassVar[bool] = False
    """It measures the host, whatever `device` says."""
    search_rules: ClassVar[str | tuple[str, ...]] = ()
    """The `module:Class` of each of its `tasks.search.SearchRules`, if `tune` can search it."""
    deployable: ClassVar[bool] = False
    """Its targets are ways to serve a model's forward pass: `recommend`, `tune` and `export` choose
    among them, and their speed-ups are against plain fp32."""
    ship_part: ClassVar[str] = "ship"
    """The module of a runtime that packs such a target."""
    supported: ClassVar[bool] = True
    has_profile: ClassVar[bool] = False
    """Its run module has `profile(job, gpu, threads)`, which `benchmill profile` calls."""
    memory_predictor: ClassVar[str] = ""
    """The `module:function` that `plan --fit` calls in a worker, if it can predict its memory."""

    # Reading a config.

    @classmethod
    def applicable(cls, values: dict[str, Any], model: ModelSpec | None) -> dict[str, Any]:
        """Drop the keys that cannot affect a point of the matrix. Equal points are one target."""
        unused = cls.model_construct(**values).unused_keys()
        return {key: value for key, value in values.items() if key not in unused}

    def applied(self, model: ModelSpec | None) -> dict[str, Any]:
        """Return the values that can affect its target, defaults included."""
        keys = self.applicable(dict(self), model)
        return {key: value for key, value in portable(self).items() if key in keys}

    def unused_keys(self) -> list[str]:
        return []

    def check(self, model: ModelSpec | None) -> None:
        """Raise `Contradiction` if its values do not fit together."""

    def notes(self) -> list[str]:
        """Return what a user may not expect of it, such as a column that is not obeyed."""
        return []

    def name_parts(self) -> list[str]:
        """Return the readable parts of its target's name. Empty ones are left out."""
        return []

    def effort_for(self, effort: Effort) -> tuple[Effort, dict[str, str]]:
        """Return the effort that applies, and the reason for each key of it that is ignored."""
        return effort, {}

    def smoke_values(self, model: ModelSpec | None) -> dict[str, Any]:
        """Return the values that a smoke run replaces."""
        return {}

    def columns(self) -> dict[str, Any]:
        """Return the settings that have columns of their own in results.csv."""
        names = ("model", "runtime", "precision", "scenario", "batch_size")
        return {name: value for name in names if (value := self.__dict__.get(name))}

    @classmethod
    def workload(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Keep the settings that define the work. Only targets with equal ones are compared."""
        keys = cls.model_fields.keys() - set(cls.deployment_keys)
        return {key: value for key, value in values.items() if key in keys}

    @property
    def workload_key(self) -> str:
        return digest(self.workload(self.model_dump(mode="json")))

    # Planning a run.

    @property
    def launch(self) -> Launch:
        return Launch()

    @property
    def remote(self) -> bool:
        """Whether a server does the work. It then needs no device, and no result is reused."""
        return False

    @property
    def starts_server(self) -> bool:
        """Whether it runs a user's program on all of its GPUs together. No result is reused."""
        return False

    @property
    def obeys_budget(self) -> bool:
        return True

    @property
    def loads_other_gpus(self) -> bool:
        """Whether it must run on one GPU at a time, since two would measure each other."""
        return False

    @property
    def sees_gpus(self) -> bool:
        """Whether a task that runs `on_host` must be given the node's GPUs all the same."""
        return False

    @property
    def order(self) -> int:
        """Below 0 it runs before the other targets, and above 0 after them. Such a target reports
        the machine's state, and so is measured again whenever another one is."""
        return 0

    def resolved(self, device: DeviceKind, gpus: tuple[Gpu, ...], smoke: bool) -> dict[str, Any]:
        """Return the values that depend on the machine."""
        return {}

    def on_nodes(self, count: int, smoke: bool) -> dict[str, Any]:
        """Return the values that change when its `pattern` gives it this many nodes."""
        return {}

    def problem(self) -> str | None:
        """Return what is wrong with it now that it is resolved on a machine."""
        return None

    def skip_reason(
        self, model: ModelSpec | None, device: DeviceKind, gpu: Gpu | None
    ) -> str | None:
        """Return why it cannot exist on a kind of device. `gpu` is None while it is unknown."""
        return None

    def call_size(self) -> CallSize:
        """Describe one timed call, for the estimate of a run's time."""
        return CallSize(self.columns().get("batch_size", 1))

    def memory_needed(self, model: ModelInstance) -> tuple[int, str] | None:
        """Return the least bytes that it takes on its device, and what takes them, if known."""
        return None

    def packages(self) -> list[str]:
        """Return the packages, beside torch and NumPy, whose versions decide reuse."""
        return []

    def programs(self) -> dict[str, str]:
        """Return the programs that it runs, each with the system package that has it."""
        return {}

    def code(self) -> list[object]:
        """Return the classes and objects whose packages' source decides reuse."""
        return [type(self)]

    def instance(self, model: ModelSpec, smoke: bool) -> ModelInstance:
        return ModelInstance(spec=model, seed=self.seed, shallow=smoke)

    def artifacts(self, builder: Builder, smoke: bool, skipped: bool) -> Artifacts:
        return Artifacts()

    # Measuring.

    @property
    def driver(self) -> str:
        """Name the module of `runner.drivers` that times it."""
        return "sweep"

    @property
    def can_pause(self) -> bool:
        """Whether one process does all the work, and may be stopped between two calls."""
        return self.driver in ("sweep", "workload") and not self.launch.launched

    @property
    def run_module(self) -> str:
        """Name the module with its measuring code, which alone may import torch."""
        return f"{type(self).__module__.rpartition('.')[0]}.run"

    # Reading its rows.

    def failure(self, values: Mapping[str, float], reason: str) -> str | None:
        """Return why these metrics of all repeats fail it. `reason` is one that a repeat noted."""
        return None

    @classmethod
    def judged_metrics(cls, scenario: str) -> tuple[str, ...]:
        """Return the metrics that each get a verdict, the headline first, if one is not enough."""
        return ()

    @classmethod
    def chosen_size(cls, params: Mapping[str, Any]) -> str | None:
        """Return the key of a case's name whose values benchmill chose, to suit the device."""
        return None

    @classmethod
    def peak_metric(cls, params: Mapping[str, Any]) -> str | None:
        """Return `flops` or `bandwidth`, if the vendor's peak of that applies to its rows."""
        return None

    @classmethod
    def intensity(cls, case: Mapping[str, str], precision: str, flops: float) -> float | None:
        """Return a case's FLOPs for each byte that it moves. `flops` are those of one call."""
        return None
