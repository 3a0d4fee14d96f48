"""Build a TensorRT engine. It is strongly typed, the one way that TensorRT 10 and 11 share."""

import time
from pathlib import Path
from typing import Any, Literal

import onnx
from filelock import FileLock
from pydantic import BaseModel

from benchmill.graphs.axes import input_shapes
from benchmill.machine.cuda_probe import list_gpus
from benchmill.machine.device import Cuda
from benchmill.models import store
from benchmill.models.buckets import buckets_of
from benchmill.results.files import atomic, write_text
from benchmill.results.status import TargetError
from benchmill.runtimes.tensorrt.library import Library, load_library
from benchmill.spec.jobs import BUILD_FILE, ENGINE_FILE, EngineJob


class BuildRecord(BaseModel):
    """What is known of a build, and cannot be read from its engine."""

    seconds: float
    timing_cache: Literal["new", "reused"]
    """Timings from earlier builds can shorten a build many times over."""
    tf32: bool
    """The builder's own flag."""
    lengths: list[int] = []
    """With length buckets, that of each optimization profile, the longest first."""


def build(job: EngineJob) -> None:
    gpus = list_gpus()
    if (gpu := next((gpu for gpu in gpus.usable if gpu.name == job.gpu), None)) is None:
        raise TargetError(gpus.problem or f"the engine is for a {job.gpu}, and there is none here")
    Cuda(gpu)  # TensorRT builds on the current device.
    build_engine(job)


def build_engine(job: EngineJob) -> None:
    """Build on the current CUDA device."""
    library = load_library()
    trt = library.trt
    builder, network, parser = library.new_network()
    if not parser.parse_from_file(str(job.graph)):  # By path, so that it finds the weights.
        errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise library.failure("read the graph", errors)

    config = library.need(builder.create_builder_config(), "create a builder config")
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # For the layers' precisions.
    if job.tf32:
        config.set_flag(trt.BuilderFlag.TF32)
    else:
        config.clear_flag(trt.BuilderFlag.TF32)
    lengths = _fix_shapes(library, builder, network, config, job)
    _cache, reused = _attach_timing_cache(library, config, job)  # Must live through the build.

    start = time.perf_counter()
    engine = library.need(builder.build_serialized_network(network, config), "build the engine")
    record = BuildRecord(
        seconds=time.perf_counter() - start,
        timing_cache="reused" if reused else "new",
        tf32=config.get_flag(trt.BuilderFlag.TF32),
        lengths=lengths,
    )
    write_text(job.folder / BUILD_FILE, record.model_dump_json())
    _share_timings(library, config, job.timing_cache)
    with atomic(job.folder / ENGINE_FILE) as partial:
        partial.write_bytes(engine)


def _share_timings(library: Library, config: Any, path: Path) -> None:
    """Save the build's timings, with those that builds on other GPUs have saved meanwhile."""
    own = config.get_timing_cache()
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists() and (saved := config.create_timing_cache(path.read_bytes())) is not None:
            own.combine(saved, False)  # It refuses a cache that does not fit, which is replaced.
        with atomic(path) as partial:
            partial.write_bytes(library.need(own.serialize(), "save its timing cache"))


def _fix_shapes(
    library: Library, builder: Any, network: Any, config: Any, job: EngineJob
) -> list[int]:
    """A profile for one batch size and one length is tuned for them. Return the lengths."""
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    if not (dynamic := [tensor for tensor in inputs if -1 in tuple(tensor.shape)]):
        return []
    like = store.ensure(job.sized_by).input_shapes if job.sized_by else None
    shapes = input_shapes(onnx.load(job.graph, load_external_data=False), job.batch_size, like)
    lengths = (
        buckets_of(job.sized_by, job.buckets)[::-1] if job.sized_by and job.buckets > 1 else []
    )
    free = [x.name for x in dynamic if tuple(x.shape)[1:2] == (-1,)]
    per_token = [name for name in free if shapes[name][1] in lengths[:1]]
    lengths = lengths if per_token else []
    for length in lengths or [0]:
        profile = builder.create_optimization_profile()
        for tensor in dynamic:
            batch, *rest = shapes[tensor.name]
            shape = (batch, length, *rest[1:]) if tensor.name in per_token else (batch, *rest)
            profile.set_shape(tensor.name, shape, shape, shape)
        if config.add_optimization_profile(profile) < 0:
            raise library.failure("accept the input shapes")
    return lengths


def _attach_timing_cache(library: Library, config: Any, job: EngineJob) -> tuple[Any, bool]:
    """The cache, and whether it holds the timings of earlier builds."""
    if job.timing_cache.exists():
        cache = config.create_timing_cache(job.timing_cache.read_bytes())
        if cache is not None and config.set_timing_cache(cache, False):
            return cache, True
        print(f"{job.timing_cache} is damaged or from another GPU; starting a new one")
    cache = library.need(config.create_timing_cache(b""), "create a timing cache")
    library.need(config.set_timing_cache(cache, False), "use a timing cache")
    return cache, False
