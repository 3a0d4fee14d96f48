import pytest
from typer.testing import CliRunner

from benchmill.cli import app
from benchmill.config import ConfigError
from benchmill.config.document import nearest
from benchmill.machine.gpus import Gpu, Gpus
from benchmill.planning.devices import device_of, require_devices
from tests.support import plan_of, write_config

HEAD = "benchmarks:\n  b:\n    task: inference\n    model: resnet50\n"
CASES = [
    (HEAD + "    batchsize: 4", 5, "Did you mean 'batch_size'"),
    (HEAD + "    runtime:\n      - pytorch\n      - onnx", 7, "Did you mean 'onnxruntime'"),
    (HEAD + "    precision: fp61", 5, "Did you mean 'fp16'"),
    (HEAD.replace("resnet50", "resnet-50"), 4, "Did you mean 'resnet50'"),
    (HEAD.replace("inference", "inferance"), 3, "Did you mean 'inference'"),
    (HEAD.replace("task", "tsk"), 3, "Did you mean 'task'"),
    (HEAD.replace("benchmarks", "benchmark"), 1, "Did you mean 'benchmarks'"),
    (HEAD.replace("    model: resnet50\n", ""), 2, "needs a `model`"),
    (HEAD + "    model: vgg11", 5, "duplicate key 'model'"),
    (HEAD + "    batch_size: many", 5, "batch_size should be a whole number"),
    (HEAD + "    batch_size: true", 5, "batch_size should be a number"),
    (HEAD + "    batch_size: 2.5", 5, "batch_size should be a whole number"),
    (HEAD + "    batch_size: 0", 5, "greater than 0"),
    (HEAD + "    budget: .inf", 5, "finite"),
    (HEAD + "    timeout: 1:30", 5, "timeout should be a number"),
    (HEAD + "    repeats: [1, 2]", 5, "one value, not a list"),
    (
        HEAD + "    numa: [0, -1]",
        5,
        "item of numa should be greater than or equal to 0, but is -1\n",
    ),
    (HEAD + "    numa: [0, far]", 5, "item of numa should be a whole number, but is 'far'\n"),
    (
        HEAD + "    numa: far",
        5,
        "numa should be a whole number or 'local' or a list, but is 'far'\n",
    ),
    (HEAD + "    precision: []", 5, "empty matrix"),
    (HEAD + "    exclude: [{model: resnet50}]", 5, "empty matrix"),
    (HEAD + "    exclude: [{runtim: pytorch}]", 5, "Did you mean 'runtime'"),
    (HEAD + "    exclude: [{runtime: pytroch}]", 5, "Did you mean 'pytorch'"),
    (HEAD + "    ranks: 2", 5, "tensor-parallel, training"),
    (HEAD + "    runtime: tensorrt\n    compile: true", 6, "it is for runtime: pytorch"),
    (HEAD + "    scenario: server", 5, "needs max_latency"),
    (HEAD + "    max_latency: 5", 5, "it is for scenario: server"),
    (HEAD + "    duration: 60\n    timeout: 30", 6, "would stop a duration"),
    (HEAD + "    env: {NVIDIA_TF32_OVERRIDE: 1}", 5, "would override `precision`"),
    (HEAD + "    data_dir: nowhere", 5, "there is no folder"),
    (HEAD.replace("resnet50", "bert-base") + "    seq_len: 600", 5, "at most 512"),
    (HEAD + "defaults:\n  timout: 5", 6, "Did you mean 'timeout'"),
    (HEAD + "steps: 5", 5, "under `defaults`"),
    (HEAD + "device: cude", 5, "Did you mean 'cuda'"),
    (HEAD + "name: ../up", 5, "cannot name a run's folder"),
    (HEAD + "only: '('", 5, "not a regular expression"),
    (HEAD + "only: vgg", 5, "matches no target"),
    (HEAD + "monitor: {intervall: 2}", 5, "Did you mean 'interval'"),
    (HEAD + "models:\n  m: {factory: 'gone.py:build'}", 6, "there is no file"),
    (HEAD + "models:\n  m: {timm: a, hf: b}", 6, "exactly one of"),
    (HEAD + "models:\n  m: {timm: a, dims: {x: 1}}", 6, "unknown key 'dims'"),
    (HEAD + "models:\n  m: {onnx: bad.yaml}", 6, "not an ONNX file"),
    (HEAD + "\tsteps: 1", 5, "not tabs"),
    ("name:\N{NO-BREAK SPACE}mine\n" + HEAD, 2, "line 1 has a no-break space"),
    (HEAD.replace(" inference", ""), 2, "needs a `task`"),
    (HEAD + "    steps: *nothing", 5, "undefined alias"),
    (HEAD + "    precision: fp16, int8", 5, "write a list"),
    (HEAD + "    Model: vgg11", 5, "duplicate key 'model'"),
    (HEAD + "    batch_size: 1,024", 5, "batch_size should be a whole number"),
    (HEAD.replace("resnet50", "EfficientNet.B0"), 4, "unknown model"),
    (HEAD.replace("resnet50", "bert-base") + "    heads: 7", 5, "7 heads do not divide"),
    (HEAD + "---\nsmoke: true", 6, "a second document"),
    (HEAD + "    steps: !!python/name:os.getpid ''", 5, "cannot be read as"),
    (HEAD + "    steps: \x07", 5, "has the character"),
    ("benchmarks:\n  b: []", 2, "an empty list"),
    (f"```yaml\n{HEAD}```", 1, "which are Markdown"),
    ("benchmarks: {}", 1, "nothing to measure"),
    ("benchmarks: [a]", 1, "must be a mapping"),
    ("- a", 1, "must be a mapping"),
]


@pytest.mark.parametrize(("text", "line", "message"), CASES, ids=[case[2] for case in CASES])
def test_the_error_names_the_file_the_line_and_the_fix(tmp_path, text, line, message):
    path = tmp_path / "bad.yaml"
    path.write_text(text)
    result = CliRunner().invoke(app, ["plan", str(path)])
    assert result.exit_code == 2
    assert result.stderr.startswith(f"error: {path}:{line}: ")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "dem"], "Did you mean 'demo'"),
        (["run", "demo", "--set", "smok=true"], "Did you mean 'smoke'"),
        (["run", "demo", "--config", "smoke=perhaps"], "true or false"),
        (["plan", "demo", "--set", "smoke"], "expected KEY=VALUE"),
        (["plan", "/dev/null"], "neither a file"),
    ],
)
def test_bad_arguments(arguments, message):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("word", "names"),
    [
        ("openvino", ["pytorch", "onnxruntime", "tensorrt"]),
        ("concurrency", ["boundary", "scenario"]),
        ("generation", ["inference", "training"]),
        ("max_new_tokens", ["max_latency"]),
        ("resnet18", ["convnets-v100", "demo"]),
    ],
)
def test_only_a_near_miss_gets_a_suggestion(word, names):
    assert nearest(word, names) == f"Valid: {', '.join(names)}."


def targets(tmp_path, device, **keys):
    config = write_config(tmp_path, {"b": {"task": "inference", "model": "lstm", **keys}}, device)
    return plan_of(config).suite.targets


def test_too_few_gpus(tmp_path):
    gpu = Gpu(index=0, name="T4", uuid="GPU-0", capability=(7, 5), memory_mib=1, pci_address="")
    require_devices(targets(tmp_path, "cuda", gpus="all"), Gpus(usable=(gpu,)))
    require_devices(targets(tmp_path, "cpu", gpus=8), Gpus())
    with pytest.raises(ConfigError, match=r"(?s)needs 8 GPUs.* has 1.*device=cpu smoke=true"):
        require_devices(targets(tmp_path, "cuda", gpus=8), Gpus(usable=(gpu,)))


def test_auto_does_not_hide_a_broken_gpu(tmp_path):
    auto = targets(tmp_path, "auto")
    assert device_of(auto[0], Gpus()) == "cpu"
    with pytest.raises(ConfigError, match="driver is too old"):
        require_devices(auto, Gpus(problem="its driver is too old"))
