"""A `tensorrt` module whose engines run on ONNX Runtime's CPU provider, through bare addresses.

Like the real one, it answers misuse with False or None and a line in the log. Where NVIDIA promises
nothing, it does the awkward thing: an engine lists its tensors backwards.
"""

import ctypes
import json
import pickle
import sys
import weakref
from dataclasses import dataclass, field
from enum import Enum
from importlib.machinery import ModuleSpec
from itertools import product
from types import ModuleType

import numpy as np
import onnx
from onnx import TensorProto

import benchmill  # noqa: F401  It turns off ONNX Runtime's telemetry, so it must come first.

# isort: split
import onnxruntime as ort

VERSIONS = {10: "10.16.1", 11: "11.4.0"}


@dataclass
class State:
    """What a test sets up, and what it reads afterwards."""

    major: int
    failing: dict = field(default_factory=dict)
    """Calls that fail, each with the error it logs."""
    in_float: set = field(default_factory=set)
    """Operators for which the builder finds no int8 kernel."""
    builds: list = field(default_factory=list)
    launches: list = field(default_factory=list)
    """The stream and the tracing level of each."""
    capture: list | None = None
    """While this is a list, launches are put into it and do not run."""
    logger: weakref.ref | None = None


_state = State(0)


def install(monkeypatch, major):
    """Make `import tensorrt` give a fresh double. Its `state` is no part of the real API."""
    global _state, NetworkDefinitionCreationFlag
    _state = State(major)
    NetworkDefinitionCreationFlag = _enum(
        "NetworkDefinitionCreationFlag", STRONGLY_TYPED=1 if major == 10 else 0
    )
    module = ModuleType("tensorrt")
    module.__spec__ = ModuleSpec("tensorrt", None)  # Torch's exporter looks it up.
    vars(module).update({name: globals()[name] for name in _EXPORTED})
    module.__version__, module.state = VERSIONS[major], _state
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    return module


class _Enum(Enum):
    """Not an int, as pybind11's are not."""

    def __int__(self):
        return self.value


def _enum(name, **members):
    return _Enum(name.rpartition(".")[2], members, module=__name__, qualname=name)


BuilderFlag = _enum("BuilderFlag", TF32=6)
DataType = _enum("DataType", FLOAT=0, HALF=1, INT32=3, BOOL=4, FP8=6, INT64=8)
LayerInformationFormat = _enum("LayerInformationFormat", ONELINE=0, JSON=1)
ProfilingVerbosity = _enum("ProfilingVerbosity", LAYER_NAMES_ONLY=0, NONE=1, DETAILED=2)
TensorLocation = _enum("TensorLocation", DEVICE=0, HOST=1)

_DATA_TYPES = {
    TensorProto.FLOAT: DataType.FLOAT,
    TensorProto.FLOAT16: DataType.HALF,
    TensorProto.INT32: DataType.INT32,
    TensorProto.INT64: DataType.INT64,
    TensorProto.BOOL: DataType.BOOL,
}


class ILogger:
    Severity = _enum("ILogger.Severity", INTERNAL_ERROR=0, ERROR=1, WARNING=2, INFO=3, VERBOSE=4)

    def __init__(self):
        self._initialised = True


class Logger(ILogger):
    WARNING = ILogger.Severity.WARNING

    def __init__(self, min_severity):
        self._initialised = True

    def log(self, severity, msg):
        pass


class IProfiler:
    def __init__(self):
        self._initialised = True


def _register(logger):
    """The first logger serves the whole process, and nothing keeps it alive."""
    if not getattr(logger, "_initialised", False):
        raise TypeError("ILogger.__init__() must be called when overriding __init__")
    _state.logger = _state.logger or weakref.ref(logger)
    _log("INFO", "chatter that nobody should see")


def _log(severity, message):
    logger = _state.logger()
    assert logger is not None, "the logger was freed, which would crash TensorRT"
    logger.log(ILogger.Severity[severity], message)


def _refuse(message, result=None):
    _log("ERROR", message)
    return result


def _fails(call):
    if call in _state.failing:
        _log("ERROR", _state.failing[call])
    return call in _state.failing


def _start(logger):
    _register(logger)
    if _fails("start"):
        raise TypeError("pybind11::init(): factory function returned nullptr")


def init_libnvinfer_plugins(logger, namespace):
    _register(logger)
    return True


class Dims:
    """A sequence that equals no tuple."""

    def __init__(self, sizes):
        self._sizes = tuple(sizes)

    def __len__(self):
        return len(self._sizes)

    def __getitem__(self, index):
        return self._sizes[index]


class IHostMemory(ctypes.Array):
    """A buffer with none of the methods of bytes."""

    _type_, _length_ = ctypes.c_ubyte, 0


def _host_memory(kind, content):
    data = pickle.dumps((kind, _state.major, content))
    sized = type("IHostMemory", (IHostMemory,), {"_length_": len(data), "__module__": __name__})
    return sized.from_buffer_copy(data)


def _unpack(kind, buffer):
    try:
        found, major, content = pickle.loads(buffer)
    except (pickle.UnpicklingError, EOFError):
        return _refuse(f"the {kind} has a bad magic tag")
    if (found, major) != (kind, _state.major):
        return _refuse(f"the {kind} is from another version")
    return content


def _shape(value):
    return tuple(axis.dim_value or -1 for axis in value.type.tensor_type.shape.dim)


class ITensor:
    __slots__ = ("name", "shape")

    def __init__(self, value):
        self.name, self.shape = value.name, Dims(_shape(value))


class INetworkDefinition:
    def __init__(self, flags):
        typed = flags & (1 << int(NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self._typed, self._model, self._inputs = bool(typed), None, []

    @property
    def num_inputs(self):
        return len(self._inputs)

    def get_input(self, index):
        return ITensor(self._inputs[index]) if 0 <= index < len(self._inputs) else None


class ParserError:
    def __init__(self, text):
        self._text = text

    def __str__(self):
        return self._text


class OnnxParser:
    def __init__(self, network, logger):
        _register(logger)
        self._network, self._errors = network, []

    def parse_from_file(self, model):
        if not isinstance(model, str):
            raise TypeError("parse_from_file(): incompatible function arguments")
        try:
            loaded = onnx.load(model)
        except Exception as error:  # It tells of a file it cannot open only in the log.
            return _refuse(f"Failed to parse the ONNX model: {error}", False)
        self._errors = [
            ParserError(f"In node {node.name}: no importer for {node.op_type}")
            for node in loaded.graph.node
            if not onnx.defs.has(node.op_type)
        ]
        if not self._errors:
            self._network._model, self._network._inputs = loaded, list(loaded.graph.input)
        return not self._errors

    @property
    def num_errors(self):
        return len(self._errors)

    def get_error(self, index):
        return self._errors[index]


class IOptimizationProfile:
    def __init__(self):
        self._ranges = {}

    def set_shape(self, input, min, opt, max):
        if not all(0 <= a <= b <= c for a, b, c in zip(min, opt, max, strict=True)):
            raise RuntimeError("the shapes of a profile are inconsistent")
        self._ranges[input] = (tuple(min), tuple(max))


class ITimingCache:
    def __init__(self, timed):
        self._timed = timed

    def serialize(self):
        return _host_memory("timing cache", self._timed)

    def combine(self, input_cache, ignore_mismatch):
        if not ignore_mismatch and _fails("set_timing_cache"):
            return False
        self._timed |= input_cache._timed
        return True


class IBuilderConfig:
    __slots__ = ("_cache", "_flags", "_profiles", "profiling_verbosity")

    def __init__(self):
        self._flags, self._profiles, self._cache = {BuilderFlag.TF32}, [], None
        self.profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY

    def set_flag(self, flag):
        self._flags.add(BuilderFlag[flag.name])

    def clear_flag(self, flag):
        self._flags.discard(BuilderFlag[flag.name])

    def get_flag(self, flag):
        return BuilderFlag[flag.name] in self._flags

    def add_optimization_profile(self, profile):
        if _fails("add_optimization_profile"):
            return -1
        self._profiles.append(profile)
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized_timing_cache):
        data = bytes(memoryview(serialized_timing_cache))
        timed = _unpack("timing cache", data) if data else set()
        return None if timed is None else ITimingCache(timed)

    def set_timing_cache(self, cache, ignore_mismatch):
        if cache._timed and not ignore_mismatch and _fails("set_timing_cache"):
            return False
        self._cache = weakref.ref(cache)  # The caller must keep it until the engine is built.
        return True

    def get_timing_cache(self):
        return self._cache and self._cache()


class Builder:
    def __init__(self, logger):
        _start(logger)

    def create_network(self, flags=0):
        return INetworkDefinition(flags)

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        if _fails("build_serialized_network"):
            return None
        if network._model is None:
            return _refuse("the network has no output")
        if not network._typed:
            return _refuse("this double builds only strongly typed networks")
        profiles = [dict(profile._ranges) for profile in config._profiles] or [{}]
        for ranges, value in product(profiles, network._inputs):
            shape = _shape(value)
            if not all(_fits(x, shape) for x in ranges.setdefault(value.name, (shape, shape))):
                return _refuse(f"no optimization profile fits the input {value.name}")
        ranges = profiles[0]

        cache = config.get_timing_cache()
        assert cache or not config._cache, "the timing cache was freed before the build"
        timed = cache._timed if cache else set()
        wanted = {(node.name, str(ranges)) for node in network._model.graph.node}
        tf32 = BuilderFlag.TF32 in config._flags
        _state.builds.append({"tf32": tf32, "ranges": ranges, "timed": len(wanted - timed)})
        timed |= wanted
        model, layers = network._model.SerializeToString(), _layers(network._model.graph)
        return _host_memory("engine", (model, profiles, layers, config.profiling_verbosity.name))


def _fits(bound, shape):
    return len(bound) == len(shape) and all(
        size >= 0 and fixed in (-1, size) for size, fixed in zip(bound, shape, strict=True)
    )


def _layers(graph):
    """A layer for each product and convolution, and a copy before each one that is in 8 bits."""
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    half = any(tensor.data_type == TensorProto.FLOAT16 for tensor in graph.initializer)
    fp8 = any(tensor.data_type == TensorProto.FLOAT8E4M3FN for tensor in graph.initializer)
    narrow = "FP8" if fp8 else "Int8"
    floats, layers = "Half" if half else "Float", []
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            int8 = dequantized >= set(node.input[:2]) and node.op_type not in _state.in_float
            if int8:
                layers.append(_layer(node, False, floats, len(layers)))
            layers.append(_layer(node, True, narrow if int8 else floats, len(layers)))
    return layers


def _layer(node, computes, kind, index):
    if _state.major == 10:
        name = f"{node.name} + relu" if computes else f"Reformatting CopyNode for {node.name}"
        layer_type = "CaskConvolution" if computes else "Reformat"
        spelt = {
            "Half": "FP16",
            "Float": "FP32",
        }.get(kind, kind)
        tensor = {"Format/Datatype": f"Row major linear {spelt} format"}
    else:
        name = f"__myl_{'Fc' if computes else 'Cast'}_myl0_{index}"
        layer_type = "gemm" if computes else "kgen"
        tensor = {"Datatype": kind, "Format": "(Linear) Row major linear format"}
    metadata = f"[ONNX Layer: {node.name}]\x1f[ONNX Layer: relu]"
    return {"Name": name, "LayerType": layer_type, "Inputs": [tensor], "Metadata": metadata}


class Runtime:
    def __init__(self, logger):
        _start(logger)

    def deserialize_cuda_engine(self, serialized_engine):
        content = _unpack("engine", serialized_engine)
        return content and ICudaEngine(self, *content)


class ICudaEngine:
    def __init__(self, runtime, model, profiles, layers, verbosity):
        self._runtime, self._profiles, self._layers = weakref.ref(runtime), profiles, layers
        self._ranges = profiles[0]
        self._verbosity = ProfilingVerbosity[verbosity]
        graph = onnx.load_from_string(model).graph
        self._outputs = [value.name for value in graph.output]
        values = reversed([*graph.input, *graph.output])
        self._types = {value.name: value.type.tensor_type.elem_type for value in values}
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])

    @property
    def num_io_tensors(self):
        return len(self._types)

    def get_tensor_name(self, index):
        return list(self._types)[index]

    def get_tensor_dtype(self, name):
        return _DATA_TYPES[self._types[name]]

    def get_tensor_location(self, name):
        return TensorLocation.DEVICE

    def create_execution_context(self):
        return None if _fails("create_execution_context") else IExecutionContext(self)

    def create_engine_inspector(self):
        return EngineInspector(self)

    def _numpy_type(self, name):
        return onnx.helper.tensor_dtype_to_np_dtype(self._types[name])


class IExecutionContext:
    __slots__ = (
        "_addresses",
        "_engine",
        "_ranges",
        "_shapes",
        "_warm",
        "nvtx_verbosity",
        "profiler",
    )

    def __init__(self, engine):
        self._engine, self._shapes, self._addresses, self._warm = engine, {}, {}, False
        self.nvtx_verbosity, self.profiler = engine._verbosity, None
        self._ranges = engine._ranges

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if not 0 <= profile_index < len(self._engine._profiles):
            return _refuse(f"there is no profile {profile_index}", False)
        self._ranges, self._shapes = self._engine._profiles[profile_index], {}
        return True

    def set_input_shape(self, name, shape):
        if name not in self._engine._ranges:
            return _refuse(f"{name} is not an input", False)
        least, most = self._ranges[name]
        if len(shape) != len(least) or not all(
            low <= size <= high for low, size, high in zip(least, shape, most, strict=True)
        ):
            return _refuse(f"{tuple(shape)} is outside the profile {least}..{most}", False)
        self._shapes[name], self._warm = tuple(shape), False
        return True

    def get_tensor_shape(self, name):
        engine = self._engine
        if self._shapes.keys() != engine._ranges.keys():
            return Dims((-1,))
        if name in self._shapes:
            return Dims(self._shapes[name])
        zeros = {x: np.zeros(shape, engine._numpy_type(x)) for x, shape in self._shapes.items()}
        return Dims(engine._session.run([name], zeros)[0].shape)

    def set_tensor_address(self, name, memory):
        if name not in self._engine._types:
            return _refuse(f"there is no tensor {name}", False)
        self._addresses[name] = int(memory)
        return True

    def execute_async_v3(self, stream_handle):
        engine = self._engine
        assert engine._runtime() is not None, "the runtime was freed before its engine"
        if _fails("execute_async_v3"):
            return False
        if self._shapes.keys() != engine._ranges.keys():
            return _refuse("not all input shapes are set", False)
        if unset := [name for name in engine._types if not self._addresses.get(name)]:
            return _refuse(f"no address is set for {unset}", False)
        if _state.capture is not None and not (self._warm and stream_handle):
            return _refuse("a capture needs an earlier launch and a stream of its own", False)
        _state.launches.append((int(stream_handle), self.nvtx_verbosity.name))
        shapes, addresses, self._warm = dict(self._shapes), dict(self._addresses), True

        def view(name, shape):
            kind = engine._numpy_type(name)
            memory = ctypes.c_char * (int(np.prod(shape)) * kind.itemsize)
            return np.frombuffer(memory.from_address(addresses[name]), kind).reshape(shape)

        def run():
            feed = {name: view(name, shape) for name, shape in shapes.items()}
            for name, result in zip(engine._outputs, engine._session.run(None, feed), strict=True):
                view(name, result.shape)[...] = result

        if _state.capture is None:
            run()
            for layer in engine._layers if self.profiler else ():
                assert self.profiler._initialised
                self.profiler.report_layer_time(layer["Name"], 0.25)
        else:
            _state.capture.append(run)
        return True


class EngineInspector:
    __slots__ = ("_engine", "execution_context")

    def __init__(self, engine):
        self._engine, self.execution_context = engine, None

    def get_engine_information(self, format):
        layers = self._engine._layers
        if self._engine._verbosity != ProfilingVerbosity.DETAILED:
            layers = [layer["Name"] for layer in layers]
        if format != LayerInformationFormat.JSON:
            return "\n".join(map(str, layers))
        names = list(self._engine._types)
        if _state.major == 10:
            return json.dumps({"Layers": layers, "Bindings": names})
        return json.dumps({"Layers": layers, "I/O Tensors": [{"Name": name} for name in names]})


_EXPORTED = (
    "Builder", "BuilderFlag", "DataType", "Dims", "ICudaEngine", "IExecutionContext", "ILogger",
    "LayerInformationFormat", "NetworkDefinitionCreationFlag", "OnnxParser", "ProfilingVerbosity",
    "IProfiler", "Logger", "Runtime", "TensorLocation", "init_libnvinfer_plugins",
)  # fmt: skip
