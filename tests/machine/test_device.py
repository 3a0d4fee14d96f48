import weakref
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from benchmill.machine.cuda_probe import describe
from benchmill.machine.device import open_device
from benchmill.results.status import Skipped, TargetError
from tests.doubles import cuda
from tests.doubles.nvml import Card, Nvml


@pytest.fixture
def double(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return cuda.install(Nvml([Card("GPU-a")]), monkeypatch.setattr)


def test_a_cpu_has_no_graphs_or_clock_of_its_own():
    cpu = open_device(None)
    assert cpu.stopwatch() is None
    with pytest.raises(Skipped, match="needs a GPU"):
        cpu.capture(lambda: None)


def test_peak_memory_counts_other_runtimes_but_not_the_context(double):
    gpu = open_device(describe(0))
    double.reserved = 100 * 2**20
    double.used += 300 * 2**20
    assert gpu.peak_memory_mib() == 300
    double.used -= 250 * 2**20  # As when somebody else's process ends.
    assert gpu.peak_memory_mib() == 100


def test_a_replay_returns_the_captured_outputs_and_calls_nothing(double):
    made = []

    def call():
        made.append(object())
        return made[-1]

    replay = open_device(describe(0)).capture(call)
    captured = list(made)
    assert len(captured) > 1, "it warms up first"
    assert replay() is replay() is captured[-1]
    assert (made, double.replays) == (captured, 2)


def test_a_replay_keeps_the_tensors_of_its_call(double):
    weight = torch.ones(1)
    alive, replay = weakref.ref(weight), open_device(describe(0)).capture(partial(int, weight))
    del weight
    replay()
    assert alive() is not None


def test_a_failed_capture_gives_the_models_error(double, monkeypatch):
    capturing = []

    @contextmanager
    def graph(graph, stream):
        capturing.append(True)
        try:
            yield
        finally:
            raise RuntimeError("operation failed due to a previous error during capture")

    def call():
        if capturing:
            raise RuntimeError("operation not permitted when stream is capturing\nMore advice")

    monkeypatch.setattr(torch.cuda, "graph", graph)
    with pytest.raises(TargetError, match=r"CUDA graph.*when stream is capturing$"):
        open_device(describe(0)).capture(call)
