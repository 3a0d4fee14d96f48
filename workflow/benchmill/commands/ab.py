"""The command that measures two configs, or two environments, in turns."""

import shutil
import signal
import sys
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from benchmill.commands import Csv, Pairs
from benchmill.commands.results import FailOn, FailOnOption, Margin, warn
from benchmill.results.files import write_text
from benchmill.results.status import TargetError

if TYPE_CHECKING:
    from benchmill.spec.target import Suite

commands = typer.Typer()

Python = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="That side's interpreter. It needs the same benchmill."),
]


@commands.command()
def ab(
    base_config: Annotated[str, typer.Argument(help="The config of the earlier side.")],
    new_config: Annotated[str, typer.Argument(help="The config of the later side.")],
    base_python: Python = None,
    new_python: Python = None,
    margin: Margin = 0.05,
    fail_on: FailOnOption = FailOn.SLOWER,
    pairs: Pairs = None,
    markdown: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the Markdown summary here.")
    ] = None,
    csv: Csv = False,
) -> None:
    """Measure two configs' targets in turns. Exits 1 if one got slower, fails or is missing.

    \b
    Examples:
      benchmill ab main/bench.yaml branch/bench.yaml --margin 2%
      benchmill ab my.yaml my.yaml --new-python upgraded/bin/python
    """
    from benchmill.config import ConfigError, exit_on_bad_input, load_suite, parse_overrides
    from benchmill.pipeline.resources import find_config
    from benchmill.regress.ab import AbSide, require_common_targets, run_ab, run_alone
    from benchmill.regress.checkouts import checkouts_of
    from benchmill.report.comparison import show_comparison, summary_of

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with exit_on_bad_input():
        overrides, new_file = parse_overrides(pairs or []), find_config(new_config)
        new = load_suite(new_file, overrides)
        base_file, base = _base(base_config, new_file, overrides)
        folder = new.results / f"ab-{datetime.now():%Y%m%d-%H%M%S-%f}"
        pythons = _found(base_python), _found(new_python)
        known = None if isinstance(base, str) else base
        checkouts = checkouts_of(known, new, (base_file, new_file), pythons[0] == pythons[1])
        if isinstance(base, str):
            measure = partial(run_alone, AbSide("new", new, pythons[1], folder, checkouts[1]), base)
        else:
            require_common_targets(base, new)
            first = AbSide("base", base, pythons[0], folder, checkouts[0])
            second = AbSide("new", new, pythons[1], folder, checkouts[1])
            measure = partial(run_ab, first, second, margin)
        try:
            for path in filter(None, [folder, markdown and markdown.parent]):
                path.mkdir(parents=True, exist_ok=True)
            comparison = measure(_say)
            warn(comparison.warnings)
            show_comparison(comparison, margin, csv)
            text = summary_of(comparison, margin)
            write_text(folder / "ab.md", text)
            if markdown:  # In place, since it may be a link, a pipe or /dev/stdout.
                markdown.write_text(text, encoding="utf-8")
        except (OSError, TargetError) as error:
            raise ConfigError(str(error)) from None
    _say(f"Summary: {folder / 'ab.md'}")
    raise typer.Exit(int(comparison.fails(strict=fail_on == FailOn.INCONCLUSIVE)))


def _base(
    config: str, new_file: Path, overrides: Mapping[str, object]
) -> tuple[Path, "Suite | str"]:
    """Load the base's config, or say why a checkout has none that works."""
    from benchmill.config import ConfigError, load_suite
    from benchmill.pipeline.resources import find_config
    from benchmill.regress.checkouts import is_counterpart

    try:
        return (file := find_config(config)), load_suite(file, overrides)
    except ConfigError as error:
        if not is_counterpart(file := Path(config), new_file):
            raise
        return (
            file,
            f"the base's config is broken: {error}" if file.exists() else "the config is new",
        )


def _found(python: str | None) -> str:
    """Keep symbolic links, since a virtual environment's interpreter is one."""
    return sys.executable if python is None else shutil.which(python) or python


def _say(text: str) -> None:
    print(text, file=sys.stderr)
