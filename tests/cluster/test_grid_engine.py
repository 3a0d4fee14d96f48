"""profiles/grid-engine, on a real Grid Engine."""

import subprocess
import sys

import psutil

from benchmill.planning.progress import progress_of
from benchmill.results.csvfile import read_rows
from tests.cluster.conftest import NAMESPACES, PATH, private_namespace
from tests.pipeline.test_schedulers import MATMUL, ONCE, script
from tests.support import ROOT, wait_until, write_config

PROGRAMS = ("sge_qmaster", "sge_execd", "qsub", "ip", "unshare", "nsenter")
HOLD = """case $1 in *snakejob*) echo '#$ -h' >>"$1";; esac; exec {submit} "$1" """


def test_a_killed_run_is_completed_after_one_of_its_jobs_is_deleted(tmp_path):
    config = write_config(tmp_path, {"a": MATMUL, "b": MATMUL}, defaults=ONCE, interleave=False)
    folder = tmp_path / "results/test"
    with private_namespace("tests.cluster.grid_engine", tmp_path, PROGRAMS, {"PATH": PATH}) as pid:
        inside = ["nsenter", f"--target={pid}", *NAMESPACES, "env", f"--chdir={tmp_path}"]
        run = [*inside, sys.executable, "-m", "benchmill", "run", config, "--profile=grid-engine"]
        run += ["--seconds-between-status-checks=1"]

        def ask(*command):
            return subprocess.check_output([*inside, *command], text=True)

        def held():
            ids = [line.split()[0] for line in ask("qstat").splitlines() if "snakejob" in line]
            return len(ids) == 2 and ids

        # All but the probe are held, so that none ends before the run is killed.
        submit = f"{ROOT}/profiles/grid-engine/submit"
        hold = script(tmp_path / "hold", HOLD.format(submit=submit))
        flags = ["--latency-wait=1", f"--cluster-generic-submit-cmd={hold}"]
        first = subprocess.Popen([*run, *flags])
        deleted, left = wait_until(held, first)
        assert "exclusive=true" in ask("qstat", "-j", left)
        ask("qdel", deleted)
        wait_until(lambda: any("deleted" in x.reason for x in progress_of(folder).targets), first)
        psutil.Process(first.pid).children()[0].kill()
        first.wait()

        again = subprocess.run([*run, "--rerun-incomplete"], capture_output=True, text=True)
        assert again.returncode == 0, again.stdout + again.stderr
        assert f"cancelled the jobs {left}," in again.stderr
    found = {(row.benchmark, row.node, row.status) for row in read_rows(folder)}
    assert found == {("a", "node1", "ok"), ("b", "node1", "ok")}
