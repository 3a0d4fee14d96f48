"""A Hugging Face model of text, images or speech, by hub id or folder."""

import inspect
from contextlib import suppress
from typing import Any

import torch
import transformers
from transformers import AutoModel, AutoModelForTextEncoding, PreTrainedModel

from benchmill.models.catalog import SEQ_LEN
from benchmill.models.hf_config import USE_A_FACTORY, config_problem
from benchmill.models.hf_images import Recipe, require_recipe
from benchmill.models.hf_pooling import SentenceHead
from benchmill.models.hf_sentence import later_modules, sentence_settings, unsupported
from benchmill.models.hf_weights import load_config, load_pretrained, require_unused
from benchmill.models.hub import folder_of
from benchmill.models.inputs import Named
from benchmill.models.repair import repair
from benchmill.models.tensors import Tensors
from benchmill.models.tokens import (
    NoTokenizer,
    fitted_length,
    length_limit,
    load_tokenizer,
    padding_id,
    prompt_length,
)
from benchmill.models.weights import load_weights
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelInstance, ModelSpec, Preprocess

# Vocabularies start with special and unused tokens, which no text is made of.
_FIRST_ORDINARY_TOKEN = 1000
_SECOND_OF_SPEECH = 16_000
_DECODER_TOKENS = 32
# With these heads, an encoder and decoder make the decoder's input themselves, from the text.
_OWN_DECODER_INPUT = ("ForSequenceClassification", "ForQuestionAnswering")


class HubModel(Named):
    """Passes its tensors on by name. Subclasses say what those are, and draw them."""

    usual_length: int | None = None
    """The default of `seq_len`, or None if the model takes no sequence."""
    most_tokens: int | None = None
    """The longest text that it takes, if it has a limit."""

    def __init__(self, body: PreTrainedModel) -> None:
        super().__init__()
        self.body = body
        self.input_names = (body.main_input_name,)
        if body.config.is_encoder_decoder and _takes(body, "decoder_input_ids"):
            self.input_names += ("decoder_input_ids",)
            self.usual_length = min(_DECODER_TOKENS, _max_tokens(body) or _DECODER_TOKENS)

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.body(**dict(zip(self.input_names, inputs, strict=False)), return_dict=True)

    def draw(self, model: ModelInstance, batch: int) -> Tensors:
        first = torch.randn(batch, *self.sample_shape(model))
        return (first, self.tokens(model, batch)) if len(self.input_names) > 1 else (first,)

    def sample_shape(self, model: ModelInstance) -> tuple[int, ...]:
        raise NotImplementedError

    def tokens(self, model: ModelInstance, batch: int, with_end: bool = False) -> torch.Tensor:
        """Draw ordinary tokens, with no padding. Some heads read the state at an end token."""
        config, length = _text_config(self.body), model.seq_len or self.usual_length or SEQ_LEN
        if length > (limit := _max_tokens(self.body) or length):
            raise TargetError(f"{model.spec.name} takes at most {limit} tokens; lower `seq_len`")
        first = min(_FIRST_ORDINARY_TOKEN, config.vocab_size // 2)
        tokens = torch.randint(first, config.vocab_size, (batch, length))
        special = [_token(config, kind) for kind in ("pad", "eos")]
        ordinary = next(token for token in range(first, first + 3) if token not in special)
        for token in special:
            if token is not None:
                tokens[tokens == token] = ordinary
        if with_end and (end := _token(config, "eos")) is not None and end < config.vocab_size:
            tokens[:, -1] = end
        return tokens


class TextModel(HubModel):
    _counts_positions = False

    def __init__(self, body: PreTrainedModel) -> None:
        super().__init__(body)
        self._feeds_decoder = len(self.input_names) > 1 and not _name(body).endswith(
            _OWN_DECODER_INPUT
        )
        names = ["input_ids", "attention_mask"]
        if getattr(body.config, "type_vocab_size", 0) > 1 and _takes(body, "token_type_ids"):
            names.append("token_type_ids")
        self.input_names = tuple(names)
        positions = _max_tokens(body) or getattr(body.config, "max_position_embeddings", 0)
        self.most_tokens = positions if positions > 0 else None
        self.usual_length = min(SEQ_LEN, self.most_tokens or SEQ_LEN)

    def follow(self, tokenizer: Any, model: ModelInstance) -> None:
        """Make the answer for a padded text that for the text alone."""
        body, config = self.body, _text_config(self.body)
        if _name(body).endswith("ForSequenceClassification") and not body.config.is_encoder_decoder:
            body.config.pad_token_id = config.pad_token_id = padding_id(model.spec, tokenizer)
        # XLNet has token types, and no table of them.
        typed = "token_type_ids" in tokenizer.model_input_names and _takes(body, "token_type_ids")
        if typed and not hasattr(config, "type_vocab_size"):
            self.input_names += ("token_type_ids",)
        # RoBERTa finds positions from the padding by itself.
        own = any(hasattr(layer, "create_position_ids_from_input_ids") for layer in body.modules())
        left = tokenizer.padding_side == "left"
        self._counts_positions = left and _takes(body, "position_ids") and not own
        most = min(self.usual_length or SEQ_LEN, length_limit(tokenizer) or SEQ_LEN)
        self.usual_length = fitted_length(model, tokenizer, most) if model.texts else most

    def forward(self, *inputs: torch.Tensor) -> Any:
        named = dict(zip(self.input_names, inputs, strict=False))
        if self._counts_positions:
            named["position_ids"] = (inputs[1].cumsum(1) - 1).clamp(min=0)
        if self._feeds_decoder:
            named["decoder_input_ids"] = inputs[0]
        return self.body(**named, return_dict=True)

    def draw(self, model: ModelInstance, batch: int) -> Tensors:
        tokens = self.tokens(model, batch, with_end=self.body.config.is_encoder_decoder)
        return (tokens, torch.ones_like(tokens), torch.zeros_like(tokens))[: len(self.input_names)]


class SentenceModel(TextModel):
    """An encoder with the later modules of sentence-transformers."""

    def __init__(self, body: PreTrainedModel, head: SentenceHead) -> None:
        super().__init__(body)
        self.head = head

    def follow(self, tokenizer: Any, model: ModelInstance) -> None:
        super().follow(tokenizer, model)
        self.head.prompt_tokens = prompt_length(tokenizer)

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.head(super().forward(*inputs).last_hidden_state, inputs[1])


class ImageModel(HubModel):
    recipe: Recipe | None = None
    """What its image processor does, if that can be reproduced."""

    def sample_shape(self, model: ModelInstance) -> tuple[int, ...]:
        config = _part(self.body.config, "vision_config", "encoder")
        usual = self.recipe.sides if self.recipe else getattr(config, "image_size", 224)
        size = model.image_size or usual
        sides = (size, size) if isinstance(size, int) else tuple(size)
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        return (*frames, getattr(config, "num_channels", 3), *sides)


class ImageTextModel(ImageModel):
    """CLIP and its like. A sample is an image and a text."""

    def __init__(self, body: PreTrainedModel) -> None:
        super().__init__(body)
        self.input_names = ("input_ids", "attention_mask", "pixel_values")
        self.most_tokens = _max_tokens(body)
        self.usual_length = min(SEQ_LEN, self.most_tokens or SEQ_LEN)

    def forward(self, *inputs: torch.Tensor) -> Any:
        outputs = dict(super().forward(*inputs))
        # All pairs are scored, and each sample keeps its own, so that samples stay independent.
        own = torch.arange(inputs[0].shape[0], device=inputs[0].device)[:, None]
        scores = (key for key in ("logits_per_image", "logits_per_text") if key in outputs)
        return outputs | {key: outputs[key].gather(1, own) for key in scores}

    def draw(self, model: ModelInstance, batch: int) -> Tensors:
        tokens = self.tokens(model, batch, with_end=True)
        return tokens, torch.ones_like(tokens), torch.randn(batch, *self.sample_shape(model))


class WaveformModel(HubModel):
    def __init__(self, body: PreTrainedModel) -> None:
        super().__init__(body)
        if len(self.input_names) > 1 or not hasattr(body.config, "conv_stride"):
            raise _unknown_sound(body)
        self.usual_length = _SECOND_OF_SPEECH

    def sample_shape(self, model: ModelInstance) -> tuple[int, ...]:
        # A smoke run's few steps are shorter than one frame.
        return (_SECOND_OF_SPEECH if model.shallow else model.seq_len or _SECOND_OF_SPEECH,)


class WhisperModel(HubModel):
    def __init__(self, body: PreTrainedModel) -> None:
        super().__init__(body)
        if body.config.model_type != "whisper":
            raise _unknown_sound(body)

    def sample_shape(self, model: ModelInstance) -> tuple[int, ...]:
        return self.body.config.num_mel_bins, 2 * self.body.config.max_source_positions


_BY_MAIN_INPUT = {
    "input_ids": TextModel,
    "pixel_values": ImageModel,
    "input_values": WaveformModel,
    "input_features": WhisperModel,
}


def build(model: ModelInstance) -> torch.nn.Module:
    spec = model.spec
    name = str(spec.path or spec.source)
    later = later_modules(name, folder_of(spec))
    config, missing = _read_config(name, spec), list[str]()
    # sentence-transformers runs the bare encoder, whichever head its config names.
    kind = None if later else _architecture(name, config)
    auto = _encoder_class(name, config) if later else AutoModel
    if spec.weights == "pretrained":
        body, missing = load_pretrained(kind or auto, spec, config, torch.float32)
    else:
        body = (kind(config) if kind else auto.from_config(config)).float()
        if spec.weights != "random":
            load_weights(body, spec)
    paired = hasattr(body, "text_model") and hasattr(body, "vision_model")
    wrapper = ImageTextModel if paired else _BY_MAIN_INPUT.get(str(body.main_input_name))
    if wrapper is None:
        raise TargetError(
            f"{name} takes {body.main_input_name}, and `hf` knows text, images and speech; "
            f"{USE_A_FACTORY}"
        )
    if later:
        if wrapper is not TextModel:
            raise unsupported(name, f"an encoder that takes more than text, {_name(body)}")
        head = SentenceHead(spec, later, sentence_settings(folder_of(spec)).width)
        missing = [key for key in missing if not key.startswith("pooler.")]  # Its result is unused.
    module = (SentenceModel(body, head) if later else wrapper(body)).eval()
    if isinstance(module, TextModel):
        with suppress(NoTokenizer):  # It can still be timed. A `data_file` raises this error.
            module.follow(load_tokenizer(model), model)
    if isinstance(module, ImageModel):
        with suppress(TargetError):  # It can still be timed. `data_dir` raises this error.
            module.recipe = require_recipe(model)
    require_unused(name, body, missing, lambda: module(*module.draw(model, 1)))
    only_images = module.input_names == ("pixel_values",)
    if only_images and spec.weights == "random" and not model.for_training:
        repair(module, module.sample_shape(model))
    return module


def sample(model: ModelInstance, module: HubModel, batch: int) -> Tensors:
    return module.draw(model, batch)


def preprocess(model: ModelInstance, module: HubModel) -> Preprocess | None:
    if not (isinstance(module, ImageModel) and module.recipe):
        return None
    is_video = len(module.sample_shape(model)) > 3
    return None if is_video else module.recipe.how


def _read_config(name: str, spec: ModelSpec) -> Any:
    config = load_config(spec)
    if problem := config_problem(config.to_dict()):
        raise TargetError(f"{name} {problem}")
    config.use_cache = _part(config, "decoder").use_cache = False
    if spec.num_classes:
        config.num_labels = spec.num_classes
    classifies = any(x.endswith("ForSequenceClassification") for x in config.architectures or ())
    if classifies and _token(config, "pad") is None:
        # Without a padding token it cannot find the last token of each text in a batch.
        config.pad_token_id = _token(config, "eos") or 0
    return config


def _architecture(name: str, config: Any) -> Any:
    """Return the class that the config names, or None if it names none."""
    if not config.architectures:
        return None
    if (kind := getattr(transformers, config.architectures[0], None)) is None:
        raise TargetError(
            f"{name} is a {config.architectures[0]}, which transformers {transformers.__version__} "
            f"lacks, so its head would be left out; {USE_A_FACTORY}"
        )
    return kind


def _encoder_class(name: str, config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:  # T5's has no decoder.
        return AutoModelForTextEncoding
    if config.is_encoder_decoder:
        raise unsupported(name, f"the encoder of a {config.model_type}")
    return AutoModel


def _unknown_sound(body: PreTrainedModel) -> TargetError:
    return TargetError(f"`hf` cannot draw the sound that {_name(body)} takes; {USE_A_FACTORY}")


def _name(body: PreTrainedModel) -> str:
    return type(body).__name__


def _takes(body: PreTrainedModel, argument: str) -> bool:
    return argument in inspect.signature(body.forward).parameters


def _text_config(body: PreTrainedModel) -> Any:
    return _part(body.config, "text_config", "decoder")


def _part(config: Any, *names: str) -> Any:
    """Return the config of one half of a model that has two, or else the whole config."""
    parts = (getattr(config, name, None) for name in names)
    return next((x for x in parts if isinstance(x, transformers.PretrainedConfig)), config)


def _token(config: Any, kind: str) -> int | None:
    token = getattr(config, f"{kind}_token_id", None)
    return next(iter(token), None) if isinstance(token, list) else token


def _max_tokens(body: PreTrainedModel) -> int | None:
    """Return the length of the model's table of positions, if it has learnt one."""
    config = _text_config(body)
    limit = getattr(config, "max_position_embeddings", None)
    limit = limit or getattr(config, "max_target_positions", None)
    for name, layer in getattr(body, "text_model", body).named_modules():
        is_table = isinstance(layer, torch.nn.Embedding) and ("position" in name or "wpe" in name)
        if limit and is_table and layer.num_embeddings >= limit:
            # RoBERTa counts positions from after its padding token.
            skipped = 0 if layer.padding_idx is None else layer.padding_idx + 1
            return min(limit, layer.num_embeddings - skipped)
    return None
