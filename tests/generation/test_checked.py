"""A server's tokens are checked under load. The test server runs a tiny Llama, or a faulty one."""

import copy
import random
from functools import cache

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmill.results.status import Invalid
from benchmill.tasks.generation.prompts import WORDS
from tests.doubles.llm_server import serving
from tests.generation.support import measure_served

TEMPLATE = "{% for m in messages %} time {{ m.content }}{% endfor %} year"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    vocabulary = {word: n for n, word in enumerate(["?", *(f" {x}" for x in dict.fromkeys(WORDS))])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_next")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(vocabulary), num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    config.eos_token_id = None
    model, folder = LlamaForCausalLM(config).eval(), tmp_path_factory.mktemp("reference")
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return folder, model, tokenizer


def speaker(model, tokenizer, fault):
    if fault == "4 bits":
        model = copy.deepcopy(model)
        for weight in (x.data for x in model.parameters() if x.ndim == 2):
            step = weight.abs().amax(dim=1, keepdim=True) / 7
            weight.copy_((weight / step).round() * step)

    def speaks(request):
        if "temperature" not in request:
            return None
        ids = tokenizer.apply_chat_template(request["messages"], return_dict=False)
        ids = {"template": ids[:-1], "context": ids[-8:]}.get(fault, ids)
        for _ in range(request["max_tokens"]):
            with torch.no_grad():
                ids.append(int(model(torch.tensor([ids])).logits[0, -1, 1:].argmax()) + 1)
        return tokenizer.convert_ids_to_tokens(ids[-request["max_tokens"] :])

    return speaks


@pytest.mark.parametrize("fault", ["", "swapped", "template", "context", "4 bits"])
def test_a_reference_passes_only_its_own_tokens(tmp_path, reference, fault):
    folder, *parts = reference
    habits = {"speaks": speaker(*parts, fault), "swaps": fault == "swapped"}
    keys = {"concurrency": 2, "steps": 4, "prompt_len": 40, "output_len": 8}
    with serving(ttft=0.01, tpot=0.001, **habits) as server:
        if fault:
            with pytest.raises(Invalid, match="the server's tokens are not the reference's"):
                measure_served(tmp_path, server.url, {"reference": folder}, **keys)
            return
        found = measure_served(tmp_path, server.url, {"reference": folder}, **keys)
    assert found.values["served_error"] < 1e-3 and found.evidence["probed_tokens"] >= 16
    assert found.values["peak_concurrency"] == 2  # The probes are no further load.


@cache
def reply_to(prompt):
    return [f" {word}" for word in random.choices(WORDS, k=32)]


def by_prompt(request):
    return reply_to(request["messages"][0]["content"])


def at_random(request):
    return [f" {word}" for word in random.choices(WORDS, k=32)]


def test_without_a_reference_the_idle_server_judges(tmp_path):
    keys = {"concurrency": 3, "steps": 9}
    with serving(ttft=0.02, tpot=0.001, speaks=by_prompt) as server:
        found = measure_served(tmp_path, server.url, **keys)
        assert (found.evidence["compared_tokens"], found.evidence["departed"]) == (6 * 12, 0)
        server.habits.swaps = True
        with pytest.raises(Invalid, match="under load the server's replies are not its own"):
            measure_served(tmp_path, server.url, **keys)


@pytest.mark.parametrize("habits", [{"speaks": at_random}, {"refuses_unknown": 400}])
def test_a_server_that_cannot_be_checked_is_flagged_and_not_blamed(tmp_path, habits):
    with serving(ttft=0.01, tpot=0.001, **habits) as server:
        found = measure_served(tmp_path, server.url, concurrency=2)
    unchecked = "unchecked-output" in found.flags
    assert (found.row.status, unchecked or found.evidence["compared_tokens"] < 3) == ("ok", True)
