"""requirements.txt: what predict.py imports, at the versions that were measured."""

from collections.abc import Iterable

from benchmill.deploy.export.manifest import Manifest
from benchmill.machine import software
from benchmill.results.status import TargetError

_TORCH_INDEX = "--extra-index-url https://download.pytorch.org/whl/{}"


def requirements(packages: Iterable[str], manifest: Manifest) -> list[str]:
    lines = []
    for package in packages:
        version = str(software.version(package))
        if (measured := manifest.versions.setdefault(package, version)) != version:
            raise TargetError(
                f"it was measured with {package} {measured}, and {version} is installed, so the "
                "package cannot be checked; run the config again"
            )
        if package == "torch" and (build := version.partition("+")[2]):
            lines.append(_TORCH_INDEX.format(build))
        lines.append(f"{_wheel(package)}=={version}")
    return lines


def _wheel(package: str) -> str:
    if package not in software.WHEELS or (owner := software.distribution_of(package)) is None:
        return package
    return owner.name
