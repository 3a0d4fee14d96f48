"""Wrong bits, and the errors that the monitor sees, from the samples to `fleet`'s findings."""

import itertools

import pytest
import torch

from benchmill.accept.fleet import inspect
from benchmill.machine import monitor, nvml
from benchmill.machine.gpus import Gpu
from benchmill.results.samples import MONITOR_FILE, Reading, read_monitor
from benchmill.runner.barrier import Barrier
from benchmill.runner.repeat import repeat
from benchmill.table.measurements import group
from benchmill.tasks.device_memory import run as device_memory
from tests.analysis.made import ended
from tests.doubles.nvml import Card, Nvml
from tests.hardware.support import failures, rows_from, run_once, values
from tests.support import QUICK, job_for

BURN_IN = {"task": "matmul", "size": 32, "duration": 0.05, "defaults": QUICK}


def gpu(n):
    named = {"uuid": f"GPU-{n}", "serial": f"165{n}", "pci_address": f"0000:0{n}:00.0"}
    return Gpu(index=n, name="H100", capability=(9, 0), memory_mib=1, **named)


def flip_low_bit(monkeypatch, name, when):
    """Make a function of torch leave one wrong bit in `out`, in the calls that `when` picks."""
    real, numbers = getattr(torch, name), itertools.count()

    def faulty(*arguments, out):
        real(*arguments, out=out)
        if when(next(numbers)):
            out.view(-1).view(torch.uint8)[40] ^= 1

    monkeypatch.setattr(torch, name, faulty)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_flipped_low_bit_fails_the_burn_in(tmp_path, monkeypatch, precision):
    flip_low_bit(monkeypatch, "mm", lambda call: call == 3)
    (row,) = run_once(tmp_path, precision=precision, **BURN_IN)
    assert row.status == "invalid" and row.reason.startswith("1 of ")


def test_gpus_outvote_one_that_always_has_the_same_wrong_bit(tmp_path, monkeypatch):
    _, job = job_for(tmp_path, **BURN_IN)
    sound = [repeat(job, None, number, Barrier.alone()) for number in range(2)]
    flip_low_bit(monkeypatch, "mm", lambda call: True)
    wrong = repeat(job, None, 0, Barrier.alone())

    def findings(*repeats):
        rows = [row for n, one in enumerate(repeats) for row in rows_from(job, [one], gpu(n))]
        assert failures(rows) == {}
        found = inspect(group(rows)).findings
        return [(f.device, f.serial) for f in found if f.kind == "wrong-result"]

    assert findings(*sound, sound[0]) == []
    assert findings(sound[0], wrong, sound[1]) == [("cuda:1", "1651")]
    assert findings(sound[0], wrong) == [("cuda:0", "1650"), ("cuda:1", "1651")]
    assert "other bits in another process" in failures(rows_from(job, [*sound, wrong]))["size=32"]
    wrong.cases["size=32"].findings.texts["software"] = "another cuBLAS"
    assert findings(sound[0], wrong, sound[1]) == []


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setitem(device_memory._BLOCK_WORDS, "cpu", 2**17)
    return {"task": "device-memory", "size": 5 * 2**19, "defaults": QUICK}


def test_sound_memory_passes_every_fill(tmp_path, small_blocks):
    rows = run_once(tmp_path, **small_blocks)
    assert failures(rows) == {} and len({row.case for row in rows}) == 4
    address = values(rows, "fill=address")
    assert address["tested_memory"] == 2.5
    assert address["bandwidth"] * address["latency_mean"] == pytest.approx(4 * 5 * 2**19 / 1e6)


@pytest.mark.parametrize("fill", device_memory._FILLS)
def test_one_flipped_low_bit_fails_device_memory(tmp_path, monkeypatch, small_blocks, fill):
    # A call writes and reads three blocks twice. This is the second write of a timed call.
    flip_low_bit(monkeypatch, "bitwise_xor", lambda call: call == 2 * 12 + 1)
    (row,) = run_once(tmp_path, fill=fill, max_error=0.5, **small_blocks)
    assert row.status == "invalid"
    assert row.reason.startswith("1 of the 64-bit words") and "starts 1 MiB" in row.reason


@pytest.mark.parametrize(("function", "call"), [("mm", 3), ("bitwise_xor", 2 * 12 + 1)])
def test_a_flipped_bit_fails_its_node_alone(tmp_path, monkeypatch, small_blocks, function, call):
    keys = BURN_IN if function == "mm" else small_blocks | {"fill": "solid"}
    rows = run_once(tmp_path, "n0", **keys)
    rows += [row.model_copy(update={"node": "n2"}) for row in rows]
    flip_low_bit(monkeypatch, function, lambda number: number == call)
    verdicts = inspect(group([*rows, *run_once(tmp_path, "n1", **keys)])).verdicts
    assert [verdict.word for verdict in verdicts] == ["pass", "fail", "pass"]


def test_the_address_fill_finds_two_blocks_that_are_the_same_memory():
    test = device_memory._Test("address", 16, torch.device("cpu"))
    test.allocate(48)
    test._blocks[2] = test._blocks[0]
    with pytest.raises(device_memory.Invalid, match="32 of"):
        test.check()


def test_a_gpu_is_tested_over_nine_tenths_of_its_free_memory(tmp_path, monkeypatch, small_blocks):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda place: (10 * 2**20, 80 * 2**30))
    _, job = job_for(tmp_path, task="device-memory", fill="solid")
    assert "`size`" in job.skip
    rows = rows_from(job, [repeat(job, None, 0, Barrier.alone())])
    assert values(rows, "fill=solid")["tested_memory"] == 9


def test_the_monitor_names_the_xid_and_the_ecc_errors_of_a_gpu_that_failed(tmp_path, monkeypatch):
    card = Card("GPU-1", memory_temperature=88)
    monkeypatch.setattr(nvml, "pynvml", Nvml([card]))

    def wait(seconds):
        card.xids, card.uncorrected = [48, 45], 1
        return True

    monitor.watch(tmp_path / MONITOR_FILE, ["GPU-1"], 1, wait)
    readings = read_monitor(tmp_path)
    assert readings[1].memory_temperature == 88
    _, job = job_for(tmp_path, task="vector")
    rows = rows_from(job, [], gpu(1), readings, status="failed", reason="CUDA error")
    place = "n0 cuda:1 (GPU-1, serial 1651, PCI 0000:01:00.0)"
    assert [f.sentence for f in inspect(group(rows)).findings if f.device] == [
        f"{place} failed {job.target.name}, as failed: CUDA error",
        f"{place} had Xid 48 (double-bit ECC error) in {job.target.name}",
        f"{place} had 1 new ECC error (1 uncorrected), first in {job.target.name}",
    ]


def test_an_xid_among_many_ranks_names_its_own_node_and_gpu():
    where = {"node": "a;b", "device": "cuda:0;cuda:1;cuda:0;cuda:1", "device_id": "w;x;y;z"}
    texts = {"xids": ";13;79;", "serial": "1;2;3;4"}
    rows = [ended("t", "ok", metric=name, reason=text, **where) for name, text in texts.items()]
    (finding,) = inspect(group(rows)).findings
    assert (finding.node, finding.device, finding.serial) == ("b", "cuda:0", "3")


@pytest.mark.parametrize(
    ("later", "words"),
    [
        ({"ecc_corrected": 1}, None),
        ({"ecc_corrected": 101}, "101 new ECC errors (0 uncorrected)"),
        ({"clock_reasons": 0x48}, "(hardware thermal slowdown)"),
    ],
)
def test_a_finding_says_which_kind_of_error_or_slowdown(tmp_path, later, words):
    _, job = job_for(tmp_path, task="vector", size=8)
    first = Reading(time=0, device_id="GPU-0", ecc_corrected=0, ecc_uncorrected=0)
    readings = [first, first.model_copy(update=later | {"time": 1})]
    result = inspect(
        group(rows_from(job, [repeat(job, None, 0, Barrier.alone())], gpu(0), readings))
    )
    assert [words in finding.detail for finding in result.findings] == [True] * bool(words)
    assert any("1 new ECC error " in warning for warning in result.warnings) == (words is None)
