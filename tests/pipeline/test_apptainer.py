"""`--sdm apptainer`, with a script for `apptainer` whose image has another version of a package."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmill.config import ConfigError, load_suite
from benchmill.machine.fingerprint import this_machine
from benchmill.pipeline.apptainer.enter import to_bind
from benchmill.pipeline.apptainer.image import Image
from benchmill.planning.plan import Plan
from benchmill.results.run import read_run
from tests.doubles.packages import add_package
from tests.pipeline.test_schedulers import MATMUL, ONCE, script
from tests.support import ROOT, benchmill, write_config

APPTAINER = """
while [ "$1" != /bin/sh ]; do echo "$1" >>{folder}/options; shift; done
PYTHONPATH={folder}/site PATH={folder}/inside:/usr/bin:/bin exec "$@"
"""


@pytest.fixture
def image(tmp_path, monkeypatch):
    for name in ("bin", "inside"):
        (tmp_path / name).mkdir()
    script(tmp_path / "bin/apptainer", APPTAINER.format(folder=tmp_path))
    script(tmp_path / "inside/python3", f'exec {sys.executable} "$@"')
    add_package(tmp_path / "site", "ray", "99")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "benchmill.sif").write_bytes(b"one")
    return path


def image_for(folder, arguments="", **top):
    suite = load_suite(write_config(folder, {"m": MATMUL}, **top), {})
    return suite, Image.of(suite, folder / "prefix", arguments)


def test_results_record_the_images_versions_and_its_digest(tmp_path, image):
    own = {"env": {"PYTHONPATH": str(tmp_path / "site")}}  # It must not hide benchmill's code.
    config = write_config(tmp_path, {"m": MATMUL | own}, defaults=ONCE)
    done = benchmill("run", config, "--sdm=apptainer", "--apptainer-args=--nv", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    run = read_run(tmp_path / "results/test")
    (files,) = run.targets.values()
    samples = json.loads((tmp_path / "results/test" / files.folder / "samples.json").read_text())
    expected = {"ray": "99", "container": f"sha256:{hashlib.sha256(b'one').hexdigest()}"}
    assert expected.items() <= run.software.items()
    assert expected.items() <= samples["software"].items()
    assert {"exec", "--nv", str(image)} <= set((tmp_path / "options").read_text().split())


def test_another_image_reuses_nothing_and_one_that_changes_in_a_run_is_refused(tmp_path, image):
    def folder():
        suite, found = image_for(tmp_path)
        return Plan(suite, found.machine(False)).selected[0].folder

    first, (suite, before) = folder(), image_for(tmp_path)
    image.write_bytes(b"another")
    assert len({first, folder(), Plan(suite, this_machine()).selected[0].folder}) == 3
    with pytest.raises(ConfigError, match="has changed during the run"):
        before.machine(False)


def test_a_sandbox_is_known_by_its_own_files_and_not_by_the_hosts(tmp_path, image):
    def digest():
        file = Path(image_for(tmp_path, container="box")[1].python[-2])
        return json.loads(file.read_text())["digest"]

    (tmp_path / "box").mkdir()
    (tmp_path / "box/link").symlink_to(tmp_path / "outside")
    first = digest()
    (tmp_path / "outside").mkdir()
    assert digest() == first
    (tmp_path / "box/new").touch()
    assert digest() != first


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"container": "none.sif"}, "none.sif is missing"),
        ({"container": "docker://a/b"}, "apptainer pull benchmill.sif docker://a/b"),
        ({"arguments": "--nv --cleanenv"}, "--cleanenv cannot be used"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, image, keys, words):
    with pytest.raises(ConfigError, match=words):
        image_for(tmp_path, **keys)


def test_a_missing_apptainer_and_a_forgotten_flag_are_refused(tmp_path, monkeypatch):
    done = benchmill("run", "demo", "--set", "container=a.sif", cwd=tmp_path)
    assert done.returncode == 2 and "add --sdm apptainer" in done.stderr
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="needs `apptainer` on the PATH"):
        image_for(tmp_path)


def test_the_folders_of_a_jobs_files_are_bound_but_none_that_hides_the_images_own(tmp_path):
    (tmp_path / "real/deep").mkdir(parents=True)
    (tmp_path / "models").mkdir()
    (tmp_path / "models/link").symlink_to(tmp_path / "real")
    paths = ["models/a.onnx", "models/link", "real/deep/results/to/come"]
    bound = to_bind([*(str(tmp_path / path) for path in paths), "/etc/passwd", "/usr/absent", "/"])
    assert set(bound) == {tmp_path / "models", tmp_path / "real", Path("/etc/passwd")}


def test_srun_runs_on_the_host_and_its_task_in_the_image_again(tmp_path, image, monkeypatch):
    script(tmp_path / "bin/srun", 'echo "host: [$PYTHONPATH] $1"; shift; "$@"; exit 3')
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "workflow"))
    task = ["python3", "-c", "import os, ray; print(ray.__version__, os.environ['MINE'])"]
    entering = image_for(tmp_path)[1].python[:-1]
    command = [*entering, "env", "MINE=set", "srun", "--nodes=2", *task]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == f"host: [{ROOT / 'workflow'}] --nodes=2\n99 set\n", done.stderr
    assert done.returncode == 3
    assert (tmp_path / "options").read_text().split().count("exec") == 2
