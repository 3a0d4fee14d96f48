"""Imports point down the list of packages, and the upper ones never need torch."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

import pytest

from benchmill.runtimes.registry import RUNTIMES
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
    {"planning"},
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
TREES = {path.relative_to(LIBRARY): ast.parse(path.read_text()) for path in LIBRARY.rglob("*.py")}
TASK_NAMES = {*TASKS, "hardware"}
OWN_TO_TASKS = {*TASK_NAMES, "a task"}
PROBES = ("isinstance", "issubclass", "getattr", "hasattr")
PROBE = (
    r"is\w+\(.*\b(\w*Settings|Micro|Ranked|Together|ModelTask|Shapes)\b"
    r"|\w+attr\([\w.]*settings, ['\"]"
)
# In these files such words are another tool's values, or the names of pip's packages.
FOREIGN_NAMES = (
    "config/superbench/", "config/convnets.py", "machine/software.py", "machine/cuda_install.py",
)  # fmt: skip


def imported_by(path):
    for node in ast.walk(TREES[path.relative_to(LIBRARY)]):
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


def modules_imported(node, names):
    """Function-level imports count. Those under `if TYPE_CHECKING` never run, and do not."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        node = ast.Module(node.orelse, [])
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        own = (f"{node.module}.{alias.name}" for alias in node.names)
        yield from (name if name in names else node.module for name in own)
    for child in ast.iter_child_nodes(node):
        yield from modules_imported(child, names)


def circle_among(trees):
    graph = {name: set(modules_imported(tree, trees)) - {name} for name, tree in trees.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


@pytest.mark.parametrize(
    ("code", "is_circle"),
    [
        ("from p import a", True),
        ("def f():\n from p.a import g", True),
        ("if TYPE_CHECKING:\n import p.a", False),
    ],
)
def test_an_import_circle_is_recognised(code, is_circle):
    trees = {"p.a": ast.parse("from p.b import f"), "p.b": ast.parse(code)}
    assert bool(circle_among(trees)) == is_circle


def test_no_modules_import_each_other_in_a_circle():
    names = {path: ".".join(["benchmill", *path.with_suffix("").parts]) for path in TREES}
    assert circle_among({names[p].removesuffix(".__init__"): TREES[p] for p in TREES}) is None


def test_no_class_name_is_defined_twice():
    homes = defaultdict(list)
    for path, tree in TREES.items():
        for node in (node for node in tree.body if isinstance(node, ast.ClassDef)):
            homes[node.name.lstrip("_")].append(str(path))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def strings_in(node, constants):
    """The strings that an expression lists, also through the constants of its module."""
    if isinstance(node, ast.Name):
        return strings_in(constants[node.id], {}) if node.id in constants else set()
    if isinstance(node, ast.Constant | ast.MatchValue):
        return {node.value} if isinstance(node, ast.Constant) else strings_in(node.value, constants)
    parts = [x for field in ("elts", "keys", "patterns") for x in getattr(node, field, ())]
    return {text for part in parts for text in strings_in(part, constants)}


def switches_in(tree):
    """Yield each test of which task or runtime it has, with the names that it asks for.

    A task's name is often an ordinary word, so it counts only beside `task` or `section`.
    """
    assigned = (node for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign))
    constants = {ast.unparse(getattr(x, "target", None) or x.targets[0]): x.value for x in assigned}
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
        elif isinstance(node, ast.Match):
            sides = [node.subject, *(case.pattern for case in node.cases)]
        elif isinstance(node, ast.Subscript):
            sides = [node.value, node.slice]
        elif isinstance(node, ast.Dict):
            if len(names := strings_in(node, {}) & set(RUNTIMES)) > 1:
                yield node, names
            continue
        elif isinstance(node, ast.Call):
            sides = [getattr(node.func, "value", None), *node.args[:1]]
            sides = sides if getattr(node.func, "attr", "") in ("get", "startswith") else []
            if getattr(node.func, "id", "") in PROBES and re.match(PROBE, ast.unparse(node)):
                yield node, {"a task"}
        else:
            continue
        strings = {text for side in sides for text in strings_in(side, constants)}
        names = strings & set(RUNTIMES)
        if strings & TASK_NAMES and re.search(r"\b(task|section)\b", ast.unparse(node)):
            names |= strings & TASK_NAMES
        if names:
            yield node, names


@pytest.mark.parametrize(
    "code",
    [
        "isinstance(settings, TrainingSettings)",
        "getattr(job.target.settings, 'epochs', None)",
        "m.row.task == 'matmul'",
        "values['task'] != 'inference'",
        "m.display.section == 'inference'",
        "'hardware' != section",
        "display.section in ('training', 'generation')",
        "_SHAPES = {'gemm-shapes', 'conv-shapes'}; row.task in _SHAPES",
        "{'training': 1, 'matmul': 2}.get(row.task)",
        "_TITLES = {'training': 1}; _TITLES[display.section]",
        "match row.task:\n case 'copy' | 'disk': pass",
        "runtime == 'tensorrt'",
        "candidate.family[0] != 'pytorch'",
        "(settings.runtime, device) == ('onnxruntime', 'cpu')",
        "name in ['openvino', 'other']",
        "'tensorrt' in settings.packages()",
        "runtime.startswith('onnxruntime')",
        "COLOURS = {'pytorch': 1, 'tensorrt': 2}",
        "match name:\n case 'openvino': pass",
    ],
)
def test_a_switch_on_a_task_or_a_runtime_is_recognised(code):
    assert list(switches_in(ast.parse(code)))


@pytest.mark.parametrize(
    "code", ["mode == 'copy'", "a.task == b.task", "RUNTIMES[name].takes == 'engine'"]
)
def test_other_comparisons_are_not_switches(code):
    assert not list(switches_in(ast.parse(code)))


def test_no_code_outside_its_folder_asks_which_task_or_runtime_it_has():
    found = [
        f"{path}:{node.lineno}: {ast.unparse(node)[:80]}"
        for path, tree in TREES.items()
        if not path.as_posix().startswith(FOREIGN_NAMES)
        for node, names in switches_in(tree)
        if not names <= {*path.parts[1:2], *([] if path.parts[0] != "tasks" else OWN_TO_TASKS)}
    ]
    assert found == []


@pytest.mark.parametrize(("name", "most"), [("openvino", 2), ("tensorrt", 12)])
def test_few_files_outside_runtimes_name_one(name, most):
    outside = (path for path in TREES if path.parts[0] != "runtimes")
    naming = [str(path) for path in outside if name in (LIBRARY / path).read_text().lower()]
    assert len(naming) <= most, naming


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
