"""The first process of a private namespace, with Grid Engine in it.

python -m tests.cluster.grid_engine DIR

It has one node, in the queue `main`, and the resource that gives a job a node to itself.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.cluster.daemons import run, run_until_it_works

ROOT, SPOOL = Path("/var/lib/gridengine"), Path("/var/spool/gridengine")
ADDRESS = "10.214.0.1"


def configure(show, load, **changes):
    """Load what `qconf` shows, with other values for some of its keys."""
    shown = subprocess.check_output(["qconf", *show.split()], text=True).replace("\\\n", "")
    values = dict(re.findall(r"(?m)^(\w+) +(.*)", shown))
    (file := SPOOL / "global").write_text(
        "".join(f"{k} {v}\n" for k, v in (values | changes).items())
    )
    run(f"qconf {load} {file}")


def main(folder):
    assert os.getpid() == 1, "this changes mounts and the network, so it needs its own namespace"
    run("hostname node1")
    run("ip link set lo up")
    run("ip link add switch up type bridge")
    run(f"ip address add {ADDRESS}/24 dev switch")
    common = ROOT / "default/common"
    bootstrap = Path("/usr/share/gridengine/default-bootstrap").read_text()
    for path in (common, SPOOL):
        run(f"mount -t tmpfs none {path}")
    (SPOOL / "hosts").write_text(f"127.0.0.1 localhost\n{ADDRESS} node1\n")
    run(f"mount --bind {SPOOL}/hosts /etc/hosts")
    (common / "bootstrap").write_text(bootstrap.replace("sgeadmin", "none"))
    (common / "act_qmaster").write_text("node1\n")
    for name in ("spooldb", "qmaster", "execd"):
        (SPOOL / name).mkdir()
    os.environ |= {"SGE_ROOT": str(ROOT), "SGE_CELL": "default"}
    run(f"/usr/share/gridengine/scripts/init_cluster {ROOT} default {SPOOL}/spooldb root")
    run("sge_qmaster")
    run_until_it_works("qconf -as node1")
    at_once = {"flush_submit_sec": 1, "flush_finish_sec": 1, "schedule_interval": "0:0:2"}
    configure("-ssconf", "-Msconf", job_load_adjustments="NONE", **at_once)
    configure("-sconf", "-Mconf", min_uid=0, min_gid=0, load_report_time="0:0:5")
    known = subprocess.check_output(["qconf", "-sc"], text=True)
    (SPOOL / "resources").write_text(f"{known}exclusive excl BOOL EXCL YES YES 0 1000\n")
    run(f"qconf -Mc {SPOOL}/resources")
    run("sge_execd")
    run_until_it_works("qconf -mattr exechost complex_values exclusive=true node1")
    configure(
        "-sq",
        "-Aq",
        qname="main",
        hostlist="node1",
        slots=4,
        load_thresholds="NONE",
        pe_list="NONE",
    )
    run_until_it_works("qstat -f -qs u | grep -q main || exit 0; exit 1")
    (folder / "ready").touch()
    while True:
        os.wait()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
