"""Choose the columns of a table that hold the text, a second text and the label."""

import re
import unicodedata
from collections.abc import Sequence

from benchmill.results.status import TargetError
from benchmill.spec.model import Columns

NO_LABEL = "none"
USUAL_COLUMNS = Columns()
# The columns of the texts, and what the same data set calls its label if not `label`.
_LAYOUTS: dict[tuple[str, ...], str | None] = {
    ("sentence1", "sentence2"): "gold_label",  # MNLI, RTE, STS-B and WNLI; the hub's MRPC
    ("premise", "hypothesis"): "gold_label",  # The hub's MNLI
    ("question1", "question2"): "is_duplicate",  # QQP
    ("#1_string", "#2_string"): "quality",  # MRPC
    ("question", "sentence"): None,  # QNLI
    ("sentence",): None,  # SST-2; the hub's CoLA
    ("prompt",): None,
}
KNOWN = {"text", "text_pair", "label", *(name for texts in _LAYOUTS for name in texts)}


def plain(name: str) -> str:
    """Spell a name without the differences that do not count: case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip()).casefold()


def likeness_to_header(names: Sequence[str], given: Columns) -> int:
    """Count the names that mean something here. It is 0 unless one of them names the text."""
    has_text = plain(given.text) in names if given.text else "text" in names or _layouts(names)
    named = {plain(name) for name in (given.text, given.pair, given.label) if name}
    return len((KNOWN | named).intersection(names)) if has_text else 0


def choose(where: str, names: Sequence[str], given: Columns) -> list[int | None]:
    """Return the places of the text, the second text and the label among these plain names."""
    listed = ", ".join(name[:30] for name in names[:20] if name)
    texts: tuple[str, ...] = (plain(given.text or "text"),)
    if not given.text and "text" not in names:
        if len(found := _layouts(names)) != 1:
            problem = "several columns could hold" if found else "no column is known to hold"
            advice = f"set `text_column` to one of {listed}" + (
                "" if found else ", or add a header"
            )
            raise TargetError(f"{where}: {problem} the text; {advice}")
        (texts,) = found
    labels = [name for name in ("label", _LAYOUTS.get(texts)) if name and name in names]
    if len(labels) > 1 and not given.label:
        raise TargetError(f"{where}: set `label_column` to `{labels[0]}` or to `{labels[1]}`")
    usual = {
        "text": texts[0],
        "pair": texts[1] if len(texts) > 1 else "text_pair",
        "label": labels[0] if labels else "labels",
    }
    places: list[int | None] = []
    for role, usual_name in usual.items():
        asked: str | None = getattr(given, role)
        name = plain(asked) if asked else usual_name
        if names.count(name) > 1:
            raise TargetError(f"{where}: there are two columns named `{name}`")
        if asked and name not in names and (role, name) != ("label", NO_LABEL):
            raise TargetError(f"{where}: `{role}_column` is {asked!r}, but it has only {listed}")
        place = names.index(name) if name in names else None
        if place is not None and place in places:
            raise TargetError(f"{where}: `{name}` is taken; set `{role}_column` to another column")
        places.append(place)
    return places


def _layouts(names: Sequence[str]) -> list[tuple[str, ...]]:
    found = [texts for texts in _LAYOUTS if set(texts).issubset(names)]
    return [texts for texts in found if not any(set(texts) < set(other) for other in found)]
