"""Decide whether built-in texts and photographs can fill all of a model's inputs."""

from collections.abc import Sequence

from pydantic import BaseModel

from benchmill.models.tensors import Tensors
from benchmill.models.tokenizer_source import tokenizer_source
from benchmill.models.tokens import NoTokenizer, input_fields, load_tokenizer, settings_of
from benchmill.spec.model import ModelInstance


class KnownInputs(BaseModel):
    """The inputs that built-in samples fill. If there are none, the inputs are synthetic."""

    text: dict[str, str] = {}
    """Which of the tokenizer's results each input takes."""
    pairs: bool | None = None
    """Whether every sample is a pair of texts, or none is. By default some are, if it has types."""
    image: str = ""
    obstacle: str = ""
    """Why a trained model has synthetic inputs."""

    @property
    def title(self) -> str:
        kinds = ["text"] * bool(self.text) + ["photographs"] * bool(self.image)
        return f"built-in {' and '.join(kinds)}" if kinds else "synthetic"

    def __bool__(self) -> bool:
        return bool(self.text or self.image)


def find_known_inputs(
    model: ModelInstance,
    names: Sequence[str],
    example: Tensors,
    batch: int,
    has_preprocess: bool,
) -> KnownInputs:
    """`example` is a synthetic batch of `batch` samples."""
    spec, inputs = model.spec, dict(zip(names, example, strict=True))
    if spec.random_weights or model.for_training or model.texts:
        return KnownInputs()
    batched = {name: x.shape for name, x in inputs.items() if x.shape[:1] == (batch,)}
    images = [name for name, x in batched.items() if len(x) == 4 and {x[1], x[3]} & {1, 3}]
    image = images[0] if images and has_preprocess else ""
    fields = input_fields(spec, {name: x.shape for name, x in inputs.items() if name != image})
    ids = next((name for name, field in fields.items() if field == "input_ids"), "")
    has_ids = len(batched.get(ids, ())) == 2 and not inputs[ids].is_floating_point()
    text = fields if has_ids and tokenizer_source(spec) else {}
    pairs = None
    if text:
        try:
            pairs = settings_of(load_tokenizer(model)).pairs
        except NoTokenizer as error:
            if spec.tokenizer or spec.tokenizer_folder:  # The user named it, and expects its use.
                raise
            return KnownInputs(obstacle=str(error))
    given = [name for name, each in spec.inputs.items() if each.value is not None]
    for name, tensor in inputs.items():
        if name in text:  # A mask of three or four axes is not the tokenizer's.
            known = tensor.shape in (batched[ids], (batch,))
        else:
            constant = name in (*given, "pixel_mask") or not tensor.numel()
            known = name == image or (constant and bool(text or image))
        if not known:
            return KnownInputs(obstacle=f"benchmill cannot know what its input {name!r} holds")
    return KnownInputs(text=text, pairs=pairs, image=image)
