"""A model that PyTorch saved with its code: an exported program (.pt2), or TorchScript."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch.utils import _pytree as pytree

from benchmill.models.inputs import Unflattened, parameter_names
from benchmill.models.model_files import signature_of
from benchmill.models.weights import only_tensors_unpickled
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelInstance


def build(model: ModelInstance) -> torch.nn.Module:
    path = Path(str(model.spec.path))
    names = [item.name for item in signature_of(model.spec).inputs]
    try:
        return (_exported if model.spec.family == "pt2" else _scripted)(path, names)
    except (RuntimeError, ValueError, AssertionError, UnpicklingError) as error:
        raise TargetError(f"PyTorch {torch.__version__} cannot load {path}: {error}") from error


def allow_modes(module: torch.nn.Module) -> None:
    """Let `eval()` pass over an exported program, which refuses it since its mode is built in."""
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            vars(part).pop("train", None)
            vars(part).pop("eval", None)


def move_programs(module: torch.nn.Module, place: torch.device, dtype: torch.dtype) -> None:
    """Move what `Module.to` misses: the devices, types and constants in an exported graph."""
    swaps: dict[object, object] = {torch.device("cpu"): place, torch.float32: dtype}

    def swapped(value: Any) -> Any:
        return swaps.get(value, value) if isinstance(value, torch.device | torch.dtype) else value

    for program in module.modules():
        if not isinstance(program, torch.fx.GraphModule):
            continue
        for node in program.graph.nodes:
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), swapped)
        for part in program.modules():
            for name, value in list(vars(part).items()):
                if isinstance(value, torch.Tensor):
                    setattr(part, name, value.to(place, swapped(value.dtype)))
        program.recompile()


def is_scripted(module: torch.nn.Module) -> bool:
    return any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())


def _exported(path: Path, names: list[str]) -> torch.nn.Module:
    from torch.export.passes import move_to_device_pass

    # By its path, a file of another suffix is refused.
    with path.open("rb") as file, only_tensors_unpickled():
        program = move_to_device_pass(torch.export.load(file), "cpu")
    module = program.module()
    allow_modes(module)
    # An input that is no tensor is listed by its value.
    leaves = [torch.empty(0) if x in names else x for x in program.graph_signature.user_inputs]
    return Unflattened(module, pytree.tree_unflatten(leaves, program.call_spec.in_spec), names)


def _scripted(path: Path, names: list[str]) -> torch.nn.Module:
    module = torch.jit.load(path, map_location="cpu")
    own = parameter_names(module)
    if len(names) == 1 and names[0] not in own:
        return Unflattened(module, ((torch.empty(0),), {}), names)
    if not set(names) <= set(own):
        raise TargetError(
            f"`inputs` names {', '.join(names)}, but {path.name} takes {', '.join(own)}"
        )
    return Unflattened(module, ((), {name: torch.empty(0) for name in names}), names)
