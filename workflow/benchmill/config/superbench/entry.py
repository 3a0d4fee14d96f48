"""One entry under one mode: what every benchmark's translator works with."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from benchmill.config.document import ConfigError, Node, suggestion
from benchmill.config.fields import leaves, takes_list, validate
from benchmill.config.native import check_matrix_count
from benchmill.config.spelling import known_entries, respelled, spelled
from benchmill.config.superbench.modes import Mode, Unsupported
from benchmill.spec.values import Count, Frozen, Index, NonNegative, Text

_COUNTS = ("repeats", "warmup_steps", "steps", "time_limit", "duration")
_NO_EFFECT = {
    "log_raw_data": "raw times are always in samples.json",
    "log_flushing": "logs are never buffered",
    "bin_dir": "programs are found on the PATH",
    "tolerant_fail": "a failure never stops the other targets",
}


class Common(Frozen):
    run_count: Count = 1
    duration: NonNegative = 0
    log_raw_data: bool = False
    log_flushing: bool = False


class Tool(Common):
    """A benchmark for which SuperBench calls a binary."""

    bin_dir: Text | None = None
    tolerant_fail: bool = False
    numa: Index | None = None


Parameters = TypeVar("Parameters", bound=Common)


@dataclass(frozen=True)
class Piece:
    keys: Node
    """A benchmark in our own format."""
    record: dict[str, Any]
    """The facts that are needed to give its results SuperBench's names."""


@dataclass
class Entry:
    key: str
    where: str
    keys: dict[str, Node]
    notes: list[str]
    adaptive: bool
    timeout: float | None
    counter: Iterator[int]
    """Numbers the pieces of all entries."""
    fleet: bool = False
    """Patterns of nodes can run: the run is on a fleet, or is a smoke run."""
    mode: Mode = field(default_factory=Mode)
    given: dict[str, Node] = field(default_factory=dict)
    """The parameters that the file sets."""
    common: Common = field(default_factory=Common)
    pieces: list[Piece] = field(default_factory=list)
    """What it has been translated to, under all of its modes so far."""

    def note(self, text: str, at: str | None = None) -> None:
        """Add a note on the line of the parameter `at`, or else on the entry's own."""
        self.notes.append(f"{self.given[at].where if at else self.where}: {text}")

    def error(self, text: str) -> ConfigError:
        return ConfigError(f"{self.where}: {self.key}: {text}")

    def names(self, key: str) -> list[Node]:
        """Return the items of `models` or `frameworks`."""
        nodes = self.keys[key].each() if key in self.keys else []
        return [node for node in nodes if node.value is not None]

    def read(self, kind: type[Parameters], of_models: bool = False) -> Parameters:
        section = self.keys.get("parameters", Node(None, self.where)).entries("parameters")
        what = f"the parameters of {self.key}"
        self.given = {}
        for key, node in known_entries(section, kind.model_fields, what).items():
            switch = bool in leaves(kind.model_fields[key].annotation)
            if node.value == [] and kind.model_fields[key].default == ():
                continue
            # SuperBench leaves a null or a false off the command line, whatever the parameter.
            if node.value is not None and (switch or node.value is not False):
                self.given[key] = _as_arguments(node, takes_list(kind, key), key)
        self.common = parameters = validate(kind, self.given, what)
        self.ignore(**_NO_EFFECT)
        if not of_models:
            self.ignore(duration="as in SuperBench, only models have a time limit")
            for node in self.names("models"):
                self.notes.append(f"{node.where}: models has no effect on {self.key}")
            names = [node.name("a framework") for node in self.names("frameworks")]
            if names and not any(spelled(name, ("none", "pytorch")) for name in names):
                raise Unsupported(f"there is no {self.key} for {', '.join(names)}")
        return parameters

    def ignore(self, **reasons: str) -> None:
        """Say of each parameter that the file turns on that it changes nothing, and why."""
        for key, reason in reasons.items():
            if key in self.given and getattr(self.common, key):
                self.note(f"{key} has no effect: {reason}", at=key)

    def add(
        self,
        keys: Mapping[str, Any],
        record: Mapping[str, Any],
        sources: Mapping[str, str] | None = None,
    ) -> None:
        """Add a benchmark. `sources` names the parameter behind a key, where the names differ."""
        runs, numa = self.common.run_count, getattr(self.common, "numa", None)
        values = {**keys, "repeats": keys.get("repeats", runs), "timeout": self.timeout}
        values |= {} if numa is None else {"numa": numa}
        nodes, adaptive = {}, self.adaptive and not record.get("fixed_length")
        for key, value in values.items():
            if value is not None and not (adaptive and key in _COUNTS):
                source = self.given.get((sources or {}).get(key, key))
                nodes[key] = Node.of(value, source.where if source else self.where)
        self._append(nodes, {"runs": runs, **record})

    def unsupported(self, reason: str, scope: str = "") -> None:
        """Add a row that says why something cannot be measured."""
        reason = reason.strip()  # It may end in an empty suggestion.
        self.note(f"{self.key} gets an `unsupported` row: {reason}")
        record = {"names": "unsupported", "runs": 1, "scope": scope}
        self._append({"task": "unsupported", "reason": reason}, record)

    def _append(self, keys: Mapping[str, Any], record: dict[str, Any]) -> None:
        check_matrix_count(next(self.counter), self.where)
        record = record | {"processes": self.mode.processes}
        self.pieces.append(Piece(Node.of(keys, self.where), record))


def structure(node: Node, known: Collection[str], what: str, notes: list[str]) -> dict[str, Node]:
    """Return the known keys of a mapping. The others get a note, as SuperBench ignores them."""
    entries = respelled(node.entries(what), known)
    for key in [key for key in entries if key not in known]:
        hint = suggestion(key, known)
        notes.append(f"{entries.pop(key).where}: {key!r} in {what} is ignored. {hint}".strip())
    return entries


def steps_for(calls: int, calls_per_step: int) -> int:
    """Round a number of calls up to whole steps."""
    return -(-calls // calls_per_step)


def timed_together(warm: int, timed: int) -> dict[str, Any]:
    """Return the keys that time all the calls together, as one step."""
    return {"calls_per_step": timed, "warmup_steps": steps_for(warm, timed), "steps": 1}


def _as_arguments(node: Node, several: bool, key: str) -> Node:
    """Read a value as SuperBench does: spaces make a list, and a list of one is a value."""
    if not several:
        return node.value[0] if isinstance(node.value, list) and len(node.value) == 1 else node
    if not node.each():
        raise node.error(f"{key} is an empty list")
    if key == "config_json_str":
        return Node(node.each(), node.where)
    words = [Node(word, item.where) for item in node.each() for word in item.name(key).split()]
    if not words:
        raise node.error(f"{key} is empty")
    return Node(words, node.where)
