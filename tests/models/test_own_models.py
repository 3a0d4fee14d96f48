import numpy as np
import onnx
import onnx.parser
import pytest
import safetensors.torch
import timm
import torch
import transformers
from onnx import numpy_helper

from benchmill.config import ConfigError
from benchmill.models import store
from benchmill.results.status import TargetError
from tests import nets
from tests.support import NETS, job_for, workload


def save_encoder(folder, batch="batch"):
    """Integer and float inputs, two outputs, a dynamic length, and external weights."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 7, opset_import: ["": 12]>
        encoder (int64[{batch}, length] ids, float[{batch}, length, 32] extra)
             => (float[{batch}, length, 32] hidden, float[{batch}, 32] pooled) {{
            rows = Gather(table, ids)
            both = Add(rows, extra)
            hidden = MatMul(both, weight)
            pooled = ReduceMean<axes = [1], keepdims = 0>(hidden)
        }}""")
    random = np.random.default_rng(0)
    for name, shape in (("table", (40, 32)), ("weight", (32, 32))):
        model.graph.initializer.append(
            numpy_helper.from_array(random.normal(size=shape).astype("f"), name)
        )
    onnx.save(model, folder / "encoder.onnx", save_as_external_data=True, location="encoder.bin")
    return {"m": {"onnx": "encoder.onnx", "dims": {"length": 6}}}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_an_onnx_file(tmp_path, precision):
    keys = {"runtime": "onnxruntime", "scenario": "offline", "batch_size": 3}
    found = workload(
        tmp_path, models=save_encoder(tmp_path), model="m", precision=precision, **keys
    ).inspect()
    assert found.evidence["input_shapes"] == [[3, 6], [3, 6, 32]]
    assert found.metrics["parameters"] == 72 * 32
    assert found.metrics["flops_per_sample"] == pytest.approx(2 * 6 * 32 * 32 / 1e9)
    assert (found.metrics["output_error"] > 1e-5) == (precision != "fp32")


def test_pytorch_skips_an_onnx_file(tmp_path):
    _, job = job_for(tmp_path, models=save_encoder(tmp_path), model="m", runtime="pytorch")
    assert "given as ONNX" in job.skip


def test_the_smallest_config_for_an_onnx_file_measures_it(tmp_path):
    _, job = job_for(tmp_path, models=save_encoder(tmp_path), model="m")
    assert (job.target.settings.runtime, job.skip) == ("onnxruntime", None)


def test_mistakes_with_an_onnx_file_stop_the_plan(tmp_path):
    def plan(models):
        job_for(tmp_path, models=models, model="m", runtime="onnxruntime")

    with pytest.raises(ConfigError, match="fixed batch size of 8"):
        plan(save_encoder(tmp_path, batch=8))
    with pytest.raises(ConfigError, match=r"set `dims: \{'length'"):
        plan({"m": {"onnx": "encoder.onnx"}})
    with pytest.raises(ConfigError, match="Did you mean 'length'"):
        plan({"m": {"onnx": "encoder.onnx", "dims": {"lenght": 3}}})
    (tmp_path / "encoder.bin").unlink()
    with pytest.raises(ConfigError, match=r"encoder\.bin, which is missing"):
        plan({"m": {"onnx": "encoder.onnx", "dims": {"length": 3}}})


@pytest.mark.parametrize("runtime", ["pytorch", "onnxruntime"])
def test_a_factory_of_several_inputs_and_outputs(tmp_path, runtime):
    keys = {"runtime": runtime, "scenario": "offline", "batch_size": 5}
    found = workload(tmp_path, model="nets:two_way", **keys).inspect()
    assert found.evidence["input_shapes"] == [[5, 6], [5, 24]]
    assert found.metrics["output_error"] < 1e-5


def test_a_factory_that_ignores_the_batch_size_is_refused(tmp_path):
    with pytest.raises(TargetError, match="throughput would be wrong"):
        workload(tmp_path, model="nets:ignores_batch")


def test_a_factorys_saved_weights_are_used(tmp_path):
    saved, _ = nets.mlp(1)
    torch.save({"state_dict": saved.state_dict()}, tmp_path / "w.pt")
    models = {"m": {"factory": f"{NETS}:mlp", "weights": "w.pt"}}
    _, job = job_for(tmp_path, models=models, model="m")
    store.ensure(job.model)
    assert torch.equal(store.load_module(job.model)[0].weight, saved[0].weight)


def test_timm_weights_load_strictly(tmp_path):
    saved = timm.create_model("test_resnet", num_classes=12)
    safetensors.torch.save_model(saved, tmp_path / "w.safetensors")

    def load(classes):
        models = {"m": {"timm": "test_resnet", "num_classes": classes, "weights": "w.safetensors"}}
        _, job = job_for(tmp_path, models=models, model="m", image_size=32)
        store.ensure(job.model)
        return store.load_module(job.model)

    assert torch.equal(load(12).fc.weight, saved.fc.weight)
    with pytest.raises(TargetError, match=r"(?s)do not fit.*fc\.weight"):
        load(13)


def test_a_random_timm_model(tmp_path):
    found = workload(
        tmp_path,
        models={"m": {"timm": "timm/test_vit", "weights": "random"}},
        model="m",
        image_size=32,
    ).inspect()
    assert (found.evidence["input_shapes"], found.flags) == ([[1, 3, 32, 32]], [])


@pytest.mark.parametrize(
    ("runtime", "weights"), [("pytorch", "random"), ("onnxruntime", "pretrained")]
)
def test_a_hugging_face_folder(tmp_path, runtime, weights):
    config = transformers.DistilBertConfig(
        vocab_size=99, dim=32, hidden_dim=32, n_layers=1, n_heads=2, initializer_range=0.2
    )
    saved = transformers.DistilBertForSequenceClassification(config)
    saved.save_pretrained(tmp_path / "tiny")
    keys = {"models": {"m": {"hf": "tiny", "weights": weights}}, "model": "m", "seq_len": 7}
    found = workload(tmp_path, runtime=runtime, **keys).inspect()
    assert found.evidence["input_shapes"] == [[1, 7], [1, 7]]
    head = store.load_module(job_for(tmp_path, **keys)[1].model).body.classifier.weight
    assert torch.equal(head, saved.classifier.weight) == (weights == "pretrained")
