"""The keys of `generation`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from benchmill.data.columns import NO_LABEL
from benchmill.data.texts import holds_text, read_texts
from benchmill.models.decoders import context_of, shape_of
from benchmill.results.status import TargetError
from benchmill.runtimes.registry import (
    BASELINE,
    RUNTIMES,
    lacks_precision,
    ranked_runtimes,
    runtimes_with,
)
from benchmill.spec.calls import CallSize
from benchmill.spec.model import Columns, ModelInstance, ModelSpec
from benchmill.spec.settings import Effort
from benchmill.spec.task import Artifacts, Builder, Contradiction, Display, Task
from benchmill.spec.values import Count, DeviceKind, Gpu, Name, Positive, Share
from benchmill.tasks.generation.metrics import GENERATION_METRICS

QUANTIZED = ("int8", "int4")
_PROMPT_LEN, _OUTPUT_LEN = 512, 128
_MAX_TOKENS, _MAX_USERS = 10_000_000, 50_000
_SMOKE_SIZES = {"prompt_len": 16, "output_len": 4, "batch_size": 2, "concurrency": 2}

_IN_PROCESS_KEYS = {"precision", "batch_size", "threads", "cuda_graph", "compile"}
_SEARCH_KEYS = {"percentile", "max_concurrency"}
_LOAD_KEYS = {"concurrency", "request_rate", "max_ttft", "max_tpot", *_SEARCH_KEYS}
_CLIENT_KEYS = {"max_error_rate", "stall_timeout"}
_ENDPOINT_KEYS = {"api", "ignore_eos", "data_file", "text_column", *_LOAD_KEYS, *_CLIENT_KEYS}

Tokens = Annotated[Count, Field(le=_MAX_TOKENS)]
Users = Annotated[Count, Field(le=_MAX_USERS)]

if TYPE_CHECKING:
    RuntimeName = str
else:
    _GENERATING = (name for name, runtime in ranked_runtimes().items() if runtime.has("generate"))
    RuntimeName = Literal[(*_GENERATING, "endpoint")]


class GenerationSettings(Task):
    task: Literal["generation"] = "generation"
    model: Name
    """A built-in shape such as `llama3.1-8b`, or a name under `models` with `hf` or `endpoint`."""
    prompt_len: Tokens | None = None
    """Tokens in each prompt, a server's chat template included. By default 512."""
    output_len: Tokens | None = None
    """Tokens to generate for each prompt. By default 128."""
    runtime: RuntimeName = BASELINE
    """What runs the model; `onnxruntime` needs the extra `genai`. For a model with an `endpoint`,
    it is always that."""
    precision: Literal["fp32", "bf16", "fp16", "int8", "int4"] = "fp32"
    """In process, the type of the weights. `int8` and `int4` quantize the weights alone."""
    batch_size: Users = 1
    """In process, the prompts that are generated for together."""
    compile: bool = False
    """In PyTorch, use `torch.compile` on the decoding step. `int8` always does."""
    cuda_graph: Literal["auto"] | bool = "auto"
    """In process, capture the decoding step in a CUDA graph. `auto` does so on a GPU, for models
    that are built like Llama."""
    concurrency: Users | Literal["search"] | None = None
    """Users of an endpoint, each with one request in flight; by default 1. `search` finds the most
    that meet `max_ttft` and `max_tpot`."""
    request_rate: Annotated[Positive, Field(le=_MAX_USERS)] | None = None
    """Poisson arrivals at an endpoint, in requests a second, in place of `concurrency`."""
    max_ttft: Positive | None = None
    """The bound on a request's time to first token, in ms, for `goodput` and the search."""
    max_tpot: Positive | None = None
    """The bound on a request's time per output token, in ms, for `goodput` and the search."""
    percentile: Annotated[Positive, Field(le=100)] = 99
    """In the search, a load holds if this percentage of its requests meets the bounds."""
    max_concurrency: Users = 1024
    """The most users that the search tries."""
    api: Literal["chat", "completions"] = "chat"
    """The endpoint's route."""
    ignore_eos: bool = True
    """Ask the server to generate all of `output_len`, even where the model would stop."""
    data_file: Path | None = None
    """Prompts for an endpoint, in place of made-up ones: CSV, TSV, JSON Lines or Parquet."""
    text_column: Name | None = None
    """The column of `data_file` that holds the prompt. By default `text` or `prompt`."""
    max_error_rate: Share = 0.01
    """The largest share of failed requests with which the target is still `ok`."""
    stall_timeout: Positive = 120
    """Seconds without a token after which a request has failed."""

    metrics = GENERATION_METRICS
    display = Display(
        section="generation",
        summary_metrics=("users", "token_throughput", "ttft_mean", "tpot_mean"),
    )
    deployment_keys = ("runtime", "seed", *sorted(_IN_PROCESS_KEYS | _LOAD_KEYS | _CLIENT_KEYS))
    unused_errors: ClassVar[dict[str, str]] = {
        **dict.fromkeys(_ENDPOINT_KEYS, "it is for a model with an `endpoint`"),
        **dict.fromkeys(_SEARCH_KEYS, "it is for concurrency: search"),
        "compile": f"it is for runtime: {runtimes_with('compile')}",
        "text_column": "it is for the `data_file` of an endpoint",
        **dict.fromkeys(("precision", "cuda_graph"), "a server chooses its own"),
        "batch_size": "the load on an endpoint is its `concurrency`",
    }

    @property
    def prompt_tokens(self) -> int:
        return self.prompt_len or _PROMPT_LEN

    @property
    def output_tokens(self) -> int:
        return self.output_len or _OUTPUT_LEN

    def texts(self) -> list[str]:
        """Return the prompts of `data_file`, if there is one."""
        columns = Columns(text=self.text_column, label=NO_LABEL)
        samples = read_texts(self.data_file, columns) if self.data_file else ()
        return ["\n\n".join(filter(None, [x.text, x.text_pair])) for x in samples]

    @classmethod
    def applicable(cls, values: dict[str, Any], model: ModelSpec | None) -> dict[str, Any]:
        """Also fill in the sizes, so that `params` always has them."""
        assert model
        given = {key: value for key, value in values.items() if value is not None}
        values = values | {"prompt_len": _PROMPT_LEN, "output_len": _OUTPUT_LEN} | given
        if model.endpoint:
            unused = _IN_PROCESS_KEYS | (
                {"prompt_len"} if "data_file" in given else {"text_column"}
            )
            unused |= set() if given.get("concurrency") == "search" else _SEARCH_KEYS
            values["runtime"] = "endpoint"
            if "request_rate" not in given:
                values["concurrency"] = given.get("concurrency", 1)
        else:
            runtime = RUNTIMES.get(given.get("runtime", BASELINE))
            unused = _ENDPOINT_KEYS | ({"compile"} - set(runtime.keys if runtime else ()))
            if given.get("precision") == "int8":  # Eager code converts the weights at every step.
                values["compile"] = True
        return {key: value for key, value in values.items() if key not in unused}

    def check(self, model: ModelSpec | None) -> None:
        assert model
        if self.remote and not model.endpoint:
            raise Contradiction("runtime", f"runtime: endpoint needs an `endpoint` on {model.name}")
        if model.family not in ("endpoint", "decoder", "hf"):
            raise Contradiction(
                "model",
                f"{model.name} generates no text; name a built-in decoder such as llama3.2-1b, or "
                "a model with `hf` or `endpoint`",
            )
        if problem := self.context_problem(model.name, context_of(model)):
            raise Contradiction("prompt_len", problem)
        if self.request_rate and self.concurrency:
            raise Contradiction("request_rate", "give either request_rate or concurrency, not both")
        if self.concurrency == "search" and not (self.max_ttft or self.max_tpot):
            raise Contradiction("concurrency", "the search needs max_ttft or max_tpot, in ms")
        if self.data_file and not (self.data_file.is_file() and holds_text(self.data_file)):
            raise Contradiction(
                "data_file", f"{self.data_file} is no CSV, TSV, JSON Lines or Parquet file"
            )
        try:
            self.texts()
        except TargetError as error:
            raise Contradiction("data_file", str(error)) from None

    def context_problem(self, name: str, context: int | None) -> str | None:
        if context is None or self.prompt_tokens + self.output_tokens <= context:
            return None
        return (
            f"{name} has a context of {context:,} tokens, which cannot hold a prompt_len of "
            f"{self.prompt_tokens:,} and an output_len of {self.output_tokens:,}"
        )

    def name_parts(self) -> list[str]:
        sizes = [*([f"in{self.prompt_len}"] if self.prompt_len else []), f"out{self.output_len}"]
        if not self.remote:
            return [self.runtime, self.precision, *sizes, f"b{self.batch_size}"]
        load = f"c{self.concurrency}" if self.concurrency else f"r{self.request_rate:g}"
        return [*sizes, "search" if self.concurrency == "search" else load]

    def effort_for(self, effort: Effort) -> tuple[Effort, dict[str, str]]:
        ignored = {"duration": "generation"}
        if self.remote:
            ignored |= dict.fromkeys(("time_limit", "max_error"), "a served model")
        return effort.model_copy(update={key: getattr(Effort(), key) for key in ignored}), ignored

    def smoke_values(self, model: ModelSpec | None) -> dict[str, Any]:
        most = dict(_SMOKE_SIZES)
        if self.concurrency == "search":
            most["max_concurrency"] = most["concurrency"]
        sizes = {key: getattr(self, key) for key in most}
        return {key: min(size, most[key]) for key, size in sizes.items() if isinstance(size, int)}

    def columns(self) -> dict[str, Any]:
        if not self.remote:
            return super().columns()
        scenario = "server" if self.request_rate else "search" * (self.concurrency == "search")
        return {"model": self.model, "runtime": self.runtime, "scenario": scenario}

    @property
    def remote(self) -> bool:
        return self.runtime == "endpoint"

    @property
    def obeys_budget(self) -> bool:
        """A round on a server lasts for a few requests, however slow they are."""
        return not self.remote

    def skip_reason(
        self, model: ModelSpec | None, device: DeviceKind, gpu: Gpu | None
    ) -> str | None:
        assert model
        if self.remote:
            return None
        runtime, keys = RUNTIMES[self.runtime], dict(self)
        return (
            runtime.skip_reason(keys, device, gpu)
            or runtime.generation_skip_reason(keys, model, device, gpu)
            or ("a CUDA graph needs a GPU" if device == "cpu" and self.cuda_graph is True else None)
            or lacks_precision(self.precision, device, gpu)
        )

    def call_size(self) -> CallSize:
        tokens = self.prompt_tokens, self.output_tokens
        return CallSize(self.batch_size, *tokens, compiled=self.compile)

    def weight_bytes(self, parameters: int) -> int:
        """A model is loaded in 16 bits before it is quantized."""
        return parameters * (4 if self.precision == "fp32" else 2)

    def memory_needed(self, model: ModelInstance) -> tuple[int, str] | None:
        if (shape := shape_of(model)) is None:
            return None
        tokens = self.batch_size * (self.prompt_tokens + self.output_tokens)
        cache = self.weight_bytes(tokens * shape.cache_size)
        loaded = self.weight_bytes(shape.parameters)
        weights = loaded // {"int8": 2, "int4": 4}.get(self.precision, 1)
        if loaded > weights + cache:
            return loaded, "its weights, before they are quantized,"
        return weights + cache, f"its weights and a cache of {cache / 2**30:,.1f} GiB"

    def packages(self) -> list[str]:
        if self.remote:
            return ["aiohttp"]
        return ["transformers", *RUNTIMES[self.runtime].generation_packages]

    def code(self) -> list[object]:
        return [*super().code(), *([] if self.remote else [RUNTIMES[self.runtime].module])]

    def problem(self) -> str | None:
        return None if self.remote else RUNTIMES[self.runtime].generation_problem()

    def artifacts(self, builder: Builder, smoke: bool, skipped: bool) -> Artifacts:
        built = not (skipped or self.remote) and RUNTIMES[self.runtime].builds_generator
        return Artifacts(graph=builder.graph(self.precision, None) if built else None)

    def instance(self, model: ModelSpec, smoke: bool) -> ModelInstance:
        return ModelInstance(spec=model, seed=self.seed, shallow=smoke, generates=True)

    @property
    def driver(self) -> str:
        return f"benchmill.tasks.generation.{'served_driver' if self.remote else 'driver'}"

    @property
    def can_pause(self) -> bool:
        return not self.remote

    @property
    def run_module(self) -> str:
        return f"benchmill.tasks.generation.{'served' if self.remote else 'run'}"

    def failure(self, values: Mapping[str, float], reason: str) -> str | None:
        if (share := values.get("error_rate", 0)) <= self.max_error_rate:
            return None
        return (
            f"{share:.1%} of the requests failed, and max_error_rate is {self.max_error_rate:g}: "
            f"{reason}"
        )

    @classmethod
    def judged_metrics(cls, scenario: str) -> tuple[str, ...]:
        """At a set rate, the throughput is what was asked for, and the latency is the answer."""
        if scenario == "search":  # Its times are those of whichever load it found.
            return ("users",)
        headline = "latency_mean" if scenario == "server" else "token_throughput"
        return headline, "ttft_mean", "tpot_mean"
