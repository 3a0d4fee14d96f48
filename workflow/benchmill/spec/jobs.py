"""What a worker is told to do. A job's JSON file is all that it needs."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, TypeAdapter

from benchmill.spec.model import Dataset, ModelInstance
from benchmill.spec.quantization import Quantization
from benchmill.spec.secrets import Environment
from benchmill.spec.target import Target
from benchmill.spec.values import DeviceKind, Frozen, Gpu

JOB_FILE = "job.json"
GRAPH_FILE = "model.onnx"
FUSED_FILE = "model.fused.onnx"
WEIGHTS_FILE = "model.onnx.data"
ENGINE_FILE = "model.engine"
BUILD_FILE = "build.json"
FACTS_FILE = "facts.json"
# The name of the Slurm step that runs a target's ranks.
RANKS_STEP = "benchmill-ranks"
# The most times that a process keeps. It bounds samples.json for short calls and long burn-ins.
MAX_KEPT = 50_000
HANG_SECONDS = 600.0
# With this flag, a job's script exits with 0 even if the job fails.
KEEP_GOING = "--keep-going"


class Snapshot(Frozen):
    """A user's file or folder, as it was when the run was planned."""

    path: Path
    by_content: bool
    key: str
    """The hash that cache keys include: of its content, or else of its files' sizes and times."""
    stamp: str
    """A cheap hash that changes with any write."""
    newest_ns: int
    is_record: bool = False
    """The file lists what the model's code has read, and stands for the files in that list."""


class StoredModel(Frozen):
    """A model, and the cache folder that keeps its weights and reference outputs."""

    instance: ModelInstance
    folder: Path
    sources: tuple[Snapshot, ...] = ()
    """The user's files that the model is made from, and the data that this job feeds it."""
    batch: int = 2
    """The batch size that was asked for. A model that may not take every size is built at it."""
    env: Environment = Field(default_factory=dict)
    """The target's `env`, which every job that builds the model runs with."""
    weightless: bool = False
    """Only its shapes count, so no weights are saved, and each load builds it anew."""


class GpuPool(Frozen):
    """Like GPUs, of which a job takes one that is free."""

    gpus: tuple[Gpu, ...]
    failures: Path
    """A folder with a file for each GPU that has failed in this run."""
    home: str = ""
    """The UUID of the GPU that has the workload's other results. The job waits for that one."""
    reserved: tuple[str, ...] = ()
    """The homes of all workloads, which a job without one takes last."""


class _Job(Frozen):
    folder: Path
    timeout: float | None = None
    hang_timeout: float | None = None
    """For a build, that of the most patient target that needs it."""
    download: Path | None = None
    """On a cluster, the file that shows that the login node has fetched the model."""
    pool: GpuPool | None = None
    """Without one, a job that times anything has the whole machine."""

    products: ClassVar[tuple[str, ...]]
    """What it leaves in its folder. The first appears last, and is what other jobs wait for."""

    @property
    def scratch(self) -> Path:
        """Files that the job's processes pass each other. Removed when the job ends."""
        return self.folder / ".scratch"


class FetchJob(_Job):
    kind: Literal["fetch"] = "fetch"
    model: StoredModel

    products = (FACTS_FILE,)


class ExportJob(_Job):
    kind: Literal["export"] = "export"
    model: StoredModel
    precision: str
    runtime: str = ""
    """The runtime whose own `build` makes the graph, if PyTorch's exporter does not."""
    device: DeviceKind = "cpu"
    """The kind of device that such a runtime builds it for."""
    quantization: Quantization = Quantization()
    """How such a runtime quantizes the weights."""

    products = (GRAPH_FILE, FUSED_FILE, WEIGHTS_FILE)


class QuantizeJob(_Job):
    kind: Literal["quantize"] = "quantize"
    model: StoredModel
    graph: Path
    recipe: str
    """`cpu`, `cpu-7bit` where 8 bits would saturate, `gpu` or `gpu-fp8`."""
    images: Dataset | None = None
    data_file: Dataset | None = None
    quantization: Quantization = Quantization()

    products = (GRAPH_FILE, FUSED_FILE, WEIGHTS_FILE)

    @property
    def dataset(self) -> Dataset | None:
        return self.images or self.data_file


class EngineJob(_Job):
    kind: Literal["engine"] = "engine"
    runtime: str = "tensorrt"
    """The runtime whose `build` makes it."""
    graph: Path
    batch_size: int
    tf32: bool
    gpu: str
    """The model of GPU to build on."""
    timing_cache: Path
    sized_by: StoredModel | None = None
    """Where one graph serves all sequence lengths, the model whose length the engine is for."""
    buckets: int = 1
    """The most lengths that it is built for, among those of that model's texts."""

    products = (ENGINE_FILE, BUILD_FILE)


BuildJob = FetchJob | ExportJob | QuantizeJob | EngineJob


class MeasureJob(_Job):
    kind: Literal["measure"] = "measure"
    target: Target
    device: DeviceKind
    stored: StoredModel | None = None
    """None for a task that runs no model."""
    images: Dataset | None = None
    data_file: Dataset | None = None
    data: Path | None = None
    """The folder of the training data."""
    graph: Path | None = None
    engines: dict[str, Path] = Field(default_factory=dict)
    """One for each model of GPU."""
    builds: tuple[Annotated[BuildJob, Field(discriminator="kind")], ...] = ()
    """The jobs that make its graph and engines, in order, so that they can be made again."""
    monitor_interval: float | None = 1.0
    software: dict[str, str] = Field(default_factory=dict)
    """The versions in its reuse key, which the measuring process must really load."""
    skip: str | None = None
    """Why the target cannot exist on this device."""
    queued: bool = False
    """It is planned for a scheduler, which gives it its nodes."""
    planned_cpu: str = ""
    """The CPU that it was planned for, if its scheduler may give it any node, even a shared one."""
    nodes: tuple[str, ...] = ()
    """In a fleet, the nodes that it must run on."""
    gpu_models: tuple[str, ...] = ()
    """Where a scheduler chooses the node, the GPUs that the job was planned for."""
    workload: str = ""
    """With `gpus: any`, it names the jobs that stay on one GPU with this one."""
    group: str = ""
    """It names the jobs that this one takes turns with."""
    baseline: "MeasureJob | None" = None
    """The job that it is paired with, which runs beside it even if that has its result already."""
    profiles: bool = False
    """Its ranks profile the target, and time nothing."""

    products = ("result.csv",)

    @property
    def owns_nodes(self) -> bool:
        """Whether its scheduler is sure to keep all other jobs off its nodes."""
        return self.queued and not self.planned_cpu

    @property
    def dataset(self) -> Dataset | None:
        """The real data that an inference target is fed."""
        return self.images or self.data_file

    @property
    def node_count(self) -> int:
        return node_count(self.target)

    @property
    def alternates(self) -> bool:
        """Whether its timed calls can be cut into blocks, with pauses between them."""
        effort = self.target.effort
        unbroken = effort.duration or effort.time_limit or effort.warmup_steps == 0
        alone = self.device == "cpu" or self.target.gpus == 1
        all_kept = (effort.steps or 0) <= MAX_KEPT
        return self.target.settings.can_pause and alone and all_kept and not unbroken

    @property
    def model(self) -> StoredModel:
        assert self.stored is not None
        return self.stored

    @property
    def checkpoints(self) -> Path:
        """What a killed run goes on from."""
        return self.folder / "checkpoints"


Job = BuildJob | MeasureJob


def node_count(target: Target) -> int:
    """How many nodes Slurm must give a target. A Ray cluster brings its own."""
    return 1 if target.placement.ray_address else target.settings.launch.nodes


def patience(job: MeasureJob) -> float:
    """Seconds that a process waits for the others: little enough to name a hung one in time."""
    return job.target.effort.hang_timeout or min(HANG_SECONDS, (job.timeout or math.inf) / 2)


def units(jobs: Iterable[MeasureJob]) -> list[list[MeasureJob]]:
    """Put the members of each group together. Any other job is a unit of its own."""
    together: dict[object, list[MeasureJob]] = {}
    for job in jobs:
        together.setdefault(job.group or job.folder, []).append(job)
    return list(together.values())


def needs(job: Job) -> list[Path]:
    """The files that other jobs make for this one."""
    engines = job.engines.values() if isinstance(job, MeasureJob) else ()
    return [path for path in (job.download, getattr(job, "graph", None), *engines) if path]


def model_of(job: Job) -> StoredModel | None:
    """Return the model that a job loads, if it loads one."""
    return job.stored if isinstance(job, MeasureJob) else getattr(job, "model", None)


def read_job(path: Path) -> Job:
    adapter: TypeAdapter[Job] = TypeAdapter(Annotated[Job, Field(discriminator="kind")])
    return adapter.validate_json(path.read_bytes())
