"""`--sdm conda`: the environment that jobs run in.

It is made before the plan, not by Snakemake after it, because its versions decide the plan's paths.
"""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from benchmill.config import ConfigError
from benchmill.machine import nvml
from benchmill.machine.cuda_install import constraints_file, cuda_builds, driver_is_old
from benchmill.machine.fingerprint import Machine
from benchmill.pipeline.environments import code_folder, machine_seen_by
from benchmill.pipeline.resources import workflow_folder
from benchmill.results.files import write_text
from benchmill.runtimes.registry import RUNTIMES
from benchmill.spec.hashing import digest
from benchmill.spec.target import Suite

_EXTRA = re.compile(r"""\s*;\s*extra == ['"](.+)['"]$""")
_READY = ".benchmill-ready"


def default_file() -> Path:
    return workflow_folder() / "envs" / "benchmill.yaml"


@dataclass(frozen=True)
class Environment:
    prefix: Path
    definition: dict[str, Any]

    @classmethod
    def of(cls, suite: Suite, parent: Path, nvidia: bool) -> "Environment":
        """`nvidia` says whether jobs may find an NVIDIA GPU, which some runtimes need."""
        # A login node may have no driver, so a CUDA 12 torch here also selects CUDA 12.
        driver = nvml.driver() if nvidia else ""
        old = driver_is_old(driver) or cuda_builds().get("torch") == 12
        pins = constraints_file(cuda := 12 if old else 13).absolute()
        extras = {"ray" for target in suite.targets if target.settings.launch.on_ray}
        extras |= {"lora" for target in suite.targets if "peft" in target.settings.packages()}
        for target in suite.targets:
            runtime = RUNTIMES.get(target.settings.columns().get("runtime", ""))
            on_nvidia = nvidia and target.placement.device != "cpu"
            if runtime and (on_nvidia or not runtime.needs_nvidia):
                extras.add(runtime.extra.format(cuda=cuda))
        definition = _standalone(default_file(), pins, extras)
        # The key holds the pins' content and not their place, so that installations can share it.
        texts = [path.read_text() for path in (pins, pins.with_name("constraints.txt"))]
        key = [yaml.safe_dump(definition, width=math.inf).replace(str(pins), ""), texts]
        return cls(parent.absolute() / f"benchmill-{digest(key)}", definition)

    @property
    def ready(self) -> bool:
        return (self.prefix / _READY).exists()

    @property
    def python(self) -> list[str]:
        code = code_folder(self.prefix)
        variables = [f"PYTHONPATH={code}", f"BENCHMILL_CODE={code}"]
        return ["env", *variables, str(self.prefix / "bin" / "python")]

    def create(self) -> None:
        if not shutil.which("conda"):
            raise ConfigError("--sdm conda needs `conda` on the PATH; micromamba alone will not do")
        # Snakemake records what `conda env export` prints, and --report then reads it as YAML.
        quiet = [os.environ.get("PYTHONWARNINGS"), "ignore:The exported environment"]
        os.environ["PYTHONWARNINGS"] = ",".join(filter(None, quiet))
        self.prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self.prefix}.lock"):
            if not self.ready:
                self._install()

    def _install(self) -> None:
        print(f"Creating {self.prefix}; this takes several minutes and 7 GB.", file=sys.stderr)
        shutil.rmtree(self.prefix, ignore_errors=True)
        file, log = self.prefix.with_suffix(".yaml"), self.prefix.with_suffix(".log")
        write_text(file, yaml.safe_dump(self.definition, sort_keys=False))
        command = ["conda", "env", "create", "--quiet", f"--file={file}", f"--prefix={self.prefix}"]
        with log.open("w") as out:
            # Without PYTHONPATH, or pip would take what it finds there as installed.
            done = subprocess.run(["env", "-u", "PYTHONPATH", *command], stdout=out, stderr=out)
        if done.returncode != 0:
            raise ConfigError(f"conda could not create the environment; see {log}")
        (self.prefix / _READY).touch()

    def machine(self, look_for_gpus: bool) -> Machine:
        fault = f"{self.prefix} does not work, so delete it"
        return machine_seen_by(self.python, look_for_gpus, fault)


def _standalone(file: Path, pins: Path, extras: set[str]) -> dict[str, Any]:
    """The file's content, with nothing in it that is relative to its place in a checkout."""
    definition = yaml.safe_load(file.read_text())
    del definition["name"]
    section = definition["dependencies"][-1]
    lines = []
    for line in section["pip"]:
        option, _, value = line.partition(" ")
        if option == "--constraint":
            lines.append(f"{option} {shlex.quote(str(pins))}")
        elif option == "--editable":
            lines += _requirements(extras | set(re.findall(r"[\w-]+", value)))
        else:
            lines.append(line)
    section["pip"] = lines
    return definition


def _requirements(extras: set[str]) -> list[str]:
    return [
        _EXTRA.sub("", line)
        for line in metadata.requires("benchmill") or []
        if not (extra := _EXTRA.search(line)) or extra[1] in extras
    ]
