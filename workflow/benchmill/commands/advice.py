"""Print `recommend`'s advice, with the command that ships each choice that `export` would take."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from benchmill.config import ConfigError
from benchmill.deploy.export.package import require_exportable
from benchmill.report.answers import show_advice
from benchmill.spec.hashing import slug
from benchmill.table.choices import Advice, Bounds, recommend
from benchmill.table.measurements import Measurement
from benchmill.table.sources import Source, load_source


def show_with_exports(advice: Sequence[Advice], source: Source, csv: bool = False) -> None:
    for one in advice:
        if one.best and not csv and (offer := export_offer(source, one.best.measurement)):
            one.notes.append(offer)
    show_advice(advice, csv)


def show_fastest(results: Path) -> None:
    """Print what `recommend` would say of a run without bounds, where anything is valid."""
    source = load_source(Path(os.path.relpath(results)))
    advice = recommend(source.measurements, Bounds())
    show_with_exports([one for one in advice if one.best or one.unchecked], source)


def export_offer(source: Source, m: Measurement) -> str | None:
    """Return the command that ships a target, or None if `export` would refuse it."""
    try:
        require_exportable(source, m)
    except ConfigError:
        return None
    words = [str(source.folder), m.row.target, "--output", f"{slug(m.row.model)}-package"]
    return f"to ship it: benchmill export {shlex.join(words)}"
