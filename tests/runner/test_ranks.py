"""Real ranks, under torchrun and gloo."""

import os
import struct

import pytest
import torch

from benchmill.config import ConfigError
from benchmill.planning.devices import require_devices, require_one_node
from benchmill.results.outcome import Outcome
from benchmill.results.samples import Place, read_samples
from benchmill.results.status import TargetError
from benchmill.runner.launch import blame
from benchmill.runner.rank import require_layout
from benchmill.tasks.training.spec import TrainingSettings
from tests.pictures import write_idx
from tests.pipeline.test_reuse import machine
from tests.support import figures, job_for, measure, workload

RANKS = {"task": "training", "ranks": 2, "repeats": 1}


def test_two_ranks_and_two_half_batches_each_give_the_weights_of_one_whole_batch(tmp_path):
    keys = {"task": "training", "model": "fashion-mlp", "data": "fashion-mnist", "lr": 0.05}
    keys |= {"data_dir": write_idx(tmp_path / "idx", 48, 11), "epochs": 1, "repeats": 1}

    def trained(**more):
        task = workload(tmp_path, **keys, **more)
        start = task.module[1].weight.clone()
        for _ in range(task.start_epoch(0)):
            task.call()
        assert not torch.allclose(start, task.module[1].weight, atol=1e-4)
        return task.module.state_dict()

    whole = trained(batch_size=16)
    torch.testing.assert_close(trained(batch_size=8, optimizer_batch_size=16), whole)
    job, rows = measure(tmp_path, **keys, ranks=2, batch_size=4, optimizer_batch_size=16)
    assert rows[0].status == "ok", rows[0].reason
    torch.testing.assert_close(torch.load(job.folder / "trained/run-1.pt")["model"], whole)
    assert (rows[0].ranks, rows[0].device) == (2, "cpu")
    assert figures(rows)["throughput"] == pytest.approx(16_000 / figures(rows)["step_time"])
    assert figures(rows)["top5"] * 11 / 100 == pytest.approx(
        round(figures(rows)["top5"] * 11 / 100)
    )


def test_there_is_no_all_reduce_between_updates(tmp_path, monkeypatch):
    task = workload(tmp_path, task="training", model="nets:mlp", optimizer_batch_size=96)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        step = task.step
        step._replicas = step._forward = step._replicate()
        reduced = []

        def count(state, bucket):
            reduced.append(bucket.index())
            done = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

        step._replicas.register_comm_hook(None, count)
        task.call()
    finally:
        torch.distributed.destroy_process_group()
    assert reduced == [0]


def test_a_step_takes_as_long_as_its_slowest_rank(tmp_path):
    keys = {"defaults": {"warmup_steps": 2, "budget": 2}, "gpu_affinity": "socket_single"}
    job, rows = measure(tmp_path, **RANKS, model="nets:rank_lags", **keys)
    assert figures(rows)["step_time"] >= 50
    assert figures(rows)["startup_time"] > 0
    assert len(read_samples(job.folder).devices[0].findings.evidence["cpus"]) <= 2


@pytest.mark.parametrize(
    ("model", "status", "reason"),
    [
        ("rank_raises", "failed", "rank 1: ZeroDivisionError"),
        ("rank_crashes", "failed", "rank 1: killed by SIGSEGV"),
        ("rank_hangs", "timeout", "rank 1 hung"),
    ],
)
def test_when_one_rank_fails_all_end_and_it_is_named(tmp_path, model, status, reason):
    _, (row,) = measure(tmp_path, **RANKS, model=f"nets:{model}", hang_timeout=15)
    assert (row.status, row.reason[: len(reason)]) == (status, reason)
    assert row.reason.endswith(f"(on {row.node})")


def test_ranks_and_gpus(tmp_path):
    def target(count, **keys):
        on = machine(*["A100"] * count)
        found = job_for(tmp_path, "cuda", machine=on, task="training", model="lstm", **keys)[
            1
        ].target
        require_devices([found], on.gpus)
        return found

    assert [target(count, ranks="all").settings.ranks for count in (1, 8)] == [1, 8]
    assert target(1, ranks="all").name == target(8, ranks="all").name
    assert target(1, ranks=8, nodes=4, smoke=True).settings.world == 1
    with pytest.raises(ConfigError, match=r"needs 8 GPUs.* has 4"):
        target(4, ranks=8)
    with pytest.raises(ConfigError, match="no update would be made"):
        target(8, ranks="all", optimizer_batch_size=64)
    with pytest.raises(ConfigError, match="needs 2 nodes"):
        require_one_node([target(8, nodes=2)])


@pytest.mark.parametrize("nodes", ["aab", "aaab", "aaaa", "aabbcc"])
def test_other_ranks_than_those_asked_for_are_an_error(nodes):
    def check(nodes):
        places = [Place(node=node, device="cpu", name="") for node in nodes]
        require_layout(TrainingSettings(model="m", ranks=2, nodes=2), places)

    check("abab")
    with pytest.raises(TargetError, match="2 ranks on each of 2 nodes were asked for"):
        check(nodes)


@pytest.mark.parametrize(
    "echo", ["Application timeout caused pair closure", "Timed out waiting 600000ms for recv"]
)
def test_the_rank_that_fell_behind_is_blamed_and_not_the_one_that_gave_up(tmp_path, echo):
    _, job = job_for(tmp_path, task="training", model="lstm", ranks=3)
    for rank, count in enumerate([8, 7, 6]):
        mark = tmp_path / f"rank-{rank}" / "progress"
        mark.parent.mkdir()
        mark.write_bytes(struct.pack("q", count))
        os.utime(mark, (0, 0))
    Outcome(status="failed", reason=f"RuntimeError: {echo}").save(tmp_path / "rank-0")
    outcome = blame(job, tmp_path, {0: 1, 1: -15, 2: -15}, oom_kills=0)
    assert (outcome.status, outcome.reason[:12]) == ("timeout", "rank 2 hung;")
