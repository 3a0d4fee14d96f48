"""A quantized language model: its recipes, its perplexity, the search among them, its package."""

import json
import runpy

import onnx_ir
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmill.config import ConfigError, load_suite
from benchmill.deploy.export import generator
from benchmill.deploy.tune.space import Space
from benchmill.machine.device import Cpu
from benchmill.machine.fingerprint import this_machine
from benchmill.results.status import TargetError
from benchmill.tasks.generation import run
from benchmill.tasks.generation.sequences import texts_to_score
from tests.generation.support import local_job
from tests.generation.test_in_process import LIKE_LLAMA, TINY
from tests.shipping.test_export import draft
from tests.support import write_config

pytest.importorskip("onnxruntime_genai")

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
ORT = {"runtime": "onnxruntime"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As SmolLM2's, its head is tied, and one token both ends a turn and pads."""
    folder = tmp_path_factory.mktemp("quantized")
    alphabet = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({text: n for n, text in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    special = {"eos_token": "<end>", "pad_token": "<end>", "chat_template": TEMPLATE}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)
    tokenizer.save_pretrained(folder / "llama")
    torch.manual_seed(0)
    sizes = TINY | LIKE_LLAMA | {"vocab_size": 272, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.LlamaConfig(**sizes | {"num_hidden_layers": 3}, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "llama")
    return folder


@pytest.fixture(autouse=True)
def small_bandwidth_test(monkeypatch):
    monkeypatch.setattr(run, "memory_bandwidth", lambda *_: (1e10, "measured"))


def inspected(folder, **keys):
    job = local_job(folder, folder / "llama", **keys)
    run.prepare(job)
    run.save_reference(job, Cpu(), 1)
    return job, run.load(job, Cpu(), 1).inspect()


def original(folder):
    kinds = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    return [kind.from_pretrained(folder / "llama") for kind in kinds]


@torch.no_grad()
@pytest.mark.parametrize("runtime", ["pytorch", "onnxruntime"])
def test_perplexity_is_that_of_transformers_on_the_users_text(folder, tmp_path, runtime):
    text = "It rained, so we stayed in. " * 5
    (file := tmp_path / "chats.jsonl").write_text(json.dumps({"text": f"<end>{text}"}))
    found = inspected(folder, runtime=runtime, data_file=str(file))[1]
    model, tokenizer = original(folder)
    ids = torch.tensor(tokenizer.encode(text)[:128]).view(2, 64)
    loss = model(ids, labels=ids.index_fill(1, torch.arange(8), -100)).loss
    assert found.metrics["fp32_perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
    assert found.metrics["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
    assert (found.evidence["inputs"], found.evidence["scored_tokens"]) == ("your data", 112)


def test_a_text_that_is_too_short_is_refused(folder, tmp_path):
    (file := tmp_path / "short.csv").write_text("text\nToo short.\n")
    with pytest.raises(TargetError, match="has 11 tokens, and needs 128"):
        inspected(folder, data_file=str(file))


def test_the_built_in_halves_have_no_text_in_common():
    first, second = (set(texts_to_score((), half)) for half in ("first", "second"))
    assert first and not first & second and first | second == set(texts_to_score((), None))


def test_more_bits_are_nearer_to_fp32_and_the_graph_has_them(folder):
    mixed, found = inspected(folder, **ORT, precision="int4", recipe="mixed", block_size=16)
    _, wide = inspected(folder, **ORT, precision="int8")
    assert 0 < 10 * wide.metrics["kl_divergence"] < found.metrics["kl_divergence"]
    assert wide.metrics["quantized_share"] > 0.99
    packed = [node for node in onnx_ir.load(mixed.graph).graph if node.op_type == "MatMulNBits"]
    assert {node.attributes["block_size"].as_int() for node in packed} == {16}
    for part, bits in {"lm_head": 8, "k_proj": 8, "v_proj": 8, "q_proj": 4, "up_proj": 4}.items():
        assert {x.attributes["bits"].as_int() for x in packed if part in x.name} == {bits}


def test_a_recipe_is_for_int4_on_a_runtime_that_builds_it(folder):
    for keys in ({"precision": "int4"}, ORT | {"precision": "int8"}):
        with pytest.raises(ConfigError, match="it is for precision: int4 on"):
            local_job(folder, folder / "llama", recipe="mixed", **keys)


def test_the_search_starts_on_what_ships_and_steps_to_faster_recipes(folder):
    benchmark = {"task": "generation", "model": "m", "prompt_len": 8, "output_len": 4}
    config = write_config(folder, {"b": benchmark}, models={"m": {"hf": str(folder / "llama")}})
    space = Space(load_suite(config, {}), "throughput", this_machine(False), {})
    starts = {target.settings.precision: target for target in space.starts(small=False)}
    assert {(x, target.settings.runtime) for x, target in starts.items()} == {
        ("int8", "onnxruntime"),
        ("int4", "onnxruntime"),
    }
    steps = {x: [t.settings for _, t in space.neighbours(start)] for x, start in starts.items()}
    assert [(x.recipe, x.block_size) for x in steps["int4"] if not x.threads] == [
        ("int8-head", 32),
        ("symmetric", 32),
        ("mixed", 64),
    ]
    assert [x.block_size for x in steps["int8"] if not x.threads] == [64]
    assert [target.settings.block_size for target in space.recipes(starts["int4"])] == [16]
    assert space.baseline(starts["int4"]).settings.precision == "fp32"


@pytest.fixture(scope="module")
def generate(folder):
    job = local_job(folder, folder / "llama", **ORT, cuda_graph=False)
    draft(job, folder / "shipped")
    manifest = generator.write_package(job, folder / "shipped")
    assert manifest.check["same_replies"] == 2
    assert {"chat_template.jinja", "tokenizer.json", "model.onnx"} <= manifest.checksums.keys()
    return runpy.run_path(str(folder / "shipped/predict.py"))["load"]()


def test_the_package_replies_as_transformers_does(folder, generate):
    model, tokenizer = original(folder)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où?"}]
    for prompt, text in ((chat, "s:Be brief.<end>u:Où?<end>a:"), ("A text", "A text")):
        ids = tokenizer(text, return_tensors="pt")
        reply = model.generate(**ids, max_new_tokens=12, do_sample=False)[0, len(ids.tokens()) :]
        assert generate(prompt, 12) == tokenizer.decode(reply, skip_special_tokens=True) != ""


@pytest.mark.parametrize(
    ("prompt", "tokens", "said"),
    [
        ("", 4, "is empty"),
        (["one", "two"], 4, "one text, or a list of messages"),
        ("a" * 60, 5, "context of 64 tokens cannot hold a prompt of 60"),
        ("a", 0, "must be 1 or more"),
    ],
)
def test_the_package_names_what_is_wrong_with_a_request(generate, prompt, tokens, said):
    with pytest.raises(ValueError, match=said):
        generate(prompt, tokens)
