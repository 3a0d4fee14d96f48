"""Find a measured target, and have its package written and checked. Needs no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmill.config import ConfigError
from benchmill.deploy.export.folder import require_empty, staged
from benchmill.deploy.export.manifest import MANIFEST_FILE, Figure, Manifest
from benchmill.planning.restore import restored_job
from benchmill.results.files import write_text
from benchmill.results.samples import read_samples
from benchmill.results.status import Status, TargetError
from benchmill.runner import execute, failures
from benchmill.runtimes.registry import RUNTIMES
from benchmill.spec.jobs import MeasureJob
from benchmill.spec.registry import task_named
from benchmill.spec.values import portable
from benchmill.table.choices import speedup_over_plain
from benchmill.table.measurements import Measurement, list_text, median_devices
from benchmill.table.ratios import Ratio
from benchmill.table.sources import Source
from benchmill.table.words import FLAG_MEANINGS, matching

_WORKER = "benchmill.deploy.export.worker:write_package"
_GENERATOR_WORKER = "benchmill.deploy.export.generator:write_package"


def find_exportable(source: Source, part: str) -> Measurement:
    """Return the one target with `part` in its name, on its median device."""
    names = list(dict.fromkeys(m.row.target for m in source.measurements))
    matches = matching(part, names)
    if len(matches) != 1:
        problem = f"{len(matches)} targets have" if matches else "no target has"
        raise ConfigError(f"{problem} {part!r} in the name: {list_text(matches or names, 8)}")
    own = [m for m in source.measurements if m.row.target == matches[0]]
    invalid = [m for m in own if m.row.status == Status.INVALID]
    chosen = (invalid or median_devices(own) or own)[0]
    if reason := why_not_exportable(chosen):
        raise ConfigError(reason)
    return chosen


def why_not_exportable(m: Measurement) -> str | None:
    """Say what in its row keeps a target from being exported."""
    row, task = m.row, task_named(m.row.task)
    shipping = [name for name, runtime in RUNTIMES.usable.items() if runtime.has(task.ship_part)]
    if not task.deployable or row.runtime not in shipping:
        kind = row.task if task.deployable else "inference"
        return f"{row.target} is not {kind} on one of {', '.join(shipping)}"
    if row.status != Status.OK:
        return f"{row.target} is {row.status}, so it is not exported: {row.reason}"
    if m.smoke:
        return f"{row.target} is from a smoke run, whose model is cut down"
    if m.settings.get("weights") == "random":
        return (
            f"{row.target} has random weights, so it is not exported; give its model `weights`, or "
            "measure a pretrained one, such as timm:NAME or hf:ID"
        )
    if "random-calibration" in m.flags:
        return (
            f"{row.target} was calibrated on made-up inputs, so it is not exported; measure it on "
            "real ones, with `--data`"
        )
    return None


def require_exportable(source: Source, m: Measurement, build: bool = False) -> MeasureJob:
    """Return the target's job, or raise a `ConfigError` that says why it cannot be exported."""
    if reason := why_not_exportable(m):
        raise ConfigError(reason)
    files = source.run.targets.get(m.row.target) if source.run else None
    if not (files and source.folder):
        raise ConfigError(f"{source.file} has no artifacts; give the folder of the run itself")
    return restored_job(source.folder / files.nodes.get(m.row.node, files).folder, build)


def export(
    source: Source,
    measurement: Measurement,
    output: Path,
    tuning: dict[str, Any] | None = None,
    extra_files: Mapping[str, str] = {},
    speedup: tuple[str, Ratio] | None = None,
) -> Manifest:
    """Write the package, or nothing. Raises `TargetError` if it fails its check."""
    require_empty(output)
    job = require_exportable(source, measurement, build=True)
    speedup = speedup or speedup_over_plain(measurement, source.measurements)
    job, draft = _describe(measurement, job, speedup)
    draft.tuning = tuning
    files = {**extra_files, MANIFEST_FILE: draft.model_dump_json()}
    try:
        with staged(output) as package:
            for name, text in files.items():
                write_text(package / name, text)
            _write_and_check(job, package)
    except OSError as error:
        reason = failures.from_exception(error).reason
        raise TargetError(f"{draft.target} was not exported: {reason}") from None
    return Manifest.model_validate_json((output / MANIFEST_FILE).read_bytes())


def _write_and_check(job: MeasureJob, package: Path) -> None:
    # The target's timeout is for measuring, and must not cut off a compilation here.
    job = job.model_copy(update={"folder": package.parent, "timeout": None})
    worker = _GENERATOR_WORKER if job.model.instance.generates else _WORKER
    # A GPU in the exclusive compute mode has room for one process, so packing ends first.
    for steps in [("pack", "check")] if job.device == "cpu" else [("pack",), ("check",)]:
        ended = execute.call(worker, job, package, *steps, purpose=f"exports {job.target.name}")
        if ended.status != Status.OK:
            reason = failures.on_full_disk(ended, package).reason
            raise TargetError(f"{job.target.name} was not exported: {reason}")


def _describe(
    m: Measurement, job: MeasureJob, speedup: tuple[str, Ratio] | None
) -> tuple[MeasureJob, Manifest]:
    """Return the job with each `auto` as it came out, and the start of its manifest."""
    try:
        samples = read_samples(job.folder)
    except (OSError, ValueError) as error:
        raise ConfigError(f"the samples of {m.row.target} cannot be read: {error}") from None
    (record, *_) = (each for each in samples.devices if each.device == m.row.device)
    job = job.model_copy(update={"target": job.target.applying(record.findings.applied)})
    evidence, settings = record.findings.evidence, job.target.settings
    chosen = settings.model_dump(mode="json", include={*settings.deployment_keys, "boundary"})
    if job.model.instance.generates:  # Most of its keys are for servers.
        applied = settings.applied(job.target.model)
        chosen = {key: value for key, value in chosen.items() if key in applied}
    chosen |= {key: evidence[key] for key in evidence.keys() & {"inference_mode"}}
    streams, raw = chosen.get("streams", 1), chosen.get("boundary") == "raw"
    threads = streams * evidence["threads"] if evidence.get("threads") else settings.threads or 1
    # Those streams shared their weights and were fed in place. The package times its own.
    left_out = {"speedup", *(("throughput", "flops") if streams > 1 and not raw else ())}
    figures = {
        name: Figure.model_validate(row.model_dump())
        for name, row in m.metrics.items()
        if m.value(name) is not None and name not in left_out
    }
    if speedup:
        low, high = speedup[1].interval or (None, None)
        figures["speedup"] = Figure(value=speedup[1].value, unit="", ci_low=low, ci_high=high)
    return job, Manifest(
        model=m.row.model,
        target=m.row.target,
        runtime=m.row.runtime,
        settings=chosen | portable(settings) | {"threads": threads, "specialised": False},
        versions=samples.software,
        device={"kind": job.device, "name": m.row.device_name, "driver": samples.driver},
        measured_at=samples.measured_at,
        figures=figures,
        baseline=speedup[0] if speedup else None,
        flags={flag: FLAG_MEANINGS.get(flag, "") for flag in m.flags},
        check={"limit": evidence["error_limit"]},
    )
