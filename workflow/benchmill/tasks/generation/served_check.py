"""Judge the greedy replies among the timed ones. docs/generation.md gives the rules.

Equal text would be the wrong test: batching changes the rounding, a near tie flips, and all that
follows differs.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel
from scipy.special import bdtrc

from benchmill.results.files import write_text
from benchmill.results.samples import Findings
from benchmill.results.status import Invalid
from benchmill.tasks.generation.prompts import Prompt, common_start
from benchmill.tasks.generation.stream import Reply

# The limits on `served_error`. docs/generation.md has the measurements behind them.
LIMITS = {"fp32": 0.01, "fp16": 0.01, "bf16": 0.01, "int8": 0.05, "int4": 0.6}
# One near tie must not decide, so a mean counts as one over at least so many tokens.
_MIN_TOKENS = 100
# A single reply may be this many times worse than the limit on all of them.
_ONE_REPLY = 4
_MAX_IDLE_PROBES, _IDLE_TOKENS = 8, 32
# The chance that rounding flips a token is taken to be at most this.
_FLIP_CHANCE, _ALPHA = 0.1, 1e-3
_TALLY_FILE = "checked.json"
# With these the server does not choose among all tokens.
_CONSTRAINTS = ("response_format", "logit_bias", "grammar", "json_schema", "structured_outputs")


class Probe(NamedTuple):
    prompt: Prompt
    reply: Reply
    fields: dict[str, Any]
    """Those of its request."""

    @property
    def is_plain(self) -> bool:
        """Whether the reply's text is all that the model chose, so a reference can follow it."""
        parsed = self.reply.thoughts or self.reply.reasoning_tokens or self.reply.calls_tool
        return not (parsed or any(map(self.fields.get, _CONSTRAINTS)))


class ScoredReply(NamedTuple):
    margins: Sequence[float]
    """For each token, the reference's best logit less its logit for that token."""
    prompt_tokens: int
    served_prompt_tokens: int | None


class ProbeTotals(BaseModel):
    """What the repeats so far have found."""

    margin: float = 0.0
    tokens: int = 0
    departed: int = 0
    """The replies that left the idle server's."""
    compared: int = 0
    """Their chunks, up to and including the first that differed."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        file = folder / _TALLY_FILE
        return cls.model_validate_json(file.read_bytes()) if file.exists() else cls()

    def save(self, folder: Path) -> None:
        write_text(folder / _TALLY_FILE, self.model_dump_json())


def spread(probes: Sequence[Probe], most: int) -> list[Probe]:
    """Return at most so many, from all over the load."""
    count = min(most, len(probes))
    return [probes[len(probes) * n // count] for n in range(count)]


def judge_scores(scored: Sequence[ScoredReply], limit: float, tally: ProbeTotals) -> Findings:
    if not (scored := [each for each in scored if each.margins]):
        return Findings()
    margin, tokens = sum(sum(x.margins) for x in scored), sum(len(x.margins) for x in scored)
    tally.margin, tally.tokens = tally.margin + margin, tally.tokens + tokens
    worst = max(scored, key=lambda each: sum(each.margins))
    if tally.margin > limit * max(tally.tokens, _MIN_TOKENS):
        found = f"served_error is {tally.margin / tally.tokens:.3g} over {tally.tokens:,} tokens"
    elif sum(worst.margins) > _ONE_REPLY * limit * _MIN_TOKENS:
        found = f"one reply has a served_error of {sum(worst.margins) / len(worst.margins):.3g}"
    else:
        evidence = {"probes": len(scored), "probed_tokens": tokens, "error_limit": limit}
        return Findings(metrics={"served_error": margin / tokens}, evidence=evidence)
    cause = "Its weights may be other ones, or quantized (set `precision`), or its replies mixed up"
    if worst.served_prompt_tokens not in (None, worst.prompt_tokens):
        cause = (
            f"It read {worst.served_prompt_tokens:,} tokens of a prompt that has "
            f"{worst.prompt_tokens:,}, so its chat template differs or its context is cut"
        )
    raise Invalid(
        f"the server's tokens are not the reference's: {found}, and the limit is {limit:g}. {cause}"
    )


async def compare_with_idle(
    probes: Sequence[Probe], ask: Callable[[Prompt], Awaitable[Reply]], tally: ProbeTotals
) -> Findings:
    """Ask the idle server again, and count how soon each reply under load left its text."""
    compared = departed = asked = 0
    for prompt, reply, _ in spread(probes, _MAX_IDLE_PROBES):
        short = replace(prompt, tokens=min(prompt.tokens, _IDLE_TOKENS))
        if (idle := await ask(short)).error:
            continue
        asked += 1
        same, differs = _agreement(reply, idle)
        # A server that does not repeat itself when it is idle says nothing about its load.
        if differs and _agreement(await ask(short), idle)[0] > same:
            compared, departed = compared + 1, departed + 1
        compared += same
    tally.compared, tally.departed = tally.compared + compared, tally.departed + departed
    if tally.departed and bdtrc(tally.departed - 1, tally.compared, _FLIP_CHANCE) < _ALPHA:
        raise Invalid(
            f"under load the server's replies are not its own: {tally.departed} greedy ones left "
            f"the idle server's after {tally.compared / tally.departed - 1:.1f} tokens on average, "
            "which is too soon for rounding"
        )
    found = {"idle_probes": asked, "compared_tokens": compared, "departed": departed}
    return Findings(evidence=found if compared else {})


def _agreement(reply: Reply, idle: Reply) -> tuple[int, bool]:
    """Return how many of the idle reply's chunks the other starts with, and if it then differs."""
    ours, theirs = ("".join(x.pieces).rstrip("\N{REPLACEMENT CHARACTER}") for x in (reply, idle))
    common = left = common_start(ours, theirs)
    same = sum((left := left - len(piece)) >= 0 for piece in idle.pieces)
    return same, common < min(len(ours), len(theirs))
