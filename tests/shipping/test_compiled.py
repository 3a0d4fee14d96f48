"""A compiled PyTorch target ships as machine code, so its package checks the machine first."""

import json
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmill.deploy.export import worker
from benchmill.models import store
from tests.models.test_built_in import save_tagger
from tests.models.test_sentence import MEAN, save_modules
from tests.shipping.test_export import draft
from tests.support import build_for, job_for


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    save_tagger(folder / "m")
    save_modules(folder / "m", MEAN)
    keys = {"model": "m", "models": {"m": {"hf": "m"}}, "seq_len": 16, "compile": True}
    plan, job = job_for(folder, **keys)
    build_for(plan, job)
    draft(job, folder / "shipped")
    worker.write_package(job, folder / "shipped")
    return folder / "shipped", store.load_module(job.model)


@torch.no_grad()
def test_it_runs_at_other_sizes_with_no_compiler(package, tmp_path):
    folder, module = package
    tokens = torch.randint(5, 20, (3, 11))
    inputs = tokens, torch.ones_like(tokens), torch.zeros_like(tokens)
    np.savez(tmp_path / "in.npz", **dict(zip(module.input_names, inputs, strict=False)))
    bare = os.environ | {"PATH": "", "CXX": "none", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-B", folder / "predict.py", "in.npz", "out.npz"]
    subprocess.run(command, cwd=tmp_path, env=bare, check=True)
    ((name, expected),) = module(*inputs).items()
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")[name], expected, atol=1e-5)


def test_a_length_past_its_positions_is_refused(package):
    folder, module = package
    tokens = np.ones((1, module.most_tokens + 1), np.int64)
    predict = runpy.run_path(str(folder / "predict.py"))["load"]()
    with pytest.raises(ValueError, match=f"takes at most {module.most_tokens}"):
        predict(*[tokens] * len(module.input_names))


@pytest.mark.parametrize(
    ("part", "change", "said"),
    [
        ("settings", {"cpu_instructions": ["sse2", "sve"]}, "compiled for a CPU with (sve|sse2)"),
        ("device", {"kind": "cuda", "name": "NVIDIA Z1"}, "compiled for NVIDIA Z1, but found"),
        ("versions", {"torch": "2.0.0"}, r"compiled for torch 2\.0\.0"),
    ],
)
def test_another_machine_is_refused_before_any_code_is_loaded(
    package, tmp_path, part, change, said
):
    """The copy has no model, so loading it first would give another error."""
    manifest = json.loads((package[0] / "manifest.json").read_bytes())
    manifest[part] |= change
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    (tmp_path / "predict.py").write_bytes((package[0] / "predict.py").read_bytes())
    with pytest.raises(ValueError, match=said):
        runpy.run_path(str(tmp_path / "predict.py"))["load"]()
