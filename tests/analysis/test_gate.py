"""A pull request's summary, from two git checkouts."""

import subprocess

import pytest

from benchmill.regress.causes import slower_layers
from benchmill.regress.checkouts import is_counterpart
from benchmill.regress.verdicts import changes_of
from benchmill.results.profile import LayerTime, Profile
from benchmill.table.measurements import group
from benchmill.table.ratios import Ratio
from tests.analysis.made import ended, figure
from tests.support import benchmill

NET = """
from torch import nn, randn

class Wait(nn.Module):
    def forward(self, x):
        return x.repeat({repeats}, 1).sin()[: len(x)]

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.wait = nn.Linear(64, 64), Wait()

    def forward(self, x):
        return x {sign} self.wait(self.linear(x))

def build(batch):
    return Net(), (randn(batch, 64),)

def frail(batch):
    return {frail}
"""
CONFIG = """
models: {{net: {{factory: "net.py:build"}}, frail: {{factory: "net.py:frail"}}}}
benchmarks:
  b: {{task: inference, model: {models}, threads: 1, repeats: 6, steps: 20, warmup_steps: 5}}
"""


def checkout(folder, models=None, repeats=1, sign="+", frail="build(batch)"):
    """Return its commit."""
    folder.mkdir()
    (folder / "net.py").write_text(NET.format(repeats=repeats, sign=sign, frail=frail))
    if models:
        (folder / "bench.yaml").write_text(CONFIG.format(models=models))
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "x"], ["rev-parse", "HEAD"]):
        output = subprocess.check_output([*git, *arguments], cwd=folder, text=True)
    return output[:10]


def gate(folder):
    done = benchmill("ab", "base/bench.yaml", "new/bench.yaml", "--markdown", "ab.md", cwd=folder)
    assert (folder / "ab.md").exists(), done.stderr
    assert max(map(len, done.stdout.splitlines())) <= 100
    return done.returncode, (folder / "ab.md").read_text()


def test_it_names_the_commits_the_slowdown_the_outputs_and_the_layer(tmp_path):
    base = checkout(tmp_path / "base", "[net, frail]", frail="1 / 0")
    new = checkout(tmp_path / "new", "[net, frail]", repeats=20_000, sign="-")
    code, summary = gate(tmp_path)
    assert code == 1 and f"The base side is {base}. The new side is {new}." in summary
    (line,) = (line for line in summary.splitlines() if line.startswith("| slower"))
    assert line.count("times slower") == 2
    assert "outputs differ from the base's by" in line and "the added time is in layer wait" in line
    (line,) = (line for line in summary.splitlines() if line.startswith("| fixed"))
    assert "was failed: ZeroDivisionError" in line and "1 slower, 1 fixed, at" in summary


def test_repairing_the_base_passes_and_breaking_it_fails():
    works, fails = group([figure("t", 1)]), group([ended("t", "failed")])
    for base, new, verdict in (
        (fails, works, "fixed"),
        (works, fails, "broken"),
        (fails, fails, "broken"),
    ):
        (change,) = changes_of(base, new, {})
        assert (change.verdict, change.fails) == (verdict, verdict == "broken")


def test_adding_the_config_passes_only_what_works(tmp_path):
    checkout(tmp_path / "base")
    checkout(tmp_path / "new", "[net, frail]", frail="1 / 0")
    code, summary = gate(tmp_path)
    assert code == 1 and "1 broken, 1 appeared" in summary and "the config is new" in summary


@pytest.mark.parametrize(
    ("path", "accepted"),
    [("base/bench.yaml", True), ("bsae/bench.yaml", False), ("base/bnech.yaml", False)],
)
def test_a_mistyped_base_is_not_taken_for_a_new_config(tmp_path, path, accepted):
    for folder in (".", "base", "new"):
        (tmp_path / folder / ".git").mkdir(parents=True)
    assert is_counterpart(tmp_path / path, tmp_path / "new/bench.yaml") == accepted


def test_drift_between_the_profiles_blames_no_layer():
    def profile(**times):
        return Profile(
            times=[LayerTime(layer=x, operator="Conv", ms=ms) for x, ms in times.items()]
        )

    # The host ran at half its speed for the second profile.
    base, new = profile(large=8, small=2), profile(large=16, small=12)
    assert (
        slower_layers(base, new, Ratio(1 / 1.4, 0.01))
        == "the added time is in layer small (Conv, 100%)"
    )
    assert slower_layers(base, Profile(), Ratio(0.5, 0.01)) == ""
