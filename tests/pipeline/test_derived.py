import json
import math

import pytest

from benchmill.results.rows import Row
from benchmill.table.derived import with_derived


def target(name, ranks, step_ms, batch=10, **params):
    shared = {"benchmark": "b", "task": "training", "status": "ok", "device": "cuda:0"}
    values = {"step_time": step_ms, "throughput": 1000 * batch * ranks / step_ms}
    return [
        Row(
            **shared,
            target=name,
            ranks=ranks,
            batch_size=batch,
            params=json.dumps(params),
            metric=metric,
            value=value,
            ci_high=value * 1.03,
        )
        for metric, value in values.items()
    ]


def test_scaling_and_rays_ratio():
    rows = with_derived(
        target("one", 1, 100)
        + target("eight", 8, 125)
        + target("other", 8, 125, batch=20)
        + target("bound", 8, 110, gpu_affinity="socket")
        + target("ray-one", 1, 110, launcher="ray")
        + target("ray-eight", 8, 150, launcher="ray")
    )
    derived = {(r.target, r.metric): r for r in rows if r.metric not in ("step_time", "throughput")}
    assert {key: row.value for key, row in derived.items()} == pytest.approx(
        {
            ("eight", "scaling_efficiency"): 0.8,
            ("bound", "scaling_efficiency"): 100 / 110,
            ("ray-one", "ray_ratio"): 1.1,
            ("ray-eight", "ray_ratio"): 1.2,
            ("ray-eight", "scaling_efficiency"): 110 / 150,
        }
    )
    assert derived["eight", "scaling_efficiency"].ci_high == pytest.approx(
        0.8 * math.exp(0.03 * 2**0.5)
    )
    assert {row.target: row.flags for row in rows if row.flags} == {"ray-eight": "slow-launcher"}
