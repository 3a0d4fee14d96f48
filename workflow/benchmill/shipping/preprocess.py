"""Ship what turns a user's images or texts into the model's inputs."""

from pathlib import Path
from typing import Any

from benchmill.models.tokenizer_source import class_names
from benchmill.models.tokens import load_tokenizer, read_tokens
from benchmill.runtimes.session import Request

_TOKENIZER_FILE = "tokenizer.json"


def pack_preprocessing(request: Request, folder: Path) -> dict[str, Any] | None:
    """Return the manifest's `preprocess`. The target's tokenizer is saved in the folder."""
    model, facts = request.job.model.instance, request.facts
    if model.texts is None:
        classes = {"classes": model.spec.classes} if model.spec.classes else {}
        return facts.preprocess.model_dump() | classes if facts.preprocess else None
    tokenizer, fields = load_tokenizer(model), read_tokens(request.job.model.folder).how["fields"]
    if not hasattr(tokenizer, "backend_tokenizer"):  # It runs only inside transformers.
        return None
    tokenizer.backend_tokenizer.save(str(folder / _TOKENIZER_FILE))
    measured = request.inputs[facts.input_names.index(next(iter(fields)))].shape[1]
    return {
        "tokenizer": _TOKENIZER_FILE,
        "fields": fields,
        # A tokenizer that knows no limit gives a huge number.
        "max_length": most if (most := tokenizer.model_max_length) < 2**20 else measured,
        "padding": {
            "direction": tokenizer.padding_side,
            "pad_id": tokenizer.pad_token_id,
            "pad_token": tokenizer.pad_token,
        },
        "classes": class_names(model.spec),
    }
