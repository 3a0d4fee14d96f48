"""Find the image, take its digest, and work out which of the host's folders its jobs need.

Snakemake's `container:` directive would not do: probes, the second round and srun's ranks do not
start from a rule, and the image's versions decide the plan's paths.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from stat import S_ISDIR

from pydantic import BaseModel

from benchmill.config import ConfigError
from benchmill.machine.fingerprint import Machine
from benchmill.pipeline.apptainer.enter import Container, stamp_of
from benchmill.pipeline.environments import LIBRARY, code_folder, machine_seen_by
from benchmill.pipeline.resources import workflow_folder
from benchmill.pipeline.slurm.relay import write_commands
from benchmill.results.files import write_text
from benchmill.spec.hashing import digest
from benchmill.spec.target import Suite

_DEFAULT = "benchmill.sif"
# Jobs get their secrets, their GPUs and their parent's id from the run's environment.
_ISOLATING = re.compile(r"--(cleanenv|compat|containall|pid)(=true)?|-[a-zA-Z]*[eCp][a-zA-Z]*")


@dataclass(frozen=True)
class Image:
    path: Path
    python: list[str]

    @classmethod
    def of(cls, suite: Suite, folder: Path, arguments: str) -> "Image":
        """Prepare to run the suite in its `container`. `folder` keeps what that takes."""
        path, folder = _find(suite.config.get("container") or _DEFAULT), folder.absolute()
        code = code_folder(folder)
        write_commands(code / "bin")
        ours = [folder, workflow_folder(), LIBRARY, *LIBRARY.parent.glob("benchmill-*.dist-info")]
        paths = [*ours, Path.cwd(), suite.results, *_paths_in(suite.targets)]
        for target in suite.targets:
            paths += map(Path, target.placement.env.get("PYTHONPATH", "").split(os.pathsep))
        container = Container(
            image=str(path),
            stamp=stamp_of(path),
            digest=_digest(path, folder),
            code=str(code),
            paths=sorted({str(each.absolute()) for each in paths}),
            options=_options(arguments),
        )
        file = folder / f"container-{digest(asdict(container))}.json"
        write_text(file, json.dumps(asdict(container), indent=1))
        return cls(path, [*Container.entering(file), "python3"])

    def machine(self, look_for_gpus: bool) -> Machine:
        return machine_seen_by(self.python, look_for_gpus, f"benchmill cannot start in {self.path}")


def _find(name: str) -> Path:
    if not shutil.which("apptainer"):
        raise ConfigError("--sdm apptainer needs `apptainer` on the PATH")
    if "://" in name:
        raise ConfigError(
            f"`container` must be a file or a folder; make one with: apptainer pull {_DEFAULT} "
            + shlex.quote(name)
        )
    if not os.access(path := Path(name).expanduser().absolute(), os.R_OK):
        definition = workflow_folder() / "envs" / "benchmill.def"
        raise ConfigError(
            f"the image {path} is missing or unreadable; set `container`, or build one as "
            f"{definition} says"
        )
    return path


def _options(arguments: str) -> list[str]:
    try:
        options = shlex.split(arguments)
    except ValueError as error:
        raise ConfigError(f"--apptainer-args: {error}") from None
    for option in filter(_ISOLATING.fullmatch, options):
        raise ConfigError(
            f"--apptainer-args {option} cannot be used: jobs need the run's variables and processes"
        )
    return options


def _digest(path: Path, folder: Path) -> str:
    """Hash an image file once, as sha256sum does. A sandbox folder is known by its listing."""
    if path.is_dir():
        # A link is listed either way, since the host decides whether it leads to a folder.
        entries = (Path(at, name) for at, inner, files in os.walk(path) for name in inner + files)
        stats = ((str(entry.relative_to(path)), entry.lstat()) for entry in entries)
        listing = [(name, s.st_size, s.st_mtime_ns) for name, s in stats if not S_ISDIR(s.st_mode)]
        return f"folder:{digest(sorted(listing))}"
    saved = folder / f"{digest([str(path), stamp_of(path), path.stat().st_ctime_ns])}.sha256"
    if not saved.exists():
        with path.open("rb") as file:
            write_text(saved, hashlib.file_digest(file, "sha256").hexdigest())
    return f"sha256:{saved.read_text()}"


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, BaseModel | dict):
        yield from _paths_in(list(dict(value).values()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _paths_in(each)
