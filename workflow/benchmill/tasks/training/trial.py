"""One forward and backward pass on the CPU, made once, and what it shows about a step."""

from collections.abc import Iterable
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, cast

import torch
from pydantic import BaseModel

from benchmill.machine.device import Cpu
from benchmill.machine.fingerprint import code_digest
from benchmill.models import store
from benchmill.models.catalog import FAMILIES
from benchmill.models.flops import count_flops
from benchmill.models.tensors import flatten, output_names
from benchmill.models.tracing import recording
from benchmill.results.files import write_text
from benchmill.results.status import TargetError
from benchmill.spec.hashing import digest
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.training import recipe
from benchmill.tasks.training.objective import Objective
from benchmill.tasks.training.own import unwrapped
from benchmill.tasks.training.own_data import OwnFeed, shapes_of
from benchmill.tasks.training.spec import TrainingSettings

_COMPARED_BATCHES = 8
# A forward pass of more FLOPs is meant for a GPU, and the host may not hold its activations.
_LARGE_PASS = 1e11
_LARGE_TENSOR = 2**20


class StepFacts(BaseModel):
    flops: float
    """For one sample, as is the next. Zero where batches differ in shape."""
    min_flops: float
    own_losses: list[int] = []
    """The positions of the outputs that make the whole loss, if any do."""
    sparse: list[str] = []
    """The parameters whose gradients are sparse."""


def ensure(job: MeasureJob) -> None:
    settings = cast(TrainingSettings, job.target.settings)
    if (settings.mode != "evaluate" or settings.loss) and not _path(job).exists():
        with recording(job.model):
            found = _try_step(job)
        write_text(_path(job), found.model_dump_json(indent=1))


def read(job: MeasureJob) -> StepFacts:
    if cast(TrainingSettings, job.target.settings).mode == "evaluate":
        facts = store.read_facts(job.model)
        return StepFacts(flops=facts.flops, min_flops=facts.min_flops)
    return StepFacts.model_validate_json(_path(job).read_bytes())


def _path(job: MeasureJob) -> Path:
    settings = cast(TrainingSettings, job.target.settings)
    functions = {key: str(path) for key, path in settings.functions.items()}
    key = [functions, _batch_size(job), code_digest("tasks/training")]
    return job.model.folder / f"step-{digest(key)}.json"


def _batch_size(job: MeasureJob) -> int:
    """Two samples stand for any batch of a model that treats each alone. Batch norm needs two."""
    settings = cast(TrainingSettings, job.target.settings)
    independent = FAMILIES[job.model.instance.spec.family].independent_samples
    return 2 if independent and not settings.functions else settings.batch_size


def _try_step(job: MeasureJob) -> StepFacts:
    plain = {"precision": "fp32", "memory_format": "contiguous"}
    settings = cast(TrainingSettings, job.target.settings).model_copy(update=plain)
    facts, size, cpu = store.read_facts(job.model), _batch_size(job), Cpu()
    module = store.load_module(job.model, size, mapped=True).train()
    if "optimizer" in settings.functions:  # It may freeze layers.
        recipe.make_optimizer(module, settings, "")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise TargetError(f"{settings.model} has no parameter to train")
    if "data" in settings.functions:
        feed = OwnFeed(job, settings, forward := unwrapped(module), cpu)
        feed.record_workers(job.model.folder)
        batches = feed.epoch(0, endless=True)
        objective = Objective(settings, facts.classes, cpu.place, feed.function)
    else:
        drawn = store.draw(job.model.instance, forward := module, size, 0)
        batches = iter([(drawn, recipe.random_labels(facts.classes, size))])
        objective = Objective(settings, facts.classes, cpu.place)
    inputs, labels = next(batches)
    own_losses: list[int] = []

    def step() -> None:
        forgetting = torch.autograd.graph.saved_tensors_hooks(_forget, _recall)
        with forgetting if facts.flops * size > _LARGE_PASS else nullcontext():
            outputs = objective.outputs(forward, inputs)
        own_losses.extend(() if settings.loss else _own_losses(outputs))
        objective.loss(outputs, labels, own_losses).backward()

    count = count_flops(step)
    first = _input_shapes(inputs, labels)
    alike = all(_input_shapes(*other) == first for other in islice(batches, _COMPARED_BATCHES - 1))
    gradients = {name: parameter.grad for name, parameter in module.named_parameters()}
    return StepFacts(
        flops=count.flops / size if alike else 0,
        min_flops=count.min_flops / size if alike else 0,
        own_losses=own_losses,
        sparse=[name for name, x in gradients.items() if x is not None and x.is_sparse],
    )


def _input_shapes(inputs: Any, labels: Any) -> list[list[int]]:
    """Labels that the model takes are left out: a detector's work is the same for any boxes."""
    values = inputs.values() if isinstance(inputs, dict) else inputs
    return shapes_of([value for value in values if value is not labels])


def _own_losses(outputs: Any) -> list[int]:
    """Choose the output named `loss`, or else the scalars, if they reach all trained weights."""
    tensors, names = flatten(outputs), output_names(outputs)
    scalars = [i for i, tensor in enumerate(tensors) if tensor.requires_grad and tensor.ndim == 0]
    for chosen in ([i for i in scalars if names[i] == "loss"], scalars):
        if chosen and _weights_of(tensors[i] for i in chosen) == _weights_of(tensors):
            return chosen
    return []


def _weights_of(tensors: Iterable[torch.Tensor]) -> set[Any]:
    """Return the leaves of their autograd graph."""
    left = [torch.autograd.graph.get_gradient_edge(x).node for x in tensors if x.requires_grad]
    seen = set(left)
    while left:
        new = {node for node, _ in left.pop().next_functions if node is not None} - seen
        seen |= new
        left += new
    return {node for node in seen if not node.next_functions}


def _forget(tensor: torch.Tensor) -> Any:
    """Keep only the shape of a large activation. FLOPs do not depend on the gradients' values."""
    large = tensor.is_floating_point() and tensor.numel() > _LARGE_TENSOR
    return torch.empty_like(tensor, device="meta") if large else tensor.detach()


def _recall(kept: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(kept, device="cpu") if kept.is_meta else kept
