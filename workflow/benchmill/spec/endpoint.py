"""A server that speaks OpenAI's API."""

import re
from urllib.parse import urlsplit

from pydantic import Field

from benchmill.spec.secrets import RequestFields
from benchmill.spec.values import Frozen

# The fields that limit a reply's tokens. Ollama has only the first, and OpenAI's newer models
# only the second.
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens")


class Endpoint(Frozen):
    url: str
    """The base of its routes, such as http://127.0.0.1:8000/v1."""
    tokenizer: str | None = None
    """A Hugging Face id, or the absolute path of a tokenizer.json."""
    api_key_env: str | None = None
    proxy: str | None = None
    extra_body: RequestFields = Field(default_factory=dict)

    @property
    def exposes_key(self) -> bool:
        """Whether the key leaves this machine unencrypted."""
        hosts = (urlsplit(url).hostname or "" for url in (self.url, self.proxy or self.url))
        local = all(re.fullmatch(r"localhost|127(\.\d+){3}|::1", host) for host in hosts)
        return bool(self.api_key_env) and urlsplit(self.url).scheme == "http" and not local

    @property
    def columns(self) -> dict[str, str]:
        """The columns that say where a row was measured."""
        host = urlsplit(self.url).hostname or ""
        return {"node": host, "device": "endpoint", "device_name": self.url}
