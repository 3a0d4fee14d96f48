"""A file whose pickle would run code is refused as the config is read, and by its loader too."""

import io
import zipfile
from pathlib import Path

import pytest
import torch
import transformers

from benchmill.config import ConfigError, load_suite
from benchmill.models import from_program
from benchmill.models.weights import load_weights
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelSpec
from tests.support import NETS, write_config


class Marks:
    """Unpickling it makes a file."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def read(folder, **keys):
    benchmarks = {"b": {"task": "inference", "model": "m"}}
    return load_suite(write_config(folder, benchmarks, models={"m": keys}), {})


def test_a_program_whose_sample_inputs_are_code(tmp_path):
    plain, marked, marker = tmp_path / "plain.pt2", tmp_path / "m.pt2", tmp_path / "marker"
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2).eval(), (torch.ones(1, 2),)), plain)
    torch.save(((Marks(marker),), {}), payload := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(marked, "w") as copy:
        for name in source.namelist():
            copy.writestr(
                name, payload.getvalue() if "sample_inputs" in name else source.read(name)
            )

    assert read(tmp_path, pt2=str(plain)).targets
    with pytest.raises(ConfigError, match=r"loading m\.pt2 would run code from"):
        read(tmp_path, pt2=str(marked))
    with pytest.raises(Exception, match=r"[Ww]eights.only"):
        from_program._exported(marked, ["input"])
    assert not marker.exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_weights_that_hold_code(tmp_path, zipped):
    file, marker = tmp_path / "best.pt", tmp_path / "marker"
    torch.save({"x": Marks(marker)}, file, _use_new_zipfile_serialization=zipped)
    with pytest.raises(ConfigError, match="would run code from"):
        read(tmp_path, factory=f"{NETS}:mlp", weights=str(file))
    spec = ModelSpec(name="m", family="factory", source="mlp", weights=file)
    with pytest.raises(TargetError, match="not a plain state_dict"):
        load_weights(torch.nn.Linear(2, 2), spec)
    assert not marker.exists()


def test_a_hugging_face_folder_whose_weights_hold_code(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    torch.save({"x": Marks(tmp_path / "marker")}, tmp_path / "bert/pytorch_model.bin")
    with pytest.raises(ConfigError, match=r"pytorch_model\.bin .* would run code from"):
        read(tmp_path, hf="bert")
