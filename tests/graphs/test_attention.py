"""Exported attention does only the work that the model needs, and the runtimes' fusion is read."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from benchmill.models import store
from benchmill.spec.jobs import FUSED_FILE
from tests.support import build_for, job_for, workload

MODELS = Path(__file__).with_name("models.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("attention")


def own(name, **keys):
    return {"model": "m", "models": {"m": {"factory": f"{MODELS}:{name}"}}, **keys}


def exported(folder, **keys):
    """The job, the plain graph's operators, and what a checked run of the fused one found."""
    plan, job = job_for(folder, runtime="onnxruntime", **keys)
    build_for(plan, job)
    onnxruntime.InferenceSession(job.graph, providers=["CPUExecutionProvider"])  # It is valid too.
    operators = Counter(node.op_type for node in nodes(job.graph))
    return job, operators, workload(folder, runtime="onnxruntime", **keys).inspect()


def nodes(path):
    return onnx.load(path, load_external_data=False).graph.node


def masks(path):
    makers = {node.output[0]: node.op_type for node in nodes(path)}
    return sum(makers[node.input[0]] == "Add" for node in nodes(path) if node.op_type == "Softmax")


def fused_form(job):
    """Whether the one fused layer has a mask, and whether it is told to be causal."""
    (node,) = (x for x in nodes(job.graph.with_name(FUSED_FILE)) if "Attention" in x.op_type)
    return any(node.input[5:6]), any(x.name == "unidirectional" and x.i for x in node.attribute)


@pytest.mark.parametrize(
    ("keys", "masked", "form"),
    [
        ({"model": "bert-base", "hidden_size": 48, "smoke": True}, 0, (False, False)),
        ({"model": "gpt2-small", "hidden_size": 48, "smoke": True}, 1, (False, True)),
        (own("encoder"), 0, (False, False)),
        (own("free_length"), 0, (False, False)),
        (own("idle_mask"), 0, (False, False)),
        (own("window_mask"), 1, (True, False)),
        (own("causal_mask"), 1, (False, True)),
    ],
)
def test_only_a_mask_that_hides_something_is_exported(folder, keys, masked, form):
    job, operators, found = exported(folder, **keys)
    assert not {"IsNaN", "CumSum", "Where"} & set(operators)
    assert (masks(job.graph), fused_form(job)) == (masked, form)
    assert found.metrics["output_error"] < 1e-5
    assert (found.evidence["fused_attention"], found.evidence["attention_layers"]) == (1, 1)
    assert found.flags == []


def test_a_guard_that_can_fire_stays(folder):
    _, operators, found = exported(folder, **own("guarded"))
    assert operators["IsNaN"] == 1
    assert found.metrics["output_error"] < 1e-5
    assert found.flags == ["unfused-attention"]


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-5), ("fp16", 5e-3)])
def test_a_hugging_face_model_is_right_on_a_padded_batch(folder, precision, limit):
    from transformers import DistilBertConfig

    sizes = {"dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 2, "vocab_size": 100}
    DistilBertConfig(**sizes, initializer_range=0.2).save_pretrained(folder / "distilbert")
    models = {"m": {"hf": str(folder / "distilbert"), "weights": "random"}}
    job, operators, found = exported(
        folder, model="m", models=models, seq_len=8, precision=precision
    )
    assert "IsNaN" not in operators and found.evidence["fused_attention"] == 1
    tokens = torch.randint(100, (3, 11))  # Neither the target's batch size nor its length.
    mask = (torch.arange(11) < torch.tensor([[11], [5], [2]])).long()
    module = store.load_module(job.model)
    expected = module(tokens, mask)[0].detach().numpy()
    assert abs(expected - module(tokens, mask * 0 + 1)[0].detach().numpy()).max() > 0.1
    for path in (job.graph, job.graph.with_name(FUSED_FILE)):
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        feed = {"input_ids": tokens.numpy(), "attention_mask": mask.numpy()}
        (output,) = session.run(["last_hidden_state"], feed)
        assert np.linalg.norm(output - expected) / np.linalg.norm(expected) < limit


@pytest.mark.parametrize(
    ("keys", "fused"),
    [
        (own("window_mask"), 1),
        (own("guarded"), 0),
        (own("window_mask", runtime="onnxruntime", optimization="basic"), 0),
    ],
)
def test_a_transformer_with_no_fused_attention_is_flagged(folder, keys, fused):
    found = workload(folder, **keys).inspect()
    assert found.evidence["fused_attention"] == fused
    assert ("unfused-attention" in found.flags) == (fused == 0)


def test_an_operator_that_falls_back_on_separate_matmuls_is_not_fused(folder, monkeypatch):
    end = onnxruntime.InferenceSession.end_profiling

    def as_on_a_gpu(session):
        os.write(1, b"Operator=MultiHeadAttention Node=a DataType=fp32 SdpaKernel=MATH\n")
        return end(session)

    monkeypatch.setattr(onnxruntime.InferenceSession, "end_profiling", as_on_a_gpu)
    # Only on a CPU does `inspect` reuse the session that timed the layers.
    monkeypatch.setattr("benchmill.runtimes.onnxruntime.session.OrtSession.profile", lambda *_: [])
    assert exported(folder, **own("window_mask"))[2].flags == ["unfused-attention"]


def test_a_users_onnx_file_runs_as_it_is_and_its_attention_is_found(folder):
    job, _, _ = exported(folder, **own("window_mask"))
    _, _, found = exported(folder, model="file", models={"file": {"onnx": str(job.graph)}})
    assert (found.evidence["attention_layers"], found.flags) == (1, ["unfused-attention"])
