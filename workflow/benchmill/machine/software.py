"""The versions of the packages that an import would find, and of those that were really loaded."""

import ctypes
import json
import os
import platform
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from benchmill.results.status import TargetError
from benchmill.spec.hashing import digest

SOFTWARE = (
    "benchmill", "snakemake", "torch", "torchvision", "torchao", "timm", "transformers", "onnx",
    "onnxscript", "onnxruntime", "tensorrt", "mlcommons-loadgen", "triton", "numba", "ray",
    "openvino",
)  # fmt: skip
# These are looked up by the module that an import finds, and all other packages by their name.
_MODULES = {name: name for name in (*SOFTWARE, "numpy")} | {
    "mlcommons-loadgen": "mlperf_loadgen",
    "pillow": "PIL",
}
# The packages that are published under several names.
WHEELS = {
    "onnxruntime": ("onnxruntime-gpu", "onnxruntime"),
    "tensorrt": ("tensorrt-cu13", "tensorrt-cu12", "tensorrt"),
    "cudnn": ("nvidia-cudnn-cu13", "nvidia-cudnn-cu12"),
    "cublas": ("nvidia-cublas", "nvidia-cublas-cu12"),
    "nccl": ("nvidia-nccl-cu13", "nvidia-nccl-cu12"),
}
CONTAINER = "container"
_UNKNOWN = "unknown"


def module_file(package: str, path: tuple[str, ...] = ()) -> Path | None:
    """Return the file that importing a package would run. `path` replaces `sys.path`."""
    name = _MODULES.get(package, package)
    spec = PathFinder.find_spec(name, path) if path else find_spec(name)
    return Path(spec.origin) if spec and spec.origin else None


def distribution_of(package: str, path: tuple[str, ...] = ()) -> metadata.Distribution | None:
    """Return the distribution that installed the module that an import would find."""
    if (file := module_file(package, path)) is None:
        return None
    module = file.parent if file.stem == "__init__" else file
    folder, names = [str(module.parent)], WHEELS.get(package, (package,))
    owners = [each for name in names for each in metadata.distributions(name=name, path=folder)]
    if not owners:  # It has another name, as with pytorch-triton, or it is an editable install.
        line = f"\n{file.relative_to(module.parent)},"
        neighbours = metadata.distributions(path=folder)
        owners = [each for each in neighbours if line in f"\n{each.read_text('RECORD')}"]
        owners += filter(_is_editable, metadata.distributions(name=package))
    return min(owners, key=_overwritten_files) if len(owners) > 1 else next(iter(owners), None)


def _is_editable(distribution: metadata.Distribution) -> bool:
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    return bool(origin.get("dir_info", {}).get("editable"))


def _overwritten_files(distribution: metadata.Distribution) -> int:
    """Count the files that are no longer its own. Of two wheels, the later one has none."""
    files = [(Path(file.locate()), file.size) for file in distribution.files or () if file.size]
    return sum(not path.exists() or path.stat().st_size != size for path, size in files)


def wheel_versions(names: Iterable[str]) -> dict[str, str]:
    return {name: each.version for name in names for each in metadata.distributions(name=name)}


@cache
def version(package: str, path: tuple[str, ...] = ()) -> str | None:
    """Return the version that an import would give, without importing anything."""
    if package not in _MODULES:
        return None if path else wheel_versions([package]).get(package)
    if distribution := distribution_of(package, path):
        return distribution.version
    if file := module_file(package, path):  # A bare source tree is told apart by its files.
        files = file.parent.rglob("*") if file.stem == "__init__" else [file]
        code = sorted(each for each in files if each.suffix in (".py", ".so"))
        times = [(str(each), each.stat().st_mtime_ns) for each in code]
        return f"{_UNKNOWN}+{digest(times)}"
    return None


def versions(packages: Iterable[str] = SOFTWARE, path: tuple[str, ...] = ()) -> dict[str, str]:
    """Return the versions of Python and of the installed packages, and an image's digest."""
    numbers = {name: number for name in packages if (number := version(name, path))}
    if image := os.environ.get("BENCHMILL_CONTAINER"):
        numbers[CONTAINER] = image
    return numbers if path else {"python": platform.python_version(), **numbers}


def installed() -> dict[str, str]:
    """Return the version of everything in this environment."""
    # The list is reversed, so that the distribution that comes first on the path wins.
    listed = [distribution.metadata for distribution in metadata.distributions()][::-1]
    named = {re.sub(r"[-_.]+", "-", m["Name"]).lower(): m["Version"] for m in listed if "Name" in m}
    return {name: named[name] for name in named if name not in _MODULES} | versions(_MODULES)


def cuda_libraries() -> dict[str, str]:
    """Ask the cuDNN, cuBLAS and NCCL that torch has loaded for their versions.

    torch's own functions start CUDA, or give the version that torch was compiled against.
    """
    import torch

    cuda = (torch.version.cuda or "").partition(".")[0]
    number, numbers = ctypes.c_int(), {}
    for name, file in (("cudnn", "libcudnn.so.9"), ("cublas", f"libcublas.so.{cuda}")):
        with suppress(OSError):  # This build of torch does not use the library.
            get = getattr(ctypes.CDLL(file, os.RTLD_NOLOAD), f"{name}GetProperty")
            if parts := [number.value for part in range(3) if not get(part, ctypes.byref(number))]:
                numbers[name] = ".".join(map(str, parts))
    with suppress(OSError):
        ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(number))
        numbers["nccl"] = (
            f"{number.value // 10000}.{number.value // 100 % 100}.{number.value % 100}"
        )
    # A wheel's version adds a build number to the library's.
    return {
        name: next((v for v in wheel_versions(WHEELS[name]).values() if _agree(v, short)), short)
        for name, short in numbers.items()
    }


def loaded_versions(
    planned: Mapping[str, str], cuda: bool, env: Mapping[str, str]
) -> dict[str, str]:
    """Return this process's versions. Raise if one is not what its job was planned with."""
    if {"LD_PRELOAD", "LD_LIBRARY_PATH"} & env.keys():  # The target chooses its own libraries.
        planned = {name: planned[name] for name in planned.keys() - {"cudnn", "cublas", "nccl"}}
    software = versions({*SOFTWARE, *planned} - {"python"}) | (cuda_libraries() if cuda else {})
    recorded = {}
    for name, number in software.items():
        module = sys.modules.get(_MODULES.get(name, ""))
        reported = str(getattr(module, "__version__", number))
        where = f" from {module.__file__}" if module else ""
        agrees = _agree(reported, number)
        if name in planned and not agrees:
            raise TargetError(
                f"{name} {reported} was loaded{where}, but pip lists {number}; reinstall it"
            )
        if planned.get(name, number) != number:
            raise TargetError(
                f"{name} {number} was loaded{where}, but the run was planned with "
                f"{planned[name]}; if it was changed during the run, run the same command again"
            )
        recorded[name] = number if agrees and not number.startswith(_UNKNOWN) else reported
    return {name: recorded[name] for name in sorted(recorded)}


def _agree(one: str, other: str) -> bool:
    """Compare the leading numbers that both versions have, so that 2.14.1+cu130 is 2.14.1."""
    releases = [re.findall(r"\d+", re.split(r"[^\d.]", each)[0]) for each in (one, other)]
    return all(int(a) == int(b) for a, b in zip(*releases, strict=False))
