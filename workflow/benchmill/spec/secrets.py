"""Keep the values of `env` and `extra_body` that may be secrets out of all that is written.

In memory, a target has the real values. Its JSON has a placeholder for each, and a process that
knows the value passes it on in its environment, which jobs inherit, under Slurm too.
"""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any
from urllib.parse import quote, quote_plus

from pydantic import AfterValidator, PlainSerializer

from benchmill.spec.hashing import digest
from benchmill.spec.values import Name, Text

SECRET_KEYS = ("env", "extra_body")
REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
"""In a config, a value that stands for that of an environment variable."""
_PLACEHOLDER = re.compile(r"<hidden ([0-9a-f]{6})>")
_PASSED_ON = "BENCHMILL_SECRET_"

_CREDENTIAL = re.compile(
    r"token(?!s|iz|_id)|key|secret|pass|pwd|auth|cred|cookie|session|licen[cs]e|(^|_)(pin|otp)(_|$)",
    re.IGNORECASE,
)
_INHERITED_CREDENTIAL = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)$")
_SWITCH = re.compile(r"|[01]|true|false|yes|no|on|off|none", re.IGNORECASE)
_SMALL_NUMBERS = re.compile(r"-?\d{1,5}([.,:-]\d{1,5})*")
# Settings of the libraries that benchmill runs, search paths, and the choices of OpenAI's API.
_SETTING = re.compile(
    r"^(BENCHMILL|CUBLAS|CUDA|CUDNN|DNNL|FI|GLOO|GOMP|HIP|HSA|KMP|LC|LD|MALLOC|MKL|NCCL|NVIDIA|OMP"
    r"|ONEDNN|OPENBLAS|ORT|OV|PYTORCH|RCCL|ROCR|TORCH|TORCHINDUCTOR|TRITON|TRT|UCX)_"
    r"|^(LANG|TZ|GLIBC_TUNABLES)$|(PATH|DIR|_HOME|_CACHE)$"
    r"|(^|_)(effort|service_tier|tool_choice|type|verbosity)$"
)
_URL_OR_RANDOM = re.compile(r"://|@|[A-Za-z0-9]{20}")
# Masking a shorter value would garble a message, and give the value away.
_MIN_MASKED = 4

Change = Callable[[str, Any], Any]
"""It takes a value's name and the value, and returns what to put in its place."""


def may_be_secret(name: str, value: object) -> bool:
    """Only what is plainly a setting is none."""
    if _SWITCH.fullmatch(text := str(value)) or REFERENCE.fullmatch(text):
        return False
    if _CREDENTIAL.search(name):
        return True
    if _SMALL_NUMBERS.fullmatch(text) or isinstance(value, float):
        return False
    return not _SETTING.search(name) or bool(_URL_OR_RANDOM.search(text))


def hidden(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return an `env` or an `extra_body` with a placeholder for each possible secret."""
    return _changed(values, _placeholder)


def secrets_in(values: Mapping[str, Any]) -> list[str]:
    """Return the values that `hidden` replaces."""
    found: list[str] = []
    _changed(values, lambda name, value: found.extend([str(value)] * may_be_secret(name, value)))
    return found


def missing_secret(values: Mapping[str, Any]) -> str | None:
    """For the `env` of a stored job: say which variable to set, if a value is no longer known."""
    for name, value in values.items():
        if _PLACEHOLDER.fullmatch(value):
            return (
                f"the value of {name} in `env` was not saved, since it may be a secret; set "
                f"{name} in the environment to the value that the run had"
            )
    return None


def redacted(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config that reads each possible secret from the environment, as `${NAME}`."""
    return _redacted(config)[0]


def secrets_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `redacted` takes out of a config, by the variables that stand for it."""
    return _redacted(config)[1]


def masked(text: str, more: Iterable[object] = ()) -> str:
    """Star out the secrets that this process knows of, and `more`. The text keeps its size."""
    known = list(more)
    for name, value in os.environ.items():
        if name.startswith(_PASSED_ON):
            known.append(json.loads(value))
        elif _INHERITED_CREDENTIAL.search(name) and may_be_secret(name, value):
            known.append(value)
    forms = {form for value in known for form in _forms(str(value).strip())}
    for form in sorted(forms, key=len, reverse=True):
        text = re.sub(_pattern(form), lambda found: "*" * len(found[0].encode()), text)
    return text


def _forms(value: str) -> set[str]:
    """Return a value as it reads in a message, a URL, JSON or a repr, and what follows a scheme."""
    if len(value) < _MIN_MASKED:
        return set()
    in_json = json.dumps(value)[1:-1]
    forms = {value, quote(value), quote(value, safe=""), quote_plus(value), repr(value)[1:-1]}
    forms |= {in_json, in_json.replace("/", r"\/")}
    inner = re.fullmatch(r"(?:Bearer|Basic) (.+)|\w+://[^:/]*:(.+)@.*", value)
    return forms | _forms(inner[1] or inner[2]) if inner else forms


def _pattern(form: str) -> str:
    pattern = re.sub(r"%[0-9A-F]{2}", r"(?i:\g<0>)", re.escape(form))
    return rf"(?<![^\W_]){pattern}(?![^\W_])" if len(form) < 2 * _MIN_MASKED else pattern


def _changed(value: Any, change: Change, name: str = "") -> Any:
    """Apply `change` to each scalar. One inside a mapping is named by the keys that lead to it."""
    if isinstance(value, Mapping):
        prefix = name and f"{name}_"
        return {key: _changed(item, change, f"{prefix}{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_changed(item, change, name) for item in value]
    return change(name, value)


def _placeholder(name: str, value: Any) -> Any:
    if _PLACEHOLDER.fullmatch(str(value)) or not may_be_secret(name, value):
        return value
    return f"<hidden {digest(value, 6)}>"


def _pass_on(name: str, value: Any) -> Any:
    if (placeholder := _placeholder(name, value)) != value:
        os.environ[_PASSED_ON + digest([name, placeholder])] = json.dumps(value)
    return placeholder


def _recover(name: str, value: Any) -> Any:
    """Return a placeholder's value, or the placeholder where this process was not given it."""
    if not _PLACEHOLDER.fullmatch(str(value)):
        _pass_on(name, value)  # `tune` reads the jobs that the processes it starts have written.
        return value
    if passed_on := os.environ.get(_PASSED_ON + digest([name, value])):
        return json.loads(passed_on)
    # After the run, a credential may have been renewed. Any other value may decide what runs.
    given = os.environ.get(name)
    return (
        given
        if given and (_CREDENTIAL.search(name) or _placeholder(name, given) == value)
        else value
    )


def _redacted(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    secrets: dict[str, Any] = {}

    def reference(name: str, value: Any) -> Any:
        if not may_be_secret(name, value):
            return value
        variable = stem = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
        number = 1
        while secrets.setdefault(variable, value) != value:
            variable = f"{stem}_{(number := number + 1)}"
        return f"${{{variable}}}"

    def within(value: Any, depth: int) -> Any:
        """`depth` mappings further down, keys are settings. Above, they are the user's names."""
        if isinstance(value, list):
            return [within(item, depth) for item in value]
        if not isinstance(value, Mapping):
            return value
        if depth:
            return {key: within(item, depth - 1) for key, item in value.items()}
        return {
            key: _changed(item, reference) if _plain_key(key) in SECRET_KEYS else item
            for key, item in value.items()
        }

    # An `x-` key only holds anchors, whose values are in place wherever they were used.
    kept = {key: value for key, value in config.items() if key[:2].lower() != "x-"}
    return {k: within(v, int(_plain_key(k) != "defaults")) for k, v in kept.items()}, secrets


def _plain_key(key: str) -> str:
    return unicodedata.normalize("NFKC", key).strip().lower().replace("-", "_")


_READ = AfterValidator(lambda values: _changed(values, _recover))
_WRITE = PlainSerializer(lambda values: _changed(values, _pass_on), when_used="json")

Environment = Annotated[dict[Name, Text], _READ, _WRITE]
RequestFields = Annotated[dict[str, Any], _READ, _WRITE]
