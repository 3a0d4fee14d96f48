"""The shapes of causal language models: the built-in ones, and those of a config.json. No torch."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmill.models.hf_config import read_json
from benchmill.models.hf_sentence import MODULES_FILE
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelInstance, ModelSpec

_CAUSAL_CLASSES = ("ForCausalLM", "LMHeadModel")
_LIKE_LLAMA = ("llama", "mistral", "qwen2")


class Shape(NamedTuple):
    """A decoder like Llama's. The fields have the names that transformers gives them."""

    model_type: str
    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int
    num_key_value_heads: int
    intermediate_size: int
    vocab_size: int
    max_position_embeddings: int
    tie_word_embeddings: bool = False

    @property
    def key_size(self) -> int:
        """The numbers in one token's key, in one layer."""
        return self.num_key_value_heads * self.hidden_size // self.num_attention_heads

    @property
    def parameters(self) -> int:
        width = self.hidden_size
        biases = width + 2 * self.key_size if self.model_type == "qwen2" else 0
        layer = width * (2 * width + 2 * self.key_size + 3 * self.intermediate_size + 2) + biases
        tables = 1 if self.tie_word_embeddings else 2
        return self.num_hidden_layers * layer + width * (tables * self.vocab_size + 1)

    @property
    def cache_size(self) -> int:
        """The numbers that the cache holds for each token."""
        return 2 * self.num_hidden_layers * self.key_size


DECODERS = {
    "llama2-7b": Shape("llama", 32, 4096, 32, 32, 11008, 32000, 4096),
    "llama2-13b": Shape("llama", 40, 5120, 40, 40, 13824, 32000, 4096),
    "llama2-70b": Shape("llama", 80, 8192, 64, 8, 28672, 32000, 4096),
    "llama3.1-8b": Shape("llama", 32, 4096, 32, 8, 14336, 128256, 131072),
    "llama3.1-70b": Shape("llama", 80, 8192, 64, 8, 28672, 128256, 131072),
    "llama3.2-1b": Shape("llama", 16, 2048, 32, 8, 8192, 128256, 131072, True),
    "qwen2.5-0.5b": Shape("qwen2", 24, 896, 14, 2, 4864, 151936, 32768, True),
    "qwen2.5-7b": Shape("qwen2", 28, 3584, 28, 4, 18944, 152064, 32768),
    "smollm2-135m": Shape("llama", 30, 576, 9, 3, 1536, 49152, 8192, True),
}
_SMOKE_SIZES: dict[str, Any] = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 512,
    "vocab_size": 2048,
}


def shape_of(model: ModelInstance) -> Shape | None:
    """Return the shape, if it is like Llama's and is known without a download."""
    if model.spec.family == "decoder":
        return DECODERS[model.spec.source]._replace(**(_SMOKE_SIZES if model.shallow else {}))
    config = {"tie_word_embeddings": False} | config_on_disk(model.spec)
    sizes = [config.get(name) for name in Shape._fields[1:-1]]
    if config.get("model_type") in _LIKE_LLAMA and all(type(x) is int and x > 0 for x in sizes):
        return Shape._make(config[name] for name in Shape._fields)
    return None


def context_of(spec: ModelSpec) -> int | None:
    """Return the most tokens that a model takes, if that is known without a download."""
    if spec.family == "decoder":
        return DECODERS[spec.source].max_position_embeddings
    return context_in(config_on_disk(spec))


def context_in(config: dict[str, Any]) -> int | None:
    length = config.get("max_position_embeddings") or config.get("n_positions")
    return length if isinstance(length, int) else None


def is_causal(config: dict[str, Any]) -> bool:
    return any(str(name).endswith(_CAUSAL_CLASSES) for name in config.get("architectures") or ())


def config_on_disk(spec: ModelSpec) -> dict[str, Any]:
    """Return a Hugging Face model's config from its folder or the hub's cache, or else nothing."""
    with suppress(OSError, ValueError, TargetError):  # Loading the model will say what is wrong.
        if folder := folder_on_disk(spec):
            config = read_json(folder / "config.json")
            # An embedder made from a decoder still names the head that it no longer has.
            embeds = is_causal(config) and (folder / MODULES_FILE).is_file()
            return config | {"architectures": []} if embeds else config
    return {}


def folder_on_disk(spec: ModelSpec) -> Path | None:
    if spec.family != "hf" or spec.path:
        return spec.path if spec.family == "hf" else None
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(spec.source, "config.json", None, spec.commit or spec.revision)
    return Path(cached).parent if isinstance(cached, str) else None
