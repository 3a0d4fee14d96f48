"""Run one repeat of a target in this process."""

from benchmill.machine import xid
from benchmill.results.samples import DeviceSamples, Samples
from benchmill.runner.barrier import Barrier
from benchmill.runner.rank import place_of
from benchmill.runner.repeat import repeat
from benchmill.runner.rounds import columns_of
from benchmill.summary.rows import summarise
from tests.support import job_for

UPTIME = 30 * 24 * 3600


def log_xid(bus, number, hours_ago=0.0, text="", inside=""):
    """Add a record as kernel_rc.c of NVIDIA's open kernel modules prints it."""
    stamp = int((UPTIME - 3600 * hours_ago) * 1e6)
    with xid.KERNEL_LOG.open("a") as log:
        log.write(f"4,9,{stamp},-;NVRM: Xid (PCI:0000:{bus:02x}:00{inside}): {number}, {text}\n")


def rows_from(job, repeats, gpu=None, readings=(), node="n0", at="", **record):
    where = columns_of([place_of(gpu)]) | {"node": node}
    devices = [DeviceSamples(**where, repeats=repeats, **record)]
    samples = Samples(node=node, measured_at=at, start_method="", software={}, devices=devices)
    return summarise(job.target, Samples.model_validate_json(samples.model_dump_json()), readings)


def run_once(folder, /, node="n0", at="", **keys):
    _, job = job_for(folder, **{"defaults": {}} | keys)
    return rows_from(job, [repeat(job, None, 0, Barrier.alone())], node=node, at=at)


def values(rows, case="", device="cpu"):
    own = (row for row in rows if (row.case, row.device) == (case, device) and row.metric)
    return {row.metric: row.text or row.value for row in own}


def failures(rows):
    return {row.case: row.reason for row in rows if row.fails}
