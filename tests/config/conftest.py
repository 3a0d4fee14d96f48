import json

import pytest

from benchmill.config import SUMMARY_FILE, load_suite, parse_overrides
from benchmill.config.superbench.summary import write_summary
from benchmill.results.rows import status_row
from benchmill.results.run import RunInfo, TargetFiles
from benchmill.results.samples import (
    MONITOR_FILE,
    Samples,
)
from benchmill.results.status import Status
from benchmill.summary.rows import summarise
from tests.config.made_samples import declared_only


@pytest.fixture
def load(tmp_path):
    def load(text, *pairs, encoding="utf-8"):
        path = tmp_path / "mine.yaml"
        path.write_bytes(text.encode(encoding))
        return load_suite(path, parse_overrides(pairs))

    return load


@pytest.fixture
def summary(load, tmp_path):
    def summary(text, *results, nodes=("n1",), readings=()):
        """`results` has, for each target, its devices or the status that it ended with."""
        suite = load(text)
        rows, run = [], RunInfo(name="x", config={}, software={}, machines=[])
        for target, result in zip(suite.targets, results, strict=True):
            files = run.targets[target.name] = TargetFiles(
                folder=f"{target.name}/{nodes[0]}", log=None
            )
            for node in nodes:
                if isinstance(result, Status):
                    rows.append(status_row(target, result, "why", node=node))
                    continue
                folder = tmp_path / target.name / node
                files.nodes[node] = TargetFiles.of(tmp_path, folder, None)
                devices = result[node] if isinstance(result, dict) else result
                devices = [declared_only(device, target) for device in devices]
                samples = Samples(
                    node=node, measured_at="", start_method="", software={}, devices=devices
                )
                samples.save(folder)
                (folder / MONITOR_FILE).write_text(
                    "".join(f"{r.model_dump_json()}\n" for r in readings)
                )
                rows += summarise(target, samples, [])
        write_summary(tmp_path, json.loads(json.dumps(suite.summary)), rows, run)
        lines = map(json.loads, (tmp_path / SUMMARY_FILE).read_text().splitlines())
        found = {line.pop("node"): line for line in lines}
        return found if len(found) > 1 else found["n1"]

    return summary
