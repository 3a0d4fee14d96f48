"""The time of `diagnose` for 1,000 nodes of 2,000 metrics each, against reading them."""

import json
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.meter import cost

_RANKS = 8
_RULES: dict[str, dict[str, object]] = {
    "slow": {"function": "variance", "criteria": "lambda x: x < -0.05", "metrics": "b/.*"},
    "absent": {"function": "failure_check", "criteria": "lambda x: x <= 0", "metrics": "b/.*"},
    "values": {"store": True, "metrics": "b/m0:.*"},
    "uneven": {
        "function": "multi_rules",
        "criteria": "lambda s: min(s['values'].values()) / max(s['values'].values()) < 0.9",
    },
}


def report(nodes: int = 1000, metrics: int = 2000, rounds: int = 3) -> None:
    """Two rules test every value, and one node in twenty is slow in all of them."""
    keys = [f"b/m{index // _RANKS}:{index % _RANKS}" for index in range(metrics)]
    values = np.random.default_rng(0).normal(100, 1, (nodes, metrics))
    values[::20] *= 0.8
    rules = {name: rule | {"categories": name} for name, rule in _RULES.items()}
    with tempfile.TemporaryDirectory(prefix="benchmill-") as name:
        results, rule_file, baseline = (
            Path(name, file) for file in ("r.jsonl", "r.yaml", "b.json")
        )
        with results.open("w") as file:
            for node, row in enumerate(values.tolist()):
                print(
                    json.dumps({"node": f"n{node}"} | dict(zip(keys, row, strict=True))), file=file
                )
        rule_file.write_text(json.dumps({"superbench": {"rules": rules}}))
        baseline.write_text(json.dumps(dict.fromkeys(keys, 100)))
        reading = "import sys, pandas; pandas.read_json(sys.argv[1], lines=True)"
        flags = "--rules", str(rule_file), "--baseline", str(baseline), "--csv"
        seconds = [
            (
                cost("-c", reading, str(results))[0],
                cost("-m", "benchmill", "diagnose", results, *flags, codes=[1])[0],
            )
            for _ in range(rounds)
        ]
        pandas, ours = map(median, zip(*seconds, strict=True))
        print(f"{nodes:,} nodes of {metrics:,} metrics, {results.stat().st_size / 1e6:.0f} MB")
        print(f"pandas starts and reads it in {pandas:.2f} s; the median of {rounds}, in turns")
        print(f"benchmill diagnose: {ours:.2f} s, {ours / pandas:.1f} times that")
