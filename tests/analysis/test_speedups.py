import json

import pytest

from benchmill.table.derived import with_derived
from tests.analysis.made import command, figure, saved


def rate(precision, value, runtime="tensorrt", spread=0.001, **columns):
    shared = {"model": "m", "scenario": "offline", "batch_size": 32, "runtime": runtime}
    return figure(f"{runtime}-{precision}", value, spread, precision=precision, **shared | columns)


def slow(*rows):
    return {row.precision for row in with_derived(rows) if "no-speedup" in row.flags}


@pytest.mark.parametrize(
    ("narrow", "flagged"),
    [
        (rate("int8", 93), True),  # As NVIDIA's ResNet-18 with float shortcuts.
        (rate("int8", 103, spread=0.05), True),
        (rate("int8", 103), False),
        (rate("int8", 140, spread=0.9), False),
        (rate("int8", 93, flags="emulated"), False),
        (rate("int8", 93, flags="smoke"), False),
        (rate("int8", 93, runtime="pytorch"), False),
        (rate("int8", 93, batch_size=8), False),
        (rate("int8", 93, device_name="NVIDIA T4"), False),
        (rate("int8", 93, params=json.dumps({"cuda_graph": True})), False),
        (rate("int8", 93, params=json.dumps({"compile": True})), True),
        (rate("bf16", 93), False),
    ],
)
def test_a_narrower_precision_must_beat_the_wider_one(narrow, flagged):
    assert slow(rate("fp16", 100), narrow) == ({narrow.precision} if flagged else set())


def test_the_report_and_recommend_say_it_in_words(tmp_path):
    rows = with_derived([rate("fp32", 20), rate("tf32", 50), rate("fp16", 40)])
    assert slow(*rows) == {"fp16"}
    words = "tensorrt fp16 at batch 32 is no faster than tf32, at 0.80 times its speed (95%"
    assert words in command("recommend", saved(tmp_path, rows)).stdout
    command("report", tmp_path)
    assert words in (tmp_path / "report.md").read_text().replace("\\", "")
