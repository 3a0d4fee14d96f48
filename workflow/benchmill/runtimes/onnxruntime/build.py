"""Build a language model's graph, with the model builder of onnxruntime-genai."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx_ir

from benchmill.models import causal
from benchmill.models.decoders import folder_on_disk
from benchmill.results.status import TargetError
from benchmill.runtimes.generator import Footprint
from benchmill.spec.jobs import BUILD_FILE, FUSED_FILE, GRAPH_FILE, ExportJob
from benchmill.spec.quantization import WeightRecipe

# Without the second, the prefill would make logits for every position of the prompt.
_BUILDER_OPTIONS = ("hf_token=false", "prune_lm_head=true")
_HEAD = {"preset": "last_matmul"}
# The builder's default method cannot give a tied head other bits than the rest, and `rtn` can.
_ASYMMETRIC = ("algo_config=rtn", "is_symmetric=false")
_RECIPES: dict[WeightRecipe, tuple[str, ...]] = {
    "symmetric": (),
    "asymmetric": _ASYMMETRIC,
    "k-quant": ("algo_config=k_quant",),
    "int8-head": _ASYMMETRIC,
    "mixed": (*_ASYMMETRIC, "fuse_qkv=false"),
}
_LOOKUPS = {"Gather", "GatherBlockQuantized", "RotaryEmbedding", "GroupQueryAttention"}


def build(job: ExportJob) -> None:
    causal.download(job.model.instance)
    spec, folder = job.model.instance.spec, job.scratch / "model"
    command = [
        *(sys.executable, "-m", "onnxruntime_genai.models.builder"),
        *("-i", str(folder_on_disk(spec)), "-o", str(folder), "-c", str(job.scratch / "builder")),
        *("-p", job.precision, "-e", job.device, "--extra_options", *_BUILDER_OPTIONS),
        *(_quantizing(job) if job.precision in ("int8", "int4") else ()),
    ]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, cwd=job.scratch, stderr=subprocess.PIPE)
    if done.returncode:
        print(errors := done.stderr.decode(errors="replace").strip(), file=sys.stderr)
        cause = errors.rpartition("\n")[2] or f"its builder exited with code {done.returncode}"
        if cause.startswith("NotImplementedError"):
            cause = "it lacks this architecture; use runtime: pytorch"
        if "cannot reshape" in cause and job.quantization.recipe != "symmetric":
            cause = "zero points need an even number of blocks in each row; lower `block_size`"
        raise TargetError(f"onnxruntime-genai cannot build {spec.name}: {cause}")
    (folder / BUILD_FILE).write_text(json.dumps(_footprint(folder / GRAPH_FILE)))
    (folder / FUSED_FILE).write_bytes((folder / GRAPH_FILE).read_bytes())  # It is built fused.
    for file in sorted(folder.iterdir(), key=lambda file: file.name == GRAPH_FILE):
        file.replace(job.folder / file.name)


def _quantizing(job: ExportJob) -> list[str]:
    """Return the builder's further extra options, and then its choice of layers for int8."""
    recipe, config = job.quantization.recipe, causal.read_config(job.model.instance)
    options = [f"block_size={job.quantization.block_size}", *_RECIPES[recipe]]
    if recipe not in ("int8-head", "mixed"):
        return options
    wide = [_HEAD]
    if recipe == "mixed":
        # The builder widens about half of the layers. But of SmolLM2's weights, those of keys and
        # values are 5%, and give a fifth of int4's KL divergence, so all of those are widened.
        text = config.get_text_config()
        kinds = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
        layers = [n for n, x in enumerate(kinds) if x in ("full_attention", "sliding_attention")]
        names = (f"/model/layers.{n}/attn/{x}_proj/MatMul" for n in layers for x in "kv")
        wide += [{"preset": "mixed_layers"}, *({"name": name} for name in names)]
    weights = {
        "overrides": [{"match": match, "type": "int8"} for match in wide],
        # Without the second, a tied embedding would be saved once more, in fp32.
        "op_types": ["MatMul", "Gather"] if config.tie_word_embeddings else ["MatMul"],
    }
    return [*options, "--target_options", json.dumps({"quant_config": {"weights": weights}})]


def _footprint(file: Path) -> Footprint:
    """Read the graph. Of an embedding table, or the rotary angles, a step reads only one row."""
    graph = onnx_ir.load(file).graph
    if any(node.op_type.endswith("MoE") for node in graph):
        raise TargetError("a mixture of experts needs runtime: pytorch")
    packed = [node.attributes for node in graph if node.op_type == "MatMulNBits"]
    quantized = sum(each["K"].as_int() * each["N"].as_int() for each in packed)
    read = plain = 0
    for weight in graph.initializers.values():
        users = {use.node.op_type for use in weight.uses()}
        if weight.const_value is not None and users - _LOOKUPS:
            read += weight.const_value.nbytes
            plain += 0 if "MatMulNBits" in users else weight.const_value.size
    decoder = json.loads(file.with_name("genai_config.json").read_bytes())["model"]["decoder"]
    caches = [x.dtype.itemsize for x in graph.inputs if x.dtype and "past_key" in str(x.name)]
    per_token = sum(caches) * decoder["num_key_value_heads"] * decoder["head_size"]
    return Footprint(read, per_token, quantized / (quantized + plain))
