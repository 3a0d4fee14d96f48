"""The relations that hold on a healthy machine, each with its range and that range's source."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from benchmill.spec.values import DeviceKind

Clock = Literal["loop", "events", "bare", "numpy", "peak", "trtexec"]


@dataclass(frozen=True)
class Side:
    """One target, and what times it: our loop by the host's clock, or by CUDA events; a bare loop;
    NumPy's matmul of the same size; the vendor's peak; or trtexec on the same engine."""

    keys: dict[str, Any]
    clock: Clock = "loop"

    def using(self, **keys: Any) -> "Side":
        return replace(self, keys=self.keys | keys)


@dataclass(frozen=True)
class Relation:
    """The FLOP/s of `subject` over that of `baseline`. Without a baseline, the ratio is the share
    of the subject's attention layers that were fused."""

    name: str
    subject: Side
    baseline: Side | None
    low: float
    high: float
    source: str

    @property
    def sides(self) -> list[Side]:
        return [self.subject, *([self.baseline] if self.baseline else [])]

    @property
    def expected(self) -> str:
        if self.low == self.high:
            return f"{self.low:g}"
        return f"{self.low:g} " + (f"to {self.high:g}" if self.high < math.inf else "or more")


_BERT = {"task": "inference", "model": "bert-base", "layers": 2, "seq_len": 128}
_ANY = math.inf


def relations(device: DeviceKind) -> list[Relation]:
    return list(_on_gpu() if device == "cuda" else _on_cpu())


def _on_every_runtime(runtime: str, convnet: Side, bert: Side) -> Iterator[Relation]:
    source = "the runtime has a fused kernel for each of BERT's attention layers"
    yield Relation(f"{runtime} fused attention", bert.using(runtime=runtime), None, 1, 1, source)
    bare, source = replace(convnet, clock="bare"), "both loops time the same call"
    yield Relation(f"{runtime} our loop over a bare loop", convnet, bare, 0.97, 1.03, source)


def _on_cpu() -> Iterator[Relation]:
    # With one thread, the idle threads of one runtime cannot spin against the other's.
    pytorch = Side({"task": "inference", "model": "resnet18", "threads": 1})
    bert = Side(_BERT | {"threads": 1})
    matmul = Side({"task": "matmul", "size": 1024, "threads": 1})
    source = "both call a tuned BLAS; MKL can be half as fast as OpenBLAS on AMD's CPUs"
    numpy = replace(matmul, clock="numpy")
    yield Relation("pytorch matmul over NumPy's", matmul, numpy, 0.4, _ANY, source)
    for runtime, low in (("pytorch", 0.3), ("onnxruntime", 0.45), ("openvino", 0.45)):
        side = pytorch.using(runtime=runtime)
        source = "about half of what a Xeon measured (docs/figures.md)"
        yield Relation(f"{runtime} ResNet-18 over matmul", side, matmul, low, _ANY, source)
        yield from _on_every_runtime(runtime, side, bert)
    bf16 = pytorch.using(precision="bf16")
    source = "bf16 units do twice the work of fp32's; an EPYC measured 1.8 on ResNet-50"
    yield Relation("pytorch bf16 over fp32", bf16, pytorch, 1.1, _ANY, source)
    source = "ONNX Runtime's ResNet-50 gained 1.35 on an EPYC without VNNI, and 3.4 with it"
    for runtime in ("onnxruntime", "openvino"):
        fp32 = pytorch.using(runtime=runtime)
        int8 = fp32.using(precision="int8")
        yield Relation(f"{runtime} int8 over fp32", int8, fp32, 1.1, _ANY, source)


def _on_gpu() -> Iterator[Relation]:
    matmul = Side({"task": "matmul", "precision": "fp16", "size": 8192})
    source = "the vendor's peak (gpu_peaks.csv); a power limit can hold a T4 under half of it"
    peak = replace(matmul, clock="peak")
    yield Relation("pytorch fp16 matmul over the peak", matmul, peak, 0.3, 1.1, source)
    resnet = {"task": "inference", "model": "resnet50", "precision": "fp16"}
    batched = {"scenario": "offline", "batch_size": 64}
    for runtime in ("pytorch", "onnxruntime", "tensorrt"):
        # Each precision gets its own best layout. `auto` would hide a graph that failed.
        online = Side(resnet | {"runtime": runtime, "cuda_graph": False})
        half = online.using(**batched)
        for wider, low, peaks in (("fp32", 1.5, "2 to 16 times"), ("tf32", 1.1, "twice")):
            source = f"an estimate: the vendor's fp16 peak is {peaks} that of {wider}"
            name = f"{runtime} fp16 over {wider}"
            graph = half.using(cuda_graph=True)  # A fast GPU would wait for launches in both.
            yield Relation(name, graph, graph.using(precision=wider), low, _ANY, source)
        source = "an estimate: at batch 1 the GPU waits for launches, which a graph removes"
        graph, low = online.using(cuda_graph=True), 1.2 if runtime == "pytorch" else 0.95
        yield Relation(f"{runtime} CUDA graph over launches", graph, online, low, _ANY, source)
        yield from _on_every_runtime(runtime, half, Side(_BERT | {"precision": "fp16"}))
    engine = Side(resnet | batched | {"runtime": "tensorrt", "cuda_graph": True})
    source = "NVIDIA's published layer times of ResNet-18 on an A100 give 1.5"
    yield Relation(
        "tensorrt int8 over fp16", engine.using(precision="int8"), engine, 1.2, _ANY, source
    )
    ours = replace(engine, clock="events")
    trtexec, source = replace(ours, clock="trtexec"), "both replay one engine between CUDA events"
    yield Relation("tensorrt our time over trtexec", ours, trtexec, 0.97, 1.03, source)
