"""SuperBench's disk-benchmark, on a file in a folder in place of a raw device."""

from pathlib import PurePath
from typing import Any

from pydantic import create_model

from benchmill.config.superbench.entry import Entry, Tool, Unsupported
from benchmill.spec.values import Bytes, Count, Index, Text

# SuperBench's name for each job, and ours.
_JOBS = {
    f"{order}_{kind}": f"{order}-{kind.replace('readwrite', 'mixed')}"
    for order in ("seq", "rand")
    for kind in ("read", "write", "readwrite")
}
_ADVICE = "mount each device, and name a folder on each under `folders` in the parameters"


class _Shared(Tool):
    block_devices: tuple[Text, ...] = ()
    folders: tuple[Text, ...] = ()
    """This key and `file_size` are benchmill's own."""
    file_size: Bytes | None = None
    enable_seq_precond: bool = False
    rand_precond_time: Index = 0


def _fields(job: str) -> dict[str, Any]:
    return {
        f"{job}_ramp_time": (Index, 10),
        f"{job}_runtime": (Index, 0 if "write" in job else 60),
        f"{job}_iodepth": (Count, 64),
        f"{job}_numjobs": (Count, 1 if job.startswith("seq") else 4),
    }


_FIELDS = {key: field for job in _JOBS for key, field in _fields(job).items()}
_Disk: type[_Shared] = create_model("_Disk", __base__=_Shared, **_FIELDS)


def disk(entry: Entry) -> None:
    given = entry.read(_Disk)
    values = given.model_dump()
    if not (jobs := [job for job in _JOBS if values[f"{job}_runtime"]]):
        raise Unsupported("every runtime is 0, so it has nothing to measure")
    if given.block_devices and not given.folders:
        device = given.block_devices[0]
        if given.enable_seq_precond or given.rand_precond_time or "write" in "".join(jobs):
            raise entry.given["block_devices"].error(
                f"{entry.key} would write to {device} and destroy its data; {_ADVICE}"
            )
        raise Unsupported(f"benchmill never opens a raw device such as {device}; {_ADVICE}")
    entry.ignore(**dict.fromkeys(("enable_seq_precond", "rand_precond_time"), "the file is new"))
    names = [PurePath(path).name for path in given.block_devices or given.folders]
    if len(set(names)) != len(given.folders):
        raise entry.given["folders"].error(
            "give one folder for each of block_devices; the last parts of their names must differ"
        )
    if not names:
        entry.note(f"{entry.key} has no `folders`, so it measures the results' disk")
    for name, folder in (dict(zip(names, given.folders, strict=False)) or {"disk": ""}).items():
        for job in jobs:
            keys = {"task": "disk", "folder": folder or None, "test": _JOBS[job]}
            sources = {"ramp_time": "ramp_time", "run_time": "runtime"}
            sources |= {"queue_depth": "iodepth", "jobs": "numjobs"}
            sources = {ours: f"{job}_{theirs}" for ours, theirs in sources.items()}
            keys |= {ours: values[theirs] for ours, theirs in sources.items()}
            entry.add(
                keys | {"size": values["file_size"]} | entry.mode.on_host(),
                {"names": "disk", "job": f"{name}_{job}"},
                sources | {"folder": "folders", "size": "file_size"},
            )
