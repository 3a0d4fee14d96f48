"""Imports point down the list of packages, and the upper ones never need torch."""

import ast
import re
import subprocess
import sys

import pytest

from benchmill.spec.registry import TASKS
from tests.support import ROOT

LIBRARY = ROOT / "workflow" / "benchmill"
LAYERS = [
    {"__init__", "__main__"},
    {"cli", "api", "plugin"},
    {"commands"},
    {"deploy", "doctor", "selftest"},
    {"pipeline"},
    {"report"},
    {"regress", "accept"},
    {"plan"},
    {"table"},
    {"config"},
    {"runner"},
    {"summary"},
    {"tasks"},
    {"runtimes"},
    {"graphs"},
    {"models"},
    {"data"},
    {"machine"},
    {"timing"},
    {"results"},
    {"spec"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    upward = []
    for path in LIBRARY.rglob("*.py"):
        own = path.relative_to(LIBRARY).parts[0].removesuffix(".py")
        if own == "tasks" and path.name.endswith("driver.py"):  # It uses the runner's loops.
            own = "runner"
        for name in imported_by(path):
            if name.startswith("benchmill.") and DEPTH[name.split(".")[1]] < DEPTH[own]:
                upward.append(f"{path.relative_to(LIBRARY)} imports {name}")
    assert upward == []


def test_only_compat_imports_snakemake():
    users = [
        path.name
        for path in LIBRARY.rglob("*.py")
        if any(name.startswith("snakemake") for name in imported_by(path))
    ]
    assert users == ["compat.py"]


def asks_for_a_task(node):
    """A test of the class of settings, a probe for their keys, or a comparison of a task's name."""
    text = ast.unparse(node) if isinstance(node, ast.Call | ast.Compare | ast.Match) else ""
    if isinstance(node, ast.Call):
        kinds = r"\w*Settings|Micro|Ranked|Together|ModelTask|Shapes"
        probe = r"(get|has)attr\([\w.]*settings, ['\"]"
        return bool(re.match(rf"is(instance|subclass)\(.*\b({kinds})\b|{probe}", text))
    if isinstance(node, ast.Match):
        return ast.unparse(node.subject).endswith(("task", "settings"))
    names = {x.value for x in ast.walk(node) if isinstance(x, ast.Constant)} if text else set()
    subject = re.search(r"\btask(\W\])? (==|!=|in|not in) ", text)
    return bool(subject) and (not names.isdisjoint(TASKS) or bool(re.search(r" in _[A-Z]", text)))


@pytest.mark.parametrize(
    "code",
    [
        "isinstance(settings, TrainingSettings)",
        "getattr(job.target.settings, 'epochs', None)",
        "m.row.task == 'matmul'",
        "values['task'] != 'inference'",
        "row.task in _SHAPES",
    ],
)
def test_a_question_about_the_task_is_recognised(code):
    assert any(map(asks_for_a_task, ast.walk(ast.parse(code))))


def test_no_code_outside_tasks_asks_which_task_it_has():
    found = [
        f"{path.relative_to(LIBRARY)}: {ast.unparse(node)}"
        for path in LIBRARY.rglob("*.py")
        if path.relative_to(LIBRARY).parts[0] != "tasks"
        for node in ast.walk(ast.parse(path.read_text()))
        if asks_for_a_task(node)
    ]
    assert found == []


@pytest.mark.parametrize(
    "code",
    [
        "import benchmill; assert len(benchmill.plan('a100')) == 222",
        "import benchmill.cli, benchmill.pipeline.snakefile, benchmill.report.pages",
        "import benchmill.runner.guard, benchmill.summary.rows",
    ],
)
def test_planning_and_reporting_import_no_torch(code):
    check = f"{code}; import sys; print('torch' in sys.modules, 'onnxruntime' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False False\n"


def test_importing_the_package_turns_telemetry_off():
    code = "import os, benchmill; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", code], env={}, text=True) == "1\n"
