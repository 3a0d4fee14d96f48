"""Run a command in the image. Only the node knows its GPUs and its own folders, so this runs there.

python -m benchmill.pipeline.apptainer.enter CONTAINER.json COMMAND...
"""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmill.pipeline.slurm import relay
from benchmill.runner.client import SERVER
from benchmill.runner.lifetime import PARENT, die_with_starter

_GPU_OPTIONS = {"/proc/driver/nvidia": "--nv", "/dev/dxg": "--nv", "/dev/kfd": "--rocm"}
_FOLDER_VARIABLES = (
    "BENCHMILL_LOCK_DIR", "HF_HOME", "HF_HUB_CACHE", "SSL_CERT_FILE", "TMPDIR", "TORCH_HOME",
    "XDG_CACHE_HOME",
)  # fmt: skip
# Through each of these, a job would run on the host's Python or its packages.
_OF_THE_HOST = ("PYTHONHOME", "PYTHONPATH", SERVER)
# It follows the image's own environment script, and so adds to the image's paths.
_START = (
    'export BENCHMILL_CODE="$0" BENCHMILL_CONTAINER="$1" PATH="$0/bin:$PATH" PYTHONNOUSERSITE=1 '
    'PYTHONPATH="$0${PYTHONPATH:+:$PYTHONPATH}"; shift; exec "$@"'
)


@dataclass(frozen=True)
class Container:
    image: str
    stamp: list[int]
    digest: str
    code: str
    """The folder that leads to this installation's library, and to Slurm's commands."""
    paths: list[str]
    """The files and folders of the host that jobs use. Some may exist on other nodes only."""
    options: list[str]

    @staticmethod
    def entering(file: Path) -> list[str]:
        """Return the words that run a command in the container that `file` describes."""
        return [sys.executable, "-P", "-m", "benchmill.pipeline.apptainer.enter", str(file)]

    def command(self) -> list[str]:
        gpus = {option for sign, option in _GPU_OPTIONS.items() if Path(sign).exists()}
        paths = ["/tmp", *self.paths, *filter(None, map(os.environ.get, _FOLDER_VARIABLES))]
        # --bind cannot take a path with a comma or a colon. --mount reads a line of CSV.
        folders = (str(path).replace('"', '""') for path in to_bind(paths))
        mounts = [f'--mount=type=bind,"source={each}","destination={each}"' for each in folders]
        options = ["--no-eval", f"--pwd={Path.cwd()}", *sorted(gpus), *mounts, *self.options]
        start = ["/bin/sh", "-c", _START, self.code, self.digest]
        return ["apptainer", "--quiet", "--nocolor", "exec", *options, self.image, *start]


def stamp_of(image: Path) -> list[int]:
    found = image.stat()
    return [found.st_size, found.st_mtime_ns]


def to_bind(paths: list[str]) -> list[Path]:
    """Return the fewest folders that show these paths, their neighbours, and where they link to."""
    found = set()
    for name in paths:
        for path in (Path(os.path.abspath(name)), Path(name).resolve()):  # noqa: PTH100
            folder = next(each for each in (path, *path.parents) if os.path.isdir(each))  # noqa: PTH112
            # A whole /opt or /usr would hide the image's own.
            found.add(folder if len(folder.parts) > 2 else path)
    found = {path for path in found if path.parents and os.path.exists(path)}  # noqa: PTH110
    return sorted(path for path in found if found.isdisjoint(path.parents))


def main(file: str, *command: str) -> int | str:
    """Stay beside the container, to pass it signals, and to run Slurm's commands for it."""
    container = Container(**json.loads(Path(file).read_bytes()))
    if not (image := Path(container.image)).exists():
        return f"this node does not have the image {image}"
    if stamp_of(image) != container.stamp:
        return f"{image} has changed during the run; run the same command again"
    die_with_starter(signal.SIGTERM)
    with relay.serving(Container.entering(Path(file))) as address:
        inherited = {name: os.environ[name] for name in os.environ.keys() - _OF_THE_HOST}
        variables = inherited | address | {PARENT: str(os.getpid())}
        try:
            process = subprocess.Popen([*container.command(), *command], env=variables)
        except FileNotFoundError:
            return "this node has no `apptainer` on the PATH"
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, frame: process.send_signal(number))
        return process.wait()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
