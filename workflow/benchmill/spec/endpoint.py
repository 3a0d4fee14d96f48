"""A server that speaks OpenAI's API."""

import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import Field

from benchmill.spec.secrets import RequestFields
from benchmill.spec.values import Frozen

# The fields that limit a reply's tokens. Ollama has only the first, and OpenAI's newer models
# only the second.
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens")
LOOPBACK = "127.0.0.1"
# vLLM sends usage statistics unless it is told not to.
NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
PORT = "port"
_PLACEHOLDER = re.compile(r"(?<![{$])\{([A-Za-z_]\w*)\}")

Argument = bool | int | float | str | None


class Endpoint(Frozen):
    url: str
    """The base of its routes, such as http://127.0.0.1:8000/v1. Empty until `command` has run."""
    command: tuple[str, ...] = ()
    """What starts the server, if benchmill does, with placeholders such as `{port}`."""
    folder: Path | None = None
    """Where `command` runs."""
    tokenizer: str | None = None
    """A Hugging Face id, or the absolute path of a tokenizer.json."""
    api_key_env: str | None = None
    proxy: str | None = None
    extra_body: RequestFields = Field(default_factory=dict)

    @property
    def placeholders(self) -> list[str]:
        return [name for word in self.command for name in _PLACEHOLDER.findall(word)]

    def command_with(self, values: Mapping[str, Argument]) -> list[str]:
        """Fill in the placeholders. A word with None or False in it goes, and so does the flag
        whose value it is. Of a flag and True, the flag stays."""
        words: list[str] = []
        for before, word in zip(("", *self.command), self.command, strict=False):
            given = [values[name] for name in _PLACEHOLDER.findall(word)]
            is_flag = before.startswith("-") and not ("=" in before or _PLACEHOLDER.search(before))
            has_flag = is_flag and not word.startswith("-")
            if any(value is None or value is False for value in given):
                words = words[:-1] if has_flag else words
            elif not (has_flag and _PLACEHOLDER.fullmatch(word) and given[0] is True):
                words.append(_PLACEHOLDER.sub(lambda found: str(values[found[1]]), word))
        return words

    @property
    def exposes_key(self) -> bool:
        """Whether the key leaves this machine unencrypted."""
        hosts = (urlsplit(url).hostname or "" for url in (self.url, self.proxy or self.url))
        local = all(re.fullmatch(r"localhost|127(\.\d+){3}|::1", host) for host in hosts)
        return bool(self.api_key_env) and urlsplit(self.url).scheme == "http" and not local

    @property
    def columns(self) -> dict[str, str]:
        """The columns that say where a row was measured, unless that is this machine."""
        if self.command:
            return {}
        host = urlsplit(self.url).hostname or ""
        return {"node": host, "device": "endpoint", "device_name": self.url}
