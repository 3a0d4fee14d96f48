"""Eager PyTorch runs in inference mode, unless the model cannot."""

import pytest
import torch

from benchmill.models.reference import BATCHES
from tests.support import workload

MODELS = """
import torch


class Caching(torch.nn.Linear):
    def forward(self, x):
        if getattr(self, "kept", x[:0]).shape != x.shape:
            self.kept = torch.empty_like(x)
        return super().forward(self.kept.copy_(x))


class Forces(torch.nn.Linear):
    @torch.enable_grad()
    def forward(self, x):
        self.table = getattr(self, "table", torch.arange(16.0))
        x = x.detach().requires_grad_()
        return torch.autograd.grad(super().forward(x * self.table).square().sum(), x)[0]


def caching(batch_size):
    return Caching(16, 16), (torch.randn(batch_size, 16),)


def forces(batch_size):
    return Forces(16, 16), (torch.randn(batch_size, 16),)
"""


@pytest.mark.parametrize(("factory", "expected"), [("caching", True), ("forces", False)])
def test_a_model_is_right_inside_and_outside_a_timed_loop(tmp_path, factory, expected):
    (file := tmp_path / f"mode_{factory}.py").write_text(MODELS)
    models = {"m": {"factory": f"{file}:{factory}"}}
    loaded = workload(tmp_path, model="m", models=models, boundary="host")
    with loaded.mode():
        for _ in range(BATCHES):
            loaded.stage()
            loaded.call()
    findings = loaded.inspect()
    assert findings.evidence["inference_mode"] == expected
    assert findings.metrics["output_error"] < 1e-5
    assert not torch.is_inference_mode_enabled()
