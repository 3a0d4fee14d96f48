"""`--sdm conda`: the environment that jobs run in.

It is made before the plan, not by Snakemake after it, because its versions decide the plan's paths.
It holds benchmill's dependencies only. The code is this installation's own, so that a checkout and
a wheel both work, and jobs run the very code that they are keyed on.
"""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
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
from benchmill.pipeline.resources import workflow_folder
from benchmill.results.files import write_text
from benchmill.runtimes.registry import RUNTIMES
from benchmill.spec.hashing import digest
from benchmill.spec.target import Suite

_LIBRARY = Path(__file__).parents[1].resolve()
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
        return ["env", f"PYTHONPATH={self._code}", str(self.prefix / "bin" / "python")]

    @property
    def _code(self) -> Path:
        """Holds one link. The library's parent may be a site-packages full of other versions."""
        return self.prefix / "benchmill-code" / digest(str(_LIBRARY))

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
            self._code.mkdir(parents=True, exist_ok=True)
            if not (self._code / "benchmill").is_symlink():
                (self._code / "benchmill").symlink_to(_LIBRARY)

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
        """This machine, as the environment's own torch sees it."""
        with tempfile.NamedTemporaryFile() as file:
            gpus = "look" if look_for_gpus else "none"
            command = [*self.python, "-P", "-m", "benchmill.machine.probe", file.name, gpus]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                cause = done.stderr.strip().rpartition("\n")[2]
                raise ConfigError(f"{self.prefix} does not work, so delete it: {cause}")
            return Machine.model_validate_json(Path(file.name).read_bytes())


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
