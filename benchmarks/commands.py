"""The seconds of every command and API function, on a small input and on one ten times as large."""

import json
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import yaml

from benchmarks.invented import Inventor
from benchmarks.meter import cost
from benchmarks.reports import write_run

# What it is, what its input is made of and how many at scale 1, and the arguments of `benchmill`.
# Each may need what those before it have made.
_COMMANDS = (
    ("plan", "targets", 120, "plan matrix.yaml"),
    ("convert", "benchmarks", 12, "convert superbench.yaml"),
    ("report", "targets", 144, "report night0"),
    ("recommend", "targets", 144, "recommend night0"),
    ("compare", "targets", 144, "compare night0 night1"),
    ("trend", "targets in 6 runs", 144, f"trend {' '.join(f'night{n}' for n in range(6))}"),
    ("fleet", "nodes", 6, "fleet nodes"),
    ("summarize", "nodes", 6, "summarize nodes"),
    ("baseline", "nodes", 6, "baseline nodes"),
    ("diagnose", "nodes", 6, "diagnose nodes --rules rules.yaml"),
    ("run", "targets", 1, "run sizes.yaml"),
    ("run, when done", "targets", 1, "run sizes.yaml"),
    ("status", "targets", 1, "status results/sizes"),
    ("ab", "layers", 3, "ab stack.yaml stack.yaml"),
    ("run with an export", "layers", 3, "run stack.yaml"),
    ("profile", "layers", 3, "profile results/stack stack"),
    ("export", "layers", 3, "export results/stack stack --output shipped"),
    ("tune", "layers", 3, "tune stack.yaml --output tuned"),
    ("clean", "layers", 3, "clean results"),
)
_FUNCTIONS = (
    ("plan()", "targets", 120, "plan('matrix.yaml')"),
    ("load_results()", "targets", 144, "load_results('night0')"),
    ("run()", "targets", 1, "run('sizes.yaml', {'fresh': True})"),
)
_WITHOUT_INPUT = ("--help", "schema", "doctor", "selftest --only matmul")
# A finding, such as a slower target among made-up ones, is no failure of the command.
_JUDGING = ("compare", "fleet", "diagnose", "ab", "selftest")


def report(*names: str) -> None:
    with tempfile.TemporaryDirectory(prefix="benchmill-") as temporary:
        folders = [_inputs(Path(temporary, str(scale)), scale) for scale in (1, 10)]
        print("| Command | Input | Seconds | Ten times the input |\n|---|---|---|---|")
        for name, unit, count, arguments in _lines():
            if not names or name in names:
                codes = (0, 1) if name.split()[0] in _JUDGING else (0,)
                used = folders if unit else folders[:1]
                spent = [f"{cost(*arguments, folder=x, codes=codes).seconds:.1f}" for x in used]
                size = f"{count} {unit}" if unit else ""
                print(f"| `{name}` | {size} | {' | '.join([*spent, ''][:2])} |", flush=True)


def _lines() -> Iterator[tuple[str, str, int, list[str]]]:
    for name, unit, count, line in chain(_COMMANDS, ((x, "", 0, x) for x in _WITHOUT_INPUT)):
        yield name, unit, count, ["-m", "benchmill", *line.split()]
    for name, unit, count, call in _FUNCTIONS:
        yield name, unit, count, ["-c", f"import benchmill; benchmill.{call}"]


def _inputs(folder: Path, scale: int) -> Path:
    folder.mkdir()
    for night in range(6):
        when = {"measured_at": f"2026-03-0{night + 1}T09:00:00Z"}
        rows = Inventor(night).inference(144 * scale)
        write_run(folder / f"night{night}", (row.model_copy(update=when) for row in rows))
    write_run(folder / "nodes", Inventor().fleet(6 * scale))
    inference = {"task": "inference", "runtime": "onnxruntime"}
    batches = {"scenario": "offline", "batch_size": list(range(1, 40 * scale + 1))}
    matrix = inference | batches | {"model": ["mobilenet_v2", "vgg13", "bert-large"]}
    sizes = {"task": "matmul", "size": [96 + 8 * n for n in range(scale)], "budget": 1}
    stack = {"model": "stack", "budget": 3, "env": {"LAYERS": str(3 * scale)}}
    models = {"stack": {"factory": f"{Path(__file__).with_name('stack.py')}:build"}}
    trained = {"enable": True, "frameworks": ["pytorch"], "models": ["resnet50"]}
    benchmarks = {
        f"resnet_models:b{n}": trained | {"parameters": {"batch_size": n + 1}}
        for n in range(12 * scale)
    }
    rule = {
        "function": "value",
        "criteria": "lambda x: x < 0",
        "categories": "c",
        "metrics": "matmul/.*",
    }
    files = {
        "matrix": {"benchmarks": {"b": matrix}},
        "sizes": {"device": "cpu", "benchmarks": {"b": sizes}},
        "stack": {"device": "cpu", "models": models, "benchmarks": {"b": inference | stack}},
        "superbench": {"version": "v0.12", "superbench": {"benchmarks": benchmarks}},
        "rules": {"superbench": {"rules": {"negative": rule}}},
    }
    for name, content in files.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(content))))
    return folder
