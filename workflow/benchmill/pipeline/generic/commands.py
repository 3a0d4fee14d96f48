"""The user's commands that submit, follow and cancel a job, called as the plugin calls them."""

import json
import shlex
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from benchmill.config import ConfigError
from benchmill.pipeline.compat import fill
from benchmill.planning.state import State
from benchmill.results.files import write_text
from benchmill.spec.text import print_note

_MAX_ENDING_SECONDS = 90


@dataclass(frozen=True)
class SchedulerCommands:
    submit_command: str
    status_command: str
    cancel_command: str
    latency_seconds: float
    """How long a shared file system may take to show a file that another node wrote."""

    def submit(self, script: Path, lines: str, resources: Mapping[str, object]) -> str:
        """Submit a script that has no rule, in the form of Snakemake's own. Return its id."""
        name = script.stem
        job = {"rule": name, "jobid": 0, "threads": 1, "input": [], "output": [], "log": []}
        properties = job | {"type": "single", "wildcards": {}, "params": {}, "resources": resources}
        write_text(script, f"#!/bin/sh\n# properties = {json.dumps(properties)}\n{lines}\n")
        script.chmod(0o700)
        names = job | {"name": name, "rulename": name, "wildcards": name, "dependencies": ""}
        try:
            command = fill(self.submit_command, **names, resources=SimpleNamespace(**resources))
        except (AttributeError, LookupError, NameError, ValueError) as error:
            cause = str(error).partition(". ")[0]
            raise ConfigError(f"the submit command cannot be filled in: {cause}") from None
        return _ask("submit", command, str(script)).partition("\n")[0].strip()

    def is_running(self, job: str) -> bool:
        """Check whether a job runs or waits."""
        answer = _ask("status", self.status_command, job)
        if answer not in ("running", "success", "failed"):
            raise ConfigError(
                f"the status command must print running, success or failed, not {answer!r}"
            )
        return answer == "running"

    def cancel(self, *jobs: str) -> None:
        """A job may have ended meanwhile, so a failure says nothing."""
        if self.cancel_command and jobs:
            with suppress(ConfigError):
                _ask("cancel", self.cancel_command, *jobs)


def _ask(purpose: str, command: str, *arguments: str) -> str:
    line = f"{command} {shlex.join(arguments)}"
    done = subprocess.run(
        line, shell=True, input="", capture_output=True, text=True, errors="replace"
    )
    if done.returncode != 0:
        said = " ".join((done.stderr or done.stdout).split()) or f"exit code {done.returncode}"
        raise ConfigError(f"the {purpose} command failed: {said}")
    return done.stdout.strip()


def wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(1)
    return holds


class JobIds:
    """The file that lists a run's jobs in the queue, so that the next run can cancel them."""

    def __init__(self, state: State) -> None:
        self._state, self._lock = state, threading.Lock()

    def add(self, job: str | None) -> None:
        with self._lock:
            self._write([*self._state.queued_jobs(), job])

    def remove(self, job: str | None) -> None:
        with self._lock:
            self._write([each for each in self._state.queued_jobs() if each != job])

    def cancel(self, commands: SchedulerCommands | None) -> None:
        """Cancel what a stopped run has left, where it would run twice."""
        if not (jobs := self._state.queued_jobs()):
            return
        if commands and commands.status_command:
            commands.cancel(*(jobs := list(filter(commands.is_running, jobs))))
            patience = _MAX_ENDING_SECONDS if commands.cancel_command else 0
            if not wait_for(lambda: not any(map(commands.is_running, jobs)), patience):
                raise ConfigError(
                    f"this run has left the jobs {', '.join(jobs)} in the queue; delete them, or "
                    "wait for them"
                )
            if jobs:
                print_note(f"cancelled the jobs {', '.join(jobs)}, which this run had left")
        else:
            print_note(f"delete the jobs {', '.join(jobs)} if they are still in the queue")
        self._write([])

    def _write(self, jobs: Iterable[str | None]) -> None:
        write_text(self._state.job_ids, "\n".join(filter(None, jobs)))
