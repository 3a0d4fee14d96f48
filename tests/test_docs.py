import re

import pytest

from benchmill.config.reference import reference
from benchmill.results.rows import COLUMNS, UNITS
from benchmill.results.status import Status
from benchmill.table.words import FLAG_MEANINGS
from tests.support import ROOT

DOCS = ROOT / "docs"
PAGES = sorted(DOCS.rglob("*.md"))
WRITTEN = [page for page in PAGES if page.name != "keys.md"]
SOURCES = ("workflow", "configs", "rules", "benchmarks", "examples", "profiles", "envs")


def exists(folder, link):
    """Whether a link's file is there, and has the heading that follows its `#`."""
    name, _, anchor = link.partition("#")
    file = folder / name
    if not file.exists() or not anchor:
        return file.exists()
    text = re.sub(r"(?ms)^```.*?^```", "", file.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", text)
    return anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}


def links_of(page):
    links = re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())
    return [page.name + link if link.startswith("#") else link for link in links]


def test_the_key_reference_is_current():
    assert (DOCS / "keys.md").read_text() == reference()


def test_every_column_metric_flag_and_status_is_documented():
    pages = ("results", "generation", "training", "hardware")
    text = "".join((DOCS / f"{name}.md").read_text() for name in pages)
    names = (*COLUMNS, *UNITS, *FLAG_MEANINGS, *Status)
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name
)
def test_links_lead_to_a_file_and_its_heading(page):
    assert [link for link in links_of(page) if not exists(page.parent, link)] == []


def test_every_page_that_the_source_cites_exists():
    files = [
        file
        for folder in SOURCES
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".yaml", ".yml", ".smk", ".j2", ".toml")
    ]
    cited = {
        (file.name, link)
        for file in files
        for link in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text())
    }
    assert cited
    assert [(name, link) for name, link in sorted(cited) if not exists(ROOT, link)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links_of(ROOT / "README.md")}
    assert [page.name for page in PAGES if page not in listed] == []


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in WRITTEN) <= 24_000
