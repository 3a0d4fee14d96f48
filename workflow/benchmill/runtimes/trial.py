"""The convolution that shows whether a runtime works here.

A runtime's `trial` has `convolve(device)`, which returns the output for inputs and weights of ones.
"""

import importlib

from benchmill.runtimes.registry import RUNTIMES
from benchmill.spec.registry import plugin_source

INPUT_SHAPE, WEIGHT_SHAPE, OUTPUT_SHAPE = (1, 8, 16, 16), (8, 8, 3, 3), (1, 8, 14, 14)
_EXPECTED = 8 * 3 * 3


def trial_graph() -> bytes:
    """Return the convolution as an ONNX graph, which reads `x` and writes `y`."""
    import onnx.parser

    ones = ",".join(["1"] * _EXPECTED * WEIGHT_SHAPE[0])
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g (float{list(INPUT_SHAPE)} x) => '
        f"(float{list(OUTPUT_SHAPE)} y) <float{list(WEIGHT_SHAPE)} w = {{{ones}}}> "
        "{ y = Conv(x, w) }"
    ).SerializeToString()


def preload(name: str, device: str) -> None:
    """Import in the fork server what the targets will need too. A plugin's stays in its process."""
    if device == "cpu" and not plugin_source(RUNTIMES[name].module):
        importlib.import_module("onnx.parser")
        RUNTIMES[name].part("trial")


def main(name: str, device: str) -> str | None:
    """Return the reason for a failure, on one line. A runtime with no trial is only imported."""
    try:
        if not (runtime := RUNTIMES[name]).has("trial"):
            runtime.part()
            return None
        error = float(abs(runtime.part("trial").convolve(device) - _EXPECTED).max())
    except Exception as failure:
        return str(failure).strip().partition("\n")[0] or type(failure).__name__
    return None if error < 0.1 else f"its convolution is wrong by {error:g}"
