"""Jobs that Slurm ends, a node that goes down, and a run that is killed."""

import re
import shlex
import time

import psutil

from benchmill.results.csvfile import read_rows
from tests.analysis.made import command, records
from tests.support import wait_until, write_config

ONCE = {"repeats": 1, "warmup_steps": 1, "steps": 2, "threads": 1}


def hanging(log, seed):
    """With one seed they would share a model, and take turns to build it."""
    return {"task": "inference", "model": "nets:hangs", "seed": seed, "env": {"CALL_LOG": str(log)}}


def running(cluster, words):
    jobs = [job for job in cluster.jobs() if words in job.get("Comment", "")]
    (job,) = [job["JobId"] for job in jobs if job["JobState"] == "RUNNING"]
    return job


def test_a_kill_a_time_limit_and_a_cancel(cluster, tmp_path):
    slow, gone = tmp_path / "slow", tmp_path / "gone"
    benchmarks = {"slow": hanging(slow, 1), "gone": hanging(gone, 2)}
    config = write_config(tmp_path, benchmarks, defaults=ONCE, interleave=False)  # A job each.
    killed = cluster.start(config)
    wait_until(lambda: slow.exists() and gone.exists(), killed)
    old = {running(cluster, name) for name in ("slow", "gone")}  # At once, on the two nodes.
    (snakemake,) = psutil.Process(killed.pid).children()
    snakemake.kill()
    killed.wait()
    slow.unlink()
    gone.unlink()

    run = cluster.start(config, "--rerun-incomplete")
    wait_until(lambda: slow.exists() and gone.exists(), run)
    assert {job["JobState"] for job in cluster.jobs() if job["JobId"] in old} == {"CANCELLED"}
    # Slurm counts in minutes, so the limit is brought forward rather than waited for.
    cluster.ask("scontrol", "update", f"JobId={running(cluster, 'slow')}", "EndTime=now+2")
    cluster.ask("scancel", running(cluster, "gone"))
    assert run.wait(600) == 1

    rows = {row.benchmark: row for row in read_rows(tmp_path / "results/test")}
    assert (rows["slow"].status, rows["gone"].status) == ("timeout", "failed")
    assert "reached its time limit" in rows["slow"].reason
    assert "was cancelled" in rows["gone"].reason
    assert {row.node for row in rows.values()} == {"n1", "n2"}
    assert [line for line in cluster.command_lines() if "benchmill.runner" in line] == []


def test_nodes_that_are_held_back_or_drained_hold_nothing_up(cluster, tmp_path):
    config = write_config(
        tmp_path, {"m": {"task": "matmul", "size": 64}}, defaults=ONCE, fleet="all", max_wait=6
    )
    results = tmp_path / "results/test/results.csv"
    # These leave room for a probe, but not for a job that needs the whole node.
    others = [
        cluster.submit("--partition=net", f"--nodelist={n}", "--mem=100") for n in ("n2", "n4")
    ]
    run = cluster.start(config, partition="net")

    def rows():
        return {row.node: row for row in read_rows(results)} if results.exists() else {}

    try:
        wait_until(lambda: any("wildcards_n2" in j.get("Comment", "") for j in cluster.jobs()), run)
        cluster.ask("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=smoke")
        early = wait_until(lambda: (now := rows()) and now["n1"].status == "ok" and now, run)
        assert "had not finished" in early["n4"].reason
        assert run.wait(600) == 1
    finally:
        cluster.ask("scancel", *others)
        cluster.ask("scontrol", "update", "NodeName=n2", "State=RESUME")
    assert [row.status for row in rows().values()] == ["ok", "not_run", "not_run"]
    assert re.fullmatch(r"Slurm lists n2 as draining\$? \(smoke\)", rows()["n2"].reason)
    assert re.search(r"did not start in 6 s .* reason is \w+", rows()["n4"].reason)
    assert re.search(r"note: waiting for jobs? .* on .*n4.*: \w+", run.output())
    listed = command("fleet", results, "--hostlist")
    assert (listed.exit_code, listed.stdout) == (1, "\n")
    again = shlex.split(listed.stderr.splitlines()[-1])
    assert again == ["benchmill", *run.args[run.args.index("run") :], "--set", "only_nodes=[n2,n4]"]


def test_a_busy_queue_is_waited_for_and_fails_no_node(cluster, tmp_path):
    benchmarks = {"m": {"task": "matmul", "size": 64}, "t": {"task": "tcp", "pattern": "all-nodes"}}
    marks = {"floors": [{"task": "matmul", "metric": "flops", "min": 1e-12}]}
    config = write_config(tmp_path, benchmarks, defaults=ONCE, fleet=["n1", "n2"], pass_marks=marks)
    results = tmp_path / "results/test/results.csv"
    run = cluster.start(config, partition="net", DEFAULT_MAX_WAIT="1")

    def jobs(count):
        ours = (job for job in cluster.jobs() if "measure_nodes" in job.get("Comment", ""))
        return [job for job in ours if job["NumNodes"].startswith(count)]

    def done():
        rows = read_rows(results) if results.exists() else []
        return {row.node for row in rows if row.status == "ok"}

    wait_until(lambda: any(job["NodeList"] == "n2" for job in jobs("1")), run)
    other = cluster.submit("--partition=net", "--nodelist=n2", "--exclusive", "--priority=TOP")
    try:
        wait_until(lambda: done() == {"n1", "n2"} and jobs("2"), run)
        time.sleep(5)
        (waiting,) = jobs("2")
        assert (waiting["JobState"], waiting["Reason"]) == ("PENDING", "Resources")
        listed = command("fleet", results, "--hostlist")
        assert (listed.exit_code, listed.stdout) == (1, "\n")
        assert listed.stderr.endswith("'only_nodes=[n1,n2]'\n")
    finally:
        cluster.ask("scancel", other)
    assert run.wait(600) == 0, run.output()
    assert [(job["JobId"], job["JobState"]) for job in jobs("2")] == [
        (waiting["JobId"], "COMPLETED")
    ]
    assert command("fleet", results).stdout.endswith("2 of 2 nodes pass.\n")


def test_a_node_that_fails_and_a_job_that_is_preempted_are_named_as_causes(cluster, tmp_path):
    log = tmp_path / "calls"
    config = write_config(tmp_path, {"lost": hanging(log, 1)}, defaults=ONCE, fleet=["n1", "n2"])
    run = cluster.start(config)
    statuses = (tmp_path / "results/test/targets").glob
    try:
        wait_until(lambda: log.exists() and len(list(statuses("*/*/status.json"))) == 2, run)
        cluster.ask("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=smoke")
        urgent = cluster.submit("--partition=urgent", "--exclusive", "--mem=100")
        assert run.wait(600) == 1
        cluster.ask("scancel", urgent)
    finally:
        cluster.ask("scontrol", "update", "NodeName=n2", "State=RESUME")
    preempted, lost = read_rows(tmp_path / "results/test")
    assert [(row.node, row.status) for row in (preempted, lost)] == [
        ("n1", "failed"),
        ("n2", "failed"),
    ]
    assert preempted.reason.endswith("was preempted")
    assert (preempted.flags, lost.flags) == ("interrupted", "")
    verdicts = records(command("fleet", tmp_path / "results/test", "--verdicts"))
    assert verdicts[0]["verdict"] == "untested"
    assert re.search(r"lost its node: Slurm lists n2 as down\$? \(smoke\)$", lost.reason)
    assert [line for line in cluster.command_lines() if "benchmill.runner" in line] == []


def test_a_job_that_can_never_start_ends_the_run_with_slurms_reason(cluster, tmp_path):
    config = write_config(tmp_path, {"m": {"task": "matmul", "size": 64}}, defaults=ONCE)
    cluster.ask("scontrol", "update", "PartitionName=net", "State=DOWN")
    try:
        run = cluster.run(config, partition="net")
    finally:
        cluster.ask("scontrol", "update", "PartitionName=net", "State=UP")
    assert run.returncode == 2
    assert "can never start: Slurm's reason is PartitionDown" in run.output()
    assert {job["JobState"] for job in cluster.jobs()} == {"CANCELLED"}
