"""`health` on made-up nodes, and what `fleet` makes of its rows."""

import inspect
import re

import pynvml
import pytest

from benchmill.accept.fleet import inspect as inspect_fleet
from benchmill.machine import gpu_state, nvml, xid
from benchmill.machine.fingerprint import this_machine
from benchmill.results.outcome import RESULT_FILE
from benchmill.table.measurements import group
from benchmill.tasks.health import load, run
from tests.analysis.made import command, ended, records, saved
from tests.doubles import cuda
from tests.doubles.adapters import add_adapter
from tests.doubles.nvml import Card, Nvml, bare_card
from tests.hardware.support import failures, log_xid, run_once, values
from tests.support import ROOT, plan_of, write_config


def cards(node, count=2, **second):
    made = [Card(f"GPU-{node}-{bus}", bus=bus) for bus in range(1, count + 1)]
    vars(made[-1]).update(second)
    return made


@pytest.fixture
def health(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "_BYTES", 64)
    machine = this_machine(look_for_gpus=False)

    def measure(its_cards, node="n0", during=None, **keys):
        library = Nvml(its_cards) if its_cards else Nvml([], driver=None)
        cuda.install(library, monkeypatch.setattr)

        def under_load(*arguments):
            if during:
                during()
            return load.under_load(*arguments)

        monkeypatch.setattr(run, "under_load", under_load)
        options = {"device": "cuda", "machine": machine, "load_time": 0.001}
        return run_once(tmp_path, node, task="health", **options | keys)

    return measure


def findings(rows):
    return inspect_fleet(group(rows)).findings


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ({"nvlinks": [1] * 7 + [0] + [1] * 4}, "unhealthy", "NVLink 7 is down: 11 of 12"),
        ({"nvlinks": [0] * 12}, "unhealthy", "0 of 12 NVLinks are up"),
        ({"rows": (0, 1, 1, 0)}, "unhealthy", "a remap of bad memory is pending"),
        ({"rows": (0, 8, 0, 1)}, "unhealthy", "a remap of bad memory has failed"),
        ({"rows": None, "retirement_pending": 1}, "unhealthy", "is pending"),
        ({"pcie_width": 8}, "unhealthy", "at x8 under load, of x16"),
        ({"pcie_generation": 3}, "unhealthy", "at generation 3 under load, of 4"),
        ({"xids": [79]}, "unhealthy", "Xid 79 (the GPU has fallen off the bus)"),
        ({"uncorrected": 2}, "unhealthy", "uncorrected ECC errors since the driver was loaded: 2"),
        (
            {"sram_errors": 3, "sram_worn_out": 1},
            "unhealthy",
            "3, which is past NVIDIA's threshold",
        ),
        ({"ecc_on": 0}, "unhealthy", "ECC is switched off"),
        ({"recovery_action": 1}, "unhealthy", "asks for a reset"),
        ({"power_limit": 300_000}, "unhealthy", "300 W, of 400"),
        ({"vbios": "92.00.19"}, "odd-inventory", "vbios 92.00.19, and 5 of 6 like GPUs have"),
    ],
)
def test_a_fault_fails_its_node_alone_and_is_named(health, fault, kind, words):
    rows = [*health(cards("n0"), "n0"), *health(cards("n1", **fault), "n1")]
    found = findings([*rows, *health(cards("n2"), "n2")])
    assert {(f.node, f.device, f.serial, f.pci_address) for f in found} == {
        ("n1", "cuda:1", "serial-2", "0000:02:00.0")
    }
    assert found[0].kind == kind and words in found[0].detail
    assert "serial serial-2, PCI 0000:02:00.0" in found[0].sentence


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({}, "3 of 3 nodes pass."),
        ({"nvlinks": [1] * 11 + [0]}, "NVLink 11 is down"),
        ({"rows": (0, 1, 1, 0)}, "is pending"),
        ({"pcie_width": 8}, "at x8"),
        ({"xids": [79]}, "Xid 79"),
        ({"count": 1}, "is missing"),
    ],
)
def test_the_verdict_fails_only_the_faulty_node_though_it_spoils_its_pairs(
    health, tmp_path, fault, words
):
    rows = [*health(cards("n0"), "n0"), *health(cards("n1", **fault), "n1")]
    rows += health(cards("n2"), "n2")
    for nodes in ("n0;n1", "n1;n2", "n0;n2", "n0;n1;n2"):
        status = "failed" if fault and "n1" in nodes else "ok"
        rows.append(ended(f"of-{len(nodes)}", status, node=nodes, device=""))
    result = command("fleet", saved(tmp_path, rows))
    assert result.exit_code == bool(fault) and words in " ".join(result.stdout.split())
    assert result.stdout.endswith("1 of 3 nodes fails: n1\n") == bool(fault)


def test_a_sound_node_passes_each_check_and_lists_its_inventory(health):
    rows = health(cards("n0", xids=[13, 43]))
    assert {row.case for row in rows if row.status != "ok"} == {"check=adapters"}
    assert values(rows)["gpus"] == 2 and values(rows)["driver"] == "580.82.07"
    gpu = values(rows, device="cuda:1")
    assert (gpu["nvlinks"], gpu["pcie_width"], gpu["pcie_slot"]) == (12, 16, "Gen4 x16")
    assert (gpu["power_limit"], gpu["gpu_memory"], gpu["nvlink_recoveries"]) == (400, 40960, 0)


def test_the_released_versions_rows_get_todays_verdicts(tmp_path):
    """1bd5422's `health` wrote them on fakes. Its `fleet` failed all three for slow copies."""
    (marks := tmp_path / "marks.yaml").write_text("pass_marks: {gpus: 1}")
    stored = ROOT / "tests/hardware/released-fleet.csv"
    result = command("fleet", stored, "--pass-marks", marks, "--verdicts")
    assert [line["verdict"] for line in records(result)] == ["pass", "fail", "untested"]
    assert "only peers judge copy" in result.stderr


def test_a_missing_gpu_is_named_by_the_command(health, tmp_path):
    rows = [row for n in range(3) for row in health(cards(f"n{n}", 2 if n == 1 else 3), f"n{n}")]
    result = command("fleet", saved(tmp_path, rows), "--csv")
    assert result.exit_code == 1
    assert [(f["node"], f["device"], f["kind"]) for f in records(result)] == [
        ("n1", "cuda:2", "missing-gpu")
    ]


def test_a_gpu_that_fell_off_the_bus_is_named_though_cuda_cannot_start(health):
    log_xid(2, 79, text="pid='<unknown>', GPU has fallen off the bus.")
    rows = health(cards("n0", lost=True))
    assert failures(rows) == {
        "check=gpus": "GPU 1 of the driver's 2 is missing: GPU is lost",
        "check=cuda": failures(rows)["check=cuda"],
        "check=xid": "the driver reported Xid 79 (the GPU has fallen off the bus) at 0000:02:00.0",
    }
    assert values(rows, device="pci:0000:01:00.0")["serial"] == "serial-1"


def test_a_gpu_that_is_lost_under_load_keeps_its_serial_number(health):
    made = cards("n0")
    rows = health(made, during=lambda: vars(made[1]).update(lost=True, xids=[79]))
    assert failures(rows)["check=gpus"] == "the GPU at 0000:02:00.0 stopped answering"
    assert [f.serial for f in findings(rows) if "Xid 79" in f.detail] == ["serial-2"]


def test_an_earlier_xid_is_read_from_the_kernels_log(health):
    log_xid(2, 79)
    log_xid(1, 31)
    assert [(f.device, "Xid 79" in f.detail) for f in findings(health(cards("n0")))] == [
        ("cuda:1", True)
    ]


def test_what_a_gpu_does_not_report_is_unknown_and_never_0(health):
    xid.KERNEL_LOG.unlink()
    rows = health([*cards("n0", 3), bare_card("GPU-bare", bus=9)])
    bare = [row for row in rows if row.device_id == "GPU-bare"]
    assert not [
        name for name in values(bare, device="cuda:3") if re.search("ecc|nvl|rem|xid", name)
    ]
    unknown = {row.case for row in bare if row.reason.startswith("unknown: ")}
    assert unknown == {f"check={x}" for x in ("xid", "ecc", "remap", "recovery", "nvlink", "pcie")}
    assert findings(rows) == []


def test_ecc_may_be_off_on_a_gpu_that_ships_so(health):
    assert findings(health(cards("n0", ecc_on=0, ecc_by_default=0))) == []


def test_an_empty_kernel_log_is_unknown_and_no_clean_record():
    assert xid.logged() == {}
    xid.KERNEL_LOG.write_text("")
    assert xid.logged() is None


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_nvlink_errors_are_summed_from_the_old_counters_or_the_new_fields(health, capability):
    rows = health(cards("n0", capability=capability, link_errors=2))
    assert values(rows, device="cuda:1")["nvlink_crc_errors"] == 2 * 12


def test_links_that_are_down_by_design_are_no_fault(health):
    unbridged = [Card(f"GPU-{n}", bus=n, nvlinks=[0] * 12) for n in (1, 2)]
    assert failures(health(unbridged)) == {}
    assert "0 of 12" in failures(health(unbridged, nvlinks=12))["check=nvlink"]
    assert failures(health(cards("n0", nvlinks=[1] * 8 + [0] * 4), nvlinks=8)) == {}
    assert failures(health(cards("n0", pcie_width=8), ignore=["pcie"])) == {}


def test_counters_are_judged_by_their_rise_under_load_and_over_the_run(health):
    made = cards("n0", link_errors=5, pcie_replays=1000)
    before = health(made, when="before", at="1")
    assert failures(before) == {}
    made[1].pcie_replays += 80
    assert findings([*before, *health(made, at="2")]) == []
    made[1].pcie_replays += 1
    (risen,) = findings([*health(made, at="2"), *before])
    assert (risen.device, risen.metric, risen.value) == ("cuda:1", "pcie_replays", 81)
    rows = health(made, during=lambda: vars(made[1]).update(link_errors=6))
    assert failures(rows)["check=nvlink"].split("; ") == [
        f"nvlink_{name} rose by 12 under load" for name in ("replays", "recoveries")
    ]
    assert (
        findings(health(made, during=lambda: vars(made[1]).update(replays=9), ignore=["nvlink"]))
        == []
    )


@pytest.mark.parametrize(("errors", "fails"), [(350_000, False), (370_000, True)])
def test_crc_errors_are_judged_by_their_rate(health, errors, fails):
    """An hour at DCGM's 100 a second is 360,000."""
    rows = health(cards("n0"), when="before", at="2026-01-01T10:00:00Z")
    rows += health(cards("n0", crc_errors=errors), at="2026-01-01T11:00:00Z")
    assert [f.metric for f in findings(rows)] == ["nvlink_crc_errors"] * fails


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_a_counter_that_has_stopped_on_one_link_is_unknown(health, bits):
    rows = health(cards("n0", link_errors=1, crc_errors=2**bits - 2))
    assert "unknown: nvlink_crc_errors has stopped at its maximum" in {row.reason for row in rows}
    assert [verdict.word for verdict in inspect_fleet(group(rows)).verdicts] == ["untested"]


@pytest.mark.parametrize(
    ("numbers", "hours_ago", "text", "outcome"),
    [
        ((46, 48, 64, 79, 109, 110, 143, 144, 150, 155, 156, 158), 1.9, "", "fault"),
        ((48, 79), 2.1, "", "warning"),
        ((145,), 0, "RLW_REMAP Nonfatal XC0 i0 Link 02", "warning"),
        ((92, 94, 199), 0, "", "warning"),
        ((13, 31, 43, 63, 69), 0, "", ""),
    ],
)
def test_xids_follow_the_catalog_and_their_age(health, numbers, hours_ago, text, outcome):
    """The actions are those of NVIDIA's Xid catalog of October 2025, as leptonai/gpud copies it."""
    for number in numbers:
        log_xid(2, number, hours_ago, text)
    result = inspect_fleet(group(health(cards("n0", xids=list(numbers) * (hours_ago == 0)))))
    said = {"fault": [f.detail for f in result.findings], "warning": result.warnings}
    for kind, texts in said.items():
        named = [int(number) for number in re.findall(r"Xid (\d+)", " ".join(texts))]
        assert named == list(numbers) * (kind == outcome)


@pytest.mark.parametrize(
    ("gpu", "count", "up", "word"),
    [
        ({"name": "NVIDIA H100 NVL"}, 2, 12, "pass"),  # Azure/azurehpc-health-checks issue 162.
        ({"name": "NVIDIA H100 NVL"}, 2, 8, "fail"),
        ({"name": "NVIDIA H100 PCIe"}, 2, 0, "pass"),
        ({"name": "NVIDIA H200"}, 4, 17, "fail"),
        ({"name": "NVIDIA H200"}, 4, 0, "fail"),
        ({"name": "NVIDIA H200", "mig_mode": True}, 4, 0, "pass"),
        ({"name": "NVIDIA H200", "virtual": True}, 1, 0, "pass"),
        ({"name": "NVIDIA H200", "virtual": True}, 2, 6, "peers"),
        ({"name": "Another GPU"}, 2, 8, "peers"),
    ],
)
def test_the_nvlinks_that_a_model_has(health, gpu, count, up, word):
    links = [1] * up + [0] * (18 - up)
    made = [Card(f"GPU-{n}", bus=n, nvlinks=links, **gpu) for n in range(count)]
    result = inspect_fleet(group(health(made)))
    assert result.verdicts[0].fails == (word == "fail")
    assert any("only peers judge" in text for text in result.warnings) == (word == "peers")


def test_cuda_that_starts_nowhere_fails_no_node(health):
    def verdicts(*errors):
        rows = [x for n, e in enumerate(errors) for x in health(cards(n, error=e), f"n{n}")]
        return [verdict.word for verdict in inspect_fleet(group(rows)).verdicts]

    assert verdicts("no kernel image", "no kernel image") == ["untested", "untested"]
    assert verdicts(None, "unspecified launch failure") == ["pass", "fail"]


def test_the_node_with_the_odd_port_or_kernel_is_named(health, sysfs, monkeypatch):
    rows = []
    for node in ("n0", "n1", "n2"):
        add_adapter(sysfs, "mlx5_0", rate="200 Gb/sec" if node == "n1" else "400 Gb/sec")
        add_adapter(sysfs, "mlx5_1", "1: DOWN")
        monkeypatch.setattr(run.platform, "release", lambda n=node: "6.5" if n == "n2" else "6.8")
        rows += [*health(cards(node), node, when="before"), *health(cards(node), node)]
    assert [f.sentence for f in findings(rows)] == [
        "n1 has mlx5_0 link InfiniBand at 200 Gb/sec, and 2 of 3 like hosts have InfiniBand at "
        "400 Gb/sec",
        "n2 has kernel 6.5, and 2 of 3 like hosts have 6.8",
    ]
    tie = inspect_fleet(group(row for row in rows if row.node != "n1"))
    assert tie.findings == [] and any("6.5 on n2" in warning for warning in tie.warnings)


@pytest.mark.parametrize(("gib", "nodes"), [(2014.9, []), (1952.0, ["n2"])])
def test_a_missing_memory_module_is_odd_and_a_few_pages_are_not(health, gib, nodes):
    rows = [row for node in ("n0", "n1", "n2") for row in health([], node, device="cpu")]
    for row in (row for row in rows if row.metric == "host_memory"):
        row.value = gib if row.node == "n2" else 2015.1
    assert [finding.node for finding in findings(rows)] == nodes


def test_ports_are_held_to_the_expected_number_and_must_not_flap(health, sysfs):
    add_adapter(sysfs, "mlx5_0", link_downed=3)
    add_adapter(sysfs, "mlx5_1", "2: INIT")
    flap = lambda: add_adapter(sysfs, "mlx5_0", link_downed=4)  # noqa: E731
    assert failures(health(cards("n0"), during=flap, adapters=2))["check=adapters"].split("; ") == [
        "mlx5_0: link_downed rose by 1 under load",
        "mlx5_1 is in INIT: no subnet manager has set it up",
        "1 of the fabric's 2 ports are active",
    ]


def test_the_fabric_can_be_counted_or_named(health, sysfs):
    def reason(wanted):
        return failures(health(cards("n0"), adapters=wanted)).get("check=adapters")

    add_adapter(sysfs, "mlx5_0")
    add_adapter(sysfs, "mlx5_1", "1: DOWN")
    add_adapter(sysfs, "mlx5_2", layer="Ethernet")
    assert reason(None) is reason("mlx5_0, mlx5_2") is None
    assert (
        reason(2) == reason("mlx5_[01]") == "1 of the fabric's 2 ports are active: mlx5_1 is DOWN"
    )
    assert reason("ib*") == "no port is named ib*"
    assert reason("mlx5_0,mlx5_9") == "no port is named mlx5_9"


@pytest.mark.parametrize(("device", "failed"), [("auto", {}), ("cuda", {"check=gpus"})])
def test_no_gpu_is_a_fault_only_where_one_was_asked_for(health, device, failed):
    assert failures(health([], device=device)).keys() == set(failed)


def test_health_brackets_the_run_and_is_read_again_with_any_other_target(tmp_path):
    both = {"task": "health", "when": ["after", "before"]}
    plan = plan_of(write_config(tmp_path, {"a": both, "b": {"task": "vector"}}))
    before, vector, after = plan.selected
    assert [job.target.settings.order for job in plan.selected] == [-1, 0, 1]
    for job, outdated in [(before, [before, after]), (after, [before, after]), (vector, [])]:
        job.folder.mkdir(parents=True)
        (job.folder / RESULT_FILE).touch()
        assert plan.outdated_states() == outdated
    assert len(plan_of(write_config(tmp_path, {"a": both})).outdated_states()) == 2


def test_each_function_that_is_named_is_pynvmls_and_the_double_takes_its_arguments():
    names = set(re.findall(r'"(nvml\w+)"', inspect.getsource(gpu_state) + inspect.getsource(nvml)))
    assert len(names) > 20
    for name in names:
        real = inspect.signature(getattr(pynvml, name)).parameters.values()
        required = [parameter for parameter in real if parameter.default is parameter.empty]
        assert len(inspect.signature(getattr(Nvml([]), f"_{name}")).parameters) == len(required)
    assert gpu_state._RECOVERY_ACTION == pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
