"""A hub model is pinned to one commit. The hub is a cache of our own, read offline."""

import json
import socket
import subprocess

import pytest
import timm
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmill.config import ConfigError, load_suite
from benchmill.machine.fingerprint import this_machine
from benchmill.models import causal, from_timm, hub, store
from benchmill.planning.commits import with_commits
from benchmill.planning.estimate import describe_estimate
from benchmill.planning.plan import Plan
from benchmill.spec.endpoint import Endpoint
from benchmill.spec.jobs import FACTS_FILE
from benchmill.spec.model import ModelInstance, ModelSpec
from benchmill.tasks.generation import served
from tests.support import benchmill, write_config

FIRST, SECOND = "1" * 40, "2" * 40


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Two commits of one model, whose weights are all 1 and all 2. `v1` tags the first."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub._snapshot.cache_clear()
    folder = tmp_path / "hub/models--some--model"
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, n_positions=16, vocab_size=32)
    for commit in (FIRST, SECOND):
        module = transformers.GPT2LMHeadModel(config)
        torch.nn.init.constant_(module.transformer.wpe.weight, int(commit[0]))
        module.save_pretrained(folder / "snapshots" / commit)
    (folder / "refs").mkdir()
    for name in ("main", "v1"):
        (folder / "refs" / name).write_text(FIRST)
    return folder


def planned(folder, task="inference", **keys):
    sizes = {"seq_len": 4} if task == "inference" else {"prompt_len": 4, "output_len": 2}
    benchmarks = {"b": {"task": task, "model": "m", **sizes}}
    config = write_config(folder, benchmarks, models={"m": {"hf": "some/model", **keys}})
    (job,) = Plan(with_commits(load_suite(config, {})), this_machine(False)).selected
    return job


def commit_in(module):
    (table,) = (x for name, x in module.named_parameters() if name.endswith("wpe.weight"))
    return str(int(table[0, 0])) * 40


def test_a_push_changes_the_next_run_and_not_this_one(tmp_path, repository):
    job, generation = planned(tmp_path), planned(tmp_path, "generation")
    (repository / "refs/main").write_text(SECOND)
    store.ensure(job.model)
    assert commit_in(store.load_module(job.model)) == job.target.model.commit == FIRST
    assert commit_in(causal.load(generation.model.instance, torch.device("cpu"))) == FIRST

    later = planned(tmp_path)
    store.ensure(later.model)
    assert commit_in(store.load_module(later.model)) == SECOND
    assert (later.target.name, later.folder != job.folder) == (job.target.name, True)


@pytest.mark.parametrize("revision", ["v1", FIRST])
def test_revision_chooses_the_commit(tmp_path, repository, revision):
    (repository / "refs/main").write_text(SECOND)
    assert planned(tmp_path, revision=revision).target.model.commit == FIRST


def test_a_model_that_cannot_be_found_stops_the_run(tmp_path, repository):
    with pytest.raises(ConfigError, match=r"'m' cannot be loaded: .* not in its local cache"):
        planned(tmp_path, revision="v2")


@pytest.mark.parametrize("where", ["hub", "folder"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_kernel_from_the_hub_is_refused(tmp_path, repository, where, nested):
    file = repository / "snapshots" / FIRST / "config.json"
    kernel = {"attn_implementation": "some/kernel"}
    more = {"text_config": kernel} if nested else kernel
    file.write_text(json.dumps(json.loads(file.read_text()) | more))
    with pytest.raises(ConfigError, match="asks for the code of some/kernel"):
        planned(tmp_path, **({"hf": str(file.parent)} if where == "folder" else {}))


def test_a_revision_of_a_folder_is_refused(tmp_path, repository):
    with pytest.raises(ConfigError, match="takes nothing from the hub"):
        planned(tmp_path, hf=str(repository / "snapshots" / FIRST), revision="v1")


def test_transformers_asks_no_service_to_convert_weights():
    from transformers.utils import is_env_variable_true

    assert is_env_variable_true("DISABLE_SAFETENSORS_CONVERSION")


@pytest.mark.parametrize(
    "keys", [{"hf": "some/model"}, {"timm": "resnet18"}, {"torchvision": "resnet18"}]
)
def test_a_named_model_is_pretrained_unless_random_weights_are_asked_for(tmp_path, keys):
    named = {"own": keys, "drawn": keys | {"weights": "random"}}
    benchmarks = {"b": {"task": "inference", "model": [*named, "resnet18", "nets:mlp"]}}
    targets = load_suite(write_config(tmp_path, benchmarks, models=named), {}).targets
    assert targets[0].model.weights == "pretrained"
    assert [target.model.random_weights for target in targets] == [False, True, True, False]


def test_plan_finds_what_is_done_and_asks_no_hub(tmp_path, repository, monkeypatch):
    job = planned(tmp_path)
    job.folder.mkdir(parents=True)
    (job.folder / job.products[0]).touch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it asked the hub"))
    assert "1 target done" in describe_estimate(load_suite(tmp_path / "test.yaml", {}))


def test_a_dry_run_lists_the_jobs_of_a_model_that_it_cannot_fetch(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    benchmarks = {"b": {"task": "inference", "model": "m"}}
    config = write_config(tmp_path, benchmarks, models={"m": {"hf": "some/model"}})
    done = benchmill("run", config, "-n", cwd=tmp_path)
    assert done.returncode == 0 and "b-m-pytorch" in done.stdout + done.stderr


def test_a_servers_tokenizer_is_pinned(tmp_path, repository):
    for commit, splitter in ((FIRST, pre_tokenizers.Whitespace()), (SECOND, None)):
        tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
        tokenizer.pre_tokenizer = splitter
        tokenizer.save(str(repository / "snapshots" / commit / "tokenizer.json"))
    endpoint = Endpoint(url="http://127.0.0.1/v1", tokenizer="some/model")
    model = hub.pinned(ModelSpec(name="m", family="endpoint", source="m", endpoint=endpoint))
    (repository / "refs/main").write_text(SECOND)
    assert served._token_counter(model)("three short words") == 3


def test_timm_loads_the_pinned_commit(tmp_path, repository):
    name = "test_resnet.r160_in1k"
    folder = repository.with_name(f"models--timm--{name}")
    for commit in (FIRST, SECOND):
        module = timm.create_model(name)
        torch.nn.init.constant_(module.fc.bias, int(commit[0]))
        (files := folder / "snapshots" / commit).mkdir(parents=True)
        (files / "config.json").write_text("{}")
        save_file(module.state_dict(), files / "model.safetensors")
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text(FIRST)
    spec = hub.pinned(ModelSpec(name="m", family="timm", source=name, weights="pretrained"))
    (folder / "refs/main").write_text(SECOND)
    assert from_timm.build(ModelInstance(spec=spec)).fc.bias[0] == 1


def test_fetching_a_language_model_does_not_load_it(tmp_path, repository):
    job = planned(tmp_path, "generation")
    (repository / "snapshots" / FIRST / "model.safetensors").write_text("These are no weights.")
    causal.fetch(job.model)
    assert (job.model.folder / FACTS_FILE).exists()


def test_timm_is_asked_once_for_a_models_default_tag(tmp_path, repository, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    repository.rename(repository.with_name("models--timm--resnet18.a1_in1k"))
    answers = [subprocess.CompletedProcess([], 0, "timm/resnet18.a1_in1k\n")]
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: answers.pop())
    spec = ModelSpec(name="m", family="timm", source="resnet18", weights="pretrained")
    assert hub.pinned(spec).commit == hub.pinned(spec).commit == FIRST
