"""`rdma`, on made-up adapters. The real perftest reads our options, and we read its real logs."""

import os
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from benchmill import ConfigError
from benchmill.machine import adapters
from benchmill.machine.fingerprint import this_machine
from benchmill.runner.drivers.reported import spawn
from benchmill.tasks.rdma import perftest, run
from benchmill.tasks.rdma.spec import RdmaSettings
from tests.config.foreign import sample
from tests.doubles import cuda
from tests.doubles.adapters import add_adapter, add_pci_device, install_perftest
from tests.doubles.nvml import Card, Nvml
from tests.hardware.support import failures, run_once, values
from tests.support import job_for

REAL = shutil.which("ib_write_bw")


@pytest.fixture
def calls(tmp_path, sysfs, monkeypatch):
    add_adapter(sysfs, "mlx5_2", bridge="pci0000:00/0000:00:01.0")
    add_adapter(sysfs, "mlx5_10", bridge="pci0000:80/0000:80:01.0")
    add_adapter(sysfs, "mlx5_3", "1: DOWN")
    add_adapter(sysfs, "mlx5_4", layer="Ethernet")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return install_perftest(tmp_path / "bin")


def gigabytes(results):
    return {size: size / result.seconds / 1e9 for size, result in results.items()}


def test_the_real_logs_agree_with_their_own_message_rates():
    """A row's MsgRate times its size is its bandwidth, whatever perftest means by MB."""
    one = perftest.read_results(sample("perftest/ib_write_bw-8M.log").read_text())
    assert gigabytes(one) == {2**23: pytest.approx(0.003007e6 * 2**23 / 1e9, rel=2e-4)}
    assert one[2**23].iterations == 20000
    swept = perftest.read_results(sample("perftest/ib_write_bw-all-sizes.log").read_text())
    assert list(swept) == [2**power for power in range(1, 24)]
    for size, mpps in {2: 2.778732, 8192: 1.636168, 2**23: 0.002905}.items():
        assert 1 / swept[size].seconds == pytest.approx(mpps * 1e6, rel=1e-3)


@pytest.mark.parametrize(("unit", "cell"), [("MB", 47683.72), ("MiB", 47683.72), ("Gb", 400.0)])
def test_each_unit_of_bandwidth_is_read(unit, cell):
    head = f" #bytes  #iterations  BW peak[{unit}/sec]  BW average[{unit}/sec]  MsgRate[Mpps]\n"
    results = perftest.read_results(f"{head} 65536  1000  0.00  {cell:.2f}\t\t 0.762939\n")
    assert gigabytes(results) == {65536: pytest.approx(50)}


@pytest.mark.skipif(not REAL, reason="needs perftest")
@pytest.mark.parametrize("operation", ["write", "read", "send"])
@pytest.mark.parametrize("keys", [{"size": "all", "bidirectional": True}, {"test": "latency"}])
def test_the_real_perftest_takes_our_options(sysfs, operation, keys):
    """It reads them all before it finds that there is no such adapter."""
    add_adapter(sysfs, "absent_0")
    settings = RdmaSettings(operation=operation, gid_index=3, **keys)
    program, *options = perftest.command(settings, adapters.ports()[0], 18515, None)
    done = subprocess.run([Path(REAL).with_name(program), *options], capture_output=True, text=True)
    assert re.search("Did not detect devices|absent_0 not found", done.stderr)


def test_each_active_infiniband_port_sends_to_itself(tmp_path, calls):
    rows = run_once(tmp_path, task="rdma")
    assert {row.case: row.value for row in rows} == {
        f"adapter={name} bytes=8388608": pytest.approx(46000 * 2**20 / 1e9)
        for name in ("mlx5_2", "mlx5_10")
    }
    assert [line.endswith(" 127.0.0.1") for line in calls.read_text().splitlines()] == [0, 1, 0, 1]


def test_latency_is_the_mean_in_nanoseconds_for_each_size(tmp_path, calls):
    rows = run_once(tmp_path, task="rdma", operation="read", test="latency", size="all", adapter=3)
    assert len(rows) == 23 and values(rows, "adapter=mlx5_10 bytes=2") == {"latency": 1250}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("no-start", "did not start; the server said: Couldn't get context"),
        ("no-memory", "and clients; the server said: Couldn't allocate MR"),
        ("silent", "printed no result for 8388608 bytes"),
        ("hang", "still running after 2 s"),
    ],
)
def test_an_adapter_fails_alone_with_perftests_words(tmp_path, calls, monkeypatch, fault, words):
    monkeypatch.setenv("DOUBLE_FAULT_mlx5_2", fault)
    children = psutil.Process().children()
    failed, sound = run_once(tmp_path, task="rdma", command_timeout=2 if fault == "hang" else 60)
    assert (failed.status, sound.status) == ("failed", "ok") and words in failed.reason
    assert set(psutil.Process().children()) <= set(children)


def test_no_adapter_is_skipped_unless_one_was_named(tmp_path, calls, sysfs):
    assert list(failures(run_once(tmp_path, task="rdma", adapter="mlx5_3")).values()) == [
        "mlx5_3 is DOWN"
    ]
    shutil.rmtree(sysfs)
    (row,) = run_once(tmp_path, task="rdma")
    assert (row.status, row.reason) == ("skipped", "there is no InfiniBand or RoCE adapter")
    assert "no adapter mlx5_2" in failures(run_once(tmp_path, task="rdma", adapter="mlx5_2"))[""]


def test_gpudirect_takes_the_nearest_gpu_and_needs_a_build_with_cuda(
    tmp_path, calls, sysfs, monkeypatch
):
    add_pci_device(sysfs, "0000:01:00.0", "pci0000:80/0000:80:01.0")
    add_pci_device(sysfs, "0000:02:00.0", "pci0000:00/0000:00:01.0")
    cuda.install(Nvml([Card("GPU-a", bus=1), Card("GPU-b", bus=2)]), monkeypatch.setattr)
    keys = {"task": "rdma", "memory": "host-to-gpu", "machine": this_machine(False)}
    assert run_once(tmp_path, **keys)[0].status == "skipped"
    assert "built without CUDA" in failures(run_once(tmp_path, device="cuda", **keys))[""]
    monkeypatch.setenv("DOUBLE_OPTIONS", "--use_cuda=<cuda device id>")
    (row,) = run_once(tmp_path, device="cuda", **keys)
    assert row.status == "skipped" and "nvidia-peermem" in row.reason
    (sysfs / "module/nvidia_peermem").mkdir(parents=True)
    (sysfs / "module/nvidia_peermem/version").touch()
    assert failures(run_once(tmp_path, device="cuda", **keys)) == {}
    last = [line.split()[-1] for line in calls.read_text().splitlines()]
    assert last == ["--use_cuda=1", "127.0.0.1", "--use_cuda=0", "127.0.0.1"]
    assert calls.read_text().count("use_cuda") == 2


def test_a_flat_vm_without_peermem_uses_dmabuf_and_shares_out_its_gpus(
    tmp_path, calls, sysfs, monkeypatch
):
    shutil.rmtree(sysfs)
    for n, numa in enumerate([1, 1, 0, 0]):
        add_adapter(sysfs, f"mlx5_{n}", numa=1 - numa)
        add_pci_device(sysfs, f"0000:0{n}:00.0", "pci0000:00", numa)
    cuda.install(Nvml([Card(f"GPU-{n}", bus=n) for n in range(4)]), monkeypatch.setattr)
    monkeypatch.setenv("DOUBLE_OPTIONS", "--use_cuda=<cuda device id> --use_cuda_dmabuf")
    keys = {"task": "rdma", "memory": "host-to-gpu", "machine": this_machine(False)}
    assert failures(run_once(tmp_path, device="cuda", **keys)) == {}
    assert re.findall(r"--use_cuda=(.) --use_cuda_dmabuf$", calls.read_text(), re.M) == [*"2301"]


def test_efa_is_skipped_with_the_reason_even_without_perftest(tmp_path, sysfs, monkeypatch):
    add_adapter(sysfs, "rdmap79s0", layer="Unknown")
    monkeypatch.setenv("PATH", str(tmp_path))
    (row,) = run_once(tmp_path, task="rdma")
    assert row.status == "skipped" and "EFA" in row.reason


def test_two_nodes_pair_their_adapters_by_name(tmp_path, calls, monkeypatch):
    """Each rank is a thread. The second node has lost an adapter."""
    own, barrier, shared = threading.local(), threading.Barrier(2, timeout=60), [None, None]

    def gather(value):
        shared[own.rank] = value
        barrier.wait()
        values = list(shared)
        barrier.wait()
        return values

    def rank(number):
        own.rank = number
        return run.measure(job, spawn)

    ports = adapters.ports()
    monkeypatch.setattr(adapters, "ports", lambda: ports[own.rank :])
    monkeypatch.setattr(run.host, "node_name", lambda: f"n{getattr(own, 'rank', 0)}")
    for name, function in {"rank": lambda: own.rank, "count": lambda: 2, "gather": gather}.items():
        monkeypatch.setattr(run.ranks, name, function)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    _, job = job_for(tmp_path, task="rdma", nodes=2, size=1024)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(rank, range(2))
    assert first == second
    assert first["adapter=mlx5_2 bytes=1024"].reason == "on n1, mlx5_2 is missing"
    assert 1024 / first["adapter=mlx5_10 bytes=1024"].call_ns == pytest.approx(48.234, rel=1e-4)
    assert len(calls.read_text().splitlines()) == 2


@pytest.mark.parametrize("keys", [{"nodes": 3}, {"ranks": 2}, {"iterations": 1}, {"size": "2G"}])
def test_what_perftest_cannot_do_is_refused(tmp_path, keys):
    with pytest.raises(ConfigError, match=f"{next(iter(keys))}|message"):
        job_for(tmp_path, task="rdma", **keys)
