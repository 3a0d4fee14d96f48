"""The longest job that a QOS or an account allows.

Without the QOS flag DenyOnLimit, Slurm accepts a longer job, even in a test, and never starts it.
"""

import re
from collections.abc import Sequence

from benchmill.machine import slurm


def longest_like(job_id: str) -> int | None:
    """Return the limit in minutes on jobs with this one's partition, QOS and account."""
    job = _fields(slurm.show("job", job_id))
    if job.get("Account", "(null)") == "(null)":  # The site keeps no accounts.
        return None
    partition = _fields(slurm.show("partition", job["Partition"]))
    qos = [name for name in (partition.get("QoS"), job.get("QOS")) if name]
    user = job["UserId"].partition("(")[0]
    state = slurm.show("assoc_mgr", f"users={user}", "flags=assoc,qos")
    return parse_limit(state, user, job["Account"], job["Partition"], qos)


def parse_limit(
    state: str, user: str, account: str, partition: str, qos: Sequence[str]
) -> int | None:
    """A QOS's limit replaces the account's, and so does one for the partition alone."""
    records = [_fields(text) for text in re.split(r"^(?=ClusterName=|QOS=)", state, flags=re.M)]
    of_qos = [r for r in records if r.get("QOS", "").partition("(")[0] in qos]
    own = [
        r
        for r in records
        if (r.get("UserName", "").partition("(")[0], r.get("Account")) == (user, account)
    ]
    own = [r for r in own if r["Partition"] == partition] or [r for r in own if not r["Partition"]]
    return _least(of_qos) or _least(own)


def _least(records: Sequence[dict[str, str]]) -> int | None:
    return min((int(r["MaxWallPJ"]) for r in records if r.get("MaxWallPJ")), default=None)


def _fields(text: str) -> dict[str, str]:
    """Return the first value of each name, since later ones may be in a job's own comment."""
    return dict(reversed(re.findall(r"(\w+)=(\S*)", text)))
