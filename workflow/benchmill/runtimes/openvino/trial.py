"""Show that OpenVINO works on this machine."""

import numpy as np

from benchmill.runtimes.openvino.library import shared_core
from benchmill.runtimes.trial import INPUT_SHAPE, trial_graph


def convolve(device: str) -> np.ndarray:
    core = shared_core()
    compiled = core.compile_model(core.read_model(trial_graph()), "CPU")
    return compiled(np.ones(INPUT_SHAPE, np.float32))[0]
