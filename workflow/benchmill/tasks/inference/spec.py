"""The keys of `inference`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from benchmill.data.texts import holds_text, read_texts
from benchmill.models.catalog import FAMILIES, is_convnet, processor_file
from benchmill.runtimes.registry import (
    BASELINE,
    ONNX_BASELINE,
    RUNTIMES,
    lacks_precision,
    runtimes_with,
)
from benchmill.spec.calls import CallSize
from benchmill.spec.metrics import Metric, standard
from benchmill.spec.model import Columns, ModelInstance, ModelSpec
from benchmill.spec.quantization import EIGHT_BIT, Calibrator, Method, Quantization
from benchmill.spec.task import Artifacts, Builder, Contradiction, Display
from benchmill.spec.values import Count, DeviceKind, Gpu, Name, NonNegative, Positive
from benchmill.tasks.data_dir import check_class_folders
from benchmill.tasks.inference.data_file import check_data_file
from benchmill.tasks.model import MODEL_METRICS, ModelTask, fixed_batch

# Relative L2 error. bf16 has three bits fewer than fp16.
LIMITS = {"fp32": 1e-4, "tf32": 2e-2, "fp16": 2e-2, "bf16": 0.1, "int8": 0.15, "fp8": 0.25}
_RUNTIME_KEYS = {"compile", "deterministic", "memory_format", "optimization", "quantization"}
_COLUMN_KEYS = ("text_column", "pair_column", "label_column")
_SMOKE_CALIBRATION_SAMPLES = 2
# Torch hands out this many, and then the same ones again.
_CUDA_STREAMS = 32
_BUCKETS = 4
# The fewest samples that a pipeline is timed on, and the most texts.
FEWEST_TIMED, TIMED_TEXTS = 8, {"online": 32, "offline": 256, "server": 256}
_CHARACTERS_IN_A_TOKEN, _USUAL_LENGTH_LIMIT = 4, 512
_LATENCIES = (f"latency_{name}" for name in ("mean", "p50", "p90", "p95", "p99", "max"))

if TYPE_CHECKING:
    RuntimeName = str
else:
    RuntimeName = Literal[tuple(RUNTIMES.usable)]


class InferenceSettings(ModelTask):
    task: Literal["inference"] = "inference"
    runtime: RuntimeName = BASELINE
    """What runs the model. A model that is given as ONNX runs on `onnxruntime` by default."""
    precision: Literal["fp32", "tf32", "fp16", "bf16", "int8", "fp8", "amp-fp16", "amp-bf16"] = (
        "fp32"
    )
    """`fp32` has TF32 off. `fp16` and `bf16` cast the weights; `amp-*` is PyTorch's autocast."""
    scenario: Literal["online", "offline", "server"] = "online"
    """One sample at a time, whole batches, or Poisson arrivals under `max_latency`."""
    batch_size: Count = 32
    """Samples in each call, and with `boundary: raw` the most. `online` always uses 1. So does
    `server`, unless it has `boundary: raw` and you set this."""
    streams: Count = 1
    """Calls in flight at once, each with its own buffers, for `offline`, and for `server` with
    `boundary: raw`. On a CPU they divide the threads."""
    boundary: Literal["device", "input", "host", "raw"] = "device"
    """What is timed beside the model: no copy, the input's, the input's and the output's, or all of
    a package's pipeline, from the raw sample to the answer. With your texts or images the default
    is `raw`."""
    max_delay: NonNegative = 0.0
    """The ms for which a request waits for others to fill its batch, for `server` with
    `boundary: raw`. Requests that arrive while all streams are busy are batched even at 0."""
    buckets: Count | None = None
    """Pad your texts to at most this many lengths, chosen for the least padding, and run only whole
    batches, with `boundary: raw`. By default 4 in an engine and under a CUDA graph, and elsewhere
    each batch has the length of its longest text."""
    device_clock: Literal["call", "model"] = "call"
    """What `device_time` covers on a GPU: all that is timed, or the model without the copies."""
    optimization: Literal["none", "basic", "extended", "all"] = "all"
    """ONNX Runtime's level of graph optimisation. From `extended` on, attention is fused."""
    cuda_graph: Literal["auto"] | bool = "auto"
    """Capture the call in a CUDA graph, and time its replay. `auto` does so on a GPU, if the call
    can be captured."""
    data_dir: Path | None = None
    """A folder of images, on which int8 and fp8 calibrate. Subfolders of classes add `top1`."""
    data_file: Path | None = None
    """Texts as CSV, TSV, JSON Lines or Parquet, or an `.npz` of arrays by input name. Adds
    `agreement`, and `top1` with labels; int8 and fp8 calibrate on it."""
    text_column: Name | None = None
    """The column of `data_file` that holds the text. By default `text`, or as GLUE names it."""
    pair_column: Name | None = None
    """The column of a second text. By default `text_pair`, or as GLUE names it."""
    label_column: Name | None = None
    """The column of the label, or `none` to score nothing. By default `label`, or GLUE's."""
    calibration_samples: Count = 32
    """Samples of `data_dir` or `data_file` that are kept for calibration, and are not scored."""
    scored_half: Literal["first", "second"] | None = None
    """Check and score only this random half of your other samples, or of the built-in ones, as
    `tune` does."""
    quantization: Method = "static"
    """How ONNX Runtime's int8 gets its activations' scales: by calibration, or in each call."""
    calibrator: Calibrator = "minmax"
    """How a static int8 graph chooses each activation's range. The last two clip outliers."""
    float_layers: tuple[Name, ...] = ()
    """Layers that int8 or fp8 leaves out, as `benchmill profile` names them. `*` is any text."""
    max_latency: Positive | None = None
    """The bound on p99 latency in ms, for `server`."""

    metrics = standard(
        *_LATENCIES, *MODEL_METRICS, "output_error", "int8_share", "fp8_share", "agreement",
        "cosine", "neighbor_recall",
    ) | {"preprocess_time": Metric("ms")}  # fmt: skip
    display = Display(section="inference")
    deployment_keys = (
        "runtime", "precision", "scenario", "batch_size", "threads", *_RUNTIME_KEYS, "cuda_graph",
        "tf32_optional", "pin_memory", "device_clock", "max_latency", "calibration_samples",
        "data_dir", "calibrator", "float_layers", "seed",
        "scored_half", "streams", "max_delay", "buckets",
    )  # fmt: skip
    list_keys = ("float_layers",)
    has_profile = deployable = True
    search_rules = "benchmill.tasks.inference.search:InferenceSearch"
    unused_errors: ClassVar[dict[str, str]] = {
        **{
            key: f"it is for runtime: {runtimes_with(key)}"
            for key in ("compile", "deterministic", "memory_format")
        },
        "max_latency": "it is for scenario: server",
        "streams": "it is for scenario: offline, and for scenario: server with boundary: raw",
        "max_delay": "it is for scenario: server with boundary: raw, and a batch_size over 1",
        "buckets": "it is for boundary: raw with a `data_file` of text, and no seq_len",
        "quantization": f"it is for precision: int8 with runtime: {runtimes_with('quantization')}",
        "calibrator": "it is for static int8, on any runtime but pytorch",
        "float_layers": "it is for precision: int8 or fp8",
        **dict.fromkeys(_COLUMN_KEYS, "it is for a `data_file` of text"),
    }

    @classmethod
    def applicable(cls, values: dict[str, Any], model: ModelSpec | None) -> dict[str, Any]:
        values = super().applicable(values, model)
        if model and model.family == "onnx":
            values.setdefault("runtime", ONNX_BASELINE)
        runtime, scenario = RUNTIMES[values.get("runtime", BASELINE)], values.get("scenario")
        unused = _RUNTIME_KEYS - set(runtime.keys)
        texts = holds_text(Path(values.get("data_file") or ""))
        if texts or values.get("data_dir"):
            values.setdefault("boundary", "raw")
        raw = values.get("boundary") == "raw"
        if values.get("boundary", "device") in ("device", "raw"):
            unused |= {"pin_memory", "device_clock"}
        if not (raw and texts) or values.get("seq_len"):
            unused.add("buckets")
        if scenario != "server":
            unused.add("max_latency")
        if values.get("data_dir") is None and values.get("data_file") is None:
            unused.add("calibration_samples")
        if not texts:
            unused |= set(_COLUMN_KEYS)
        if values.get("precision") != "int8":
            unused |= {"quantization", "calibrator"}  # Clipping would gain fp8 no precision.
        if values.get("precision") not in EIGHT_BIT:
            unused.add("float_layers")
        dynamic = "quantization" not in unused and values.get("quantization") == "dynamic"
        if dynamic or runtime.takes == "module":
            unused.add("calibrator")
        if scenario == "server" and raw:
            values.setdefault("batch_size", 1)
        elif scenario != "offline":
            values["batch_size"] = 1
            unused.add("streams")
        if scenario != "server" or values["batch_size"] == 1:
            unused.add("max_delay")
        if values.get("precision") in EIGHT_BIT:  # torchao's kernels are fast only when compiled.
            values["compile"] = True
        return {key: value for key, value in values.items() if key not in unused}

    def check(self, model: ModelSpec | None) -> None:
        assert model
        super().check(model)
        if self.scenario == "server" and self.max_latency is None:
            raise Contradiction(
                "scenario", "scenario: server needs max_latency, the p99 bound in ms"
            )
        if self.data_dir and self.data_file:
            raise Contradiction("data_file", "set either data_dir or data_file, and not both")
        if self.data_dir:
            _check_images(model)
            check_class_folders(self.data_dir, self.instance(model, False).spec)
        if self.data_file:
            spec = self.instance(model, False).spec
            check_data_file(self.data_file, spec, self.calibration_samples, self.data_columns)
        skipped = model.family == "onnx" and RUNTIMES[self.runtime].takes == "module"
        fixed = None if skipped else fixed_batch(model)
        if model.path and fixed not in (None, self.batch_size):
            raise Contradiction(
                "batch_size",
                f"{model.path.name} has a fixed batch size of {fixed}, so it cannot run "
                f"{self.batch_size}; set `scenario: offline` and `batch_size: {fixed}`, or export "
                "it with a dynamic batch axis. If another axis is the batch, the model's `dims` "
                "can say so",
            )

    def name_parts(self) -> list[str]:
        return [self.runtime, self.precision, self.scenario, f"b{self.batch_size}"]

    def smoke_values(self, model: ModelSpec | None) -> dict[str, Any]:
        real = self.data_dir or self.data_file
        calibration = {"calibration_samples": _SMOKE_CALIBRATION_SAMPLES} if real else {}
        return super().smoke_values(model) | calibration

    def call_size(self) -> CallSize:
        bound = self.max_latency if self.scenario == "server" else None
        samples, tokens = self.batch_size, 0
        if self.real_lengths and self.data_file:
            texts = read_texts(self.data_file, self.data_columns)
            characters = sum(len(x.text) + len(x.text_pair or "") for x in texts) / len(texts)
            tokens = min(math.ceil(characters / _CHARACTERS_IN_A_TOKEN), _USUAL_LENGTH_LIMIT)
        if pipeline := self.boundary == "raw":  # A step is one request, or a pass over the samples.
            usual = TIMED_TEXTS[self.scenario] if tokens else FEWEST_TIMED
            samples = 1 if bound else max(usual, samples * self.streams)
        gain = (3 if self.precision in EIGHT_BIT else 1) * (
            2 if tokens and self.batch_size > 1 else 1
        )
        return CallSize(
            samples, tokens, max_latency=bound, pipeline=pipeline, compiled=self.compile, gain=gain
        )

    @property
    def obeys_budget(self) -> bool:
        return self.scenario != "server"

    def skip_reason(
        self, model: ModelSpec | None, device: DeviceKind, gpu: Gpu | None
    ) -> str | None:
        assert model
        runtime = RUNTIMES[self.runtime]
        if reason := runtime.skip_reason(dict(self), device, gpu):
            return reason
        if self.precision.startswith("amp-") and runtime.takes != "module":
            return f"{self.precision} is PyTorch's autocast; {runtime.title} has no such mode"
        if self.precision == "fp8" and not runtime.has_fp8:
            others = " and ".join(x.title for x in RUNTIMES.usable.values() if x.has_fp8)
            return f"{runtime.title} has no kernels for an fp8 model; {others} have"
        if self.precision in EIGHT_BIT and self.quantization == "static":
            if model.family == "lstm":
                return f"under half of an LSTM's FLOPs can run in {self.precision}"
            if device != "cpu" and runtime.takes == "module" and is_convnet(model):
                return f"{runtime.title} has no {self.precision} convolutions for a GPU"
        if model.family == "onnx" and runtime.takes == "module":
            return f"{runtime.title} cannot run a model that is given as ONNX"
        needs_bf16_graph = self.precision == "bf16" and "bf16" not in runtime.casts
        if model.family == "onnx" and needs_bf16_graph:
            return "a model that is given as ONNX cannot be converted to bf16"
        if device != "cpu" and self.quantization == "dynamic":
            return "dynamic quantization has kernels only for a CPU"
        if device == "cpu" and self.cuda_graph is True:
            return "a CUDA graph needs a GPU"
        if device == "cpu" and needs_bf16_graph and runtime.takes == "graph":
            return f"{runtime.title} has no bf16 kernels for a CPU"
        crowded = self.too_many_streams(device, self.threads or self.streams)
        return crowded or lacks_precision(self.precision, device, gpu)

    def too_many_streams(self, device: DeviceKind, threads: int) -> str | None:
        if device == "cpu" and self.streams > threads:
            return f"{self.streams} streams need a thread each, and the target has {threads}"
        if device != "cpu" and self.streams > _CUDA_STREAMS:
            return f"at most {_CUDA_STREAMS} streams can run on a GPU"
        return None

    def packages(self) -> list[str]:
        loadgen = ["mlcommons-loadgen"] if self.scenario == "server" else []
        return [*RUNTIMES[self.runtime].packages, *loadgen]

    def code(self) -> list[object]:
        return [*super().code(), RUNTIMES[self.runtime].module]

    def instance(self, model: ModelSpec, smoke: bool) -> ModelInstance:
        texts = self.data_file if self.data_file and holds_text(self.data_file) else None
        update = {"texts": texts, "columns": self.data_columns}
        return super().instance(model, smoke).model_copy(update=update)

    @property
    def real_lengths(self) -> bool:
        """Whether it is timed on the user's texts, at their own lengths."""
        texts = self.data_file is not None and holds_text(self.data_file)
        return self.boundary == "raw" and texts and self.seq_len is None

    @property
    def bucket_count(self) -> int:
        """The most lengths that stand in for free shapes, where a runtime needs fixed ones."""
        return (self.buckets or _BUCKETS) if self.real_lengths else 1

    @property
    def data_columns(self) -> Columns:
        return Columns(text=self.text_column, pair=self.pair_column, label=self.label_column)

    @property
    def quantization_options(self) -> Quantization:
        return Quantization(
            method=self.quantization, calibrator=self.calibrator, float_layers=self.float_layers
        )

    def artifacts(self, builder: Builder, smoke: bool, skipped: bool) -> Artifacts:
        samples = self.calibration_samples
        images = builder.dataset(self.data_dir, samples) if self.data_dir else None
        file = builder.dataset(self.data_file, samples) if self.data_file else None
        half = {"half": self.scored_half}
        scored = images and images.model_copy(update=half), file and file.model_copy(update=half)
        if skipped or (takes := RUNTIMES[self.runtime].takes) == "module":
            return Artifacts(scored[0], data_file=scored[1])
        precision = "fp32" if self.precision in RUNTIMES[self.runtime].casts else self.precision
        graph = builder.graph(precision, images or file, self.quantization_options)
        engines = (
            builder.engines(graph, self.precision, self.batch_size, self.bucket_count)
            if takes == "engine"
            else {}
        )
        return Artifacts(scored[0], graph=graph, engines=engines, data_file=scored[1])

    @property
    def run_module(self) -> str:
        return "benchmill.tasks.inference." + ("raw" if self.boundary == "raw" else "run")

    @property
    def driver(self) -> str:
        return "benchmill.tasks.inference.driver" if self.scenario == "server" else "workload"


def _check_images(model: ModelSpec) -> None:
    family = FAMILIES[model.family]
    if family.sizes == ("seq_len",):
        raise Contradiction("data_dir", f"data_dir holds images, which {model.name} does not take")
    if model.preprocess is None and not (family.knows_preprocess or processor_file(model)):
        raise Contradiction(
            "data_dir",
            f"data_dir needs `preprocess` on the model {model.name!r}, such as "
            "{resize: 256, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}; "
            "{} means pixels from 0 to 1",
        )
