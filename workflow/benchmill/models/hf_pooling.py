"""The modules that a sentence-transformers model runs after its encoder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from benchmill.models.hf_sentence import SavedModule, unsupported
from benchmill.models.hub import weights_file_of
from benchmill.models.weights import load_weights
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelSpec

EMBEDDING = "sentence_embedding"
# Each mode has the flag that older files give it by. Several modes are joined in this order.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


class SentenceHead(nn.Module):
    """Pools the tokens of each text, and runs the other modules on the result."""

    prompt_tokens = 0
    """The length of the prompt that starts each text."""

    def __init__(self, spec: ModelSpec, modules: Sequence[SavedModule], width: int | None) -> None:
        super().__init__()
        pooling, *later = modules
        self._modes, self._width = _modes(spec.name, pooling.config), width
        self._pools_prompt = pooling.config.get("include_prompt", True)
        self.layers = nn.Sequential(*(_layer(spec, module) for module in later))
        name = EMBEDDING
        for module in later:
            if (taken := module.config.get("module_input_name", EMBEDDING)) != name:
                raise unsupported(spec.name, f"a {module.kind} that reads {taken}")
            name = module.config.get("module_output_name") or taken
        if name not in (EMBEDDING, "scores"):
            raise unsupported(spec.name, f"a last module that writes {name}")
        self._output = EMBEDDING if name == EMBEDDING else "logits"

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> dict[str, torch.Tensor]:
        # A text's places count from 1 whichever side is padded, and padding has the place 0.
        places = (mask.cumsum(1) * mask)[..., None]
        skipped = 0 if self._pools_prompt else self.prompt_tokens
        pooled = [_pool(mode, tokens.float(), places, skipped) for mode in self._modes]
        result = self.layers(torch.cat(pooled, 1).to(tokens.dtype))
        return {self._output: result[:, : self._width] if self._width else result}


def _pool(mode: str, tokens: torch.Tensor, places: torch.Tensor, skipped: int) -> torch.Tensor:
    counted = places > skipped
    if mode == "max":
        return tokens.masked_fill(~counted, torch.finfo(torch.float16).min).amax(1)
    if mode == "cls":
        counted = places == skipped + 1
    elif mode == "lasttoken":
        counted = counted & (places == places.amax(1, keepdim=True))
    weights = counted.float() * places.float() if mode == "weightedmean" else counted.float()
    total = weights.sum(1).clamp(min=1)
    # Divided first, or the sum over a long text may overflow where a runtime computes in fp16.
    shares = weights / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)[:, None]
    return (tokens * shares).sum(1)


def _modes(name: str, config: dict[str, Any]) -> list[str]:
    if not config:
        raise TargetError(f"the Pooling of {name} has no config.json, so its mode is unknown")
    flagged = [mode for mode, flag in _MODES.items() if config.get(f"pooling_mode_{flag}")]
    given = config.get("pooling_mode") or flagged or "mean"
    modes = [given] if isinstance(given, str) else list(given)
    if unknown := [mode for mode in modes if mode not in _MODES]:
        raise unsupported(name, f"the pooling mode {unknown[0]!r}")
    return modes


class _Dense(nn.Module):
    def __init__(self, name: str, config: dict[str, Any]) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        self.activation = _activation(name, config.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, embedding: torch.Tensor) -> torch.Tensor:
        result = self.activation(self.linear(embedding))
        return result if self.residual is None else result + self.residual(embedding)


class _Normalize(nn.Module):
    def forward(self, embedding: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(embedding.float(), dim=1).to(embedding.dtype)


def _activation(name: str, path: str) -> nn.Module:
    """Nothing is imported by a name from the file."""
    kind = path.rpartition(".")[2]
    if not (path.startswith("torch.nn.") and kind in ("Identity", *nn.modules.activation.__all__)):
        raise unsupported(name, f"the activation {path}")
    return getattr(nn, kind)()


def _layer(spec: ModelSpec, module: SavedModule) -> nn.Module:
    if module.kind == "Normalize":
        return _Normalize()
    if module.kind == "Dropout":
        return nn.Dropout(module.config.get("dropout", 0.2))
    try:
        dense, config = module.kind == "Dense", module.config
        layer = _Dense(spec.name, config) if dense else nn.LayerNorm(config["dimension"])
    except KeyError as error:
        raise TargetError(f"{module.path}/config.json of {spec.name} lacks {error}") from None
    if spec.weights == "pretrained":
        load_weights(layer, spec.model_copy(update={"weights": weights_file_of(spec, module.path)}))
    elif spec.weights != "random":
        raise TargetError(
            f"{spec.weights} cannot hold the weights of {module.path}; give `hf` the folder that "
            "sentence-transformers saved, and leave out `weights`"
        )
    return layer
