"""Find each target in another run, whose release may have named it otherwise."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from typing import Any

from benchmill.models.catalog import BUILT_IN, built_in, usual_image_size
from benchmill.results.rows import Row
from benchmill.spec.model import ModelSpec
from benchmill.spec.registry import task_named
from benchmill.spec.variants import COMMITS, DEFINITION_KEYS, PREFIX, fingerprint
from benchmill.table.measurements import Measurement, group_by
from benchmill.table.migrate import former_defaults, former_name

_HASH = re.compile(r"-[0-9a-f]{10}$|-[0-9a-f]{8}(-[0-9]{1,5})?$")
# The same config can give other values to these, or they change how it is measured and not what.
_FREE_KEYS = (PREFIX, "env.", "numa", *COMMITS)
_NEW_IN_DEFINITION = ("revision", *COMMITS)
_UNKNOWN = "not recorded"
_ABSENT: Any = object()


@dataclass
class Aligned:
    measurements: list[Measurement]
    """A target that an earlier run of the list has too bears the name that it has there."""
    ambiguous: set[str] = field(default_factory=set)
    """Its targets that could each be one of several, and so were matched with none."""
    candidates: set[str] = field(default_factory=set)
    """The earlier runs' targets that those could be."""


def align(runs: Sequence[Sequence[Measurement]], labels: Sequence[str]) -> list[Aligned]:
    """Give each target one name in all runs. One whose name is taken gets its run's label too."""
    known: dict[str, Row] = {}
    aligned = []
    for measurements, label in zip(runs, labels, strict=True):
        rows = {m.row.target: m.row for m in sorted(measurements, key=lambda m: m.ok)}
        names, unsure, candidates = _match(rows, known)
        taken = known.keys() - names.keys()
        for name in (name for name in rows if name not in names):
            names[name] = f"{name} ({label})" if name in taken else name
            if name not in unsure:
                known[names[name]] = rows[name]
        renamed = [_renamed(m, names[m.row.target], m.row.target in taken) for m in measurements]
        aligned.append(Aligned(renamed, {names[name] for name in unsure}, candidates))
    return aligned


def changed_settings(old: Measurement, new: Measurement) -> list[str]:
    """Describe how the settings of one target differ between two runs."""
    notes = []
    for key, values in _differences(_Recorded.of(old), _Recorded.of(new)).items():
        before, after = (None if value is _ABSENT else value for value in values)
        if before != after and "auto" not in values:  # A target that did not run keeps `auto`.
            texts = (side.text(key) for side in map(_Recorded.of, (old, new)))
            notes.append(f"{key} {' -> '.join(texts)}")
    return notes


@dataclass(frozen=True, eq=False)
class _Recorded:
    """What one run records of a target."""

    task: str
    values: Mapping[str, Any]
    former: bool
    """Version 0.1.0 stored it."""

    @staticmethod
    def of(m: Measurement) -> "_Recorded":
        return _side(m.row.task, m.row.params, bool(former_name(m.stored_as or m.row.target)))

    def is_silent_on(self, key: str) -> bool:
        """Tell whether its release may have had a value for the key, and not written it."""
        if key in DEFINITION_KEYS:
            return self.former and ("source" not in self.values or key in _NEW_IN_DEFINITION)
        return self.former and key not in former_defaults(self.task)

    def had_former_default(self, key: str) -> bool:
        """Tell whether the key has a value that was its default, and no longer is."""
        if key == "weights":
            return self.former and self.values[key] == "random"
        today, default = task_named(self.task).model_fields.get(key), former_defaults(self.task)
        changed = today is not None and key in default and default[key] != today.default
        return self.former and changed and self.values[key] == default[key]

    def text(self, key: str) -> str:
        if (value := self.values.get(key)) is None:
            unset = not self.former or former_defaults(self.task).get(key) is None
            return "unset" if unset and not (self.is_silent_on(key) or PREFIX in key) else _UNKNOWN
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@cache
def _side(task: str, params: str, former: bool) -> _Recorded:
    values = json.loads(params)
    if isinstance(values.get("env"), dict):
        values |= {f"env.{name}": value for name, value in values.pop("env").items()}
    return _Recorded(task, values, former)


def _differences(a: _Recorded, b: _Recorded) -> dict[str, tuple[Any, Any]]:
    differences = {}
    for key in () if a is b else sorted(a.values.keys() | b.values.keys()):
        values = a.values.get(key, _ABSENT), b.values.get(key, _ABSENT)
        if key.startswith(("env.", "numa")) and (a.former or b.former):
            continue
        if key.startswith(f"{PREFIX}env.") and not (a.former or b.former):
            continue
        # That a row says more of its model than the other could is no sign of a change. One
        # key stands for all such.
        told = "weights" if "weights" in a.values.keys() | b.values.keys() else "source"
        defines = key in DEFINITION_KEYS and key not in (told, *former_defaults(a.task))
        unsaid = defines and any(x.is_silent_on(key) and key not in x.values for x in (a, b))
        if not (unsaid or _same(key, *values)):
            differences[key] = values
    return differences


def _same(key: str, a: Any, b: Any) -> bool:
    if a == b or not (isinstance(a, str) and isinstance(b, str)):
        return a == b
    if key.startswith(PREFIX):
        return a == fingerprint(b) or b == fingerprint(a)
    # A path shows more of itself where another has the same last part.
    return key != "source" and (a.endswith(f"/{b}") or b.endswith(f"/{a}"))


def _could_be_one_config(a: _Recorded, b: _Recorded, key: str) -> bool:
    """Tell whether a release, and not only an edit of the config, can explain a difference."""
    if key.startswith(_FREE_KEYS):
        return True
    if key in a.values and key in b.values:
        usual_size = key == "image_size" and (_has_usual_sizes(a, b) or _has_usual_sizes(b, a))
        return usual_size or a.had_former_default(key) or b.had_former_default(key)
    today = task_named(a.task).model_fields.get(key)
    # With no default, a key has a value only where the config gives one.
    optional = today.default is None if today else key in DEFINITION_KEYS
    return not optional or (b if key in a.values else a).is_silent_on(key)


def _has_usual_sizes(old: _Recorded, new: _Recorded) -> bool:
    """Tell whether both have their release's image size for a pretrained torchvision model."""
    family, _, source = str(new.values.get("source")).partition(":")
    if not (old.former and new.values.get("weights") == "pretrained" and built_in(family, source)):
        return False
    model = ModelSpec(name=source, family=family, source=source, weights="pretrained")
    usual = BUILT_IN[source].image_size, usual_image_size(model)
    return (old.values["image_size"], new.values["image_size"]) == usual


def _match(
    rows: Mapping[str, Row], known: Mapping[str, Row]
) -> tuple[dict[str, str], set[str], set[str]]:
    """Return each matched target's known name, and the ambiguous targets of either side."""
    names = {name: name for name in rows if name in known and not former_name(name)}
    unsure: set[str] = set()
    candidates: set[str] = set()
    links = group_by(_links(rows, known, names), lambda link: link[0])
    for distance in sorted(links):
        taken = set(names.values())
        free = [(a, b) for _, a, b in links[distance] if a not in names and b not in taken]
        own, others = Counter(name for name, _ in free), Counter(other for _, other in free)
        for name, other in free:
            if own[name] == others[other] == 1 and name not in unsure and other not in candidates:
                names[name] = other
            else:
                unsure.add(name)
                candidates.add(other)
    return names, unsure, candidates


def _links(
    rows: Mapping[str, Row], known: Mapping[str, Row], matched: Mapping[str, str]
) -> Iterator[tuple[int, str, str]]:
    """Yield the targets that may be the same one, after the number of keys that they differ in."""

    def by_stem(side: Mapping[str, Row]) -> dict[tuple[str, ...], list[tuple[str, Row]]]:
        """The readable part of a name says what was asked for, in every release."""
        left = ((name, row) for name, row in side.items() if name not in matched)
        return group_by(left, lambda x: (x[1].benchmark, x[1].task, _HASH.sub("", x[1].target)))

    theirs = by_stem(known)
    for stem, own in by_stem(rows).items():
        for (name, row), (other, other_row) in product(own, theirs.get(stem, [])):
            formers = former_name(row.target), former_name(other_row.target)
            if all(formers) and formers[0] != formers[1]:
                continue
            a = _side(row.task, row.params, bool(formers[0]))
            b = _side(row.task, other_row.params, bool(formers[1]))
            keys = _differences(a, b)
            if all(formers) or all(_could_be_one_config(a, b, key) for key in keys):
                yield len(keys), name, other


def _renamed(m: Measurement, name: str, labelled: bool) -> Measurement:
    if name == m.row.target:
        return m
    metrics = {metric: row.model_copy(update={"target": name}) for metric, row in m.metrics.items()}
    row = m.row.model_copy(update={"target": name})
    return replace(m, row=row, metrics=metrics, stored_as=m.row.target, labelled=labelled)
