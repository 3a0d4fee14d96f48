"""Find out what a Slurm cluster has, from its partition and from probe jobs."""

from collections.abc import Sequence
from itertools import chain

from pydantic import ValidationError

from benchmill.config import ConfigError
from benchmill.config.document import nearest
from benchmill.machine import slurm
from benchmill.machine.fingerprint import Machine
from benchmill.machine.gpus import Gpus
from benchmill.pipeline.queued import require_stated_devices
from benchmill.pipeline.slurm.probes import Prober
from benchmill.planning.bounds import format_duration
from benchmill.planning.cluster import Survey, placeholder_machine
from benchmill.planning.devices import gpus_needed
from benchmill.planning.node_groups import group_size, rounds_of
from benchmill.planning.site import Site, gpu_kinds
from benchmill.planning.state import State
from benchmill.results.files import write_text
from benchmill.spec.jobs import node_count
from benchmill.spec.target import Suite
from benchmill.spec.text import print_note


def survey(suite: Suite, site: Site, state: State, python: Sequence[str] | None) -> Survey:
    """Find out what the cluster has, by probe jobs that run `python`.

    Without `python` nothing is submitted, and the last survey or Slurm's own lists are used.
    """
    require_stated_devices(suite)
    _require_plain_placement(suite)
    try:
        partition = site.partition()
    except slurm.SlurmError:
        if python:
            raise
        partition = _placeholder_partition(suite, site)
    site = site.model_copy(update={"slurm_partition": partition.name})
    prober = Prober(site, state, python, suite.max_wait) if python else None
    if prober:
        gpus = int(_uses_gpus(suite, partition))
        partition = _allowing(partition, prober.longest_minutes(partition, gpus))
    partition = _within(partition, int((suite.max_job_time or 0) / 60))
    cluster = Survey(site=site, partition=partition, fleet=suite.fleet is not None, nodes=[])
    saved = _read_saved(state) or cluster.model_copy(deep=True)
    (_survey_fleet if cluster.fleet else _survey_pool)(cluster, suite, saved, prober)
    if prober:
        cluster.partition = _allowing(partition, prober.policy_minutes)
        write_text(state.survey, cluster.model_dump_json())
    return cluster


def _within(partition: slurm.Partition, minutes: int | None) -> slurm.Partition:
    limits = filter(None, [partition.minutes, minutes])
    return partition.model_copy(update={"minutes": min(limits, default=None)})


def _allowing(partition: slurm.Partition, minutes: int | None) -> slurm.Partition:
    limited = _within(partition, minutes)
    if minutes and limited.minutes != partition.minutes:
        longest = format_duration(minutes * 60)
        print_note(f"Slurm allows you jobs of at most {longest} here")
    return limited


def _uses_gpus(suite: Suite, partition: slurm.Partition) -> bool:
    """Where there are GPUs, targets that `only` leaves out count, so that their results stay."""
    return gpus_needed(suite.targets if gpu_kinds(partition) else suite.selected, Gpus()) > 0


def _require_plain_placement(suite: Suite) -> None:
    for target in suite.selected:
        pattern = target.settings.launch.pattern
        if pattern != "neighbors" and suite.fleet is None and not target.smoke:
            raise ConfigError(f"{target.name}: `pattern: {pattern}` needs a `fleet`, such as all")
        on_ray = target.settings.launch.on_ray
        if on_ray and node_count(target) > 1:
            raise ConfigError(
                f"{target.name}: Ray across nodes needs a `ray_address`; `only` can leave it out"
            )
        if suite.fleet and target.placement.ray_address:
            raise ConfigError(
                f"{target.name}: a `ray_address` cannot be run on each node of a fleet"
            )


def _survey_pool(cluster: Survey, suite: Suite, saved: Survey, prober: Prober | None) -> None:
    """Probe one node, and keep to the nodes that are like it."""
    site, partition = cluster.site, cluster.partition
    uses_gpus = _uses_gpus(suite, partition)
    needed = max(gpus_needed(suite.selected, Gpus()), uses_gpus)
    kinds = gpu_kinds(partition)
    if uses_gpus and len(kinds) > 1 and not (site.gpu_model or site.constraint):
        raise ConfigError(
            f"the partition {partition.name} has several types of GPU ({', '.join(kinds)}); "
            "choose one with --default-resources gpu_model=TYPE"
        )
    capable = [
        node for node in partition.nodes.values() if node.gpu_count(site.gpu_model) >= needed
    ]
    if not capable:
        most = max(node.gpu_count(site.gpu_model) for node in partition.nodes.values())
        raise ConfigError(
            f"this config needs {needed} GPUs on a node, but the nodes of the partition "
            f"{partition.name} have at most {most}; choose another with --default-resources "
            "slurm_partition=NAME"
        )
    if not (up := [node for node in capable if not node.problem]):
        raise ConfigError(f"no node that could run this config is up: {capable[0].problem}")
    # A rerun stays with the kind of node that it began on, or it would measure everything again.
    before = saved.nodes if saved.site == site and not saved.fleet else []
    choice = [node.name for node in up if node.name in before] or [node.name for node in up]
    if prober:
        label = f"a node of {partition.name}"
        machine = prober.run(partition, {label: choice}, {label: int(uses_gpus)})[label]
        if isinstance(machine, str):
            raise ConfigError(machine)
    elif before and saved.machine.node in partition.nodes:
        machine = saved.machine
    else:
        machine = placeholder_machine(partition.nodes[choice[0]], site)
    node = partition.nodes[machine.node]
    cluster.nodes = [other.name for other in capable if other.like(node)] or choice
    cluster.machines = {node.name: _scale_to_node(machine, node, site)}
    widest = max(suite.selected, key=node_count)
    if prober and (count := sum(other.like(node) for other in up)) < node_count(widest):
        raise ConfigError(
            f"{widest.name} needs {node_count(widest)} nodes, but the partition {partition.name} "
            f"has {count} like {node.name} that are up; `only` can leave it out"
        )


def _survey_fleet(cluster: Survey, suite: Suite, saved: Survey, prober: Prober | None) -> None:
    """Probe each node that this run measures, and any partner that has never been probed."""
    site, nodes = cluster.site, cluster.partition.nodes
    if suite.fleet == "all":
        named = [
            n.name for n in nodes.values() if not site.gpu_model or n.gpu_count(site.gpu_model)
        ]
    else:
        within = f" in the reservation {site.reservation}" if site.reservation else ""
        scope = f"the partition {cluster.partition.name}{within}"
        named = _validate_nodes("fleet", suite.fleet or (), list(nodes), scope)
    cluster.nodes = cluster.chosen = [name for name in nodes if name in named]
    if suite.only_nodes is not None:
        cluster.chosen = _validate_nodes("only_nodes", suite.only_nodes, cluster.nodes, "the fleet")
    widest = max(suite.selected, key=node_count)
    if node_count(widest) > len(cluster.nodes):
        raise ConfigError(
            f"{widest.name} needs {node_count(widest)} nodes, but the fleet has "
            f"{len(cluster.nodes)}; `only` can leave it out"
        )
    if saved.fleet:
        cluster.machines = {n: saved.machines[n] for n in cluster.nodes if n in saved.machines}
        cluster.lost = {n: saved.lost[n] for n in cluster.nodes if n in saved.lost}
    partners = {
        name
        for target in suite.selected
        if group_size(target) > 1
        for group in chain(*rounds_of(target, cluster.nodes))
        if not set(group).isdisjoint(cluster.chosen)
        for name in group
    }
    asked = [
        n for n in cluster.nodes if n in cluster.chosen or n in partners - set(cluster.machines)
    ]
    answers: dict[str, Machine | str] = {n: nodes[n].problem for n in asked if nodes[n].problem}
    up = [nodes[name] for name in asked if name not in answers]
    uses_gpus = _uses_gpus(suite, cluster.partition)
    gpus = {node.name: node.gpu_count(site.gpu_model) * uses_gpus for node in up}
    if prober:
        answers |= prober.run(cluster.partition, {node.name: [node.name] for node in up}, gpus)
    else:
        answers |= {
            n.name: cluster.machines.get(n.name) or placeholder_machine(n, site) for n in up
        }
    for name, answer in answers.items():
        cluster.machines.pop(name, None)
        cluster.lost.pop(name, None)
        if isinstance(answer, str):
            cluster.lost[name] = answer
            continue
        seen, listed = len(answer.gpus.usable), gpus[name]
        changes: dict[str, object] = nodes[name].model_dump(include={"cpus", "memory_mib"})
        if seen < listed and not answer.gpus.problem:  # `gpus: all` would pass without the rest.
            changes["gpus"] = Gpus(problem=f"torch finds {seen} of the {listed} that Slurm lists")
        cluster.machines[name] = answer.model_copy(update=changes)
    cluster.machines = {
        name: cluster.machines[name] for name in cluster.nodes if name in cluster.machines
    }


def _validate_nodes(key: str, given: Sequence[str], valid: Sequence[str], scope: str) -> list[str]:
    if not (names := slurm.host_names(given)):
        raise ConfigError(f"{key} names no node")
    for name in names:
        if name not in valid:
            raise ConfigError(f"{key}: {name!r} is not a node of {scope}. {nearest(name, valid)}")
    return names


def _scale_to_node(machine: Machine, node: slurm.SlurmNode, site: Site) -> Machine:
    """Extend a probe's result to its node. It asks for one CPU and one GPU, to start sooner."""
    gpus = machine.gpus
    if gpus.usable:
        like = gpus.usable[0].model_copy(update={"uuid": "", "pci_address": "", "serial": ""})
        indexes = range(node.gpu_count(site.gpu_model))
        usable = tuple(like.model_copy(update={"index": index}) for index in indexes)
        gpus = gpus.model_copy(update={"usable": usable})
    return machine.model_copy(
        update={"cpus": node.cpus, "memory_mib": node.memory_mib, "gpus": gpus}
    )


def _placeholder_partition(suite: Suite, site: Site) -> slurm.Partition:
    """Make up a partition that fits the suite, for a dry run on a machine without Slurm."""
    named = suite.fleet if isinstance(suite.fleet, tuple) else suite.only_nodes
    count = max(map(node_count, suite.targets))
    names = slurm.host_names(named) if named else [f"node{n + 1}" for n in range(count)]
    gpus = {site.gpu_model or "": gpus_needed(suite.targets, Gpus())}
    nodes = {
        name: slurm.SlurmNode(name=name, cpus=1, memory_mib=2**16, gpus=gpus) for name in names
    }
    return slurm.Partition(name=site.slurm_partition or "default", minutes=None, nodes=nodes)


def _read_saved(state: State) -> Survey | None:
    try:
        return Survey.model_validate_json(state.survey.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
