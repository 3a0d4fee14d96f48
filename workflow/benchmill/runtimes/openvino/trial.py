"""Show that OpenVINO works on this machine."""

import numpy as np

from benchmill.runtimes.openvino.library import import_openvino
from benchmill.runtimes.trial import INPUT_SHAPE, trial_graph


def convolve(device: str) -> np.ndarray:
    core = import_openvino().Core()
    compiled = core.compile_model(core.read_model(trial_graph()), "CPU")
    return compiled(np.ones(INPUT_SHAPE, np.float32))[0]
