"""Tables, pages and charts, made from saved results alone. Nothing here imports torch."""

from pathlib import Path


def write_reports(folder: Path) -> None:
    # Every job imports this package, and SciPy and Plotly are slow to import.
    from benchmill.report.pages import write_pages
    from benchmill.table.sources import load_source

    write_pages([load_source(folder)], folder)
