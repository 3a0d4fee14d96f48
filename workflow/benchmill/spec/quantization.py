"""The choices that a config makes about int8 and fp8, and about a language model's weights."""

from typing import Literal

from benchmill.spec.values import Frozen

EIGHT_BIT = ("int8", "fp8")

Method = Literal["static", "dynamic"]
Calibrator = Literal["minmax", "percentile", "entropy"]
WeightRecipe = Literal["symmetric", "asymmetric", "k-quant", "int8-head", "mixed"]
"""From the fastest to the most accurate."""
BlockSize = Literal[16, 32, 64, 128, 256]


class Quantization(Frozen):
    method: Method = "static"
    calibrator: Calibrator = "minmax"
    float_layers: tuple[str, ...] = ()
    recipe: WeightRecipe = "symmetric"
    """This and the next are for the weights of a model that generates."""
    block_size: BlockSize = 32
