"""With no data, a trained model is calibrated and checked on built-in real samples."""

from collections import Counter
from importlib import metadata

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from tokenizers.processors import TemplateProcessing

from benchmill.data import english, photographs
from benchmill.models import store
from benchmill.models.built_in import BuiltInSamples, real_data
from benchmill.models.reference import BATCHES, Reference, calibration_batches, ensure_reference
from benchmill.results.status import Invalid, TargetError
from benchmill.runtimes.pytorch.int8 import static_pair
from tests.support import NETS, job_for, workload

INT8 = {"runtime": "onnxruntime", "precision": "int8"}
LENGTH = 48


def save_tagger(folder, with_tokenizer=True):
    words = Counter(" ".join(english.texts("check", pairs=False)).split())
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(x for x, _ in words.most_common(600))]
    core = Tokenizer(WordLevel({word: n for n, word in enumerate(vocabulary)}, "[UNK]"))
    core.pre_tokenizer = Whitespace()
    core.post_processor = TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]", model_input_names=names
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=604, num_hidden_layers=1, num_labels=5, **sizes)
    torch.manual_seed(0)
    model = transformers.BertForTokenClassification(config).eval()
    model.save_pretrained(folder)
    if with_tokenizer:
        tokenizer.save_pretrained(folder)
    return model, tokenizer


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")

    def load(**keys):
        models = {"m": {"hf": str(folder / "model")}}
        return workload(folder, models=models, model="m", seq_len=LENGTH, **keys)

    return load, *save_tagger(folder / "model")


def checked(task):
    real = real_data(task.request.job)
    return real.raw(real.held_out[: task.reference.samples])


def test_no_text_or_photograph_serves_two_purposes():
    calibration, check = (english.texts(x, pairs=False) for x in ("calibration", "check"))
    assert len({*calibration, *check}) == len(calibration) + len(check) > 300
    files = [file for own in photographs.FILES.values() for file in own]
    assert len(set(files)) == len(files)
    in_wheel = {str(file) for file in metadata.files("scikit-image")}
    assert {f"skimage/data/{file}" for file in files} <= in_wheel


@torch.no_grad()
def test_the_reported_error_is_that_of_the_texts_without_their_padding(tagger):
    load, model, tokenizer = tagger
    task = load(**INT8, scenario="offline", batch_size=8)
    found, texts = task.inspect(), checked(task)
    assert (found.evidence["inputs"], found.flags) == ("built-in text", ["partly-quantized"])
    # Its linear layers do 16,704 FLOPs a token, and its attention 128 for each token in the text.
    assert found.metrics["int8_share"] == pytest.approx(16_704 / (16_704 + 128 * LENGTH), abs=0.01)
    assert found.evidence["checked_samples"] == len(set(texts)) >= 64
    assert {type(text) for text in texts} == {str, tuple}
    session, outputs, expected = onnxruntime.InferenceSession(task.request.job.graph), [], []
    for text in texts:
        pair = text if isinstance(text, tuple) else (text,)
        inputs = tokenizer(*pair, truncation=True, max_length=LENGTH, return_tensors="pt")
        outputs.append(session.run(None, {name: x.numpy() for name, x in inputs.items()})[0][0])
        expected.append(model(**inputs).logits[0].numpy())
    outputs, expected = np.concatenate(outputs), np.concatenate(expected)
    error = np.linalg.norm(outputs - expected) / np.linalg.norm(expected)
    assert found.metrics["output_error"] == pytest.approx(error, rel=0.02)
    agreement = 100 * np.mean(outputs.argmax(1) == expected.argmax(1))
    assert found.metrics["agreement"] == pytest.approx(agreement, abs=0.2)


@pytest.mark.parametrize("batch", [1, 2, 32])
def test_timed_texts_fill_their_length_and_every_sample_is_checked(tagger, batch):
    reference = tagger[0](precision="bf16", scenario="offline", batch_size=batch).reference
    masks = [reference.inputs(number)[1] for number in range(reference.batches)]
    assert all(mask.shape == (batch, LENGTH) and mask.all() for mask in masks[:BATCHES])
    assert sum(not mask.all() for mask in masks) > len(masks) / 3
    rows = {row for number in range(reference.batches) for row in reference.rows(number)}
    assert rows == set(range(reference.samples))


def test_the_halves_and_the_calibration_have_no_text_in_common(tagger):
    tasks = [tagger[0](precision="bf16", scored_half=half) for half in ("first", "second")]
    calibration = calibration_batches(tasks[0].request.job.model, 1, None)
    parts = [*([t.reference.inputs(n) for n in range(t.reference.batches)] for t in tasks)]
    sets = [{tuple(ids[0].tolist()) for ids, *_ in part} for part in (*parts, calibration)]
    # Very short texts of unknown words have the same tokens.
    first, second, calibrated = ({x for x in each if sum(n > 3 for n in x) > 2} for each in sets)
    assert min(map(len, (first, second, calibrated))) > 30
    assert not (first & second or calibrated & (first | second))


def test_padded_positions_are_no_answer_and_real_ones_are(tagger):
    def spoilt(where, value):
        task = tagger[0]()
        run, mask = task._session.run, task._session.inputs[1]
        task._session.run = lambda: run().logits.masked_fill(where(mask)[..., None], value)
        return task

    assert spoilt(lambda mask: mask == 0, torch.nan).inspect().metrics["output_error"] < 1e-5
    with pytest.raises(Invalid, match="differs from the fp32 reference"):
        spoilt(lambda mask: (mask == 1) & (mask.sum() < LENGTH), 0).inspect()


@pytest.mark.parametrize(("kind", "ignores_padding"), [("Bert", True), ("ConvBert", False)])
def test_a_reference_runs_each_text_once_and_drops_padding_only_where_it_has_no_effect(
    tagger, tmp_path, kind, ignores_padding
):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=604, num_hidden_layers=2, initializer_range=0.3, **sizes
    )
    model = getattr(transformers, f"{kind}ForSequenceClassification")(config).eval()
    for part in (model, tagger[2]):
        part.save_pretrained(tmp_path / "m")
    stored = job_for(tmp_path, models={"m": {"hf": "m"}}, model="m", seq_len=128)[1].model
    store.ensure(stored)
    shapes = []

    def note(module, inputs):
        if hasattr(module, "input_names"):
            shapes.append(inputs[0].shape)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        for samples in (BuiltInSamples(limit=15), BuiltInSamples(limit=30)):
            ensure_reference(stored, 5, samples)
    # One text is also run with its padding and without, for each reference.
    assert sum(batch for batch, _ in shapes) == 30 + 2 * 2
    assert shapes.count((5, 128)) == (1 if ignores_padding else 30 / 5)
    reference = Reference(stored, 5, samples)
    for number in range(reference.batches):
        expected = model(*reference.inputs(number)).logits
        torch.testing.assert_close(reference.outputs(number)[0], expected)


def test_a_librarys_model_that_draws_random_numbers_is_known_to_be_random(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.ViTMAEConfig(num_hidden_layers=1, image_size=64, **sizes)
    config.save_pretrained(tmp_path / "m")
    models = {"m": {"hf": "m", "weights": "random"}}
    stored = job_for(tmp_path, models=models, model="m")[1].model
    ensure_reference(stored, 1, None)
    assert Reference(stored, 1, None).reruns


def test_a_model_without_its_tokenizer_or_with_random_weights_has_synthetic_inputs(tmp_path):
    def inputs_of(folder, **keys):
        models = {"m": {"hf": str(tmp_path / folder), **keys}}
        return workload(tmp_path, models=models, model="m", seq_len=8).inspect().evidence["inputs"]

    save_tagger(tmp_path / "bare", with_tokenizer=False)
    save_tagger(tmp_path / "whole")
    assert inputs_of("bare") == inputs_of("whole", weights="random") == "synthetic"
    assert inputs_of("bare", tokenizer=str(tmp_path / "whole")) == "built-in text"
    (tmp_path / "whole/tokenizer.json").write_text("{")
    with pytest.raises(TargetError, match=r"tokenizer of .* cannot be loaded"):
        inputs_of("bare", tokenizer=str(tmp_path / "whole"))


def save_convnet(path, second_input=False):
    """It takes pixels from 0 to 255."""
    weight = np.random.default_rng(0).normal(size=(8, 3, 3, 3)).astype(np.float32)
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 19]>
        net (float[N,3,16,16] x{", float[N,8,14,14] z" * second_input}) => (float[N,8,14,14] y) {{
            c = Conv(x, w)
            y = {"Add(c, z)" if second_input else "Relu(c)"}
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, path)
    return {"onnx": str(path)}


def test_a_file_with_preprocess_is_calibrated_on_photographs_and_a_bare_one_is_marked(tmp_path):
    def errors(**keys):
        models = {"m": save_convnet(tmp_path / "net.onnx") | keys}
        task = workload(tmp_path, models=models, model="m", **INT8)
        file = metadata.distribution("scikit-image").locate_file("skimage/data/motorcycle_left.png")
        pixels = np.float32(Image.open(file).resize((16, 16))).transpose(2, 0, 1)[None]
        int8, fp32 = (
            onnxruntime.InferenceSession(graph).run(None, {"x": pixels})[0]
            for graph in (task.request.job.graph, tmp_path / "net.onnx")
        )
        return task.inspect(), np.linalg.norm(int8 - fp32) / np.linalg.norm(fp32)

    found, unseen = errors(preprocess={"std": [1 / 255]})
    assert (found.evidence["inputs"], found.flags) == ("built-in photographs", [])
    assert unseen / 2 < found.metrics["output_error"] < 2 * unseen < 0.1
    found, unseen = errors()
    assert (found.evidence["inputs"], found.flags) == ("synthetic", ["random-calibration"])
    assert unseen > 0.9


def test_one_unknown_input_makes_the_calibration_random(tmp_path):
    models = {"m": save_convnet(tmp_path / "net.onnx", second_input=True) | {"preprocess": {}}}
    found = workload(tmp_path, models=models, model="m", **INT8).inspect()
    assert "random-calibration" in found.flags
    assert "its input 'z'" in " ".join(found.notes)


def test_one_ruined_answer_in_twenty_is_past_int8s_limit(tmp_path):
    pixels = np.random.default_rng(0).random((132, 3, 16, 16), np.float32)
    np.savez(tmp_path / "data.npz", x=pixels)
    models, data = {"m": save_convnet(tmp_path / "net.onnx")}, str(tmp_path / "data.npz")
    task = workload(tmp_path, models=models, model="m", data_file=data, **INT8)
    run, calls = task._session.run, iter(range(1000))
    task._session.run = lambda: (run()[0] * (next(calls) % 20 != 19),)
    with pytest.raises(Invalid, match=r"reference by 0\.22"):
        task.inspect()


def test_pytorchs_static_int8_is_calibrated_on_photographs(tmp_path):
    models = {"m": {"factory": f"{NETS}:convnet", "preprocess": {"std": [1 / 255]}}}
    observed, _ = static_pair(workload(tmp_path, models=models, model="m").request)
    pixels = next(node for node in observed.graph.nodes if node.op == "placeholder")
    observer = observed.get_submodule(next(iter(pixels.users)).target)
    assert 0 <= observer.min_val < 20
    assert 200 < observer.max_val < 256
