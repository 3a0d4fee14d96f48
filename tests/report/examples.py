"""Invented runs that hold something for every section of a report."""

import json
import math
import random

from benchmarks.invented import Inventor
from benchmill.results.csvfile import write_rows
from benchmill.results.run import RunInfo, TargetFiles
from benchmill.results.samples import (
    CaseSamples,
    DeviceSamples,
    Findings,
    Reading,
    Repeat,
    Samples,
    Series,
)
from tests.analysis.made import ended, figure

NASTY = "</script><img src=x><a href=x>y</a> <b>z</b> | [a](b) *c* @team"
LOG = "".join(f"line {number} of the log\n" for number in range(200))


def nasty_rows():
    """Markup in every place that holds a user's text."""
    shared = {"model": NASTY, "scenario": "online", "metric": "latency_mean", "runtime": NASTY}
    return [
        figure("a", 4, params=json.dumps({"data_dir": NASTY}), **shared),
        figure("b", 8, flags=NASTY, **shared),
        ended("bad", "failed", reason=NASTY),
    ]


def save(folder, rows, name=None, software=None, config=None, nodes=False):
    """A run's folder, with a log for each failure."""
    write_rows(folder / "results.csv", rows)
    files = {}
    for row in rows:
        own = files.setdefault(row.target, TargetFiles(folder=f"t/{len(files)}", log=None))
        if nodes:
            own = own.nodes.setdefault(
                row.node, TargetFiles(folder=f"{own.folder}/{row.node}", log=None)
            )
        if row.fails and row.status != "not_run":
            own.log = f"{own.folder}/log"
            (folder / own.folder).mkdir(parents=True, exist_ok=True)
            (folder / own.log).write_text(f"{LOG}{row.node}: {row.reason}\n")
    run = RunInfo(
        name=name or folder.name,
        config=config or {"benchmarks": {"b": {"task": "matmul"}}},
        software=software or {"torch": "2.14.1"},
        machines=[{"node": "node1", "cpu": "EPYC", "cpus": 64, "gpus": {"driver": "580.1"}}],
        targets=files,
    )
    run.save(folder)
    return run


def workstation(folder, models=("resnet50", "bert-base", "vit-b16"), more=(), seed=0, **machine):
    """One node of 8 GPUs, with single calls for its online targets and a monitored burn-in."""
    inventor, dice = Inventor(seed, **machine), random.Random(seed)
    rows = [*inventor.inference(36 * len(models), models), *inventor.training(), *inventor.fleet(1)]
    run = save(folder, [*more, *rows])
    for row in rows:
        if (row.scenario, row.metric) == ("online", "latency_p50"):
            calls = [int(row.value * 1e6 * dice.lognormvariate(0, 0.06)) for _ in range(300)]
            case = CaseSamples(series={"calls": Series.of(calls)})
            repeats = [Repeat(pid=1, measuring_seconds=0, cases={"": case})]
            devices = [DeviceSamples(device=row.device, device_name="", repeats=repeats)]
            Samples(node="", measured_at="", start_method="", software={}, devices=devices).save(
                folder / run.targets[row.target].folder
            )
    burning = [row for row in rows if row.target.startswith("matmul-fp16")]
    readings = [
        Reading(
            time=1e9 + second,
            device_id=uuid,
            power_w=min(90 + 60 * second, 385) + dice.gauss(0, 4),
            power_limit_w=400,
            temperature=round(35 + (33 + index) * (1 - math.exp(-second / 60))),
        )
        for second in range(300)
        for index, uuid in enumerate(dict.fromkeys(row.device_id for row in burning))
    ]
    home = folder / run.targets[burning[0].target].folder
    home.mkdir(parents=True, exist_ok=True)
    (home / "monitor.jsonl").write_text("".join(f"{r.model_dump_json()}\n" for r in readings))
    return rows


def demo(folder):
    """The demo's targets on a CPU, with random weights and a few flags."""
    inventor = Inventor(device_name="AMD EPYC 9B45 128-Core Processor")
    rows = [*inventor.inference(72, ["resnet50", "bert-base"]), *inventor.hardware()]
    rows = [row for row in rows if row.runtime != "tensorrt" and row.batch_size != 64]
    rows = [row for row in rows if row.precision in ("fp32", "int8")]
    rows += [row for row in inventor.training() if row.ranks == 1 and row.precision == "tf32"]
    for row in rows:
        row.device, row.device_id = "cpu", ""
        if row.model:
            sizes = {"seq_len": 128} if row.model == "bert-base" else {"image_size": 224}
            layout = {"memory_format": "channels_last"} if row.model == "resnet50" else {}
            row.params = json.dumps({"weights": "random"} | sizes | layout)
            row.flags = "partly-quantized;noisy" if row.precision == "int8" else ""
    run = save(folder, rows)
    times = {"Conv": 5.0, "MatMul": 2.0, "Relu": 1.0, "Transpose": 0.5, "LayerNormalization": 0.5}
    findings = Findings(evidence={"operator_ms": times})
    repeats = [Repeat(pid=1, measuring_seconds=0, cases={})]
    devices = [DeviceSamples(device="cpu", device_name="", repeats=repeats, findings=findings)]
    for target in {row.target for row in rows if row.scenario}:
        samples = Samples(node="", measured_at="", start_method="", software={}, devices=devices)
        samples.save(folder / run.targets[target].folder)


def troubled_fleet(folder, nodes):
    """node2 has a slow GPU, node3 lacks one, and the last node is down."""
    inventor = Inventor()
    rows = list(inventor.fleet(nodes - 1, {("node2", 5): 0.88}))
    rows = [row for row in rows if (row.node, row.device) != ("node3", "cuda:7")]
    down = {"node": f"node{nodes}", "status": "not_run", "reason": "the node is down"}
    blank = dict.fromkeys(("device", "device_name", "device_id", "case", "metric", "flags"), "")
    rows += [
        type(row).model_validate(
            row.model_dump(exclude={"value", "ci_low", "ci_high"}) | blank | down
        )
        for row in {row.target: row for row in rows}.values()
    ]
    save(folder, rows, nodes=True)
    return rows
