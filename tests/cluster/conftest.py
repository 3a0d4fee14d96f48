import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from benchmill.runner.lifetime import die_with_parent
from tests.cluster.daemons import SITE
from tests.support import ROOT, wait_until

PROGRAMS = ("slurmctld", "slurmd", "slurmdbd", "mariadbd", "munged", "ip", "unshare", "nsenter")
NAMESPACES = ["--net", "--mount", "--uts", "--pid"]
PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
INSIDE = {"PATH": f"{SITE}/bin{os.pathsep}{PATH}", "SLURM_CONF": f"{SITE}/slurm.conf"}


class Cluster:
    def __init__(self, folder, pid):
        self._enter = ["nsenter", f"--target={pid}", *NAMESPACES]
        self._first, self._seen = psutil.Process(pid), 0
        paths = [Path(__file__).with_name("site"), ROOT, ROOT / "workflow"]
        self.environment = os.environ | {
            **INSIDE,
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "CARD_CONTEXTS": str(folder),
        }

    def ask(self, *command):
        return subprocess.check_output([*self._enter, *command], env=self.environment, text=True)

    def submit(self, *options):
        """Someone else's job, which only sleeps."""
        quiet = ["--reservation=accept", "--output=/dev/null", "--chdir=/", "--wrap=sleep 900"]
        return self.ask("sbatch", "--parsable", "--time=15", *options, *quiet).strip()

    def start(self, config, *more, partition="gpu", resources=(), **variables):
        """`benchmill run` through the profile, from the config's folder."""
        command = [sys.executable, "-m", "benchmill", "run", config, "--profile", "profiles/slurm"]
        command += [
            "--slurm-init-seconds-before-status-checks=1",
            "--seconds-between-status-checks=1",
            "--slurm-reservation=accept",
        ]
        command += ["--default-resources", f"slurm_partition={partition}", *resources, *more]
        log = config.with_name("output")
        with log.open("w") as out:
            process = subprocess.Popen(
                [*self._enter, "env", f"--chdir={config.parent}", *map(str, command)],
                env=self.environment | variables,
                stdout=out,
                stderr=out,
            )
        process.output = log.read_text
        return process

    def run(self, config, *more, **options):
        process = self.start(config, *more, **options)
        process.wait(1200)
        return process

    def jobs(self):
        """Slurm's own record of each job since the last `forget`."""
        lines = self.ask(
            "scontrol", "--all", "--oneliner", "--details", "show", "jobs"
        ).splitlines()
        found = [dict(re.findall(r"(\S+?)=(\S*)", line)) for line in lines if "JobId=" in line]
        return [job for job in found if int(job["JobId"]) > self._seen]

    def command_lines(self):
        inside = self._first.children(recursive=True)
        return [" ".join(each.as_dict(["cmdline"])["cmdline"] or []) for each in inside]

    def forget(self):
        self._seen = max((int(job["JobId"]) for job in self.jobs()), default=self._seen)


@contextmanager
def private_namespace(module, folder, programs, variables):
    """Run a module of daemons as a new namespace's first process, and yield that one's id."""
    if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
        pytest.skip(f"needs the Debian packages that .ci/run lists; {missing[0]} is missing")
    links = "ip link add type veth && ip link add type bridge"
    command = ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run(
        [*command, "sh", "-c", links], env={"PATH": PATH}, capture_output=True
    ).returncode:
        pytest.skip("a scheduler starts only in a private namespace, which this user cannot make")
    command += [sys.executable, "-m", module, folder]
    environment = os.environ | variables
    # Everything in the namespace ends with its first process, and that with this one.
    with subprocess.Popen(command, cwd=ROOT, env=environment, preexec_fn=die_with_parent) as outer:
        try:
            wait_until((folder / "ready").exists, outer, seconds=120)
            (first,) = psutil.Process(outer.pid).children()
            yield first.pid
        finally:
            outer.kill()


@pytest.fixture(scope="session")
def running_cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    with private_namespace("tests.cluster.daemons", folder, PROGRAMS, INSIDE) as pid:
        yield Cluster(folder, pid)


@pytest.fixture
def cluster(running_cluster):
    running_cluster.forget()
    return running_cluster
