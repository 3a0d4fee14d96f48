"""A secret reaches the process that needs it, and no file. All the secrets here are made up."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import yaml

from benchmill.config import ConfigError, load_suite, parse_overrides
from benchmill.deploy.quick import load_argument, save_config
from benchmill.planning import cache
from benchmill.planning.folder import retire_results
from benchmill.report import write_reports
from benchmill.results.csvfile import read_rows, write_rows
from benchmill.results.status import Status
from benchmill.spec.secrets import hidden, missing_secret, redacted
from benchmill.spec.settings import Placement
from tests.doubles.llm_server import serving
from tests.generation.support import SIZES
from tests.support import ROOT, benchmill, plan_of, snakemake, write_config

TOKEN = "hf_MADEUPtoken"
MATMUL = {"task": "matmul", "size": 16}
NET = """
import os, torch

def build(batch):
    print("logging in with", token := os.environ["HF_TOKEN"])
    assert token[::-1] == "nekotPUEDAM_fh", f"{token} was refused"
    return torch.nn.Linear(4, 2), torch.zeros(batch, 4)
"""


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """Writing a job leaves its secrets in the environment, where later commands would find them."""
    before = dict(os.environ)
    for name in [name for name in before if name.startswith(("BENCHMILL_SECRET_", "HF_TOKEN"))]:
        del os.environ[name]
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def holding(folder, but=()):
    files = (path for path in folder.rglob("*") if path.is_file() and path not in but)
    return [path for path in files if b"MADEUP" in path.read_bytes()]


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("OMP_NUM_THREADS", "4", True),
        ("NCCL_ALGO", "Ring", True),
        ("LOOPS", "50", True),
        ("TOKENIZERS_PARALLELISM", "false", True),
        ("PYTHONPATH", "/src/a:/src/b", True),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", True),
        ("min_tokens", 128, True),
        ("reasoning_effort", "low", True),
        ("HF_TOKEN", TOKEN, False),
        ("DB_PASSWORD", "1234", False),
        ("ACCOUNT", "123456789012", False),
        ("MINE", "hunter2", False),
        ("TORCH_HUB", "https://me:pw@host", False),
        ("NCCL_X", "0123456789abcdef0123456789", False),
        ("user", "someone", False),
    ],
)
def test_only_what_is_plainly_a_setting_is_shown(name, value, shown):
    once = hidden({name: value})
    assert (once == {name: value}) == shown
    assert hidden(once) == once


def test_a_recorded_config_runs_with_the_variables_that_it_names(tmp_path, monkeypatch):
    (path := tmp_path / "c.yaml").write_text(
        "x-unused: {KEY: MADEUP-0}\nx-token: &token MADEUP-1\n"
        "Defaults: {ENV: {A_TOKEN: *token}, task: matmul, size: 16}\n"
        "benchmarks: {env: [{env: {MODE: MADEUP-2, N: 4}}, {env: {MODE: MADEUP-3}}]}\n"
        "models: {m: {endpoint: 'http://127.0.0.1:1', served_model: m,\n"
        "  extra-body: {auth: {keys: [MADEUP-4]}, temperature: 0.5}}}\n"
    )
    suite = load_suite(path, {})
    path.write_text(text := yaml.safe_dump(redacted(suite.config)))
    assert "MADEUP" not in text and "temperature: 0.5" in text
    with pytest.raises(ConfigError, match="set the environment variable auth_keys"):
        load_suite(path, {})
    for number, name in enumerate(["A_TOKEN", "MODE", "MODE_2", "auth_keys"], 1):
        monkeypatch.setenv(name, f"MADEUP-{number}")
    assert load_suite(path, {}).targets == suite.targets


def test_the_saved_config_of_a_model_has_no_secret(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = parse_overrides([f"env={{HF_TOKEN: {TOKEN}}}", "device=cpu"])
    suite, _, config = load_argument("lstm", overrides)
    saved = save_config(config)
    assert holding(tmp_path) == []
    assert saved.read_text().startswith("# Set HF_TOKEN ")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert load_suite(saved, {}).targets == suite.targets


@pytest.mark.parametrize("env", [["A=MADEUP"], {"A=MADEUP": None}, {"A": ["MADEUP"]}, "MADEUP"])
def test_a_mistake_in_env_is_named_without_its_value(tmp_path, env):
    with pytest.raises(ConfigError, match="env should be") as error:
        load_suite(write_config(tmp_path, {"b": MATMUL | {"env": env}}), {})
    assert "MADEUP" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "later", "taken"),
    [("HF_TOKEN", "renewed", True), ("MODE", "fast", True), ("MODE", "slow", False)],
)
def test_a_later_command_takes_the_variable_unless_it_changes_the_work(name, later, taken):
    stored = json.dumps({"env": hidden({name: "fast"})})
    assert f"set {name} " in missing_secret(Placement.model_validate_json(stored).env)
    os.environ[name] = later
    env = Placement.model_validate_json(stored).env
    assert (env == {name: later}, missing_secret(env) is None) == (taken, taken)


def test_the_process_that_read_the_config_can_read_a_job_that_another_wrote(tmp_path):
    load_suite(write_config(tmp_path, {"b": MATMUL | {"env": {"HF_TOKEN": TOKEN}}}), {})
    stored = json.dumps({"env": hidden({"HF_TOKEN": TOKEN})})
    assert Placement.model_validate_json(stored).env == {"HF_TOKEN": TOKEN}


def test_a_run_and_its_profile_after_clean_use_a_token_and_keep_it_nowhere(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    models = {name: {"factory": "net.py:build"} for name in ("good", "bad")}
    keys = {"task": "inference", "repeats": 1, "threads": 1}
    benchmarks = {
        "good": keys | {"model": "good", "env": {"HF_TOKEN": TOKEN}},
        "bad": keys | {"model": "bad", "env": {"HF_TOKEN": "hf_MADEUPexpired"}},
    }
    config = write_config(tmp_path, benchmarks, models=models)
    done = benchmill("run", config, cwd=tmp_path)
    run = tmp_path / "results" / "test"
    rows = {row.benchmark: row for row in read_rows(run)}
    assert rows["good"].status == "ok"
    assert "**************** was refused" in rows["bad"].reason
    assert "MADEUP" not in done.stdout + done.stderr

    refused = benchmill("profile", run, "good", cwd=tmp_path)
    assert (refused.returncode, "set HF_TOKEN" in refused.stderr) == (2, True)
    os.environ["HF_TOKEN"] = TOKEN
    cache.clean(tmp_path / "results" / "cache")
    (tmp_path / "random.py").write_text("raise SystemExit('a file of the working folder ran')")
    command = [sys.executable, "-P", "-m", "benchmill", "profile", run, "good"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert holding(tmp_path, but=[config]) == []


def test_snakemakes_own_records_and_report_have_no_secret(tmp_path):
    def refusal(prompt):
        return {"error": f"no access with {server.requests[-1]['api_key']}"}

    with serving(ttft=0, tpot=0, refusal=refusal) as server:
        model = {"endpoint": server.url, "served_model": "tiny", "extra_body": {"api_key": TOKEN}}
        config = write_config(tmp_path, {"b": SIZES | {"model": "m"}}, models={"m": model})
        flags = ["--configfile", config, "--config", "defaults={env: {A_KEY: MADEUP-typed}}"]
        done = snakemake(*flags, "--quiet", "reason", cwd=tmp_path)
    assert {request["api_key"] for request in server.requests} == {TOKEN}
    assert "no access with [...]" in done.stderr
    assert "MADEUP" not in done.stdout + done.stderr
    assert holding(tmp_path, but=[config]) == []

    config = write_config(tmp_path, {"b": MATMUL | {"env": {"HF_TOKEN": TOKEN}, "repeats": 1}})
    done = snakemake(
        "--configfile", config, "--report", "r.zip", "--report-after-run", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(tmp_path / "r.zip") as report:
        report.extractall(tmp_path / "report")
    for number, record in enumerate(tmp_path.glob("report/*/report.html")):
        inline = re.findall(r"base64,([\w+/]+=*)", record.read_text())
        (tmp_path / str(number)).write_bytes(b"".join(base64.b64decode(f"{x}==") for x in inline))
    assert holding(tmp_path, but=[config]) == []


def test_what_an_earlier_release_saved_reaches_no_report_or_history(tmp_path):
    folder = shutil.copytree(ROOT / "tests/results/release-1/run", tmp_path / "results" / "test")
    run, rows = json.loads((folder / "run.json").read_text()), read_rows(folder)
    run["config"]["defaults"] = {"env": {"HF_TOKEN": TOKEN, "NCCL_ALGO": "Ring"}}
    for files in run["targets"].values():
        (folder / files["log"]).write_text(f"logging in with {TOKEN}\n")
    (folder / "run.json").write_text(json.dumps(run))
    before = (folder / "results.csv").read_bytes()
    failure = {"status": Status.FAILED, "reason": f"{TOKEN} was refused", "metric": ""}
    write_rows(folder / "results.csv", [rows[0].model_copy(update=failure)])
    write_reports(folder)
    page = (folder / "report.html").read_text()
    assert all(text in page for text in ("NCCL_ALGO: Ring", "logging in with *", "* was refused"))
    assert "MADEUP" not in page + (folder / "report.md").read_text()
    (folder / "results.csv").write_bytes(before)
    retire_results(plan_of(write_config(tmp_path, {"b": MATMUL})))
    assert len(list(folder.glob("history/*"))) == 2
    assert holding(folder / "history") == []
