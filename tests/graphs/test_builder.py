"""NVIDIA's own parser and builder accept our graphs. TensorRT-RTX has both, and needs no GPU."""

import sys
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks import rtx
from benchmill.results.status import TargetError
from benchmill.runtimes.tensorrt.build import build_engine
from benchmill.spec.jobs import ENGINE_FILE, EngineJob
from tests.models import onnx_files
from tests.support import build_for, job_for

pytestmark = pytest.mark.skipif(not rtx.FOLDER.exists(), reason="`make test` installs TensorRT-RTX")
MODELS = Path(__file__).with_name("models.py")
TINY = {"hidden_size": 64, "layers": 1, "seq_len": 16}
RMS_NORM = """
m (float[batch, 32] x) => (float[batch, 32] y) {
    h = MatMul(x, w)
    square = Mul(h, h)
    mean = ReduceMean <axes = [-1]> (square)
    root = Sqrt(mean)
    normed = Div(h, root)
    y = MatMul(normed, v)
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One cache, so that precisions share their export."""
    folder = tmp_path_factory.mktemp("builder")
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(**sizes, intermediate_size=64, architectures=["LlamaModel"])
    config.save_pretrained(folder / "llama")
    module, inputs = torch.nn.Linear(32, 32).eval(), (torch.ones(1, 32),)
    torch.export.save(torch.export.export(module, inputs), folder / "m.pt2")
    torch.jit.save(torch.jit.trace(module, inputs), folder / "m.pt")
    onnx_files.saved(folder, onnx_files.parse(RMS_NORM, w=(32, 32), v=(32, 32)))
    return folder


FAMILIES = {
    "resnet": {"models": {"m": {"factory": f"{MODELS}:resnet"}}},
    "mobilenet": {"models": {"m": {"factory": f"{MODELS}:mobilenet"}}},
    "torchvision": {"model": "squeezenet1_1", "image_size": 64},
    "convnets": {"model": "fashion-mlp"},
    "timm": {"models": {"m": {"timm": "test_efficientnet", "weights": "random"}}, "image_size": 64},
    "bert": {"model": "bert-base", "heads": 2, "intermediate_size": 64, **TINY},
    "gpt2": {"model": "gpt2-small", "heads": 2, **TINY},
    "lstm": {"model": "lstm", "input_size": 16, **TINY},
    "hf": {"models": {"m": {"hf": "llama", "weights": "random"}}, "seq_len": 16},
    "onnx": {"models": {"m": {"onnx": "m.onnx"}}},
    "pt2": {"models": {"m": {"pt2": "m.pt2"}}},
    "torchscript": {"models": {"m": {"torchscript": "m.pt", "inputs": {"x": {"shape": [1, 32]}}}}},
}
# Each 16-bit type costs an export of its own. The others are made from the fp32 one.
CASES = [(name, precision) for name in FAMILIES for precision in ("fp32", "int8")]
CASES.remove(("lstm", "int8"))
CASES += [(name, "fp16") for name in ("resnet", "bert", "lstm", "onnx")]
CASES += [(name, "fp8") for name in ("resnet", "mobilenet", "bert", "gpt2", "hf", "onnx")]
CASES += [("resnet", "tf32"), ("resnet", "bf16"), ("gpt2", "bf16")]


def engine_job(folder, family, precision):
    keys = {"model": "m", "runtime": "tensorrt", "precision": precision} | FAMILIES[family]
    plan, _ = job_for(folder, "cuda", **keys)
    (engine,) = (build for build in plan.jobs.values() if isinstance(build, EngineJob))
    build_for(plan, engine)
    engine.folder.mkdir(parents=True, exist_ok=True)
    return engine


@pytest.mark.parametrize(("family", "precision"), CASES)
def test_an_engine_is_built(folder, monkeypatch, family, precision):
    monkeypatch.setitem(
        sys.modules, "tensorrt", rtx.as_tensorrt("SM89" if precision == "fp8" else "SM80")
    )
    build_engine(job := engine_job(folder, family, precision))
    assert (job.folder / ENGINE_FILE).stat().st_size > 1000


def test_a_graph_that_it_cannot_read_is_named(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", rtx.as_tensorrt("SM80"))
    text = "m (float[2, 2] x) => (float y) { y = Det(x) }"
    onnx_files.saved(tmp_path, onnx_files.parse(text))
    job = engine_job(folder, "onnx", "fp32").model_copy(update={"graph": tmp_path / "m.onnx"})
    with pytest.raises(TargetError, match=r"(?s)could not read the graph.*Det"):
        build_engine(job)
