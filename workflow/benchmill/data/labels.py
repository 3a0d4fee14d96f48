"""Find the output of a model that each label or class folder of a data set means."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from benchmill.data.columns import plain
from benchmill.results.status import TargetError

UNLABELLED = -1
_ADVICE = "the model's `classes` can list the data's label for each output, in order"
# A spreadsheet or pandas may have written 1 as 1.0 or 1,00. LABEL_1 is Hugging Face's placeholder.
_WHOLE = re.compile(r"(?:label_)?(-?\d{1,9})(?:[.,]00?)?", re.IGNORECASE | re.ASCII)
_TRUTH = {"false": 0, "true": 1}


@dataclass(frozen=True)
class Classes:
    """What is known of a model's outputs."""

    names: Sequence[str] = ()
    synsets: Sequence[str] = ()
    """The WordNet id of each output, if they are ImageNet's classes."""
    count: int | None = None

    def named(self, label: str) -> set[int]:
        """Return the outputs that have this name. An exact spelling wins over a loose one."""
        exact, loose = self._outputs_by_name
        return exact.get(label) or loose.get(_loosely(label), set())

    @cached_property
    def _outputs_by_name(self) -> tuple[dict[str, set[int]], dict[str, set[int]]]:
        exact, loose = defaultdict(set), defaultdict(set)
        for output, name in (*enumerate(self.names), *enumerate(self.synsets)):
            # ImageNet's names are lists, as in "tench, Tinca tinca".
            for spelling in {name, *(name.split(", ") if self.synsets else ())}:
                exact[spelling].add(output)
                loose[_loosely(spelling)].add(output)
        return exact, loose


def whole_number(label: str) -> int | None:
    return int(match[1]) if (match := _WHOLE.fullmatch(label)) else None


def outputs_of(
    places: Mapping[str, str], classes: Classes, meanings: Sequence[str] = (), advice: str = ""
) -> dict[str, int]:
    """Return each label's output, or UNLABELLED. A label is a name, or else a number from 0.

    `places` says where each label first occurs, and `meanings` what the data's numbers stand for.
    """
    advice = f"{_ADVICE}, and {advice}" if advice else _ADVICE
    if set(map(whole_number, places)) == {UNLABELLED} and not classes.named("-1"):
        return dict.fromkeys(places, UNLABELLED)  # A test set that keeps its labels secret.
    # Where the data names its classes, -1 can only mean that a sample has none.
    absent = {x: UNLABELLED for x in places if meanings and whole_number(x) == UNLABELLED}
    spelled = {label: label for label in places if label not in absent}
    numbered = all(map(classes.named, spelled)) or _abbreviates(meanings, classes.names)
    if meanings and (classes.names or classes.synsets):
        words = {str(number): name for number, name in enumerate(meanings)}
        meant = {label: words.get(label, label) for label in spelled}
        if all(map(classes.named, meant.values())) or (classes.names and not numbered):
            spelled = meant
    outputs = {x: _output(places[x], name, classes, advice) for x, name in spelled.items()}
    by_number = [label for label, name in spelled.items() if not classes.named(name)]
    moved = [x for x, name in spelled.items() if whole_number(name) not in (None, outputs[x])]
    if by_number and moved:
        raise TargetError(
            f"{places[by_number[0]]}: the label {by_number[0]!r} is no name of a class, but "
            f"{moved[0]!r} is that of output {outputs[moved[0]]}; {advice}"
        )
    return outputs | absent


def outputs_of_folders(
    where: str, folders: Sequence[str], classes: Classes
) -> dict[str, int] | None:
    """Return each class folder's output, or None if the model has no names to go by."""
    if _abbreviates(folders, classes.names):
        return {name: output for output, name in enumerate(folders)}
    if not classes.names and not all(map(classes.named, folders)):
        return None
    return outputs_of(dict.fromkeys(folders, where), classes)


def require_one_order(where: str, folders: Sequence[str]) -> None:
    """Refuse sorted folders that torchvision and timm would number differently."""
    natural = sorted(folders, key=_natural_key)
    for name, other in zip(folders, natural, strict=True):
        if name != other:
            raise TargetError(
                f"{where}: the order of its classes is ambiguous, since torchvision puts {name!r} "
                f"before {other!r} and timm puts it after; list each output's folder in the "
                "model's `classes`"
            )


def _output(where: str, label: str, classes: Classes, advice: str) -> int:
    found, number = classes.named(label), _TRUTH.get(label.lower(), whole_number(label))
    if len(found) == 1:
        return min(found)
    start = f"{where}: the label {label!r}"
    if found:
        raise TargetError(f"{start} is the name of the outputs {sorted(found)}; {advice}")
    if number is None or number < 0:
        shown = ", ".join(name.partition(", ")[0] for name in classes.names[:8])
        known = f"one of {shown}{', ...' * (len(classes.names) > 8)}" if shown else "a known name"
        raise TargetError(f"{start} is neither a number from 0 nor {known}; {advice}")
    if classes.synsets[:1] == [""]:
        raise TargetError(
            f"{start} may or may not count the model's first class, {classes.names[0]!r}, which "
            f"ImageNet lacks; {advice}"
        )
    # One output scores the second of two classes.
    if classes.count and number >= (count := max(classes.count, 2)):
        raise TargetError(
            f"{start} is past the model's {count} classes, which count from 0; {advice}"
        )
    return number


def _abbreviates(first: Sequence[str], second: Sequence[str]) -> bool:
    """Tell whether two lists are the same words in the same order, as `neg` is `NEGATIVE`."""
    if not first or len(first) != len(second) or {*map(plain, first)} == {*map(plain, second)}:
        return False
    pairs = (sorted((plain(a), plain(b)), key=len) for a, b in zip(first, second, strict=True))
    return all(
        len(short) > 2 and short.isalpha() and long.startswith(short) for short, long in pairs
    )


def _loosely(name: str) -> str:
    return plain(name) if (number := whole_number(name)) is None else str(number)


def _natural_key(name: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]
