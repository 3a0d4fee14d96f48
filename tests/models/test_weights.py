"""Checkpoints as people save them load whole, or are refused."""

import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import save_torch_model

from benchmill.models.weights import load_weights
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelSpec
from tests.models.structured import small


def load(path, module):
    load_weights(module, ModelSpec(name="m", family="factory", source="build", weights=path))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: prefixed("module.", state),
        lambda state: prefixed("module._orig_mod.", state),
        lambda state: {key.replace("2.", "2._orig_mod."): x for key, x in state.items()},
        lambda state: {"epoch": 3, "state_dict": prefixed("model.", state)},
        lambda state: {"state_dict": state, "args": argparse.Namespace(out=Path("runs"))},
        lambda state: {"generator": state, "best": np.float64(0.9), "losses": np.ones(3)},
    ],
)
def test_prefixes_and_wrappers_are_understood(tmp_path, wrap):
    saved, fresh = small()[0], small()[0]
    torch.save(wrap(saved.state_dict()), tmp_path / "w.pt")
    load(tmp_path / "w.pt", fresh)
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_safetensors_with_tied_weights_fit_a_module_that_wraps_them(tmp_path):
    def tied():
        net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        net[1].weight = net[0].weight
        return net

    saved, wrapper = tied(), torch.nn.ModuleDict({"body": tied()})
    safetensors.torch.save_model(torch.nn.DataParallel(saved), tmp_path / "w.safetensors")
    load(tmp_path / "w.safetensors", wrapper)
    torch.testing.assert_close(wrapper.body.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: prefixed("module.", dict(list(state.items())[:3])), r"lacks 2\.bias$"),
        (lambda state: state | {"extra": torch.ones(1)}, "the model has no extra$"),
        (lambda state: state | {"0.bias": torch.ones(3)}, r"0.bias is \[3\] in the file"),
        (lambda state: {"teacher": state, "student": state}, "several sets of weights"),
        (lambda state: {"epoch": 3}, "no tensors, only epoch"),
        (lambda state: small()[0], "not a plain state_dict"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, change, message):
    torch.save(change(small()[0].state_dict()), tmp_path / "w.pt")
    with pytest.raises(TargetError, match=message):
        load(tmp_path / "w.pt", small()[0])


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
@pytest.mark.parametrize("length", [0, 200])
def test_a_file_that_was_cut_short_is_named(tmp_path, name, length):
    save = torch.save if name == "w.pt" else safetensors.torch.save_file
    save(small()[0].state_dict(), tmp_path / name)
    os.truncate(tmp_path / name, length)
    with pytest.raises(TargetError, match="may be cut short"):
        load(tmp_path / name, small()[0])


def test_loading_runs_no_code_from_the_file(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"state_dict": small()[0].state_dict(), "x": MakesAFolder()}, tmp_path / "w.pt")
    with pytest.raises(TargetError, match="not a plain state_dict"):
        load(tmp_path / "w.pt", small()[0])
    assert not (tmp_path / "made").exists()


def test_a_sharded_checkpoint_is_loaded_by_its_index(tmp_path):
    saved, fresh = small()[0], small()[0]
    save_torch_model(saved, tmp_path, max_shard_size=1)
    load(index := tmp_path / "model.safetensors.index.json", fresh)
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict())
    min(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(TargetError, match=r"lists model-00001-of-\d+\.safetensors, which is miss"):
        load(index, fresh)
