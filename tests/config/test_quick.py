"""A model's name in place of a config."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_url

from benchmill.config import ConfigError, load_suite, parse_overrides
from benchmill.config.quick import with_data
from benchmill.deploy.quick import load_argument, require_loadable, save_config
from benchmill.machine.fingerprint import this_machine
from benchmill.machine.gpus import Gpus
from benchmill.runtimes.registry import suited_precisions
from tests.analysis.made import command
from tests.doubles.tensorrt_target import GPU
from tests.support import NETS, ROOT


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(text, *pairs):
    return load_argument(text, parse_overrides(["device=cpu", *pairs]))


def choices(suite):
    return [(target.settings.runtime, target.settings.precision) for target in suite.targets]


def test_a_model_gets_a_matrix_in_turns_that_starts_with_eager_fp32():
    suite = load("bert-base").suite
    assert suite.interleave and suite.name == "bert-base"
    assert choices(suite)[0] == ("pytorch", "fp32")
    assert ("onnxruntime", "int8") in choices(suite)
    assert ("pytorch", "int8") not in choices(suite)
    assert {target.settings.seq_len for target in suite.targets} == {128}
    assert suite.notes == ()


def test_the_matrix_suits_the_device_and_what_is_installed():
    packages = {"torch": "2", "onnxruntime": "1", "tensorrt": "11"}
    update = {"gpus": Gpus(usable=(GPU,)), "packages": packages}
    machine = this_machine(look_for_gpus=False).model_copy(update=update)
    assert list(suited_precisions(machine, "auto", False)) == ["pytorch", "onnxruntime", "tensorrt"]
    assert suited_precisions(machine, "cpu", is_onnx=True) == {"onnxruntime": ["fp32", "int8"]}


@pytest.mark.parametrize(
    ("capability", "is_onnx", "floats"),
    [
        ((7, 5), False, ["fp32", "fp16"]),
        ((8, 0), False, ["fp32", "tf32", "fp16", "bf16"]),
        ((9, 0), True, ["fp32", "tf32", "fp16"]),
    ],
)
def test_tf32_and_bf16_are_tried_from_ampere_on_and_fp8_from_ada_on(capability, is_onnx, floats):
    gpus = Gpus(usable=(GPU.model_copy(update={"capability": capability}),))
    update = {"gpus": gpus, "packages": {"onnxruntime": "1", "tensorrt": "11"}}
    suited = suited_precisions(this_machine(False).model_copy(update=update), "auto", is_onnx)
    narrow = ["int8", "fp8"] if capability == (9, 0) else ["int8"]
    assert (suited["onnxruntime"], suited["tensorrt"]) == (floats, [*floats, *narrow])


def test_run_takes_the_data_that_recommend_asks_for(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "other").mkdir()
    overrides = with_data(parse_overrides(["device=cpu"]), Path("images"))
    targets = load_argument("resnet18", overrides).suite.targets
    assert {target.settings.data_dir for target in targets} == {tmp_path / "images"}
    for options, message in [
        (["--data", "absent"], "there is no file or folder absent"),
        (["--data", "images", "--set", "data_dir=other"], "keep one"),
    ]:
        result = command("run", "resnet18", *options)
        assert result.exit_code == 2 and message in result.stderr


def test_set_takes_the_keys_of_a_benchmark_and_of_a_model():
    suite = load("resnet18", "precision=int8", "runtime=[torch, ort]", "weights=pretrained").suite
    assert choices(suite) == [("pytorch", "int8"), ("onnxruntime", "int8")]
    assert suite.targets[0].model.weights == "pretrained"
    assert load("resnet18", "defaults={repeats: 2}").suite.targets[0].effort.repeats == 2


def test_hub_models_take_their_pretrained_weights(tmp_path):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/config.json").write_text('{"vocab_size": 9, "max_position_embeddings": 40}')
    (tmp_path / "tiny/model.safetensors").touch()
    (text, *_), (image, *_) = (load(x).suite.targets for x in ("hf:tiny", "timm:resnet18.a1_in1k"))
    assert (text.model.weights, text.settings.seq_len) == ("pretrained", 40)
    assert (image.model.weights, image.model.source) == ("pretrained", "resnet18.a1_in1k")


def test_a_shipped_config_is_no_model():
    assert load("demo").model is None


def test_the_saved_config_plans_the_same_targets_and_replaces_no_other(tmp_path):
    (tmp_path / "it's: {a} #.py").write_text("")
    suite, _, config = load("it's: {a} #.py:build", "threads=1", "fresh=true")
    path = save_config(config)
    saved = load_suite(path, {})
    assert saved.targets == suite.targets and not saved.fresh
    assert save_config(config) == path
    path.write_text("# mine")
    assert save_config(config) != path and path.read_text() == "# mine"


def test_a_path_in_set_is_in_the_working_folder(tmp_path):
    (tmp_path / "configs").mkdir()
    config = tmp_path / "configs/c.yaml"
    config.write_text("benchmarks: {b: {task: inference, model: m}}")
    for name in ("both.py", "configs/both.py", "configs/beside.py"):
        (tmp_path / name).write_text("")

    def found(name):
        return load(str(config), f"models={{m: {{factory: '{name}:f'}}}}").suite.targets[0].model

    assert found("both.py").path == tmp_path / "both.py"
    assert found("beside.py").path == tmp_path / "configs/beside.py"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("resnet5O", "Did you mean 'resnet50'?"),
        ("nothing-like-it", "a model is a built-in name, file.onnx"),
        ("absent.onnx", "there is no file"),
        ("words.onnx", "is not an ONNX file"),
        ("nets.py", "as in nets.py:build"),
        ("model.safetensors", "holds only weights"),
        ("hf:", "needs a model's name"),
        ("hf:not a/hub/id", "nor a hub id"),
    ],
)
def test_what_is_no_model_gets_one_line(tmp_path, text, message):
    (tmp_path / "words.onnx").write_text("These are words, and no graph.")
    result = command("run", text)
    assert result.exit_code == 2
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["words.onnx"]


def test_a_model_that_cannot_be_built_is_one_error():
    suite, model, _ = load(f"{NETS}:absent")
    with pytest.raises(ConfigError, match=r"cannot be loaded: .* has no function 'absent'"):
        require_loadable(suite, model)


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "has no model .* 401"), (404, "has no model .* 404"), (501, "cannot be reached")],
)
def test_an_unknown_id_is_told_from_a_hub_that_is_down(tmp_path, monkeypatch, status, message):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        assert hf_hub_url("some/model", "config.json").startswith(address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        with pytest.raises(ConfigError, match=message):
            load("hf:some/model")
        server.shutdown()


def test_a_key_with_dots_sets_one_inside_a_table():
    pairs = ["defaults.repeats=4", "defaults.steps=7", "benchmarks.batches.batch_size=3"]
    suite = load_suite(ROOT / "configs/llm-cpu.yaml", parse_overrides(pairs))
    assert {(t.effort.repeats, t.effort.steps) for t in suite.targets} == {(4, 7)}
    assert [t.settings.batch_size for t in suite.targets if t.benchmark == "batches"] == [3]


def test_a_table_that_is_set_twice_keeps_the_last():
    overrides = parse_overrides(["defaults={repeats: 4}", "defaults={steps: 7}"])
    assert list(overrides["defaults"].value) == ["steps"]


@pytest.mark.parametrize(
    ("pair", "weights"), [("num_classes=10", "random"), ("weights=pretrained", "pretrained")]
)
def test_a_built_in_model_keeps_its_random_weights_beside_another_key(pair, weights):
    suite = load_argument("resnet18", parse_overrides([pair]), matrix=False).suite
    assert {target.model.weights for target in suite.targets} == {weights}
