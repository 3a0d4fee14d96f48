"""Where a training step's time goes: by layer, and by phase."""

import csv
import json
import time
from pathlib import Path

import pytest
import torch

from benchmill.deploy.profile import profile_job
from benchmill.report import write_reports
from benchmill.report.charts import training
from benchmill.report.charts.drawing import Machines
from benchmill.report.layers import show_profile
from benchmill.report.phases import PHASES, bottlenecks
from benchmill.results.profile import TRACE_FILE
from benchmill.runtimes.pytorch.profile import time_layers
from benchmill.table.measurements import group
from benchmill.tasks.training.blocks import recompute
from tests.analysis.made import figure, saved
from tests.support import job_for, shared_imports

OWN = Path(__file__).with_name("own_step.py")


class Sleeping(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        time.sleep(0.05)
        return gradient


class SlowBackward(torch.nn.Linear):
    def forward(self, x):
        return Sleeping.apply(super().forward(x)).tanh()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_backward_time_goes_to_the_layer_that_made_the_node(checkpointed):
    middle = torch.nn.Sequential(SlowBackward(4, 4), torch.nn.Linear(4, 4))
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), middle, torch.nn.Linear(4, 4))
    if checkpointed:
        recompute(middle)
    times = time_layers(lambda: net(torch.ones(2, 4)).sum().backward(), net, 2, False)
    assert sum(x.ms for x in times if x.layer == "1.0" and x.backward) >= 50
    assert {x.layer for x in times if x.backward and x.operator == "mm"} == {"0", "1.0", "1.1", "2"}
    again = {x.layer for x in times if x.backward and x.operator == "linear"}
    assert again == ({"1.0", "1.1"} if checkpointed else set())


def test_ranks_are_profiled_together_and_leave_a_trace(tmp_path, capsys):
    models = {"net": {"factory": f"{OWN}:segmenter"}}
    own = {"data": f"{OWN}:in_order", "loss": f"{OWN}:dice", "batch_size": 2, "ranks": 2}
    _, job = job_for(tmp_path, task="training", models=models, model="net", **own)
    with shared_imports():
        found = profile_job(job)
    events = json.loads((job.folder / TRACE_FILE).read_bytes())["traceEvents"]
    assert {"gloo:all_reduce", "layer 0"} <= {event.get("name") for event in events}

    capsys.readouterr()
    show_profile("t", found, csv=True)
    rows = {row["layer"]: row for row in csv.DictReader(capsys.readouterr().out.splitlines())}
    assert {"0", "1", "2", "(optimizer)", "(data loader)", "(communication)"} <= rows.keys()
    halves = float(rows["2"]["forward_ms"]) + float(rows["2"]["backward_ms"])
    assert halves == pytest.approx(float(rows["2"]["ms"]), rel=0.01)


def rows_of(workers, *times):
    values = dict(zip(PHASES, times, strict=True)) | {"step_time": sum(times)}
    columns = {"task": "training", "model": "seg", "runtime": "pytorch", "precision": "fp32"}
    columns |= {"batch_size": 8, "params": json.dumps({"workers": workers})}
    values["throughput"] = 8e3 / sum(times)
    return [figure(f"w{workers}", x, metric=name, **columns) for name, x in values.items() if x]


ROWS = [
    *rows_of(0, 90, 3, 6, 0, 1),
    *rows_of(2, 30, 20, 45, 0, 5),
    *rows_of(4, 0, 30, 60, 5, 5),
    *rows_of(8, 0, 30, 65, 0, 5),
]


def test_the_sentence_names_the_longest_phase_and_a_long_wait():
    names = {m: m.row.target for m in group(ROWS)}
    assert list(bottlenecks(names)) == [
        "The bottleneck of w0 is waiting for data, at 90% of a step; try more loader workers.",
        "The bottleneck of w2 is the backward pass, at 45% of a step, and waiting for data takes "
        "30%; try more loader workers.",
        "The bottleneck of w4, w8 is the backward pass, at 60% to 65% of a step; try a narrower "
        "precision or compiling.",
    ]


def test_the_report_has_the_sentence_and_a_bar_for_each_target(tmp_path):
    measurements = group(ROWS)
    sections = {x.id: x for x in training.sections(measurements, Machines(measurements))}
    (chart,) = sections["phases"].charts
    assert {bar["name"]: bar["x"][0] for bar in chart.data} == {
        "waiting for data": 90, "forward": 3, "backward": 6, "communication": 0, "optimizer": 1,
    }  # fmt: skip
    saved(tmp_path, ROWS)
    write_reports(tmp_path)
    for page in ("report.md", "report.html"):
        assert "is waiting for data, at 90% of a step" in (tmp_path / page).read_text()
