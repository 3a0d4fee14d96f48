"""`memory_format` and `cuda_graph` are at their best by default, and the row says what ran."""

import json
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmill.machine.device import Cpu
from benchmill.results.status import TargetError
from benchmill.runtimes import torch_modes
from benchmill.runtimes.pytorch import session as pytorch
from benchmill.runtimes.registry import best_memory_format
from benchmill.runtimes.session import RunOptions, open_at_best
from tests.support import measure, workload

NETS = """
import torch

class Net(torch.nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.conv, self.flatten = torch.nn.Conv2d(3, 8, 3), flatten
    def forward(self, x):
        return self.flatten(self.conv(x))

def reshapes(batch):
    return Net(lambda x: x.flatten(1)), torch.randn(batch, 3, 8, 8)

def views(batch):
    return Net(lambda x: x.view(len(x), -1)), torch.randn(batch, 3, 8, 8)
"""


def own(folder, function):
    (folder / "net.py").write_text(NETS)
    return {"models": {"m": {"factory": f"net.py:{function}"}}, "model": "m"}


@pytest.mark.parametrize(
    ("function", "layout", "strides"),
    [("reshapes", "channels_last", "nhwc"), ("views", "contiguous", "nchw")],
)
def test_a_convnet_runs_channels_last_if_it_can(tmp_path, function, layout, strides):
    findings = workload(tmp_path, **own(tmp_path, function)).inspect()
    assert findings.evidence["conv_layouts"] == {strides: 1}
    assert findings.applied == {"memory_format": layout, "cuda_graph": False}


def test_a_model_without_convolutions_stays_contiguous(tmp_path):
    assert workload(tmp_path, model="nets:mlp").request.settings.memory_format == "contiguous"


@pytest.mark.parametrize("task", ["inference", "training"])
def test_the_row_says_what_ran(tmp_path, task):
    _, rows = measure(tmp_path, task=task, **own(tmp_path, "reshapes"))
    assert {(row.status, json.loads(row.params)["memory_format"]) for row in rows} == {
        ("ok", "channels_last")
    }


@pytest.mark.parametrize(
    ("runtime", "precision", "layout"),
    [
        ("pytorch", "fp16", "channels_last"),
        ("pytorch", "fp32", "contiguous"),
        ("onnxruntime", "fp16", "channels_last"),
        ("onnxruntime", "bf16", "contiguous"),
        ("tensorrt", "fp16", "contiguous"),
    ],
)
def test_a_gpu_takes_the_layout_of_its_tensor_cores(runtime, precision, layout):
    assert best_memory_format(runtime, precision, "cuda", True) == layout


def test_a_gpu_gets_a_graph_unless_the_call_cannot_be_captured(tmp_path):
    request = workload(tmp_path, model="nets:mlp").request
    on_gpu = request.job.model_copy(update={"device": "cuda"})
    request = replace(request, job=on_gpu, settings=RunOptions.of(on_gpu))

    def refuses(request):
        if request.settings.cuda_graph:
            raise TargetError("it waits for the GPU")

    assert open_at_best(request, lambda _: None)[2].applied["cuda_graph"] is True
    assert not open_at_best(replace(request, shapes_vary=True), refuses)[2].notes
    used, _, findings = open_at_best(request, refuses)
    assert used.settings.cuda_graph is findings.applied["cuda_graph"] is False
    assert findings.notes == ["it runs without a CUDA graph: it waits for the GPU"]
    with pytest.raises(TargetError):  # One that was asked for is never left out.
        open_at_best(replace(request, settings=RunOptions(cuda_graph=True)), refuses)


def test_a_failed_capture_leaves_no_model_behind_and_keeps_the_cold_compile_time(
    tmp_path, monkeypatch
):
    request = workload(tmp_path, model="nets:mlp").request
    options = RunOptions(compile=True, cuda_graph="auto")
    request = replace(request, job=request.job.model_copy(update={"device": "cuda"}))
    modules = []

    def compile_(module, dynamic):
        assert not any(earlier() for earlier in modules)
        modules.append(weakref.ref(module))
        vars(module)["cycle"] = module  # A compiled module has such references.
        return module

    def refuse(device, call):
        raise TargetError("it waits for the GPU")

    clock = SimpleNamespace(perf_counter=iter([0, 40, 50, 51]).__next__)
    monkeypatch.setattr(torch_modes, "time", clock)
    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setattr(Cpu, "capture", refuse)
    _, session, _ = open_at_best(replace(request, settings=options), pytorch.open_session)
    assert len(modules) == 2 and session.inspect().metrics["compile_time"] == 40
