"""The keys of `conv-shapes`."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Annotated, Literal, get_args

from pydantic import Field

from benchmill.spec.cases import case_name
from benchmill.spec.metrics import standard
from benchmill.spec.model import ModelSpec
from benchmill.spec.task import Contradiction, Display
from benchmill.spec.values import Count, Frozen, Index
from benchmill.tasks.micro import WIDTHS, Real, Shapes, with_precision

Direction = Literal["forward", "backward-data", "backward-filter"]


class ConvShape(Frozen):
    input: Annotated[tuple[Count, ...], Field(min_length=3, max_length=5)]
    """Batch, channels and one to three sides, of the forward pass's input."""
    filter: Annotated[tuple[Count, ...], Field(min_length=3, max_length=5)]
    """Output channels, input channels of one group, and the kernel's sides."""
    stride: Annotated[tuple[Count, ...], Field(min_length=1)] = (1,)
    """One number, or one for each side."""
    padding: Annotated[tuple[Index, ...], Field(min_length=1)] = (0,)
    """As `stride`."""
    dilation: Annotated[tuple[Count, ...], Field(min_length=1)] = (1,)
    """As `stride`."""
    direction: Direction | None = None
    """By default, all three."""
    precision: Real | None = None
    """By default the benchmark's, or else `fp32`."""

    def each_side(self, key: Literal["stride", "padding", "dilation"]) -> tuple[int, ...]:
        values: tuple[int, ...] = getattr(self, key)
        return values * (len(self.input) - 2) if len(values) == 1 else values

    @property
    def groups(self) -> int:
        return self.input[1] // self.filter[1]

    @property
    def output(self) -> tuple[int, ...]:
        steps = (self.each_side("stride"), self.each_side("padding"), self.each_side("dilation"))
        sides = (
            (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for side, kernel, stride, padding, dilation in zip(
                self.input[2:], self.filter[2:], *steps, strict=True
            )
        )
        return (self.input[0], self.filter[0], *sides)

    @property
    def case(self) -> str:
        return case_name(
            direction=self.direction,
            input=self.input,
            filter=self.filter,
            stride=self.each_side("stride"),
            padding=self.each_side("padding"),
            dilation=self.each_side("dilation"),
            precision=self.precision,
        )

    def problem(self) -> str | None:
        sides = len(self.input) - 2
        if len(self.filter) != len(self.input):
            return "input and filter need the same number of sides"
        if any(len(v) not in (1, sides) for v in (self.stride, self.padding, self.dilation)):
            return f"stride, padding and dilation take one number, or {sides}"
        if self.input[1] % self.filter[1] or self.filter[0] % self.groups:
            return "the filter's channels must divide the input's into equal groups"
        return "the kernel is larger than the padded input" if min(self.output) < 1 else None


_TYPES: tuple[Real, ...] = ("fp32", "fp16")
DEFAULT_CONVS = tuple(
    ConvShape(
        input=(32, channels, 14, 14),
        filter=(filters, channels, kernel, kernel),
        padding=(kernel // 2,),
        precision=precision,
    )
    for (channels, filters, kernel), precision in product(
        ((128, 32, 3), (256, 1024, 1), (512, 512, 3)), _TYPES
    )
)


class ConvShapesSettings(Shapes):
    task: Literal["conv-shapes"] = "conv-shapes"
    shapes: Annotated[tuple[ConvShape, ...], Field(min_length=1)] | None = None
    """The layers, such as `[{input: [32, 64, 56, 56], filter: [64, 64, 3, 3], padding: 1}]`. By
    default, SuperBench's 18 cases."""
    precision: Real | None = None
    """For your shapes that name none, and in place of the default shapes' own."""
    autotune: bool = True
    """Have cuDNN time its algorithms and take the fastest, rather than go by its heuristics."""

    metrics = standard("latency_mean", "flops", "output_error")
    display = Display("Convolutions by shape", passes_peak=True, marker="diamond")

    def cases(self) -> dict[str, ConvShape]:
        shapes = (
            shape.model_copy(update={"direction": direction})
            for shape in with_precision(self.shapes, DEFAULT_CONVS, self.precision)
            for direction in ([shape.direction] if shape.direction else get_args(Direction))
        )
        return {shape.case: shape for shape in shapes}

    def check(self, model: ModelSpec | None) -> None:
        for number, shape in enumerate(self.shapes or (), 1):
            if problem := shape.problem():
                raise Contradiction("shapes", f"shape {number}: {problem}")

    @classmethod
    def intensity(cls, case: Mapping[str, str], precision: str, flops: float) -> float | None:
        image, kernel = ([int(n) for n in case[k].split("x")] for k in ("input", "filter"))
        outputs = flops / (2 * math.prod(kernel[1:]))
        return flops / (WIDTHS[precision] * (math.prod(image) + math.prod(kernel) + outputs))
