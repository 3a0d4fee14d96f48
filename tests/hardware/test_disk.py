"""`disk`, with the real fio on small files."""

import json
import shutil
import subprocess
import sys

import pytest

from benchmill import ConfigError
from benchmill.planning.preflight import require_runtimes
from benchmill.runner.drivers import reported
from benchmill.tasks.disk import run
from tests.hardware.support import failures, run_once, values
from tests.support import ROOT, benchmill, job_for, plan_of, write_config

needs_fio = pytest.mark.skipif(not shutil.which("fio"), reason="needs fio")
SMALL = {"task": "disk", "size": "2M", "ramp_time": 0, "run_time": 0.05}
MEASURE = """
import pathlib, subprocess
from benchmill.spec.jobs import read_job
from benchmill.tasks.disk.run import measure
start = lambda command: subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
print(*measure(read_job(pathlib.Path("{}")), start))
"""


@pytest.fixture
def folder(tmp_path):
    """fio would split this name at the colon."""
    (folder := tmp_path / "a disk:$size").mkdir()
    try:
        run._require_disk(folder, 1)
    except run.TargetError as error:
        pytest.skip(str(error))
    return folder


@needs_fio
def test_the_metrics_are_fios_and_nothing_is_left(tmp_path, folder, monkeypatch):
    reports, real = [], run.read_report
    monkeypatch.setattr(run, "read_report", lambda *a: reports.append(a[0]) or real(*a))
    rows = run_once(tmp_path, folder=str(folder), test="rand-mixed", **SMALL)
    found, (job,) = values(rows, "test=rand-mixed bytes=4096"), reports[0]["jobs"]
    assert found["iops"] == pytest.approx(job["read"]["iops"] + job["write"]["iops"])
    moved = job["read"]["bw_bytes"] + job["write"]["bw_bytes"]
    assert found["bandwidth"] == pytest.approx(moved / 1e9, rel=1e-3)
    assert found["write_latency_p999"] == job["write"]["lat_ns"]["percentile"]["99.900000"] / 1e3
    options = reports[0].get("global options", {}) | job["job options"]
    assert (options["direct"], options["numjobs"], options["iodepth"]) == ("1", "4", "64")
    assert list(folder.iterdir()) == []


@needs_fio
def test_fios_own_error_is_the_reason(tmp_path, folder, monkeypatch):
    spawn = reported.spawn
    monkeypatch.setattr(reported, "spawn", lambda command: spawn([*command, "--ioengine=absent"]))
    (reason,) = failures(run_once(tmp_path, folder=str(folder), **SMALL)).values()
    assert reason.startswith("fio failed") and "absent" in reason


@needs_fio
def test_a_run_has_health_first_and_last_and_a_table_of_each_task(tmp_path, folder):
    benchmarks = {
        "health": {"task": "health", "when": ["after", "before"]},
        "disk": {"folder": folder.name, "test": "seq-read", "repeats": 2, **SMALL},
    }
    result = benchmill("run", write_config(tmp_path, benchmarks, defaults={}), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    results = tmp_path / "results/test"
    ends = {
        json.loads(path.read_text())["ended"]: path.parents[1].name.rpartition("-")[0]
        for path in results.glob("targets/*/*/status.json")
    }
    first, _, last = (name for _, name in sorted(ends.items()))
    assert (first, last) == ("health-before", "health-after")
    assert "bandwidth ci_high" in (results / "tables/disk.csv").read_text()
    assert ",kernel," in (results / "tables/health.csv").read_text()


@pytest.mark.parametrize("name", ["/dev/absent-disk", "link", "test.yaml"])
def test_anything_but_a_folder_on_a_disk_is_refused_as_the_config_is_read(tmp_path, name):
    (tmp_path / "link").symlink_to("/dev/absent-disk")
    with pytest.raises(ConfigError, match="never reads or writes a raw device"):
        job_for(tmp_path, task="disk", folder=name)


@needs_fio
def test_a_folder_that_is_absent_full_or_in_memory_is_named(tmp_path, folder, monkeypatch):
    def reason(**keys):
        return failures(run_once(tmp_path, **SMALL | {"folder": str(folder)} | keys))[""]

    assert "absent is not a folder here" in reason(folder="absent")
    assert "set a smaller `size`" in reason(size=2**60)
    mount = run.psutil.disk_partitions(all=True)[0]._replace(mountpoint=str(folder), fstype="tmpfs")
    monkeypatch.setattr(run.psutil, "disk_partitions", lambda all: [mount])
    assert "is in memory (tmpfs)" in reason()
    mount = mount._replace(fstype="zfs")
    monkeypatch.setattr(run, "_ZFS_VERSION", tmp_path / "version")
    run._ZFS_VERSION.write_text("2.2.7-1\n")
    assert "ZFS before 2.3" in reason()
    run._ZFS_VERSION.write_text("2.10.0-1\n")
    assert run._require_disk(folder, 1) == "zfs"


@needs_fio
@pytest.mark.parametrize("in_memory", [True, False])
def test_an_overlay_is_refused_if_it_lies_on_memory(tmp_path, folder, in_memory):
    (under := tmp_path / "under").mkdir()
    script = "mount -t tmpfs none . && cd $PWD && " * in_memory
    script += "mkdir l u w o && mount -t overlay none -o lowerdir=l,upperdir=u,workdir=w o"
    _, job = job_for(tmp_path, folder="under", test="seq-read", **SMALL)
    (tmp_path / "job.json").write_text(job.model_dump_json().replace('/under"', '/under/o"'))
    command = ["unshare", "--mount", "sh", "-c", f'({script}) || exit 9; cd {ROOT}; "$0" -c "$1"']
    command += [sys.executable, MEASURE.format(tmp_path / "job.json")]
    done = subprocess.run(command, cwd=under, capture_output=True, text=True)
    if done.returncode == 9 or "unshare:" in done.stderr:
        pytest.skip("this user cannot mount an overlay")
    assert ("reach no disk" if in_memory else "test=seq-read") in done.stdout + done.stderr


def test_folders_with_one_last_name_are_different_targets(tmp_path):
    disks = {"task": "disk", "folder": ["a/scratch", "b/scratch"]}
    first, second = plan_of(write_config(tmp_path, {"b": disks})).selected
    assert first.target.name != second.target.name


@pytest.mark.parametrize(("task", "package"), [("disk", "fio"), ("rdma", "perftest")])
def test_a_missing_program_is_named_with_its_package(tmp_path, monkeypatch, task, package):
    plan, _ = job_for(tmp_path, task=task)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=f"apt-get install {package}"):
        require_runtimes(plan, ["python"])
