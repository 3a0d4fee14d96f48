"""Make each side of `ab` import its own checkout, and refuse a side that has read the other's."""

import filecmp
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlparse

from benchmill.config import ConfigError
from benchmill.machine import reads
from benchmill.machine.software import SOFTWARE
from benchmill.models.tracing import is_users
from benchmill.spec.jobs import MeasureJob
from benchmill.spec.target import Suite, Target

_CODE = (".py", ".so")


@dataclass(frozen=True)
class Checkout:
    side: str
    root: Path
    other: Path
    """The root of the other side."""
    folders: tuple[Path, ...] = ()
    """Where its own packages may be: its root, its `src`, and so on down to its model."""

    def importing_own(self, target: Target) -> Target:
        """Return the target with a PYTHONPATH that leads to this checkout before the other."""
        if target.model is None:
            return target
        env = target.placement.env
        given = env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
        entries = [Path(entry).resolve() for entry in given if entry]
        editable = (Path(entry).resolve() for entry in sys.path)
        twins = (self._twin(x) for x in (*entries, *editable) if not (x / "benchmill").is_dir())
        own = [twin for twin in twins if twin and twin.is_dir()]
        if target.model.family == "factory" and target.model.path:
            beside = target.model.path.parent.resolve()  # The factory's neighbours come first.
            own += (folder for folder in self.folders if folder != beside)
        if not own:
            return target
        chosen = [entry for entry in entries if entry.is_relative_to(self.root)]
        order = dict.fromkeys([*(x for x in chosen if not self._twin(x)), *own, *entries])
        env = env | {"PYTHONPATH": os.pathsep.join(map(str, order))}
        placement = target.placement.model_copy(update={"env": env})
        return target.model_copy(update={"placement": placement})

    def require_own_files(self, job: MeasureJob) -> None:
        """Refuse a job that has read a file of the other side in place of its own."""
        record = reads.load_record(reads.record_of(job.stored.folder)) if job.stored else []
        for file in (Path(read.name) for read in record if read.kind == "file"):
            source = _installed_from(file)
            if self._is_others(file) or (source and self._twin(source)):
                what = f"imported {file.parent}, a copy of {source}" if source else f"read {file}"
                raise ConfigError(
                    f"{self.side} {what}, which is the other side's, so the change would not be "
                    "measured. Give each side its own: `env: {PYTHONPATH: ...}` or "
                    f"--{self.side}-python for code, a path that starts from `__file__` for data"
                )

    def commit(self) -> str:
        """Return its commit, with "-dirty" if a tracked file was edited, or "" outside git."""
        command = ["git", "describe", "--always", "--dirty", "--abbrev=10", "--exclude=*"]
        try:
            done = subprocess.run(command, cwd=self.root, capture_output=True, text=True)
        except OSError:
            return ""
        return done.stdout.strip()

    def _is_others(self, file: Path) -> bool:
        if not (file.is_file() and (twin := self._twin(file.resolve()))):
            return False
        if twin.is_file():
            return not filecmp.cmp(file, twin, shallow=False)
        # Data that only one side has is shared, and so is code in a folder above this side.
        return file.suffix in _CODE and not self.root.is_relative_to(self.other)

    def _twin(self, path: Path) -> Path | None:
        """Return this side's counterpart of a path, if the path is the other side's."""
        nearest = next((x for x in (path, *path.parents) if x in (self.root, self.other)), None)
        if nearest != self.other or not is_users(str(path)):
            return None
        return self.root / path.relative_to(self.other)


def checkouts_of(
    base: Suite | None, new: Suite, configs: tuple[Path, Path], one_python: bool
) -> tuple[Checkout, Checkout] | tuple[None, None]:
    """Find the two trees from their factories' files, or else from their configs.

    Sides with an interpreter each have their packages installed as the user wants them.
    """
    old, fresh = (_factories(suite) if suite else {} for suite in (base, new))
    pairs = [*((old[name], fresh[name]) for name in old if name in fresh), configs]
    folders = (tuple(file.resolve().parent for file in pair) for pair in pairs)
    if (homes := next((pair for pair in folders if pair[0] != pair[1]), None)) is None:
        return None, None
    roots = _roots(*homes)
    first, second = (
        Checkout(side, root, other, tuple(_package_folders(home, root)) if one_python else ())
        for side, home, root, other in zip(("base", "new"), homes, roots, roots[::-1], strict=True)
    )
    return first, second


def is_counterpart(base: Path, new: Path) -> bool:
    """Tell whether a path, which need not exist, is the new config's place in another checkout."""
    base, new = base.resolve(), new.resolve()
    if base.parent == new.parent:
        return False
    first, second = _roots(base.parent, new.parent)
    return (first / ".git").exists() and base.relative_to(first) == new.relative_to(second)


def _factories(suite: Suite) -> dict[str, Path]:
    models = (target.model for target in suite.selected if target.model)
    return {model.name: model.path for model in models if model.family == "factory" and model.path}


def _roots(one: Path, other: Path) -> tuple[Path, Path]:
    """Return the folders' git checkouts, or else go up for as long as their names are the same."""
    first, second = (
        next((above for above in (folder, *folder.parents) if (above / ".git").exists()), None)
        for folder in (one, other)
    )
    if first and second and first != second:
        return first, second
    while one.name == other.name:
        one, other = one.parent, other.parent
    return one, other


def _package_folders(home: Path, root: Path) -> Iterator[Path]:
    """Leave out a package, and a folder whose scripts would hide a module that a job needs."""
    taken = sys.stdlib_module_names | set(SOFTWARE)
    for level in (x for x in (home, *home.parents) if x.is_relative_to(root)):
        for folder in (level / "src", level):
            names = {path.stem for path in folder.glob("*.py")}
            if folder.is_dir() and "__init__" not in names and names.isdisjoint(taken):
                yield folder


def _installed_from(file: Path) -> Path | None:
    """Given the RECORD of a package that pip copied from a folder, return that folder."""
    origin = file.with_name("direct_url.json")
    if file.name != "RECORD" or not origin.is_file():
        return None
    url = urlparse(json.loads(origin.read_bytes()).get("url", ""))
    folder = Path(unquote(url.path))
    return folder.resolve() if url.scheme == "file" and folder.is_dir() else None
