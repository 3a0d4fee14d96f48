"""SuperBench's ort-inference and tensorrt-inference."""

from typing import Annotated, Any, Literal

from pydantic import Field

from benchmill.config.document import Node
from benchmill.config.superbench.entry import Common, Entry, Tool
from benchmill.config.superbench.models import (
    by_kind,
    common_image_size,
    precision_keys,
    scenario_keys,
)
from benchmill.models.catalog import BUILT_IN
from benchmill.spec.values import Count, Index, Name

_LEVELS = ("none", "basic", "extended", "all")


class _Ort(Common):
    pytorch_models: tuple[Name, ...] = (
        "resnet50", "resnet101", "resnet152", "densenet169", "densenet201",
        "vgg11", "vgg13", "vgg16", "vgg19",
    )  # fmt: skip
    precision: Literal["fp32", "fp16", "int8"] = "fp16"
    graph_opt_level: Annotated[Index, Field(le=3)] = 3
    batch_size: Count = 32
    num_warmup: Index = 64
    num_steps: Count = 256


class _Trtexec(Tool):
    pytorch_models: tuple[Name, ...] = ("resnet50",)
    precision: Literal["fp32", "fp16", "int8"] = "int8"
    batch_size: Count = 32
    seq_length: Count = 512
    iterations: Count = 2048


def ort_inference(entry: Entry) -> None:
    given = entry.read(_Ort)
    names = _built_in(entry, given.pytorch_models)
    if given.precision == "int8":
        text = "int8 is calibrated here, and is not SuperBench's dynamic quantisation"
        entry.note(text, at="precision")
    keys = _runtime(entry, "onnxruntime", names, given)
    keys |= {"pin_memory": False, "memory_format": "contiguous"}
    keys["optimization"] = _LEVELS[given.graph_opt_level] if given.graph_opt_level < 3 else None
    keys |= {"warmup_steps": given.num_warmup, "steps": given.num_steps}
    if names:
        entry.add(keys, {"names": "ort"})


def tensorrt_inference(entry: Entry) -> None:
    given = entry.read(_Trtexec)
    names = _built_in(entry, given.pytorch_models)
    keys = _runtime(entry, "tensorrt", names, given)
    keys |= {"device_clock": "model", "steps": given.iterations}
    if any(BUILT_IN[name].sizes for name in names):
        keys["seq_len"] = given.seq_length
    else:
        entry.ignore(seq_length=f"no model of {entry.key} takes a sequence")
    if names:
        entry.add(keys, {"names": "tensorrt"}, {"seq_len": "seq_length"})


def _runtime(entry: Entry, name: str, models: list[str], given: _Ort | _Trtexec) -> dict[str, Any]:
    keys = {"task": "inference", "runtime": name, "model": models, "cuda_graph": False}
    keys |= precision_keys(entry, [given.precision], False) | scenario_keys(given.batch_size)
    return (
        keys | {"image_size": common_image_size(models), "boundary": "host"} | entry.mode.each_gpu()
    )


def _built_in(entry: Entry, names: tuple[str, ...]) -> list[str]:
    nodes = entry.given.get("pytorch_models", Node.of(names, entry.where)).each()
    return [name for names in by_kind(entry, nodes, "").values() for name in names]
