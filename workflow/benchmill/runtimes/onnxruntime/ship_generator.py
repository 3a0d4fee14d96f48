"""Ship the language model that was measured, as a folder for onnxruntime-genai."""

import json
import shutil
from pathlib import Path

from benchmill.machine import software
from benchmill.runtimes.generator import PackedGenerator
from benchmill.runtimes.onnxruntime import predict_text
from benchmill.runtimes.onnxruntime.spec import RUNTIME
from benchmill.runtimes.package import copy_graph
from benchmill.spec.jobs import MeasureJob

_CONFIG_FILE = "genai_config.json"


def pack(job: MeasureJob, folder: Path) -> PackedGenerator:
    assert job.graph
    shutil.copyfile(job.graph.with_name(_CONFIG_FILE), folder / _CONFIG_FILE)
    shutil.copyfile(predict_text.__file__, folder / "predict.py")
    ends = json.loads((folder / _CONFIG_FILE).read_bytes())["model"]["eos_token_id"]
    packages = list(software.versions(RUNTIME.generation_packages).keys() - {"python"})
    return PackedGenerator(
        copy_graph(job.graph, folder), sorted(packages), ends if isinstance(ends, list) else [ends]
    )
