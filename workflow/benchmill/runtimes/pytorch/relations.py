"""What `selftest` expects of PyTorch."""

import math
from collections.abc import Iterator

from benchmill.runtimes import relations as usual
from benchmill.runtimes.relations import Relation, TimedSide


def relations(device: str) -> Iterator[Relation]:
    if device == "cuda":
        matmul = TimedSide({"task": "matmul", "precision": "fp16", "size": 8192})
        source = "the vendor's peak (gpu_peaks.csv); a power limit can hold a T4 under half of it"
        peak = TimedSide(matmul.keys, "peak")
        yield Relation("pytorch fp16 matmul over the peak", matmul, peak, 0.3, 1.1, source)
        yield from usual.on_gpu("pytorch", graph_gain=1.2)
        return
    matmul, fp32 = usual.MATMUL_ON_CPU, usual.RESNET_ON_CPU
    source = "both call a tuned BLAS; MKL can be half as fast as OpenBLAS on AMD's CPUs"
    numpy = TimedSide(matmul.keys, "numpy")
    yield Relation("pytorch matmul over NumPy's", matmul, numpy, 0.4, math.inf, source)
    yield from usual.on_cpu("pytorch", 0.3)
    source = "bf16 units do twice the work of fp32's; an EPYC measured 1.8 on ResNet-50"
    bf16 = fp32.using(precision="bf16")
    yield Relation("pytorch bf16 over fp32", bf16, fp32, 1.1, math.inf, source)
