"""Run one repeat on many ranks, and find the rank that is to blame when it fails."""

import os
import re
import signal
import time
from collections.abc import Mapping
from pathlib import Path

from benchmill.machine import host, nccl, ranks
from benchmill.results.outcome import Outcome, read_outcome
from benchmill.results.samples import Place, Repeat
from benchmill.results.status import Cause, Status
from benchmill.runner import failures, node
from benchmill.runner.rank import NCCL_LOG, PLACE_FILE, RESULT_FILE, rank_folder
from benchmill.spec.jobs import MeasureJob, patience

# What a healthy rank reports when another has died or hung.
_ECHO = re.compile(r"time(d )?out|connection|pair closure|broken pipe|NCCL|gloo", re.IGNORECASE)

ExitCodes = Mapping[int, int | None]
"""By rank; None where the launcher knows only that the process is gone."""


def launch(job: MeasureJob, number: int) -> Repeat | Outcome:
    folder = job.scratch / f"ranks-{number}"
    folder.mkdir(exist_ok=True)
    try:
        return _launch(job, folder, number)
    finally:
        for rank in range(job.target.settings.launch.world if job.device == "cuda" else 0):
            for line in nccl.lines_to_show(nccl.read_log(rank_folder(folder, rank) / NCCL_LOG)):
                print(line)


def _launch(job: MeasureJob, folder: Path, number: int) -> Repeat | Outcome:
    if job.target.placement.ray_address is None and job.node_count == 1:
        _stay_on_this_host()
    oom_kills, started = host.oom_kills(), time.time()
    result: Repeat | ExitCodes
    if job.target.settings.launch.on_ray:
        from benchmill.runner.ray_train import run_on_ray  # Its settings must come before Ray.

        result = run_on_ray(job, folder, number)
    elif job.node_count == 1:
        result = node.on_this_node(job, folder, number) or _read_repeat(folder)
    elif failure := node.on_all_nodes(job, folder, number):
        return blame(job, folder, *failure)
    else:
        result = _read_repeat(folder)
        result.readings += node.read_other_monitors(job, folder)
    if not isinstance(result, Repeat):
        return blame(job, folder, result, host.oom_kills() - oom_kills)
    result.whole.findings.metrics["startup_time"] = (result.ready or started) - started
    return result


def _stay_on_this_host() -> None:
    for name, value in {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # Torch's store asks the resolver for the name of each peer, even of a loopback one.
        "RES_OPTIONS": "attempts:0",
        "HF_HUB_OFFLINE": "1",  # What the model downloads has been fetched by now.
    }.items():
        os.environ.setdefault(name, value)


def _read_repeat(folder: Path) -> Repeat:
    return Repeat.model_validate_json((folder / RESULT_FILE).read_bytes())


def blame(job: MeasureJob, folder: Path, codes: ExitCodes, oom_kills: int) -> Outcome:
    world = job.target.settings.launch.world
    folders = [rank_folder(folder, rank) for rank in range(world)]
    reported = [(rank, found) for rank, own in enumerate(folders) if (found := read_outcome(own))]
    reported.sort(key=lambda item: item[1].ended or 0)
    if causes := [item for item in reported if not _ECHO.search(item[1].reason)]:
        return _of_rank(folder, *causes[0])

    marks = [own / "progress" for own in folders]
    last = max((mark.stat().st_mtime for mark in marks if mark.exists()), default=time.time())
    if time.time() - last >= 0.9 * patience(job):
        counts = [ranks.read_progress(mark) for mark in marks]
        behind = [rank for rank, count in enumerate(counts) if count == min(counts) < max(counts)]
        names = ", ".join(map(str, behind))
        who = f"rank {names} hung" if behind else "all ranks hung in the same step"
        reason = f"{who}; nothing moved for {patience(job):g} s{_places(folder, behind)}"
        return Outcome(status=Status.TIMEOUT, reason=reason, cause=Cause.HANG)

    for rank, code in codes.items():
        if rank not in dict(reported) and code != -signal.SIGTERM:  # That is the launcher's doing.
            died = Outcome(status=Status.FAILED, reason="its process died")
            return _of_rank(
                folder, rank, died if code is None else failures.from_exit_code(code, oom_kills)
            )
    if reported:
        return _of_rank(folder, *reported[0])
    return Outcome(status=Status.FAILED, reason="the ranks were stopped from outside")


def _of_rank(folder: Path, rank: int, outcome: Outcome) -> Outcome:
    reason = f"rank {rank}: {outcome.reason}{_places(folder, [rank])}"
    return Outcome(status=outcome.status, reason=reason, cause=outcome.cause)


def _places(folder: Path, blamed: list[int]) -> str:
    """Say where these ranks ran, since a rank's number does not tell its node."""
    files = (rank_folder(folder, rank) / PLACE_FILE for rank in blamed)
    places = [Place.model_validate_json(file.read_bytes()) for file in files if file.exists()]
    names = dict.fromkeys(f"{p.node} {p.device} {p.uuid}" if p.uuid else p.node for p in places)
    return f" (on {', '.join(names)})" if names else ""
