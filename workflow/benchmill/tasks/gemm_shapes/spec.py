"""The keys of `gemm-shapes`."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from benchmill.spec.cases import case_name
from benchmill.spec.metrics import standard
from benchmill.spec.task import Display
from benchmill.spec.values import Count, Frozen
from benchmill.tasks.micro import Real, Shapes, matmul_intensity, with_precision


class GemmShape(Frozen):
    m: Count
    """Rows of the result."""
    n: Count
    """Columns of the result."""
    k: Count
    """The side that is summed over."""
    batch: Count = 1
    """Matmuls in one strided call."""
    trans_a: bool = False
    """As in BLAS, whose matrices are column-major."""
    trans_b: bool = False
    """As `trans_a`."""
    precision: Real | Literal["complex64"] | None = None
    """By default the benchmark's, or else `fp32`."""

    @property
    def case(self) -> str:
        trans = "NT"[self.trans_a] + "NT"[self.trans_b]
        return case_name(
            m=self.m, n=self.n, k=self.k, batch=self.batch, trans=trans, precision=self.precision
        )


_GEMMS = [
    # precision, batch, m, n, k, transposition
    *(
        ("complex64", 1, m, n, 32, "TN")
        for m, n in ((512, 512), (2048, 512), (512, 2048), (640, 1280), (896, 1792))
    ),
    ("complex64", 544, 64, 32, 3, "NT"),
    ("complex64", 544, 64, 32, 64, "TN"),
    ("complex64", 544, 128, 32, 128, "NT"),
    ("complex64", 544, 128, 32, 64, "NT"),
    ("complex64", 544, 64, 32, 128, "NT"),
    ("fp16", 160, 224, 224, 64, "NN"),
    ("fp16", 160, 64, 224, 224, "NN"),
    ("fp32", 1, 4000, 224, 1000, "NN"),
    ("fp16", 1, 4000, 224, 1000, "TN"),
    ("fp16", 1, 1000, 224, 4000, "NN"),
    ("fp32", 1, 1000, 224, 4000, "NN"),
    ("fp32", 1, 1024, 7168, 1024, "TN"),
    ("fp32", 512, 64, 224, 224, "NN"),
    ("fp32", 160, 64, 224, 224, "NN"),
]
DEFAULT_GEMMS = tuple(
    GemmShape.model_validate(
        {"precision": precision, "batch": batch, "m": m, "n": n, "k": k}
        | {"trans_a": trans[0] == "T", "trans_b": trans[1] == "T"}
    )
    for precision, batch, m, n, k, trans in _GEMMS
)


class GemmShapesSettings(Shapes):
    task: Literal["gemm-shapes"] = "gemm-shapes"
    shapes: Annotated[tuple[GemmShape, ...], Field(min_length=1)] | None = None
    """The cases, such as `[{m: 64, n: 64, k: 32}]`. By default, SuperBench's 19."""
    precision: Real | Literal["complex64"] | None = None
    """For your shapes that name none, and in place of the default shapes' own."""

    metrics = standard("latency_mean", "flops", "output_error")
    display = Display("Matmuls by shape", marker="square")

    def cases(self) -> dict[str, GemmShape]:
        shapes = with_precision(self.shapes, DEFAULT_GEMMS, self.precision)
        return {shape.case: shape for shape in shapes}

    @classmethod
    def intensity(cls, case: Mapping[str, str], precision: str, flops: float) -> float | None:
        return matmul_intensity(case, precision)
