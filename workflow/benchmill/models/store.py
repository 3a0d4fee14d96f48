"""Build a model once, keep it in the cache, and load it quickly in every process that needs it."""

import importlib
import random
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch.nn.utils import parametrize
from torch.utils import serialization

from benchmill.machine.imports import import_torchao_quietly
from benchmill.machine.sources import require_same_content
from benchmill.models import from_factory
from benchmill.models.catalog import FAMILIES
from benchmill.models.decoders import config_on_disk
from benchmill.models.facts import Facts, measure_facts
from benchmill.models.inputs import draw_for_file, input_names, with_given_values
from benchmill.models.tensors import Tensors
from benchmill.models.tokens import save_tokens
from benchmill.models.tracing import recording
from benchmill.results.files import atomic, write_text
from benchmill.results.status import TargetError
from benchmill.spec.jobs import FACTS_FILE, StoredModel
from benchmill.spec.model import ModelInstance

_WEIGHTS = "weights.pt"


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def preload(model: ModelInstance) -> None:
    """Import what `load_module` needs, and run nothing."""
    spec, family = model.spec, FAMILIES[model.spec.family]
    libraries = [] if spec.family == "factory" else list(family.packages)
    libraries += from_factory.libraries(model.code_files)
    if "transformers" in libraries:
        import_torchao_quietly()
        importlib.import_module("transformers.modeling_utils")
    for library in libraries:
        importlib.import_module(library)
    family.builder()
    for name in config_on_disk(spec).get("architectures") or ():  # Their modules are lazy.
        getattr(importlib.import_module("transformers"), name, None)


def ensure(stored: StoredModel) -> Facts:
    """Build the model unless it is in the cache. Jobs that run side by side take turns here."""
    stored.folder.mkdir(parents=True, exist_ok=True)
    with FileLock(stored.folder / ".lock"):
        if not (_facts_path(stored).exists() and (stored.folder / _WEIGHTS).exists()):
            _build(stored)
    return read_facts(stored)


def read_facts(stored: StoredModel) -> Facts:
    return Facts.model_validate_json(_facts_path(stored).read_bytes())


def load_module(
    stored: StoredModel, batch: int | None = None, mapped: bool = False
) -> torch.nn.Module:
    """The model in fp32 on the CPU, in eval mode. It takes tensors, in the order of `input_names`.

    `batch` is passed to a user's factory, and is by default the one that was asked for. `mapped`
    leaves the weights in the file's pages, which is quicker, but no fit place for timed calls.
    """
    model = stored.instance
    if FAMILIES[model.spec.family].one_file or stored.weightless:
        return _new_module(stored, batch)
    mapped |= model.spec.family == "factory"  # Its weights are copied below.
    saved = torch.load(stored.folder / _WEIGHTS, weights_only=False, mmap=mapped)  # Our own file.
    if isinstance(saved, torch.nn.Module):
        return saved
    # A module that may not pickle is built again, and given the first build's weights.
    module = _new_module(stored, batch)
    try:
        module.load_state_dict(saved)
    except RuntimeError as error:
        raise TargetError(
            f"{model.spec.name} has other weights than when it was first built; if they depend on "
            f"the batch size, set `static_shapes: true` on the model. {error}"
        ) from error
    return module


def save(value: object, path: Path) -> None:
    """Save without checksums, which take most of the time, and which `torch.load` never reads."""
    unchecked = serialization.config.patch({"save.compute_crc32": False})  # type: ignore[attr-defined]
    with unchecked, path.open("wb") as file:
        torch.save(value, file)


def draw(model: ModelInstance, module: torch.nn.Module, batch: int, number: int) -> Tensors:
    """A batch of synthetic inputs. Each `number` gives another, and always the same one."""
    seed_all(model.seed + 1 + number)
    family = FAMILIES[model.spec.family]
    if family.one_file:
        return draw_for_file(model.spec, batch)
    drawn = family.builder().sample(model, module, batch)
    if not model.spec.inputs:
        return drawn
    return with_given_values(model.spec, input_names(module, len(drawn)), drawn)


def _facts_path(stored: StoredModel) -> Path:
    """Unless its samples are independent, a model may do other work for each at another batch."""
    if FAMILIES[stored.instance.spec.family].independent_samples:
        return stored.folder / FACTS_FILE
    return stored.folder / f"facts-b{stored.batch}.json"


def _new_module(stored: StoredModel, batch: int | None = None) -> torch.nn.Module:
    model = stored.instance
    seed_all(model.seed)
    if model.spec.family == "factory":
        return from_factory.build(model, batch or stored.batch).eval()
    return FAMILIES[model.spec.family].builder().build(model).eval()


@torch.no_grad()
def _build(stored: StoredModel) -> None:
    model, family = stored.instance, FAMILIES[stored.instance.spec.family]
    other_batch = (stored.folder / _WEIGHTS).exists() and any(stored.folder.glob("facts-b*.json"))
    batch = 2 if family.independent_samples else stored.batch
    with recording(stored):
        module = load_module(stored) if other_batch else _new_module(stored)
        inputs = draw(model, module, batch, 0)
    for tensor in (*module.parameters(), *inputs):
        if tensor.dtype in (torch.float16, torch.bfloat16):
            raise TargetError(
                f"{model.spec.name} has {tensor.dtype} weights or inputs; give it in fp32, and "
                "choose other types with `precision`"
            )
    # The weights are saved as they are before the first call, which may change buffers.
    with atomic(stored.folder / _WEIGHTS) as partial:
        save({} if stored.weightless else _to_save(model, module), partial)
        with recording(stored):
            facts = measure_facts(model, module, inputs, batch)
        if model.texts:
            save_tokens(model, facts.input_names, facts.input_shapes, stored.folder)
        require_same_content(stored.sources)
    write_text(_facts_path(stored), facts.model_dump_json(indent=1))


def _to_save(model: ModelInstance, module: torch.nn.Module) -> object:
    if FAMILIES[model.spec.family].one_file:
        return {}
    parametrized = any(map(parametrize.is_parametrized, module.modules()))
    return module.state_dict() if parametrized or model.spec.family == "factory" else module
