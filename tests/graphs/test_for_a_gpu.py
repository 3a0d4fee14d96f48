"""A GPU's graphs, in ONNX Runtime with the optimisations that it would apply on a GPU."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from benchmill.runtimes.onnxruntime.session import OFF_ON_A_GPU
from benchmill.spec.jobs import FUSED_FILE
from tests.support import build_for, job_for

MODELS = Path(__file__).with_name("models.py")


def built(folder, name, precision):
    keys = {"model": "m", "models": {"m": {"factory": f"{MODELS}:{name}"}}}
    plan, job = job_for(folder, "cuda", runtime="onnxruntime", precision=precision, **keys)
    build_for(plan, job)
    return job.graph, plan.jobs[job.graph.parent]


def run(graph, x, disabled=OFF_ON_A_GPU):
    """The levels above `basic` differ by provider."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session = ort.InferenceSession(
        graph, options, ["CPUExecutionProvider"], disabled_optimizers=disabled
    )
    return session.run(None, {session.get_inputs()[0].name: x})[0].astype("f")


def test_an_int8_graph_keeps_its_biases(tmp_path):
    graph, job = built(tmp_path, "biased", "int8")
    x = np.random.default_rng(0).normal(size=(2, 16, 12, 12)).astype("f")
    exact = run(job.graph, x)

    def error(**options):
        found = run(graph.with_name(FUSED_FILE), x.astype(np.float16), **options)
        return np.linalg.norm(found - exact) / np.linalg.norm(exact)

    assert error() < 0.03
    assert not error(disabled=[]) < 0.15


def test_no_concat_is_too_wide_for_a_cuda_graph(tmp_path):
    graph, _ = built(tmp_path, "densenet", "fp32")
    plain, fused = (
        [len(node.input) for node in onnx.load(file).graph.node if node.op_type == "Concat"]
        for file in (graph, graph.with_name(FUSED_FILE))
    )
    assert (max(plain), max(fused), len(fused)) == (36, 32, len(plain))
    x = np.random.default_rng(0).normal(size=(2, 3, 32, 32)).astype("f")
    np.testing.assert_array_equal(run(graph.with_name(FUSED_FILE), x), run(graph, x))
