"""The choices that a config makes about int8 and fp8."""

from typing import Literal

from benchmill.spec.values import Frozen

EIGHT_BIT = ("int8", "fp8")

Method = Literal["static", "dynamic"]
Calibrator = Literal["minmax", "percentile", "entropy"]


class Quantization(Frozen):
    method: Method = "static"
    calibrator: Calibrator = "minmax"
    float_layers: tuple[str, ...] = ()
