"""A model that the user's own function builds: build(batch_size) -> (module, inputs)."""

import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from benchmill.models.catalog import FAMILIES
from benchmill.models.from_program import allow_modes
from benchmill.models.inputs import Arguments, Unflattened, as_arguments, tensors_of
from benchmill.models.tensors import Tensors
from benchmill.models.weights import load_weights
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelInstance, ModelSpec


def libraries(files: list[Path]) -> list[str]:
    """The big libraries that the files import. They may start threads, so none is run to see."""
    source = "\n".join(file.read_text(errors="replace") for file in files)
    known = FAMILIES["factory"].packages
    return [name for name in known if f"import {name}" in source or f"from {name}" in source]


def build(model: ModelInstance, batch: int = 2) -> torch.nn.Module:
    module, arguments = _call(model.spec, batch)
    allow_modes(module)
    if model.spec.weights != "random":
        load_weights(module, model.spec)
    positional, named = arguments
    plain = not named and all(map(torch.is_tensor, positional))
    return module if plain else Unflattened(module, arguments)


def sample(model: ModelInstance, module: torch.nn.Module, batch: int) -> Tensors:
    _, arguments = _call(model.spec, batch)
    inputs = tuple(tensor.detach().cpu().contiguous() for tensor in tensors_of(arguments))
    values = [*arguments[0], *arguments[1].values()]
    listed = any(isinstance(x, list | tuple) and len(x) == batch for x in values)
    if not inputs or not (listed or any(batch in tensor.shape for tensor in inputs)):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in inputs) or "none"
        raise TargetError(
            f"{model.spec.source}({batch}) returned inputs of shape {shapes}: none has an axis of "
            f"{batch}, so the throughput would be wrong"
        )
    return inputs


def _call(spec: ModelSpec, batch: int) -> tuple[torch.nn.Module, Arguments]:
    match load_function(Path(str(spec.path)), spec.source)(batch):
        case (torch.export.ExportedProgram() as program, inputs):
            module: torch.nn.Module = program.module()
        case (torch.nn.Module() as module, inputs):
            pass
        case _:
            raise TargetError(
                f"{spec.source} in {spec.path} must return (nn.Module, tuple of input tensors)"
            )
    return module.cpu(), as_arguments(module, inputs)


def load_function(path: Path, name: str) -> Callable[..., Any]:
    if not callable(function := getattr(_run_file(path, path.read_bytes()), name, None)):
        raise TargetError(f"{path} has no function {name!r}")
    return function


@cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    """Run a file once, however many of its functions are used."""
    imported = sys.modules.get(path.stem)
    if imported and imported.__spec__ and imported.__spec__.origin == str(path):
        return imported
    # As when Python runs the file: its neighbours can be imported. Bytecode is not cached, since
    # its check misses an edit that keeps a file's size and second.
    sys.path.insert(0, str(path.parent))
    sys.dont_write_bytecode = True
    module = ModuleType(path.stem if path.stem not in sys.modules else f"benchmill_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), module.__dict__)
    return module
