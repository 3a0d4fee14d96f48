"""Ctrl-Z reaches a run that was started in a process group of its own."""

import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support import wait_until

# The run's process is a stand-in that only waits, and the clock is read when it has ended.
PARENT = """
import signal, subprocess, sys, time
from benchmill.pipeline import launch
from benchmill.runner import pauses

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
start = subprocess.Popen
sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
subprocess.Popen = lambda command, **options: start(sleeper, **options)
launch.launch_apart(None, [], should_stop=lambda: print("waiting", flush=True))
print(time.monotonic() - pauses.active_time())
"""


@pytest.fixture
def paused():
    command = [sys.executable, "-c", PARENT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as parent:
        parent.stdout.readline()
        both = [psutil.Process(parent.pid), *psutil.Process(parent.pid).children()]
        try:
            parent.send_signal(signal.SIGTSTP)
            wait_until(lambda: all(x.status() == psutil.STATUS_STOPPED for x in both), seconds=60)
            yield parent, both[1]
        finally:
            for process in both:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def test_the_run_and_the_clock_stop_and_resume_with_their_parent(paused):
    parent, run = paused
    parent.send_signal(signal.SIGCONT)
    wait_until(lambda: run.status() != psutil.STATUS_STOPPED, seconds=60)
    run.terminate()
    assert float(parent.stdout.read().split()[-1]) > 1e-4


def test_a_paused_run_does_not_outlive_its_parent(paused):
    parent, run = paused
    parent.kill()

    def has_ended():
        with suppress(psutil.NoSuchProcess):
            return run.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(has_ended, seconds=60)
