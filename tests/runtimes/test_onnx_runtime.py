"""What ONNX Runtime's CUDA provider is asked for, and that evidence is read and not echoed."""

from dataclasses import replace

import onnxruntime
import pytest

from benchmill.results.status import TargetError
from benchmill.runtimes.onnxruntime import session as onnx_runtime
from benchmill.runtimes.onnxruntime.session import cuda_options
from benchmill.runtimes.session import RunOptions
from tests.support import workload

CONVNET = {"model": "nets:convnet", "runtime": "onnxruntime"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("onnxruntime")


@pytest.mark.parametrize("layout, nhwc", [("contiguous", "0"), ("channels_last", "1")])
@pytest.mark.parametrize(
    "precision, tf32", [("fp32", "0"), ("tf32", "1"), ("fp16", "1"), ("bf16", "1"), ("int8", "1")]
)
def test_only_fp32_is_kept_off_the_tensor_cores(precision, tf32, layout, nhwc):
    settings = RunOptions(precision=precision, memory_format=layout)
    assert cuda_options(settings, 3, 77) == {
        "device_id": "3",
        "user_compute_stream": "77",
        "use_tf32": tf32,
        "prefer_nhwc": nhwc,
        "arena_extend_strategy": "kSameAsRequested",
    }


def test_tf32_is_what_the_session_says(folder, monkeypatch):
    said = {"CPUExecutionProvider": {"use_tf32": "1"}}
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_provider_options", lambda _: said)
    assert workload(folder, **CONVNET).inspect().evidence["tf32"] is True


def test_the_layout_is_that_of_the_optimised_graph(folder):
    def layouts(**keys):
        return workload(folder, **CONVNET, **keys).inspect().evidence["conv_layouts"]

    assert layouts(optimization="none", memory_format="channels_last") == {"nchw": 2}
    assert layouts(precision="int8") == {"nhwc": 2}


@pytest.mark.parametrize("elements, flags", [(4, []), (50_000, ["cpu-fallback"])])
def test_a_large_copy_to_the_host_is_a_fallback(folder, monkeypatch, elements, flags):
    profile = onnx_runtime.OrtSession._profile

    def with_a_copy(session):
        kernels, layouts = profile(session)
        copy = onnx_runtime._Kernel("MemcpyToHost", "CPUExecutionProvider", {"float"}, 0, elements)
        return [*kernels, copy], layouts

    monkeypatch.setattr(onnx_runtime.OrtSession, "_profile", with_a_copy)
    assert workload(folder, **CONVNET).inspect().flags == flags


def test_no_graph_holds_an_input_that_the_cpu_reads(folder, monkeypatch):
    def all_inputs(session):
        return list(zip(session._session.get_inputs(), session.inputs, strict=True))

    request = workload(folder, **CONVNET).request
    monkeypatch.setattr(onnx_runtime.OrtSession, "_inputs_on_host", all_inputs)
    with pytest.raises(TargetError, match="reads the input x on the CPU"):
        onnx_runtime.open_session(replace(request, settings=RunOptions(cuda_graph=True)))
