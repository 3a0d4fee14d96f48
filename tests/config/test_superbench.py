"""What SuperBench's benchmarks and parameters become."""

from collections import Counter

import pytest

from benchmill.config import ConfigError
from tests.config.foreign import DDP, EACH, ONE, SUPERBENCH, entry, sample, suite_of

TORCH = f"{EACH}, frameworks: [pytorch]"


def models(names, parameters="", keys=TORCH, top=""):
    return entry("model-benchmarks:x", parameters, f"{keys}, models: [{names}]", top)


def values(suite, *keys):
    return [tuple(getattr(target.settings, key) for key in keys) for target in suite.targets]


def test_the_training_sample():
    targets = suite_of(sample("superbench-training.yaml")).targets
    assert Counter((t.settings.task, t.settings.ranks) for t in targets) == {("training", 8): 26}


def test_the_inference_sample():
    targets = suite_of(sample("superbench-inference.yaml")).targets
    runtimes = Counter(t.settings.runtime for t in targets if t.model)
    assert runtimes == {"pytorch": 56, "onnxruntime": 10, "tensorrt": 28}
    assert len({t.benchmark for t in targets if not t.model}) == 10
    assert "unsupported" not in {t.settings.task for t in targets}


def test_a_whole_file():
    suite = suite_of(SUPERBENCH)
    assert [(t.benchmark, t.settings.task) for t in suite.targets] == [
        ("lstm_models", "training"),
        ("model-benchmarks:lstm-online", "inference"),
        ("ort-inference:fp32", "inference"),
        ("tensorrt-inference", "inference"),
        ("matmul", "matmul"),
        ("gpcnet-network-test", "unsupported"),
    ]
    training, online = suite.targets[:2]
    assert (training.settings.ranks, training.settings.batch_size) == (4, 4)
    assert (training.effort.warmup_steps, training.effort.steps, training.effort.timeout) == (
        3,
        10,
        600,
    )
    assert training.instance.sizes == {"input_size": 24, "hidden_size": 32, "layers": 2}
    assert (online.settings.scenario, online.effort.repeats, online.placement.gpus) == (
        "online",
        2,
        2,
    )
    assert (suite.monitor_interval, online.placement.device) == (2, "cuda")
    (note,) = suite.notes
    assert "gpcnet-network-test gets an `unsupported` row" in note


def test_a_models_defaults_are_superbenchs(load):
    suite = load(models("resnet50"))
    assert values(suite, "task", "precision", "tf32_optional", "batch_size") == [
        ("training", "tf32", True, 32),
        ("training", "fp16", False, 32),
    ]
    assert values(suite, "boundary", "pin_memory", "bn_weight_decay")[0] == ("input", False, True)
    effort = suite.targets[0].effort
    assert (effort.warmup_steps, effort.steps, effort.repeats) == (64, 2048, 1)
    assert (suite.monitor_interval, suite.notes) == (None, ())


@pytest.mark.parametrize(
    ("parameters", "top"), [("force_fp32: yes", ""), ("", "env: {NVIDIA_TF32_OVERRIDE: '0'}")]
)
def test_true_fp32(load, parameters, top):
    assert values(load(models("lstm", parameters, top=top)), "precision") == [("fp32",), ("fp16",)]


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("exclude_copy_time: true", {"boundary": "device"}),
        ("enable_determinism: true", {"deterministic": True, "seed": 42}),
        ("model_action: inference, batch_size: 8", {"scenario": "offline", "batch_size": 8}),
        ("num_hidden_layers: 2, num_attention_heads: 4", {"layers": 2, "heads": 4}),
        ("num_classes: 7, intermediate_size: 99", {"num_classes": 7, "intermediate_size": 99}),
        ("precision: bfloat16 float16", {"precision": "bf16"}),
        ("batch_size: false, seq_len: null", {"batch_size": 32, "seq_len": 512}),
        ("batch_size: [3]", {"batch_size": 3}),
    ],
)
def test_a_models_parameters(load, parameters, expected):
    settings = load(models("bert-base", parameters)).targets[0].settings
    assert settings.model_dump(include=set(expected)) == expected


def test_no_gpu(load):
    target = load(models("lstm", "no_gpu: true", ONE)).targets[0]
    assert (target.placement.device, target.settings.threads) == ("cpu", 1)


def test_each_kind_of_model_takes_its_own_sizes(load):
    parameters = "precision: float16, num_layers: 3, num_hidden_layers: 5, num_classes: 9"
    suite = load(models("lstm, gpt2-small, vgg11", parameters))
    assert values(suite, "layers", "num_classes") == [(3, 9), (5, 9), (None, None)]


def test_duration_limits_the_steps_or_replaces_them(load):
    effort = load(models("lstm", "duration: 30")).targets[0].effort
    assert (effort.steps, effort.time_limit, effort.duration) == (2048, 30, 0)
    effort = load(models("lstm", "duration: 30, num_steps: 0, run_count: 2")).targets[0].effort
    assert (effort.steps, effort.duration, effort.repeats) == (None, 60, 2)


def test_adaptive_drops_the_counts_and_keeps_the_names():
    fixed, adaptive = suite_of(SUPERBENCH), suite_of(SUPERBENCH, "adaptive=true")
    assert [t.name for t in fixed.targets] == [t.name for t in adaptive.targets]
    efforts = {(t.effort.repeats, t.effort.warmup_steps, t.effort.steps) for t in adaptive.targets}
    assert efforts == {("auto", None, None)}


def test_the_runtimes_time_their_copies(load):
    ort = load(entry("ort-inference", "graph_opt_level: 0"))
    keys = ("precision", "boundary", "pin_memory", "optimization")
    assert Counter(values(ort, *keys)) == {("fp16", "host", False, "none"): 9}
    tensorrt = load(entry("tensorrt-inference", "pytorch_models: bert-base, seq_length: 64"))
    keys = ("precision", "boundary", "device_clock", "seq_len")
    assert values(tensorrt, *keys) == [("int8", "host", "model", 64)]


@pytest.mark.parametrize(
    ("text", "keys", "expected"),
    [
        (entry("kernel-launch", "interval: 500"), "pause", [(0.5,)]),
        (entry("matmul", "n: 2, k: 3, m: 5"), "m k n", [(2, 3, 5)]),
        (
            entry("sharding-matmul", "", DDP),
            "operation ranks",
            [("all-reduce", 2), ("all-gather", 2)],
        ),
        (
            entry("gemm-flops", "precision: [fp32, fp16_tc], m: 64"),
            "precision tensor_cores m n",
            [("fp32", False, 64, 16384), ("fp16", True, 64, 16384)],
        ),
        (
            entry("computation-communication-overlap", "ratio: 4", DDP),
            "kernel ratio calls_per_step",
            [("mul", 4, 100), ("matmul", 4, 100)],
        ),
        (
            entry("nccl-bw", "ngpus: 4, operation: allgather, maxbytes: 1M, data_type: half", ONE),
            "operation ranks max_bytes precision calls_per_step",
            [("all-gather", 4, 2**20, "fp16", 20)],
        ),
        (
            entry("mem-bw", "mem_type: htod, memory: unpinned, shmoo_mode: yes"),
            "pinned min_bytes size",
            [(False, 2**10, 2**26)],
        ),
        (
            entry("gpu-copy-bw", "mem_type: [dtod, all_to_all], copy_type: sm", ONE),
            "direction thread_blocks",
            [("dtod", None), ("peer", None), ("all-to-all", 8)],
        ),
        (entry("cpu-memory-bw-latency", "tests: max_bandwidth", ONE), "test", [("mixes",)]),
        (entry("cudnn-function", "enable_auto_algo: yes"), "autotune seed", [(True, 33931)]),
    ],
)
def test_micro_benchmarks(load, text, keys, expected):
    assert values(load(text), *keys.split()) == expected


GEMM = '{"name": "cublasGemmEx", "m":8, "n":16, "k":4, "transa":1, "transb":0, "datatype":"half"}'
CONV = (
    '{"name":"cudnnConvolutionBackwardData","inputDims":[2,8,3,3],"filterDims":[8,4,3,3],'
    '"outputDims":[2,4,6,6],"padA":[1,1],"filterStrideA":[2,2],"dilationA":[1,1],"inputType":2}'
)


@pytest.mark.parametrize("quoted", [f"'{GEMM}'", f"'''{GEMM}'''", f"['{GEMM}']"])
def test_a_cublas_call(load, quoted):
    (target,) = load(
        entry("cublas-function", f"config_json_str: {quoted}, num_warmup: 1500")
    ).targets
    assert list(target.settings.cases()) == ["m=8 n=16 k=4 batch=1 trans=TN precision=fp16"]
    assert (target.effort.warmup_steps, target.settings.calls_per_step) == (2, 1000)


def test_a_cudnn_call(load):
    (target,) = load(entry("cudnn-function", f"config_json_str: '{CONV}'")).targets
    (shape,) = target.settings.shapes
    assert (shape.direction, shape.input, shape.stride) == ("backward-data", (2, 4, 6, 6), (2, 2))


@pytest.mark.parametrize(
    ("text", "reason", "others"),
    [
        (
            entry("cpu-hpl", "anything: 1", "modes: [{name: x, prefix: '`a`'}]"),
            "cpu-hpl",
            0,
        ),
        (entry("kernel-lunch"), "Did you mean 'kernel-launch'", 0),
        (models("llama2-7b, lstm"), "no built-in model llama2-7b", 2),
        (models("bert-base", "precision: [fp8_e4m3], model_action: [inference]"), "in fp8_e4m3", 0),
        (models("lstm", "", f"{EACH}, frameworks: [tf2]"), "not in tf2", 0),
        (entry("nccl-bw", "", ONE), "nobody to exchange data with", 0),
        (entry("nccl-bw", "ngpus: 2, data_type: uint32", ONE), "uint32", 0),
        (entry("matmul", "mode: [nosharding, allreduce]"), "side by side", 1),
    ],
)
def test_what_we_lack_is_announced_and_gets_a_row(load, text, reason, others):
    suite = load(text)
    (found,) = [t.settings.reason for t in suite.targets if t.settings.task == "unsupported"]
    assert reason in found
    assert [note for note in suite.notes if found in note]
    assert len(suite.targets) == 1 + others


def test_transformers_train_in_both_formats_of_fp8(load):
    suite = load(models("bert-base, gpt2-small", "precision: [float16, fp8_hybrid, fp8_e4m3]"))
    found = [(t.settings.precision, t.settings.fp8_format) for t in suite.targets]
    assert sorted(found) == sorted([("fp16", "hybrid"), ("fp8", "hybrid"), ("fp8", "e4m3")] * 2)


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (models("lstm", "num_workers: 4"), "num_workers has no effect"),
        (models("vgg11", "seq_len: 4"), "seq_len has no effect"),
        (models("vgg11", "precision: [float16, fp8_e4m3]"), "fp8_e4m3 is left out"),
        (entry("matmul", "duration: 5"), "duration has no effect"),
        (entry("mem-bw", "bin_dir: /opt"), "bin_dir has no effect"),
        (entry("ort-inference", "precision: int8"), "dynamic quantisation"),
        (entry("matmul", keys=f"{EACH}, timout: 5"), "Did you mean 'timeout'"),
    ],
)
def test_what_has_no_effect_gets_a_note(load, text, note):
    (found,) = load(text).notes
    assert ":4: " in found and note in found


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (models("lstm", "num_step: 4"), "Did you mean 'num_steps'"),
        (models("lstm", "batch_size: {a: 1}"), "whole number"),
        (models("lstm", "num_steps: 0"), "a duration is needed"),
        (models("lstm", "precision: []"), "empty list"),
        (models(""), "needs `models`"),
        (models("bert-base", "seq_len: 600"), "at most 512"),
        (entry("ort-inference", "precision: [float16, int8]"), "one value"),
        (entry("cublas-function", "config_json_str: '{\"m\": 1}'"), "needs name, m, n"),
        (entry("cudnn-function", f"config_json_str: '{CONV.replace('6,6', '9,9')}'"), "add up"),
    ],
)
def test_errors_name_the_users_line(load, text, message):
    with pytest.raises(ConfigError, match=r"mine\.yaml:4: ") as caught:
        load(text)
    assert message in str(caught.value)
