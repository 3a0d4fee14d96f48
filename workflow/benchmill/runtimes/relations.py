"""The relations that hold on a healthy machine, each with its range and that range's source."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

Clock = Literal["loop", "events", "bare", "numpy", "peak", "vendor"]


@dataclass(frozen=True)
class TimedSide:
    """One target, and what times it: our loop by the host's clock, or by CUDA events; a bare loop;
    NumPy's matmul of the same size; the vendor's peak; or the runtime's `vendor_timer`."""

    keys: dict[str, Any]
    clock: Clock = "loop"

    def using(self, **keys: Any) -> "TimedSide":
        return replace(self, keys=self.keys | keys)


@dataclass(frozen=True)
class Relation:
    """The FLOP/s of `subject` over that of `baseline`. Without a baseline, the ratio is the share
    of the subject's attention layers that were fused."""

    name: str
    subject: TimedSide
    baseline: TimedSide | None
    low: float
    high: float
    source: str

    @property
    def sides(self) -> list[TimedSide]:
        return [self.subject, *([self.baseline] if self.baseline else [])]

    @property
    def expected(self) -> str:
        if self.low == self.high:
            return f"{self.low:g}"
        return f"{self.low:g} " + (f"to {self.high:g}" if self.high < math.inf else "or more")


BERT = {"task": "inference", "model": "bert-base", "layers": 2, "seq_len": 128}
# With one thread, the idle threads of one runtime cannot spin against the other's.
RESNET_ON_CPU = TimedSide({"task": "inference", "model": "resnet18", "threads": 1})
MATMUL_ON_CPU = TimedSide({"task": "matmul", "size": 1024, "threads": 1})
RESNET_ON_GPU = TimedSide({"task": "inference", "model": "resnet50", "precision": "fp16"})
BATCHED = {"scenario": "offline", "batch_size": 64}


def on_cpu(runtime: str, matmul_share: float, int8: bool = False) -> Iterator[Relation]:
    side, name = RESNET_ON_CPU.using(runtime=runtime), f"{runtime} ResNet-18 over matmul"
    source = "about half of what a Xeon measured (docs/figures.md)"
    yield Relation(name, side, MATMUL_ON_CPU, matmul_share, math.inf, source)
    yield from _on_any_device(runtime, side, TimedSide(BERT | {"threads": 1}))
    if int8:
        source = "ONNX Runtime's ResNet-50 gained 1.35 on an EPYC without VNNI, and 3.4 with it"
        name = f"{runtime} int8 over fp32"
        yield Relation(name, side.using(precision="int8"), side, 1.1, math.inf, source)


def on_gpu(runtime: str, graph_gain: float = 0.95) -> Iterator[Relation]:
    # Each precision gets its own best layout. `auto` would hide a graph that failed.
    online = RESNET_ON_GPU.using(runtime=runtime, cuda_graph=False)
    half = online.using(**BATCHED)
    for wider, low, peaks in (("fp32", 1.5, "2 to 16 times"), ("tf32", 1.1, "twice")):
        source = f"an estimate: the vendor's fp16 peak is {peaks} that of {wider}"
        name = f"{runtime} fp16 over {wider}"
        graph = half.using(cuda_graph=True)  # A fast GPU would wait for launches in both.
        yield Relation(name, graph, graph.using(precision=wider), low, math.inf, source)
    source = "an estimate: at batch 1 the GPU waits for launches, which a graph removes"
    name = f"{runtime} CUDA graph over launches"
    yield Relation(name, online.using(cuda_graph=True), online, graph_gain, math.inf, source)
    yield from _on_any_device(runtime, half, TimedSide(BERT | {"precision": "fp16"}))


def _on_any_device(runtime: str, convnet: TimedSide, bert: TimedSide) -> Iterator[Relation]:
    source = "the runtime has a fused kernel for each of BERT's attention layers"
    yield Relation(f"{runtime} fused attention", bert.using(runtime=runtime), None, 1, 1, source)
    bare, source = replace(convnet, clock="bare"), "both loops time the same call"
    yield Relation(f"{runtime} our loop over a bare loop", convnet, bare, 0.97, 1.03, source)
