"""A server that speaks OpenAI's API."""

from urllib.parse import urlsplit

from pydantic import Field

from benchmill.spec.secrets import RequestFields
from benchmill.spec.values import Frozen


class Endpoint(Frozen):
    url: str
    """The base of its routes, such as http://127.0.0.1:8000/v1."""
    tokenizer: str | None = None
    """A Hugging Face id, or the absolute path of a tokenizer.json."""
    api_key_env: str | None = None
    extra_body: RequestFields = Field(default_factory=dict)

    @property
    def columns(self) -> dict[str, str]:
        """The columns that say where a row was measured."""
        host = urlsplit(self.url).hostname or ""
        return {"node": host, "device": "endpoint", "device_name": self.url}
