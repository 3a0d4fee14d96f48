"""The gradient check, on one rank and on two, and the phases of a step."""

import copy
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from benchmill.machine.device import Cpu
from benchmill.results.status import Invalid
from benchmill.tasks.training import gradients, run
from tests.support import job_for, workload
from tests.tasks import faulty_step
from tests.tasks import tiny_language as tiny
from tests.tasks.test_own_step import loss_after

FILE = faulty_step.__file__
TAGGING = {"model": "tagger", "data": f"{FILE}:tags", "batch_size": 2, "optimizer_batch_size": 4}


def training(folder, model, **keys):
    models = {model: {"factory": f"{FILE}:{model}"}}
    return workload(folder, task="training", model=model, models=models, **keys)


@pytest.mark.parametrize(
    ("model", "precision", "most"),
    [("sound", "fp32", 1e-6), ("sound", "amp-bf16", 0.2), ("random", "fp32", 1e-6)],
)
def test_a_sound_step_has_a_small_error(tmp_path, model, precision, most):
    found = training(tmp_path, model, precision=precision, optimizer_batch_size=96).inspect()
    assert found.metrics["gradient_error"] < most
    assert found.evidence["gradient_check"]["samples"] == 64


def test_a_model_that_magnifies_rounding_is_valid_and_says_so(tmp_path):
    found = training(tmp_path, "chaotic", precision="amp-bf16").inspect()
    assert found.metrics["gradient_error"] > 0.5 and "rounding alone" in found.notes[0]
    with pytest.raises(Invalid, match=r"the limit is 0\.3"):
        training(tmp_path, "chaotic", precision="amp-bf16", max_gradient_error=0.3).inspect()


@pytest.mark.parametrize("kind", ["", "chaotic_"])
@pytest.mark.parametrize(
    ("fault", "message"), [("lost", r"head\.bias is lost"), ("doubled", "times as large")]
)
def test_a_wrong_gradient_is_invalid(tmp_path, kind, fault, message):
    with pytest.raises(Invalid, match=message):
        training(tmp_path, kind + fault, precision="amp-bf16").inspect()


def test_a_mean_of_means_over_unequal_lengths_is_invalid(tmp_path):
    assert training(tmp_path, **TAGGING).inspect().metrics["gradient_error"] < 1e-5
    with pytest.raises(Invalid, match="a mean of means"):
        training(tmp_path, **TAGGING, loss=f"{FILE}:token_mean").inspect()


def test_our_own_weighing_of_batches_is_checked_too(tmp_path, monkeypatch):
    task = training(tmp_path, **TAGGING)
    monkeypatch.setattr(gradients.TrainingStep, "_shares", lambda _, xs: ((x, 0.5) for x in xs))
    with pytest.raises(Invalid, match="is off by"):
        task.inspect()


def test_a_large_model_is_checked_at_a_smaller_depth(tmp_path, monkeypatch):
    monkeypatch.setattr(gradients, "_MAX_PARAMETERS", 0)
    models = tiny.save_model(tmp_path / "tiny")
    task = workload(tmp_path, task="training", model="tiny", models=models, batch_size=2)
    assert task.inspect().evidence["gradient_check"]["depth"] == "2 of 3 blocks"
    assert len(task.step.model.model.layers) == 3


def test_checkpointing_runs_blocks_twice_and_counts_a_batch_once(tmp_path):
    states, calls = [], []
    for again in (False, True):
        task = training(tmp_path, "chaotic", activation_checkpointing=again)
        task.module.blocks[0][0].register_forward_pre_hook(lambda *_, x=again: calls.append(x))
        task.call()
        states.append(task.module.state_dict())
    assert calls == [False, True, True]
    torch.testing.assert_close(*states)


def test_each_phase_has_its_own_time(tmp_path):
    task = training(tmp_path, **TAGGING)
    now = [0]

    def spend(milliseconds):
        now[0] += milliseconds * 10**6

    task._batches = (spend(1) or batch for batch in task._batches)
    task.module[0].register_forward_pre_hook(lambda *_: spend(10))
    task.module[0].weight.register_hook(lambda _: spend(100))
    task.optimizer.register_step_pre_hook(lambda *_: spend(1000))
    with mock.patch.object(time, "perf_counter_ns", lambda: now[0]):
        loss_after(task, 3)
    times = {name: value for name, value in task.check().items() if name.endswith("_time")}
    assert times == {
        "data_time": 2,
        "forward_time": 20,
        "backward_time": 200,
        "optimizer_time": 1000,
    }


def _on_rank(rank, store, jobs):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    found = {}
    for name, job in jobs.items():
        task = run.Training(job, Cpu(), 1)
        error = task.inspect().metrics["gradient_error"]
        task.start_epoch(0, endless=True)
        loss_after(task, 1)
        saved = [copy.deepcopy(task.state())]
        dist.broadcast_object_list(saved, 0)
        task = run.Training(job, Cpu(), 1)
        task.restore(saved[0])
        task.start_epoch(1, endless=True)
        loss_after(task, 1)
        local = sum(getattr(x, "_local_tensor", x).numel() for x in task.module.parameters())
        found[name] = {
            "error": error,
            "local": local,
            "weights": task.state()["model"],
            **task.check(),
        }

    shard = FSDPModule.set_force_sum_reduction_for_comms

    def summing(module, enable):
        shard(module, enable)
        module.set_gradient_divide_factor(1.0)

    FSDPModule.set_force_sum_reduction_for_comms = summing
    with pytest.raises(Invalid) as caught:
        run.Training(jobs["fsdp"], Cpu(), 1).inspect()
    dist.destroy_process_group()
    return found, str(caught.value)


def test_two_ranks_match_one_and_summed_gradients_are_invalid(tmp_path):
    keys = {"task": "training", "model": "tiny", "models": tiny.save_model(tmp_path / "tiny")}
    keys["data_file"] = tiny.write_rows(tmp_path / "x.jsonl", [{"text": x} for x in tiny.texts()])
    keys |= {"optimizer": "sgd", "lr": 0.5, "optimizer_batch_size": 8}
    single = workload(tmp_path, **keys, batch_size=8)
    loss_after(single, 1)
    single.start_epoch(1, endless=True)
    loss = loss_after(single, 1)

    keys |= {"ranks": 2, "batch_size": 2, "group_by_length": True, "activation_checkpointing": True}
    jobs = {x: job_for(tmp_path, **keys, sharding=x)[1] for x in ("ddp", "fsdp")}
    # A fork would inherit autograd's threads, which an earlier test's fake GPU may have started.
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        started = [pool.submit(_on_rank, rank, str(tmp_path / "store"), jobs) for rank in (0, 1)]
        found, reason = started[0].result(timeout=300)
    for each in found.values():
        assert each["error"] < 1e-4 and each["loss"] == pytest.approx(loss, rel=1e-4)
        assert each["communication_time"] > 0
        torch.testing.assert_close(
            each["weights"], single.module.state_dict(), rtol=1e-4, atol=1e-5
        )
    assert 2 * found["fsdp"]["local"] == found["ddp"]["local"]
    assert "2 times as large" in reason
