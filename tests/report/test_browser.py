import json
import shutil
import subprocess
import sys

import pytest

from benchmarks.invented import Inventor
from benchmill.report import write_reports
from tests.generation.test_decisions import SWEEP, target
from tests.offline import NO_NAMESPACE
from tests.report.examples import NASTY, demo, nasty_rows, save, troubled_fleet, workstation
from tests.support import ROOT

FITTED = ("demo", "server", "training", "fleet")
SECTIONS = {
    "inference", "trade-offs", "speed-up", "distributions", "training", "curves", "hardware",
    "roofline", "devices", "power",
}  # fmt: skip


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reports")


@pytest.fixture(scope="module")
def seen(folder):
    """One browser opens all the reports, with no network."""
    pytest.importorskip("playwright")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    workstation(folder / "workstation", models=["resnet50", "bert"], more=nasty_rows())
    demo(folder / "demo")
    save(folder / "server", [*SWEEP, *target(1, 80, 400, 11, prompt_len=4096)])
    save(folder / "training", list(Inventor().training()))
    troubled_fleet(folder / "fleet", nodes=5)
    for name in ("workstation", *FITTED):
        write_reports(folder / name)
    page, *fitted = (folder / name / "report.html" for name in ("workstation", *FITTED))
    browse = [sys.executable, "-m", "tests.report.browse", page, "--filter", "BERT"]
    command = [sys.executable, "-m", "tests.offline", *browse, "--fit", *fitted]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    if run.returncode == NO_NAMESPACE:
        pytest.skip("cannot make a private network")
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def test_nothing_is_cut_off_on_a_laptop_or_a_phone(seen):
    assert seen["cut off"] == {f"{x} at {width}": [] for x in FITTED for width in (1280, 390)}


def test_the_report_works_in_a_browser_with_no_network(seen, folder):
    assert seen["errors"] == []
    assert {url for url in seen["requests"] if not url.startswith(("data:", "blob:"))} == {
        page.as_uri() for page in folder.glob("*/report.html")
    }
    assert {chart["section"] for chart in seen["charts"]} == SECTIONS
    assert [chart for chart in seen["charts"] if not chart["marks"] or chart["spills"]] == []
    assert (seen["injected"], seen["dead links"]) == (0, [])
    assert NASTY in seen["text"]

    assert (seen["rows"], len(seen["filtered"])) == (40, 36)
    assert all("bert" in row for row in seen["filtered"])
    rates = [float(cell.split()[0].replace(",", "")) for cell in seen["sorted"]]
    assert rates == sorted(rates)
    assert [title.split(":")[0] for title in seen["filtered charts"]] == ["bert", "bert"]
    assert len(set(seen["inks"])) == 2
