"""Start from a model's name in place of a config."""

import json
import os
import sys
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from benchmill.config import ConfigError, load_suite
from benchmill.config.document import Node, suggestion
from benchmill.config.model_argument import FORMS, ModelArgument, parse_model
from benchmill.config.native import Native, to_suite
from benchmill.config.printing import to_yaml
from benchmill.config.quick import model_config, quick_matrix, sets_any
from benchmill.config.spelling import spelled
from benchmill.data.texts import holds_text
from benchmill.machine.fingerprint import this_machine
from benchmill.models.catalog import BUILT_IN, FAMILIES
from benchmill.models.hub import hub_config
from benchmill.models.model_files import layout_of
from benchmill.pipeline.resources import find_config, shipped_configs
from benchmill.planning.commits import with_commits
from benchmill.planning.jobs import JobMaker
from benchmill.results.files import write_text
from benchmill.results.outcome import LOG_FILE
from benchmill.results.status import Status, TargetError
from benchmill.runner import execute
from benchmill.runtimes.registry import suited_precisions
from benchmill.spec.jobs import FetchJob, StoredModel
from benchmill.spec.model import ModelSpec
from benchmill.spec.registry import TASKS
from benchmill.spec.target import Suite

QUICK_TASK = "inference"
_SEQ_LEN = 128
_SEQUENCE_AXES = ("seq", "seq_len", "seq_length", "sequence", "sequence_length", "tokens")
# These are about one run, and would be a surprise in the saved config.
_PASSING_KEYS = ("fresh", "only")


class Argument(NamedTuple):
    suite: Suite
    model: ModelArgument | None = None
    config: Native | None = None
    """The config that was made for `model`."""


def load_argument(
    text: str, overrides: Mapping[str, Node], matrix: bool = True, task: str = QUICK_TASK
) -> Argument:
    """Load a config, or make one for a model. Without `matrix`, it names no runtime."""
    shipped = shipped_configs()
    model = None if text.removesuffix(".yaml") in shipped else parse_model(text)
    if model is None:
        if not Path(text).is_file() and text.removesuffix(".yaml") not in shipped:
            hint = suggestion(Path(text).stem, [*shipped, *BUILT_IN])
            raise ConfigError(
                f"{text} is neither a file, a shipped config nor a built-in model. "
                + (hint or f"A config is one of {', '.join(shipped)}; a model is {FORMS}.")
            )
        return Argument(load_suite(find_config(text), overrides))
    if named := overrides.get(spelled("task", overrides) or ""):
        task = spelled(str(named.value), TASKS) or task
    keys = _usable({"task": task} | _boundary(overrides) | _length(model, overrides), task)
    if not {"onnx", "pt2"}.isdisjoint(model.keys) and not spelled("dims", overrides):
        model, keys = _fitted_to_file(model, keys)
    if matrix:
        named = overrides.get(spelled("device", overrides) or "")
        device = spelled(str(named.value), ["cpu", "cuda"]) if named else None
        machine = this_machine(look_for_gpus=device != "cpu")
        suited = suited_precisions(machine, device or "auto", "onnx" in model.keys)
        keys |= quick_matrix(suited, overrides)
    config = model_config(model, keys, overrides)
    return Argument(to_suite(config, Path.cwd() / "benchmill"), model, config)


def _usable(keys: Mapping[str, Any], task: str) -> dict[str, Any]:
    """Keep the keys that a task has, unless the value is none of the key's choices."""
    fields = {key: field.annotation for key, field in TASKS[task].model_fields.items()}
    return {
        key: value
        for key, value in keys.items()
        if key in fields
        and (get_origin(fields[key]) is not Literal or value in get_args(fields[key]))
    }


def _boundary(overrides: Mapping[str, Node]) -> dict[str, Any]:
    """Time the copies too. The user's texts and images are timed from the raw input, by default."""
    defaults = overrides["defaults"].entries("defaults") if "defaults" in overrides else {}
    given = {**defaults, **overrides}
    files = (given[key].value for key in given if spelled(key, ["data_file"]))
    raw = sets_any(overrides, "data_dir") or any(holds_text(Path(str(file))) for file in files)
    return {} if raw else {"boundary": "host"}


def _length(model: ModelArgument, overrides: Mapping[str, Node]) -> dict[str, Any]:
    """Give a text model a usual length in place of its longest, unless real texts decide it."""
    takes_text = not model.keys and "seq_len" in FAMILIES[BUILT_IN[model.name].family].sizes
    longest = _SEQ_LEN
    if "hf" in model.keys:
        revision = overrides.get("revision")
        try:
            config = hub_config(model.keys["hf"], str(revision.value) if revision else None)
        except TargetError as error:
            raise ConfigError(f"{model.text}: {error}") from None
        takes_text = "vocab_size" in config and "conv_dim" not in config
        longest = config.get("max_position_embeddings") or longest
    wanted = takes_text and not sets_any(overrides, "data_file")
    generating = dict.fromkeys(("prompt_len", "output_len"), min(_SEQ_LEN, longest) // 2)
    return generating | ({"seq_len": min(_SEQ_LEN, longest)} if wanted else {})


def _fitted_to_file(
    model: ModelArgument, keys: dict[str, Any]
) -> tuple[ModelArgument, dict[str, Any]]:
    """Give a file's sequence axes a usual length, and run the batch size that it fixes."""
    ((family, file),) = model.keys.items()
    spec = ModelSpec(name=model.name, family=family, source="", path=Path(file).expanduser())
    try:
        layout = layout_of(spec)
    except (OSError, TargetError):
        return model, keys  # Reading the config says what is wrong with the file.
    if dims := {name: _SEQ_LEN for name, _ in layout.unset() if name.lower() in _SEQUENCE_AXES}:
        print(f"note: it runs with {dims}; `--set 'dims={{...}}'` changes that", file=sys.stderr)
        model = model._replace(keys=model.keys | {"dims": dims})
    if (batch := layout.fixed_batch or 1) > 1:
        keys = keys | {"scenario": "offline", "batch_size": batch}
    return model, keys


def require_loadable(
    suite: Suite, model: ModelArgument | None, seconds: float | None = None
) -> StoredModel:
    """Build the first target's model into the cache, so that a bad one is one error, not many."""
    suite = with_commits(suite)
    stored = JobMaker(suite, this_machine(look_for_gpus=False)).measure(suite.selected[0]).model
    if read_any_facts(stored):
        return stored
    name = model.text if model else stored.instance.spec.name
    print(f"Loading {name}", flush=True)
    job = FetchJob(folder=stored.folder, model=stored, timeout=seconds)
    try:
        outcome = execute.build(job)
    except OSError as error:
        raise ConfigError(
            f"results cannot be written to {suite.results}: {error.strerror}"
        ) from None
    if not outcome.status.fails:
        return stored
    if outcome.status == Status.TIMEOUT:
        raise TargetError(f"{name} was still loading when the time ran out; raise --budget")
    raise ConfigError(f"{name} cannot be loaded: {outcome.reason} (log: {job.folder / LOG_FILE})")


def read_any_facts(stored: StoredModel) -> dict[str, Any] | None:
    """Return what is known of a built model, at any batch size, or None if it is not built."""
    file = next(stored.folder.glob("facts*.json"), None)
    return json.loads(file.read_bytes()) if file else None


def save_config(config: Native) -> Path:
    """Save a config in the working folder, under a name that no other content has."""
    kept = {key: node for key, node in config.overrides.items() if key not in _PASSING_KEYS}
    text = to_yaml(Native(config.document, kept))
    stem = config.document.value["name"].value
    for number in count(1):
        path = Path(f"{stem}.yaml" if number == 1 else f"{stem}-{number}.yaml")
        try:
            if not os.path.lexists(path):
                write_text(path, text)
            if path.is_file() and path.read_bytes() == text.encode():
                break
        except OSError as error:
            raise ConfigError(f"the config cannot be saved as {path}: {error.strerror}") from None
    return path
