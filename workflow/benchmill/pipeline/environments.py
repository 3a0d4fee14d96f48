"""What a conda environment and an Apptainer image have in common.

Each holds benchmill's dependencies. The code is this installation's own, so that a checkout and a
wheel both work, and jobs run the very code that they are keyed on.
"""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from benchmill.config import ConfigError
from benchmill.machine.fingerprint import Machine
from benchmill.spec.hashing import digest

LIBRARY = Path(__file__).parents[1].resolve()


def code_folder(parent: Path) -> Path:
    """Make a folder that only links to the library, whose neighbours may be of other versions."""
    folder = parent / "benchmill-code" / digest(str(LIBRARY))
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (folder / "benchmill").symlink_to(LIBRARY)
    return folder


def machine_seen_by(python: Sequence[str], look_for_gpus: bool, fault: str) -> Machine:
    """Describe this machine as the jobs' own torch sees it. `fault` opens the message if not."""
    with tempfile.TemporaryDirectory() as folder:
        file, gpus = Path(folder, "machine.json"), "look" if look_for_gpus else "none"
        command = [*python, "-P", "-m", "benchmill.machine.probe", str(file), gpus]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if not file.exists():
            cause = last_line(done.stderr) or f"exit code {done.returncode}"
            raise ConfigError(f"{fault}: {cause}")
        return Machine.model_validate_json(file.read_bytes())


def last_line(output: str) -> str:
    """Return the line that says why a probe failed. Apptainer ends its own with a colour code."""
    return re.sub(r"\x1b\[[\d;]*m", "", output).strip().rpartition("\n")[2]
