"""Follow each guide in a copy of its example's folder, with tiny models in place of the hub's."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from benchmill.cli import app
from tests.doubles.llm_server import serving
from tests.support import ROOT

GUIDES = sorted(page.stem for page in (ROOT / "docs/guides").glob("*.md"))
QUICK = "--set 'defaults={repeats: 1, warmup_steps: 1, steps: 2}'"
# These need a cluster or minutes, and have tests of their own. Here they are only parsed.
NOT_RUN = re.compile(r"benchmill tune|profiles/slurm|results/fleet")


def blocks(guide, languages):
    text = (ROOT / f"docs/guides/{guide}.md").read_text()
    return re.findall(rf"(?ms)^```(?:{languages})\n(.*?)^```", text)


def commands(guide):
    lines = "".join(blocks(guide, "console")).replace("\\\n", "")
    return re.findall(r"(?m)^\$ (.*)", lines)


def follow(guide, folder, flags, swaps=None):
    """Run a guide's commands, and return the output of each by its second word.

    `flags` are added to the commands that measure, and `swaps` replace text in commands and files.
    """

    def swapped(text):
        for old, new in (swaps or {}).items():
            text = text.replace(old, str(new))
        return text

    for file in (ROOT / "examples" / guide).glob("*.*"):
        (folder / file.name).write_text(swapped(file.read_text()))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    author = {"NAME": "Test", "EMAIL": "test@example.com"}
    git = {f"GIT_{who}_{key}": x for who in ("AUTHOR", "COMMITTER") for key, x in author.items()}
    env = os.environ | git | {"PATH": path, "HF_HUB_OFFLINE": "1"}
    ended = {}
    for command in commands(guide):
        if NOT_RUN.search(command):
            continue
        name = command.split()[1]
        line = swapped(command) + (f" {flags}" if name in ("run", "ab") else "")
        done = subprocess.run(
            ["bash", "-c", line], cwd=folder, env=env, capture_output=True, text=True, timeout=600
        )
        output = done.stdout + done.stderr
        assert done.returncode in ((0, 1) if name in ("ab", "fleet") else (0,)), f"{line}\n{output}"
        ended[name] = output
    return ended


def test_each_guide_has_an_example_and_a_test():
    assert len(GUIDES) == 6
    assert all((ROOT / "examples" / guide).is_dir() for guide in GUIDES)
    assert all(f"test_guide_{guide.replace('-', '_')}" in globals() for guide in GUIDES)


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_quotes_its_files_as_they_are(guide):
    files = [file.read_text() for file in (ROOT / "examples" / guide).glob("*.*")]
    assert [block for block in blocks(guide, "yaml|python") if block not in files] == []


@pytest.mark.parametrize("guide", GUIDES)
def test_the_commands_that_are_not_run_have_valid_options(guide):
    group = typer.main.get_command(app)
    for command in filter(NOT_RUN.search, commands(guide)):
        _, name, *arguments = shlex.split(command)
        context = group.commands[name].make_context(name, arguments)
        passed_on = [word for word in context.args if word.startswith("--")]
        assert set(passed_on) <= {"--profile", "--default-resources"}, command


def test_guide_deploy(tmp_path):
    import numpy as np
    import onnx

    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[batch, 3, 16, 16] x) => (float[batch, 16] output) {
            maps = Conv(x, weight)
            pooled = GlobalAveragePool(maps)
            output = Flatten(pooled)
        }""")
    weight = np.random.default_rng(0).normal(size=(16, 3, 3, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    onnx.save(model, tmp_path / "net.onnx")
    flags = f"{QUICK} --set runtime=onnxruntime --set precision=int8 --set 'preprocess={{}}'"
    swaps = {"timm:resnet18.a1_in1k": "net.onnx", "results/resnet18.a1_in1k": "results/net"}
    (target,) = re.findall(r"export \S+ (\w+)", "\n".join(commands("deploy")))
    swaps[target] = "int8"
    ended = follow("deploy", tmp_path, flags, swaps)
    assert "benchmill export" in ended["recommend"]
    assert re.fullmatch(r"class \d+\n", ended["classify.py"])


def test_guide_own_model(tmp_path):
    from tests.models.test_built_in import save_tagger

    save_tagger(tmp_path / "encoder")
    swaps = {"sentence-transformers/all-MiniLM-L6-v2": tmp_path / "encoder"}
    ended = follow("own-model", tmp_path, f"{QUICK} --set only=pytorch", swaps)
    assert "pytorch fp32" in ended["recommend"]
    (samples,) = tmp_path.glob("results/embedder/targets/*/*/samples.json")
    assert "built-in text" in samples.read_text()


def test_guide_training(tmp_path):
    net = "torch.nn.Sequential(torch.nn.Conv2d(3, 1, 3, padding=1))"
    swaps = {
        "lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=1)": net,
        'outputs["out"]': "outputs",
        "return 4096": "return 16",
        "SIDE = 128": "SIDE = 48",
    }
    ended = follow("training", tmp_path, QUICK, swaps)
    assert "The bottleneck is" in ended["run"]
    assert "(data loader)" in ended["profile"]
    assert "trace.json" in ended["profile"]
    assert re.search(r" yes +[\d,]+\n", ended["plan"])


def test_guide_server(tmp_path):
    with serving(dialect="llama.cpp") as server:
        swaps = {"http://127.0.0.1:8080/v1": server.url, "repeats: 3": "repeats: 1"}
        swaps["served_model: smol"] = "served_model: tiny"
        ended = follow("server", tmp_path, "--set defaults.steps=4", swaps)
    assert re.search(r"\d users?", ended["recommend"])


def test_guide_pull_request(tmp_path):
    ended = follow("pull-request", tmp_path, QUICK)
    assert "parameters" in ended["ab"]  # The wider kernels, which no noise can hide.
    assert "parameters" in (tmp_path / "ab.md").read_text()


def test_guide_cluster(tmp_path):
    ended = follow("cluster", tmp_path, QUICK, {"min: 1,": "min: 1000000,"})
    assert "the contract" in ended["fleet"]
