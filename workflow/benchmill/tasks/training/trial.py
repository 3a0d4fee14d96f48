"""A few forward and backward passes on the CPU, made once, and what they show about a step."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from benchmill.machine.device import Cpu
from benchmill.machine.fingerprint import code_digest
from benchmill.models import store
from benchmill.models.catalog import FAMILIES
from benchmill.models.flops import count_flops
from benchmill.models.tensors import flatten, output_names
from benchmill.models.tracing import recording
from benchmill.models.weightless import Weightless
from benchmill.results.files import write_text
from benchmill.results.status import TargetError
from benchmill.spec.hashing import digest
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.training import language, linears, network, recipe
from benchmill.tasks.training.facts import SampleFlops, StepFacts
from benchmill.tasks.training.feeds import open_feed
from benchmill.tasks.training.objective import Labelled, Objective
from benchmill.tasks.training.own import unwrapped
from benchmill.tasks.training.own_data import OwnFeed, input_shapes
from benchmill.tasks.training.spec import TrainingSettings

# A forward pass of more FLOPs is meant for a GPU, and the host may not hold its activations.
_LARGE_PASS = 1e11
_LARGE_TENSOR = 2**20
# A text's FLOPs are a parabola in its length. Three short texts fix it, and a fourth confirms it.
_LENGTHS = (2, 4, 6, 8)


def ensure(job: MeasureJob) -> None:
    settings = cast(TrainingSettings, job.target.settings)
    job.model.folder.mkdir(parents=True, exist_ok=True)
    if network.is_stored(job):
        store.ensure(job.model)
    if (settings.mode != "evaluate" or settings.loss) and not _path(job).exists():
        with recording(job.model), nullcontext() if network.is_stored(job) else Weightless():
            found = _StepTrial(job).run()
        write_text(_path(job), found.model_dump_json(indent=1))


def read(job: MeasureJob) -> StepFacts:
    if cast(TrainingSettings, job.target.settings).mode != "evaluate":
        return StepFacts.model_validate_json(_path(job).read_bytes())
    facts = store.read_facts(job.model)
    flops = [SampleFlops(facts.flops, facts.min_flops)]
    return network.model_facts(job).model_copy(update={"flops": flops})


def _path(job: MeasureJob) -> Path:
    settings = cast(TrainingSettings, job.target.settings)
    functions = {key: str(path) for key, path in settings.functions.items()}
    file = job.data_file and [job.data_file.key, settings.data_columns.model_dump()]
    layers = [settings.lora_rank, settings.precision == "fp8", settings.mode == "evaluate"]
    key = [functions, file, layers, _batch_size(job), code_digest("tasks/training")]
    return job.model.folder / f"step-{digest(key)}.json"


def _batch_size(job: MeasureJob) -> int:
    """Two samples stand for any batch of a model that treats each alone. Batch norm needs two."""
    settings = cast(TrainingSettings, job.target.settings)
    independent = FAMILIES[job.model.instance.spec.family].independent_samples
    return 2 if independent and not settings.functions else settings.batch_size


class _StepTrial:
    def __init__(self, job: MeasureJob) -> None:
        self._job, self._size, self._facts = job, _batch_size(job), network.model_facts(job)
        given = cast(TrainingSettings, job.target.settings)
        self._module = module = network.load(job, self._size, mapped=True).train()
        linears.adapt(module, given)
        network.draw_weights(module, "", given.seed, torch.device("cpu"))
        self._fp8_layers = linears.fp8_layers(module) if given.precision == "fp8" else {}
        plain = {"precision": "fp32", "memory_format": "contiguous", "mixup": 0.0}
        alone = {"batch_size": self._size, "optimizer_batch_size": None}
        self._settings = given.model_copy(update=plain | alone)

    def run(self) -> StepFacts:
        job, settings, module, facts = self._job, self._settings, self._module, self._facts
        if "optimizer" in settings.functions:  # It may freeze layers.
            recipe.make_optimizer(module, settings, "")
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise TargetError(f"{settings.model} has no parameter to train")
        facts.language = self._is_language()
        inputs, labels = batch = self._first_batch()
        if facts.language or (settings.has_texts and job.model.instance.spec.family == "hf"):
            facts.flops = self._flops_by_length(batch)
        else:
            facts.flops = [self._flops(batch)]
            facts.shapes = input_shapes(inputs, labels) if "data" in settings.functions else None
        gradients = {name: x.grad for name, x in module.named_parameters() if x.requires_grad}
        facts.sparse = [name for name, x in gradients.items() if x is not None and x.is_sparse]
        idle = [name for name, x in gradients.items() if x is None and linears.is_adapter(name)]
        if idle and settings.lora_rank:
            raise TargetError(
                f"{settings.model} never calls {idle[0].partition('.lora_')[0]}, so its adapter "
                "would not be trained; add your own adapters in a factory"
            )
        return facts

    def _is_language(self) -> bool:
        settings = self._settings
        if settings.mode == "evaluate" or not language.is_language_model(unwrapped(self._module)):
            return False
        if settings.data_file and not settings.has_texts:
            raise TargetError(f"{settings.model} is a language model; give it texts or chats")
        if "data" in settings.functions:
            return not settings.loss
        # A factory's own example may hold anything, such as labels.
        return settings.has_texts or self._job.model.instance.spec.family != "factory"

    def _first_batch(self) -> Labelled:
        job, settings, facts, cpu = self._job, self._settings, self._facts, Cpu()
        if not settings.shapes_vary and not settings.data_file:
            settings = settings.model_copy(update={"data": "synthetic", "boundary": "device"})
        feed = open_feed(job, settings, facts, self._module, cpu, True)
        data = None
        if isinstance(feed, OwnFeed):
            feed.record_workers(job.model.folder)
            data = feed.function
        self._objective = Objective(settings, facts, cpu.place, data)
        return next(feed.epoch(0, endless=True))

    def _flops_by_length(self, batch: Labelled) -> list[SampleFlops]:
        def at(length: int) -> Labelled:
            def resized(tensor: Any) -> Any:
                if not (isinstance(tensor, torch.Tensor) and tensor.ndim == 2):
                    return tensor
                # Some heads read the last token, which is kept.
                return tensor[:, torch.linspace(0, tensor.shape[1] - 1, length).long()]

            return torch.utils._pytree.tree_map(resized, batch)

        # All the work of a language model is done for a token.
        lengths = np.array(_LENGTHS) - _LENGTHS[0] * self._facts.language
        counts = np.array([self._flops(at(x)) if x else SampleFlops() for x in lengths.tolist()])
        if np.diff(counts[:, 0], 3).any():
            return []
        terms = np.linalg.solve(np.vander(lengths[:3], increasing=True), counts[:3])
        return [SampleFlops(*term) for term in terms.round(3).tolist()]

    def _flops(self, batch: Labelled) -> SampleFlops:
        facts, objective, settings = self._facts, self._objective, self._settings
        inputs, labels = batch
        large = (
            not facts.language
            and store.read_facts(self._job.model).flops * self._size > _LARGE_PASS
        )

        def step() -> None:
            with (
                torch.autograd.graph.saved_tensors_hooks(_forget, _recall)
                if large
                else nullcontext()
            ):
                outputs = objective.outputs(objective.model_of(self._module), inputs)
            if not (settings.loss or facts.language):
                facts.own_losses = _own_losses(outputs)
            objective.loss(outputs, labels).backward()
            if "data" in settings.functions or settings.data_file:
                facts.ignores_labels = self._ignores(labels, inputs, outputs)

        with self._counting_fp8() as in_fp8:
            count = count_flops(step)
        return SampleFlops(*(x / self._size for x in (count.flops, count.min_flops, sum(in_fp8))))

    def _ignores(self, labels: Any, inputs: Any, outputs: Any) -> bool:
        taken = isinstance(inputs, dict) and any(x is labels for x in inputs.values())
        if labels is None or taken or self._settings.loss or self._facts.language:
            return False
        chosen = (x.detach() for x in self._objective.chosen(outputs) if x.requires_grad)
        return all(recipe.label_loss(x, labels, 0, self._facts.classes) is None for x in chosen)

    @contextmanager
    def _counting_fp8(self) -> Iterator[list[int]]:
        counts: list[int] = []

        def note(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
            passes = 1 + inputs[0].requires_grad + layer.weight.requires_grad
            counts.append(passes * 2 * inputs[0].numel() * layer.out_features)

        with ExitStack() as hooks:
            for layer in self._fp8_layers.values():
                hooks.enter_context(layer.register_forward_pre_hook(note))
            yield counts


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
