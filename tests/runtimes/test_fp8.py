"""fp8 on the CPU's imitation of its matmul and on the fake TensorRT, and where it is skipped."""

import pytest
import torch

from benchmill.runtimes.pytorch import int8 as torch_int8
from benchmill.spec.model import ModelSpec
from benchmill.tasks.inference.spec import InferenceSettings
from tests.doubles import tensorrt as double
from tests.doubles.tensorrt_target import GPU, Target
from tests.support import workload


@pytest.fixture
def any_hardware(monkeypatch):
    monkeypatch.setattr("torchao.quantization.quant_api._check_hardware_support", lambda _: None)
    monkeypatch.setattr(torch_int8, "float_precision", lambda _: "bf16")
    monkeypatch.setattr(torch, "compile", lambda module, **_: module)


def test_pytorch_multiplies_in_fp8(tmp_path, any_hardware):
    found = workload(
        tmp_path, device="cuda", cuda_graph=False, model="nets:mlp", precision="fp8"
    ).inspect()
    assert (found.metrics["fp8_share"], found.flags) == (1, [])
    # Three bits of mantissa round a value by 2.7% on average, and two layers round four tensors.
    assert 0.02 < found.metrics["output_error"] < 0.08


def pruned(batch):
    """The first layer has an output of no weights, and the second sees only rows of zeros."""
    first, second, third = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)
    first.weight.data[0] = 0

    class Pruned(torch.nn.ModuleList):
        def forward(self, x):
            return self[2](self[0](x) + self[1](x * 0))

    return Pruned([first, second, third]), (torch.randn(batch, 32),)


def test_a_row_of_zeros_gives_no_nan(tmp_path, any_hardware):
    keys = {"model": "m", "models": {"m": {"factory": f"{__file__}:pruned"}}, "precision": "fp8"}
    assert (
        workload(tmp_path, device="cuda", cuda_graph=False, **keys)
        .inspect()
        .metrics["output_error"]
        < 0.08
    )


def test_float_layers_lower_the_share(tmp_path, any_hardware):
    keys = {"model": "nets:mlp", "precision": "fp8", "float_layers": ["2"]}
    found = workload(tmp_path, device="cuda", cuda_graph=False, **keys).inspect()
    assert (found.metrics["fp8_share"], found.flags) == (pytest.approx(2 / 3), ["partly-quantized"])


@pytest.mark.parametrize("version", double.VERSIONS)
def test_an_engines_share_leaves_out_the_layer_on_rgb(tmp_path_factory, monkeypatch, version):
    double.install(monkeypatch, version)
    found = Target(tmp_path_factory, precision="fp8").build().load().inspect()
    on_rgb, branch, head = 16**3 * 3 * 9, 16**3 * 16 * 9, 16 * 256
    assert found.metrics["fp8_share"] == pytest.approx(1 - on_rgb / (on_rgb + branch + head))
    assert found.flags == ["random-calibration"]
    assert 0.01 < found.metrics["output_error"] < 0.08


@pytest.mark.parametrize(
    ("runtime", "capability", "words"),
    [
        ("pytorch", None, "capability 8.9 or more, and this is a CPU"),
        ("tensorrt", (8, 6), "capability 8.9 or more, and this is a Made-up GPU"),
        ("onnxruntime", (9, 0), "ONNX Runtime has no kernels"),
        ("tensorrt", (8, 9), None),
        ("pytorch", (12, 0), None),
    ],
)
def test_fp8_is_skipped_with_what_it_needs(runtime, capability, words):
    settings = InferenceSettings(model="vit_b_16", runtime=runtime, precision="fp8")
    model = ModelSpec(name="vit_b_16", family="torchvision", source="vit_b_16")
    gpu = capability and GPU.model_copy(update={"capability": capability})
    reason = settings.skip_reason(model, "cuda" if gpu else "cpu", gpu)
    assert words in reason if words else reason is None
