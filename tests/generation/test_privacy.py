"""Whatever a server repeats, neither a user's prompt nor the key is in what benchmill says."""

import base64
import html
import json
import re
from urllib.parse import quote

import pytest

from benchmill.data.chats import Chat
from benchmill.results.status import TargetError
from benchmill.tasks.generation import prompts, served
from benchmill.tasks.generation.redaction import safe_words, texts_in
from tests.doubles.llm_server import serving
from tests.generation.support import measure_served, served_job

PROMPT = 'Patient "Zoë Quillfeather" <born 19840317>\nhas glaucoma; 緑内障 is her diagnosis'
KEY = "sk-MADE/UP+0123456789=="
ECHOES = {
    "whole": lambda text: text,
    "escaped": json.dumps,
    "escaped twice": lambda text: json.dumps(json.dumps(text)),
    "repr": lambda text: repr(text.encode()),
    "cut short": lambda text: f"{text[:20]}...",
    "its middle": lambda text: f"{text[2:21]}...{text[-22:-3]}",
    "upper case": str.upper,
    "in a URL": quote,
    "in HTML": html.escape,
    "base64": lambda text: base64.b64encode(text.encode()).decode(),
    "as numbers": lambda text: str(list(text.encode())),
}


@pytest.mark.parametrize("echo", ECHOES)
def test_only_the_servers_own_words_are_kept(echo):
    said = safe_words(f"cannot read {ECHOES[echo](PROMPT)} (limit is 4096 tokens)", "", [PROMPT])
    assert said == "cannot read [...] (limit is 4096 tokens)"


@pytest.mark.parametrize(
    "echo",
    [quote(KEY), quote(KEY, safe=""), quote(KEY, safe="").replace("%2F", "%2f"), KEY[:15], KEY],
)
def test_the_key_is_masked_in_any_form(echo):
    assert re.fullmatch(r"bad key \*+ given", safe_words(f"bad key {echo} given", KEY, []))


def test_a_key_in_a_redirect_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("GIVEN", KEY)
    target = f"http://127.0.0.1:1/{quote(KEY, safe='')}/login?next={quote(quote(KEY, safe=''))}"
    with serving(redirect=target) as server, pytest.raises(TargetError) as error:
        served.prepare(served_job(tmp_path, server.url, {"api_key_env": "GIVEN"}))
    assert re.search(r"redirects to: http://127.0.0.1:1/\*+/login$", str(error.value))


def fastapi(text):
    return {"detail": [{"loc": ["body", "messages"], "msg": "Value error", "input": text}]}


@pytest.mark.parametrize("body", [fastapi, lambda text: {"error": f"Value error near {text}"}])
@pytest.mark.parametrize("longest", [True, False])
def test_a_refused_prompt_is_in_no_reason(tmp_path, monkeypatch, body, longest):
    """The longest prompt is refused in the probe, and any other under load.

    The random words that benchmill adds to a prompt are no secret, so the server's own stay.
    """
    monkeypatch.setattr(prompts, "WORDS", ["value", "error"])
    texts = [PROMPT, "Name a river. " * (1 if longest else 20)]
    (tmp_path / "p.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in texts))
    with serving(ttft=0, tpot=0, refusal=lambda text: "Zoë" in text and body(text)) as server:
        try:
            found = measure_served(tmp_path, server.url, data_file="p.jsonl", max_error_rate=0.9)
            said = found.case.model_dump_json()
        except TargetError as error:
            said = str(error)
    assert re.search("422 .*Value error", said)
    assert not re.search("Patient|Zo|Quill|1984|glaucoma|緑|diagnosis", said)


def test_a_later_turn_keeps_the_chat_and_the_reply_private(monkeypatch):
    monkeypatch.setattr(prompts, "WORDS", ["value"])
    said = zip(["user", "assistant", "user"], ["Glaucoma?", "Recorded.", "Why?"], strict=True)
    chat = Chat(1, [{"role": role, "content": text} for role, text in said], 4, {"stop": "Zoë"})
    own = prompts.OwnPrompts([chat], lambda *_: 4, 0, None)
    own.next()
    own.answered(own.next(), "Drops.")  # The second lap, which has made-up words.
    assert "value" in (later := own.next()).text
    assert set(texts_in(later.private)) == {"Glaucoma?", "Recorded.", "Drops.", "Why?", "Zoë"}
