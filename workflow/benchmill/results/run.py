"""run.json: what was asked for, and the software and machines that answered."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from benchmill.results.files import write_text
from benchmill.results.rows import FORMAT

RUN_FILE = "run.json"


class TargetFiles(BaseModel):
    """Paths relative to the run's folder."""

    folder: str
    log: str | None
    nodes: dict[str, "TargetFiles"] = Field(default_factory=dict)
    """In a fleet, the files behind each value of the rows' `node`. `folder` and `log` are then
    those of the first that failed, or else of the first."""

    @classmethod
    def of(cls, run: Path, folder: Path, log: Path | None) -> "TargetFiles":
        return cls(folder=os.path.relpath(folder, run), log=log and os.path.relpath(log, run))


class RunInfo(BaseModel):
    format: int = FORMAT
    name: str
    config: dict[str, Any]
    software: dict[str, str]
    machines: list[dict[str, Any]]
    targets: dict[str, TargetFiles] = Field(default_factory=dict)
    command: list[str] = Field(default_factory=list)
    """Of a fleet that `benchmill run` measured, that command, with its secrets starred out."""

    def save(self, folder: Path) -> None:
        write_text(folder / RUN_FILE, self.model_dump_json(indent=1))


def read_run(folder: Path) -> RunInfo:
    return RunInfo.model_validate_json((folder / RUN_FILE).read_bytes())
