"""Snakemake's internals are used in one module, which checks all of them at start-up."""

import ast
import inspect
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import snakemake.cli
from packaging.requirements import Requirement
from packaging.version import Version
from snakemake.scheduling.job_scheduler import JobScheduler

from benchmill.config import ConfigError
from benchmill.pipeline import compat
from tests.support import ROOT

PIPELINE = ROOT / "workflow/benchmill/pipeline"


def attributes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def test_nothing_else_touches_snakemakes_workflow():
    for path in set(PIPELINE.rglob("*.py")) - {PIPELINE / "compat.py"}:
        used = [ast.unparse(node) for node in attributes(ast.parse(path.read_text()))]
        assert [text for text in used if re.search(r"\b_?workflow\.", text)] == [], path
    for path in (ROOT / "Snakefile", *(ROOT / "rules").iterdir()):
        assert not re.search(r"\bworkflow\.\w", path.read_text()), path


def test_every_attribute_that_compat_reads_is_checked():
    tree = ast.parse(Path(compat.__file__).read_text())
    adapters = [n for n in tree.body if getattr(n, "name", "") in ("Snakemake", "SlurmExecutor")]
    read = {
        node.attr
        for adapter in adapters
        for node in attributes(adapter)
        if ast.unparse(node.value) not in ("self", "sys", "re")
    }
    checked = " ".join(compat.INTERNALS.values()).split()
    assert read - {*checked, *dir(dict), *dir(str)} == set()


@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [
        (snakemake.cli, "args_to_api", lambda flags, parser: None, "args_to_api.args"),
        (JobScheduler, "__init__", lambda self: None, "JobScheduler._executor"),
    ],
)
def test_a_changed_snakemake_is_refused_loudly(monkeypatch, owner, name, value, words):
    compat.require_internals()
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(ConfigError, match=words):
        compat.Snakemake(workflow=None)


def test_the_look_only_flags_are_those_that_keep_snakemake_from_executing():
    """Each flag in an `if` whose `else` leads on to execute_workflow makes it do something else."""
    tree = ast.parse(inspect.getsource(snakemake.cli.args_to_api))
    diverting = {
        flag.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.If) and "execute_workflow" in ast.unparse(node.orelse)
        for flag in attributes(node.test)
    }
    # These two choose an executor that only pretends, and --report is looked at apart.
    assert diverting - {"report_after_run"} | {"dryrun", "touch"} == set(compat.LOOK_ONLY_FLAGS)
    parser = snakemake.cli.get_argument_parser()
    runs = {"": True, "-F": True, "-n": False, "--report": False, "--executor=touch": False}
    runs["--report --report-after-run"] = True
    assert {line: compat.runs_jobs(vars(parser.parse_args(line.split()))) for line in runs} == runs


def test_pandas_is_imported_only_for_the_plugins_efficiency_report():
    code = """
import sys
from benchmill.pipeline import compat
from snakemake_executor_plugin_slurm import create_efficiency_report
print("pandas" in sys.modules)
create_efficiency_report()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "False\n"
    assert "TypeError: create_efficiency_report() missing 4 required" in done.stderr


def test_the_pins_allow_only_the_tested_minor_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = [Requirement(line) for line in project["dependencies"] if line.startswith("snakemake")]
    assert len(pins) == 3
    for pin in pins:
        tested = Version(metadata.version(pin.name))
        major, minor, micro = tested.major, tested.minor, tested.micro
        before = f"{major}.{minor - 1}" if minor else f"{major - 1}.99"
        near = [f"{before}.{micro}", str(tested), f"{major}.{minor + 1}.{micro}"]
        assert [version in pin.specifier for version in near] == [False, True, False]
