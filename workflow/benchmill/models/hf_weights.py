"""Load a Hugging Face model's config and weights, and refuse to run on weights that are absent."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from benchmill.models.hub import folder_of
from benchmill.models.weights import listed
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelSpec


def load_config(spec: ModelSpec) -> Any:
    import transformers

    folder = folder_of(spec)
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise TargetError(
            f"{spec.path or spec.source} has no config that transformers "
            f"{transformers.__version__} can read: {error}"
        ) from error


def load_pretrained(kind: Any, spec: ModelSpec, config: Any, dtype: Any) -> tuple[Any, list[str]]:
    """Return the model, and the weights that transformers had to draw at random."""
    name = spec.path or spec.source
    try:
        body, report = kind.from_pretrained(
            folder_of(spec, weights=True),
            config=config,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            weights_only=True,
        )
    except OSError as error:
        raise TargetError(f"the pretrained weights of {name} cannot be loaded: {error}") from error
    if resized := sorted(key for key, *_ in report["mismatched_keys"]):
        advice = "leave out `num_classes`" if spec.num_classes else "check its config.json"
        raise TargetError(
            f"the pretrained {name} has other sizes for {listed(resized)}, which would be random; "
            f"{advice}"
        )
    return body, sorted(report["missing_keys"])


def require_unused(
    name: str, body: torch.nn.Module, missing: Collection[str], run: Callable[[], object]
) -> None:
    """A checkpoint may lack weights that only training reads, as Wav2Vec2's lacks its mask."""
    parameters = dict(body.named_parameters(remove_duplicate=False))
    if not (random := [key for key in missing if key in parameters]):
        return
    with torch.no_grad(), _Reads() as reads:
        run()
    if used := [key for key in random if id(parameters[key]) in reads.seen]:
        raise TargetError(
            f"the checkpoint of {name} lacks {listed(used)}, which would be random; name the class "
            "that it was saved from under `architectures` in its config.json, or set "
            "`weights: random`"
        )


class _Reads(TorchFunctionMode):
    """Notes the parameters that go into a computation."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(map(torch.is_tensor, tree_leaves(result))):
            leaves = tree_leaves((args, kwargs))
            self.seen.update(id(x) for x in leaves if isinstance(x, torch.nn.Parameter))
        return result
