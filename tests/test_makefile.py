"""What `make setup` asks pip for, with a fake nvidia-smi and a fake environment."""

import os
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT

NVIDIA_SMI = """#!/bin/sh
case "$1" in
*driver_version) printf '{driver}\\n{driver}\\n';;
*compute_cap) printf '8.0\\n{capability}\\n';;
esac
"""
NO_DRIVER = "#!/bin/sh\necho 'NVIDIA-SMI has failed because it could not communicate'; exit 9\n"
PYTHON = """#!/bin/sh
echo "$*" >> "$(dirname "$0")/../calls"
case "$*" in
*" list "*) printf 'numpy==2\\nnvidia-cudnn-cu13==9\\ntorch==2\\ntorchao==1\\n';;
*install*tensorrt-cu*) test -z "$OFFLINE";;
esac
"""


@pytest.fixture
def make(tmp_path):
    def setup(*variables, driver=None, capability="8.0", venv_cuda=None):
        smi = NVIDIA_SMI.format(driver=driver, capability=capability) if driver else NO_DRIVER
        files = {"bin/nvidia-smi": smi, "bin/python": PYTHON, "calls": ""}
        if venv_cuda:
            version = f"cuda: Optional[str] = '{venv_cuda}'\n"
            files["lib/python3.11/site-packages/torch/version.py"] = version
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        command = ["make", "setup", f"VENV={tmp_path}", f"PYTHON={sys.executable}", *variables]
        environment = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
        run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        calls = (tmp_path / "calls").read_text().replace(" --quiet", "").splitlines()
        pip = [call.removeprefix("-m pip ") for call in calls if call.startswith("-m pip ")]
        return run, [call for call in pip if "--upgrade" not in call]

    return setup


@pytest.mark.parametrize(
    ("variables", "machine", "cuda", "tensorrt"),
    [
        ([], {"driver": "550.54.15"}, 12, True),
        ([], {"driver": "580.65.06"}, 13, True),
        ([], {"driver": "580.65.06", "capability": "12.0"}, 13, True),
        ([], {"driver": "580.65.06", "capability": "7.0"}, 12, True),
        ([], {}, 13, False),
        ([], {"venv_cuda": "12.6"}, 12, False),
        (["CUDA_MAJOR=12", "TENSORRT=yes"], {}, 12, True),
        (["CUDA_MAJOR=13", "TENSORRT=no"], {"driver": "550.54.15"}, 13, False),
    ],
)
def test_the_set_fits_the_driver(make, variables, machine, cuda, tensorrt):
    run, calls = make(*variables, **machine)
    assert run.returncode == 0, run.stderr
    install = f"install --constraint envs/constraints-cu{cuda}.txt"
    extras = "dev,lora,openvino,ray" + ",genai" * (int(cuda) == 13)
    wanted = [f"--editable .[{extras}]", *[f"tensorrt-cu{cuda}"] * tensorrt]
    assert calls == [f"{install} {packages}" for packages in wanted]
    assert make(*variables, **machine)[1] == []


def test_a_failed_tensorrt_is_reported_and_tried_again(make):
    run, _ = make("OFFLINE=1", driver="580.65.06")
    assert run.returncode == 0 and "TensorRT was not installed" in run.stderr
    run, calls = make(driver="580.65.06")
    assert run.stderr == "" and [call.split()[-1] for call in calls] == ["tensorrt-cu13"]


def test_the_other_set_is_removed_first(make):
    _, calls = make(driver="550.54.15", venv_cuda="13.0")
    assert calls[1] == "uninstall --yes nvidia-cudnn-cu13==9 torch==2"
    assert calls[2].startswith("install --constraint envs/constraints-cu12.txt --editable")


def test_an_unknown_cuda_is_refused(make):
    run, calls = make("CUDA_MAJOR=11")
    assert run.returncode == 2 and "must be 12 or 13" in run.stderr and calls == []


@pytest.mark.parametrize("cuda", [12, 13])
def test_each_set_meets_the_requirements_and_the_shared_pins(cuda):
    def pins(name):
        return dict(re.findall(r"^([\w.-]+)==(.+)", (ROOT / "envs" / name).read_text(), re.M))

    own, shared = pins(f"constraints-cu{cuda}.txt"), pins("constraints.txt")
    assert all(own[name].partition("+")[0] == shared[name] for name in own.keys() & shared.keys())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + project["optional-dependencies"][f"tensorrt-cu{cuda}"]
    wanted = {each.name: each.specifier for each in map(Requirement, lines)}
    for name in ("torch", "torchvision", "onnxruntime-gpu", f"tensorrt-cu{cuda}"):
        assert (shared | own)[name] in wanted[name]
