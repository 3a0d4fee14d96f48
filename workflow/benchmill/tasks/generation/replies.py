"""Turn the replies under one load into a case's samples, and flag what makes them doubtful."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from benchmill.results.samples import CaseSamples, Findings, Series
from benchmill.tasks.generation.client import RATE_LIMITED
from benchmill.tasks.generation.load import Load
from benchmill.tasks.generation.probe import Dialect
from benchmill.tasks.generation.spec import GenerationSettings
from benchmill.tasks.generation.stream import Reply
from benchmill.timing.intervals import nearest_rank

_MAX_LAG_MS = 5
_MIN_OUTPUT_SHARE = 0.98
_MAX_PROMPT_ERROR = 0.05
# Beside the template, a first word or two can be another prompt's by chance.
_CHANCE_TOKENS, _MAX_CACHED_SHARE = 2, 0.02
# A share of the characters is only roughly that share of the tokens.
_CHARACTERS_ERR = 1.25
# Under arrivals, a queue grows if less is served than arrives, and the later requests wait longer.
_MIN_SERVED_SHARE, _MAX_SLOWDOWN = 0.9, 1.5
# The standard deviations of a Poisson count that may still be waiting when a trial's time ends.
_BURST = 1.5


def is_good(reply: Reply, settings: GenerationSettings) -> bool:
    """Tell whether a request succeeded within the bounds."""
    if reply.error:
        return False
    times = ((reply.ttft, settings.max_ttft), (reply.tpot_at_most, settings.max_tpot))
    return all(bound is None or time <= bound * 1e6 for time, bound in times)


def failure_of(replies: Sequence[Reply]) -> str:
    """Return the most common error, or "" if there was none."""
    errors = Counter(reply.error for reply in replies if reply.error)
    return errors.most_common(1)[0][0] if errors else ""


def lag_ms(load: Load) -> float:
    return nearest_rank(load.lags_ns or [0], 99) / 1e6


def client_flags(load: Load) -> list[str]:
    """Return the flags for what held this client back, other than the server's speed."""
    found = {
        "slow-client": lag_ms(load) > _MAX_LAG_MS,
        "rate-limited": any(reply.status == RATE_LIMITED for reply in load.replies),
    }
    return [flag for flag, applies in found.items() if applies]


def case_of(load: Load, settings: GenerationSettings, dialect: Dialect) -> CaseSamples:
    """At least one timed request must have succeeded."""
    weighted = [pair for pair in zip(load.timed, load.weights, strict=True) if not pair[0].error]
    timed = [reply for reply, _ in weighted]
    series = {
        "calls": [reply.latency for reply in timed],
        "ttft": [reply.ttft for reply in timed],
        "tpot": [tpot for reply in timed if (tpot := reply.tpot) is not None],
        "first_answer": [x.first_answer - x.sent for x in timed if x.thoughts and x.first_answer],
    }
    output_tokens = fmean(reply.tokens for reply in timed)
    tokens = _tokens_a_second(load.replies, *load.window) if load.window else _offered(load)
    metrics = {
        "token_throughput": tokens,
        "throughput": tokens / output_tokens,
        "goodput": sum(weight for reply, weight in weighted if is_good(reply, settings)),
        "error_rate": fmean(bool(reply.error) for reply in load.replies),
        "output_tokens": output_tokens,
        "client_lag": lag_ms(load),
    }
    if counts := [reply.prompt_tokens for reply in timed if reply.prompt_tokens]:
        metrics["prompt_tokens"] = fmean(counts)
    flags = [*client_flags(load), *_doubts(timed, metrics, settings, dialect)]
    if is_overloaded(load):
        flags.append("overloaded")
        metrics["goodput"] = min(metrics["goodput"], metrics["throughput"])
    evidence = {
        "dialect": dialect.model_dump(),
        # Ollama and TGI take `ignore_eos` without a word, and drop it.
        "full_length": "short-output" not in flags,
        "requests": len(load.replies),
        "output_tokens": [reply.tokens for reply in timed],
        "tokens_per_chunk": output_tokens / fmean(len(reply.pieces) for reply in timed),
        **_cached_shares(timed),
        **_server_timings(timed),
    }
    return CaseSamples(
        reason=failure_of(load.replies),
        series={name: Series.of(values) for name, values in series.items() if values},
        work={"latency_mean": 1},
        findings=Findings(metrics=metrics, flags=flags, evidence=evidence),
    )


def is_overloaded(load: Load, beyond_chance: bool = False) -> bool:
    """Tell whether a queue was growing. At least one timed request must have succeeded.

    `beyond_chance` leaves out what a last burst of a few arrivals can explain, for a caller that
    measures the server's capacity as well.
    """
    served = load.kept_up
    if load.window:
        served = _tokens_a_second(load.replies, *load.window) / _offered(load)
    timed = [reply for reply in load.timed if not reply.error]
    least = min(_MIN_SERVED_SHARE, 1 - beyond_chance * _BURST / math.sqrt(len(load.timed)))
    return served is not None and served < least and _slows_down(timed)


def _offered(load: Load) -> float:
    pairs = zip(load.timed, load.weights, strict=True)
    return sum(reply.tokens * weight for reply, weight in pairs if not reply.error)


def _tokens_a_second(replies: Sequence[Reply], start: int, end: int) -> float:
    """Count the tokens that came within a window, with each reply's spread evenly over its stream.

    A server that is so far behind that it ended no timed request in it is judged to its last one.
    """
    served = [reply for reply in replies if not reply.error]
    end = max(end, min(reply.last for reply in served if reply.sent >= start))
    tokens = 0.0
    for reply in served:
        inside = min(reply.last + 1, end + 1) - max(reply.first, start)
        tokens += reply.tokens * max(inside, 0) / (reply.last + 1 - reply.first)
    return tokens * 1e9 / (end - start)


def _slows_down(timed: Sequence[Reply]) -> bool:
    third = max(len(timed) // 3, 1)
    early, late = (fmean(x.latency for x in part) for part in (timed[:third], timed[-third:]))
    return late > _MAX_SLOWDOWN * early


def _doubts(
    timed: Sequence[Reply],
    metrics: dict[str, float],
    settings: GenerationSettings,
    dialect: Dialect,
) -> Iterator[str]:
    prompt_tokens = metrics.get("prompt_tokens", settings.prompt_tokens)
    shared = dialect.template_tokens + _CHANCE_TOKENS
    cached = (max((x.cached_tokens or 0) - shared - _repeated(x), 0) for x in timed)
    if metrics["error_rate"]:
        yield "failed-requests"
    if metrics["output_tokens"] < _MIN_OUTPUT_SHARE * fmean(x.asked for x in timed):
        yield "short-output"
    if any(reply.hidden_tokens for reply in timed):
        yield "hidden-reasoning"
    if any(reply.counted_tokens is None for reply in timed):
        yield "no-usage"
    if sum(x.tpot is None and x.tokens > 1 for x in timed) > len(timed) / 2:
        yield "unstreamed"
    if sum(cached) > _MAX_CACHED_SHARE * prompt_tokens * len(timed):
        yield "prefix-cache"
    if settings.prompt_len and abs(prompt_tokens / settings.prompt_len - 1) > _MAX_PROMPT_ERROR:
        yield "prompt-length"


def _repeated(reply: Reply) -> float:
    """Return the most tokens that the traffic itself repeats in a request's prompt."""
    return _CHARACTERS_ERR * reply.shared * (reply.prompt_tokens or 0)


def _cached_shares(timed: Sequence[Reply]) -> dict[str, float]:
    """Set what the server took from its cache beside what the traffic repeats."""
    told = [x for x in timed if x.cached_tokens is not None and x.prompt_tokens]
    if not (total := sum(x.prompt_tokens or 0 for x in told)):
        return {}
    return {
        "cached_share": sum(x.cached_tokens or 0 for x in told) / total,
        "repeated_share": sum(x.shared * (x.prompt_tokens or 0) for x in told) / total,
    }


def _server_timings(timed: Sequence[Reply]) -> dict[str, list[float]]:
    """llama.cpp says how long it took, and that can be held against what the client saw."""
    found = {
        f"server_{name}": [reply.server_timings.get(name) for reply in timed]
        for name in ("prompt_ms", "predicted_ms")
    }
    return {
        name: numbers
        for name, values in found.items()
        if (numbers := [value for value in values if isinstance(value, int | float)])
    }
