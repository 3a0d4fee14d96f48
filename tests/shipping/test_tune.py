"""`tune` for real, from the command line to a package."""

import json
import subprocess
import sys

import numpy as np
import onnx

from tests.models.onnx_files import parse
from tests.support import benchmill

USE = "import numpy as np, predict; np.save('../y.npy', predict.load()(np.load('../x.npy'))['y'])"
MLP = """mlp (float[batch, 512] x) => (float[batch, 16] y) {
    hidden = MatMul(x, first)
    active = Relu(hidden)
    y = MatMul(active, second)
}"""


def test_without_data_the_package_is_right_on_inputs_that_are_unlike_noise(tmp_path):
    random = np.random.default_rng(0)
    first, second = (random.standard_normal(x, np.float32) for x in [(512, 1024), (1024, 16)])
    onnx.save(parse(MLP, first=first, second=second), tmp_path / "mlp.onnx")
    keys = ["device=cpu", "runtime=onnxruntime", "threads=1", "quantization=static", "steps=20"]
    keys += ["precision=[fp32, int8]", "warmup_steps=2"]
    options = ["--max-error=0.1", "--budget=1000", "--output=shipped"]
    done = benchmill("tune", "mlp.onnx", *options, *(f"--set={key}" for key in keys), cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Give real ones with --data" in done.stdout
    tuning = json.loads((tmp_path / "shipped/manifest.json").read_text())["tuning"]
    verdicts = {(x["stage"], x["candidate"].split(",")[0]): x["verdict"] for x in tuning["tried"]}
    assert verdicts["screening", "onnxruntime int8"] == "needs --data"
    assert verdicts["final", "onnxruntime fp32"] == "winner" and tuning["confirmed"]

    # An int8 that was calibrated on noise would clip pixels, and err by nearly 100%.
    pixels = random.integers(0, 256, (5, 512)).astype(np.float32)
    np.save(tmp_path / "x.npy", pixels)
    subprocess.run([sys.executable, "-c", USE], cwd=tmp_path / "shipped", check=True)
    expected = np.maximum(pixels.astype(np.float64) @ first, 0) @ second
    assert np.linalg.norm(np.load(tmp_path / "y.npy") - expected) < 1e-5 * np.linalg.norm(expected)
