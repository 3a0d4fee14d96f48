import re

import pytest

from benchmill.config.reference import reference
from benchmill.results.rows import COLUMNS, UNITS
from benchmill.results.status import Status
from benchmill.table.words import FLAG_MEANINGS
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_key_reference_is_current():
    assert (ROOT / "docs/keys.md").read_text() == reference()


def test_every_column_metric_flag_and_status_is_documented():
    page = (ROOT / "docs/results.md").read_text()
    assert [
        name for name in (*COLUMNS, *UNITS, *FLAG_MEANINGS, *Status) if f"`{name}`" not in page
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
