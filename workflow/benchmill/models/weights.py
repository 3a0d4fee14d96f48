"""Load a user's saved weights, all of them, and without running code from the file."""

import os
import pickle
import pkgutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import safetensors.torch
import torch

from benchmill.models.hf_config import shards_of
from benchmill.models.model_files import is_torchscript
from benchmill.models.pickles import PLAIN_DATA
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelSpec

State = dict[str, torch.Tensor]

# Where training scripts keep the weights, beside the epoch and the optimizer's state.
_WRAPPERS = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "network")
# torch.compile adds this prefix wherever it wraps a module.
_COMPILED = "_orig_mod."
_KEYS_SHOWN = 3


def load_weights(module: torch.nn.Module, spec: ModelSpec) -> None:
    path = Path(spec.weights)
    states = (_unwrapped(_read(file), file) for file in shards_of(path) or [path])
    saved = {str(k).replace(_COMPILED, ""): x for state in states for k, x in state.items()}
    own = module.state_dict()
    names = {name.replace(_COMPILED, ""): name for name in own}
    # Either side may be wrapped: the file by DDP or Lightning, the module by the user's class.
    attempts = [
        {to + key.removeprefix(start): value for key, value in saved.items()}
        for start in _prefixes(saved)
        for to in _prefixes(names)
    ]
    best = min(attempts, key=lambda attempt: len(attempt.keys() ^ names.keys()))
    state = {names.get(key, key): value for key, value in best.items()}
    # safetensors keeps only one of the tensors that share their memory.
    tied = {_memory(own[key]): value for key, value in state.items() if key in own}
    state |= {k: tied[_memory(x)] for k, x in own.items() if k not in state and _memory(x) in tied}
    # Checkpoints from before PyTorch 0.4.1 lack this counter, which no output depends on.
    state = {k: x for k, x in own.items() if k.endswith(".num_batches_tracked")} | state
    if problems := list(_misfits(state, own)):
        raise TargetError(f"the weights in {path} do not fit {spec.name}: {'; '.join(problems)}")
    module.load_state_dict(state, strict=True)


def only_tensors_unpickled() -> AbstractContextManager[object]:
    """Hold a library's own calls of `torch.load` to `weights_only`, whatever they ask for."""
    forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    return patch.dict(os.environ, forced)


def listed(keys: Iterable[str]) -> str:
    """Name the first few keys, and count the others."""
    names = list(keys)
    more = f" and {len(names) - _KEYS_SHOWN} more" if len(names) > _KEYS_SHOWN else ""
    return ", ".join(names[:_KEYS_SHOWN]) + more


def _read(path: Path) -> Any:
    if is_torchscript(path):
        raise TargetError(f"{path} is TorchScript, a whole model; give it under `torchscript`")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_plain_data()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise TargetError(
            f"{path} is not a plain state_dict; save the model's state_dict(), or use safetensors"
        ) from error
    except (RuntimeError, EOFError, OSError, LookupError, safetensors.SafetensorError) as error:
        raise TargetError(
            f"{path} cannot be read as a file of torch.save or safetensors; it may be cut short "
            f"({type(error).__name__}: {error})"
        ) from error


def _plain_data() -> list[Any]:
    """Return the objects that `PLAIN_DATA` names, as any version of Python or NumPy spells them."""
    here = (x.replace("._local", "").replace(".core", "._core") for x in PLAIN_DATA)
    numbers = [type(np.dtype(code)) for code in "?bBhHiIlLefd"]
    return [*zip(map(pkgutil.resolve_name, here), PLAIN_DATA, strict=True), *numbers]


def _unwrapped(saved: Any, path: Path) -> State:
    """Find the weights: under a usual key, or else in the only dict of tensors."""
    if not isinstance(saved, Mapping):
        raise TargetError(f"{path} holds a {type(saved).__name__}, and no state_dict")
    for wrapper in _WRAPPERS:
        if isinstance(saved.get(wrapper), Mapping):
            return _unwrapped(saved[wrapper], path)
    inner = {key: value for key, value in saved.items() if _is_state(value)}
    if len(inner) > 1:
        raise TargetError(
            f"{path} holds several sets of weights ({listed(map(str, inner))}); save the one to "
            "measure by itself"
        )
    if inner:
        return dict(*inner.values())
    if not any(map(torch.is_tensor, saved.values())):
        raise TargetError(f"{path} holds no tensors, only {listed(map(str, saved)) or 'a dict'}")
    return dict(saved)


def _is_state(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(map(torch.is_tensor, value.values()))


def _prefixes(keys: Iterable[str]) -> list[str]:
    """Return the prefixes of whole words that all keys share, from the empty one on."""
    prefixes = [""]
    for words in zip(*(key.split(".")[:-1] for key in keys), strict=False):
        if len(set(words)) > 1:
            break
        prefixes.append(f"{prefixes[-1]}{words[0]}.")
    return prefixes


def _memory(value: Any) -> object:
    is_dense = torch.is_tensor(value) and value.layout == torch.strided
    has_memory = is_dense and not torch.nn.parameter.is_lazy(value) and value.numel()
    return (value.data_ptr(), value.shape) if has_memory else id(value)


def _misfits(state: State, own: State) -> Iterator[str]:
    if missing := [key for key in own if key not in state]:
        yield f"the file lacks {listed(missing)}"
    if unexpected := [key for key in state if key not in own]:
        yield f"the model has no {listed(unexpected)}"
    resized = [
        f"{key} is {list(value.shape)} in the file and {list(own[key].shape)} in the model"
        for key, value in state.items()
        if torch.is_tensor(value) and key in own and not torch.nn.parameter.is_lazy(own[key])
        if value.shape != own[key].shape
    ]
    if resized:
        yield listed(resized)
