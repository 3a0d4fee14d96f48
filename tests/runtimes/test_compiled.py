"""Compiling changes torch's global state, so these run in real workers."""

import pytest
import torch
from torch import nn

from benchmill.machine import host
from benchmill.results.samples import read_samples
from benchmill.runtimes.pytorch.int8 import fit_for_cublas
from tests.support import figures, measure

ONCE = {"repeats": 1, "warmup_steps": 1, "steps": 2}


def test_compile_reports_its_time_apart(tmp_path):
    _, rows = measure(tmp_path, model="nets:mlp", compile=True, defaults=ONCE)
    found = figures(rows)
    assert found["output_error"] < 1e-5
    assert found["compile_time"] * 1000 > found["latency_max"]


@pytest.mark.skipif("avx2" not in host.cpu_features(), reason="int8 kernels need an x86 CPU")
@pytest.mark.parametrize(("model", "kernel"), [("convnet", "qconv"), ("mlp", "_int_mm")])
def test_int8_runs_in_int8_kernels(tmp_path, model, kernel):
    job, rows = measure(tmp_path, model=f"nets:{model}", precision="int8", defaults=ONCE)
    assert rows[0].status == "ok", rows[0].reason
    assert figures(rows)["int8_share"] == 1
    assert 1e-3 < figures(rows)["output_error"] < 0.1
    kernels = read_samples(job.folder).devices[0].findings.evidence["int8_kernels"]
    assert any(kernel in name for name in kernels)


def test_layers_that_cudas_int8_product_cannot_take_stay_in_float():
    module = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 100), nn.Flatten(), nn.Linear(2000, 8))
    assert fit_for_cublas(module, (torch.zeros(1, 20, 8),)) == {module[0]}
