"""The module that a job trains. A built-in decoder is never stored: its weights are drawn late."""

import zlib
from typing import Any

import torch
from torch import nn

from benchmill.models import causal, store
from benchmill.models.catalog import FAMILIES, SEQ_LEN
from benchmill.models.tensors import Tensors
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.training.facts import StepFacts

# That of transformers' own initialisation.
_DEVIATION = 0.02


def is_stored(job: MeasureJob) -> bool:
    return job.model.instance.spec.family != "decoder"


def preload(job: MeasureJob) -> None:
    if is_stored(job):
        store.preload(job.model.instance)
    else:
        causal.preload()


def model_facts(job: MeasureJob) -> StepFacts:
    """Return what the model alone shows. It must have been built."""
    family = job.model.instance.spec.family
    facts = StepFacts(
        optimizer=FAMILIES[family].optimizer, may_skip_layers=family in ("factory", "hf")
    )
    if not is_stored(job):
        parameters = causal.count_parameters(causal.read_config(job.model.instance))
        return facts.model_copy(update={"parameters": parameters})
    shared = {"parameters", "classes", "channels_last", "input_names"}
    return facts.model_copy(update=store.read_facts(job.model).model_dump(include=shared))


def load(job: MeasureJob, batch: int, mapped: bool = False) -> nn.Module:
    """Load it as `store.load_module` does. A built-in decoder still needs `draw_weights`."""
    if is_stored(job):
        return store.load_module(job.model, batch, mapped)
    from transformers import AutoModelForCausalLM

    config = causal.read_config(job.model.instance)
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    module.model.rotary_emb = type(module.model.rotary_emb)(config)  # It has only buffers.
    return module.eval()


def draw_weights(module: nn.Module, name: str, seed: int, place: torch.device) -> None:
    """Give values to the parameters that have none. They depend on the name, and not on the rank.

    `name` is the module's own, within the whole model.
    """
    generator = torch.Generator(place)
    for key, parameter in module.named_parameters(name):
        if not parameter.is_meta:
            continue
        if parameter.ndim > 1:
            generator.manual_seed(zlib.crc32(key.encode(), seed))
            values = torch.normal(0, _DEVIATION, parameter.shape, generator=generator, device=place)
        else:
            values = torch.full(parameter.shape, float(not key.endswith("bias")), device=place)
        # The parameter stays the same object, so tied weights stay tied.
        torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))


def draw_inputs(job: MeasureJob, module: Any, batch: int, number: int) -> Tensors:
    model = job.model.instance
    if is_stored(job):
        return store.draw(model, module, batch, number)
    store.seed_all(model.seed + 1 + number)
    return (torch.randint(module.config.vocab_size, (batch, model.seq_len or SEQ_LEN)),)
