"""Find each measurement's counterpart in another run, whatever its nodes are called."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence

from benchmill.table.measurements import Measurement, group_by

Pair = tuple[Measurement | None, Measurement | None]
Place = list[Measurement]
"""All the cases of one target on one device."""

_MATCH_KEYS: tuple[Callable[[Measurement], Hashable], ...] = (
    lambda m: m.row.device_id or id(m),
    lambda m: (m.row.node, m.row.device),
    lambda m: (m.row.device_name, m.row.device),
    lambda m: m.row.device,
    lambda m: None,
)


def natural(text: str) -> list[str | int]:
    """Return a key that sorts node2 before node10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", text))]


def pair(base: Sequence[Measurement], new: Sequence[Measurement]) -> Iterator[Pair]:
    """Pair the cases of two runs. A device with no metrics on one side makes a single pair."""
    before, after = (group_by(side, lambda m: m.row.target) for side in (base, new))
    for target in before | after:
        for old, fresh in _pair_places(before.get(target, []), after.get(target, [])):
            if old and fresh and not (_failure_of(old) or _failure_of(fresh)):
                old_cases, new_cases = ({m.row.case: m for m in side} for side in (old, fresh))
                yield from ((old_cases.get(c), new_cases.get(c)) for c in old_cases | new_cases)
            else:
                yield _summary_of(old), _summary_of(fresh)


def _pair_places(
    base: Sequence[Measurement], new: Sequence[Measurement]
) -> Iterator[tuple[Place, Place]]:
    sides = [_places(base), _places(new)]
    # A target that ended before it found its devices has one row for all of them.
    lost = [[p for p in side if not p[0].row.device and _failure_of(p)] for side in sides]
    before, after = ([p for p in side if p[0].row.device or not _failure_of(p)] for side in sides)
    for match_key in _MATCH_KEYS:
        if not (before and after):
            break
        waiting = group_by(reversed(after), lambda place: match_key(place[0]))  # noqa: B023
        unmatched = []
        for place in before:
            if alike := waiting.get(match_key(place[0])):
                yield place, alike.pop()
            else:
                unmatched.append(place)
        left = {id(place) for places in waiting.values() for place in places}
        before, after = unmatched, [place for place in after if id(place) in left]
    rest = [(place, _failure_for(place, lost[1])) for place in before]
    rest += [(_failure_for(place, lost[0]), place) for place in after]
    used = {id(place) for both in rest for place in both}
    yield from rest
    yield from ((p, _failure_for(p, lost[1])) for p in lost[0] if id(p) not in used)
    if not lost[0]:
        yield from (([], p) for p in lost[1] if id(p) not in used)


def _places(measurements: Sequence[Measurement]) -> list[Place]:
    places = group_by(measurements, lambda m: (m.row.node, m.row.device))
    return [places[key] for key in sorted(places, key=lambda key: natural(" ".join(key)))]


def _failure_for(place: Place, lost: Sequence[Place]) -> Place:
    return min(lost, key=lambda other: other[0].row.node != place[0].row.node, default=[])


def _failure_of(place: Place) -> Measurement | None:
    return next((m for m in place if not m.ok and not m.row.case), None)


def _summary_of(place: Place) -> Measurement | None:
    """Return one measurement that stands for all of a device's cases."""
    if not place:
        return None
    if ended := _failure_of(place):
        return ended
    first = next((m for m in place if m.ok), place[0])
    return Measurement(first.row.model_copy(update={"case": ""}), stored_as=first.stored_as)
