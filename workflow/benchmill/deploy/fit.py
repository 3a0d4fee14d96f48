"""Predict whether targets fit in a device's memory, with no such device and no weights."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError
from rich.console import Console
from rich.progress import track

from benchmill.config import ConfigError
from benchmill.machine.fingerprint import this_machine
from benchmill.planning.commits import with_commits
from benchmill.planning.jobs import JobMaker
from benchmill.report.fit import Fit
from benchmill.results.memory import MEMORY_FILE, Capacity, MemoryPrediction
from benchmill.results.status import Status
from benchmill.runner import execute, forkserver
from benchmill.spec.jobs import MeasureJob
from benchmill.spec.target import Suite, Target

_SIZES = range(2**20, 2**42 + 1)


def parse_size(text: str) -> int:
    """As in a config, 24G is 24GiB."""
    try:
        size = TypeAdapter(ByteSize).validate_python(re.sub(r"(?i)(?<=[KMGT])$", "iB", text))
    except ValidationError:
        size = ByteSize(0)
    if int(size) not in _SIZES or not re.fullmatch(r"[\d.]+ ?\w+", text):
        raise ConfigError(f"--fit takes a size from 1MiB to 4TiB, such as 24GiB, not {text!r}")
    return int(size)


def predict_fits(suite: Suite, size: int) -> Iterator[Fit]:
    """Predict each selected target. All is built in a temporary folder, and nothing is kept."""
    able = [target for target in suite.selected if target.settings.memory_predictor]
    machine = this_machine(any(target.placement.device != "cpu" for target in able))
    with tempfile.TemporaryDirectory(prefix="benchmill-fit-") as folder, forkserver.serving():
        own = suite.model_copy(update={"targets": tuple(map(_unweighted, able))})
        own = with_commits(own.model_copy(update={"results": Path(folder)}))
        maker, pinned = JobMaker(own, machine), iter(own.targets)
        errors = Console(stderr=True)
        quiet = not errors.is_terminal
        for target in track(
            suite.selected, "Tracing", console=errors, transient=True, disable=quiet
        ):
            if target.settings.memory_predictor:
                yield _predict(target, maker.measure(next(pinned)), size)
            else:
                yield Fit(target, reason=f"the memory of {target.settings.task} is not predicted")


def _unweighted(target: Target) -> Target:
    assert target.model
    model = target.model.model_copy(update={"weights": "random"})
    return target.model_copy(update={"model": model})


def _predict(target: Target, job: MeasureJob, size: int) -> Fit:
    settings = job.target.settings
    if job.skip:
        return Fit(target, reason=f"it would be skipped: {job.skip}")
    if problem := settings.problem():
        return Fit(target, reason=problem, failed=True)
    capacity = Capacity(size, job.device, settings.launch.world)
    job = job.model_copy(update={"stored": job.model.model_copy(update={"weightless": True})})
    purpose = f"predicts the memory of {target.name}"
    outcome = execute.call(settings.memory_predictor, job, capacity.for_tensors, purpose=purpose)
    if outcome.status != Status.OK:
        return Fit(target, reason=outcome.reason, failed=outcome.status.fails)
    found = MemoryPrediction.model_validate_json((job.folder / MEMORY_FILE).read_bytes())
    return Fit(target, capacity, found)
