"""A small matrix through profiles/slurm, on a real Slurm whose GPUs are fake."""

import json

from benchmill.results.csvfile import read_rows
from benchmill.results.samples import read_samples
from tests.support import write_config

ONCE = {"repeats": 1, "warmup_steps": 1, "steps": 2}
MLP = {"task": "inference", "model": "nets:mlp", "threads": 1}


def named(jobs, words):
    (job,) = [job for job in jobs if job.get("Comment", "").startswith(f"rule_{words}")]
    return job


def test_a_matrix_gets_what_it_needs_from_slurm(cluster, tmp_path):
    folder = tmp_path / "my $runs"
    folder.mkdir()
    benchmarks = {
        "pair": MLP | {"gpus": 2, "timeout": 600},
        "graph": MLP | {"runtime": "onnxruntime", "device": "cpu"},
        "engine": MLP | {"runtime": "tensorrt"},
        "skipped": MLP | {"runtime": "tensorrt", "device": "cpu"},
        "train": MLP | {"task": "training", "nodes": 2, "batch_size": 4},
    }
    config = write_config(folder, benchmarks, device="cuda", defaults=ONCE)
    site = {"resources": ["gpu_model=a100-sxm4", "slurm_extra='--nice=7'"], "SBATCH_ACCOUNT": "lab"}
    run = cluster.run(config, **site)
    rows, jobs = read_rows(folder / "results/test"), cluster.jobs()
    of = {name: [row for row in rows if row.benchmark == name] for name in benchmarks}

    # TensorRT cannot build on these GPUs, which stops nothing else.
    assert run.returncode == 1
    assert {name: {row.status for row in own} for name, own in of.items()} == {
        "pair": {"ok"},
        "graph": {"ok"},
        "engine": {"not_run"},
        "skipped": {"skipped"},
        "train": {"ok"},
    }, run.output()
    assert "its engine job ended as failed" in of["engine"][0].reason

    assert len(jobs) == 6  # The probe, an export, an engine, and none for the skipped target.
    assert {(job["Partition"], job["Account"], job["Nice"]) for job in jobs} == {
        ("gpu", "lab", "7")
    }
    export, engine = named(jobs, "export"), named(jobs, "engine")
    pair, graph, train = (named(jobs, f"measure_wildcards_{n}") for n in ("pair", "graph", "train"))
    asked = [job.get("TresPerNode", job.get("TresPerJob")) for job in (export, engine, pair, graph)]
    assert asked == [None, "gres:gpu:a100-sxm4:1", "gres:gpu:a100-sxm4:2", None]
    assert (export["OverSubscribe"], export["NumCPUs"]) == ("OK", "4")
    assert {job["OverSubscribe"] for job in (engine, pair, graph, train)} == {"NO"}
    assert (pair["TimeLimit"], pair["NumCPUs"], pair["MinMemoryNode"]) == (
        "00:15:00",
        "8",
        "14400M",
    )
    assert train["TimeLimit"] == "01:30:00"  # Nothing bounds it but the QOS.

    node = pair["NodeList"]
    assert {(row.node, row.device_id) for row in of["pair"]} == {
        (node, f"GPU-{node}-{index}") for index in (0, 1)
    }
    assert (train["NodeList"], train["TresPerNode"]) == ("n[1-2]", "gres:gpu:a100-sxm4:1")
    assert {(row.node, row.ranks, row.device_id) for row in of["train"]} == {
        ("n1;n2", 2, "GPU-n1-0;GPU-n2-0")
    }
    (samples,) = (folder / "results/test/targets").glob("train-*/*/samples.json")
    (repeat,) = read_samples(samples.parent).devices[0].repeats
    # The monitor of the node that does not run the job's script adds to the ranks' one reading.
    (other,) = {"n1", "n2"} - {train["BatchHost"]}
    assert sum(reading.device_id == f"GPU-{other}-0" for reading in repeat.readings) > 1
    (machine,) = json.loads((folder / "results/test/run.json").read_text())["machines"]
    assert [gpu["name"] for gpu in machine["gpus"]["usable"]] == ["Fake A100"] * 4

    # Nothing is measured again, on whichever node the probe lands, until the GPUs change.
    cluster.forget()
    only = ["--set", "only=^(pair|graph)"]
    assert cluster.run(config, *only, **site, CARD_NAME="Fake H100").returncode == 0
    assert len(cluster.jobs()) == 2
    assert named(cluster.jobs(), "measure_wildcards_pair")
    now = {row.device_name for row in read_rows(folder / "results/test") if row.benchmark == "pair"}
    assert now == {"Fake H100"}
    (old,) = (folder / "results/test/history").glob("*.csv")
    assert read_rows(old) == rows


def test_a_group_is_one_job_on_one_node(cluster, tmp_path):
    benchmarks = {"mm": {"task": "matmul", "size": 32, "precision": ["fp32", "fp64"]}}
    defaults = ONCE | {"env": {"A_TOKEN": "MADEUP"}}  # A job that does not get it fails.
    run = cluster.run(write_config(tmp_path, benchmarks, defaults=defaults, interleave=True))
    assert run.returncode == 0, run.output()
    written = (path for path in tmp_path.glob("*/**/*") if path.is_file())
    assert not any(b"MADEUP" in path.read_bytes() for path in written)
    paired = [row for row in read_rows(tmp_path / "results/test") if row.metric == "speedup"]
    assert len(paired) == 2 and paired[0].node == paired[1].node
    assert named(cluster.jobs(), "measure_group")
