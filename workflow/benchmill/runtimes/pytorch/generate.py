"""Generate on PyTorch: our own greedy loop over a static cache."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmill.machine.device import Device
from benchmill.models import causal
from benchmill.models.decoders import shape_of
from benchmill.models.tensors import weight_type
from benchmill.results.samples import Findings
from benchmill.results.status import TargetError
from benchmill.runtimes import torch_modes
from benchmill.runtimes.generator import (
    Footprint,
    GenerationRequest,
    all_logits_of,
    last_logits,
    uncached_logits,
)
from benchmill.runtimes.pytorch import attention
from benchmill.runtimes.pytorch.spec import WEIGHT_ONLY
from benchmill.spec.jobs import MeasureJob

# torchao skips a layer whose width is no multiple of the group, and its default is 128.
_INT4_GROUP = 32
# The capture of a CUDA graph runs the step a few times, and each takes a place in the cache.
_MIN_CACHE_LEN = 8


class TorchGenerator:
    def __init__(self, request: GenerationRequest) -> None:
        job, settings, device, threads, prompts, length = request
        self._device, self._settings = device, settings
        torch_modes.set_switches(settings.precision, threads)
        # torchao's weight-only kernels take bf16.
        dtype = (
            torch.bfloat16 if settings.precision in WEIGHT_ONLY else weight_type(settings.precision)
        )
        self._module = module = causal.load(job.model.instance, device.place, dtype)
        if settings.precision in WEIGHT_ONLY:
            _quantize(module, settings.precision, device)
        replayed = bool(settings.compile or settings.cuda_graph)
        self._cache = _static_cache(module.config, max(length, _MIN_CACHE_LEN), replayed)
        arguments = inspect.signature(module.forward).parameters
        name = "cache" if "cache" in arguments else "past_key_values"
        self._options = {name: self._cache, "use_cache": True, **last_logits(module, 1)}
        self._prompts = prompts.to(device.place)
        self._tokens = self._prompts[:, :1].clone()
        self._metrics: dict[str, float] = {}

        attention.install()
        self._flash: attention.Flash | None = None
        self._advance(self._tokens)  # The cache is allocated by its first use.
        first = self._cache.layers[0]
        if _sees_whole_cache(job, module.config) and attention.has_flash_kernel(first.keys):
            self._flash = attention.Flash(first.keys)
            self._flash.verify(first.keys, first.values, module.config.num_attention_heads)
        self.step: Callable[[], torch.Tensor] = self._step
        if settings.compile:
            self._compile(job)
        if settings.cuda_graph:
            self.step = device.capture(self.step)
        self.footprint = _footprint(module, self._cache, len(prompts))

    def reset(self) -> None:
        self._cache.reset()

    def prefill(self) -> None:
        self._advance(self._prompts)

    def forced(self, tokens: torch.Tensor) -> Iterator[torch.Tensor]:
        self.reset()
        yield self._advance(self._prompts)
        for column in tokens.T[:-1]:
            self._tokens.copy_(column[:, None])
            yield self.step()

    def all_logits(self, sequences: torch.Tensor, steps: int) -> torch.Tensor:
        return all_logits_of(self._module, sequences, steps)

    def cached_tokens(self) -> int | None:
        return int(self._cache.get_seq_length())

    def uncached(self, sequence: torch.Tensor) -> torch.Tensor:
        return uncached_logits(self._module, sequence, 1)[0]

    def describe(self) -> Findings:
        findings = torch_modes.switches(self._settings.precision, self._device)
        evidence = {
            "attention": self._module.config._attn_implementation,
            "decoding_attention": "flash" if self._flash else "masked",
        }
        if self._settings.precision == "int4" and self._device.place.type == "cuda":
            findings.notes.append("PyTorch's int4 kernel is for a few rows, so its TTFT is long")
        return findings | Findings(metrics=self._metrics, evidence=evidence)

    def _step(self) -> torch.Tensor:
        return self._advance(self._tokens)

    def _advance(self, ids: torch.Tensor) -> torch.Tensor:
        """The tokens and the position stay on the device, so a step can be replayed as it is."""
        options = self._options
        if self._flash and ids.shape[1] == 1:
            options = options | self._flash.arguments(self._cache.get_seq_length() + 1)
        logits = self._module(input_ids=ids, **options).logits[:, -1]
        self._tokens.copy_(logits.argmax(dim=-1, keepdim=True))
        return logits

    def _compile(self, job: MeasureJob) -> None:
        on_gpu, settings = self._device.place.type == "cuda", self._settings
        # These let Inductor fuse an int8 weight's conversion into its product with one row, and
        # with several. Unfused, a step would move 5 bytes for each weight.
        options = {
            "coordinate_descent_tuning": on_gpu,
            "max_autotune_gemm": on_gpu
            and settings.precision == "int8"
            and settings.batch_size > 1,
        }
        self.step = torch.compile(self._step, dynamic=False, options=dict(options))
        self._metrics["compile_time"] = torch_modes.compile_time(job, self.step, self._device)


open_generator = TorchGenerator


def _sees_whole_cache(job: MeasureJob, config: Any) -> bool:
    """Tell whether attention is Llama's, with no window that hides the older tokens."""
    return shape_of(job.model.instance) is not None and not getattr(config, "sliding_window", None)


def _static_cache(config: Any, length: int, replayed: bool) -> Any:
    from transformers.cache_utils import StaticCache, StaticLayer

    try:
        cache = StaticCache(config, length)
        if not all(isinstance(layer, StaticLayer) for layer in cache.layers):
            raise ValueError("some of its layers keep a state of another kind")
    except (KeyError, ValueError, AttributeError) as error:
        raise TargetError(f"{config.model_type} has no static key-value cache: {error}") from None
    # A sliding layer counts its position in Python, which a replay would miss. The mask still
    # applies the window.
    for index, layer in enumerate(cache.layers):
        if layer.is_sliding and (replayed or layer.max_cache_len == length):
            cache.layers[index] = StaticLayer(length)
    return cache


def _quantize(module: torch.nn.Module, precision: str, device: Device) -> None:
    from torchao import quantization

    # By default, each of these would change Inductor's settings for the whole process.
    if precision == "int8":
        config = quantization.Int8WeightOnlyConfig(set_inductor_config=False)
    elif device.place.type == "cuda":  # The default packing needs a further package.
        config = quantization.Int4WeightOnlyConfig(
            _INT4_GROUP, set_inductor_config=False, int4_packing_format="tile_packed_to_4d"
        )
    else:
        from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

        config = PrototypeInt4WeightOnlyConfig(_INT4_GROUP, set_inductor_config=False)

    def fits(layer: torch.nn.Module, _: str) -> bool:
        """The CPU's int4 kernel packs 16 outputs together."""
        packs = precision == "int8" or device.place.type == "cuda"
        return isinstance(layer, torch.nn.Linear) and (packs or layer.out_features % 16 == 0)

    quantization.quantize_(module, config, fits)


def _footprint(module: Any, cache: Any, rows: int) -> Footprint:
    """A step reads one row of an embedding table, and only the experts that it routes to."""
    routed = getattr(module.config.get_text_config(), "num_experts_per_tok", None)
    read = weights = quantized = 0.0
    for layer in module.modules():
        for weight in () if isinstance(layer, torch.nn.Embedding) else layer.parameters(False):
            share = 1 - (1 - routed / len(weight)) ** rows if routed and weight.ndim == 3 else 1.0
            read += share * _bytes_of(weight)
            weights += share * weight.numel()
            quantized += share * weight.numel() * hasattr(weight, "__tensor_flatten__")
    used = [layer for layer in cache.layers if layer.is_initialized]
    per_token = sum(x[0, :, 0].nbytes for layer in used for x in (layer.keys, layer.values))
    return Footprint(read, per_token, quantized / weights)


def _bytes_of(tensor: Any) -> int:
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.nbytes
    return sum(_bytes_of(getattr(tensor, part)) for part in tensor.__tensor_flatten__()[0])
