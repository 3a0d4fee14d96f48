"""Planning for a cluster, on Slurm's answers as text. None of this needs Slurm."""

import os
import re
import shutil
from collections import Counter
from itertools import chain, combinations, product

import pytest
import torch
import torchvision
import yaml

from benchmill.config import ConfigError, load_suite
from benchmill.machine import slurm
from benchmill.machine.fingerprint import this_machine
from benchmill.machine.gpus import Gpu, Gpus
from benchmill.pipeline.slurm import survey as surveying
from benchmill.pipeline.slurm.requests import allocation_request, allocations, request_for
from benchmill.planning.node_groups import groups, rounds_of, save_partners
from benchmill.planning.plan import Plan
from benchmill.planning.pool import shared_jobs
from benchmill.planning.site import Site
from benchmill.planning.state import State
from benchmill.runner import guard
from benchmill.spec.jobs import needs
from benchmill.spec.target import Target
from benchmill.tasks.collective.spec import CollectiveSettings
from tests.support import ROOT, snakemake, write_config

SINFO = """\
gpu*|1-00:00:00|a1|64|500000|gpu:a100:8(S:0-1),shard:a100:32|mixed|none
gpu*|1-00:00:00|a2|64|480000|gpu:a100:8(S:0,1)|idle~|none
gpu*|1-00:00:00|a3|64|500000|gpu:a100:8|drained|ECC errors | see ticket
gpu*|1-00:00:00|h1|96|900000|gpu:h100:4|allocated|none
cpu|30:00|c1|32|100000|(null)|idle*|none
plain|infinite|p1|8|16000|gpu:2|idle|none
bare|infinite|b1|64|16000|(null)|idle|none
new|infinite|m1|8|16000|gpu:2|maint|none
new|infinite|m2|8|16000|gpu:2|reserved|none
new|infinite|m3|8|16000|gpu:2|maint*|none
new|infinite|m4|8|16000|gpu:2|idle|none
"""
RESERVATION = "ReservationName=accept Nodes=m1,m2,m3 NodeCnt=3 Flags=MAINT,SPEC_NODES State=ACTIVE"
MATMUL = {"task": "matmul", "size": 64}


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Plans as a real run does, with probes that answer at once."""
    monkeypatch.delenv("SBATCH_PARTITION", raising=False)
    monkeypatch.setattr(slurm, "partitions", lambda: slurm.parse_partitions(SINFO.splitlines()))

    def plan(benchmarks, site=(), driver="600", torch="2.14", missing=0, land=0, qos=9999, **top):
        def run(self, partition, choices, gpus):
            probed.extend(choices)
            return {label: probe(partition, nodes, gpus[label]) for label, nodes in choices.items()}

        def probe(partition, nodes, count):
            node = nodes[land % len(nodes)]
            name, count = (
                next(iter(partition.nodes[node].gpus), ""),
                count - missing * (node == "a2"),
            )
            card = {"name": name, "capability": (8, 0), "memory_mib": 1, "pci_address": ""}
            usable = [Gpu(index=n, uuid=f"{node}-{n}", **card) for n in range(count)]
            facts = {"gpus": Gpus(usable=usable, driver=driver), "packages": {"torch": torch}}
            return this_machine(False).model_copy(update={"node": node, **facts})

        probed = []
        monkeypatch.setattr(surveying.Prober, "run", run)
        monkeypatch.setattr(slurm, "would_accept", lambda *words: int(words[-1][7:]) <= qos)
        top = {"device": "cuda", "defaults": {}} | top
        suite = load_suite(write_config(tmp_path, benchmarks, **top), {})
        found = surveying.survey(suite, Site.of(dict(site)), State(suite.folder), ["python"])
        made = Plan(suite, found.machine, found)
        made.probed = probed
        return made

    return plan


def asked(plan, job):
    return request_for(plan, [job]).resources


def test_sinfo_is_read():
    partitions, default = slurm.parse_partitions(SINFO.splitlines())
    nodes = {name: node for own in partitions.values() for name, node in own.nodes.items()}
    assert default == "gpu"
    assert [own.minutes for own in partitions.values()] == [1440, 30, None, None, None]
    assert [nodes[name].gpus for name in ("a1", "a2", "c1", "p1")] == [
        {"a100": 8}, {"a100": 8}, {}, {"": 2},
    ]  # fmt: skip
    assert {name: node.problem for name, node in nodes.items() if node.problem} == {
        "a3": "Slurm lists a3 as drained (ECC errors | see ticket)",
        "c1": "Slurm lists c1 as idle*",
        "m1": "Slurm lists m1 as maint",
        "m2": "Slurm lists m2 as reserved",
        "m3": "Slurm lists m3 as maint*",
    }


@pytest.mark.parametrize("count", range(2, 12))
def test_pairs_come_in_two_disjoint_rounds_that_link_all_nodes(count):
    nodes = [f"n{n}" for n in range(count)]
    pairs = groups(nodes, 2)
    for part in (pairs[: count // 2], pairs[count // 2 :]):
        assert all(set(a).isdisjoint(b) for a, b in combinations(part, 2))
    assert len(set(pairs)) == (1 if count == 2 else count // 2 * 2)
    partners = Counter(node for pair in pairs for node in pair)
    assert set(partners) == set(nodes)
    assert count == 2 or sum(own == 1 for own in partners.values()) == count % 2 * 2
    assert groups(nodes, 1) == [(node,) for node in nodes]
    assert all(
        {n for group in groups(nodes, size) for n in group} == set(nodes)
        for size in range(1, count + 1)
    )


def test_jobs_keep_to_the_kind_of_node_that_was_probed(planned):
    train = {"task": "training", "model": "lstm", "ranks": "all", "nodes": 2, "timeout": 600}
    plan = planned({"t": train}, {"gpu_model": "a100", "slurm_extra": "--nice=5"})
    assert asked(plan, plan.selected[0]) == {
        "gres": "gpu:a100:8",
        "nodes": 2,
        "tasks": 2,
        "tasks_per_gpu": 0,
        "mpi": "srun",
        "mem_mb": 432_000,
        "cpus_per_task": -1,
        "runtime": 15,
        "slurm_partition": "gpu",
        "slurm_extra": "--exclusive --exclude=h1 --nice=5",
    }


def test_a_new_driver_or_torch_measures_again_but_another_node_does_not(planned):
    def folder(**facts):
        return planned({"m": MATMUL}, {"gpu_model": "a100"}, **facts).selected[0].folder

    assert folder() == folder(land=1)
    assert len({folder(), folder(driver="700"), folder(torch="3")}) == 3


@pytest.mark.parametrize(
    ("keys", "site", "top", "words"),
    [
        ({}, {}, {}, "several types of GPU (a100, h100)"),
        ({}, {"gpu_model": "v100"}, {}, "no GPU of the type 'v100'; it has a100, h100"),
        ({}, {"gpu_model": "a100; ls"}, {}, "must be a GPU type"),
        ({}, {"slurm_partition": "gpus"}, {}, "Did you mean 'gpu'"),
        ({"gpus": 4}, {"slurm_partition": "plain"}, {}, "needs 4 GPUs on a node"),
        ({"device": "cpu"}, {"slurm_partition": "cpu"}, {}, "Slurm lists c1 as idle*"),
        ({}, {}, {"device": "auto"}, "set `device` to cuda or cpu"),
        ({}, {}, {"fleet": ["a1", "a9"]}, "'a9' is not a node of the partition gpu"),
        ({}, {}, {"fleet": ["a1"], "only_nodes": ["a2"]}, "'a2' is not a node of the fleet"),
        ({"nodes": 3}, {"gpu_model": "a100"}, {}, "has 2 like a1 that are up"),
        ({"nodes": 2}, {}, {"fleet": ["a1"]}, "needs 2 nodes, but the fleet has 1"),
        ({"pattern": "all-pairs"}, {"gpu_model": "a100"}, {}, "needs a `fleet`"),
        ({"nodes": 2, "launcher": "ray"}, {}, {}, "needs a `ray_address`"),
    ],
)
def test_what_a_cluster_cannot_do_is_refused(planned, keys, site, top, words):
    with pytest.raises(ConfigError) as error:
        planned({"t": {"task": "training", "model": "lstm", **keys}}, site, **top)
    assert words in str(error.value)


def test_a_fleet_builds_each_engine_on_its_own_kind_of_gpu(planned):
    plan = planned(
        {"e": {"task": "inference", "model": "lstm", "runtime": "tensorrt"}}, fleet="all"
    )
    builds = {getattr(job, "gpu", job.kind): asked(plan, job) for job in plan.jobs.values()}
    assert builds["a100"]["slurm_extra"] == "--exclusive --exclude=a3,h1"
    assert builds["h100"]["slurm_extra"] == "--exclusive --exclude=a1,a2,a3"
    assert builds["h100"]["gres"] == "gpu:1"
    assert "gres" not in builds["export"]


def test_a_node_that_falls_short_is_reported_and_not_measured(planned):
    plan = planned(
        {"all": MATMUL | {"gpus": "all"}, "eight": MATMUL | {"gpus": 8}}, fleet="all", missing=1
    )
    reasons = {(each.target.benchmark, *each.nodes): each.reason for each in plan.blocked}
    assert [(job.target.benchmark, *job.nodes) for job in plan.selected] == [
        ("all", "a1"), ("all", "h1"), ("eight", "a1"),
    ]  # fmt: skip
    assert "torch finds 7 of the 8 that Slurm lists" in reasons["all", "a2"]
    assert "needs 8 GPUs (`gpus`, `ranks`), but h1 has 4" in reasons["eight", "h1"]


def test_only_nodes_asks_and_measures_those_nodes_alone(planned):
    benchmarks = {"m": MATMUL, "c": {"task": "collective", "nodes": 2}}
    whole = planned(benchmarks, fleet="all")
    again = planned(benchmarks, fleet="all", only_nodes=["a2"])
    assert again.probed == ["a2"]
    assert sorted(job.nodes for job in again.selected) == [("a1", "a2"), ("a2",)]
    assert again.jobs.keys() == whole.jobs.keys()


def test_a_nodes_targets_share_as_few_jobs_as_the_time_limit_allows(planned):
    def sizes(budget):
        benchmark = MATMUL | {"size": list(range(1, 101)), "budget": budget}
        plan = planned({"m": benchmark}, fleet=["a1", "h1"])
        return [len(jobs) for jobs in allocations(plan.survey, plan.selected).values()]

    assert sizes(30) == [100, 100]
    # Each takes 1,690 s with its start-up. A day less 5 minutes also leaves 2,910 s for a hang.
    assert sizes(1000) == [49, 49, 2, 49, 49, 2]


def shipped(planned, name, **top):
    config = yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text())
    return planned(config.pop("benchmarks"), **config | top)


def minutes_on_a_node(planned, name, **top):
    plan = shipped(planned, name, fleet=["a1"], **top)
    due = [job for job in plan.selected if not job.skip]
    parts = allocations(plan.survey, due).values()
    return [allocation_request(plan.survey, jobs).resources["runtime"] for jobs in parts]


def test_a_fleet_asks_for_its_expected_time_and_one_timeout(planned):
    (minutes,) = minutes_on_a_node(planned, "acceptance")
    assert 3 * 60 < minutes < 12 * 60  # The sum of its timeouts is over 30 hours.


@pytest.mark.parametrize("limit", [{"qos": 137}, {"max_job_time": 137 * 60}])
def test_jobs_are_packed_by_the_longest_that_is_allowed(planned, limit):
    minutes = minutes_on_a_node(planned, "training-8gpu", **limit)
    assert max(minutes) == 137 and len(minutes) >= 3  # 26 targets launch 8 ranks 7 times each.


def test_ray_paritys_targets_can_be_chosen_under_slurm(planned):
    def plan(only, **site):
        return shipped(planned, "ray-parity", only=only, site=site, device="auto")

    assert len(plan("workers", slurm_partition="bare").selected) == 4
    with pytest.raises(ConfigError, match="needs 4 nodes, but the partition gpu has 2"):
        plan("4-nodes-.*-fp32-r4", gpu_model="a100")


def test_a_reservation_is_the_fleet_and_holds_its_nodes_from_others(planned, monkeypatch):
    monkeypatch.setattr(slurm, "ask", lambda *_: [RESERVATION])
    site = {"slurm_partition": "new"}
    for named in ({"reservation": "accept"}, {"slurm_extra": "--reservation=accept"}):
        plan = planned({"m": MATMUL}, site | named, fleet="all")
        assert [job.nodes for job in plan.selected] == [("m1",), ("m2",)]
        assert [(each.nodes, each.reason) for each in plan.blocked] == [
            (("m3",), "Slurm lists m3 as maint*")
        ]
    plan = planned({"m": MATMUL}, site, fleet="all")
    assert [job.nodes for job in plan.selected] == [("m4",)]
    assert all("--slurm-reservation" in each.reason for each in plan.blocked[:2])


@pytest.mark.parametrize("count", range(2, 12))
def test_a_patterns_rounds_are_disjoint_and_leave_no_node_out(count):
    nodes = [f"n{n:02}" for n in range(count)]

    def rounds(pattern, size=2):
        settings = CollectiveSettings(pattern=pattern, nodes=size)
        found = rounds_of(Target(benchmark="b", name="b", settings=settings), nodes)
        assert all(len(set(chain(*each))) == sum(map(len, each)) for each in found)
        assert set(chain(*chain(*found))) == set(nodes)
        return found

    assert rounds("all-nodes") == [[tuple(nodes)]]
    assert sorted(chain(*rounds("all-pairs"))) == list(combinations(nodes, 2))
    assert len(rounds("all-pairs")) == count - 1 + count % 2
    for pattern, size in product(("groups", "spread"), range(2, count + 1)):
        assert [len(each) for each in chain(*rounds(pattern, size))] == [size] * -(-count // size)
    assert rounds("spread")[0][0] == (nodes[0], nodes[count // 2])


def test_all_nodes_at_once_leaves_out_the_node_that_is_down(planned):
    link = {"task": "collective", "ranks": 2, "pattern": "all-nodes"}
    plan = planned({"c": link}, fleet="all")
    (job,) = plan.selected
    assert (job.nodes, job.target.settings.world) == (("a1", "a2", "h1"), 6)
    assert asked(plan, job)["nodes"] == 3
    assert [each.nodes for each in plan.blocked] == [("a3",)]
    smoke = planned({"c": link}, fleet=["a1", "a2", "h1"], smoke=True)
    assert {job.nodes: job.target.settings.world for job in smoke.selected} == {
        ("a1", "a2"): 2,
        ("a2", "h1"): 2,
    }


def test_a_second_round_is_part_of_later_plans(planned):
    benchmarks = {"c": {"task": "collective", "pattern": "groups"}}
    first = planned(benchmarks, fleet=["a1", "a2", "h1"])
    save_partners(first.state, {first.suite.targets[0].name: {"h1": ("a1", "h1")}})
    later = planned(benchmarks, fleet=["a1", "a2", "h1"])
    assert [job.nodes for job in later.selected] == [("a1", "a2"), ("a2", "h1"), ("a1", "h1")]
    assert later.stamp == first.stamp


def test_a_pretrained_model_needs_the_internet_only_in_its_fetch_job(
    tmp_path, monkeypatch, planned
):
    downloaded = tmp_path / "hub/checkpoints/squeezenet1_1-b8a52dc0.pth"
    downloaded.parent.mkdir(parents=True)
    torch.save(torchvision.models.squeezenet1_1().state_dict(), downloaded)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    options = {"models": {"net": {"torchvision": "squeezenet1_1", "weights": "pretrained"}}}
    benchmarks = {"b": {"task": "inference", "model": ["net", "lstm"]}}
    plan = planned(benchmarks, {"slurm_partition": "plain"}, device="cpu", **options)
    pretrained, random = sorted(plan.selected, key=lambda job: job.target.model.name != "net")
    assert needs(random) == []
    (needed,) = needs(pretrained)
    assert guard.run_job(pretrained).status == "not_run"
    assert guard.run_job(plan.jobs[needed.parent]).status == "ok"

    from benchmill.models import store

    monkeypatch.setattr(torchvision.models, "get_model", None)
    assert store.ensure(pretrained.model).classes == 1000
    assert store.load_module(pretrained.model)(torch.zeros(1, 3, 64, 64)).shape == (1, 1000)


def test_a_dry_run_through_the_profile_needs_no_slurm(tmp_path, monkeypatch):
    models = {"net": {"timm": "resnet18.a1_in1k", "weights": "pretrained"}}
    benchmarks = {"b": {"task": "inference", "model": "net", "runtime": "tensorrt", "gpus": 2}}
    config = write_config(tmp_path, benchmarks, "cuda", models)
    monkeypatch.setenv("PATH", str(tmp_path))  # Not even a Slurm that this machine may have.
    for name in ("bash", "which"):
        (tmp_path / name).symlink_to(shutil.which(name, path=os.defpath))
    flags = ["--profile", ROOT / "profiles/slurm", "--default-resources", "gpu_model=l4"]
    run = snakemake("-n", "--configfile", config, *flags, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert {"fetch", "export", "engine", "measure"} <= set(
        re.findall(r"^(\w+) +1$", run.stdout, re.M)
    )
    assert not (tmp_path / "results").exists()


def test_a_workload_on_any_gpu_is_one_job_with_one_gpu(planned):
    matmuls = {"b": MATMUL | {"gpus": "any", "precision": ["fp32", "fp16"]}}
    plan = planned(matmuls, {"gpu_model": "a100"})
    (jobs,) = shared_jobs(plan.selected)
    assert plan.shares_jobs and [job.pool for job in jobs] == [None, None]
    resources = allocation_request(plan.survey, jobs).resources
    assert resources["gres"] == "gpu:a100:1" and "--exclusive" in resources["slurm_extra"]
    fleet = planned(matmuls, {"gpu_model": "a100"}, fleet=["a1", "a2"])
    assert Counter(job.nodes for job in fleet.selected) == {("a1",): 2, ("a2",): 2}
