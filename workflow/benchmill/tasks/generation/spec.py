"""The keys of `generation`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from benchmill.data.chats import MAX_TOKENS, Chat
from benchmill.models.decoders import context_of, shape_of
from benchmill.runtimes.registry import (
    BASELINE,
    RUNTIMES,
    lacks_precision,
    ranked_runtimes,
    runtimes_with,
)
from benchmill.spec.calls import CallSize
from benchmill.spec.endpoint import Argument
from benchmill.spec.model import ModelInstance, ModelSpec
from benchmill.spec.quantization import BlockSize, Quantization, WeightRecipe
from benchmill.spec.settings import Effort
from benchmill.spec.task import Artifacts, Builder, Contradiction, Display, Task
from benchmill.spec.values import Count, DeviceKind, Gpu, Name, Positive, Share
from benchmill.tasks.generation import traffic
from benchmill.tasks.generation.in_process import OPTIONAL_KEYS, keys_in_use
from benchmill.tasks.generation.metrics import GENERATION_METRICS
from benchmill.timing.stopping import MIN_REPEATS

_PROMPT_LEN, _OUTPUT_LEN = 512, 128
MAX_USERS = 50_000
MIN_TRIAL_REQUESTS = 32
_SMOKE_SIZES = {"prompt_len": 16, "output_len": 4, "batch_size": 2, "concurrency": 2}

_IN_PROCESS_KEYS = {"precision", "batch_size", "threads", "cuda_graph", *OPTIONAL_KEYS}
_SEARCH_KEYS = {"percentile", "max_concurrency"}
_LOAD_KEYS = {"concurrency", "request_rate", "time_scale", "max_ttft", "max_tpot", *_SEARCH_KEYS}
_FILE_KEYS = {"data_file", "text_column", "trace", "length_scale", "scored_half"}
_CLIENT_KEYS = {"max_error_rate", "stall_timeout"}
_ENDPOINT_KEYS = {"api", "ignore_eos", "serve_args", *_FILE_KEYS, *_LOAD_KEYS, *_CLIENT_KEYS}

Tokens = Annotated[Count, Field(le=MAX_TOKENS)]
Users = Annotated[Count, Field(le=MAX_USERS)]

if TYPE_CHECKING:
    RuntimeName = str
else:
    _GENERATING = (name for name, runtime in ranked_runtimes().items() if runtime.has("generate"))
    RuntimeName = Literal[(*_GENERATING, "endpoint", "serve")]


class GenerationSettings(Task):
    task: Literal["generation"] = "generation"
    model: Name
    """A built-in shape such as `llama3.1-8b`, or a model with `hf`, `endpoint` or `serve`."""
    prompt_len: Tokens | None = None
    """Tokens in each prompt, a server's chat template included. By default 512."""
    output_len: Tokens | Literal["file"] | None = None
    """Tokens to generate for each prompt. By default 128, or `file` if a server's `data_file` has
    lengths: a row's `output_length` or `max_tokens`, or else the tokens of its recorded reply, at 4
    bytes each without a `tokenizer`."""
    runtime: RuntimeName = BASELINE
    """What runs the model; `onnxruntime` needs the extra `genai`. For a model with `endpoint` or
    `serve`, it is always that."""
    precision: Literal["fp32", "bf16", "fp16", "int8", "int4"] = "fp32"
    """In process, the type of the weights. `int8` and `int4` quantize the weights alone. For a
    server with a `reference`, what its weights are said to be; by default, 16 bits or more."""
    recipe: WeightRecipe = "symmetric"
    """How `onnxruntime` makes int4. `asymmetric` adds zero points, and `k-quant` searches for each
    block's scale. `int8-head` is asymmetric with the output layer in int8. `mixed` also has in int8
    all key and value projections, and about half of the down projections."""
    block_size: BlockSize = 32
    """The weights that share a scale, in `onnxruntime`'s int8 and int4."""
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
    request_rate: Annotated[Positive, Field(le=MAX_USERS)] | Literal["search"] | None = None
    """Poisson arrivals at a server, in requests a second, in place of `concurrency`. For a `trace`,
    its mean rate. `search` finds the highest that meets `max_ttft` and `max_tpot`."""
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
    """Prompts for a server, in place of made-up ones: OpenAI's `messages`, ShareGPT's
    `conversations`, or texts with an optional `system`, in CSV, TSV, JSON, JSON Lines or Parquet. A
    row's `tools`, `response_format`, `temperature`, `top_p` and `stop` are sent with it. In
    process, it is the plain text on which `kl_divergence` and `perplexity` are scored."""
    text_column: Name | None = None
    """The column of `data_file` that holds the prompt. By default `text` or `prompt`."""
    trace: Path | None = None
    """Timed requests to replay, from a Mooncake, BurstGPT or Azure file: all of them, or the first
    `steps`, up to a million. One that takes over a third of `budget` is replayed once."""
    time_scale: Positive = 1
    """Multiplies the gaps of a `trace`, so 0.5 is twice the rate."""
    length_scale: Annotated[Positive, Field(le=100)] = 1
    """Multiplies the lengths of a `trace`'s prompts, prefixes and replies."""
    scored_half: Literal["first", "second"] | None = None
    """Use only this half of `data_file` or `trace`, as `tune` does."""
    serve_args: dict[Name, Argument] | None = None
    """The values of the placeholders in the model's `serve`. Each list is an axis of the matrix.
    `null` or `false` leaves the word out, with the flag before it, and `true` leaves only that
    flag."""
    max_error_rate: Share = 0.01
    """The largest share of failed requests with which the target is still `ok`."""
    stall_timeout: Positive = 120
    """Seconds without a token after which a request has failed."""

    metrics = GENERATION_METRICS
    display = Display(
        section="generation",
        summary_metrics=("users", "token_throughput", "ttft_mean", "tpot_mean"),
    )
    deployment_keys = (
        *("runtime", "seed", "serve_args", "scored_half"),
        *sorted(_IN_PROCESS_KEYS | _LOAD_KEYS | _CLIENT_KEYS),
    )
    table_keys = ("serve_args",)
    search_rules = (
        "benchmill.tasks.generation.served_search:ServerRules",
        "benchmill.tasks.generation.recipe_search:RecipeSearch",
    )
    deployable, ship_part = True, "ship_generator"
    unused_errors: ClassVar[dict[str, str]] = {
        **dict.fromkeys(_ENDPOINT_KEYS, "it is for a model with an `endpoint` or `serve`"),
        "serve_args": "it is for a model with `serve`",
        "max_concurrency": "it is for concurrency: search",
        "percentile": "it is for a `concurrency` or a `request_rate` of search",
        "time_scale": "it is for a `trace` with no `request_rate`",
        "length_scale": "it is for a `trace`",
        "compile": f"it is for runtime: {runtimes_with('compile')}",
        "recipe": "it is for precision: int4 on runtime: onnxruntime",
        "block_size": "it is for int8 and int4 on runtime: onnxruntime",
        "data_file": "it is for a server, or for a model with trained weights",
        "text_column": "it is for a `data_file`",
        "cuda_graph": "a server chooses its own",
        "precision": "a server chooses its own, and only a `reference` can check it",
        "batch_size": "the load on an endpoint is its `concurrency`",
    }

    @property
    def prompt_tokens(self) -> int:
        return self.prompt_len or _PROMPT_LEN

    @property
    def output_tokens(self) -> int:
        return self.output_len if isinstance(self.output_len, int) else _OUTPUT_LEN

    def chats(self) -> Sequence[Chat]:
        """Return those of `data_file`, if there is one. Alternate rows make its halves."""
        chats = traffic.chats_in(self.data_file, self.text_column) if self.data_file else ()
        halved = self.scored_half and len(chats) > 1
        return chats[self.scored_half == "second" :: 2] if halved else chats

    @classmethod
    def applicable(cls, values: dict[str, Any], model: ModelSpec | None) -> dict[str, Any]:
        """Also fill in the sizes, so that `params` always has them."""
        assert model
        given = {key: value for key, value in values.items() if value is not None}
        values = values | {"prompt_len": _PROMPT_LEN, "output_len": _OUTPUT_LEN} | given
        if model.endpoint:
            unused = _unused_by_server(given, model)
            values["runtime"] = "serve" if model.endpoint.command else "endpoint"
            if not given.keys() & {"request_rate", "trace"}:
                values["concurrency"] = given.get("concurrency", 1)
            if "data_file" in given and "output_len" not in given:
                own = traffic.has_lengths(given["data_file"], given.get("text_column"))
                values["output_len"] = "file" if own else _OUTPUT_LEN
        else:
            unused = (_ENDPOINT_KEYS | OPTIONAL_KEYS) - keys_in_use(given, model)
            if given.get("precision") == "int8":  # Eager code converts the weights at every step.
                values["compile"] = True
        return {key: value for key, value in values.items() if key not in unused}

    def check(self, model: ModelSpec | None) -> None:
        assert model
        if self.served and not model.endpoint:
            message = f"runtime: {self.runtime} needs an `endpoint` or `serve` on {model.name}"
            raise Contradiction("runtime", message)
        if model.family not in ("endpoint", "decoder", "hf"):
            raise Contradiction(
                "model",
                f"{model.name} generates no text; name a built-in decoder such as llama3.2-1b, or "
                "a model with `hf`, `endpoint` or `serve`",
            )
        own = model.reference or model
        if self.prompt_len and (problem := self.context_problem(own.name, context_of(own))):
            raise Contradiction("prompt_len", problem)
        if self.output_len == "file" and not (self.served and self.data_file):
            raise Contradiction("output_len", "output_len: file needs a server and a `data_file`")
        if model.endpoint:
            traffic.check_arguments(model.name, model.endpoint, self.serve_args or {})
            self._check_load()
        else:
            self.chats()

    def _check_load(self) -> None:
        if self.request_rate and self.concurrency:
            raise Contradiction("request_rate", "give either request_rate or concurrency, not both")
        for key in ("concurrency", "request_rate"):
            if getattr(self, key) == "search" and not (self.max_ttft or self.max_tpot):
                raise Contradiction(key, "the search needs max_ttft or max_tpot, in ms")
        for key in ("concurrency", "data_file") if self.trace else ():
            if getattr(self, key):
                raise Contradiction(key, f"a trace has its own times and prompts; leave out {key}")
        if self.trace:
            traffic.start_of_trace(self.trace)
        for chat in self.chats():
            if self.api == "completions" and chat.turns() != [1]:
                raise Contradiction(
                    "api",
                    f"{self.data_file}:{chat.line}: api: completions takes no roles or turns",
                )

    def notes(self) -> list[str]:
        if self.trace:
            return [
                *traffic.trace_notes(self.trace, None if self.request_rate else self.time_scale)
            ]
        if self.served and self.data_file:
            length = None if self.output_len == "file" else self.output_tokens
            return [*traffic.chat_notes(self.data_file, self.text_column, length)]
        return []

    def context_problem(self, name: str, context: int | None) -> str | None:
        if context is None or self.prompt_tokens + self.output_tokens <= context:
            return None
        return (
            f"{name} has a context of {context:,} tokens, which cannot hold a prompt_len of "
            f"{self.prompt_tokens:,} and an output_len of {self.output_tokens:,}"
        )

    def name_parts(self) -> list[str]:
        sizes = [f"in{self.prompt_len}" if self.prompt_len else ""]
        sizes += [f"out{self.output_len}" if isinstance(self.output_len, int) else ""]
        if not self.served:
            return [self.runtime, self.precision, *sizes, f"b{self.batch_size}"]
        if "search" in (self.concurrency, self.request_rate) or not self.request_rate:
            return [*sizes, self.columns()["scenario"] or f"c{self.concurrency}"]
        return [*sizes, f"r{self.request_rate:g}"]

    def effort_for(self, effort: Effort) -> tuple[Effort, dict[str, str]]:
        ignored = {"duration": "generation"}
        ignored |= {"time_limit": "a served model"} if self.served else {}
        ignored |= {"warmup_steps": "a trace"} if self.trace else {}
        update = {key: getattr(Effort(), key) for key in ignored}
        if self.trace and effort.repeats == "auto" and not (effort.steps or self.request_rate):
            seconds = traffic.start_of_trace(self.trace).seconds * self.time_scale
            update |= {"repeats": 1} if MIN_REPEATS * seconds > effort.budget else {}
        return effort.model_copy(update=update), ignored

    def smoke_values(self, model: ModelSpec | None) -> dict[str, Any]:
        most = dict(_SMOKE_SIZES)
        if self.concurrency == "search":
            most["max_concurrency"] = most["concurrency"]
        sizes = {key: getattr(self, key) for key in most}
        return {key: min(size, most[key]) for key, size in sizes.items() if isinstance(size, int)}

    def columns(self) -> dict[str, Any]:
        if not self.served:
            return super().columns()
        scenario = "replay" if self.trace else "search" * (self.concurrency == "search")
        if self.request_rate:
            scenario = "capacity" if self.request_rate == "search" else "server"
        said = {} if self.precision == "fp32" else {"precision": self.precision}
        return {"model": self.model, "runtime": self.runtime, "scenario": scenario, **said}

    @property
    def remote(self) -> bool:
        return self.runtime == "endpoint"

    @property
    def starts_server(self) -> bool:
        return self.runtime == "serve"

    @property
    def served(self) -> bool:
        return self.remote or self.starts_server

    @property
    def obeys_budget(self) -> bool:
        """A round on a server lasts for a few requests, however slow they are."""
        return not self.served

    def skip_reason(
        self, model: ModelSpec | None, device: DeviceKind, gpu: Gpu | None
    ) -> str | None:
        assert model
        if self.served:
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
        searches = "search" in (self.concurrency, self.request_rate)
        return CallSize(self.batch_size, *tokens, compiled=self.compile, searches_load=searches)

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
        if self.served:
            return ["aiohttp"]
        return ["transformers", *RUNTIMES[self.runtime].generation_packages]

    def code(self) -> list[object]:
        return [*super().code(), *([] if self.served else [RUNTIMES[self.runtime].module])]

    def problem(self) -> str | None:
        return None if self.served else RUNTIMES[self.runtime].generation_problem()

    def artifacts(self, builder: Builder, smoke: bool, skipped: bool) -> Artifacts:
        built = not (skipped or self.served) and RUNTIMES[self.runtime].builds_generator
        how = Quantization(recipe=self.recipe, block_size=self.block_size)
        scored = None if self.served else self.data_file
        return Artifacts(
            graph=builder.graph(self.precision, None, how) if built else None,
            data_file=builder.dataset(scored, 0) if scored else None,
        )

    def instance(self, model: ModelSpec, smoke: bool) -> ModelInstance:
        return ModelInstance(spec=model, seed=self.seed, shallow=smoke, generates=True)

    @property
    def driver(self) -> str:
        return f"benchmill.tasks.generation.{'served_driver' if self.served else 'driver'}"

    @property
    def can_pause(self) -> bool:
        return not self.served

    @property
    def run_module(self) -> str:
        return f"benchmill.tasks.generation.{'served' if self.served else 'run'}"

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
        if scenario in ("search", "capacity"):  # Its times are those of whichever load it found.
            return ("users" if scenario == "search" else "throughput",)
        headline = "latency_mean" if scenario in ("server", "replay") else "token_throughput"
        return headline, "ttft_mean", "tpot_mean"


def _unused_by_server(given: Mapping[str, Any], model: ModelSpec) -> set[str]:
    traced, has_file = "trace" in given, "trace" in given or "data_file" in given
    applies = {
        "precision": model.reference,
        "serve_args": model.endpoint and model.endpoint.command,
        "prompt_len": not has_file,
        "output_len": not traced,
        "text_column": "data_file" in given,
        "scored_half": has_file,
        "length_scale": traced,
        "time_scale": traced and "request_rate" not in given,
        "max_concurrency": given.get("concurrency") == "search",
        "percentile": "search" in (given.get("concurrency"), given.get("request_rate")),
    }
    return {key for key in (*_IN_PROCESS_KEYS, *applies) if not applies.get(key)}
