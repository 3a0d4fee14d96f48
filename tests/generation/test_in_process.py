"""Generation in this process, on tiny models that the tests save."""

import inspect

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.attention import varlen
from typer.testing import CliRunner

from benchmill.cli import app
from benchmill.config import ConfigError
from benchmill.machine.device import Cpu
from benchmill.models import causal, decoders
from benchmill.models.decoders import DECODERS
from benchmill.results.status import Invalid, Skipped, TargetError
from benchmill.runtimes.pytorch import attention, generate
from benchmill.spec.model import ModelInstance, ModelSpec
from benchmill.tasks.generation import fidelity, run
from benchmill.tasks.generation.spec import GenerationSettings
from tests.generation.support import local_job, measure_local
from tests.support import workload, write_config

PUBLISHED = {
    "llama2-7b": (6_738_415_616, 512),
    "llama2-13b": (13_015_864_320, 800),
    "llama2-70b": (68_976_648_192, 320),
    "llama3.1-8b": (8_030_261_248, 128),
    "llama3.1-70b": (70_553_706_496, 320),
    "llama3.2-1b": (1_235_814_400, 32),
    "qwen2.5-0.5b": (494_032_768, 12),
    "qwen2.5-7b": (7_615_616_512, 56),
    "smollm2-135m": (134_515_008, 22.5),
}
TINY = {
    "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 256,
    "max_position_embeddings": 64, "initializer_range": 0.125, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
LIKE_LLAMA = {"num_key_value_heads": 2, "intermediate_size": 96}
KINDS = {"llama": LIKE_LLAMA, "mistral": LIKE_LLAMA | {"sliding_window": 8}, "gpt2": {}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.add_tokens(sorted(pre_tokenizers.ByteLevel.alphabet()))
    for kind, sizes in KINDS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **TINY, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder / kind)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    wrapped.save_pretrained(folder / "llama")
    transformers.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(folder / "bert")
    return folder


@pytest.fixture(autouse=True)
def small_bandwidth_test(monkeypatch):
    monkeypatch.setattr(run, "memory_bandwidth", lambda *_: (1e10, "measured"))


@pytest.mark.parametrize("name", DECODERS)
def test_a_built_in_shape_has_its_published_size(name):
    parameters, cache_kib = PUBLISHED[name]
    assert (DECODERS[name].parameters, DECODERS[name].cache_size) == (parameters, cache_kib * 512)


@pytest.mark.parametrize("name", ["llama3.1-8b", "qwen2.5-0.5b"])
def test_transformers_builds_that_size(name):
    instance = ModelInstance(spec=ModelSpec(name=name, family="decoder", source=name))
    assert causal.count_parameters(causal.read_config(instance)) == PUBLISHED[name][0]


@pytest.mark.parametrize("kind", KINDS)
def test_the_loop_agrees_with_one_uncached_pass(saved, tmp_path, kind):
    values = measure_local(tmp_path, saved / kind, batch_size=3).values
    assert values["output_error"] < 1e-5
    assert (values["agreement"], values["kl_divergence"]) == pytest.approx((100, 0), abs=1e-5)
    assert values["ttft_mean"] + 5 * values["tpot_mean"] == pytest.approx(
        values["latency_mean"], 1e-4
    )
    assert values["token_throughput"] == pytest.approx(3 * 6e3 / values["latency_mean"])


def test_the_timed_call_makes_the_tokens_of_generate(saved, tmp_path):
    job = local_job(tmp_path, saved / "llama", batch_size=2)
    run.prepare(job)
    run.save_reference(job, Cpu(), 1)
    loaded = run.load(job, Cpu(), 1)
    for _ in range(2):
        loaded.stage()
        loaded.call()
    model = transformers.AutoModelForCausalLM.from_pretrained(saved / "llama", dtype=torch.float32)
    prompts = loaded._sequences[:, :12]
    theirs = model.generate(prompts, max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert loaded._generator._tokens[:, 0].tolist() == theirs[:, -1].tolist()


def test_bandwidth_share_counts_weights_and_cache_but_no_embedding(saved, tmp_path):
    found = measure_local(tmp_path, saved / "llama", precision="bf16", batch_size=2)
    weights, cache = found.values["parameters"] - 256 * 64, 2 * 2 * 32 * 2 * (12 + 3)
    assert found.evidence["bytes_per_step"] == 2 * (weights + cache)
    share = 2 * (weights + cache) / (found.values["tpot_mean"] / 1e3) / 1e10
    assert found.values["bandwidth_share"] == pytest.approx(share)
    assert found.evidence["tokens"] == "text"


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int4"])
def test_a_cache_that_is_off_by_one_place_is_invalid(saved, tmp_path, monkeypatch, precision):
    keys = {"model": "qwen2.5-7b", "precision": precision}
    sound = measure_local(tmp_path, **keys)
    assert sound.row.status == "ok"
    assert (sound.values.get("quantized_share", 0) > 0.99) == (precision == "int4")
    advance = generate.TorchGenerator._advance

    def off_by_one(engine, ids):
        logits = advance(engine, ids)
        for layer in engine._cache.layers if ids.shape[1] > 1 else ():
            layer.cumulative_length += 1
        return logits

    monkeypatch.setattr(generate.TorchGenerator, "_advance", off_by_one)
    with pytest.raises(Invalid, match="cache is wrong" if precision == "int4" else "differs"):
        measure_local(tmp_path, **keys)
    with pytest.raises(Invalid, match=r"cache is wrong: it holds \d+ tokens after"):
        measure_local(tmp_path, max_error=10, **keys)


@pytest.mark.parametrize(("precision", "most"), [("bf16", 0.04), ("int4", 0.4)])
def test_rounding_does_not_grow_with_a_built_in_shapes_depth(
    tmp_path, monkeypatch, precision, most
):
    monkeypatch.setitem(decoders._SMOKE_SIZES, "num_hidden_layers", 40)
    found = measure_local(tmp_path, model="llama2-13b", precision=precision)
    assert (found.row.status, found.values["output_error"] < most) == ("ok", True)


def flash_on_the_cpu(monkeypatch, extra_keys=0):
    """Stand in for FlashAttention, one sequence at a time, as its documentation describes it."""
    signature, calls = inspect.signature(varlen.varlen_attn), []

    def varlen_attn(query, key, value, starts, key_starts, *sizes, scale, seqused_k, **options):
        signature.bind(query, key, value, starts, key_starts, *sizes, **options)
        assert {x.dtype for x in (starts, key_starts, seqused_k)} == {torch.int32}
        calls.append(len(query))
        outputs = []
        for row, start, count in zip(starts[:-1], key_starts[:-1], seqused_k, strict=True):
            keys, values = (x[start : start + count + extra_keys, 0] for x in (key, value))
            scores = query[row] @ keys.T * (scale or key.shape[-1] ** -0.5)
            outputs.append(scores.softmax(-1) @ values)
        return torch.stack(outputs)

    monkeypatch.setattr(varlen, "varlen_attn", varlen_attn)
    monkeypatch.setattr(attention, "has_flash_kernel", lambda _: True)
    return calls


@pytest.mark.parametrize(("kind", "used"), [("llama", "flash"), ("mistral", "masked")])
def test_flash_attention_reads_the_filled_cache_of_a_model_with_no_window(
    saved, tmp_path, monkeypatch, kind, used
):
    calls = flash_on_the_cpu(monkeypatch)
    found = measure_local(tmp_path, saved / kind, batch_size=3)
    assert (found.evidence["decoding_attention"], len(calls) > 2) == (used, used == "flash")
    assert found.values["output_error"] < 1e-5


@pytest.mark.parametrize("extra_keys", [-1, 1])
def test_a_flash_kernel_that_is_one_key_off_is_invalid(saved, tmp_path, monkeypatch, extra_keys):
    flash_on_the_cpu(monkeypatch, extra_keys)
    with pytest.raises(Invalid, match="FlashAttention differs from plain attention"):
        measure_local(tmp_path, saved / "llama", precision="bf16")


@pytest.mark.parametrize(
    ("precision", "device", "graph", "words"),
    [
        ("fp16", "cuda", True, None),
        ("bf16", "cuda", "auto", None),
        ("fp32", "cuda", "auto", None),
        ("fp32", "cuda", True, "no CUDA graph can hold it"),
        ("fp16", "cpu", "auto", "on a GPU in fp16 and bf16"),
    ],
)
def test_onnx_runtime_has_16_bits_and_cuda_graphs_on_a_gpu(precision, device, graph, words):
    keys = {"runtime": "onnxruntime", "precision": precision, "cuda_graph": graph}
    model = ModelSpec(name="m", family="hf", source="m", weights="pretrained")
    reason = GenerationSettings(model="m", **keys).skip_reason(model, device, None)
    assert words in reason if words else reason is None


def test_a_step_that_cannot_be_captured_runs_without_a_graph(saved, tmp_path, monkeypatch):
    def refuse(device, call):
        raise TargetError("it waits for the GPU")

    monkeypatch.setattr(Cpu, "capture", refuse)
    run.prepare(job := local_job(tmp_path, saved / "llama"))
    run.save_reference(job, Cpu(), 1)
    findings = run.load(job.model_copy(update={"device": "cuda"}), Cpu(), 1).inspect()
    assert findings.applied == {"cuda_graph": False} and findings.metrics["output_error"] < 1e-5
    assert findings.notes == ["it runs without a CUDA graph: it waits for the GPU"]


def test_int8_is_compiled_and_checked(saved, tmp_path, monkeypatch):
    compile_, graphs = torch.compile, []

    def trace_only(step, options, **keys):
        """Inductor would take half a minute."""
        return compile_(step, backend=lambda graph, _: graphs.append(graph) or graph, **keys)

    monkeypatch.setattr(torch, "compile", trace_only)
    job = local_job(tmp_path, saved / "mistral", precision="int8")
    run.prepare(job)
    run.save_reference(job, Cpu(), 1)
    findings = run.load(job, Cpu(), 1).inspect()
    assert len(graphs) == 1
    assert findings.metrics["quantized_share"] > 0.99
    assert 0 < findings.metrics["output_error"] < 0.1


def test_the_reference_leaves_the_weights_in_their_own_type(saved):
    spec = ModelSpec(name="m", family="hf", source="", path=saved / "llama", weights="pretrained")
    module, widest = causal.load(ModelInstance(spec=spec), torch.device("cpu")), []

    def count(*_):
        widest.append(sum(x.dtype == torch.float32 for x in module.parameters()))

    with causal.computing_in_fp32(module):
        module.lm_head.register_forward_pre_hook(count)
        logits = module(torch.tensor([[3, 4, 5]])).logits
    assert (logits.dtype, widest) == (torch.float32, [1])
    assert {x.dtype for x in module.parameters()} == {torch.bfloat16}


def test_kl_and_agreement_against_a_closed_form():
    reference, own = torch.tensor([[0.9, 0.1], [0.4, 0.6]]), torch.tensor([[0.9, 0.1], [0.6, 0.4]])
    found = fidelity.compare(own.log() + 100, reference.log())
    assert found["kl_divergence"] == pytest.approx(0.2 * 0.405465 / 2, rel=1e-3)
    assert found["agreement"] == 50


def test_what_cannot_be_measured_is_named(saved, tmp_path):
    with pytest.raises(ConfigError, match="context of 64 tokens, which cannot hold"):
        local_job(tmp_path, saved / "gpt2", prompt_len=60)
    with pytest.raises(ConfigError, match="resnet18 generates no text"):
        local_job(tmp_path, model="resnet18")
    with pytest.raises(ConfigError, match="it is for a model with an `endpoint`"):
        local_job(tmp_path, model="llama2-7b", concurrency=4)
    with pytest.raises(TargetError, match="BertForMaskedLM, and generation needs a causal"):
        run.prepare(local_job(tmp_path, saved / "bert", "random"))
    with pytest.raises(Skipped, match=r"only \d+% of this model's weights"):
        measure_local(tmp_path, saved / "gpt2", precision="int4")


def test_plan_says_what_cannot_fit(tmp_path):
    keys = {"model": "llama2-70b", "precision": "bf16", "batch_size": 32768, "prompt_len": 896}
    config = write_config(tmp_path, {"b": {"task": "generation", **keys}})
    result = CliRunner().invoke(app, ["plan", str(config)])
    assert "cannot fit: its weights and a cache of 10,240.0 GiB take 10,368.5 GiB" in result.stderr


def test_onnx_runtime_is_checked_like_pytorch(saved, tmp_path):
    pytest.importorskip("onnxruntime_genai")
    found = measure_local(
        tmp_path, saved / "llama", runtime="onnxruntime", precision="int4", batch_size=2
    )
    assert found.values["quantized_share"] > 0.99
    assert found.evidence["cache_error"] < 0.1 < found.values["output_error"] * 10
    assert found.evidence["provider"] == "onnxruntime-genai:CPU"


def test_inference_says_that_it_times_one_forward_pass(saved, tmp_path):
    models = {"m": {"hf": str(saved / "gpt2"), "weights": "pretrained"}}
    assert (
        "forward-pass" in workload(tmp_path, models=models, model="m", seq_len=8).describe().flags
    )
