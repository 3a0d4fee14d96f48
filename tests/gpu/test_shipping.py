"""Packages on a real GPU. `export` ends well only if the package's outputs passed the check."""

import json
import subprocess
import sys

import pytest

from tests.gpu.test_inference import RUNTIMES
from tests.support import benchmill, write_config

pytestmark = pytest.mark.gpu

# Memory that the loader has let go of is soon somebody else's.
AFTER_OTHER_WORK = """
import gc, numpy as np, torch, predict
call, x = predict.load(), np.random.default_rng(0).normal(size=(8, 3, 16, 16))
before = call(x)
gc.collect()
others = [torch.full((2**n,), torch.nan, device="cuda") for n in range(4, 20) for _ in range(64)]
torch.cuda.synchronize()
for name, output in call(x).items():
    np.testing.assert_allclose(output, before[name], atol=1e-2, equal_nan=False)
"""


@pytest.mark.parametrize("streams", [1, 2])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_package_replays_a_graph_and_stays_right(tmp_path, runtime, streams):
    keys = {"task": "inference", "model": "nets:convnet", "runtime": runtime, "precision": "fp16"}
    keys |= {"scenario": "offline", "batch_size": 8, "streams": streams, "timeout": 300}
    config, package = write_config(tmp_path, {"b": keys}, "cuda"), tmp_path / "package"
    for command in (["run", config], ["export", "results/test", runtime, "--output", package]):
        done = benchmill(*command, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((package / "manifest.json").read_bytes())["settings"]["cuda_graph"] is True
    subprocess.run([sys.executable, "-Bc", AFTER_OTHER_WORK], cwd=package, check=True, timeout=300)
