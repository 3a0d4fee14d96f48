"""Generation in this process: one call reads a batch of prompts and generates all their tokens."""

from pathlib import Path
from time import perf_counter_ns
from typing import Any, cast

import torch

from benchmill.machine import host
from benchmill.machine.caches import last_cache_bytes
from benchmill.machine.device import Device
from benchmill.models import causal
from benchmill.models.decoders import context_in, shape_of
from benchmill.results.samples import CaseSamples, Findings, Series
from benchmill.results.status import Invalid, Skipped, TargetError
from benchmill.runtimes.generator import GenerationRequest, TextGenerator, all_logits_of
from benchmill.runtimes.registry import RUNTIMES
from benchmill.runtimes.session import RunOptions, with_graph_if_possible
from benchmill.runtimes.torch_modes import set_switches
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.generation import fidelity
from benchmill.tasks.generation.ceiling import memory_bandwidth
from benchmill.tasks.generation.in_process import LIMITS, QUANTIZED
from benchmill.tasks.generation.sequences import (
    CONTEXT_TOKENS,
    make_sequences,
    make_windows,
    texts_to_score,
)
from benchmill.tasks.generation.spec import GenerationSettings
from benchmill.tasks.inference.fidelity import describe_error
from benchmill.tasks.running import Workload

_MAX_CHECKED_STEPS = 128
_MIN_QUANTIZED, _PARTLY_QUANTIZED = 0.5, 0.8
_SEQUENCES_FILE = "sequences.pt"


def _settings(job: MeasureJob) -> GenerationSettings:
    return cast(GenerationSettings, job.target.settings)


def _backend(job: MeasureJob) -> Any:
    return RUNTIMES[_settings(job).runtime].part("generate")


def _reference_file(job: MeasureJob, device: Device) -> Path:
    return job.scratch / f"reference-{device.place.index}.pt"


def _checked_rows(sequences: torch.Tensor) -> list[int]:
    return sorted({0, len(sequences) - 1})


def preload(job: MeasureJob) -> None:
    causal.preload()
    if hasattr(backend := _backend(job), "preload"):
        backend.preload(job)


def prepare(job: MeasureJob) -> None:
    """Refuse what cannot be measured, and make the prompts."""
    settings, model = _settings(job), job.model.instance
    config = causal.read_config(model)
    decoder = config.get_text_config()
    context = context_in(decoder.to_dict())
    if problem := settings.context_problem(model.spec.name, context):
        raise TargetError(problem)
    parameters = causal.count_parameters(config)
    if job.device == "cpu" and (needed := settings.weight_bytes(parameters)) > host.free_bytes():
        raise MemoryError(f"its weights alone take {needed / 2**30:,.1f} GiB")
    causal.download(model)
    tokenizer = None if model.spec.weights == "random" else causal.read_tokenizer(model)
    steps = min(settings.output_tokens, _MAX_CHECKED_STEPS)
    sequences, kind = make_sequences(
        tokenizer,
        decoder.vocab_size,
        settings.batch_size,
        settings.prompt_tokens,
        steps,
        model.seed,
    )
    shared = {"sequences": sequences, "kind": kind, "parameters": parameters}
    if kind == "text":
        texts = texts_to_score(settings.chats(), settings.scored_half)
        sizes = decoder.vocab_size, context
        shared["windows"] = make_windows(tokenizer, texts, *sizes, job.target.smoke)
    elif settings.data_file:
        raise TargetError(f"`data_file` needs trained weights and a tokenizer on {model.spec.name}")
    torch.save(shared, job.scratch / _SEQUENCES_FILE)


@torch.no_grad()
def save_reference(job: MeasureJob, device: Device, threads: int) -> None:
    """Save the logits of one uncached fp32 pass, and the bandwidth, while the device is empty."""
    set_switches("fp32", threads)
    shared = torch.load(job.scratch / _SEQUENCES_FILE)
    shared["bandwidth"], shared["bandwidth_is"] = memory_bandwidth(device, job.target.smoke)
    sequences, module = shared["sequences"], causal.load(job.model.instance, device.place)
    steps = sequences.shape[1] - _settings(job).prompt_tokens
    with causal.computing_in_fp32(module):
        shared["logits"] = all_logits_of(module, sequences[_checked_rows(sequences)], steps)
        if (text := shared.get("windows")) is not None:
            shared["text_logits"] = all_logits_of(module, text, text.shape[1] - CONTEXT_TOKENS)
    if not shared["logits"].isfinite().all():
        raise Invalid("the model gives NaN or infinity in fp32, so nothing can be checked")
    torch.save(shared, _reference_file(job, device))


class _FirstToken:
    """A stopwatch that the call stops itself, so that each timed call also has its TTFT."""

    started = arrived = 0

    def start(self) -> None:
        self.started = perf_counter_ns()

    def stop(self) -> None:
        pass

    def elapsed_ns(self) -> int:
        return self.arrived - self.started


class Generation(Workload):
    def __init__(self, job: MeasureJob, device: Device, threads: int) -> None:
        self._job, self._device = job, device
        self._settings = settings = _settings(job)
        self._limit = job.target.effort.max_error or LIMITS[settings.precision]
        self._applied = Findings()
        if settings.cuda_graph == "auto":
            # Other architectures may wait for the GPU within a step, as mixtures of experts do.
            like_llama = shape_of(job.model.instance) is not None
            capturable = RUNTIMES[settings.runtime].captures_decoding(settings.precision)
            graphed = job.device == "cuda" and like_llama and capturable
            self._applied.applied["cuda_graph"] = graphed
        self._reference = torch.load(_reference_file(job, device), mmap=True)
        self._sequences = self._reference["sequences"]
        torch.set_grad_enabled(False)
        prompts = self._sequences[:, : settings.prompt_tokens]

        def open_generator() -> TextGenerator:
            options = RunOptions.of(job)._replace(**self._applied.applied)
            length = settings.prompt_tokens + settings.output_tokens
            request = GenerationRequest(job, options, device, threads, prompts, length)
            return _backend(job).open_generator(request)

        self._generator = with_graph_if_possible(open_generator, self._applied)
        self.stopwatch = self._first_token = _FirstToken()
        self.samples_per_call = rows = settings.batch_size
        tokens = rows * settings.output_tokens
        self.work = {"latency_mean": 1.0, "throughput": rows, "token_throughput": tokens}

    def stage(self) -> None:
        self._generator.reset()

    def call(self) -> None:
        self._generator.prefill()
        self._device.synchronize()
        self._first_token.arrived = perf_counter_ns()
        for _ in range(self._settings.output_tokens - 1):
            self._generator.step()

    def check(self) -> dict[str, float]:
        return {"output_error": self._judge(self._forced_logits())["output_error"]}

    def describe(self) -> Findings:
        settings, reference, footprint = self._settings, self._reference, self._generator.footprint
        evidence = {
            "tokens": reference["kind"],
            "error_limit": self._limit,
            "bytes_per_step": self._bytes_per_step(),
            f"{reference['bandwidth_is']}_bandwidth": reference["bandwidth"],
        }
        findings = Findings(metrics={"parameters": reference["parameters"]}, evidence=evidence)
        findings |= self._applied
        if self._job.device == "cpu" and self._bytes_per_step() <= last_cache_bytes():
            findings.flags.append("cache-resident")
        if settings.precision in QUANTIZED:
            findings.metrics["quantized_share"] = footprint.quantized_share
            if footprint.quantized_share < _PARTLY_QUANTIZED:
                findings.flags.append("partly-quantized")
        return findings | self._generator.describe()

    def inspect(self) -> Findings:
        precision, share = self._settings.precision, self._generator.footprint.quantized_share
        if precision in QUANTIZED and share < _MIN_QUANTIZED:
            raise Skipped(
                f"only {share:.0%} of this model's weights can be quantized to {precision}"
            )
        findings, logits = self.describe(), self._forced_logits()
        findings.metrics |= self._judge(logits)
        fidelity.require_cache_length(self._generator.cached_tokens(), self._sequences.shape[1] - 1)
        if precision in QUANTIZED:
            findings.evidence["cache_error"] = error = self._cache_error(logits)
            fidelity.require_sound_cache(error)
        return findings | self._score_text()

    def split_times(self, case: CaseSamples) -> None:
        """Turn the stopwatch's series into those of TTFT and TPOT."""
        case.series["ttft"] = ttft = case.series.pop("device")
        if steps := self._settings.output_tokens - 1:
            pairs = zip(case.series["calls"].values, ttft.values, strict=True)
            tpot = Series.of([(whole - first) // steps for whole, first in pairs])
            case.series["tpot"] = tpot
            rate = self._bytes_per_step() * 1e9 / tpot.mean
            case.findings.metrics["bandwidth_share"] = rate / self._reference["bandwidth"]

    def _score_text(self) -> Findings:
        """The checked steps find faults, but are too few to hold a model to a bound on its KL."""
        if (windows := self._reference.get("windows")) is None:
            return Findings()
        tokens = windows[:, CONTEXT_TOKENS:]
        logits = self._generator.all_logits(windows, tokens.shape[1])
        source = "your data" if self._settings.data_file else "built-in text"
        return Findings(
            metrics=fidelity.score_text(logits, self._reference["text_logits"], tokens),
            evidence={"inputs": source, "scored_tokens": tokens.numel()},
        )

    def _bytes_per_step(self) -> float:
        """The cache counts as far as it is filled, on average, however much a runtime reads."""
        settings, footprint = self._settings, self._generator.footprint
        tokens = settings.batch_size * (settings.prompt_tokens + settings.output_tokens / 2)
        return footprint.weight_bytes + tokens * footprint.cache_bytes

    def _forced_logits(self) -> torch.Tensor:
        rows = _checked_rows(self._sequences)
        tokens = self._sequences[:, self._settings.prompt_tokens :]
        return torch.stack([x[rows].float().cpu() for x in self._generator.forced(tokens)], dim=1)

    def _cache_error(self, logits: torch.Tensor) -> float:
        """Hold a few of the last row's steps against whole passes of the same model."""
        last, start = logits.shape[1] - 1, self._settings.prompt_tokens
        steps = sorted({min(1, last), min(2, last), last // 2, last})
        own = [
            self._generator.uncached(self._sequences[-1, : start + step]).cpu() for step in steps
        ]
        return fidelity.logit_error(logits[-1, steps], torch.stack(own))

    def _judge(self, logits: torch.Tensor) -> dict[str, float]:
        metrics = fidelity.compare(logits, self._reference["logits"])
        if not (error := metrics["output_error"]) <= self._limit:
            raise Invalid(describe_error(error, self._limit, self._settings.precision))
        return metrics


load = Generation
