"""Engines are built and run on a double that executes their graphs; PyTorch gives the answers."""

import gc
import json
import sys
from functools import partial

import onnx
import pytest
import torch

from benchmill.results.status import Status, TargetError
from benchmill.runner.failures import from_exception
from benchmill.runtimes.tensorrt.library import load_library
from tests.doubles import tensorrt as double
from tests.doubles.tensorrt_target import Device, Target

# FLOPs of nets.ConvNet for one sample: twice the outputs times the products summed in each.
CONVOLUTIONS = 2 * (16 * 16 * 16) * (3 * 9 + 16 * 9)
HEAD = 2 * 16 * 256


@pytest.fixture(params=double.VERSIONS)
def trt(request, monkeypatch):
    return double.install(monkeypatch, request.param)


@pytest.fixture
def target(trt, tmp_path_factory):
    return partial(Target, tmp_path_factory)


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_an_engine_gives_pytorchs_answers_with_tf32_only_on_request(trt, target, precision):
    findings = target(precision=precision).build().load().inspect()
    (build,) = trt.state.builds
    assert build["tf32"] is findings.evidence["tf32"] is (precision == "tf32")
    assert build["ranges"] == {"x": ((3, 3, 16, 16), (3, 3, 16, 16))}
    assert findings.metrics["output_error"] < 1e-5
    assert findings.evidence["layer_precisions"] == {"fp32": 3}
    assert findings.evidence["provider"] == "TensorRT"
    assert "compile_time" in findings.metrics
    assert "int8_share" not in findings.metrics


def test_the_inspectors_report_is_kept_and_decides(trt, target, monkeypatch):
    built = target(precision="fp32").build()
    built.load().inspect()
    report = json.loads(built.engine.with_name("layers.json").read_text())
    report["Layers"][0]["TacticName"] = "sm80_xmma_fprop_implicit_gemm_f32f32_tf32f32_f32"
    monkeypatch.setattr(
        double.EngineInspector, "get_engine_information", lambda *_: json.dumps(report)
    )
    with pytest.raises(TargetError, match="1 layers of the engine run in TF32"):
        built.load().inspect()


def test_launches_go_to_the_devices_stream_without_tracing(trt, target):
    target().build().load().inspect()
    assert set(trt.state.launches) == {(Device.stream, "NONE")}


def test_fp16_is_fed_and_read_as_fp16(target):
    findings = target(precision="fp16").build().load().inspect()
    assert 1e-5 < findings.metrics["output_error"] < 5e-3
    assert findings.evidence["layer_precisions"] == {"fp16": 3}


@pytest.mark.parametrize(
    ("in_float", "share", "flags"),
    [
        (set(), 1.0, []),
        ({"Gemm"}, CONVOLUTIONS / (CONVOLUTIONS + HEAD), []),
        ({"Conv"}, HEAD / (CONVOLUTIONS + HEAD), ["partly-quantized"]),
    ],
)
def test_the_int8_share_is_the_engines_and_not_the_graphs(trt, target, in_float, share, flags):
    trt.state.in_float = in_float
    findings = target(precision="int8").build().load().inspect()
    assert findings.metrics["int8_share"] == pytest.approx(share)
    assert findings.flags == [*flags, "random-calibration"]
    assert 1e-3 < findings.metrics["output_error"] < 0.15


@pytest.mark.parametrize("boundary", ["device", "host"])
def test_several_tensors_keep_the_models_order_and_types(target, boundary):
    findings = target("nets:two_way", boundary=boundary).build().load().inspect()
    assert findings.evidence["input_shapes"] == [[3, 6], [3, 24]]
    assert findings.metrics["output_error"] < 1e-5


def test_a_cuda_graph_is_replayed_on_new_inputs(trt, target):
    workload = target(cuda_graph=True).build().load()
    assert len(trt.state.launches) == 2  # The warm-up and the capture.
    assert workload.inspect().metrics["output_error"] < 1e-5
    assert len(trt.state.launches) == 3  # The profiler's call cannot be a replay.


def test_what_tensorrt_points_to_survives_a_garbage_collection(target):
    built = target().build()
    gc.collect()
    workload = built.load()
    gc.collect()
    assert workload.inspect().metrics["output_error"] < 1e-5


def test_a_second_build_reuses_the_timings_and_says_so(trt, target):
    built = target()
    said = [built.build().load().inspect().evidence["timing_cache"] for _ in range(2)]
    assert said == ["new", "reused"]
    first, second = trt.state.builds
    assert first["timed"] > 0 == second["timed"]


@pytest.mark.parametrize("fault", ["damaged", "from another GPU"])
def test_an_unusable_timing_cache_is_replaced(trt, target, fault, capsys):
    built = target().build()
    cache = built.engine_job.timing_cache
    if fault == "damaged":
        cache.write_bytes(cache.read_bytes()[:20])
    else:
        trt.state.failing["set_timing_cache"] = "header mismatch"
    built.build()
    assert "starting a new one" in capsys.readouterr().out
    trt.state.failing.clear()
    built.build()
    assert [build["timed"] > 0 for build in trt.state.builds] == [True, True, False]


def test_a_failed_build_names_its_own_cause_and_leaves_no_engine(trt, target, capsys):
    built = target()
    built.engine_job.timing_cache.parent.mkdir(parents=True, exist_ok=True)
    built.engine_job.timing_cache.write_bytes(b"\0damaged")
    trt.state.failing["build_serialized_network"] = "no kernel for this layer"
    with pytest.raises(TargetError) as caught:
        built.build()
    assert str(caught.value) == "TensorRT could not build the engine: no kernel for this layer"
    assert not built.engine.exists()
    log = capsys.readouterr().err
    assert "no kernel for this layer" in log
    assert "chatter" not in log


def test_an_unknown_operator_is_named(target, tmp_path):
    built = target()
    model = onnx.load(built.job.graph)
    model.graph.node[0].op_type = "Levitate"
    onnx.save(model, tmp_path / "odd.onnx")
    with pytest.raises(TargetError, match=r"could not read the graph: .*no importer for Levitate"):
        built.build(graph=tmp_path / "odd.onnx")


def test_a_graph_that_cannot_be_opened_gives_the_logged_cause(target, tmp_path):
    with pytest.raises(TargetError, match=r"could not read the graph: .*absent\.onnx"):
        target().build(graph=tmp_path / "absent.onnx")


@pytest.mark.parametrize(
    ("call", "doing"),
    [
        ("start", "start, most often because the driver is too old for it"),
        ("add_optimization_profile", "accept the input shapes"),
        ("create_execution_context", "make a context"),
        ("execute_async_v3", "run the engine"),
    ],
)
def test_a_refusal_becomes_a_reason(trt, target, call, doing):
    trt.state.failing[call] = "the cause"
    with pytest.raises(TargetError, match=f"^TensorRT could not {doing}: the cause$"):
        target().build().load().inspect()


def test_running_out_of_memory_has_its_own_status(trt, target):
    trt.state.failing["create_execution_context"] = "Error Code 2: OutOfMemory (Requested 9 GB)"
    with pytest.raises(TargetError) as caught:
        target().build().load()
    assert from_exception(caught.value).status == Status.OOM


def test_a_damaged_engine_is_named(target):
    built = target().build()
    built.engine.write_bytes(built.engine.read_bytes()[:100])
    with pytest.raises(TargetError, match=f"could not load .*{built.engine.name}: .*magic tag"):
        built.load()


def test_an_engine_of_the_other_version_is_refused(trt, target, monkeypatch):
    built = target().build()
    double.install(monkeypatch, 21 - trt.state.major)
    with pytest.raises(TargetError, match=r"could not load .*another version"):
        built.load()


def test_an_engine_for_another_batch_size_is_refused(target):
    with pytest.raises(TargetError, match=r"could not size x: .*outside the profile"):
        target().build(batch_size=2).load()


def test_an_engine_of_another_graph_is_refused(target):
    other = target("nets:two_way").job.graph
    with pytest.raises(TargetError, match=r"the engine has the tensors .*tokens"):
        target().build(graph=other).load()


@pytest.mark.parametrize(
    ("kind", "method", "answer", "reason"),
    [
        ("ICudaEngine", "get_tensor_dtype", double.DataType.FP8, "x is FP8"),
        ("ICudaEngine", "get_tensor_location", double.TensorLocation.HOST, "x on the host"),
        ("IExecutionContext", "get_tensor_shape", double.Dims((3, -1)), "the input's values"),
    ],
)
def test_a_tensor_that_fits_no_buffer(trt, target, monkeypatch, kind, method, answer, reason):
    monkeypatch.setattr(getattr(trt, kind), method, lambda *_: answer)
    with pytest.raises(TargetError, match=reason):
        target().build().load()


def test_a_missing_library_says_what_to_install(target, monkeypatch):
    built = target()
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    for step in (built.build, built.load):
        with pytest.raises(TargetError, match="install benchmill's `tensorrt-cu13` extra"):
            step()


def test_an_old_library_is_refused(trt, target):
    trt.__version__ = "8.6.1"
    with pytest.raises(TargetError, match=r"8\.6\.1 is too old"):
        target().build()


def test_the_double_launches_only_with_every_shape_and_address(trt, target):
    plan = target().build().engine.read_bytes()
    runtime = trt.Runtime(load_library().logger)
    engine = runtime.deserialize_cuda_engine(plan)
    context = engine.create_execution_context()
    pixels, scores = torch.ones(3, 3, 16, 16), torch.zeros(3, 16)
    assert context.set_tensor_address("x", pixels.data_ptr())
    assert not context.execute_async_v3(0)
    assert not context.set_input_shape("x", (4, 3, 16, 16))
    assert context.set_input_shape("x", (3, 3, 16, 16))
    assert not context.execute_async_v3(0)
    assert not context.set_tensor_address("nothing", scores.data_ptr())
    assert context.set_tensor_address(engine.get_tensor_name(0), scores.data_ptr())
    assert context.execute_async_v3(0)
    assert scores.any()


def test_builds_that_overlap_keep_each_others_timings(trt, target, monkeypatch):
    built, build = target(), trt.Builder.build_serialized_network

    def with_another_meanwhile(*arguments):
        monkeypatch.setattr(trt.Builder, "build_serialized_network", build)
        built.build(batch_size=5)
        return build(*arguments)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", with_another_meanwhile)
    built.build().build().build(batch_size=5)
    assert [each["timed"] > 0 for each in trt.state.builds] == [True, True, False, False]
