"""`disk`: fio, with direct I/O, on a temporary file."""

import json
import os
import re
import resource
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import psutil

from benchmill.machine.host import read_or_empty
from benchmill.results.samples import CaseSamples, Findings
from benchmill.results.status import TargetError
from benchmill.spec.cases import case_name
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.disk.spec import PERCENTILES, DiskSettings
from benchmill.tasks.reported import Spawn, ended, last_lines, missing_program, timed

_FIO_ACCESS = {
    "seq-read": "read",
    "seq-write": "write",
    "seq-mixed": "rw",
    "rand-read": "randread",
    "rand-write": "randwrite",
    "rand-mixed": "randrw",
}
_SHARED_OPTIONS = {
    "thread": 1,
    "ioengine": "libaio",
    "direct": 1,
    "allow_file_create": 0,
    "group_reporting": 1,
    "output-format": "json",
}
_IN_MEMORY = ("tmpfs", "devtmpfs", "ramfs")
_OVERLAYS = ("overlay", "fuse.fuse-overlayfs")
_ZFS_VERSION, _ZFS_WITH_DIRECT_IO = Path("/sys/module/zfs/version"), (2, 3)
_USABLE_SPACE = 0.9
_FILL_BLOCK = 2**20


def measure(job: MeasureJob, spawn: Spawn) -> dict[str, CaseSamples]:
    settings = cast(DiskSettings, job.target.settings)
    if advice := missing_program(settings):
        raise TargetError(advice)
    folder = settings.folder or job.scratch
    evidence = {"folder": str(folder), "file_system": _require_disk(folder, settings.size)}
    try:
        # The file has no name, so nothing is left of it even after kill -9.
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    except OSError as error:
        raise TargetError(f"no file can be made in {folder}: {error.strerror}") from None
    with file:
        file.truncate(settings.size)
        fio = _Fio(spawn, settings, f"/proc/{os.getpid()}/fd/{file.fileno()}", evidence)
        written = _blocks_written()
        fio.fill()
        # From inside a container, nothing else tells what lies under an overlay.
        if evidence["file_system"] in _OVERLAYS and _blocks_written() == written:
            raise TargetError(
                f"{folder} is in an overlay whose writes reach no disk, as with Apptainer's "
                "--writable-tmpfs; set `folder` to one on a disk"
            )
        return {
            case_name(test=test, bytes=settings.block_of(test)): fio.case(test)
            for test in settings.tests
        }


def _blocks_written() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock


def _require_disk(folder: Path, size: int) -> str:
    """Return the type of the folder's file system."""
    if not os.path.isdir(folder):  # noqa: PTH112  Path.is_dir raises where access is denied.
        raise TargetError(f"{folder} is not a folder here; create it, or set `folder` to another")
    real = folder.resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((mounts[path] for path in (real, *real.parents) if path in mounts), "")
    if kind in _IN_MEMORY:
        raise TargetError(f"{folder} is in memory ({kind}); set `folder` to one on a disk")
    if kind == "zfs" and _zfs_version() < _ZFS_WITH_DIRECT_IO:
        raise TargetError(
            f"{folder} is on a ZFS before 2.3, which accepts direct I/O but serves it from its "
            "cache in memory; set `folder` to one on another file system"
        )
    if size > _USABLE_SPACE * (free := shutil.disk_usage(folder).free):
        raise TargetError(
            f"a file of {size / 2**30:,.1f} GiB does not fit in {folder}, which has "
            f"{free / 2**30:,.1f} free; set a smaller `size`"
        )
    return kind


def _zfs_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", read_or_empty(_ZFS_VERSION))[:2]))


@dataclass(frozen=True)
class _Fio:
    spawn: Spawn
    settings: DiskSettings
    file: str
    evidence: dict[str, str]

    def fill(self) -> None:
        """Write the whole file, since a read of a hole never reaches the disk."""
        blocks = map(self.settings.block_of, self.settings.tests)
        block = _FILL_BLOCK if self.settings.size % _FILL_BLOCK == 0 else min(blocks)
        self._run(name="fill", rw="write", bs=block, iodepth=16, refill_buffers=1, end_fsync=1)

    def case(self, test: str) -> CaseSamples:
        settings, random = self.settings, test.startswith("rand")
        try:
            report = self._run(
                name=test,
                rw=_FIO_ACCESS[test],
                rwmixread=settings.read_percent,
                bs=settings.block_of(test),
                iodepth=settings.queue_depth,
                numjobs=settings.jobs or (4 if random else 1),
                time_based=1,
                runtime=f"{round(settings.run_time * 1e3)}ms",
                ramp_time=f"{round(settings.ramp_time * 1e3)}ms",
                randseed=settings.seed,
                norandommap=1,
                lat_percentiles=1,
                percentile_list=":".join(map(str, PERCENTILES.values())),
            )
            case = read_report(report, settings.block_of(test), random)
        except TargetError as error:
            return ended(error)
        case.findings.evidence |= self.evidence
        return case

    def _run(self, **options: object) -> dict[str, Any]:
        options |= {"filename": self.file, "size": self.settings.size, **_SHARED_OPTIONS}
        process = self.spawn(["fio", *(f"--{key}={value}" for key, value in options.items())])
        output, _ = process.communicate()
        notes, brace, report = output.partition("{\n")
        if process.returncode or not brace:
            cause = last_lines(notes).replace(self.file, f"a file in {self.evidence['folder']}")
            raise TargetError(f"fio failed with exit code {process.returncode}: {cause}")
        return json.JSONDecoder().raw_decode(brace + report)[0]


def read_report(report: dict[str, Any], block: int, random: bool) -> CaseSamples:
    """Turn fio's JSON into a case. Random access is judged by its IOPS, and sequential by bytes."""
    (group,) = report["jobs"]
    ways = {way: group[way] for way in ("read", "write") if group[way]["total_ios"]}
    if not (iops := sum(way["iops"] for way in ways.values())):
        raise TargetError("no request ended within `run_time`")
    metrics: dict[str, float] = {}
    for name, way in ways.items():
        times = way["lat_ns"]
        metrics |= {f"{name}_iops": way["iops"], f"{name}_latency_mean": times["mean"] / 1e3}
        for label, percent in PERCENTILES.items():
            if (time := times.get("percentile", {}).get(f"{percent:.6f}")) is not None:
                metrics[f"{name}_latency_{label}"] = time / 1e3
    requests = sum(way["total_ios"] for way in ways.values())
    work = {"bandwidth": float(block)} | ({"iops": 1.0} if random else {})
    findings = Findings(metrics=metrics, evidence={"fio": report["fio version"]})
    return timed(requests / iops, requests, work, findings)
