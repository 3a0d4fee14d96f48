"""Run one convolution on a runtime, in a process of its own, since a broken one can crash.

python -m benchmill.plan.trials RUNTIME cpu|cuda
"""

import subprocess
import sys
from collections.abc import Sequence
from typing import Any

_SECONDS = 300
_SHAPE, _CHANNELS = (1, 8, 16, 16), 8
# Inputs and weights are all ones, so each output is the number of weights in a 3x3 filter.
_EXPECTED = 9 * _CHANNELS


def run_trial(python: Sequence[str], runtime: str, device: str) -> str | None:
    """Return why the runtime cannot run a convolution on the device, or None if it can."""
    command = [*python, "-P", "-m", "benchmill.plan.trials", runtime, device]
    try:
        trial = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it did not finish a convolution in {_SECONDS} s"
    if trial.returncode == 0:
        return None
    # A crash leaves no line of its own, and the last one may be a harmless warning.
    lines = trial.stderr.strip().splitlines() if trial.returncode > 0 else []
    return lines[-1] if lines else f"it crashed with exit code {trial.returncode}"


def _graph() -> bytes:
    import onnx.parser

    ones = ",".join(["1"] * _EXPECTED * _CHANNELS)
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g (float{list(_SHAPE)} x) => '
        f"(float[1, {_CHANNELS}, 14, 14] y) <float[{_CHANNELS}, {_CHANNELS}, 3, 3] w = {{{ones}}}> "
        "{ y = Conv(x, w) }"
    ).SerializeToString()


def _pytorch(device: str) -> Any:
    import torch
    import torchvision  # noqa: F401  It fails to load beside a torch of another build.

    weights = torch.ones(_CHANNELS, _CHANNELS, 3, 3, device=device)
    return torch.nn.functional.conv2d(torch.ones(_SHAPE, device=device), weights)


def _onnxruntime(device: str) -> Any:
    import numpy as np
    import onnxruntime as ort

    provider = f"{device.upper()}ExecutionProvider"
    if device == "cuda":
        import torch  # noqa: F401  A measuring process loads torch's CUDA libraries too.

        ort.preload_dlls()
    session = ort.InferenceSession(_graph(), providers=[provider], enable_fallback=False)
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"its {provider} does not load")
    return session.run(None, {"x": np.ones(_SHAPE, np.float32)})[0]


def _tensorrt(device: str) -> Any:
    import torch

    from benchmill.runtimes.tensor_rt_trial import run_graph

    x = torch.ones(_SHAPE, device=device)
    y = torch.zeros(1, _CHANNELS, 14, 14, device=device)
    run_graph(_graph(), x, y)
    return y.cpu()


def _openvino(device: str) -> Any:
    import numpy as np

    from benchmill.runtimes.open_vino_library import import_openvino

    core = import_openvino().Core()
    compiled = core.compile_model(core.read_model(_graph()), "CPU")
    return compiled(np.ones(_SHAPE, np.float32))[0]


TRIALS = {
    "pytorch": _pytorch,
    "onnxruntime": _onnxruntime,
    "tensorrt": _tensorrt,
    "openvino": _openvino,
}


def main(runtime: str, device: str) -> str | None:
    """Return the reason for a failure, on one line."""
    try:
        error = float(abs(TRIALS[runtime](device) - _EXPECTED).max())
    except Exception as failure:
        return str(failure).strip().partition("\n")[0] or type(failure).__name__
    return None if error < 0.1 else f"its convolution is wrong by {error:g}"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
