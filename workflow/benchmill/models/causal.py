"""Load a causal language model in a given type, with no copy in a wider one."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from benchmill.machine.imports import import_torchao_quietly
from benchmill.models.decoders import is_causal, shape_of
from benchmill.models.hf_weights import load_config, load_pretrained
from benchmill.models.hub import folder_of
from benchmill.models.weights import listed, load_weights
from benchmill.results.files import write_text
from benchmill.results.status import TargetError
from benchmill.spec.jobs import FACTS_FILE, StoredModel
from benchmill.spec.model import ModelInstance

# Scores this much larger make attention pick out a few tokens, as a trained model's does. With
# flat attention, a wrong cache would hardly change the output.
_QUERY_GAIN = 2.0


def preload() -> None:
    """Llama's module imports nearly all that any other architecture's does."""
    import_torchao_quietly()
    importlib.import_module("transformers.models.llama.modeling_llama")
    importlib.import_module("transformers.models.auto.modeling_auto")
    importlib.import_module("transformers.utils.logging").disable_progress_bar()


def download(model: ModelInstance) -> None:
    """Fetch the files of a hub's model, once it is known to generate text."""
    if model.spec.reference:
        download(model.model_copy(update={"spec": model.spec.reference}))
    elif model.spec.family == "hf":
        read_config(model)
        folder_of(model.spec, weights=model.spec.weights == "pretrained")


def fetch(stored: StoredModel) -> None:
    """Do the work of a cluster's `fetch` job."""
    download(stored.instance)
    write_text(stored.folder / FACTS_FILE, "{}")


def read_config(model: ModelInstance) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    if model.spec.family == "decoder" and (shape := shape_of(model)):
        width = shape.hidden_size
        return AutoConfig.for_model(**shape._asdict(), initializer_range=width**-0.5)
    name, config = model.spec.path or model.spec.source, load_config(model.spec)
    classes = config.architectures or []
    wraps_decoder = config.get_text_config() is not config and not config.is_encoder_decoder
    generates = not classes or is_causal(config.to_dict()) or wraps_decoder
    if not generates or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        kind = classes[0] if classes else config.model_type
        raise TargetError(f"{name} is a {kind}, and generation needs a causal language model")
    if getattr(config, "quantization_config", None):
        raise TargetError(
            f"{name} is already quantized, so it has no fp32 reference; name the original model, "
            "and choose int8 or int4 with `precision`"
        )
    return config


def read_tokenizer(model: ModelInstance) -> Any:
    """Return None for a model that comes without one."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder_of(model.spec), trust_remote_code=False)
    except (OSError, ValueError, TypeError):
        return None


def count_parameters(config: Any) -> int:
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return sum(x.numel() for x in AutoModelForCausalLM.from_config(config).parameters())


def load(model: ModelInstance, place: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Without a `dtype`, the weights keep the type that they are stored in."""
    config, weights = read_config(model), model.spec.weights
    if weights == "pretrained":
        module = _pretrained(model, config, dtype or "auto").to(place)
    else:
        module = _from_config(model, config, place)
        for parameter in module.parameters() if dtype else ():
            parameter.data = parameter.data.to(dtype)  # Not the buffers: rotary angles need fp32.
    return module.eval().requires_grad_(False)


@contextmanager
def computing_in_fp32(module: torch.nn.Module) -> Iterator[None]:
    """Widen each layer's weights only while it runs."""
    stored: dict[torch.nn.Module, list[tuple[torch.nn.Parameter, torch.Tensor]]] = {}

    def widen(layer: torch.nn.Module, *_: object) -> None:
        stored[layer] = [(parameter, parameter.data) for parameter in layer.parameters(False)]
        for parameter, data in stored[layer]:
            parameter.data = data.float()

    def restore(layer: torch.nn.Module, *_: object) -> None:
        for parameter, data in stored.pop(layer):
            parameter.data = data

    with ExitStack() as hooks:
        for layer in module.modules():
            hooks.enter_context(layer.register_forward_pre_hook(widen))
            hooks.enter_context(layer.register_forward_hook(restore))
        yield


def _pretrained(model: ModelInstance, config: Any, dtype: Any) -> Any:
    from transformers import AutoModelForCausalLM

    module, missing = load_pretrained(AutoModelForCausalLM, model.spec, config, dtype)
    if missing:
        name = model.spec.path or model.spec.source
        raise TargetError(f"the weights of {name} lack {listed(missing)}, which would be random")
    return module


def _from_config(model: ModelInstance, config: Any, place: torch.device) -> Any:
    """Random weights are drawn on the device in bf16, so that every precision has the same ones."""
    from transformers import AutoModelForCausalLM

    is_random = model.spec.weights == "random"
    dtype = torch.bfloat16 if is_random else config.dtype or torch.float32
    torch.manual_seed(model.seed)
    with place:
        module = AutoModelForCausalLM.from_config(config, dtype=dtype)
    if not is_random:
        load_weights(module, model.spec)
    elif model.spec.family == "decoder":
        # With embeddings of deviation 1, residual branches this small keep rounding errors from
        # growing with the depth, as in a trained model.
        branch_gain = (2 / config.num_hidden_layers) ** 0.5
        # The final norm undoes the scale of a tied head, so that the logits keep theirs.
        module.model.embed_tokens.weight.data /= config.initializer_range
        module.model.norm.weight.data *= config.initializer_range**config.tie_word_embeddings
        for layer in module.model.layers:
            layer.self_attn.q_proj.weight.data *= _QUERY_GAIN
            layer.self_attn.o_proj.weight.data *= branch_gain
            layer.mlp.down_proj.weight.data *= branch_gain
    return module
