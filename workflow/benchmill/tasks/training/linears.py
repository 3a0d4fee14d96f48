"""Change the linear layers of a model's blocks: add LoRA adapters, or compute in fp8."""

import warnings
from typing import Any

import torch
from torch import nn

from benchmill.machine.imports import import_torchao_quietly
from benchmill.models.flops import is_linear
from benchmill.results.status import TargetError
from benchmill.tasks.training.blocks import blocks_of
from benchmill.tasks.training.language import is_language_model
from benchmill.tasks.training.own import unwrapped
from benchmill.tasks.training.spec import TrainingSettings

# An fp8 matmul takes only sides that are multiples of this.
_FP8_ALIGNMENT = 16


def adapt(module: nn.Module, settings: TrainingSettings) -> None:
    """Give the model the parameters that it is trained with. Its arithmetic stays as it is."""
    model = unwrapped(module)
    if settings.precision == "fp8":
        for name, layer in _in_blocks(model).items():
            if not isinstance(layer, nn.Linear):  # torchao converts no other kind.
                model.set_submodule(name, _as_linear(layer))
    if settings.lora_rank:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            _add_lora(model, settings)


def import_peft() -> Any:
    import_torchao_quietly()
    try:
        import peft
    except ImportError as error:
        raise TargetError("lora_rank needs benchmill's `lora` extra, which is peft") from error
    return peft


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def fp8_layers(module: nn.Module) -> dict[str, nn.Linear]:
    """Return the layers of an adapted model that can be converted. The head is left out."""
    return {
        name: layer
        for name, layer in _in_blocks(unwrapped(module)).items()
        if not (is_adapter(name) or any(side % _FP8_ALIGNMENT for side in layer.weight.shape))
    }


def convert_to_fp8(
    module: nn.Module, settings: TrainingSettings, emulate: bool, known_rows: bool
) -> None:
    """`known_rows` says that each layer sees all tokens of a batch, or a multiple of them."""
    from torchao.float8 import CastConfig, Float8LinearConfig, convert_to_float8_training
    from torchao.float8.config import e4m3_dtype

    if not (layers := fp8_layers(module)):
        raise TargetError(
            f"fp8 needs blocks with linear layers whose sides are multiples of {_FP8_ALIGNMENT}, "
            f"and {settings.model} has none"
        )
    gradients = CastConfig(target_dtype=e4m3_dtype if settings.fp8_format == "e4m3" else None)
    # A weight's gradient sums over the batch's tokens, and any number of them may come.
    tokens = settings.batch_size * (settings.seq_len or 1)
    aligned = known_rows and not settings.shapes_vary and tokens % _FP8_ALIGNMENT == 0
    config = Float8LinearConfig(
        cast_config_grad_output=gradients, pad_inner_dim=not aligned, emulate=emulate
    )
    convert_to_float8_training(
        unwrapped(module), module_filter_fn=lambda _, name: name in layers, config=config
    )


def _in_blocks(model: nn.Module) -> dict[str, Any]:
    """Subclasses are left out: torch's attention reads the weight of one, and never calls it."""
    return {
        name: layer
        for prefix, block in blocks_of(model).items()
        for name, layer in block.named_modules(prefix=prefix)
        if is_linear(layer) and (type(layer) is nn.Linear or not isinstance(layer, nn.Linear))
    }


def _as_linear(transposed: Any) -> nn.Linear:
    weight = transposed.weight
    layer = nn.Linear(len(weight), transposed.nf, device="meta")
    layer.weight = nn.Parameter(weight.detach().t().contiguous(), weight.requires_grad)
    layer.bias = transposed.bias
    return layer


def _add_lora(model: nn.Module, settings: TrainingSettings) -> None:
    peft = import_peft()
    if not (layers := _in_blocks(model)):
        raise TargetError(f"lora_rank needs blocks with linear layers; {settings.model} has none")
    *_, last = filter(is_linear, model.modules())
    has_head = last not in layers.values() and not is_language_model(model)
    config = peft.LoraConfig(r=settings.lora_rank, target_modules=list(layers))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # It finds GPT-2's layout by itself.
        peft.inject_adapter_in_model(config, model)
    if has_head:
        last.requires_grad_()
