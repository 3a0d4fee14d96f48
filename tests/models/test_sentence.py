"""Models as sentence-transformers saves them, against arithmetic on each text alone."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from benchmill.models import from_hf
from benchmill.models.decoders import config_on_disk, is_causal
from benchmill.models.tokens import tokenize
from benchmill.results.status import TargetError
from benchmill.tasks.inference.scoring import compare_embeddings
from tests.models.test_built_in import save_tagger
from tests.models.test_hf import SMALL
from tests.models.test_recipes import TEXTS, in_folder, save_tokenizer
from tests.support import workload

MEAN = ("Pooling", {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True})
POOLED = {
    "cls": lambda x, first: x[0],
    "max": lambda x, first: x.max(0),
    "mean": lambda x, first: x.mean(0),
    "mean_sqrt_len_tokens": lambda x, first: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x, first: np.average(x, 0, np.arange(len(x)) + first + 1),
    "lasttoken": lambda x, first: x[-1],
}


def save_modules(folder, *modules, **whole):
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config, *weights) in enumerate(modules, 1):
        package = "" if "." in kind else "sentence_transformers.models."
        listed.append({"path": (path := f"{number}_{kind}"), "type": package + kind})
        (folder / path).mkdir(exist_ok=True)
        (folder / path / "config.json").write_text(json.dumps(config))
        for each in weights:
            save_file(each, folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(whole))


def save_encoder(folder, **settings):
    """Its config names a head, and it has no pooler, as all-mpnet-base-v2's does."""
    torch.manual_seed(0)
    saved = hf.BertForMaskedLM(hf.BertConfig(**SMALL)).eval()
    saved.save_pretrained(folder)
    tokenizer = save_tokenizer(folder, **settings)
    return lambda text: saved.bert(tokenizer(text, return_tensors="pt").input_ids)[0][0].numpy()


def embed(folder, texts):
    module = from_hf.build(model := in_folder(folder, weights="pretrained"))
    shapes = [(1, 32)] * len(module.input_names)
    batch = tokenize(model, module.input_names, shapes, texts).batch(range(len(texts)))
    ((name, output),) = module(*(torch.tensor(batch[name]) for name in module.input_names)).items()
    assert name == "sentence_embedding"
    return output.numpy()


@torch.no_grad()
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_after_a_prompt(tmp_path, side, include_prompt):
    states = save_encoder(tmp_path, padding_side=side)
    pooling = {"pooling_mode": list(POOLED), "include_prompt": include_prompt}
    save_modules(tmp_path, ("Pooling", pooling), prompts={"q": "w1 w2 "}, default_prompt_name="q")
    first = 0 if include_prompt else 3
    expected = [
        np.concatenate([pool(states(f"w1 w2 {text}")[first:], first) for pool in POOLED.values()])
        for text in TEXTS
    ]
    np.testing.assert_allclose(embed(tmp_path, TEXTS), expected, atol=1e-5)


@torch.no_grad()
def test_the_later_modules_and_the_settings_for_texts(tmp_path):
    states = save_encoder(tmp_path, model_max_length=4)
    weight, bias, scale = torch.randn(8, 32), torch.randn(8), torch.randn(8)
    dense = {"in_features": 32, "out_features": 8, "activation_function": "torch.nn.Sigmoid"}
    save_modules(
        tmp_path,
        ("Pooling", MEAN[1] | {"pooling_mode_cls_token": True}),
        ("Dense", dense, {"linear.weight": weight, "linear.bias": bias}),
        ("Dropout", {}),
        ("LayerNorm", {"dimension": 8}, {"norm.weight": scale, "norm.bias": bias.clone()}),
        ("Normalize", {}),
        truncate_dim=5,
    )
    settings = {"max_seq_length": 6, "do_lower_case": True}
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps(settings))
    tokens = states("w1 w2 w3 w4")
    x = weight.numpy() @ np.concatenate([tokens[0], tokens.mean(0)]) + bias.numpy()
    x = 1 / (1 + np.exp(-x))
    x = (x - x.mean()) / np.sqrt(x.var() + 1e-5) * scale.numpy() + bias.numpy()
    expected = (x / np.linalg.norm(x))[:5]
    np.testing.assert_allclose(embed(tmp_path, ["W1 w2 W3 w4 w5 w6"])[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("modules", "said"),
    [
        ([MEAN, ("Router", {})], r"module sentence_transformers\.models\.Router in place 2"),
        ([("mine.Pooling", {})], r"module mine\.Pooling"),
        ([("Normalize", {})], "Normalize in place 1"),
        ([("Pooling", {"pooling_mode": "median"})], "pooling mode 'median'"),
        ([("Pooling", {})], "has no config.json"),
        ([MEAN, ("Dense", {"in_features": 2, "out_features": 2})], "no weights in 2_Dense"),
        ([MEAN, ("Dense", {})], "lacks 'in_features'"),
        ([MEAN, ("Normalize", {"module_input_name": "token_embeddings"})], "token_embeddings"),
        (
            [MEAN, ("Dense", {"in_features": 2, "out_features": 2, "activation_function": "a.F"})],
            r"activation a\.F",
        ),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, modules, said):
    save_encoder(tmp_path)
    save_modules(tmp_path, *modules)
    with pytest.raises(TargetError, match=said):
        embed(tmp_path, TEXTS)


@torch.no_grad()
@pytest.mark.parametrize(
    "config",
    [
        hf.T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, vocab_size=99),
        hf.LlamaConfig(**SMALL),
    ],
    ids=["t5", "llama"],
)
def test_only_the_body_of_a_model_that_generates_is_run(tmp_path, config):
    t5 = config.is_encoder_decoder
    saved = (hf.T5ForConditionalGeneration if t5 else hf.LlamaForCausalLM)(config).eval()
    saved.save_pretrained(tmp_path)
    ids = save_tokenizer(tmp_path)(TEXTS[0], return_tensors="pt").input_ids
    save_modules(tmp_path, MEAN)
    expected = (saved.encoder if t5 else saved.model)(ids).last_hidden_state.mean(1)
    np.testing.assert_allclose(embed(tmp_path, TEXTS[:1]), expected, atol=1e-5)
    assert not is_causal(config_on_disk(in_folder(tmp_path).spec))


def test_a_cross_encoder_takes_only_pairs(tmp_path):
    save_tagger(tmp_path / "m")
    config = json.loads((tmp_path / "m/config.json").read_text())
    (tmp_path / "m/config.json").write_text(json.dumps(config | {"sentence_transformers": {}}))
    with pytest.raises(TargetError, match=r"cross-encoder.*`pair_column`"):
        tokenize(in_folder(tmp_path / "m"), ["input_ids"], [(1, 8)], TEXTS)
    found = workload(tmp_path, model="m", models={"m": {"hf": "m"}}, seq_len=16).inspect()
    assert found.evidence["inputs"] == "built-in text"


def test_an_embedder_is_judged_by_cosine_and_neighbours(tmp_path):
    save_tagger(tmp_path / "m")
    save_modules(tmp_path / "m", MEAN, ("Normalize", {}))
    keys = {"runtime": "onnxruntime", "precision": "int8", "seq_len": 16, "max_error": 1}
    found = workload(tmp_path, model="m", models={"m": {"hf": "m"}}, **keys).inspect().metrics
    # For vectors of length 1, the squared distance is 2 - 2 cos.
    assert 0 < 1 - found["cosine"] == pytest.approx(found["output_error"] ** 2 / 2, rel=0.01)
    assert 50 < found["neighbor_recall"] <= 100 and "agreement" not in found


def test_neighbour_recall_is_that_of_a_plain_search():
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(40, 6))
    found = 3 * (expected + 0.3 * rng.normal(size=expected.shape))

    def nearest(vectors, row):
        cosines = vectors @ vectors[row] / np.linalg.norm(vectors, axis=1)
        return set(np.argsort(-cosines)[1:11])

    recall = np.mean([len(nearest(found, n) & nearest(expected, n)) for n in range(40)]) * 10
    metrics = compare_embeddings(torch.tensor(found), torch.tensor(expected)).metrics
    assert 100 > metrics["neighbor_recall"] == pytest.approx(recall)
    repeated = torch.tensor(expected[:2]).repeat(20, 1)
    noisy = repeated + 1e-4 * torch.tensor(rng.normal(size=(40, 6)))
    assert compare_embeddings(noisy, repeated).metrics["neighbor_recall"] == 100
