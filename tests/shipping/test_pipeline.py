"""A package's `load_pipeline`: its answers, its batches, its queue and its bad input."""

import gc
import io
import queue
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from benchmill.data.encoder import Encoder
from benchmill.runtimes.pipeline import Pipeline
from tests.models.test_recipes import IMAGES, TEXTS, WORDS
from tests.shipping.test_encode import IMAGE_GRAPH, built, save_graph, shipped, text_model
from tests.support import ROOT

BATCHED = {"scenario": "offline", "batch_size": 4, "streams": 2, "threads": 2}


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """The package's pipeline, and its graph's answer from the tokenizer's own results."""
    tokenizer, models = text_model(folder := tmp_path_factory.mktemp("texts"))
    _, module = shipped(built(folder, models, data_file="pairs.csv", **BATCHED), folder)

    def expected(sample):
        parts = [sample] if isinstance(sample, str) else sample
        row = tokenizer(*parts, truncation=True, return_token_type_ids=True)
        count = len(row["input_ids"])
        return [2 * (sum(row["input_ids"]) + sum(row["token_type_ids"]) + sum(range(count)))]

    with module["load_pipeline"]() as pipeline:
        yield pipeline, expected


def test_texts_and_pairs_are_answered_in_order_and_long_ones_are_cut(texts):
    pipeline, expected = texts
    samples = [*TEXTS, "", "w3 " * 5000, (TEXTS[0], TEXTS[1]), [TEXTS[2], TEXTS[0]]] * 600
    assert (
        pipeline(iter(samples))["y"].tolist()
        == list(map(expected, samples[: len(samples) // 600])) * 600
    )
    assert pipeline([])["y"].shape == (0, 1)
    with pytest.raises(ValueError, match="takes a list of samples"):
        pipeline("one text")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (None, "must be a text or a pair, not NoneType"),
        (b"w1", "must be a text or a pair, not bytes"),
        ("w1 \ud800", "surrogates not allowed"),
        pytest.param("w" * 1_000_001, "over 1,000,000 characters", id="huge"),
    ],
)
def test_a_bad_text_fails_alone_and_a_list_names_its_place(texts, bad, cause):
    pipeline, expected = texts
    futures = [pipeline.submit(sample) for sample in ("w1", bad, "w2 w3")]
    with pytest.raises(ValueError, match=cause):
        futures.pop(1).result()
    assert [x.result()["y"].tolist() for x in futures] == [expected("w1"), expected("w2 w3")]
    with pytest.raises(ValueError, match=f"sample 2: .*{cause}"):
        pipeline(["w1", "w2", bad])


def test_32_threads_each_get_their_own_replies_and_nothing_is_kept(texts):
    pipeline, expected = texts
    random = np.random.default_rng(0)
    samples = [" ".join(random.choice(WORDS, random.integers(1, 10))) for _ in range(64)]
    answers = list(map(expected, samples))

    def client(number):
        own = [(number + step) % len(samples) for step in range(40)]
        return all(pipeline.submit(samples[n]).result()["y"].tolist() == answers[n] for n in own)

    held = []
    tracemalloc.start()
    for _ in range(2):
        with ThreadPoolExecutor(32) as clients:
            assert all(clients.map(client, range(32)))
        assert client(0)  # A stream holds its last batch, which is now of one request.
        del clients  # How many threads it started is chance.
        sys._clear_type_cache()  # Python keeps up to 4,096 names that ONNX Runtime looked up.
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 32 * 40 * 24  # Less than one float for each request.


def test_tritons_config_has_the_measured_batches_and_streams(tmp_path):
    save_graph(
        tmp_path,
        "g (float[n, 3, w] x) => (float[n] y) { y = ReduceMax<axes = [1, 2], keepdims = 0>(x) }",
    )
    keys = {"scenario": "server", "boundary": "raw", "max_latency": 9, "max_delay": 1.5}
    models = {"m": {"onnx": "model.onnx", "dims": {"w": 5}}}
    shipped(built(tmp_path, models, **BATCHED | keys), tmp_path)
    config = " ".join((tmp_path / "package/config.pbtxt").read_text().split())
    for part in (
        'backend: "onnxruntime"',
        "max_batch_size: 4",
        'input { name: "x" data_type: TYPE_FP32 dims: [3, -1] }',
        'output { name: "y" data_type: TYPE_FP32 dims: [1] reshape { } }',
        "instance_group { count: 2 kind: KIND_CPU }",
        'key: "intra_op_thread_count" value { string_value: "1" }',
        "max_queue_delay_microseconds: 1500",
    ):
        assert part in config


def test_images_come_as_files_bytes_or_arrays_and_a_corrupt_one_fails_alone(tmp_path):
    save_graph(tmp_path, IMAGE_GRAPH)
    (tmp_path / "images").mkdir()
    files = [tmp_path / f"images/{number}.jpg" for number in range(len(IMAGES))]
    for file, image in zip(files, IMAGES, strict=True):
        image.save(file)
    models = {"m": {"onnx": "model.onnx", "preprocess": {}}}
    _, module = shipped(built(tmp_path, models, data_dir="images", **BATCHED), tmp_path)
    expected = module["load"]()(**module["encode"](files))["y"]
    whole = files[1].read_bytes()
    given = [
        files[0],
        whole,
        Image.open(io.BytesIO(files[2].read_bytes())),
        np.array(Image.open(files[3])),
    ]
    with module["load_pipeline"]() as pipeline:
        np.testing.assert_allclose(pipeline(given)["y"], expected, rtol=1e-6)
        futures = [pipeline.submit(x) for x in (whole[:-200], tmp_path / "absent.jpg", 7, whole)]
        np.testing.assert_allclose(futures.pop().result()["y"], expected[1], rtol=1e-6)
        for future in futures:
            with pytest.raises(ValueError, match="is not a readable image"):
                future.result()


class Doubler:
    """A pipeline of arrays, whose model notes its batches and refuses a negative number."""

    def __init__(self, max_queue=100, threads=1, **plan):
        self.batches, self.free = [], threading.Event()
        self.free.set()
        tensor = {"dtype": "float32", "shape": ["batch", "n"], "measured_shape": [4, 2]}
        manifest = {
            "inputs": [tensor | {"name": "x"}],
            "outputs": [tensor | {"name": "y"}],
            "settings": {"threads": threads}
            | dict.fromkeys(("specialised", "cuda_graph", "compile"), False),
            "device": {"kind": "cpu"},
            "pipeline": {"batch_size": 4, "streams": 1, "max_delay": 0, "full_batches": False}
            | {"buckets": [], "per_token": {"inputs": [], "outputs": []}, **plan},
        }
        encoder = Encoder(manifest["inputs"], None, None)
        self.pipeline = Pipeline(manifest, lambda *_: self._run, encoder, max_queue)

    def _run(self, feed):
        self.batches.append(feed["x"].shape)
        assert self.free.wait(60)
        if (feed["x"] < 0).any():
            raise RuntimeError("negative")
        return [2 * feed["x"]]


def test_a_full_queue_refuses_at_once_and_then_recovers():
    model = Doubler(max_queue=10)
    model.free.clear()
    with model.pipeline as pipeline:
        futures = [pipeline.submit([number, 0]) for number in range(10)]
        for _ in range(1000):
            with pytest.raises(queue.Full):
                pipeline.submit([0, 0])
        assert futures.pop().cancel()
        model.free.set()
        assert [x.result()["y"][0] for x in futures] == list(range(0, 18, 2))
        assert all(x.result() for x in [pipeline.submit([0, 0]) for _ in range(10)])
    with pytest.raises(RuntimeError, match="closed"):
        pipeline.submit([0, 0])


def test_a_request_waits_for_a_full_batch_but_only_for_the_delay():
    model = Doubler(max_delay=600_000)
    with model.pipeline as pipeline:
        futures = [pipeline.submit({"x": [number, 0]}) for number in range(5)]
        assert futures[3].result(60)["y"][0] == 6 and not futures[4].done()
    assert futures[4].result(0)["y"][0] == 8 and model.batches == [(4, 2), (1, 2)]
    with Doubler(max_delay=50).pipeline as pipeline:
        start = time.monotonic()
        pipeline.submit([1, 1]).result(60)
        assert time.monotonic() - start >= 0.05


def test_arrays_run_in_few_sizes_of_batch():
    model = Doubler(batch_size=12)
    with model.pipeline as pipeline:
        assert pipeline(np.ones((23, 2)))["y"].shape == (23, 2)
    assert [rows for rows, _ in model.batches] == [12, 8, 2, 1]


def test_a_fork_is_refused_where_it_would_wait_for_ever(monkeypatch):
    with Doubler().pipeline as pipeline, monkeypatch.context() as patch:
        patch.setattr("os.getpid", lambda: 0)
        with pytest.raises(RuntimeError, match="load it after the fork"):
            pipeline.submit([0, 0])


EXITING = """
import atexit, threading
from tests.shipping.test_pipeline import Doubler
from tests.support import wait_until

@atexit.register
def after_the_pipelines_own():
    print(any(x.is_alive() for x in model.pipeline._streams), all(x.done() for x in futures))

def outlive_the_main_thread():
    threading.main_thread().join()
    print(model.pipeline([[number, 0] for number in range(4)])["y"][:, 0].tolist())
    model.free.clear()
    futures.extend(model.pipeline.submit([number, 0]) for number in range(20))
    wait_until(lambda: len(model.batches) == 2)
    futures[-1].add_done_callback(lambda _: model.free.set())

model, futures = Doubler(threads=2), []
threading.Thread(target=outlive_the_main_thread).start()
"""


def test_it_serves_until_python_exits_and_then_leaves_no_stream_in_its_runtime():
    """A thread that returns from native code into an ended Python aborts the process."""
    command = [sys.executable, "-c", EXITING]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, timeout=120)
    assert printed.splitlines() == ["[0.0, 2.0, 4.0, 6.0]", "False True"]


def test_a_request_that_breaks_the_model_fails_alone():
    with Doubler(max_delay=600_000).pipeline as pipeline:
        futures = [pipeline.submit([number, 0]) for number in (1, -1, 2, 3)]
        with pytest.raises(RuntimeError, match="negative"):
            futures.pop(1).result(60)
        assert [x.result(60)["y"][0] for x in futures] == [2, 4, 6]


def test_only_arrays_of_one_shape_share_a_batch_and_a_fixed_batch_is_filled_up():
    model = Doubler(full_batches=True)
    with model.pipeline as pipeline:
        assert pipeline([[1], [2, 3], [4]])["y"].tolist() == [[2, 0], [4, 6], [8, 0]]
        with pytest.raises(ValueError, match=r"sample 0: x has the shape \[1, 1\]"):
            pipeline([[[1]]])
    assert model.batches == [(4, 1), (4, 2)]
