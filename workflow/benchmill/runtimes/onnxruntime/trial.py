"""Show that ONNX Runtime works on this machine."""

import numpy as np
import onnxruntime as ort

from benchmill.runtimes.trial import INPUT_SHAPE, trial_graph


def convolve(device: str) -> np.ndarray:
    provider = f"{device.upper()}ExecutionProvider"
    if device == "cuda":
        import torch  # noqa: F401  A measuring process loads torch's CUDA libraries too.

        ort.preload_dlls()
    session = ort.InferenceSession(trial_graph(), providers=[provider], enable_fallback=False)
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"its {provider} does not load")
    return session.run(None, {"x": np.ones(INPUT_SHAPE, np.float32)})[0]
