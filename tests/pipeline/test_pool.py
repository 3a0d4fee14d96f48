"""`gpus: any`, and engines on all GPUs at once."""

import os
import subprocess
import sys
import threading
from itertools import chain
from types import SimpleNamespace

import psutil
import pytest

from benchmill.config import ConfigError, load_suite
from benchmill.machine import affinity, host, nvml
from benchmill.machine.fingerprint import this_machine
from benchmill.machine.gpus import Gpus
from benchmill.machine.lock import machine_lock
from benchmill.pipeline.resources import shipped_configs
from benchmill.planning import estimate, preflight
from benchmill.planning.estimate import due_jobs, estimate_jobs
from benchmill.planning.pool import shared_jobs
from benchmill.results.csvfile import read_rows, write_rows
from benchmill.results.outcome import RESULT_FILE, Outcome
from benchmill.results.rows import status_row
from benchmill.results.status import TargetError
from benchmill.runner import guard, lease
from benchmill.spec.jobs import GpuPool
from benchmill.table.derived import with_derived
from tests.analysis.made import command, figure, records, saved
from tests.doubles import machine as fake
from tests.support import NETS, ROOT, plan_of, wait_until, write_config

MATMUL = {"task": "matmul", "size": 64, "gpus": "any"}
RESNET = {"task": "inference", "model": "resnet18", "gpus": "any"}


def machine(gpus=None, cpus=96, memory_mib=2**19):
    facts = {"gpus": gpus or fake.gpus(), "cpus": cpus, "memory_mib": memory_mib}
    return this_machine(look_for_gpus=False).model_copy(update=facts)


def planned(folder, on=None, smoke=False, **benchmarks):
    return plan_of(write_config(folder, benchmarks, "cuda"), on or machine(), smoke=smoke)


@pytest.fixture(scope="module")
def run(tmp_path_factory, request):
    """It is killed with eight targets under way. In the second run, one GPU fails."""
    folder = tmp_path_factory.mktemp("pool")
    gpus, models = folder / "gpus", {f"m{n}": {"factory": f"{NETS}:mlp"} for n in range(8)}
    benchmarks = {name: RESNET | {"model": name} for name in models}
    benchmarks["m0"] |= {"scenario": ["online", "offline"]}
    benchmarks["whole"] = MATMUL | {"size": 8, "gpus": 2}
    config = write_config(folder, benchmarks, "cuda", models, smoke=True)
    command = [sys.executable, "-m", "snakemake", "--snakefile", ROOT / "Snakefile", "--cores", "8"]
    command += ["--resources", "mem_mb=100000", "--rerun-incomplete", "--configfile", config]
    environment, log = os.environ | fake.environment(gpus), folder / "log"

    def start(count):
        with log.open("w") as out:
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=out)
        request.addfinalizer(process.kill)
        process.output = log.read_text
        wait_until(lambda: len(fake.workers(gpus)) >= count, process, 240)
        return process

    (gpus / "hold").touch()
    first = start(8)
    first.kill()
    first.wait()
    killed = fake.workers(gpus)
    (gpus / "forked").write_text(" ".join(models.keys() - {"m0"}))
    second = start(16)
    at_once = fake.workers(gpus)[8:]
    alive = [psutil.pid_exists(worker.pid) for worker in (*killed, *at_once)]
    (victim,) = (worker for worker in at_once if worker.name.startswith("m0-"))
    (gpus / f"{victim.gpus[0]}.lost").touch()
    (gpus / "hold").unlink()
    wait_until(lambda: "has failed" in log.read_text(), second, 240)
    (gpus / f"{victim.gpus[0]}.lost").unlink()  # Or CUDA would not start for `whole`.
    return SimpleNamespace(
        code=second.wait(),
        killed=killed,
        at_once=at_once,
        alive=alive,
        victim=victim,
        workers=fake.workers(gpus),
        rows=read_rows(folder / "results" / "test-smoke"),
    )


def test_all_eight_gpus_work_at_once_and_a_kill_leaves_no_worker(run):
    for workers in (run.killed, run.at_once):
        assert sorted(worker.gpus for worker in workers) == [[uuid] for uuid in fake.UUIDS]
    assert run.alive == [False] * 8 + [True] * 8


def test_no_job_ever_finds_its_gpu_in_use(run):
    assert [worker.taken for worker in run.workers] == [[]] * 18
    (whole,) = (worker for worker in run.workers if worker.name.startswith("whole"))
    assert whole.gpus == fake.UUIDS


def test_a_row_names_the_gpu_that_its_worker_had(run):
    had = {worker.name: worker.gpus[0] for worker in run.workers}
    rows = [row for row in run.rows if row.status == "ok" and row.benchmark != "whole"]
    assert len({row.target for row in rows}) == 8
    for row in rows:
        assert (row.device_id, row.device) == (had[row.target], f"cuda:{had[row.target][-1]}")


def test_a_gpu_that_fails_costs_one_target_and_the_next_goes_elsewhere(run):
    assert run.code == 1
    assert {row.target for row in run.rows if row.status != "ok"} == {run.victim.name}
    (moved,) = {row.device_id for row in run.rows if row.benchmark == "m0" and not row.fails}
    assert moved != run.victim.gpus[0]


def test_a_workload_is_one_job_across_benchmarks(tmp_path):
    ways = RESNET | {"runtime": ["pytorch", "tensorrt"], "precision": ["fp32", "fp16"]}
    plan = planned(
        tmp_path, a=ways, b=RESNET | {"precision": "tf32"}, c=RESNET | {"model": "vgg11"}
    )
    jobs = shared_jobs(plan.selected)
    assert [[job.target.benchmark for job in each] for each in jobs] == [[*"aaaab"], ["c"]]
    engines = [job for job in plan.jobs.values() if job.kind == "engine"]
    assert [len(job.pool.gpus) for job in (*plan.selected, *engines)] == [8] * 8


@pytest.mark.parametrize(
    "keys",
    [
        {"gpus": "all"},
        {"gpus": 1},
        {"device": "cpu"},
        {"numa": 0},
        {"threads": 13},
        {"env": {"CUDA_VISIBLE_DEVICES": "2"}},
        {"task": "training", "ranks": 2},
    ],
    ids=str,
)
def test_what_needs_more_than_one_gpus_share_has_the_machine(tmp_path, keys):
    other, own = planned(tmp_path, a=MATMUL, b=RESNET | keys).selected
    assert other.pool and not own.pool


def test_a_workload_follows_its_target_that_must_have_the_first_gpu(tmp_path):
    plan = planned(tmp_path, a=RESNET, b=RESNET | {"gpus": 1, "precision": "fp16"})
    assert [job.pool for job in plan.selected] == [None, None]


def test_the_pool_has_only_like_gpus_that_the_config_uses_and_the_host_has_cores_for(tmp_path):
    def indices(on=None, **keys):
        plan = planned(tmp_path, on, b=RESNET | {"runtime": "tensorrt", **keys})
        return [gpu.index for gpu in plan.pooled]

    mixed = [*fake.gpus().usable[:4]]
    mixed[1] = mixed[1].model_copy(update={"memory_mib": 81920})
    assert indices(machine(Gpus(usable=mixed))) == [0, 2, 3]
    assert indices(machine(cpus=6)) == [0, 1, 2]
    assert (indices(gpus=1), indices(gpus=2)) == ([], [0, 1])


def test_the_rest_of_a_workload_waits_for_the_gpu_of_its_results(tmp_path):
    benchmarks = {"a": MATMUL | {"precision": ["fp32", "fp16"]}, "b": RESNET}
    before = planned(tmp_path, **benchmarks).selected
    row = status_row(before[0].target, "ok", "", device="cuda:5", device_id="GPU-5")
    write_rows(before[0].folder / RESULT_FILE, [row])
    plan = planned(tmp_path, **benchmarks)
    assert [job.folder for job in plan.selected] == [job.folder for job in before]
    done, left, other = plan.selected
    assert not plan.is_due(done)
    with lease.lease_from(left.pool, "tests") as held:
        held.acquire()
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-5"
    assert (other.pool.home, other.pool.reserved) == ("", ("GPU-5",))


def test_a_gpu_that_is_reserved_or_has_a_strangers_process_is_taken_last(tmp_path, monkeypatch):
    monkeypatch.setattr(nvml, "process_count", lambda uuid: uuid == "GPU-0")
    pool = GpuPool(gpus=fake.gpus(3).usable, failures=tmp_path, reserved=("GPU-1",))
    with lease.lease_from(pool, "tests") as held:
        held.acquire()
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-2"
    assert lease.LEASED_GPU not in os.environ


def test_a_build_moves_on_from_each_gpu_that_fails_until_none_is_left(tmp_path, monkeypatch):
    plan = planned(tmp_path, machine(fake.gpus(3)), b=RESNET | {"runtime": "tensorrt"})
    (engine,) = (job for job in plan.jobs.values() if job.kind == "engine")
    tried = []

    def build(job):
        tried.append(os.environ["CUDA_VISIBLE_DEVICES"])
        return Outcome(status="failed", reason="no kernel")

    monkeypatch.setattr(guard, "_run", build)
    monkeypatch.setattr(lease, "ask_torch", lambda: fake.gpus(1))
    assert (guard.run_job(engine).reason, tried) == ("no kernel", ["GPU-0"])
    monkeypatch.setattr(lease, "ask_torch", lambda: Gpus(problem="it is lost"))
    assert guard.run_job(engine).reason == "every GPU has failed in this run: it is lost"
    assert tried[1:] == fake.UUIDS[:3]


def test_a_pool_shares_the_machine_with_no_export_of_another_run():
    def refuse(holder):
        raise TargetError(holder)

    with (
        machine_lock("measures", False, refuse, "pool"),
        machine_lock("too", False, refuse, "pool"),
    ):
        for exclusive in (False, True):
            with pytest.raises(TargetError, match="which too"), machine_lock("", exclusive, refuse):
                pass
    with machine_lock("exports", False, refuse):
        pass


def test_each_gpu_gets_whole_cores_of_its_own_numa_node(tmp_path, monkeypatch):
    for node, cpus in enumerate(["0-3,8-11", "4-7,12-15"]):
        (folder := tmp_path / f"devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(cpus)
    for address, node in zip("abcd", "1100", strict=True):
        (folder := tmp_path / "bus/pci/devices" / address).mkdir(parents=True)
        (folder / "numa_node").write_text(node)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    monkeypatch.setattr(host, "usable_cpus", lambda: 16)
    monkeypatch.setattr(affinity, "_core_of", lambda cpu: frozenset({cpu % 8, cpu % 8 + 8}))
    shares = affinity.own_cpus("abcd", tmp_path)
    assert shares == [{4, 5, 12, 13}, {6, 7, 14, 15}, {0, 1, 8, 9}, {2, 3, 10, 11}]
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 3})  # None is near a or b.
    assert sorted(chain(*affinity.own_cpus("abcd", tmp_path))) == [0, 1, 2, 3]


def test_trials_take_turns_on_an_exclusive_gpu(tmp_path, monkeypatch):
    threads = set()

    def find_fault(*arguments):
        threads.add(threading.get_ident())
        threading.Event().wait(0.05)

    monkeypatch.setattr(preflight, "find_fault", find_fault)
    runtimes = RESNET | {"runtime": ["pytorch", "onnxruntime", "tensorrt"]}
    preflight.require_runtimes(
        planned(tmp_path, machine(fake.gpus(exclusive=True)), b=runtimes), []
    )
    assert len(threads) == 1


def test_a_quantization_that_cannot_fit_is_refused_but_not_its_smoke_run(tmp_path):
    def admit(gib, smoke=False, model="gpt2-large"):
        int8 = RESNET | {"model": model, "runtime": "tensorrt", "precision": "int8"}
        planned(tmp_path, machine(memory_mib=gib * 1024), smoke, b=int8).require_memory()

    # 36 layers of 12 x 1280 x 1280 weights, in fp32, ten times.
    with pytest.raises(ConfigError, match=r"about 26\.4 GiB of memory, and the host has 16\.0"):
        admit(16)
    admit(32)
    admit(4, smoke=True)
    admit(4, model="resnet50")


def test_plan_refuses_it_only_on_a_machine_that_has_the_gpus(tmp_path, monkeypatch):
    suite = load_suite(shipped_configs()["a100"], {"results": str(tmp_path)})
    small = machine(memory_mib=16 * 1024)
    monkeypatch.setattr(estimate, "this_machine", lambda _: small)
    with pytest.raises(ConfigError, match="quantizing for language-gpt2-large"):
        estimate.describe_estimate(suite)
    small = machine(fake.gpus(0), memory_mib=16 * 1024)
    assert estimate.describe_estimate(suite).startswith("Estimated wall time")


def minutes(tmp_path, count):
    on = machine(fake.gpus(count), 12 * count, 110_000 * count)
    plan = plan_of(shipped_configs()["a100"], on, results=str(tmp_path))
    return sum(estimate_jobs(plan, due_jobs(plan)).values()) / 60


def test_a100_is_planned_within_two_hours_on_eight_gpus(tmp_path):
    one, eight = minutes(tmp_path, 1), minutes(tmp_path, 8)
    assert one / 8 < eight <= 120
    assert one > 200 * 10 * 5 / 60  # Over 200 targets start ten contexts, of 5 s or more each.


def test_the_estimate_counts_compiling_and_each_gpu_in_turn(tmp_path):
    def seconds(**keys):
        plan = planned(tmp_path, b=RESNET | keys)
        return sum(estimate_jobs(plan, due_jobs(plan)).values())

    assert seconds(model="bert-large", compile=True) - seconds(model="bert-large") > 15 * 60
    assert seconds(gpus="all", parallel=False) > 5 * seconds(gpus="all")


@pytest.mark.parametrize(
    ("keys", "skipped"),
    [
        ({"model": "lstm", "runtime": "tensorrt"}, True),
        ({"model": "lstm", "runtime": "onnxruntime", "device": "cpu"}, True),
        ({"model": "resnet50"}, True),
        ({"model": "resnet50", "device": "cpu"}, False),
        ({"model": "resnet50", "runtime": "tensorrt"}, False),
        ({"model": "vit_b_16"}, False),
    ],
    ids=str,
)
def test_int8_that_has_no_kernels_is_skipped_with_nothing_built(tmp_path, keys, skipped):
    plan = planned(tmp_path, b=RESNET | {"precision": "int8", **keys})
    assert bool(plan.selected[0].skip) == skipped
    assert len(plan.jobs) == 1 or not skipped


@pytest.mark.parametrize("name", sorted(shipped_configs().keys() - {"demo"}))  # That is for a CPU.
def test_no_shipped_target_can_only_be_emulated_on_a_gpu(name):
    for target in load_suite(shipped_configs()[name], {}).targets:
        columns = target.settings.columns()
        if target.placement.device != "cpu" and target.settings.task == "inference":
            assert (columns["runtime"], columns["precision"]) != ("onnxruntime", "int8")


def test_a_rerun_on_another_gpu_is_still_compared(tmp_path):
    def rate(precision, value, device):
        what = {"model": "m", "runtime": "tensorrt", "scenario": "offline", "batch_size": 32}
        return figure(precision, value, 0.001, precision=precision, device=device, **what)

    def slow(*rows):
        return [row.device for row in with_derived(rows) if "no-speedup" in row.flags]

    wide, narrow = rate("fp16", 100, "cuda:1"), rate("int8", 90, "cuda:6")
    assert slow(wide, narrow) == ["cuda:6"]
    assert slow(wide, narrow, rate("int8", 150, "cuda:1")) == []  # Each GPU against itself.
    base = saved(tmp_path, [wide, narrow], "base.csv")
    new = saved(tmp_path, [rate("fp16", 50, "cuda:6"), rate("int8", 90, "cuda:3")], "new.csv")
    verdicts = {r["target"]: r["verdict"] for r in records(command("compare", base, new, "--csv"))}
    assert verdicts == {"fp16": "slower", "int8": "same"}
    scattered = saved(tmp_path, [wide, narrow, rate("fp32", 30, "cuda:3")])
    assert "no rows" not in command("fleet", scattered).output
