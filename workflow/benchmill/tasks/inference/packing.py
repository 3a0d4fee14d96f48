"""Decide how raw samples reach a packed model: their preprocessing, and their batches."""

import traceback
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from benchmill.data.encoder import Encoder
from benchmill.models import store
from benchmill.models.batch_axes import batch_axes
from benchmill.models.buckets import buckets_of
from benchmill.models.catalog import FAMILIES
from benchmill.models.classes import class_names
from benchmill.models.padding import answer_masks
from benchmill.models.tensors import Tensors, flatten
from benchmill.models.tokens import length_limit, load_tokenizer, read_tokens, text_recipe
from benchmill.runtimes.package import Packed, PipelinePlan, Tensor
from benchmill.runtimes.session import Request
from benchmill.tasks.inference.fidelity import output_error
from benchmill.tasks.inference.spec import LIMITS, InferenceSettings

_TOKENIZER_FILE = "tokenizer.json"


class NoEncode(Exception):
    """The model takes arrays only. The message says why."""


class NoPipeline(Exception):
    """The model's samples cannot be batched and answered one by one. The message says why."""


class Feeding(NamedTuple):
    """These are the manifest's fields of the same names."""

    preprocess: dict[str, Any] | None
    no_encode: str | None
    pipeline: PipelinePlan | None
    no_pipeline: str | None


def plan_feeding(
    request: Request, packed: Packed, sample: Any, other: Tensors, folder: Path
) -> Feeding:
    """Save the tokenizer in the folder, and return all else.

    `sample` is a raw one, or None. `other` is a second batch, which shows the constant inputs.
    """
    model, facts = request.job.model.instance, request.facts
    how: dict[str, Any] = {}
    no_encode = per_token = None
    try:
        if facts.preprocess:
            how |= facts.preprocess.model_dump()
            how["image_input"] = _image_input(request)
        if isinstance(sample[0] if isinstance(sample, tuple) else sample, str):
            how |= _texts(request, packed, folder)
        if not how:
            raise NoEncode("its target ran on no texts or images")
        made = {*how.get("fields", ()), how.get("image_input")}
        rest = zip(facts.input_names, request.inputs, other, strict=True)
        values = {name: _constant(x, y) for name, x, y in rest if name not in made}
        how["constants"] = {name: value for name, value in values.items() if value is not None}
    except NoEncode as reason:
        no_encode = str(reason)
    if "tokenizer" in how and (per_token := _per_token(request, packed, how, folder)) is None:
        how["min_length"] = _measured_length(packed, how)
    if classes := class_names(model.spec, facts.classes):
        how["classes"] = classes
    try:
        plan = _pipeline(request, packed, {} if no_encode else how, per_token)
    except NoPipeline as reason:
        return Feeding(how or None, no_encode, None, str(reason))
    return Feeding(how or None, no_encode, plan, None)


def _pipeline(
    request: Request, packed: Packed, how: dict[str, Any], per_token: dict[str, list[str]] | None
) -> PipelinePlan:
    job, size = request.job, request.settings.batch_size
    settings = cast(InferenceSettings, job.target.settings)
    made, constants = {*how.get("fields", ()), how.get("image_input")}, how.get("constants", {})
    fed = [x for x in packed.inputs if x.name not in constants]
    if how and (left := [x.name for x in fed if x.name not in made]):
        raise NoPipeline(f"its input {left[0]} comes from no text or image, and has no fixed value")
    if request.shapes_vary:
        raise NoPipeline("the shape of an output depends on the input's values")
    for x in (*fed, *packed.outputs):
        if x.measured_shape[:1] != [size]:
            raise NoPipeline(f"the first axis of {x.name} is not the batch")
    # Such an output sets each sample against the others, as CLIP's scores do.
    pairwise = [x.name for x in packed.outputs if x.shape[0] in [*map(str, x.shape[1:])]]
    if size > 1 and pairwise:
        raise NoPipeline(f"two axes of {pairwise[0]} are the batch")
    if size > 1 and not how and any(size in x.measured_shape[1:] for x in fed):
        axes = batch_axes(job.model.instance, request.facts.input_names, request.inputs, size)
        if wrong := [x.name for x in fed if axes[x.name] != 0]:
            raise NoPipeline(f"the first axis of {wrong[0]} is not the batch")
    static = request.settings.cuda_graph or packed.has_buckets or bool(settings.buckets)
    buckets = []
    if "tokenizer" in how:
        measured, length = _measured_length(packed, how), _ids(packed, how).shape[1]
        can_vary = per_token is not None and (packed.has_buckets or isinstance(length, str))
        if can_vary and static and settings.bucket_count > 1:
            buckets = buckets_of(job.model, settings.bucket_count)
        elif static or not can_vary or (settings.boundary == "raw" and not settings.real_lengths):
            buckets = [measured]
    return PipelinePlan(
        batch_size=size,
        streams=settings.streams,
        max_delay=settings.max_delay,
        full_batches=static or bool(pairwise) or any(isinstance(x.shape[0], int) for x in fed),
        buckets=buckets,
        per_token=per_token or {"inputs": [], "outputs": []},
    )


@torch.no_grad()
def _per_token(
    request: Request, packed: Packed, how: dict[str, Any], folder: Path
) -> dict[str, list[str]] | None:
    """Name the tensors that follow a text's length, or return None if it must keep its padding.

    The fp32 model decides that, so that all targets of one model get the same lengths.
    """
    stored, facts = request.job.model, request.facts
    independent = FAMILIES[stored.instance.spec.family].independent_samples
    encoder = Encoder([x.model_dump() for x in packed.inputs], how, folder)
    samples = [encoder.blank()] * (1 if independent else request.settings.batch_size)
    lengths = _measured_length(packed, how), len(samples[0].ids)
    masked = {"attention_mask", "padding_mask", "lengths"} & {*how["fields"].values()}
    if not (masked and 0 < lengths[1] < lengths[0]):
        return None
    module = store.load_module(stored, request.settings.batch_size, mapped=True)
    feeds = [
        tuple(
            torch.from_numpy(array).to(like.dtype)
            for array, like in zip(
                encoder.collate(samples, length).values(), request.inputs, strict=True
            )
        )
        for length in lengths
    ]
    try:
        padded, short = (flatten(module(*feed)) for feed in feeds)
    except Exception:  # A model may fail in any way on a length that it was not made for.
        traceback.print_exc()
        return None
    masks = dict(enumerate(answer_masks(facts, feeds[0], padded)))
    own = slice(-lengths[1], None) if how["padding"]["direction"] == "left" else slice(lengths[1])
    cut = tuple(x if masks.get(n) is None else x[:, own] for n, x in enumerate(padded))
    if [x.shape for x in cut] != [x.shape for x in short]:
        return None
    if not output_error(short, cut, exact=True) <= LIMITS["fp32"]:
        return None
    sides = {"inputs": (facts.input_names, *feeds), "outputs": (facts.output_names, padded, short)}
    return {
        side: [name for name, x, y in zip(*parts, strict=True) if x.shape != y.shape]
        for side, parts in sides.items()
    }


def _ids(packed: Packed, how: dict[str, Any]) -> Tensor:
    return next(x for x in packed.inputs if how["fields"].get(x.name) == "input_ids")


def _measured_length(packed: Packed, how: dict[str, Any]) -> int:
    return _ids(packed, how).measured_shape[1]


def _image_input(request: Request) -> str:
    inputs = zip(request.facts.input_names, request.inputs, strict=True)
    names = [name for name, x in inputs if x.ndim == 4 and {x.shape[1], x.shape[3]} & {1, 3}]
    if len(names) != 1:
        raise NoEncode(f"the model has {len(names)} inputs with the shape of images")
    return names[0]


def _texts(request: Request, packed: Packed, folder: Path) -> dict[str, Any]:
    stored, names = request.job.model, request.facts.input_names
    tokenizer = load_tokenizer(stored.instance)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise NoEncode(f"its {type(tokenizer).__name__} runs only inside transformers")
    tokenizer.backend_tokenizer.save(str(folder / _TOKENIZER_FILE))
    how = text_recipe(stored.instance.spec, tokenizer, names, [x.shape for x in request.inputs])
    fixed, measured = isinstance(_ids(packed, how).shape[1], int), how.pop("length")
    # Scores that came from cut texts hold only for texts that are cut alike.
    cut = stored.instance.texts and read_tokens(stored.folder).lengths.max() > how["max_length"]
    if not (fixed or cut):
        limits = [length_limit(tokenizer)]
        if stored.instance.spec.family == "hf":
            limits.append(getattr(store.load_module(stored), "most_tokens", None))
        how["max_length"] = min(filter(None, limits), default=measured)
    # On a GPU, another length would miss the specialised session.
    least = measured if fixed or request.job.device != "cpu" else 1
    return how | {"tokenizer": _TOKENIZER_FILE, "min_length": least}


def _constant(first: torch.Tensor, second: torch.Tensor) -> Any:
    """Return the one number, or the one row of numbers, that an input always holds, if it does."""
    if first.numel() == 0:
        return 0
    for value in (first.flatten()[0], first[(0,) * (first.ndim - 1)]):
        if (first == value).all() and (second == value).all():
            return value.tolist()
    return None
