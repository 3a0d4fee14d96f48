"""What a result depends on: the machine, the software, our own code and the user's files."""

import hashlib
import os
import platform
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from benchmill.machine import host, software
from benchmill.machine.gpus import Gpus, find_gpus
from benchmill.spec.hashing import digest
from benchmill.spec.values import DeviceKind, Frozen

_LIBRARY = Path(__file__).parents[1]


class Machine(Frozen):
    node: str
    system: str
    cpu: str
    cpus: int
    memory_mib: int
    int8_saturates: bool
    gpus: Gpus
    packages: dict[str, str] | None = None
    """The versions in the jobs' environment, or None if that is this process's environment."""

    def versions(
        self, packages: Iterable[str] | None = None, pythonpath: str = ""
    ) -> dict[str, str]:
        """Return the versions that a job would load here. `pythonpath` is a target's own."""
        names = [*software.SOFTWARE, *self.gpus.libraries] if packages is None else list(packages)
        known = software.versions(names) if self.packages is None else self.packages
        known = known | self.gpus.libraries
        if pythonpath:
            known |= software.versions(names, tuple(pythonpath.split(os.pathsep)))
        wanted = ("python", software.CONTAINER, *names)
        return {name: known[name] for name in wanted if name in known}

    @property
    def in_container(self) -> bool:
        return software.CONTAINER in (self.packages or ())

    def identity(self, device: DeviceKind) -> list[object]:
        """What must be the same for a result on this kind of device to be reused."""
        identity: list[object] = [self.node, self.system, self.cpu, self.cpus, device]
        if device == "cuda":
            identity += [self.gpus.driver, [(gpu.name, gpu.uuid) for gpu in self.gpus.usable]]
        return identity

    def kind(self, device: DeviceKind) -> list[object]:
        """The same, where Slurm chooses among nodes that are alike."""
        kind: list[object] = ["any node", self.cpu, self.cpus, device]
        if device == "cuda":
            kind += [self.gpus.driver, [gpu.name for gpu in self.gpus.usable]]
        return kind


def this_machine(look_for_gpus: bool = True) -> Machine:
    return Machine(
        node=host.node_name(),
        system=f"{platform.system()} {platform.release()}",
        cpu=host.cpu_name(),
        cpus=host.usable_cpus(),
        memory_mib=host.memory_mib(),
        int8_saturates=host.cpu_int8_saturates(),
        gpus=find_gpus() if look_for_gpus else Gpus(),
    )


@cache
def code_digest(*parts: str, without: tuple[str, ...] = ()) -> str:
    """Return a hash of some of benchmill's own subpackages and files."""
    files = (pair for part in parts for pair in walk_files(_LIBRARY / part, part))
    return digest([(name, _file_digest(file)) for name, file in files if name not in without])


def content_digest(paths: Iterable[Path]) -> str:
    """A hash of files, and of all files in folders, that does not depend on where they are."""
    return digest(
        [[(name, _file_digest(file)) for name, file in walk_files(path)] for path in paths]
    )


def listing_digest(folder: Path) -> str:
    """Like `content_digest`, from sizes and times: a data set is too big to read on every run."""
    stats = ((name, file.stat()) for name, file in walk_files(folder))
    return digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])


def walk_files(path: Path, name: str = "") -> Iterator[tuple[str, Path]]:
    if path.is_file():
        yield name, path
    elif path.is_dir():
        for entry in sorted(path.iterdir()):
            if entry.name != "__pycache__" and not entry.name.startswith("."):
                yield from walk_files(entry, f"{name}/{entry.name}")


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
