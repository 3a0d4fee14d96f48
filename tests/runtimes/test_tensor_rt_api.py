"""All that our code asks of TensorRT exists, with those arguments, in the real 10 and 11."""

import re
import sys
from enum import Enum

import onnx
import pytest

from benchmill.machine.gpus import Gpus
from benchmill.results.status import TargetError
from benchmill.runtimes import trial
from benchmill.runtimes.loading import at_length
from benchmill.runtimes.tensorrt.session import _TORCH_TYPES
from tests.doubles import tensorrt as double
from tests.doubles.tensorrt_api import Bindings
from tests.doubles.tensorrt_target import GPU, Target, ship
from tests.doubles.tensorrt_watch import Use, Watch, sources
from tests.shipping.test_encode import text_model

# The types that pybind11 converts for a parameter, beside the parameter's own.
CONVERTED = {
    "SupportsInt": {"int"},
    "Buffer": {"bytes", "IHostMemory"},
    "Dims": {"tuple", "list"},
    "CapsuleType": {"ILogger", "Logger"},
    "ILogger": {"Logger"},
}
# The bindings name a few classes as C++ does.
RENAMED = {"IParserError": "ParserError"}


@pytest.fixture(scope="module", params=double.VERSIONS)
def real(request, tmp_path_factory):
    return Bindings(request.param, tmp_path_factory.mktemp("bindings"))


def bare(name):
    last = re.split(r"\.|::", name)[-1]
    return RENAMED.get(last, last)


def signatures(doc):
    """Each overload in a docstring: its parameters after self, and the type it returns."""
    for listed, result in re.findall(r"^(?:\d+\. )?\w*\((.*)\) -> (\S+)$", doc or "", re.MULTILINE):
        parameters = re.findall(r"(?:^|, )(\w+): ([\w.:]+)[^,=]*(=)?", listed)
        yield (
            [
                (name, bare(kind), bool(default))
                for name, kind, default in parameters
                if name != "self"
            ],
            bare(result),
        )


def accepts(parameters, use):
    names = [name for name, _, _ in parameters]
    given = dict(zip(names, use.arguments, strict=False)) | dict(use.keywords)
    if len(given) != len(use.arguments) + len(use.keywords) or given.keys() - set(names):
        return False
    return all(
        bare(given[name]) in {kind, *CONVERTED.get(kind, ())} if name in given else optional
        for name, kind, optional in parameters
    )


def holds(use, api):
    if use.path not in api:
        return False
    if use.action == "get":
        return True
    return any(
        # A setter's first parameter is the object, under another name than self.
        accepts(parameters[use.action == "set" :], use) and use.result in (None, result)
        for parameters, result in signatures(api[use.path].get(use.action))
    )


def test_every_use_of_tensorrt_fits_the_real_bindings(real, monkeypatch, tmp_path_factory):
    trt, watch = double.install(monkeypatch, real.major), Watch()
    for name, source in sources().items():
        watch.load(monkeypatch, name, source)

    Target(tmp_path_factory, precision="tf32", cuda_graph=True).build().build().load().inspect()
    assert trial.main("tensorrt", "cpu") is None
    target = Target(tmp_path_factory, precision="int8")
    build = sys.modules["benchmill.runtimes.tensorrt.build"]
    monkeypatch.setattr(build, "Cuda", lambda gpu: None)
    monkeypatch.setattr(build, "list_gpus", Gpus)
    with pytest.raises(TargetError, match="is for a Made-up GPU, and there is none here"):
        build.build(target.engine_job)
    monkeypatch.setattr(build, "list_gpus", lambda: Gpus(usable=(GPU,)))
    build.build(target.engine_job.model_copy(update={"sized_by": target.job.model}))
    target.load().inspect()
    model, odd = onnx.load(target.job.graph), tmp_path_factory.mktemp("odd") / "odd.onnx"
    model.graph.node[0].op_type = "Levitate"
    onnx.save(model, odd)
    with pytest.raises(TargetError):
        target.build(graph=odd)
    for call in ("execute_async_v3", "start"):
        trt.state.failing[call] = "on purpose"
        with pytest.raises(TargetError):
            target.load().inspect()
    trt.state.failing.clear()
    loaded = Target(tmp_path_factory, precision="tf32", cuda_graph=True).build().load()
    loaded._session.another(request := loaded.request).run()
    packed, load, _ = ship(request, tmp_path_factory.mktemp("package"), monkeypatch)
    monkeypatch.setattr("torch.Tensor.pin_memory", lambda tensor: tensor.clone())
    load()({packed.inputs[0].name: request.inputs[0].numpy()})
    _, models = text_model(folder := tmp_path_factory.mktemp("texts"))
    models["m"]["onnx"] = str(folder / models["m"]["onnx"])
    keys = {"data_file": str(folder / "pairs.csv"), "calibration_samples": 1, "cuda_graph": False}
    request = Target(tmp_path_factory, "m", models=models, **keys).build().load().request
    packed, load, _ = ship(request, folder, monkeypatch)
    artifact, manifest, _ = load.args
    manifest["settings"] |= packed.settings
    manifest["pipeline"] = {
        "per_token": {"inputs": [x.name for x in packed.inputs[:4]], "outputs": []}
    }
    packed.loader(artifact, at_length(manifest, 8), True)
    assert (
        Use("call", "IExecutionContext.set_optimization_profile_async", ("int", "int"))
        in watch.uses
    )

    assert watch.unchecked() == [], "extend this test so that it reaches these"
    assert [use for use in watch.uses if not holds(use, real.api)] == []
    assert Use("call", "IExecutionContext.execute_async_v3", ("int",)) in watch.uses
    assert Use("call", "Builder.__init__", ("ILogger",)) in watch.uses
    assert Use("set", "IBuilderConfig.profiling_verbosity", ("ProfilingVerbosity",)) in watch.uses


def test_types_that_we_know_by_name_exist(real):
    assert [name for name in _TORCH_TYPES if f"DataType.{name}" not in real.api] == []


def test_the_doubles_enums_have_the_real_values(real, monkeypatch):
    trt = double.install(monkeypatch, real.major)
    kinds = [*vars(trt).values(), trt.ILogger.Severity]
    members = [
        x for kind in kinds if isinstance(kind, type) and issubclass(kind, Enum) for x in kind
    ]
    ours = {f"{type(x).__qualname__}.{x.name}": {"value": int(x)} for x in members}
    assert "NetworkDefinitionCreationFlag.STRONGLY_TYPED" in ours
    assert ours == {path: real.api.get(path) for path in ours}


def test_our_logger_and_a_failed_start_on_the_real_bindings(real):
    done = real.python(
        "-c",
        """
from benchmill.machine.gpus import Gpus
from benchmill.results.status import TargetError
from benchmill.runtimes.tensorrt.library import load_library

library = load_library()
trt = library.trt
for kind in (trt.Builder, trt.Runtime):
    for name, severity in trt.ILogger.Severity.__members__.items():
        trt.ILogger.log(library.logger, severity, name)  # Through C++, as TensorRT calls it.
    try:
        library.start(kind)
    except TargetError as error:
        print(error)
""",
    )
    reason = "start, most often because the driver is too old for it: INTERNAL_ERROR; ERROR"
    assert done.stdout.splitlines() == [f"TensorRT could not {reason}"] * 2
    assert "TensorRT: WARNING" in done.stderr
    assert "INFO" not in done.stderr


@pytest.mark.parametrize(
    "use",
    [
        Use("get", "Builder.made_up"),
        Use("get", "Builder.build_engine"),
        Use("set", "ICudaEngine.num_io_tensors", ("int",)),
        Use("set", "IBuilderConfig.profiling_verbosity", ("int",)),
        Use("call", "ICudaEngine.num_io_tensors"),
        Use("call", "IBuilderConfig.set_timing_cache", ("ITimingCache",)),
        Use("call", "IExecutionContext.execute_async_v3", ("int", "int")),
        Use("call", "IExecutionContext.execute_async_v3", (), (("stream", "int"),)),
        Use("call", "OnnxParser.parse_from_file", ("PosixPath",)),
        Use("call", "Builder.create_builder_config", result="INetworkDefinition"),
    ],
    ids=lambda use: f"{use.action}-{use.path}",
)
def test_a_wrong_use_is_caught(real, use):
    assert not holds(use, real.api)


@pytest.mark.parametrize(
    "use", [Use("get", "BuilderFlag.FP16"), Use("set", "ITensor.dtype", ("DataType",))]
)
def test_what_11_removed_is_caught_there_alone(real, use):
    assert holds(use, real.api) == (real.major == 10)


def test_a_name_is_caught_if_only_the_double_has_it_or_no_run_reaches_it(real, monkeypatch):
    trt, watch = double.install(monkeypatch, real.major), Watch()
    trt.invented = 1
    source = "import tensorrt\nx = tensorrt.invented or tensorrt.BuilderFlag.FP16"
    watch.load(monkeypatch, "sample", source)
    assert [use.path for use in watch.uses if not holds(use, real.api)] == ["invented"]
    assert watch.unchecked() == [
        "sample: tensorrt.BuilderFlag",
        "sample: tensorrt.BuilderFlag.FP16",
    ]


@pytest.mark.parametrize(
    ("ci", "machine", "outcome"),
    [("", "x86_64", pytest.skip), ("1", "aarch64", pytest.skip), ("1", "x86_64", pytest.fail)],
)
def test_absent_bindings_fail_only_where_ci_can_have_them(
    monkeypatch, tmp_path, ci, machine, outcome
):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr("platform.machine", lambda: machine)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="are not in") as end:
        Bindings(9, tmp_path)
    assert end.type is outcome.Exception
