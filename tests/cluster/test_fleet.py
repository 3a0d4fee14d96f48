"""Fleets: a reservation's two nodes that are up and one that is down, and patterns on three."""

from benchmill.accept.fleet import inspect
from benchmill.results.csvfile import read_rows
from benchmill.results.run import read_run
from benchmill.table.measurements import group
from tests.support import benchmill, write_config

ONCE = {"repeats": 1, "warmup_steps": 1, "steps": 2, "threads": 1, "timeout": 900}


def test_every_node_is_measured_and_one_can_be_measured_again(cluster, tmp_path):
    benchmarks = {
        "gpus": {"task": "inference", "model": "nets:mlp", "gpus": "all", "device": "cuda"},
        "host": {"task": "matmul", "size": 64},
        "lost": {"task": "inference", "model": "nets:unexportable", "runtime": "onnxruntime"},
    }
    config = write_config(tmp_path, benchmarks, defaults=ONCE, fleet="all")
    results = tmp_path / "results/test"
    run = cluster.run(config)
    rows = read_rows(results)

    assert run.returncode == 1
    up = {"gpus": "ok", "host": "ok", "lost": "not_run"}
    assert {(row.benchmark, row.node, row.status) for row in rows} == {
        *((name, node, status) for name, status in up.items() for node in ("n1", "n2")),
        *((name, "n3", "not_run") for name in up),
    }, run.output()
    for row in rows:
        if "n3" in row.node:
            assert row.reason.startswith("Slurm lists n3 as down") and "fan" in row.reason
        elif row.benchmark == "lost":
            assert "its build ended as failed" in row.reason
    assert {(row.node, row.device_id) for row in rows if row.benchmark == "gpus"} - {
        ("n3", "")
    } == {(node, f"GPU-{node}-{index}") for node in ("n1", "n2") for index in range(4)}

    # On each node one job for what can start at once, and one for what waits for the export.
    shared = [job for job in cluster.jobs() if "measure_nodes" in job.get("Comment", "")]
    assert sorted((job["ReqNodeList"], job.get("TresPerNode", "")) for job in shared) == [
        ("n1", ""),
        ("n1", "gres:gpu:4"),
        ("n2", ""),
        ("n2", "gres:gpu:4"),
    ]
    assert {job["OverSubscribe"] for job in shared} == {"NO"}

    details = read_run(results)
    assert [machine["node"] for machine in details.machines] == ["n1", "n2"]
    for row in rows:
        files = details.targets[row.target].nodes[row.node]
        assert (files.log is None) == ("n3" in row.node)
        assert files.log is None or (results / files.log).exists()
    assert (
        "4 done, 0 running, 5 failed, 0 left" in benchmill("status", results, cwd=tmp_path).stdout
    )

    cluster.forget()
    assert cluster.run(config, "--set", "only_nodes=[n2]", "--set", "only=^host").returncode == 1
    assert {job["NodeList"] for job in cluster.jobs()} == {"n2"}
    now = read_rows(results)

    def of(found, benchmark, node):
        return [row for row in found if (row.benchmark, row.node) == (benchmark, node)]

    for kept in (("host", "n1"), ("gpus", "n1"), ("gpus", "n2")):
        assert of(now, *kept) == of(rows, *kept)
    assert of(now, "host", "n2")[0].measured_at > of(rows, "host", "n2")[0].measured_at
    assert of(now, "host", "n3")[0].status == "not_run"


def test_patterns_run_over_gloo_and_a_second_round_finds_the_broken_node(cluster, tmp_path):
    link = {"task": "collective", "ranks": 1, "min_bytes": 64, "max_bytes": 64}
    benchmarks = {
        "tcp": {"task": "tcp", "pattern": "all-nodes"},
        "groups": link | {"pattern": "groups", "env": {"BROKEN_NODE": "n4"}},
    }
    config = write_config(tmp_path, benchmarks, defaults=ONCE, fleet="all")
    run = cluster.run(config, partition="net", SBATCH_CONSTRAINT="any|last", SBATCH_BATCH="last")
    rows = read_rows(tmp_path / "results/test")

    assert run.returncode == 1
    assert {(row.benchmark, row.node, row.ranks, row.status) for row in rows} == {
        ("tcp", "n1;n2;n4", 3, "ok"),
        ("groups", "n1;n2", 2, "ok"),
        ("groups", "n2;n4", 2, "failed"),
        ("groups", "n1;n4", 2, "failed"),
    }, run.output()
    nodes = ("n1", "n2", "n4")
    assert {row.case: row.value for row in rows if row.metric == "connected"} == {
        f"from={a} to={b}": 10 for a in nodes for b in nodes
    }
    # Three jobs' scripts ran on their last node by name, and the ranks still met.
    shared = [job for job in cluster.jobs() if job["NumNodes"] != "1"]
    assert sorted(job["BatchHost"] for job in shared) == ["n1", "n4", "n4", "n4"]
    assert {finding.node for finding in inspect(group(rows)).findings} == {"n4"}
