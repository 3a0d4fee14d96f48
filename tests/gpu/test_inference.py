"""Inference on a real GPU. A target is `ok` only if its outputs matched the fp32 reference."""

import json
from importlib.util import find_spec

import pytest

from benchmill.machine.gpus import find_gpus
from benchmill.results.samples import read_samples
from benchmill.runtimes.registry import lacks_precision
from tests import support

pytestmark = pytest.mark.gpu

NO_TENSORRT = pytest.mark.skipif(not find_spec("tensorrt"), reason="TensorRT is not installed")
RUNTIMES = ["pytorch", "onnxruntime", pytest.param("tensorrt", marks=NO_TENSORRT)]


@pytest.fixture(scope="module")
def gpu():
    found = find_gpus()
    assert found.usable, found.problem
    return found.usable[0]


@pytest.fixture(scope="module")
def measure(tmp_path_factory, gpu):
    folder = tmp_path_factory.mktemp("inference")  # One cache, so that each graph is made once.

    def run(model="nets:convnet", precision="fp32", **keys):
        if reason := lacks_precision(precision, "cuda", gpu):
            pytest.skip(reason)
        keys = {"scenario": "offline", "batch_size": 32, "repeats": 1, "steps": 6} | keys
        job, rows = support.measure(
            folder, device="cuda", model=model, precision=precision, timeout=300, **keys
        )
        assert {row.status for row in rows} == {"ok"}, rows[0].reason
        assert {(row.device, row.device_id) for row in rows} == {("cuda:0", gpu.uuid)}
        evidence = read_samples(job.folder).devices[0].findings.evidence
        evidence |= {"params": json.loads(rows[0].params), "reason": rows[0].reason}
        return support.metrics(rows), rows[0].flags.split(";"), evidence

    return run


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
def test_each_runtime_computes_in_each_float_type(measure, runtime, precision):
    figures, flags, _ = measure("nets:mlp", precision, runtime=runtime)
    assert not {"emulated", "cpu-fallback"} & set(flags)
    assert figures["device_time"] > 0 and figures["peak_memory"] > 0
    if precision.endswith("16"):
        assert figures["output_error"] > 1e-5, "as exact as fp32, so it did not run in 16 bits"


@pytest.mark.parametrize("precision", ["amp-fp16", "amp-bf16"])
def test_autocast_is_on(measure, precision):
    figures, _, evidence = measure(precision=precision)
    assert evidence["provider"] == "torch:cuda"
    assert figures["output_error"] > 1e-5


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_cuda_graph_reads_each_new_input(measure, runtime):
    figures, _, _ = measure(runtime=runtime, cuda_graph=True)
    assert figures["output_error"] < 1e-4


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_convnet_gets_a_graph_and_its_best_layout_by_default(measure, runtime):
    _, _, evidence = measure(precision="fp16", runtime=runtime)
    assert evidence["params"]["cuda_graph"] is True, evidence["reason"]
    if runtime != "tensorrt":
        assert evidence["conv_layouts"] == {"nhwc": 2}


UNCAPTURABLE = """
import torch

class Waiting(torch.nn.Linear):
    def forward(self, x):
        self.wait(x)
        return super().forward(x)

class Reading(Waiting):
    def wait(self, x):
        x.sum().item()

class Breaking(Waiting):
    def wait(self, x):
        if x.is_cuda:
            torch.cuda.synchronize()

def reads(batch):
    return Reading(32, 16), torch.randn(batch, 32)

def breaks(batch):
    return Breaking(32, 16), torch.randn(batch, 32)
"""


@pytest.mark.parametrize("function", ["reads", "breaks"])
def test_a_call_that_waits_for_the_gpu_runs_without_a_graph(measure, tmp_path, function):
    """Torch refuses the first wait by itself. The second reaches CUDA, and breaks the capture."""
    (tmp_path / "net.py").write_text(UNCAPTURABLE)
    figures, _, evidence = measure("m", models={"m": {"factory": f"{tmp_path}/net.py:{function}"}})
    assert evidence["params"]["cuda_graph"] is False
    assert "without a CUDA graph" in evidence["reason"] and figures["output_error"] < 1e-4


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_each_stream_answers_its_own_input(measure, runtime, cuda_graph):
    figures, _, evidence = measure(runtime=runtime, streams=3, cuda_graph=cuda_graph)
    assert evidence["streams"] == 3 and figures["output_error"] < 1e-4


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_whole_numbers_and_several_outputs_cross_the_host_boundary(measure, runtime):
    figures, _, _ = measure("nets:two_way", runtime=runtime, boundary="host")
    assert figures["output_error"] < 1e-4


def test_pinned_inputs_keep_their_layout(measure):
    figures, _, _ = measure(boundary="input", memory_format="channels_last")
    assert figures["output_error"] < 1e-4


def test_a_burn_in_checks_outputs_on_the_gpu(measure):
    figures, _, _ = measure(precision="fp16", duration=0.5)
    assert 0 < figures["output_error"] < 2e-2


def test_a_compiled_model_can_be_captured(measure):
    figures, _, _ = measure(precision="fp16", compile=True, cuda_graph=True)
    assert figures["compile_time"] > 0


def test_pytorch_runs_int8_kernels(measure):
    figures, _, evidence = measure("nets:mlp", "int8")
    assert figures["int8_share"] == pytest.approx(1)
    assert evidence["input_types"][0].endswith("float16")
    assert evidence["int8_kernels"] == {"aten::_int_mm": 2}


@pytest.mark.parametrize("runtime", [RUNTIMES[0], RUNTIMES[2]])
def test_fp8_kernels_run(measure, runtime):
    figures, _, _ = measure("bert-base", "fp8", runtime=runtime, layers=2, seq_len=32)
    assert figures["fp8_share"] > 0.9 and figures["output_error"] > 0.01


def test_pytorch_int8_copes_with_layers_that_cublas_refuses(measure):
    """BERT's pooler has one row at this batch size, and its head 100 columns."""
    figures, _, _ = measure("bert-base", "int8", scenario="online", seq_len=32)
    assert figures["int8_share"] > 0.9


def test_onnx_runtime_owns_up_to_imitating_int8(measure):
    figures, flags, evidence = measure(precision="int8", runtime="onnxruntime")
    assert evidence["provider"] == "CUDAExecutionProvider"
    assert "emulated" in flags and figures["int8_share"] == 0


@pytest.mark.parametrize("precision, tf32", [("fp32", False), ("fp16", True)])
def test_onnx_runtime_takes_its_options(measure, precision, tf32):
    keys = {"runtime": "onnxruntime", "memory_format": "channels_last"}
    _, _, evidence = measure(precision=precision, **keys)
    assert (evidence["tf32"], evidence["conv_layouts"]) == (tf32, {"nhwc": 2})
    assert evidence["provider_options"]["arena_extend_strategy"] == "kSameAsRequested"


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("model", ["bert-base", "gpt2-small"])
def test_attention_is_fused_and_can_be_captured(measure, model, runtime):
    keys = {"layers": 2, "seq_len": 128, "cuda_graph": True}
    _, flags, evidence = measure(model, "fp16", runtime=runtime, **keys)
    assert evidence["fused_attention"] == 2 and "cpu-fallback" not in flags


@NO_TENSORRT
def test_tensorrt_runs_int8_kernels(measure):
    figures, _, _ = measure(precision="int8", runtime="tensorrt")
    assert figures["int8_share"] > 0


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_an_lstm_runs_in_fp16(measure, runtime):
    figures, _, _ = measure("lstm", "fp16", runtime=runtime, seq_len=8)
    assert 0 < figures["output_error"] < 2e-2


def test_the_server_scenario_finds_a_rate(measure):
    figures, _, _ = measure(scenario="server", max_latency=1000, steps=100, budget=2)
    assert figures["throughput"] > 0
