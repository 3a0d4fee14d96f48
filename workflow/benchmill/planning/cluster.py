"""What a run knows about its cluster: the partition, and the machines in it that will measure."""

from pydantic import BaseModel, Field

from benchmill.machine import slurm
from benchmill.machine.fingerprint import Machine
from benchmill.machine.gpus import Gpu, Gpus
from benchmill.planning.site import Site


class Survey(BaseModel):
    site: Site
    partition: slurm.Partition
    fleet: bool
    nodes: list[str]
    """The fleet, or else the nodes that are like the one that was probed."""
    chosen: list[str] = Field(default_factory=list)
    """The nodes of the fleet that this run measures."""
    machines: dict[str, Machine] = Field(default_factory=dict)
    lost: dict[str, str] = Field(default_factory=dict)
    """Why a node of the fleet has no machine."""

    @property
    def machine(self) -> Machine:
        """The machine that the plan is made for: the one with the most GPUs."""
        machines = list(self.machines.values()) or [
            placeholder_machine(self.partition.nodes[self.nodes[0]], self.site)
        ]
        return max(machines, key=lambda machine: len(machine.gpus.usable))


def placeholder_machine(node: slurm.SlurmNode, site: Site) -> Machine:
    name = site.gpu_model or next(iter(node.gpus), "") or "unknown GPU"
    gpus = tuple(
        Gpu(index=index, name=name, uuid="", capability=(8, 0), memory_mib=0, pci_address="")
        for index in range(node.gpu_count(site.gpu_model))
    )
    sizes = node.model_dump(include={"cpus", "memory_mib"})
    return Machine(
        node=node.name, system="", cpu="", int8_saturates=False, gpus=Gpus(usable=gpus), **sizes
    )
