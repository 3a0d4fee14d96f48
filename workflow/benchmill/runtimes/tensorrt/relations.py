"""What `selftest` expects of TensorRT, and how it times an engine with NVIDIA's own trtexec."""

import json
import math
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmill.results.status import Skipped, TargetError
from benchmill.runtimes.relations import BATCHED, RESNET_ON_GPU, Relation, TimedSide, on_gpu
from benchmill.spec.jobs import MeasureJob

# NVIDIA's packages and containers put it here, and not always on the PATH.
_USUAL_FOLDER = "/usr/src/tensorrt/bin"


def relations(device: str) -> Iterator[Relation]:
    if device != "cuda":
        return
    yield from on_gpu("tensorrt")
    engine = RESNET_ON_GPU.using(**BATCHED, runtime="tensorrt", cuda_graph=True)
    source = "NVIDIA's published layer times of ResNet-18 on an A100 give 1.5"
    int8 = engine.using(precision="int8")
    yield Relation("tensorrt int8 over fp16", int8, engine, 1.2, math.inf, source)
    ours, trtexec = TimedSide(engine.keys, "events"), TimedSide(engine.keys, "vendor")
    source = "both replay one engine between CUDA events"
    yield Relation("tensorrt our time over trtexec", ours, trtexec, 0.97, 1.03, source)


def vendor_timer(job: MeasureJob, device: Any, evidence: dict[str, Any]) -> Callable[[], float]:
    """Return a function that runs trtexec, and gives the seconds of a call."""
    version, engine = job.software["tensorrt"], job.engines[device.name]
    name, shape = evidence["input_names"][0], evidence["input_shapes"][0]
    index, times = device.place.index, job.scratch / "trtexec.json"
    program = find_trtexec(version)
    return partial(compute_seconds, program, version, engine, shape, index, times, name)


def find_trtexec(version: str) -> str:
    """Return a trtexec that can load the engines of this version of TensorRT."""
    if not (program := shutil.which("trtexec") or shutil.which("trtexec", path=_USUAL_FOLDER)):
        raise Skipped("trtexec is not installed; pip's TensorRT does not bring it")
    major, minor, patch = map(int, version.split(".")[:3])
    banner = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    found = re.search(r"\[TensorRT v(\d+)\]", banner)
    if found and int(found[1]) != major * 10_000 + minor * 100 + patch:
        raise Skipped(f"{program} is v{found[1]}, and cannot load an engine of TensorRT {version}")
    return program


def compute_seconds(
    program: str,
    version: str,
    engine: Path,
    shape: Sequence[int],
    device: int,
    times: Path,
    name: str = "input_0",
) -> float:
    """Return the median GPU time of a call, replayed as a CUDA graph and without copies."""
    command = [program, f"--loadEngine={engine}", f"--device={device}", f"--exportTimes={times}"]
    command += [f"--shapes={name}:{'x'.join(map(str, shape))}", "--duration=1"]
    if version.startswith("10."):  # From 11 on, these are the defaults.
        command += ["--useCudaGraph", "--noDataTransfers", "--useSpinWait"]
    if code := subprocess.run(command).returncode:
        raise TargetError(f"trtexec exited with code {code}")
    return median(call["computeMs"] for call in json.loads(times.read_bytes())) / 1e3
