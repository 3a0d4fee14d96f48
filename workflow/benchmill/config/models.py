"""The `models` section: the user's own models."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from benchmill.config.document import Node
from benchmill.config.endpoints import ENDPOINT_KEYS, SERVE_KEYS, read_endpoint
from benchmill.config.fields import validate
from benchmill.config.model_inputs import check_against_file, read_inputs
from benchmill.config.spelling import choice, known_entries, respelled, spelled
from benchmill.models.catalog import BUILT_IN, FAMILIES
from benchmill.models.decoders import DECODERS
from benchmill.models.hf_config import config_problem, read_json, shards_of
from benchmill.models.input_rules import describe_guesses, guesses
from benchmill.models.model_files import is_torchscript, layout_of, signature_of
from benchmill.models.pickles import code_in_checkpoint
from benchmill.results.status import TargetError
from benchmill.spec.model import AxisSize, InputSpec, ModelSpec, Preprocess
from benchmill.spec.values import Count, Frozen, Name


class ModelKeys(Frozen):
    factory: Name | None = None
    """`file.py:function`, where `function(batch_size)` returns `(nn.Module, its inputs)`."""
    onnx: Name | None = None
    """An fp32 ONNX file."""
    pt2: Name | None = None
    """An fp32 program that `torch.export.save` wrote."""
    torchscript: Name | None = None
    """An fp32 module that `torch.jit.save` wrote. It needs the `shape` of each of its `inputs`."""
    timm: Name | None = None
    """A timm model's name."""
    hf: Name | None = None
    """A Hugging Face id or folder, of a model of text, images or speech."""
    torchvision: Name | None = None
    """A torchvision classifier, to give it other weights or classes."""
    weights: Name | None = None
    """`pretrained`, `random`, a safetensors or `.pt` file, or the `.index.json` of several. By
    default `hf`, `timm` and `torchvision` models are pretrained, and a factory's weights are as it
    builds them."""
    revision: Name | None = None
    """The branch, tag or commit of a model on the Hugging Face hub. By default, `main`."""
    num_classes: Count | None = None
    """The size of the head."""
    dims: dict[Name, AxisSize] | None = None
    """A size, or `batch`, for each dynamic axis of a file, by its name or its place, as `x[2]`."""
    inputs: dict[Name, InputSpec] | None = None
    """The `value` or the `range` of an input, by its name."""
    static_shapes: bool = False
    """Make a graph for each batch size and length, with no dynamic axis."""
    files: tuple[Name, ...] = ()
    """Files or folders that benchmill cannot see the model read, such as those of a subprocess.
    Editing one measures the model again."""
    preprocess: Preprocess | None = None
    """How to prepare the images of `data_dir`: `resize`, `interpolation`, `mean` and `std`."""
    classes: tuple[Name, ...] | None = None
    """The data's label or class folder for each output, in order. By default, the model's own
    names, or else the folders sorted by name."""
    tokenizer: Name | None = None
    """A Hugging Face id or folder, for the text of `data_file` and to count tokens where an
    `endpoint` does not. By default, the model's own."""
    endpoint: Name | None = None
    """The base URL of an OpenAI-compatible server, such as `http://127.0.0.1:8000/v1`."""
    serve: tuple[str, ...] | None = None
    """In place of `endpoint`, the command that starts such a server, as a list of words. It runs
    with no shell in the config's folder, once for each repeat, and must listen on 127.0.0.1 at
    `"{port}"`. Any other `"{name}"` is filled in from `serve_args`."""
    served_model: Name | None = None
    """The name by which the server knows the model."""
    reference: Name | None = None
    """The name of an `hf` model under `models`, whose fp32 logits judge the server's tokens."""
    api_key_env: Name | None = None
    """The environment variable that holds the `endpoint`'s API key."""
    proxy: Name | None = None
    """The URL of an HTTP proxy through which to reach the `endpoint`."""
    extra_body: dict[Name, Any] | None = None
    """Further fields for each request to the `endpoint`. A field set to `null` is not sent."""


_PRETRAINED = ("hf", "timm", "torchvision")
_AS_GIVEN = {"static_shapes", "revision", "num_classes", "preprocess", "classes"}
_SHARED = ("inputs", "static_shapes", "files", "preprocess", "classes", "tokenizer")
_KEYS_OF = {
    "factory": ("weights",),
    "onnx": ("dims",),
    "pt2": ("dims",),
    "torchscript": (),
    "timm": ("weights", "revision", "num_classes"),
    "hf": ("weights", "revision", "num_classes"),
    "torchvision": ("weights", "num_classes"),
    "endpoint": ENDPOINT_KEYS,
    "serve": SERVE_KEYS,
}


def read_models(section: Node, base: Path) -> dict[str, ModelSpec]:
    """All the models that benchmarks can name. Paths are relative to `base`."""
    models = {
        name: ModelSpec(name=name, family=entry.family, source=name)
        for name, entry in BUILT_IN.items()
    }
    models |= {name: ModelSpec(name=name, family="decoder", source=name) for name in DECODERS}
    nodes = section.entries("models")
    models |= {name: _read_model(name, node, base) for name, node in nodes.items()}
    for name, node in nodes.items():
        given = respelled(node.entries(name), ModelKeys.model_fields).get("reference")
        if given and given.value is not None:
            reference = models[choice(given, nodes, "reference")]
            if reference.family != "hf" or reference.random_weights:
                raise given.error("reference must name an `hf` model with its trained weights")
            models[name] = models[name].model_copy(update={"reference": reference})
    return models


def notes_on(section: Node, used: Collection[ModelSpec]) -> Iterator[str]:
    """Yield what a user may not expect of the models that are measured."""
    nodes = section.entries("models")
    for spec in used:
        if (node := nodes.get(spec.name)) is None:
            continue
        start = f"{node.where}: the model {spec.name!r}"
        if spec.endpoint and spec.endpoint.exposes_key:
            yield f"{start} sends its API key unencrypted; use https, unless the network is yours"
        if FAMILIES[spec.family].one_file:
            layout = layout_of(spec)
            if guessed := guesses(layout, spec.inputs):
                yield f"{start} will be flagged guessed-input: {describe_guesses(guessed)}"
            if not layout.batch_axes:
                yield f"{start} has no batch axis, so each call counts as one sample"


def resolve_path(text: str | Path, base: Path, node: Node | None = None) -> Path:
    """A path from the command line is in the working folder, unless only `base` has it."""
    path = Path(text).expanduser()
    typed = node is not None and node.where == "command line"
    here = typed and (path.exists() or not (base / path).exists())
    return (path if here else base / path).absolute()


def _read_model(name: str, node: Node, base: Path) -> ModelSpec:
    entries = respelled(node.entries(f"the model {name!r}"), ModelKeys.model_fields)
    others = {key: entry for key, entry in entries.items() if key != "inputs"}
    for word in entries["serve"].each() if "serve" in entries else ():
        if isinstance(word.value, dict):
            raise word.error('a placeholder in serve needs quotes, as in "{port}"')
    keys = validate(ModelKeys, others, f"the model {name!r}")
    families = [family for family in _KEYS_OF if getattr(keys, family)]
    if len(families) != 1:
        raise node.error(f"the model {name!r} needs exactly one of {', '.join(_KEYS_OF)}")
    (family,) = families
    if family in ("endpoint", "serve"):
        known_entries(entries, (family, *_KEYS_OF[family]), f"a model given by `{family}`")
        return read_endpoint(name, keys, entries, base)
    known_entries(entries, (family, *_KEYS_OF[family], *_SHARED), f"a model given by `{family}`")

    def existing(text: str, key: str, folder_too: bool = False) -> Path:
        path = resolve_path(text, base, entries[key])
        if not (path.exists() if folder_too else path.is_file()):
            raise entries[key].error(f"{key} of the model {name!r}: there is no file {path}")
        return path

    source, path = getattr(keys, family), None
    weights = keys.weights or ("pretrained" if family in _PRETRAINED else "random")
    usual = spelled(weights, ("random", "pretrained"))
    files = [existing(text, "files", folder_too=True) for text in keys.files]
    if family == "factory":
        file, _, source = source.rpartition(":")
        if not file or not source.isidentifier():
            raise entries[family].error("factory must look like `file.py:function`")
        if usual == "pretrained":
            raise entries["weights"].error("a factory loads pretrained weights itself")
        path = existing(file, family)
    elif FAMILIES[family].one_file:
        source, path = "", existing(source, family)
    elif family == "hf" and (resolve_path(source, base, entries["hf"]) / "config.json").is_file():
        source, path = "", resolve_path(source, base, entries["hf"])
        _check_hf_folder(path, usual == "pretrained", entries["hf"])
    elif family == "hf" and (source.startswith((".", "/", "~")) or source.count("/") > 1):
        raise entries["hf"].error(f"hf: there is no {resolve_path(source, base) / 'config.json'}")
    elif family == "timm":
        source = source.removeprefix("timm/")  # As the hub shows timm's own models.
    elif family == "torchvision":
        known = [key for key, entry in BUILT_IN.items() if entry.family == family]
        source = choice(entries[family], known, "torchvision model")
    spec = ModelSpec.model_validate(
        {
            "name": name,
            "family": family,
            "source": source,
            "path": path,
            "weights": usual or existing(weights, "weights"),
            "dims": keys.dims or {},
            "inputs": read_inputs(entries["inputs"], family) if "inputs" in entries else {},
            "files": files,
            **_tokenizer(keys.tokenizer, base),
            **keys.model_dump(include=_AS_GIVEN),
        }
    )
    if keys.revision and (path or (family == "timm" and usual != "pretrained")):
        raise entries["revision"].error(f"the model {name!r} takes nothing from the hub")
    if isinstance(spec.weights, Path):
        try:
            shards = shards_of(spec.weights)
        except TargetError as error:
            raise entries["weights"].error(str(error)) from None
        for file in shards or [spec.weights]:
            _require_plain_data(file, entries["weights"])
        spec = spec.model_copy(update={"files": (*spec.files, *shards)})
    return _with_file_checked(spec, entries) if FAMILIES[family].one_file else spec


def _tokenizer(name: str | None, base: Path) -> dict[str, object]:
    is_folder = name and (folder := resolve_path(name, base)).is_dir()
    return {"tokenizer_folder": folder} if is_folder else {"tokenizer": name}


def _with_file_checked(spec: ModelSpec, entries: dict[str, Node]) -> ModelSpec:
    """Check the keys against the model's file, and add its external data to `files`."""
    try:
        signature = signature_of(spec)
    except TargetError as error:
        raise entries[spec.family].error(str(error)) from None
    check_against_file(spec, signature, entries)
    for file in signature.data_files:
        if not file.is_file():
            raise entries[spec.family].error(
                f"{Path(str(spec.path)).name} keeps its weights in {file}, which is missing"
            )
    return spec.model_copy(update={"files": (*spec.files, *signature.data_files)})


def _check_hf_folder(folder: Path, pretrained: bool, node: Node) -> None:
    try:
        problem = config_problem(read_json(folder / "config.json"))
    except TargetError as error:
        raise node.error(str(error)) from None
    if problem:
        raise node.error(f"{folder.name} {problem}")
    if not pretrained or any(folder.glob("*.safetensors")):
        return
    if not any(folder.glob("*.bin")):
        raise node.error(
            f"{folder} holds no .safetensors or .bin file; `weights: random` times it without one"
        )
    for file in folder.glob("pytorch_model*.bin"):
        _require_plain_data(file, node)


def _require_plain_data(path: Path, node: Node) -> None:
    if path.suffix.lower() == ".safetensors" or is_torchscript(path):
        return
    with path.open("rb") as file:
        if names := code_in_checkpoint(file):
            raise node.error(
                f"{path} is not a plain state_dict, and loading it would run code from "
                f"{', '.join(names[:3])}; save the model's state_dict(), or use safetensors"
            )
