"""A model under `models` that a server runs."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import JsonValue, TypeAdapter, ValidationError

from benchmill.config.document import Node
from benchmill.spec.endpoint import LENGTH_FIELDS, PORT, Endpoint
from benchmill.spec.model import ModelSpec

SERVE_KEYS = ("served_model", "reference", "tokenizer", "api_key_env", "extra_body")
ENDPOINT_KEYS = (*SERVE_KEYS, "proxy")
_SECRET_FLAG = re.compile(r"-hft|-*[\w-]*(api.?key|hf.token|password|secret)(?==|$)", re.IGNORECASE)
_EXAMPLES = {"endpoint": "http://127.0.0.1:8000/v1", "proxy": "http://127.0.0.1:3128"}
_ROUTE = re.compile(r"(/chat)?/completions$")
_OWN_FIELDS = ("model", "messages", "prompt", "stream", "n")


def read_endpoint(name: str, keys: Any, entries: Mapping[str, Node], base: Path) -> ModelSpec:
    """`keys` are the model's validated keys. No message repeats a value that may be a secret."""
    if keys.served_model is None:
        raise entries["serve" if keys.serve else "endpoint"].error(
            f"the model {name!r} needs a `served_model`: the name that the server knows it by"
        )
    if keys.api_key_env and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", keys.api_key_env):
        raise entries["api_key_env"].error(
            "api_key_env must be the name of the environment variable that holds the key, such as "
            "OPENAI_API_KEY, and not the key itself"
        )
    endpoint = Endpoint(
        url="" if keys.serve else _base_url("endpoint", keys.endpoint, entries),
        command=keys.serve or (),
        folder=base if keys.serve else None,
        proxy=keys.proxy and _base_url("proxy", keys.proxy, entries),
        tokenizer=keys.tokenizer and _tokenizer(keys.tokenizer, entries["tokenizer"], base),
        api_key_env=keys.api_key_env,
        extra_body=_extra_body(keys.extra_body, entries["extra_body"]) if keys.extra_body else {},
    )
    if endpoint.command:
        _check_command(endpoint, entries["serve"])
    return ModelSpec(name=name, family="endpoint", source=keys.served_model, endpoint=endpoint)


def _check_command(endpoint: Endpoint, node: Node) -> None:
    example = '[llama-server, --model, smol.gguf, --host, 127.0.0.1, --port, "{port}"]'
    if not isinstance(node.value, list) or any("\0" in word for word in endpoint.command):
        raise node.error(f"serve runs with no shell, so it is a list of words, such as {example}")
    if PORT not in endpoint.placeholders:
        raise node.error(f'serve needs "{{{PORT}}}" where the port goes, as in {example}')
    if flag := next(filter(None, map(_SECRET_FLAG.match, endpoint.command)), None):
        raise node.error(
            f"serve is saved with the results, so it may not hold {flag[0]}; give the server its "
            "secrets in environment variables"
        )


def _base_url(key: str, text: str, entries: Mapping[str, Node]) -> str:
    node = entries[key]
    try:
        parts = urlsplit(text := text.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise node.error(f"{key} must be a URL such as {_EXAMPLES[key]}")
    if "api-version=" in parts.query:
        raise node.error("for Azure, endpoint is https://RESOURCE.openai.azure.com/openai/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise node.error(
            f"{key} is saved with the results, so it may hold no password and no query; name "
            "the variable that holds a key with `api_key_env`"
        )
    if route := _ROUTE.search(text := text.rstrip("/")):
        raise node.error(f"endpoint is the base of the routes; leave out {route[0]}")
    return text


def _tokenizer(text: str, node: Node, base: Path) -> str:
    path = (base / Path(text).expanduser()).absolute()
    if not path.exists() and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text):
        return text
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.is_file():
        raise node.error(f"tokenizer: there is no file {file}")
    return str(file)


def _extra_body(fields: dict[str, Any], node: Node) -> dict[str, Any]:
    if taken := [name for name in _OWN_FIELDS if name in fields]:
        raise node.error(f"extra_body may not set {taken[0]!r}, which benchmill sets itself")
    if taken := [name for name in LENGTH_FIELDS if name in fields]:
        raise node.error(
            f"extra_body may not set {taken[0]!r}: `output_len` gives the length, and benchmill "
            "finds the field that the server takes"
        )
    try:
        TypeAdapter(JsonValue).validate_python(fields)
    except ValidationError:
        raise node.error("extra_body may hold only what JSON can") from None
    return fields
