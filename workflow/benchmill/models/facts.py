"""What one call of a model shows about it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import BaseModel
from torch.nn.modules.batchnorm import _BatchNorm

from benchmill.models.catalog import FAMILIES, built_in
from benchmill.models.flops import Count, count_flops, linear_flops
from benchmill.models.hf_images import file_preprocess
from benchmill.models.input_rules import describe_guesses, guesses
from benchmill.models.inputs import input_names
from benchmill.models.known_inputs import KnownInputs, find_known_inputs
from benchmill.models.layouts import convolves_images, runs_channels_last
from benchmill.models.model_files import layout_of
from benchmill.models.tensors import Tensors, flatten, output_names
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelInstance, ModelSpec, Number, Preprocess


class Facts(BaseModel):
    parameters: int
    flops: float
    """For one sample, as are the next three. Zero where they cannot be counted."""
    min_flops: float
    convolution_flops: float
    linear_flops: float
    attention_layers: int
    batch: int
    """A batch size that the model accepts: the one that was asked for, or 2 if it takes any."""
    input_shapes: list[list[int]]
    """At that batch size."""
    classes: int
    """The last axis of the first output."""
    preprocess: Preprocess | None
    input_names: list[str] = []
    """The model's own, in the order in which its module and its graph take them."""
    output_names: list[str] = []
    guessed_inputs: dict[str, Number] = {}
    uncounted: str = ""
    """The operator that keeps its FLOPs from being known."""
    channels_last: bool = False
    """It is a convnet of images or volumes, and runs in that layout."""
    batch_norm: bool = False
    known_inputs: KnownInputs = KnownInputs()


def measure_facts(
    model: ModelInstance, module: torch.nn.Module, inputs: Tensors, batch: int
) -> Facts:
    spec, family = model.spec, FAMILIES[model.spec.family]
    names = input_names(module, len(inputs))
    guessed = guesses(layout_of(spec), spec.inputs) if family.one_file else {}
    samples = 1 if family.independent_samples else batch
    counted = tuple(x[:1] for x in inputs) if family.independent_samples else inputs
    with _explained(spec, names, counted, guessed), linear_flops(module) as linear:
        result, count = _count(spec, module, counted)
    if not (outputs := flatten(result)):
        raise TargetError(f"{spec.name} returns no tensor, so its output cannot be checked")
    header: Any = module.header if spec.family == "onnx" else None
    preprocess = spec.preprocess
    if preprocess is None and family.knows_preprocess:
        preprocess = family.builder().preprocess(model, module)
    preprocess = preprocess or file_preprocess(model, [x.shape for x in inputs])
    return Facts(
        parameters=header.parameters if header else _parameters(module),
        flops=count.flops / samples,
        min_flops=count.min_flops / samples,
        convolution_flops=count.convolution_flops / samples,
        attention_layers=count.attention_layers,
        linear_flops=sum(linear) / samples,
        batch=batch,
        input_shapes=[list(tensor.shape) for tensor in inputs],
        classes=outputs[0].shape[-1] if outputs[0].ndim else 1,
        preprocess=preprocess,
        input_names=names,
        output_names=header.outputs if header else output_names(result, names),
        guessed_inputs=guessed,
        uncounted=count.uncounted,
        batch_norm=any(isinstance(layer, _BatchNorm) for layer in module.modules()),
        known_inputs=find_known_inputs(model, names, inputs, batch, bool(preprocess)),
        channels_last=convolves_images(counted, count.convolution_flops, count.flops)
        and (spec.family == "onnx" or runs_channels_last(module, counted)),
    )


def _count(spec: ModelSpec, module: Any, inputs: Tensors) -> tuple[Any, Count]:
    if spec.family == "onnx":
        return module.count(inputs)
    results = []
    # TorchScript's optimiser would fuse operators where the counter cannot see them.
    with torch.jit.optimized_execution(False):
        count = count_flops(lambda: results.append(module(*inputs)))
    return results[0], count


def _parameters(module: torch.nn.Module) -> int:
    """Freezing turns the parameters of a TorchScript module into constants of its graph."""
    if count := sum(parameter.numel() for parameter in module.parameters()):
        return count
    scripts = (part for part in module.modules() if isinstance(part, torch.jit.ScriptModule))
    graph = getattr(next(scripts, None), "graph", None)
    constants = (
        (x.output().toIValue() for x in graph.findAllNodes("prim::Constant")) if graph else ()
    )
    return sum(x.numel() for x in constants if torch.is_tensor(x) and x.is_floating_point())


@contextmanager
def _explained(
    spec: ModelSpec, names: Sequence[str], inputs: Tensors, guessed: Mapping[str, Number]
) -> Iterator[None]:
    """Where benchmill chose the inputs, say which ones failed and which keys change them."""
    try:
        yield
    except Exception as error:
        ours = isinstance(error, TargetError | MemoryError)
        if ours or spec.family == "factory" or built_in(spec.family, spec.source):
            raise
        shapes = ", ".join(f"{n} {list(x.shape)}" for n, x in zip(names, inputs, strict=True))
        if guessed:
            advice = describe_guesses(guessed)
        elif FAMILIES[spec.family].one_file:
            advice = "the model's `dims` and `inputs` set their sizes and values"
        else:
            sizes = " or ".join(f"`{key}`" for key in FAMILIES[spec.family].sizes)
            advice = f"set {sizes}, or give it other inputs through a `factory`"
        cause = str(error).strip().rpartition("\n")[2]
        raise TargetError(
            f"{spec.name} cannot run on the inputs {shapes}; {advice}. It said: {cause}"
        ) from error
