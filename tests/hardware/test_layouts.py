"""Fleets of four nodes of each published layout, under the shipped config's pass marks.

`health` and `rdma` run on each node's sysfs and NVML. The other speeds are the layout's.
"""

import json
import shutil
from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest

from benchmill.accept.expected import Expected
from benchmill.accept.fleet import inspect
from benchmill.config.pass_marks import read_pass_marks
from benchmill.machine import adapters, nccl
from benchmill.machine.fabric import find_fabric
from benchmill.machine.fingerprint import this_machine
from benchmill.runner.barrier import Barrier
from benchmill.runner.repeat import repeat
from benchmill.table.measurements import group
from benchmill.tasks.health import load
from benchmill.tasks.rdma import run as rdma
from tests.analysis.made import ended, figure
from tests.doubles import cuda
from tests.doubles.adapters import add_adapter
from tests.doubles.nvml import Nvml
from tests.hardware.layouts import DGX_H100, DOWN, HGX_B200, LAYOUTS, NDR, card, mlx, rails
from tests.hardware.support import log_xid, rows_from
from tests.support import ROOT, job_for

MARKS = read_pass_marks(ROOT / "configs/fleet.yaml")
NODES = ("n0", "n1", "n2", "n3")
TIMES = {"before": "2026-01-01T10:00:00Z", "after": "2026-01-01T11:00:00Z"}
ETHERNET = {"layer": "Ethernet", "rate": "100 Gb/sec"}
_SOUND = {}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    machine = this_machine(look_for_gpus=False)

    @cache
    def make(**keys):
        folder = tmp_path_factory.mktemp("job")
        return job_for(folder, device="cuda", machine=machine, defaults={}, **keys)[1]

    return make


def perftest_output(pair, port, tcp_port):
    """92% of the port's rate."""
    titles = " #bytes  #iterations  BW peak[Gb/sec]  BW average[Gb/sec]  MsgRate[Mpps]"
    return f"{titles}\n 8388608  5000  0.00  {0.92 * float(port.rate.split()[0]):.2f}  0.005\n"


@pytest.fixture
def measure(job, sysfs, monkeypatch):
    monkeypatch.setattr(load, "_BYTES", 64)
    monkeypatch.setattr(rdma, "missing_program", lambda settings: None)
    monkeypatch.setattr(rdma._Pair, "_serve", lambda *_: 0)
    monkeypatch.setattr(rdma._Pair, "_connect", perftest_output)

    def run(own, node, at):
        return rows_from(own, [repeat(own, None, 0, Barrier.alone())], node=node, at=at)

    def node_rows(layout, node, during=None):
        """`during` happens to the node's GPUs and ports between its two checks."""
        shutil.rmtree(sysfs, ignore_errors=True)
        cards = layout.build(sysfs, node)
        cuda.install(Nvml(cards), monkeypatch.setattr)
        rows = run(job(task="health", when="before", load_time=1e-6), node, TIMES["before"])
        if during:
            during(cards, sysfs, layout)
        rows += run(job(task="rdma"), node, TIMES["before"])
        rows += run(job(task="health", load_time=1e-6), node, TIMES["after"])
        return rows + speeds(layout, node)

    def fleet(layout, faulty=None, during=None):
        """The second node is the `faulty` one."""
        if repr(layout) not in _SOUND:
            _SOUND[repr(layout)] = node_rows(layout, "n0")
        own = dict.fromkeys(NODES, layout) | {"n1": faulty or layout}
        rows = [moved(row, node) for node in ("n0", "n2", "n3") for row in _SOUND[repr(layout)]]
        rows += node_rows(own["n1"], "n1", during)
        for pair in (*pairwise(NODES), ("n0", "n3")):
            rows += collective(min(map(own.get, pair), key=lambda one: one.network), pair)
        return judge(rows, layout)

    fleet.node = node_rows
    return fleet


def judge(rows, layout):
    return inspect(group(rows), expected=Expected(MARKS.model_copy(update={"gpus": layout.gpus})))


def moved(row, node):
    return row.model_copy(update={"node": node, "device_id": row.device_id.replace("n0", node)})


def speeds(layout, node):
    copy = {"task": "copy", "metric": "bandwidth", "case": f"numa=0 bytes={2**28}", "node": node}
    copy |= {"device_name": layout.gpu["name"], "params": json.dumps({"direction": "htod"})}
    rows = [
        figure("copy", layout.copy, 0.002, device=f"cuda:{n}", device_id=uuid, **copy)
        for n in range(layout.gpus)
        for uuid in [f"GPU-{node}-{n + 1}"]
    ]
    return rows + (collective(layout, [node]) if layout.all_reduce else [])


def collective(layout, nodes):
    found = nccl.findings_of([nccl.transports(layout.nccl_log(len(nodes)))], len(nodes))
    target, speed = ("pairs", layout.network) if nodes[1:] else ("within", layout.all_reduce)
    devices = ";".join(f"cuda:{n}" for _ in nodes for n in range(layout.gpus))
    shared = {"task": "collective", "node": ";".join(nodes), "device": devices, "device_id": ""}
    shared |= {"device_name": layout.gpu["name"], "ranks": layout.gpus * len(nodes)}
    shared["flags"] = ";".join(found.flags)
    return [
        figure(target, speed, 0.002, "busbw", case=f"bytes={2**33}", **shared),
        ended(target, "ok", metric="nvls", reason=found.texts["nvls"], **shared),
    ]


def words(inspection):
    return [verdict.word for verdict in inspection.verdicts]


@pytest.mark.parametrize("name", LAYOUTS)
def test_sound_nodes_pass_together_and_alone(measure, name):
    layout = LAYOUTS[name]
    result = measure(layout)
    assert (result.findings, words(result)) == ([], ["pass"] * 4)
    by_peers = any("only peers judge copy" in w or "copy on" in w for w in result.warnings)
    assert by_peers == layout.gpu.get("virtual", False)
    rows = _SOUND[repr(layout)]
    assert words(judge(rows, layout)) == ["pass"]
    (fabric,) = {row.text for row in rows if row.metric == "fabric"}
    assert set(fabric.split()) == (set(layout.compute) or {"none"})
    tested = {row.point.get("adapter", row.status) for row in rows if row.task == "rdma"}
    assert tested == (set(layout.compute) if has_counters(layout) else {"skipped"})


def first_ports(layout, count, **changes):
    return layout.with_ports(**dict.fromkeys(list(layout.compute)[1 : count + 1], changes))


def gpu(**changes):
    return lambda cards, sysfs, layout: vars(cards[-1]).update(changes)


def port(**counters):
    def change(cards, sysfs, layout):
        name, keys = next(iter(layout.compute.items()))
        add_adapter(sysfs, name, **keys | counters)

    return change


def logs(number, text="", inside=""):
    return lambda cards, sysfs, layout: log_xid(cards[-1].bus, number, text=text, inside=inside)


def lose_a_link(cards, sysfs, layout):
    cards[-1].nvlinks[3] = 0


def always(layout):
    return True


def has_ports(layout):
    return bool(layout.compute)


def has_counters(layout):
    """EFA has none, and its ports are always active."""
    return any(keys.get("layer") != "Unknown" for keys in layout.compute.values())


def has_nvlinks(layout):
    return bool(layout.gpu["nvlinks"])


def has_replays(layout):
    return has_nvlinks(layout) and layout.gpu["capability"] < (10, 0)


def is_blackwell(layout):
    return layout.gpu["capability"] >= (10, 0)


# Each fault: where it can be, the node as it is built or what then happens to it, and its words.
BUILT = {
    "two dead ports": (has_counters, lambda x: first_ports(x, 2, **DOWN), "is DOWN"),
    "half the ports dead": (has_counters, lambda x: first_ports(x, 4, **DOWN), "link DOWN"),
    "a slow port": (
        has_counters,
        lambda x: first_ports(x, 1, rate="100 Gb/sec (2X HDR)"),
        "runs at 100 Gb/sec",
    ),
    "a lost adapter": (
        has_ports,
        lambda x: x.but(compute=dict(list(x.compute.items())[1:])),
        "adapter_names",
    ),
    "a slow network": (always, lambda x: x.but(network=x.network / 4), "with every partner"),
    "no GPUDirect": (
        has_ports,
        lambda x: x.but(transport="NET/IB/0", network=x.network * 0.99),
        "without GPUDirect",
    ),
    "slow copies": (always, lambda x: x.but(copy=x.copy / 2), "in copy"),
    "a slow link above a switch": (
        lambda x: "virtual" not in x.gpu,
        lambda x: x.but(links=((3, 16), *x.links[1:])),
        "host_link Gen3 x16",
    ),
    "a slow all-reduce": (has_nvlinks, lambda x: x.but(all_reduce=x.all_reduce / 2), "in within"),
    "no NVLS": (
        lambda x: x.nvls,
        lambda x: x.but(nvls=False, all_reduce=x.all_reduce * 370 / 480),
        "in within",
    ),
    "no NVLink": (
        has_nvlinks,
        lambda x: x.but(gpu=x.gpu | {"nvlinks": [0] * len(x.gpu["nvlinks"])}),
        "down: 0 of",
    ),
}
HAPPENS = {
    "a narrow link": (always, gpu(pcie_width=4), "x4"),
    "an NVLink down": (has_nvlinks, lose_a_link, "NVLink 3 is down"),
    "CRC errors": (has_nvlinks, gpu(crc_errors=10**7), "nvlink_crc_errors rose by"),
    "replays": (has_replays, gpu(replays=10**7), "nvlink_replays rose by"),
    "symbol errors": (has_counters, port(symbol_error=60_000), "symbol_error rose by 60,000"),
    "receive errors": (has_counters, port(port_rcv_errors=60_000), "port_rcv_errors rose by"),
    "flaps up to the maximum": (has_counters, port(link_downed=255), "link_downed rose by 255"),
    "an Xid that takes a reset": (always, logs(109), "Xid 109"),
    "an Xid of a MIG instance": (has_nvlinks, logs(95, inside=" GPU-I:01 GPU-CI:00"), "Xid 95"),
    "a fatal NVLink Xid": (is_blackwell, logs(149, "NETIR_LINK_EVT  Fatal   XC0 i0"), "Xid 149"),
    "SRAM errors": (always, gpu(sram_errors=500), "SRAM errors in its lifetime: 500"),
}


@pytest.mark.parametrize(
    ("name", "fault"),
    [(n, f) for n, x in LAYOUTS.items() for f, (can, *_) in (BUILT | HAPPENS).items() if can(x)],
)
def test_each_fault_fails_its_node_alone_and_is_named(measure, name, fault):
    layout, (_, change, named) = LAYOUTS[name], (BUILT | HAPPENS)[fault]
    result = measure(layout, change(layout)) if fault in BUILT else measure(layout, during=change)
    assert words(result) == ["pass", "fail", "pass", "pass"]
    assert any(named in detail for detail in result.verdicts[1].details), result.verdicts[1]


@pytest.mark.parametrize("name", [name for name in LAYOUTS if has_counters(LAYOUTS[name])])
def test_dead_ports_need_no_peers_and_a_stopped_counter_is_no_pass(measure, name):
    layout = LAYOUTS[name]
    rows = measure.node(first_ports(layout, 2, **DOWN), "n0")
    dead = list(layout.compute)[1:3]
    assert [row.point["adapter"] for row in rows if row.task == "rdma" and row.fails] == dead
    (verdict,) = judge(rows, layout).verdicts
    assert verdict.fails and any("6 of the fabric's 8 ports" in text for text in verdict.details)
    result = measure(layout, first_ports(layout, 1, link_downed=255))
    assert words(result) == ["pass", "untested", "pass", "pass"]
    assert f"{dead[0]} link_downed has stopped at its maximum" in result.findings[0].detail


@pytest.mark.parametrize(
    ("changes", "floor"),
    [
        ({"copy": 44}, None),
        ({"copy": 25}, 43),
        ({"copy": 25, "links": ((4, 16), (5, 16))}, None),
        ({"copy": 12, "links": ((4, 16), (5, 16))}, 43 / 2),
        ({"all_reduce": 370}, 414),
        ({"all_reduce": 370, "nvls": False}, None),
        ({"all_reduce": 300, "nvls": False}, 330),
    ],
)
def test_the_floors_follow_the_host(measure, changes, floor):
    layout = replace(DGX_H100, **changes)
    result = judge(measure.node(layout, "n0"), layout)
    assert {round(f.expected, 1) for f in result.findings} == ({floor} if floor else set())
    assert any("NVLink SHARP" in warning for warning in result.warnings) == (not layout.nvls)


def dual(count, second):
    cards = (card(n, "B", **{f"a{n}": {"rate": NDR}, f"b{n}": second}) for n in range(count))
    return {name: keys for each in cards for name, keys in each.items()}


@pytest.mark.parametrize(
    ("ports", "linked", "broken"),
    [
        (HGX_B200.others, 0, []),
        (rails(mlx(0), "100 Gb/sec") | card(1, "", e=ETHERNET, f=ETHERNET), 1, []),
        (dual(4, DOWN) | {"b0": dual(1, {"rate": NDR})["b0"]}, 5, []),
        (dual(4, {"rate": NDR}) | {"b0": dual(1, DOWN)["b0"]}, 7, ["b0"]),
        (rails(mlx(*range(9)), NDR) | {"mlx5_8": {"rate": "200 Gb/sec"}}, 8, []),
        (
            rails(mlx(*range(9)), NDR) | {"mlx5_8": {"rate": "200 Gb/sec"}, "mlx5_1": DOWN},
            7,
            ["mlx5_1"],
        ),
    ],
)
def test_other_cablings(sysfs, ports, linked, broken):
    for name, keys in ports.items():
        add_adapter(sysfs, name, **keys)
    fabric = find_fabric(adapters.ports())
    assert (len(fabric.linked), [port.name for port in fabric.broken]) == (linked, broken)
