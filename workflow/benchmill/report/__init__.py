"""Tables, pages and charts, made from saved results alone. Nothing here imports torch."""

from pathlib import Path

from benchmill.results.files import may_replace

_STARTS = {"report.html": rb".*<title>benchmill: ", "report.md": rb"# benchmill: "}
REPORT_FILES = tuple(_STARTS)


def foreign_reports(folder: Path) -> list[Path]:
    """Return the files that have a report's name, and are none of benchmill's."""
    return [folder / x for x, start in _STARTS.items() if not may_replace(folder / x, start)]


def write_reports(folder: Path) -> None:
    # Every job imports this package, and SciPy and Plotly are slow to import.
    from benchmill.report.pages import write_pages
    from benchmill.table.sources import load_source

    write_pages([load_source(folder)], folder)
