"""Turn targets into jobs. A job's folder is named by a hash of all that decides its output.

So a file that exists is up to date, and any change that matters leads to a new folder. What a
model's own code reads enters the hash through `machine.reads`.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, TypeVar
from uuid import uuid4

from benchmill.machine.fingerprint import Machine, code_digest, content_digest
from benchmill.machine.gpus import Gpu
from benchmill.machine.reads import current_folder
from benchmill.machine.sources import recorded, snapshot
from benchmill.machine.variables import speed_variables
from benchmill.models.catalog import FAMILIES, processor_file
from benchmill.models.classes import config_files
from benchmill.models.tokenizer_source import tokenizer_files, tokenizer_source
from benchmill.planning.devices import device_of, memory_shortage, resolved_on
from benchmill.runtimes.registry import RUNTIMES
from benchmill.spec.hashing import digest, slug
from benchmill.spec.jobs import (
    ENGINE_FILE,
    FACTS_FILE,
    GRAPH_FILE,
    BuildJob,
    EngineJob,
    ExportJob,
    FetchJob,
    Job,
    MeasureJob,
    QuantizeJob,
    StoredModel,
    model_of,
    needs,
)
from benchmill.spec.model import Dataset, ModelInstance
from benchmill.spec.quantization import Quantization
from benchmill.spec.registry import plugin_source
from benchmill.spec.target import Suite, Target
from benchmill.spec.values import DeviceKind, portable

Placing = Literal["here", "any node", "named nodes"]
Build = TypeVar("Build", bound=BuildJob)

# The code that decides what is measured. Formulas, tables of peaks and readers of results are
# left out, since rows are computed again from the saved samples whenever those change.
_MEASURING_CODE = (
    "data", "graphs", "machine", "models", "results/samples.py", "runner", "runtimes", "spec",
    "tasks", "timing",
)  # fmt: skip
_NOT_MEASURING = ("machine/slurm.py", "spec/metrics.py")
# A short `timeout` is meant for measuring, and should not cut off an export or an engine.
_MIN_BUILD_TIMEOUT = 900.0
_SMOKE_IMAGES = 4


class JobMaker:
    def __init__(self, suite: Suite, machine: Machine, placing: Placing = "here") -> None:
        self._suite, self._machine, self._placing = suite, machine, placing
        self._results = suite.results.absolute()
        self._targets = suite.folder.absolute() / "targets"
        self._snapshot = cache(snapshot)
        self._current_folder = cache(current_folder)
        self._inherited = speed_variables()
        self._stored: dict[tuple[str, str, int, str], StoredModel] = {}
        self.builds: dict[Path, BuildJob] = {}
        """By folder."""
        self.builders: dict[Path, set[str]] = {}
        """The nodes that have the GPU and the driver that each engine is for."""

    def measure(self, target: Target, machines: Sequence[Machine] = ()) -> MeasureJob:
        """In a fleet, `machines` are the node or the nodes that it runs on."""
        if machines:
            self._machine = min(machines, key=lambda machine: len(machine.gpus.usable))
        target = resolved_on(target, self._machine.gpus)
        settings, device = target.settings, device_of(target, self._machine.gpus)
        gpus = self._gpus(target) if device == "cuda" else []
        model = self._model(target) if target.model else None
        skips = (settings.skip_reason(target.model, device, gpu) for gpu in (*gpus, None))
        skip = next(filter(None, skips), None) or memory_shortage(target, self._machine)
        builder = _TargetBuilder(self, target, device, model, gpus)
        made = settings.artifacts(builder, target.smoke, bool(skip))
        data, graph, engines = made.data, made.graph, made.engines
        dataset = made.images or made.data_file
        packages = ["torch", "numpy", *settings.packages()]
        if device == "cuda":
            packages += ["cudnn", "cublas", *(["nccl"] if settings.launch.launched else [])]
        where = self._machine.identity("cuda" if target.sees_gpus else device)
        if self._placing == "any node":
            where = self._machine.kind(device)
        elif machines:
            where = [machine.identity(device) for machine in machines]
        software = self._machine.versions(packages, target.placement.env.get("PYTHONPATH", ""))
        key = [
            data and self._listing(data),
            target.name,
            portable(settings),
            target.smoke,
            target.effort.model_dump(exclude={"timeout", "hang_timeout"}),
            target.placement.model_dump(
                exclude={"device", "gpus"} if device == "cpu" else {"device"}
            ),
            self._inherited | target.placement.env,
            self._suite.monitor_interval,
            [model and model.folder.name, dataset and dataset.key],
            [path.parent.name for path in (graph, *engines.values()) if path],
            software,
            code_digest(*_MEASURING_CODE, without=_NOT_MEASURING),
            list(map(_plugin_digest, settings.code())),
            where,
        ]
        # A server can change at any time, so each run measures it anew.
        if settings.remote or settings.starts_server:
            key.append(uuid4().hex)
        job = MeasureJob(
            folder=self._targets.joinpath(target.name, digest(key)),
            timeout=target.effort.timeout,
            target=target,
            device=device,
            stored=model and self._with_data(model, dataset.path if dataset else data),
            images=made.images,
            data_file=made.data_file,
            data=data,
            graph=graph,
            engines=dict(engines),
            monitor_interval=None if settings.remote else self._suite.monitor_interval,
            software=software,
            skip=skip,
            download=None if skip else self._download(model, target),
            queued=self._placing != "here",
            nodes=tuple(machine.node for machine in machines),
            gpu_models=tuple({g.name: 0 for g in gpus}) if self._placing == "any node" else (),
        )
        builds = {build.folder: build for build in self._builds_for(job)}
        return job.model_copy(update={"builds": tuple(builds.values())})

    def _builds_for(self, job: Job) -> Iterator[BuildJob]:
        for build in (self.builds[path.parent] for path in needs(job)):
            yield from (*self._builds_for(build), build)

    def _versions(self, packages: Iterable[str]) -> dict[str, str]:
        return self._machine.versions(packages)

    def _download(self, model: StoredModel | None, target: Target) -> Path | None:
        """A compute node may have no internet."""
        if self._placing == "here" or model is None:
            return None
        spec = model.instance.spec.reference or model.instance.spec
        from_hub = not spec.path and (spec.weights == "pretrained" or spec.family == "hf")
        if not (from_hub or spec.tokenizer):
            return None
        return self._add(FetchJob(folder=model.folder, model=model), target).folder / FACTS_FILE

    def _gpus(self, target: Target) -> list[Gpu]:
        count = target.gpus
        return list(self._machine.gpus.usable[: None if count == "all" else count])

    def _model(self, target: Target) -> StoredModel:
        batch = target.settings.columns().get("batch_size", 1)
        return self._store(target.instance, batch, target.placement.env)

    def _store(self, instance: ModelInstance, batch: int, env: dict[str, str]) -> StoredModel:
        spec = instance.spec
        known = self._machine.node, instance.model_dump_json(), batch, digest(env)
        if known not in self._stored:
            # All of a tokenizer's folder counts, unless it is the project's and holds the results.
            given = spec.tokenizer_folder
            whole = given and not self._results.resolve().is_relative_to(given.resolve())
            tokenizer = [given] if whole else tokenizer_files(spec)
            beside = (*config_files(spec), processor_file(spec))
            paths = filter(
                None, (*spec.paths, *instance.function_files, instance.texts, *tokenizer, *beside)
            )
            sources = tuple(self._snapshot(path, True) for path in paths)
            packages = ["torch", "pillow", "scikit-image", *FAMILIES[spec.family].packages]
            packages += FAMILIES["factory"].packages if instance.function_files else ()
            key = [
                portable(spec) | {"files": None},
                instance.model_dump(exclude={"spec", "texts", "function_files"}),
                [source.key for source in sources],
                self._versions([*packages, *(["transformers"] if tokenizer_source(spec) else [])]),
                code_digest("data", "models"),
                spec.static_shapes and batch,
                env,
                # The same file imports other modules when it, or the search path, is elsewhere.
                [list(map(str, instance.code_files)), _search_path(env)]
                if instance.code_files
                else None,
            ]
            folder = self._current_folder(self._folder("models", spec.name, key))
            sources += (recorded(folder),)
            self._stored[known] = StoredModel(
                instance=instance, folder=folder, sources=sources, batch=batch, env=env
            )
        return self._stored[known]

    def _export_key(self, model: StoredModel) -> str:
        """Name what an export depends on, which is not the length if its graph takes any."""
        if not _takes_any_length(model):
            return model.folder.name
        any_length = model.instance.model_copy(update={"seq_len": None})
        return self._store(any_length, 1, model.env).folder.name

    def _listing(self, folder: Path) -> str:
        return self._snapshot(folder, False).key

    def _with_data(self, model: StoredModel, data: Path | None) -> StoredModel:
        """Add a data folder or file to those that must not change while a job runs."""
        if data is None:
            return model
        source = self._snapshot(data, data.is_file())
        return model.model_copy(update={"sources": (*model.sources, source)})

    def dataset(self, path: Path, count: int, smoke: bool) -> Dataset:
        limit = _SMOKE_IMAGES if smoke else None
        if path.is_dir():
            key = [self._listing(path), count, limit, self._versions(["pillow"])]
        else:
            content = self._snapshot(path, True).key
            key = [content, path.suffix, count, limit, self._versions(["transformers"])]
        return Dataset(path=path, calibration_samples=count, limit=limit, key=digest(key))

    def graph(
        self,
        target: Target,
        asked: str,
        device: DeviceKind,
        model: StoredModel,
        images: Dataset | None,
        quantization: Quantization = Quantization(),
    ) -> Path:
        name, runtime = model.instance.spec.name, target.settings.columns()["runtime"]
        download = self._download(model, target)
        if model.instance.generates:
            built_by = self._built_by(runtime, RUNTIMES[runtime].generation_packages)
            own = [model.folder.name, asked, device, built_by, portable(quantization)]
            folder = self._folder("onnx", f"{name}-{runtime}-{asked}", own)
            export = ExportJob(folder=folder, model=model, precision=asked, download=download)
            how = {"runtime": runtime, "device": device, "quantization": quantization}
            return self._add(export.model_copy(update=how), target).folder / GRAPH_FILE
        precision = asked if asked in ("fp16", "bf16") else "fp32"
        tools = [self._versions(["onnx", "onnx-ir", "onnxscript"]), code_digest("graphs")]
        exported = [self._export_key(model), precision, tools]
        folder = self._current_folder(self._folder("onnx", f"{name}-{precision}", exported))
        export = ExportJob(folder=folder, model=model, precision=precision, download=download)
        self._add(export, target)
        if asked not in ("int8", "fp8"):
            return export.folder / GRAPH_FILE
        recipe = RUNTIMES[runtime].graph_recipe(asked, device)
        recipe = "cpu-7bit" if recipe == "cpu" and self._machine.int8_saturates else recipe
        key = [folder.name, recipe, images and images.key, self._versions(["onnxruntime"])]
        key.append(model.folder.name)  # It is calibrated at the target's length.
        job = QuantizeJob(
            folder=self._folder("int8", f"{name}-{recipe}", [key, portable(quantization)]),
            model=self._with_data(model, images.path if images else None),
            graph=export.folder / GRAPH_FILE,
            recipe=recipe,
            images=images if images and images.is_images else None,
            data_file=None if images and images.is_images else images,
            quantization=quantization,
            download=download,
        )
        return self._add(job, target).folder / GRAPH_FILE

    def engine(
        self, target: Target, graph: Path, precision: str, batch: int, buckets: int, gpu: str
    ) -> Path:
        runtime = target.settings.columns()["runtime"]
        versions, code = self._built_by(runtime, RUNTIMES[runtime].packages)
        built_by = [gpu, versions, self._machine.gpus.driver]
        model = self._model(target)
        key = [graph.parent.name, model.folder.name, precision, batch, buckets, built_by, code]
        label = f"{target.instance.spec.name}-{precision}-b{batch}"
        job = EngineJob(
            folder=self._folder("engines", label, key),
            runtime=runtime,
            graph=graph,
            batch_size=batch,
            tf32=precision == "tf32",
            gpu=gpu,
            timing_cache=self._folder("timings", gpu, built_by),
            sized_by=model if _takes_any_length(model) or buckets > 1 else None,
            buckets=buckets,
        )
        self.builders.setdefault(job.folder, set()).add(self._machine.node)
        return self._add(job, target).folder / ENGINE_FILE

    def _built_by(self, runtime: str, packages: Iterable[str]) -> tuple[dict[str, str], str]:
        """Return the versions and the code that a runtime's own build depends on."""
        code = _plugin_digest(RUNTIMES[runtime].module) or code_digest(
            f"runtimes/{runtime}/build.py", f"runtimes/{runtime}/library.py"
        )
        return self._versions(packages), code

    def _folder(self, kind: str, label: str, key: object) -> Path:
        return self._results / "cache" / kind / f"{slug(label)}-{digest(key)}"

    def _add(self, job: Build, target: Target) -> Build:
        """A build that several targets share gets the most patient one's timeout, and the
        smallest of their batch sizes."""
        timeouts = [target.effort.timeout, _MIN_BUILD_TIMEOUT]
        patience = [target.effort.hang_timeout]
        kept: BuildJob = job
        if earlier := self.builds.get(job.folder):
            timeouts.append(earlier.timeout)
            patience.append(earlier.hang_timeout)
            kept = min(earlier, kept, key=_batch_of)
        limits = {"timeout": _longest(timeouts), "hang_timeout": _longest(patience)}
        self.builds[job.folder] = kept.model_copy(update=limits)
        return job


@dataclass(frozen=True)
class _TargetBuilder:
    """Plans the artifacts that one target's task asks for."""

    maker: JobMaker
    target: Target
    device: DeviceKind
    model: StoredModel | None
    gpus: list[Gpu]

    def dataset(self, path: Path, calibration_samples: int) -> Dataset:
        return self.maker.dataset(path, calibration_samples, self.target.smoke)

    def graph(
        self, precision: str, images: Dataset | None, quantization: Quantization = Quantization()
    ) -> Path:
        assert self.model
        target, device = self.target, self.device
        return self.maker.graph(target, precision, device, self.model, images, quantization)

    def engines(
        self, graph: Path, precision: str, batch_size: int, buckets: int = 1
    ) -> dict[str, Path]:
        names = dict.fromkeys(gpu.name for gpu in self.gpus) or ["unknown GPU"]
        return {
            x: self.maker.engine(self.target, graph, precision, batch_size, buckets, x)
            for x in names
        }


def _takes_any_length(model: StoredModel) -> bool:
    spec = model.instance.spec
    return FAMILIES[spec.family].any_length and not spec.static_shapes


def _search_path(env: dict[str, str]) -> list[str]:
    path = env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
    return list(map(os.path.abspath, path.split(os.pathsep))) if path else []


def _longest(limits: Sequence[float | None]) -> float | None:
    return None if None in limits else max(filter(None, limits))


def _batch_of(job: BuildJob) -> int:
    return model.batch if (model := model_of(job)) else 0


@cache
def _plugin_digest(code: object) -> str | None:
    source = plugin_source(code)
    return content_digest([source]) if source else None
