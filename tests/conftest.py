import gc
import os
import random
import shutil
import signal
import sys
from unittest import mock

import _pytest.runner
import numpy as np
import pytest

from benchmill.machine.gpus import find_gpus
from tests.support import stop_shared_imports

# Tests run side by side, and idle threads that spin would take each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Or Snakemake's Slurm plugin would look for a controller as it loads.
os.environ["SLURM_CONF"] = os.devnull
# pytest would name each test in the environment, and no two could then share a fork server.
_pytest.runner._update_current_test_var = lambda *_: None
# Not benchmill's own seed, or a test's weights could be the very ones that benchmill makes up.
_SEED = 1729


def pytest_collection_modifyitems(items):
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if not marked:
        return
    gpus = find_gpus()
    # A GPU that is there but unusable must fail these tests, not skip them.
    if not gpus.usable and not gpus.problem:
        for item in marked:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True, scope="session")
def files_of_the_session(request, tmp_path_factory):
    """The tests write 8 GB, which only a failure makes worth keeping.

    pytest's own policy for that would give a test the path of an earlier one, which is cached.
    """
    yield
    if not request.session.testsfailed:
        shutil.rmtree(tmp_path_factory.getbasetemp(), ignore_errors=True)


@pytest.fixture(autouse=True, scope="session")
def lock_of_the_session(tmp_path_factory):
    """Fixtures that outlive a test measure too, and must not wait for the machine's real lock."""
    os.environ["BENCHMILL_LOCK_DIR"] = str(tmp_path_factory.mktemp("lock"))


@pytest.fixture(autouse=True, scope="session")
def fork_servers(files_of_the_session):
    yield
    stop_shared_imports()


@pytest.fixture(autouse=True)
def lock_of_the_test(lock_of_the_session, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("BENCHMILL_LOCK_DIR", str(tmp_path_factory.mktemp("lock")))


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """As in a worker. Otherwise each collection between a sweep's cases takes half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def state_of_the_process(lock_of_the_session):
    """Which files share a process differs from run to run, so none may change it for the next."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGHUP, signal.SIGTERM)}
    threads = (torch := sys.modules.get("torch")) and torch.get_num_threads()
    with mock.patch.dict(os.environ):
        yield
    for number, handler in handlers.items():
        signal.signal(number, handler)
    if threads:
        torch.set_num_threads(threads)


def seed():
    """Or a test's weights and inputs would depend on which tests its process ran before."""
    random.seed(_SEED)
    np.random.seed(_SEED)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(_SEED)


seed_of_the_module = pytest.fixture(seed, autouse=True, scope="module", name="seed_of_the_module")
seed_of_the_test = pytest.fixture(seed, autouse=True, name="seed_of_the_test")


@pytest.fixture(autouse=True)
def torch_state():
    """Workloads expect a process of their own, and leave torch's global switches changed."""
    yield
    if torch := sys.modules.get("torch"):
        torch.set_grad_enabled(True)
        while mode := torch.utils._python_dispatch._get_current_dispatch_mode():
            mode.__exit__(None, None, None)
