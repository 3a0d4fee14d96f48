"""Training on texts, chats and arrays, against losses and FLOPs that are worked out here."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

from benchmill.config import ConfigError
from benchmill.results.rows import Row
from benchmill.results.status import TargetError
from benchmill.table.derived import with_derived
from benchmill.tasks.training import run, trial
from benchmill.tasks.training.own import unwrapped
from tests.support import job_for, workload
from tests.tasks import tiny_language as tiny
from tests.tasks.test_own_step import loss_after

TEXTS = tiny.texts()
LINEAR = tiny.LAYERS * tiny.WIDTH * (4 * tiny.WIDTH + 3 * tiny.INNER)
HEAD = tiny.WIDTH * len(tiny.WORDS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("language")


@pytest.fixture(scope="module")
def training(folder):
    saved = {}

    def load(rows=tuple({"text": text} for text in TEXTS), kind="llama", **keys):
        if kind not in saved:
            saved[kind] = tiny.save_model(folder / kind, kind)
        file = rows and tiny.write_rows(folder / "rows.jsonl", rows)
        keys = {"model": "tiny", "batch_size": 8, "data_file": file} | keys
        return workload(folder, task="training", models=saved[kind], **keys)

    return load


def mean_over_tokens(model, pairs):
    """Each text runs alone and unpadded, through transformers' own loss."""
    counts = [int((labels[:, 1:] != -100).sum()) for _, labels in pairs]
    losses = [model(input_ids=ids, labels=labels).loss for ids, labels in pairs]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"batch_size": 2, "optimizer_batch_size": 8},
        {"batch_size": 2, "optimizer_batch_size": 8, "group_by_length": True},
        {"activation_checkpointing": True},
    ],
)
def test_the_loss_is_the_mean_over_all_tokens_of_the_update(training, keys):
    task = training(**keys)
    plain = copy.deepcopy(unwrapped(training().module))
    expected = mean_over_tokens(plain, [(tiny.ids(text),) * 2 for text in TEXTS])
    expected.backward()
    assert loss_after(task, 1) == pytest.approx(expected.item(), rel=1e-5)
    for ours, theirs in zip(task.module.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-6)
    assert task.work["token_throughput"] == sum(len(text.split()) for text in TEXTS)


@pytest.mark.parametrize("grouped", [False, True])
def test_flops_are_those_of_the_padded_batches(training, grouped):
    task = training(batch_size=4, optimizer_batch_size=8, group_by_length=grouped)
    lengths = []
    task.step.model.model.embed_tokens.register_forward_pre_hook(
        lambda _, inputs: lengths.append(inputs[0].shape[1])
    )
    loss_after(task, 1)
    if grouped:
        assert lengths == sorted((len(text.split()) for text in TEXTS), reverse=True)[::4]
    flops = sum(4 * n * (6 * (LINEAR + HEAD) + 12 * tiny.LAYERS * tiny.WIDTH * n) for n in lengths)
    assert task.work["flops"] == pytest.approx(flops, rel=1e-3)


def test_timing_starts_at_the_same_texts_and_the_peak_sees_the_longest(training):
    task, seen = training(batch_size=1), []
    task.step.model.model.embed_tokens.register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].tolist())
    )
    for call in (task.call, task.call, task.begin, task.call, task.heaviest_call):
        call()
    assert seen[0] == seen[2] != seen[1]
    assert seen[3] == tiny.ids(max(TEXTS, key=lambda text: len(text.split()))).tolist()


def test_checkpointed_blocks_are_compiled_with_the_rest(training, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    losses = [
        loss_after(training(None, seq_len=8, activation_checkpointing=True, compile=on), 2 - on)
        for on in (False, True)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_only_the_replies_of_a_chat_are_predicted(training):
    turns = [("user", "w1 w2"), ("assistant", "w3 w4"), ("user", "w5"), ("assistant", "w6")]
    chat = {"messages": [{"role": role, "content": text} for role, text in turns]}
    unanswered = {"messages": chat["messages"][:1]}
    task = training([chat, unanswered, chat], batch_size=2)
    ids = tiny.ids(" ".join(f"<{role}> {text} <end>" for role, text in turns))
    labels = torch.full_like(ids, -100)
    labels[0, [5, 6, 7, 12, 13]] = ids[0, [5, 6, 7, 12, 13]]
    expected = mean_over_tokens(unwrapped(task.module), [(ids, labels)]).item()
    assert loss_after(task, 1) == pytest.approx(expected, rel=1e-5)
    assert task.describe().notes[0].startswith("1 of 3 rows have nothing to predict")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_lora_trains_only_its_adapters_and_costs_fewer_flops(training, kind):
    task = training(None, kind, lora_rank=2, seq_len=8, lr=0.01, activation_checkpointing=True)
    before = copy.deepcopy(task.module.state_dict())
    assert task.inspect().metrics["gradient_error"] < 1e-5
    loss_after(task, 1)
    changed = {name for name, x in task.module.state_dict().items() if not x.equal(before[name])}
    assert changed == {name for name in before if "lora_" in name}
    if kind == "llama":
        adapters = 2 * tiny.LAYERS * (8 * tiny.WIDTH + 3 * (tiny.WIDTH + tiny.INNER))
        # Nothing before the first block is trained, so its three projections pass no gradient on.
        first = 3 * tiny.WIDTH * (tiny.WIDTH + 2)
        token = 4 * (LINEAR + HEAD) + 6 * adapters - 2 * first + 12 * tiny.LAYERS * tiny.WIDTH * 8
        assert task.work["flops"] == pytest.approx(64 * token, rel=1e-3)


@pytest.mark.parametrize(("kind", "fp8_format"), [("llama", "hybrid"), ("gpt2", "e4m3")])
def test_fp8_on_a_cpu_rounds_as_a_gpu_would_and_is_flagged(training, kind, fp8_format):
    task = training(None, kind, precision="fp8", fp8_format=fp8_format, seq_len=8)
    found = task.inspect()
    assert "emulated" in found.flags and 0.03 < found.metrics["gradient_error"] < 0.5
    layers = [x for x in task.module.modules() if type(x).__name__ == "Float8Linear"]
    gradients = {str(x.config.cast_config_grad_output.target_dtype) for x in layers}
    assert gradients == {"torch.float8_e5m2" if fp8_format == "hybrid" else "torch.float8_e4m3fn"}
    weights = sum(x.weight.numel() for x in layers)
    share = weights / (weights + HEAD + 2 * tiny.LAYERS * tiny.WIDTH * 8)
    assert found.metrics["fp8_share"] == pytest.approx(share, rel=1e-3)


def test_a_classifier_is_trained_on_its_labelled_texts(training):
    rows = [{"text": text, "label": number % 2} for number, text in enumerate(TEXTS)]
    task = training(rows, "bert", batch_size=4, optimizer_batch_size=8, group_by_length=True)
    model = unwrapped(task.module)
    losses = [model(tiny.ids(x["text"]), labels=torch.tensor([x["label"]])).loss for x in rows]
    assert loss_after(task, 1) == pytest.approx(sum(losses).item() / 8, rel=1e-5)
    assert task.work["flops"] > 0


def test_arrays_are_trained_on_with_their_labels(tmp_path):
    draw = np.random.default_rng(0)
    images, labels = draw.normal(size=(4, 1, 28, 28)).astype(np.float32), np.arange(4)
    np.savez(tmp_path / "images.npz", images=images, label=labels)
    keys = {"model": "fashion-mlp", "data_file": "images.npz", "batch_size": 4}
    task = workload(tmp_path, task="training", **keys)
    scores = task.module(torch.from_numpy(images))
    expected = torch.nn.functional.cross_entropy(scores, torch.from_numpy(labels)).item()
    assert loss_after(task, 1) == pytest.approx(expected, rel=1e-5)


def test_a_built_in_shape_is_checked_and_validated(tmp_path):
    keys = {"model": "qwen2.5-0.5b", "epochs": 1, "precision": "amp-bf16", "smoke": True}
    task = workload(tmp_path, task="training", **keys)
    assert task.module.lm_head.weight is task.module.model.embed_tokens.weight
    assert 0 < task.inspect().metrics["gradient_error"] < 0.1
    task.validation.start()
    task.validation.call()
    assert task.validation.metrics()["val_loss"] == pytest.approx(np.log(2048), rel=0.05)


def test_torchtitans_speed_gives_its_mfu(tmp_path):
    keys = {"model": "llama3.1-8b", "seq_len": 8192, "batch_size": 1}
    job = job_for(tmp_path, task="training", **keys)[1]
    run.prepare(job)
    per_token = trial.read(job).flops_at(8192).total / 8192
    assert per_token == pytest.approx(57.9e9, rel=1e-3)

    def mfu(precision, **metrics):
        columns = {"benchmark": "b", "target": "t", "task": "training", "status": "ok"}
        columns |= {"model": keys["model"], "precision": precision, "ranks": 2}
        columns |= {"device": "cuda:0;cuda:1", "device_name": "NVIDIA H100 80GB HBM3"}
        metrics["flops"] = 2 * 6667 * per_token / 1e12
        rows = [Row(**columns, metric=name, value=value) for name, value in metrics.items()]
        return next(row.value for row in with_derived(rows) if row.metric == "mfu")

    assert mfu("amp-bf16") == pytest.approx(0.39, abs=5e-4)
    assert mfu("fp8", fp8_share=0.5) == pytest.approx(0.39 * 0.75, abs=5e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"batch_size": 9}, "has 8 samples to train on, and one update takes 9"),
        ({"rows": [{"text": "w1"}]}, "nothing to predict"),
    ],
)
def test_too_little_text_is_named(training, keys, message):
    with pytest.raises(TargetError, match=message):
        training(**keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data_file": "gone.jsonl"}, "there is no file"),
        ({"data_file": "rows.jsonl"}, "only a shape, and has no tokenizer"),
        ({"data_file": "rows.jsonl", "model": "resnet18"}, "has no tokenizer"),
        ({"seq_len": 8192}, "at most 4096 tokens"),
        ({"group_by_length": True}, "for a `data_file` of text"),
        ({"ranks": 2, "sharding": "fsdp", "memory_format": "channels_last"}, "FSDP cannot"),
    ],
)
def test_a_mistake_in_the_config_stops_the_plan(tmp_path, keys, message):
    tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "a b"}])
    with pytest.raises(ConfigError, match=message):
        job_for(tmp_path, task="training", **{"model": "llama2-7b"} | keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"lora_rank": 2}, "blocks with linear layers"), ({"precision": "fp8"}, "multiples of 16")],
)
def test_a_model_with_no_layer_to_change_is_refused(tmp_path, keys, message):
    with pytest.raises(TargetError, match=message):
        workload(tmp_path, task="training", model="lstm", smoke=True, hidden_size=8, **keys)
