"""Ship what turns a user's images or texts into the model's inputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmill.deploy.export.manifest import Manifest
from benchmill.models import store
from benchmill.models.classes import class_names
from benchmill.models.tokens import length_limit, load_tokenizer, read_tokens, text_recipe
from benchmill.runtimes.session import Request

_TOKENIZER_FILE = "tokenizer.json"


class NoEncode(Exception):
    """The package takes arrays only. The message says why."""


def arguments_of(raw: Sequence[Any]) -> dict[str, list[Any]]:
    """Return what `encode` takes for these texts, pairs of texts, images, or texts with images."""
    first = raw[0] if isinstance(raw[0], tuple) else (raw[0],)
    if isinstance(first[-1], str):
        return {"texts": list(raw)}
    if isinstance(first[0], str):
        return {"texts": [text for text, _ in raw], "images": [image for _, image in raw]}
    return {"images": list(raw)}


def pack_preprocessing(
    manifest: Manifest, request: Request, of_texts: bool, other: Sequence[Any], folder: Path
) -> None:
    """Set the manifest's `preprocess`, and save the tokenizer.

    `other` is a second batch of inputs, which shows those that never change.
    """
    model, facts = request.job.model.instance, request.facts
    how: dict[str, Any] = {}
    try:
        if facts.preprocess:
            how |= facts.preprocess.model_dump()
            how["image_input"] = _image_input(request)
        if of_texts:
            how |= _texts(manifest, request, folder)
        if not how:
            raise NoEncode("its target ran on no texts or images")
        made = {*how.get("fields", ()), how.get("image_input")}
        rest = zip(facts.input_names, request.inputs, other, strict=True)
        values = {name: _constant(x, y) for name, x, y in rest if name not in made}
        how["constants"] = {name: value for name, value in values.items() if value is not None}
    except NoEncode as reason:
        manifest.no_encode = str(reason)
    if classes := class_names(model.spec, facts.classes):
        how["classes"] = classes
    manifest.preprocess = how or None


def _image_input(request: Request) -> str:
    inputs = zip(request.facts.input_names, request.inputs, strict=True)
    names = [name for name, x in inputs if x.ndim == 4 and {x.shape[1], x.shape[3]} & {1, 3}]
    if len(names) != 1:
        raise NoEncode(f"the model has {len(names)} inputs with the shape of images")
    return names[0]


def _texts(manifest: Manifest, request: Request, folder: Path) -> dict[str, Any]:
    stored, names = request.job.model, request.facts.input_names
    tokenizer = load_tokenizer(stored.instance)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise NoEncode(f"its {type(tokenizer).__name__} runs only inside transformers")
    tokenizer.backend_tokenizer.save(str(folder / _TOKENIZER_FILE))
    how = text_recipe(stored.instance.spec, tokenizer, names, [x.shape for x in request.inputs])
    fields, measured = {field: name for name, field in how["fields"].items()}, how.pop("length")
    fixed = isinstance(manifest.inputs[names.index(fields["input_ids"])].shape[1], int)
    # Scores that came from cut texts hold only for texts that are cut alike.
    cut = stored.instance.texts and read_tokens(stored.folder).lengths.max() > how["max_length"]
    if not (fixed or cut):
        limits = [length_limit(tokenizer)]
        if stored.instance.spec.family == "hf":
            limits.append(getattr(store.load_module(stored), "most_tokens", None))
        how["max_length"] = min(filter(None, limits), default=measured)
    # Another length would be compiled anew, or miss the GPU's specialised session.
    slower = request.settings.compile or request.job.device != "cpu"
    sees_padding = not fields.keys() & {"attention_mask", "padding_mask", "lengths"}
    least = measured if fixed or slower or sees_padding else 1
    return how | {"tokenizer": _TOKENIZER_FILE, "min_length": least}


def _constant(first: torch.Tensor, second: torch.Tensor) -> Any:
    """Return the one number, or the one row of numbers, that an input always holds, if it does."""
    if first.numel() == 0:
        return 0
    for value in (first.flatten()[0], first[(0,) * (first.ndim - 1)]):
        if (first == value).all() and (second == value).all():
            return value.tolist()
    return None
