"""Turn texts into arrays by input name, with all the settings of the model's own tokenizer."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from benchmill.data.encoding import token_inputs
from benchmill.data.texts import read_labels, read_texts
from benchmill.models.classes import classes_of
from benchmill.models.hf_config import read_json
from benchmill.models.hf_sentence import SentenceSettings, sentence_settings
from benchmill.models.hub import tokenizer_folder_of
from benchmill.models.input_rules import mask_field, names_length, sets_values
from benchmill.models.tokenizer_source import tokenizer_source
from benchmill.results.files import atomic
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelInstance, ModelSpec

TOKENS_FILE = "tokens.npz"
# Tensor cores and fused attention need lengths that are multiples of this.
ALIGNMENT = 8
# A tokenizer's results take a hundred times the memory of its ids.
_TEXTS_AT_ONCE = 512
# A tokenizer that knows no limit gives a huge number.
_NO_LIMIT = 2**20

Text = str | tuple[str, str]
"""One text, or a pair."""


class NoTokenizer(TargetError):
    pass


@dataclass(frozen=True)
class Tokens:
    """The tokens of many texts, end to end. They are padded a batch at a time."""

    ids: np.ndarray
    types: np.ndarray
    starts: np.ndarray
    """Where each text starts in `ids`, and then where the last one ends."""
    lengths: np.ndarray
    """The tokens in each text before it was cut."""
    how: dict[str, Any]
    """What `token_inputs` needs, with the `length` of a batch and the `max_length` of a text."""
    labels: np.ndarray | None = None

    @property
    def cut_at(self) -> int:
        return int(self.how["max_length"])

    def batch(self, rows: Sequence[int]) -> dict[str, np.ndarray]:
        spans = [slice(self.starts[row], self.starts[row + 1]) for row in rows]
        ids, types = ([values[span] for span in spans] for values in (self.ids, self.types))
        return token_inputs(ids, types, self.how["length"], self.how)

    def save(self, path: Path) -> None:
        arrays = {key: x for key, x in vars(self).items() if isinstance(x, np.ndarray)}
        with atomic(path) as partial, partial.open("wb") as file:
            np.savez(file, allow_pickle=False, how=json.dumps(self.how), **arrays)


def read_tokens(folder: Path, name: str = TOKENS_FILE) -> Tokens:
    with np.load(folder / name) as file:
        arrays = dict(file)
    if "how" not in arrays:
        raise TargetError("an earlier release tokenised its texts; run the config again")
    return Tokens(how=json.loads(str(arrays.pop("how"))), **arrays)


def save_tokens(
    model: ModelInstance, names: Sequence[str], shapes: Sequence[Sequence[int]], folder: Path
) -> None:
    """Save the tokens of the model's `data_file`, with their labels."""
    assert model.texts
    scored = not model.spec.random_weights
    labels = read_labels(model.texts, model.columns, classes_of(model.spec)) if scored else None
    tokens = tokenize(model, names, shapes, texts_of(model))
    replace(tokens, labels=np.array(labels) if labels else None).save(folder / TOKENS_FILE)


def texts_of(model: ModelInstance) -> list[Text]:
    assert model.texts
    samples = read_texts(model.texts, model.columns)
    return [(x.text, x.text_pair) if x.text_pair else x.text for x in samples]


def tokenize(
    model: ModelInstance,
    names: Sequence[str],
    shapes: Sequence[Sequence[int]],
    texts: Sequence[Text],
) -> Tokens:
    """Cut each text to the length of the model's inputs, or to the tokenizer's limit."""
    tokenizer = load_tokenizer(model)
    how = text_recipe(model.spec, tokenizer, names, shapes)
    if how["pairs"] and not all(isinstance(text, tuple) for text in texts):
        raise TargetError(
            f"{model.spec.name} is a cross-encoder, which scores pairs of texts, but {model.texts} "
            "has one text in each row; name the second one's column as `pair_column`"
        )
    ids, types, counts, lengths = [], [], [0], []
    for some in _chunks(texts):
        rows = _encoded(tokenizer, some)
        lengths += [len(row) for row, _ in rows]
        long = [n for n, (row, _) in enumerate(rows) if len(row) > how["max_length"]]
        cut = _encoded(tokenizer, [some[n] for n in long], how["max_length"])
        for n, row in zip(long, cut, strict=True):
            rows[n] = row
        counts += [len(row) for row, _ in rows]
        ids.append(np.fromiter(chain.from_iterable(row for row, _ in rows), np.int32))
        types.append(np.fromiter(chain.from_iterable(row for _, row in rows), np.uint8))
    if max(counts) > how["max_length"]:
        raise TargetError(
            f"{how['max_length']} tokens cannot hold the special tokens of {model.spec.name}; "
            "raise `seq_len`, or a file's `dims`"
        )
    kinds = np.concatenate(types) * np.uint8(how["token_types"])
    return Tokens(np.concatenate(ids), kinds, np.cumsum(counts), np.array(lengths), how)


def text_recipe(
    spec: ModelSpec, tokenizer: Any, names: Sequence[str], shapes: Sequence[Sequence[int]]
) -> dict[str, Any]:
    """Return the settings that make a model's inputs from its tokenizer's results."""
    fields = input_fields(spec, dict(zip(names, shapes, strict=True)))
    ids = next((name for name, field in fields.items() if field == "input_ids"), None)
    if ids is None or len(shape := shapes[list(names).index(ids)]) != 2:
        raise TargetError(
            f"{spec.name} is given text, but has no input of the shape (batch, tokens) among "
            f"{', '.join(names)}; give arrays for them as an .npz"
        )
    if spec.family == "hf" and "attention_mask" not in tokenizer.model_input_names:
        # SigLIP was trained to see its padding, and so its tokenizer gives no mask.
        unmasked = "text_config" in _beside(tokenizer, "config.json")
        fields |= {"attention_mask": "ones"} if unmasked else {}
    settings = settings_of(tokenizer)
    return {
        "fields": fields,
        "prompt": settings.prompt,
        "pairs": bool(settings.pairs),
        "length": shape[1],
        "max_length": min(shape[1], length_limit(tokenizer) or shape[1]),
        "truncation_side": tokenizer.truncation_side,
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        # transformers runs a model on zeros where its tokenizer gives no token types.
        "token_types": spec.family != "hf" or "token_type_ids" in tokenizer.model_input_names,
        "padding": {
            "direction": tokenizer.padding_side,
            "pad_id": (pad := padding_id(spec, tokenizer)),
            "pad_token": tokenizer.convert_ids_to_tokens(pad),
            "pad_type_id": tokenizer.pad_token_type_id,
        },
    }


def fitted_length(model: ModelInstance, tokenizer: Any, most: int) -> int:
    """Return the length that holds the longest text, unless the model takes fewer tokens."""
    longest = 0
    for some in _chunks(texts_of(model)):
        longest = max(longest, *(len(row) for row, _ in _encoded(tokenizer, some)))
        if longest >= most:
            break
    return min(math.ceil(longest / ALIGNMENT) * ALIGNMENT, most)


def length_limit(tokenizer: Any) -> int | None:
    """Return the most tokens that the tokenizer, or sentence-transformers, gives its model."""
    limit = settings_of(tokenizer).max_length or tokenizer.model_max_length
    return int(limit) if limit < _NO_LIMIT else None


def settings_of(tokenizer: Any) -> SentenceSettings:
    return sentence_settings(Path(tokenizer.name_or_path))


def prompt_length(tokenizer: Any) -> int:
    """Return how many tokens the default prompt puts before a text, the start token included."""
    if not (prompt := settings_of(tokenizer).prompt):
        return 0
    ids = tokenizer(prompt)["input_ids"]
    return len(ids) - (ids[-1] in tokenizer.all_special_ids)


def padding_id(spec: ModelSpec, tokenizer: Any) -> int:
    """Return the id to pad with. A decoder's head finds the end of each text by it.

    An `hf` model is told the tokenizer's. Any other was built with that of its config.
    """
    config = _beside(tokenizer, "config.json")
    named = [tokenizer.pad_token_id, config.get("pad_token_id")]
    # With neither, take a special token that texts do not end with.
    last = tokenizer("a")["input_ids"][-1:]
    special = (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.unk_token_id, 0, 1)
    choices = [*named[:: 1 if spec.family == "hf" else -1], *(x for x in special if [x] != last)]
    return next(x for x in choices if x is not None and 0 <= x < config.get("vocab_size", math.inf))


def load_tokenizer(model: ModelInstance) -> Any:
    from transformers import AutoTokenizer

    advice = "set the model's `tokenizer` to a hub id or a folder that has one"
    if (source := tokenizer_source(model.spec)) is None:
        raise NoTokenizer(f"{model.spec.name} has no tokenizer; {advice}")
    folder = source if Path(source).is_absolute() else tokenizer_folder_of(model.spec)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise NoTokenizer(
            f"the tokenizer of {source} cannot be loaded; {advice}: {error}"
        ) from None
    # Given a config alone, transformers makes a tokenizer that knows almost no word.
    files = {"tokenizer.json", "tokenizer_config.json", *tokenizer.vocab_files_names.values()}
    if not any(Path(folder, name).is_file() for name in files):
        raise NoTokenizer(f"{source} has no tokenizer; {advice}")
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise NoTokenizer(f"the tokenizer of {source} has no vocabulary; {advice}")
    if settings_of(tokenizer).lower_case:
        _lower_case(tokenizer)
    return tokenizer


def _lower_case(tokenizer: Any) -> None:
    """Make it the tokenizer's own first step, so that a package's copy has it too."""
    from tokenizers import normalizers

    if not (core := getattr(tokenizer, "backend_tokenizer", None)):
        raise TargetError(f"a {type(tokenizer).__name__} cannot be made to follow `do_lower_case`")
    later = [] if core.normalizer is None else [core.normalizer]
    core.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])


def input_fields(spec: ModelSpec, shapes: dict[str, Sequence[int]]) -> dict[str, str]:
    """Return which of `token_inputs`' results each input takes, however the model spells it."""
    fields = {}
    for name, shape in shapes.items():
        lower, given = name.lower(), name in spec.inputs and sets_values(spec.inputs[name])
        if mask := mask_field(name):
            fields[name] = mask
        elif "type" in lower or "segment" in lower:
            fields[name] = "token_type_ids"
        elif "position" in lower and len(shape) == 2 and not given:
            fields[name] = "position_ids"
        elif names_length(name) and len(shape) == 1 and not given:
            fields[name] = "lengths"
    others = [name for name in shapes if name not in fields and "position" not in name.lower()]
    ids = ["input_ids"] if "input_ids" in shapes else others[:1]
    return dict.fromkeys(ids, "input_ids") | fields


def _chunks(texts: Sequence[Text]) -> Iterator[Sequence[Text]]:
    return (texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE))


def _encoded(
    tokenizer: Any, texts: Sequence[Text], most: int | None = None
) -> list[tuple[list[int], list[int]]]:
    """Return the ids and the token types of each text."""
    options = {"truncation": bool(most), "max_length": most, "return_token_type_ids": True}
    rows: dict[int, tuple[list[int], list[int]]] = {}
    prompt = settings_of(tokenizer).prompt
    for paired in (False, True):
        if places := [n for n, text in enumerate(texts) if isinstance(text, tuple) == paired]:
            chosen = [texts[n] for n in places]
            first, *second = map(list, zip(*chosen, strict=True)) if paired else [chosen]
            encoded = tokenizer([f"{prompt}{x}" for x in first], *second, **options, verbose=False)
            both = zip(encoded["input_ids"], encoded["token_type_ids"], strict=True)
            rows |= dict(zip(places, both, strict=True))
    return [rows[n] for n in range(len(texts))]


def _beside(tokenizer: Any, name: str) -> dict[str, Any]:
    file = Path(tokenizer.name_or_path, name)
    return read_json(file) if file.is_file() else {}
