"""Targets are paired across runs by their settings: never by order, by guess or silently."""

import json

import pytest

from benchmill.config import load_mapping
from benchmill.results.rows import plan_columns
from benchmill.results.run import RunInfo, TargetFiles
from tests.analysis.made import command, figure, records, saved

TWINS = {
    "a": ({"env": {"MODE": "secret-a", "TOKEN": "secret-t"}}, 100),
    "b": ({"env": {"MODE": "secret-b", "TOKEN": "secret-t"}}, 200),
    "c": ({"env": {"MODE": "secret-a", "TOKEN": "secret-t"}, "steps": 9}, 400),
}
RESNET = {"task": "inference", "model": "resnet50", "runtime": "onnxruntime"}


@pytest.fixture
def today(tmp_path):
    def write(name, parts, values=(), models=None, **defaults):
        config = {"defaults": defaults, "models": models, "benchmarks": {"m": parts}}
        targets = load_mapping(config, tmp_path, {}).targets
        speeds = zip(targets, values or [100] * len(targets), strict=True)
        rows = [figure(value=value, **plan_columns(target)) for target, value in speeds]
        return saved(tmp_path / name, rows)

    return write


@pytest.fixture
def twins(today):
    def write(name, order, **defaults):
        parts = [{"task": "matmul", **TWINS[letter][0]} for letter in order]
        return today(name, parts, [TWINS[letter][1] for letter in order], **defaults)

    return write


@pytest.fixture
def numbered(tmp_path):
    """Twins as 36674be wrote them, with nothing in the rows to tell them apart."""

    def write(order, job_files):
        folder, rows, files = tmp_path / "numbered", [], {}
        for letter, number in zip(order, ("", "-2", "-3"), strict=False):
            name, (keys, value) = f"m-matmul-fp32-0a3ff239{number}", TWINS[letter]
            rows.append(
                figure(name, value, benchmark="m", task="matmul", precision="fp32", ranks=1)
            )
            files[name] = TargetFiles(folder=name, log=None)
            target = {"effort": {"steps": keys.get("steps")}, "placement": {"env": keys["env"]}}
            (folder / name).mkdir(parents=True)
            (folder / name / "job.json").write_text(json.dumps({"target": target}))
        if job_files:
            RunInfo(name="old", config={}, software={}, machines=[], targets=files).save(folder)
        return saved(folder, rows)

    return write


def compared(base, new):
    return records(command("compare", base, new, "--csv"))


def verdicts(base, new):
    rows = compared(base, new)
    assert all(row["base"] == row["new"] for row in rows if row["ratio"])
    return sorted(row["verdict"] for row in rows)


@pytest.mark.parametrize(
    ("before", "after", "others"),
    [("abc", "cab", []), ("ab", "b", ["vanished"]), ("b", "ab", ["appeared"])],
)
def test_twins_are_paired_in_any_order_and_company(twins, before, after, others):
    base, new = twins("base", before), twins("new", after, repeats=5)
    assert verdicts(base, new) == sorted(["same"] * len({*before} & {*after}) + others)
    assert "secret" not in new.read_text()
    assert command("fleet", new, "--baseline", base).exit_code == 0


@pytest.mark.parametrize("order", ["abc", "cab"])
def test_job_files_tell_numbered_twins_apart(numbered, twins, order):
    base = numbered(order, job_files=True)
    assert verdicts(base, twins("new", "bac")) == ["same"] * 3
    assert "secret" not in command("compare", base, twins("new", "bac")).output


@pytest.mark.parametrize("before", ["ab", "a"])
def test_what_cannot_be_told_apart_gets_no_ratio(numbered, twins, before):
    base, new = numbered(before, job_files=False), twins("new", "ba")
    assert [(x["verdict"], x["ratio"]) for x in compared(base, new)] == [("inconclusive", "")] * 2
    assert "do not record which" in command("compare", base, new).stderr


def test_a_target_does_not_vanish_because_its_match_is_in_doubt(tmp_path, today):
    """Today `auto` and the explicit layout ran alike, so neither old row is surely either."""
    columns = {"benchmark": "m", "scenario": "online", "batch_size": 1, "precision": "fp32"}
    name, last = "m-resnet50-onnxruntime-fp32-online-b1-0000000", {"memory_format": "channels_last"}
    rows = [
        figure(f"{name}{n}", 100, params=json.dumps(keys | {"image_size": 224}), **columns | RESNET)
        for n, keys in enumerate([{}, last])
    ]
    new = today("new", [RESNET, RESNET | last])
    new.write_text(new.read_text().replace('format"": ""auto', 'format"": ""channels_last'))
    assert verdicts(saved(tmp_path / "base", rows), new) == ["inconclusive"] * 2


def test_a_change_of_env_is_named(today):
    base, new = (
        today(str(n), [{"task": "matmul", "env": {"OMP_NUM_THREADS": n}}], [100 * n])
        for n in (1, 2)
    )
    (row,) = compared(base, new)
    assert (row["verdict"], row["note"]) == ("faster", "env.OMP_NUM_THREADS 1 -> 2")


@pytest.mark.parametrize("keys", [{"threads": 2}, {"image_size": 64}, {"optimization": "basic"}])
def test_an_edited_setting_makes_another_target(today, keys):
    base, new = today("base", [RESNET]), today("new", [RESNET | keys])
    assert "no target in common" in command("compare", base, new).stderr


def test_a_key_that_is_added_later_is_named(today):
    base = today("base", [RESNET])
    name = base.read_text().splitlines()[1].split(",")[1]
    text = base.read_text().replace(name, name[:-10] + "0123456789")
    new = base.with_name("later.csv")
    new.write_text(text.replace('""seed""', '""streams"": 1, ""seed""'))
    (row,) = compared(base, new)
    assert (row["verdict"], row["note"]) == ("same", "streams unset -> 1")


def test_a_layout_that_onnx_runtime_once_ignored_is_named(tmp_path, today):
    columns = {"benchmark": "m", "scenario": "online", "batch_size": 1, **RESNET}
    name = "m-resnet50-onnxruntime-fp32-online-b1-06b7acb0"
    row = figure(name, 100, precision="fp32", params='{"image_size": 224}', **columns)
    base = saved(tmp_path / "base", [row])
    (row,) = compared(base, today("one", [RESNET | {"memory_format": "channels_last"}]))
    assert "memory_format contiguous -> channels_last" in row["note"]
    both = today("two", [RESNET | {"memory_format": ["channels_last", "contiguous"]}], [200, 100])
    assert verdicts(base, both) == ["appeared", "same"]


@pytest.mark.parametrize(("size", "paired"), [(224, True), (64, False)])
def test_a_default_size_that_follows_the_weights_is_named(tmp_path, today, size, paired):
    keys = RESNET | {"model": "net"}
    columns = {"benchmark": "m", "scenario": "online", "batch_size": 1, "precision": "fp32", **keys}
    name, params = "m-net-onnxruntime-fp32-online-b1-06b7acb0", json.dumps({"image_size": size})
    base = saved(tmp_path / "base", [figure(name, 100, params=params, **columns)])
    new = today("new", [keys], models={"net": {"torchvision": "efficientnet_b4"}})
    assert ("image_size 224 -> 380" in command("compare", base, new, "--csv").stdout) == paired
    assert command("compare", base, new).exit_code == (0 if paired else 2)


def test_a_fleet_of_several_releases_pairs_twins_by_their_env(numbered, twins):
    files = [twins("x", "ab"), twins("y", "ba"), numbered("ba", job_files=True)]
    for file in files:
        file.write_text(file.read_text().replace("n0", file.parent.name))
    for flags in ([], ["--baseline", twins("base", "ba")]):
        assert command("fleet", *files, *flags).stdout.endswith("3 of 3 nodes pass.\n")
