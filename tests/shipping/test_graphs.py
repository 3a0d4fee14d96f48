"""A CUDA graph holds bare addresses, so a loader must keep their owners alive."""

import gc
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import torch

from benchmill.runtimes.pytorch import ship as pytorch
from tests.doubles import tensorrt as double
from tests.doubles.tensorrt_target import Target, ship


def test_tensorrts_loader_keeps_the_engine(tmp_path_factory, tmp_path, monkeypatch):
    double.install(monkeypatch, 11)
    request = Target(tmp_path_factory, precision="fp32", cuda_graph=True).build().load().request
    packed, load, _ = ship(request, tmp_path, monkeypatch)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.clone())
    deserialize, runtimes = double.Runtime.deserialize_cuda_engine, []

    def watched(runtime, content):
        runtimes.append(weakref.ref(runtime))
        return deserialize(runtime, content)

    monkeypatch.setattr(double.Runtime, "deserialize_cuda_engine", watched)
    run = load()
    gc.collect()
    assert [runtime() is not None for runtime in runtimes] == [True]
    (output,) = run({packed.inputs[0].name: request.inputs[0].numpy()})
    np.testing.assert_allclose(output, request.outputs[0], atol=1e-5)


def test_pytorchs_loader_keeps_the_weights(tmp_path, monkeypatch):
    weights = []

    def module():
        layer = torch.nn.Linear(4, 2)
        weights.append(weakref.ref(layer.weight))
        return layer

    fakes = {
        "CUDAGraph": object,
        "Stream": lambda: SimpleNamespace(wait_stream=lambda _: None),
        "current_stream": object,
        "stream": nullcontext,
        "graph": lambda graph, stream: nullcontext(),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.export, "load", lambda _: SimpleNamespace(module=module))
    settings = {"precision": "fp32", "threads": torch.get_num_threads(), "cuda_graph": True}
    settings |= {"deterministic": False, "compile": False, "memory_format": "contiguous"}
    inputs = [{"name": "x", "measured_shape": [3, 4], "runtime_dtype": "float32"}]
    manifest = {"settings": settings, "device": {"kind": "cpu"}, "inputs": inputs}
    run = pytorch._open(tmp_path, {**manifest}, True)
    gc.collect()
    assert weights[0]() is not None
    del run
    gc.collect()
    assert weights[0]() is None
