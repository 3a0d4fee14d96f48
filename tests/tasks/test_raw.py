"""`boundary: raw`: the pipeline is what is timed, on samples that stand for the user's own."""

import csv
from itertools import combinations

import numpy as np
import pytest
import torch
import transformers

from benchmill.data.encoder import Encoder
from benchmill.machine.device import Cpu
from benchmill.models.buckets import least_padding
from benchmill.results.samples import read_samples
from benchmill.results.status import Invalid, TargetError
from benchmill.tasks.inference import raw
from benchmill.tasks.inference.traffic import representatives
from tests.doubles import tensorrt
from tests.doubles.tensorrt_target import Device, Target, fake_cuda
from tests.shipping.test_encode import TARGET, save_graph, text_model
from tests.support import build_for, figures, job_for, measure

WORDS = [f"w{number}" for number in range(40)]
LENGTHS = np.random.default_rng(0).lognormal(3, 0.6, 3000).astype(int) + 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tagger, which has an output for each token, and texts of 3 to 42 tokens."""
    folder, random = tmp_path_factory.mktemp("raw"), np.random.default_rng(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(vocabulary)})
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=45, num_hidden_layers=1, num_labels=6, **sizes)
    for part in (tokenizer, transformers.BertForTokenClassification(config)):
        part.save_pretrained(folder / "bert")
    rows = [[" ".join(random.choice(WORDS, 1 + number % 40))] for number in range(60)]
    with (folder / "texts.csv").open("w") as file:
        csv.writer(file).writerows([["text"], *rows])
    return folder


def keys_for(folder, **keys):
    data = {"data_file": str(folder / "texts.csv"), "calibration_samples": 2}
    return {"model": "m", "models": {"m": {"hf": str(folder / "bert")}}, **data, **keys}


def loaded(folder, threads=1, **keys):
    plan, job = job_for(folder, **keys)
    build_for(plan, job)
    raw.prepare(job)
    return raw.load(job, Cpu(), threads)


@pytest.fixture
def shapes(monkeypatch):
    """The shape of the token ids in each call."""
    seen, collate = [], Encoder.collate

    def noting(self, samples, length):
        seen.append((len(samples), length))
        return collate(self, samples, length)

    monkeypatch.setattr(Encoder, "collate", noting)
    return seen


def one_pass(task, shapes):
    shapes.clear()
    calls = task.streams_loop.run(1)
    assert len(calls.latency_ns) == len(shapes)
    return list(shapes)


def test_each_text_is_timed_at_its_own_length_unless_seq_len_fixes_one(folder, shapes):
    task = loaded(folder, **keys_for(folder))
    assert one_pass(task, shapes) == [(1, len(text.split()) + 2) for text in task.samples]
    assert task.work == {"latency_mean": 1, "throughput": len(task.samples)}
    assert task.check()["preprocess_time"] > 0
    assert set(one_pass(loaded(folder, **keys_for(folder, seq_len=48)), shapes)) == {(1, 48)}


@pytest.mark.parametrize("runtime", ["pytorch", "onnxruntime", "openvino"])
def test_all_runtimes_and_batch_sizes_get_the_same_texts_with_little_padding(
    folder, shapes, runtime
):
    plain = loaded(folder, **keys_for(folder, scenario="offline", batch_size=1))
    keys = keys_for(folder, scenario="offline", batch_size=4, streams=2, runtime=runtime)
    task = loaded(folder, 2, **keys)
    assert task.samples == plain.samples
    calls, tokens = one_pass(task, shapes), sum(len(x.split()) + 2 for x in task.samples)
    assert sum(rows for rows, _ in calls) == task.work["throughput"] == len(task.samples)
    assert sum(rows * length for rows, length in calls) < 1.2 * tokens  # Unsorted, it is 1.6.
    assert ({rows * length % 16 for rows, length in calls} == {0}) == (runtime != "onnxruntime")
    task.check()
    found = task.inspect()
    assert found.metrics["output_error"] < 1e-5
    assert (found.evidence["streams"], found.evidence["threads"]) == (2, 1)


def test_the_heaviest_call_fills_each_stream_with_the_longest_text(folder, shapes):
    keys = {"scenario": "server", "max_latency": 1000, "runtime": "onnxruntime"}
    task = loaded(folder, 2, **keys_for(folder, batch_size=4, streams=2, **keys))
    task.check()
    task.begin()
    shapes.clear()
    task.heaviest_call()
    assert shapes == [(4, 42)] * 2
    assert task.check()["preprocess_time"] == 0


def test_a_servers_peak_memory_includes_what_it_kept_during_the_trials(tmp_path):
    (tmp_path / "net.py").write_text(
        "import sys, torch\n"
        "kept = []\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        if not kept and any(map(in_trial, sys._current_frames().values())):\n"
        "            kept.append(torch.ones(2**25))\n"
        "        return super().forward(x)\n"
        "def in_trial(frame):\n"
        "    return frame and (frame.f_code.co_name == 'holds' or in_trial(frame.f_back))\n"
        "def build(batch):\n"
        "    return Net(8, 8), (torch.randn(batch, 8),)\n"
    )
    keys = {"scenario": "server", "max_latency": 60_000, "batch_size": 2, "boundary": "raw"}
    models, effort = {"m": {"factory": "net.py:build"}}, {"repeats": 1, "steps": 20, "budget": 0.2}
    _, rows = measure(tmp_path, models=models, model="m", defaults=effort, **keys)
    assert figures(rows)["peak_memory"] >= 128


def test_a_reply_that_goes_to_another_request_is_invalid(folder, monkeypatch):
    task = loaded(folder, **keys_for(folder, scenario="offline", batch_size=4, seq_len=48))
    task.check()
    replies = Encoder.replies

    def rolled(self, outputs, *rest):
        return replies(self, {name: np.roll(x, 1, 0) for name, x in outputs.items()}, *rest)

    monkeypatch.setattr(Encoder, "replies", rolled)
    task.streams_loop.run(1)
    with pytest.raises(Invalid, match=r"alone|another one"):
        task.check()


def test_a_model_that_sees_its_padding_keeps_it_and_says_so(tmp_path, shapes):
    _, models = text_model(tmp_path, counted="input_ids")
    task = loaded(tmp_path, models=models, data_file="pairs.csv", **TARGET)
    assert set(one_pass(task, shapes)) == {(1, 16)}
    assert "every text is padded to 16 tokens" in " ".join(task.inspect().notes)


def test_a_model_with_no_row_for_each_sample_is_timed_from_arrays_and_says_so(tmp_path):
    save_graph(tmp_path, "g (float[batch, 3] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }")
    keys = {"models": {"m": {"onnx": "model.onnx"}}, "model": "m", "boundary": "raw"}
    found = loaded(tmp_path, **keys).inspect()
    assert found.applied["boundary"] == "host"
    assert "the first axis of y is not the batch" in " ".join(found.notes)
    with pytest.raises(TargetError, match="its requests cannot be batched"):
        loaded(tmp_path, scenario="server", max_latency=9, batch_size=2, **keys)


def test_tensorrt_runs_a_profile_and_a_graph_for_each_bucket(
    folder, shapes, monkeypatch, tmp_path_factory
):
    trt = tensorrt.install(monkeypatch, max(tensorrt.VERSIONS))
    job = Target(tmp_path_factory, **keys_for(folder, buckets=3, cuda_graph=True)).build().job
    fake_cuda(monkeypatch)
    job = job.model_copy(update={"software": {"tensorrt": trt.__version__}})
    job.scratch.mkdir(parents=True, exist_ok=True)
    raw.prepare(job)
    task = raw.load(job, Device(trt.state), 1)
    trt.state.launches.clear()
    buckets = least_padding(np.arange(60) % 40 + 3, 48, 3)
    assert set(one_pass(task, shapes)) == {(3, length) for length in buckets}
    assert len(buckets) == 3 and trt.state.launches == []
    assert task.inspect().metrics["output_error"] < 1e-5


@pytest.mark.parametrize("count", [1, 2, 4])
def test_no_other_buckets_need_less_padding(count):
    lengths = LENGTHS.clip(max=100)

    def tokens(buckets):
        return np.array(buckets)[np.searchsorted(buckets, lengths)].sum()

    least = min(tokens([*some, 100]) for some in combinations(range(8, 100, 8), count - 1))
    assert tokens(least_padding(lengths, 100, count)) == least


@pytest.mark.parametrize(("count", "within"), [(8, 0.08), (32, 0.02), (256, 0.02)])
def test_the_timed_texts_have_the_mean_and_the_tail_of_all(count, within):
    chosen = representatives(LENGTHS, count)
    assert len(set(chosen)) == count
    assert LENGTHS[chosen].mean() == pytest.approx(LENGTHS.mean(), rel=within)
    assert LENGTHS[chosen].max() >= np.percentile(LENGTHS, 99) - 1


def test_the_server_scenario_finds_the_rate_of_a_pipeline(folder):
    keys = keys_for(folder, scenario="server", max_latency=1000, batch_size=4, max_delay=20)
    effort = {"repeats": 1, "steps": 100, "budget": 0.2}
    job, rows = measure(folder, defaults=effort, **keys)
    (repeat,) = read_samples(job.folder).devices[0].repeats
    found = figures(rows)
    assert found["throughput"] == pytest.approx(max(x.rate for x in repeat.whole.trials if x.held))
    assert repeat.whole.series["calls"].count >= 100 and found["preprocess_time"] > 0
