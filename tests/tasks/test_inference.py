from types import SimpleNamespace

import onnx
import onnxruntime
import pytest
import torch

from benchmill.machine.device import Cpu
from benchmill.models.tensors import weight_type
from benchmill.results.status import Invalid, Skipped, TargetError
from benchmill.runtimes.onnxruntime import session as onnx_runtime
from benchmill.runtimes.pytorch import int8 as torch_int8
from benchmill.tasks.inference.boundary import Feeder
from benchmill.tasks.inference.fidelity import LIMITS, output_error
from benchmill.timing.loop import Loop
from tests.support import build_for, job_for, workload


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One cache for the module, as for the targets of one run."""
    return tmp_path_factory.mktemp("inference")


@pytest.mark.parametrize("precision", ["fp16", "bf16", "amp-fp16", "amp-bf16"])
def test_pytorch_really_computes_in_the_precision(folder, precision):
    found = workload(folder, model="nets:convnet", precision=precision).inspect()
    low, high = (1e-3, 2e-2) if "bf16" in precision else (1e-4, 1e-3)
    assert low < found.metrics["output_error"] < high


def test_fp32_has_tf32_off_and_the_layout_that_was_asked_for(folder):
    torch.backends.cudnn.allow_tf32 = True
    task = workload(folder, model="nets:convnet", memory_format="channels_last")
    assert task._session.inputs[0].is_contiguous(memory_format=torch.channels_last)
    evidence = task.inspect().evidence
    assert (evidence["tf32_matmul"], evidence["tf32_cudnn"]) == (False, False)
    assert evidence["conv_layouts"] == {"nhwc": 2}


@pytest.mark.parametrize("boundary", ["device", "input", "host"])
@pytest.mark.parametrize("batch", [1, 3])
def test_onnx_runtime_at_any_batch_and_boundary(folder, batch, boundary):
    keys = {"scenario": "offline", "batch_size": batch, "boundary": boundary}
    found = workload(folder, model="nets:convnet", runtime="onnxruntime", **keys).inspect()
    assert found.metrics["output_error"] < 1e-5
    assert found.evidence["provider"] == "CPUExecutionProvider"
    assert found.flags == []


def test_onnx_runtime_int8_runs_in_int8_kernels(folder):
    found = workload(
        folder, model="nets:convnet", runtime="onnxruntime", precision="int8"
    ).inspect()
    assert found.evidence["node_placement"]["CPUExecutionProvider"]["QLinearConv"] == 2
    assert (found.metrics["int8_share"], found.flags) == (1, ["random-calibration"])
    assert 1e-3 < found.metrics["output_error"] < LIMITS["int8"]


def test_a_transformers_products_run_in_int8_kernels(folder):
    keys = {"runtime": "onnxruntime", "precision": "int8", "smoke": True}
    found = workload(folder, model="bert-base", **keys).inspect()
    assert found.metrics["int8_share"] > 0.98, found.evidence["node_placement"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_int8_graph_that_is_mostly_in_float_is_skipped(folder, device):
    keys = {"runtime": "onnxruntime", "precision": "int8", "float_layers": ["0"]}
    with pytest.raises(Skipped, match=r"under half of this model's FLOPs .* its ONNX graph"):
        workload(folder, device=device, model="nets:mlp", **keys)


@pytest.mark.parametrize(
    ("model", "runtime", "words"),
    [("lstm", "tensorrt", "an LSTM's FLOPs"), ("resnet50", "pytorch", "no int8 convolutions")],
)
def test_hopeless_int8_is_skipped_before_any_build(tmp_path, model, runtime, words):
    _, job = job_for(tmp_path, "cuda", model=model, runtime=runtime, precision="int8")
    assert words in job.skip and job.graph is None


@pytest.mark.parametrize("floats", ["bf16", "fp16"])
def test_pytorch_int8_on_a_gpu_keeps_the_rest_in_16_bits(folder, monkeypatch, floats):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: floats == "bf16")
    chosen = torch_int8.float_precision(SimpleNamespace(place=torch.device("cuda")))
    monkeypatch.setattr(torch_int8, "float_precision", lambda _: chosen)
    monkeypatch.setattr(torch, "compile", lambda module, **_: module)
    task = workload(folder, model="nets:mlp", precision="int8")
    found = task.inspect()
    assert task._feeder.outputs()[0].dtype == weight_type(floats)
    assert found.metrics["int8_share"] == 1 and found.metrics["output_error"] < 0.05


def test_fp16_on_the_cpu_provider_is_emulated(folder):
    keys = {"model": "nets:convnet", "runtime": "onnxruntime", "precision": "fp16"}
    assert workload(folder, **keys).inspect().flags == ["emulated"]
    graph = onnx.load(job_for(folder, **keys)[1].graph).graph
    assert graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16


def test_a_bf16_graph_for_a_gpu_is_valid(folder):
    keys = {"model": "nets:convnet", "runtime": "onnxruntime", "precision": "bf16"}
    plan, job = job_for(folder, device="cuda", **keys)
    build_for(plan, job)
    onnx.checker.check_model(job.graph, full_check=True)
    assert (
        onnx.load(job.graph).graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16
    )


def test_a_session_that_fell_back_to_the_cpu_is_refused(folder, monkeypatch):
    real = onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda path, *_, **__: real(path, providers=["CPUExecutionProvider"]),
    )
    plan, job = job_for(folder, model="nets:convnet", runtime="onnxruntime")
    build_for(plan, job)
    monkeypatch.setattr(onnx_runtime, "_CPU", "CUDAExecutionProvider")
    with pytest.raises(TargetError, match="would have run on the CPU"):
        workload(folder, model="nets:convnet", runtime="onnxruntime")


def test_pytorch_int8_is_skipped_where_most_flops_stay_float(folder):
    with pytest.raises(Skipped, match="under half of this model's FLOPs"):
        workload(folder, model="lstm", seq_len=4, precision="int8")


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"runtime": "tensorrt"}, "only on NVIDIA GPUs"),
        ({"precision": "tf32"}, "only on NVIDIA GPUs"),
        ({"cuda_graph": True}, "needs a GPU"),
        ({"runtime": "onnxruntime", "precision": "amp-fp16"}, "autocast"),
    ],
)
def test_what_cannot_exist_on_a_cpu_needs_no_export(folder, keys, reason):
    _, job = job_for(folder, model="resnet50", **keys)
    assert reason in job.skip
    assert job.graph is None


def test_a_model_that_ignores_its_input_is_flagged(folder):
    assert workload(folder, model="nets:constant").inspect().flags == ["weak-check"]


def test_a_stale_input_is_caught_even_within_the_limit(folder):
    task = workload(folder, model="nets:mlp", max_error=100)
    task._feeder._copy_in = lambda: None
    with pytest.raises(Invalid, match="another input"):
        task.inspect()


class Doubler:
    def __init__(self):
        self.inputs = (torch.zeros(2),)
        self.output = torch.zeros(2)

    def run(self):
        return torch.mul(self.inputs[0], 2, out=self.output)


@pytest.mark.parametrize("boundary", ["device", "input", "host"])
def test_the_boundary_decides_which_copies_the_call_makes(boundary):
    session = Doubler()
    feeder = Feeder(session, [(torch.full((2,), 1.0),), (torch.full((2,), 5.0),)], boundary, Cpu())
    answers = []
    for expected in (1, 5, 1):
        feeder.stage()
        assert (session.inputs[0][0] == expected) == (boundary == "device")
        feeder.call()
        answers.append(float(feeder.outputs()[0][0]))
    assert answers == [2, 10, 2]
    assert (feeder.outputs()[0] is session.output) == (boundary != "host")


def test_output_error():
    big, small = torch.tensor([3e30, 4e30]), torch.tensor([3e-3, 4e-3])
    assert output_error((big, small * 1.5), (big * 1.0, small), True) == pytest.approx(0.5)
    assert output_error((big * 1.1,), (big,), True) == pytest.approx(0.1, rel=1e-4)
    assert output_error((small * torch.nan, big), (small, big), True).isnan()
    flipped = (small, torch.tensor([0, 1])), (small, torch.tensor([0, 2]))
    assert [float(output_error(*flipped, exact)) for exact in (True, False)] == [0.5, 0]
    with pytest.raises(Invalid, match="shapes"):
        output_error((small[:1],), (small,), True)


class Watched(Cpu):
    """Records pinning, and what the session held when the clock started and stopped."""

    def __init__(self, session):
        super().__init__()
        self.session, self.pinned, self.seen = session, 0, []

    def on_host(self, tensor):
        self.pinned += 1
        return tensor

    def stopwatch(self):
        return self

    def start(self):
        self.seen.append((float(self.session.inputs[0][0]), float(self.session.output[0])))

    stop = start

    def elapsed_ns(self):
        return 7


@pytest.mark.parametrize("pinned", [True, False])
def test_pinning_and_a_clock_around_the_model_alone(pinned):
    device = Watched(session := Doubler())
    feeder = Feeder(
        session, [(torch.full((2,), 3.0),)], "host", device, pinned=pinned, model_clock=True
    )
    calls = Loop(feeder.call, feeder.stage, stopwatch=feeder.stopwatch).run(1)
    assert (device.seen, list(calls.device_ns)) == ([(3, 0), (3, 6)], [7])
    assert device.pinned == 2 * pinned


def test_onnx_runtimes_optimisation_can_be_turned_off(tmp_path):
    def operators(level):
        task = workload(tmp_path, model="nets:convnet", runtime="onnxruntime", optimization=level)
        return task.inspect().evidence["node_placement"]["CPUExecutionProvider"]

    assert operators("none")["Relu"] > operators("all")["Relu"]
