"""Models on the Hugging Face hub: which commit is meant, and where its files are. No torch."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmill.models.hf_config import kernel_problem, read_json
from benchmill.results.files import write_text
from benchmill.results.status import TargetError
from benchmill.spec.hashing import digest
from benchmill.spec.model import ModelSpec

_SETTINGS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.spm", "*.codes")
_WEIGHTS = (
    ("model.safetensors", "model*-of-*.safetensors"),
    ("pytorch_model.bin", "pytorch_model*-of-*.bin"),
)
_TOKENIZER_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json")
_ASK_TIMM = (
    "import sys, timm; config = timm.get_pretrained_cfg(sys.argv[1], allow_unregistered=False); "
    "print(config.hf_hub_id or '')"
)


class NotOnHub(TargetError):
    """The hub answered that it has no such model, revision or file."""


def pinned(spec: ModelSpec) -> ModelSpec:
    """Return the model with the commits that its names on the hub stand for now."""
    commits: dict[str, str | None] = {}
    if spec.commit is None and spec.family == "hf" and not spec.path:
        commits["commit"] = _commit(spec.source, spec.revision)
        if problem := kernel_problem(hub_config(spec.source, commits["commit"])):
            raise TargetError(f"{spec.source} {problem}")
    elif spec.commit is None and spec.family == "timm" and spec.weights == "pretrained":
        commits["commit"] = _timm_commit(spec)
    tokenizer = spec.endpoint.tokenizer if spec.endpoint else spec.tokenizer
    if tokenizer and not Path(tokenizer).is_absolute() and spec.tokenizer_commit is None:
        commits["tokenizer_commit"] = _commit(tokenizer, None, _TOKENIZER_FILES)
    return spec.model_copy(update=commits)


@contextmanager
def only_cached() -> Iterator[None]:
    """Answer from the hub's local cache, and contact nothing."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def folder_of(spec: ModelSpec, weights: bool = False) -> Path:
    """Return the folder of an `hf` model. Its weights are downloaded only if they are asked for."""
    if spec.path:
        return spec.path
    revision = spec.commit or spec.revision
    folder = _snapshot(spec.source, revision, _SETTINGS)
    for patterns in _WEIGHTS if weights else ():
        _snapshot(spec.source, revision, patterns)
        if any(file for pattern in patterns for file in folder.glob(pattern)):
            break
    return folder


def weights_file_of(spec: ModelSpec, part: str) -> Path:
    """Return the weights in a subfolder of an `hf` model."""
    for name, _ in _WEIGHTS:
        file = f"{part}/{name}"
        folder = spec.path or _snapshot(spec.source, spec.commit or spec.revision, (file,))
        if (folder / file).is_file():
            return folder / file
    raise TargetError(f"{spec.path or spec.source} has no weights in {part}")


def tokenizer_folder_of(spec: ModelSpec) -> Path:
    """Return the folder of the hub id under `tokenizer`, or else that of an `hf` model."""
    if spec.tokenizer:
        return _snapshot(spec.tokenizer, spec.tokenizer_commit, _SETTINGS)
    return folder_of(spec)


def hub_config(model: str, revision: str | None = None) -> dict[str, Any]:
    """Return the config.json of a folder or of a hub id."""
    file = Path(model).expanduser() / "config.json"
    return read_json(file if file.is_file() else _download(model, revision, "config.json"))


def timm_place(spec: ModelSpec) -> tuple[str, str | None] | None:
    """Return the hub id or the folder in timm's `hf-hub:ID@revision`, and the revision to load."""
    place, _, revision = spec.source.partition(":")[2].partition("@")
    return (place, spec.commit or spec.revision or revision or None) if place else None


def _commit(model: str, revision: str | None, files: Sequence[str] = ("config.json",)) -> str:
    """The hub's cache keeps each file in a folder that is named after its commit."""
    for file in files[:-1]:
        with suppress(NotOnHub):
            return _download(model, revision, file).parent.name
    return _download(model, revision, files[-1]).parent.name


def _timm_commit(spec: ModelSpec) -> str | None:
    """Return None for weights that are not on the hub."""
    if place := timm_place(spec):
        return None if spec.source.startswith("local-dir:") else _commit(*place)
    name, revision = spec.source, spec.revision
    if "." in name:
        with suppress(NotOnHub):
            return _commit(f"timm/{name}", revision)
    if not (model := _timm_hub_id(name)) and revision:
        raise TargetError(f"the weights of {name} are not on the hub, so it has no `revision`")
    return _commit(model, revision) if model else None


def _timm_hub_id(name: str) -> str:
    """Only timm knows a model's default tag. Importing it takes seconds, so the answer is kept."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    kept = Path(HF_ASSETS_CACHE, "benchmill", f"timm-{version('timm')}", digest(name))
    if kept.is_file():
        return kept.read_text()
    asked = subprocess.run([sys.executable, "-Pc", _ASK_TIMM, name], capture_output=True, text=True)
    if asked.returncode:
        raise TargetError(f"timm has no pretrained {name}: {asked.stderr.splitlines()[-1]}")
    with suppress(OSError):  # A shared cache may be read-only.
        write_text(kept, asked.stdout.strip())
    return asked.stdout.strip()


def _download(model: str, revision: str | None, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    with _asking_hub(model, revision):
        return Path(hf_hub_download(model, file, revision=revision))


@cache
def _snapshot(model: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    with _asking_hub(model, revision):
        return Path(snapshot_download(model, revision=revision, allow_patterns=list(patterns)))


@contextmanager
def _asking_hub(model: str, revision: str | None) -> Iterator[None]:
    """Turn the hub's errors into one line that says what to do."""
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import disable_progress_bars, logging

    disable_progress_bars()
    logging.set_verbosity_error()  # It would log each of its retries.
    try:
        yield
    except errors.HFValidationError:
        raise TargetError("it is neither a folder with a config.json nor a hub id") from None
    except (OSError, errors.HTTPError) as error:
        answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        status = answer.response.status_code if isinstance(answer, errors.HfHubHTTPError) else 500
        if isinstance(answer, errors.GatedRepoError):
            raise TargetError(
                f"{model} is gated: accept its licence on the hub, and set HF_TOKEN"
            ) from None
        if isinstance(answer, errors.RevisionNotFoundError):
            raise NotOnHub(f"the hub has no revision {revision!r} of {model}") from None
        if status == 429:
            raise TargetError(
                "the hub is limiting requests (HTTP 429); try again later, or set HF_TOKEN"
            ) from None
        if status < 500:
            raise NotOnHub(
                f"the hub has no model {model} with a config.json, or it needs a login through "
                f"HF_TOKEN (HTTP {status})"
            ) from None
        if isinstance(error, OSError) and error.errno and error.filename:
            raise  # The local cache is at fault, as on a full disk.
        raise TargetError(
            f"the hub at {constants.ENDPOINT} cannot be reached, and the model is not in its "
            f"local cache: {answer or error}"
        ) from None
