"""Find the Snakefile and its folders, in a checkout or inside the installed package."""

from collections.abc import Sequence
from pathlib import Path

from benchmill.config.document import ConfigError, nearest


def workflow_folder() -> Path:
    library = Path(__file__).parents[1]
    packaged = library / "_workflow"
    return packaged if packaged.is_dir() else library.parents[1]


def default_profile() -> Path:
    return workflow_folder() / "profiles" / "default"


def script_command(python: Sequence[str]) -> list[str]:
    return [*python, "-P", str(workflow_folder() / "scripts" / "job.py")]


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted((workflow_folder() / "configs").glob("*.yaml"))}


def find_config(config: str | Path) -> Path:
    """Return the path if it is a file, or else that of the shipped config of this name."""
    path, shipped = Path(config), shipped_configs()
    if path.is_file():
        return path
    if (name := str(config).removesuffix(".yaml")) in shipped:
        return shipped[name]
    raise ConfigError(
        f"{config} is neither a file nor a shipped config. {nearest(path.stem, shipped)}"
    )
