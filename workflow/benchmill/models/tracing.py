"""Watch which files, folders and environment variables a model's own code reads.

Python reports its opens to an audit hook. Native code reports nothing, and neither does the import
of a module that is loaded already, so those calls are wrapped. Only a build is watched, never a
process that is timed.
"""

# This runs inside the user's calls and must not raise, which `os.path` ensures and `Path` does not.
# ruff: noqa: PTH100, PTH109, PTH110, PTH113, PTH117, PTH202

import builtins
import importlib
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from itertools import islice
from pathlib import Path, PurePath
from types import FrameType
from typing import Any

from benchmill.machine import reads
from benchmill.machine.reads import Read
from benchmill.machine.software import distribution_of
from benchmill.machine.sources import require_same_content
from benchmill.machine.variables import is_set_for_each_job
from benchmill.models.catalog import FAMILIES
from benchmill.spec.jobs import StoredModel

_OURS = f"{Path(__file__).parents[1]}/"
_SYSTEM = (
    *("/bin", "/etc", "/lib", "/lib64", "/proc", "/sbin", "/sys", "/usr/local/cuda"),
    *(f"/usr{local}/{name}" for local in ("", "/local") for name in ("bin", "include", "lib")),
    *map(sysconfig.get_path, ("stdlib", "platstdlib", "scripts")),
)
_NOT_USERS = (_OURS, *(f"{folder}/" for folder in _SYSTEM))
_IMPORTERS = ("importlib._bootstrap", "_frozen_importlib", "importlib.metadata", "importlib_meta")
# These write through native code, as `torch.save` does.
_WRITERS = ("save", "save_file", "export")
_EVENTS = {"open", "os.rename", "os.remove", "os.listdir", "os.scandir", "exec"}
_EVENTS |= {"os.symlink", "ctypes.dlopen", "sqlite3.connect"}
# The versions of these are in the cache key of every factory's model.
_IN_KEY = ("torch", *FAMILIES["factory"].packages)
# A build hashes this much. Further files, such as a data set's, are known by size and time.
_HASHED_BYTES = 2**32

_watch: "_ReadWatch | None" = None
_inside = threading.local()


@cache
def is_users(file: str) -> bool:
    """Check that a file is no part of benchmill, Python, the system or an installed library."""
    installed = "/site-packages/" in f"{file}/" or "/dist-packages/" in f"{file}/"
    return file.startswith("/") and not (installed or f"{file}/".startswith(_NOT_USERS))


@contextmanager
def recording(stored: StoredModel) -> Iterator[None]:
    """Add what the block reads to the model's record, if the block succeeds."""
    global _watch
    watch = _ReadWatch(stored)
    with ExitStack() as undo:
        if stored.instance.code_files:
            _add_audit_hook()
            _wrap_unaudited(undo)
            _watch = watch
        try:
            yield
        finally:
            _watch = None
    require_same_content(stored.sources)  # Or this is not the model that the record is for.
    reads.add_to_record(reads.record_of(stored.folder), watch.finish())
    record_imports(stored.folder)


def record_imports(build_folder: Path) -> None:
    """Add the user's modules that this process has, such as one that only a GPU's path imports."""
    record, users = reads.record_of(build_folder), users_modules()
    new = users - {read.name for read in reads.load_record(record)} if users else ()
    reads.add_to_record(record, (reads.file_read(_holder(Path(file))) for file in new))


def users_modules() -> set[str]:
    """Return the files of the imported modules that are no part of an installed library."""
    files = {name: _file_of(module) for name, module in list(sys.modules.items())}
    return {
        file
        for name, file in files.items()
        # A library also generates modules, under its own name or in its cache.
        if is_users(file)
        and is_users(files.get(name.partition(".")[0]) or file)
        and not (name.startswith("_remote_module") or _is_compiled(file))
    }


def _is_compiled(file: str) -> bool:
    """Check for a file in the cache of a compiler."""
    caches = (os.environ.get(f"{name}_CACHE_DIR") for name in ("TORCHINDUCTOR", "TRITON"))
    return file.startswith(tuple(filter(None, caches)))


def _file_of(module: object) -> str:
    file = getattr(module, "__dict__", {}).get("__file__")  # A lazy module must not be woken.
    return file if isinstance(file, str) else ""


def _holder(module: Path) -> Path:
    """Return a module's file, or the zip file that it is in."""
    return next((path for path in module.parents if path.is_file()), module)


class _ReadWatch:
    def __init__(self, stored: StoredModel) -> None:
        self._given, self._cache = stored.env, stored.folder.parents[1]
        self._variables, self._start = dict(os.environ), reads.working_folder_read()
        self._search_path = list(sys.path)
        self._files: dict[Path, Read] = {}
        self._listings: dict[Path, list[str]] = {}
        self._others: set[Read] = set()
        self._imported: set[str] = set()
        self._written: set[Path] = set()
        self._rewritten: set[Path] = set()
        self._bytes_left = _HASHED_BYTES

    def audit(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        first = arguments[0]
        if event == "exec":
            if is_users(file := getattr(first, "co_filename", "")):
                self._read(_holder(Path(file)))
        elif event in ("os.rename", "os.symlink"):
            self._write(self._path(first, frame) if event == "os.rename" else None)
            self._write(self._path(arguments[1], frame))
        elif event == "os.remove" or (event == "open" and arguments[2] & os.O_ACCMODE):
            self._write(self._path(first, frame))
        elif event not in ("os.listdir", "os.scandir"):
            self._read(self._path(first, frame))
        elif (folder := self._path("." if first is None else first, frame)) and not _in_output(
            folder
        ):
            self._listings.setdefault(folder, reads.names_in(folder))

    def imported(self, arguments: tuple[Any, ...], frame: FrameType) -> None:
        name, is_relative = str(arguments[0]).partition(".")[0], any(arguments[4:5])
        if name and not is_relative and name not in self._imported and _is_users_frame(frame):
            self._import(name)

    def probe(self, arguments: tuple[Any, ...], frame: FrameType) -> None:
        """Note a path that is tested, as a library does before it hands it to native code."""
        path = self._path(arguments[0], frame) if arguments else None
        if frame.f_code.co_name in _WRITERS and not _is_users_frame(frame):
            self._write(path)
        elif path and not _in_output(path):
            self._read(path)

    def opened(self, arguments: tuple[Any, ...], frame: FrameType) -> None:
        self._read(self._path(arguments[0], frame))

    def converted(self, arguments: tuple[Any, ...], frame: FrameType) -> None:
        """Note a path that is turned into a string. The standard library also only joins some."""
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and module.partition(".")[0] not in sys.stdlib_module_names:
            self.probe(arguments, frame)

    def variable(self, arguments: tuple[Any, ...], frame: FrameType) -> None:
        """Note a variable that the user's code asks for. Libraries ask for hundreds."""
        name, passed = arguments[1], ("os", "posixpath", "collections.abc")
        asking = (f for f in _stack(frame) if f.f_globals.get("__name__") not in passed)
        mine = isinstance(name, str) and frame.f_code.co_name != "copy"
        inherited = mine and not (name in self._given or is_set_for_each_job(name))
        if inherited and any(map(_is_users_frame, islice(asking, 1))):
            self._others.add(reads.variable_read(name, self._variables.get(name)))

    def working_folder(self, arguments: tuple[Any, ...], frame: FrameType) -> None:
        self._path(".", frame)

    def finish(self) -> list[Read]:
        if not all(os.path.isabs(x) for x in sys.path if x not in self._search_path):
            self._others.add(self._start)
        # A file that was absent at first has been downloaded or made since, if it is there now.
        files = [r.now() if r.value == reads.ABSENT else r for r in self._files.values()]
        # A folder that is there counts by what is read from it. Many are a job's temporary ones.
        files = [read for read in files if read.value != reads.NO_FILE]
        filled = {path.parent for path in self._written}
        for folder, names in self._listings.items():  # What the code adds itself is no change.
            files.append(
                reads.listing_read(folder, reads.names_in(folder) if folder in filled else names)
            )
        return [*files, *map(reads.file_read, self._installations()), *self._others]

    def _installations(self) -> Iterator[Path]:
        """Yield the files that change when a package that it imports is installed again."""
        sites = [Path(entry) for entry in sys.path if entry.endswith("-packages")]
        for name in self._imported - {*sys.stdlib_module_names, *_IN_KEY}:
            if name not in sys.modules:  # It is optional, and may be installed later.
                yield from (site / name for site in sites)
            elif is_users(_file_of(sys.modules[name])):  # These say where an editable one is.
                yield from (file for site in sites for file in site.glob("*.pth"))
                yield from (file for site in sites for file in site.glob("__editable__*.py"))
            elif _file_of(sys.modules[name]) and (distribution := distribution_of(name)):
                yield from (
                    Path(f.locate()) for f in distribution.files or () if f.name == "RECORD"
                )

    def _import(self, name: str) -> None:
        """Note the places that are searched before a module is found, which a new file may fill."""
        self._imported.add(name)
        for entry in filter(os.path.isdir, map(os.path.abspath, sys.path)):
            files = [Path(entry, f"{name}.py"), Path(entry, name, "__init__.py")]
            for file in files if is_users(entry) else ():
                self._read(file)
            if any(map(os.path.exists, files)):
                break

    def _path(self, given: object, frame: FrameType) -> Path | None:
        """Return the full path, if it is the user's and the user's code has led to its use."""
        if not isinstance(given, str | bytes | os.PathLike):
            return None
        if "\0" in (name := os.fsdecode(given)) or name.endswith(".lock"):
            return None
        # A link stays one, since it may be pointed elsewhere. Only `..` needs it resolved.
        file = os.path.realpath(name) if ".." in name.split("/") else os.path.abspath(name)
        if not (is_users(file) and _users_doing(frame)):
            return None
        if not os.path.isabs(name) and os.getcwd() == self._start.value:
            self._others.add(self._start)
        return None if Path(file).is_relative_to(self._cache) else Path(file)

    def _read(self, path: Path | None) -> None:
        if not path or path in self._files or path in self._rewritten or _is_compiled(str(path)):
            return
        size = os.path.getsize(path) if os.path.isfile(path) else 0
        by_content = size <= self._bytes_left
        self._bytes_left -= size * by_content
        self._files[path] = reads.file_read(path, by_content)
        if path.suffix == ".onnx":  # Its runtime opens the weights beside it by itself.
            for name in reads.names_in(path.parent):
                if name.startswith(path.stem) and name.endswith("data"):
                    self._read(path.with_name(name))

    def _write(self, path: Path | None) -> None:
        """A file that is made once and then read is an input. One that is written over is not."""
        if path:
            self._files.pop(path, None)
            self._written.add(path)
            if os.path.exists(path):
                self._rewritten.add(path)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_users_frame(frame: FrameType) -> bool:
    return is_users(frame.f_code.co_filename)


def _users_doing(innermost: FrameType) -> bool:
    """Check that a call comes from the user's code, not from ours or from a library's import."""
    for frame in _stack(innermost):
        if _is_users_frame(frame):
            return True
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        if file.startswith(_OURS) and file != __file__:
            return False
        if module.startswith(_IMPORTERS) and frame.f_code.co_name != "get_data":
            return False
    return True  # It is a thread that the user's code has started.


def _in_output(path: Path) -> bool:
    """Check for a path that a search of the project finds in benchmill's own results."""
    made = (".git", ".scratch", ".snakemake", "__pycache__")
    return any(x.name in made or os.path.exists(x / ".state") for x in (path, *path.parents))


def _tell(method: str, *arguments: Any) -> None:
    """Pass a call on to the watch, unless the watch made it."""
    if (watch := _watch) and not getattr(_inside, "busy", False):
        _inside.busy = True
        try:
            getattr(watch, method)(*arguments, sys._getframe(2))
        finally:
            _inside.busy = False


@cache
def _add_audit_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _watch and event in _EVENTS:
            _tell("audit", event, arguments)

    sys.addaudithook(hook)


def _wrap_unaudited(undo: ExitStack) -> None:
    import safetensors

    # It is native from the first call on, and many modules have imported it by name.
    modules, native = list(sys.modules.values()), safetensors.safe_open
    users = [m for m in modules if getattr(m, "__dict__", {}).get("safe_open") is native]
    places: list[tuple[Any, str, str]] = [
        *((module, "safe_open", "opened") for module in users),
        (sys.modules["torch"], "from_file", "opened"),
        (builtins, "__import__", "imported"),
        (importlib, "import_module", "imported"),
        (os, "stat", "probe"),
        (os, "lstat", "probe"),
        (os, "fspath", "converted"),
        (PurePath, "__fspath__", "converted"),
        (os, "getcwd", "working_folder"),
        (type(os.environ), "__getitem__", "variable"),
    ]
    for owner, name, method in places:
        undo.callback(setattr, owner, name, original := getattr(owner, name))
        setattr(owner, name, _wrapped(original, method))
    os.supports_follow_symlinks.add(os.stat)  # shutil looks it up there.


def _wrapped(original: Callable[..., Any], method: str) -> Callable[..., Any]:
    is_traced = sys.modules["torch"].compiler.is_dynamo_compiling

    @wraps(original, updated=())
    def call(*arguments: Any, **named: Any) -> Any:
        if not is_traced():  # A factory may call torch.export, which cannot follow the watch.
            _tell(method, (*arguments, *named.values()))
        return original(*arguments, **named)

    if isinstance(original, type):  # It stays a class, for annotations such as `safe_open | None`.
        return type(original.__name__, (), {"__new__": lambda _, *x, **named: call(*x, **named)})
    return call
