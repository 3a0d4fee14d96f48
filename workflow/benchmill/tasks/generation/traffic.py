"""What planning needs to know of a server's command and traffic: their problems, and notes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from benchmill.data.chats import FORMATS, Chat, holds_chats, read_chats
from benchmill.data.traces import TraceFacts, facts_of
from benchmill.results.status import TargetError
from benchmill.spec.endpoint import PORT, Argument, Endpoint
from benchmill.spec.task import Contradiction

# A config is read by every command, so only this much of a trace is checked then. All that will
# be replayed is checked before the load.
_PLANNED_REQUESTS = 50_000
MAX_REPLAYED = 1_000_000


def check_arguments(model: str, endpoint: Endpoint, arguments: Mapping[str, Argument]) -> None:
    wanted = [name for name in endpoint.placeholders if name != PORT]
    for name in (name for name in wanted if name not in arguments):
        raise Contradiction(
            "serve_args", f"{model} has {{{name}}} in `serve`; give it in serve_args"
        )
    for name in (name for name in arguments if name not in wanted):
        why = "benchmill chooses it" if name == PORT else f"{model} has no {{{name}}} in `serve`"
        raise Contradiction("serve_args", f"serve_args may not set {name!r}, since {why}")


def chats_in(file: Path, column: str | None) -> Sequence[Chat]:
    """Return the chats that ask for a reply."""
    if not (file.is_file() and holds_chats(file)):
        raise Contradiction("data_file", f"{file} is no {FORMATS} file")
    try:
        return [chat for chat in read_chats(file, column).chats if chat.turns()]
    except TargetError as error:
        raise Contradiction("data_file", str(error)) from None


def has_lengths(file: Path, column: str | None) -> bool:
    """Tell whether any row gives its reply's length, or the reply itself."""
    with suppress(Contradiction):
        replied = (x for chat in chats_in(file, column) for x in chat.messages)
        given = any(chat.output_len for chat in chats_in(file, column))
        return given or any(x["role"] == "assistant" and x["content"] for x in replied)
    return False


def start_of_trace(file: Path) -> TraceFacts:
    if not file.is_file():
        raise Contradiction("trace", f"trace: there is no file {file}")
    try:
        return facts_of(file, _PLANNED_REQUESTS)
    except TargetError as error:
        raise Contradiction("trace", str(error)) from None


def chat_notes(file: Path, column: str | None, output_len: int | None) -> Iterator[str]:
    """`output_len` is the benchmark's, if it gives a number."""
    chats, unused = read_chats(file, column)
    if unused:
        advice = "; for a schedule, use `trace`" * ("timestamp" in unused)
        yield f"{file.name} has {_listed(unused)}, which the load does not follow{advice}"
    if output_len and has_lengths(file, column):
        yield f"output_len: {output_len} replaces the lengths of the replies in {file.name}"
    if silent := sum(not chat.turns() for chat in chats):
        yield f"{silent:,} of the chats in {file.name} ask for no reply, and are not sent"


def trace_notes(file: Path, time_scale: float | None) -> Iterator[str]:
    """Without a `time_scale`, a rate decides the schedule."""
    facts = start_of_trace(file)
    first = "first " * (facts.requests == _PLANNED_REQUESTS)
    if time_scale:
        seconds = facts.seconds * time_scale
        span = f"{seconds:,.1f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
        yield (
            f"the {first}{facts.requests:,} requests of {file.name} take {span} to replay; `steps` "
            "replays only so many"
        )
    if facts.unused:
        yield f"{file.name} has {_listed([*facts.unused])}, which the load does not follow"
    if facts.empty:
        yield f"{file.name} has {facts.empty:,} rows with 0 tokens, which are not sent"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name[:40]}`" for name in names[:20])
