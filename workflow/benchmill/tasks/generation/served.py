"""The run module of a served model: what all the repeats share, and a user's view of the server."""

import asyncio
import importlib
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path
from typing import cast

from benchmill.results.files import write_text
from benchmill.results.status import TargetError
from benchmill.spec.hashing import digest
from benchmill.spec.jobs import MeasureJob
from benchmill.spec.model import ModelSpec
from benchmill.tasks.generation.client import Client
from benchmill.tasks.generation.probe import CountTokens, Dialect, probe
from benchmill.tasks.generation.prompts import MadeUpPrompts, OwnPrompts
from benchmill.tasks.generation.spec import GenerationSettings
from benchmill.tasks.generation.stream import Reply

_DIALECT_FILE = "dialect.json"


class Server:
    """The endpoint as a driver sees it: `ask` sends the next prompt."""

    def __init__(self, job: MeasureJob) -> None:
        model, self.settings = _parts(job)
        self.dialect = Dialect.model_validate_json((job.scratch / _DIALECT_FILE).read_bytes())
        self.count_tokens = _token_counter(model)
        self.client = Client(model, self.settings, self.dialect.keep_alive)
        self.client.length_field = self.dialect.length_field
        self.client.fields = self.dialect.fields
        self._prompts: Iterator[str]
        self.own_prompts: OwnPrompts | None = None
        if texts := self.settings.texts():
            key = digest([job.target.server_columns, texts])
            bookmark = job.model.folder.parents[1] / "prompts" / f"{key}.json"
            self._prompts = self.own_prompts = OwnPrompts(texts, bookmark)
            self.client.prompts_are_private = True
        else:
            made_up = MadeUpPrompts(self.settings.prompt_tokens)
            self._prompts = map(made_up.of, repeat(self.dialect.words))

    async def ask(self, scheduled: int | None = None) -> Reply:
        prompt = next(self._prompts)
        return await self.client.generate(prompt, self.settings.output_tokens, scheduled)

    async def ask_patiently(self) -> Reply:
        """Send the next prompt, and wait out a rate limit."""
        prompt = next(self._prompts)
        return await self.client.generate_patiently(prompt, self.settings.output_tokens)


def preload(job: MeasureJob) -> None:
    if (endpoint := _parts(job)[0].endpoint) and endpoint.tokenizer:
        importlib.import_module("tokenizers")


def prepare(job: MeasureJob) -> None:
    model, settings = _parts(job)

    async def find_dialect() -> Dialect:
        count_tokens = _token_counter(model)
        async with Client(model, settings, keep_alive=None) as client:
            return await probe(client, settings, model.source, count_tokens, settings.texts())

    write_text(job.scratch / _DIALECT_FILE, asyncio.run(find_dialect()).model_dump_json())


def _parts(job: MeasureJob) -> tuple[ModelSpec, GenerationSettings]:
    return job.model.instance.spec, cast(GenerationSettings, job.target.settings)


def _token_counter(model: ModelSpec) -> CountTokens | None:
    if not (name := model.endpoint and model.endpoint.tokenizer):
        return None
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        file = name
        if not Path(name).is_absolute():
            file = hf_hub_download(name, "tokenizer.json", revision=model.tokenizer_commit)
        tokenizer = Tokenizer.from_file(file)
    except Exception as error:  # The library raises no narrower class.
        raise TargetError(f"the tokenizer {name} cannot be loaded: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))
