"""`plan --fit`, against the allocator's own records and against closed forms."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchvision
from torch.nn import functional

from benchmarks.allocations import peak_bytes
from benchmill.config import ConfigError
from benchmill.deploy.fit import parse_size
from benchmill.report.fit import Fit
from benchmill.results.memory import MEMORY_FILE, Capacity, MemoryPrediction
from benchmill.tasks.training import memory
from benchmill.tasks.training.memory_gpu import FP32_ON_GPU, gpu_kernels
from benchmill.tasks.training.memory_ledger import Ledger
from benchmill.tasks.training.memory_search import largest_batch
from tests.analysis.made import command, records
from tests.support import job_for, shared_imports, write_config
from tests.tasks import tiny_language

OWN = Path(__file__).with_name("own_step.py")
MIB, GIB = 2**20, 2**30


def predicted(folder, limit=1, **keys):
    _, job = job_for(folder, task="training", **keys)
    job = job.model_copy(update={"stored": job.model.model_copy(update={"weightless": True})})
    try:
        memory.predict(job, str(limit))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return MemoryPrediction.model_validate_json((job.folder / MEMORY_FILE).read_bytes())


def test_the_peak_is_that_of_a_plain_loop(tmp_path):
    def build():
        net = torchvision.models.squeezenet1_1().to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(net.parameters(), 1e-5, 0.9)
        batches = [torch.randn(8, 3, 96, 96) for _ in range(4)]

        def update():
            optimizer.zero_grad()
            functional.cross_entropy(net(batches[0]), torch.arange(8)).backward()
            optimizer.step()

        return update

    found = predicted(tmp_path, model="squeezenet1_1", batch_size=8, image_size=96)
    assert found.total == pytest.approx(peak_bytes(build), rel=0.1)
    assert found.parts["activations"] > found.total / 2
    assert found.parts["weights"] == found.parts["optimizer"] == 4 * 1_235_496
    assert found.largest_batch == 0


def test_fsdp_divides_the_state_of_llama_by_its_ranks(tmp_path):
    keys = {"precision": "amp-bf16", "sharding": "fsdp", "ranks": 8, "nodes": 2, "seq_len": 2048}
    found = predicted(tmp_path, model="llama3.2-1b", batch_size=1, device="cuda", **keys)
    share = 4 * 1_235_814_400 / 16
    assert found.parts["weights"] == pytest.approx(share, rel=1e-3)
    assert found.parts["optimizer"] == pytest.approx(2 * share, rel=1e-3)
    assert found.parts["communication"] == pytest.approx(2 * 128_256 * 2048, rel=1e-3)
    kept = 16 * (20 * 2048 + 4 * 512 + 8 * 8192) + 8 * 2048 + 12 * 128_256
    assert found.parts["activations"] == pytest.approx(2048 * kept, rel=0.02)


def own_step(folder, factory, data, **keys):
    models = {"net": {"factory": f"{OWN}:{factory}"}}
    return predicted(folder, models=models, model="net", data=f"{OWN}:{data}", **keys)


def test_a_loader_is_predicted_for_its_largest_batch(tmp_path):
    keys = {"loss": f"{OWN}:dice", "batch_size": 4}
    small, large = (own_step(tmp_path, "segmenter", x, **keys) for x in ("in_order", "growing"))
    assert large.parts["activations"] == pytest.approx(2 * small.parts["activations"], rel=0.02)
    assert (small.notes, len(large.notes)) == ([], 1)


def test_the_largest_batch_may_hold_more_than_the_loader_has(tmp_path):
    keys = {"loss": f"{OWN}:dice", "limit": 10 * MIB}
    four, eight = (own_step(tmp_path, "segmenter", "masks", batch_size=x, **keys) for x in (4, 8))
    each = (eight.total - four.total) / 4
    assert four.largest_batch == eight.largest_batch == 4 + (10 * MIB - four.total) // each


def test_a_detector_which_reads_values_is_predicted(tmp_path):
    found = own_step(tmp_path, "ssdlite", "boxes", batch_size=2, limit=40 * MIB)
    assert found.notes == []
    assert 2 < found.largest_batch < 10


def test_texts_are_predicted_for_the_longest(tmp_path):
    keys = {"models": tiny_language.save_model(tmp_path / "m"), "model": "tiny", "batch_size": 2}
    rows = [{"text": "w1 w2"}] * 40 + [{"text": "w1 " * 60}]
    file = tiny_language.write_rows(tmp_path / "rows.jsonl", rows)
    real = predicted(tmp_path, data_file=file, **keys).total
    assert real == pytest.approx(predicted(tmp_path, seq_len=60, **keys).total, rel=0.02)


def kept_bytes(call, *shape):
    with gpu_kernels(), (ledger := Ledger()).recording():
        given = torch.randn(shape, requires_grad=True)
        output = call(given)
        ledger.assign((given, output), None)
        ledger.start()
        return sum(ledger.peak().values())


def test_a_gpu_keeps_no_attention_scores_and_a_byte_for_dropout():
    attention = functional.scaled_dot_product_attention
    assert kept_bytes(lambda x: attention(x, x, x, dropout_p=0.1), 1, 8, 4096, 64) == 8 * 4096 * 4
    assert kept_bytes(functional.dropout, 1024, 1024) == 1024 * 1024


def test_autocast_widens_what_it_does_on_a_gpu():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    listed = re.findall(r"_\((\w+)(?:, (\w+))?\)", header.partition("AT_FORALL_FP32(_)")[2])
    assert set(FP32_ON_GPU) <= {".".join(filter(None, names)) for names in listed}
    half = torch.ones(4, 4, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        with gpu_kernels():
            assert functional.layer_norm(half, [4]).dtype == half.softmax(1).dtype == torch.float32
        assert half.softmax(1).dtype == torch.bfloat16


@pytest.mark.parametrize("start", [1, 7, 4096])
@pytest.mark.parametrize("limit", [10, 1000, 5000, 123_456])
@pytest.mark.parametrize(
    "peak", [lambda x: 900 + 37 * x, lambda x: max(4000, 50 + 9 * x), lambda x: 100 + x * x]
)
def test_the_search_ends_at_the_largest_batch(peak, limit, start):
    tried = []
    found = largest_batch(lambda x: tried.append(x) or peak(x), start, limit)
    assert found == max((x for x in range(1, 20_000) if peak(x) <= limit), default=0)
    assert len(tried) == len(set(tried)) < 24


def test_the_margin():
    assert Capacity(12 * GIB, "cuda", 1).for_tensors == pytest.approx(10 * GIB)
    assert Capacity(13 * GIB, "cuda", 8).for_tensors == pytest.approx(10 * GIB)
    assert Capacity(GIB // 2, "cuda", 1).for_tensors == 0


def test_a_compiled_step_is_not_refused_for_its_eager_activations():
    def fits(weights, activations, compiled):
        parts = {"weights": weights * GIB, "activations": activations * GIB}
        found = MemoryPrediction(parts=parts, upper_bound=compiled)
        return Fit(None, Capacity(12 * GIB, "cuda", 1), found).fits

    assert [fits(4, 4, True), fits(4, 8, True), fits(11, 1, True)] == [True, None, False]
    assert fits(4, 8, False) is False


def test_sizes():
    assert {parse_size(x) for x in ("24GiB", "24G", "24 gib", "24576MiB")} == {24 * GIB}
    assert (parse_size("1.5GiB"), parse_size("24GB")) == (1.5 * GIB, 24e9)
    for bad in ("24", "", "-1GiB", "lots", "24GiB;", "1e400G", "9PiB", "24Gbit"):
        with pytest.raises(ConfigError, match="such as 24GiB"):
            parse_size(bad)


def test_the_command_needs_no_weights_and_leaves_no_files(tmp_path):
    training = {"task": "training", "model": "net", "batch_size": [8, 4096], "ranks": 2}
    benchmarks = {"t": training, "i": {"task": "inference", "model": "nets:mlp"}}
    (tmp_path / "net.pt").write_text("never read")
    models = {"net": {"torchvision": "alexnet", "weights": str(tmp_path / "net.pt")}}
    config = write_config(tmp_path, benchmarks, "cuda", models)
    with shared_imports():
        result = command("plan", config, "--fit", "8GiB", "--csv")
    other, small, large = records(result)
    assert result.exit_code == 0
    assert (small["fits"], large["fits"], other["fits"]) == ("true", "false", "")
    assert 8 < int(small["largest_batch"]) == int(large["largest_batch"]) < 4096
    # DDP's buckets are one more copy of the gradients.
    for part in ("weights", "communication"):
        assert float(small[f"{part}_memory"]) == pytest.approx(4 * 61_100_840 / MIB, rel=1e-3)
    assert "inference is not predicted" in other["reason"]
    assert "1 GiB for NCCL" in result.stderr
    assert not (tmp_path / "results").exists()
