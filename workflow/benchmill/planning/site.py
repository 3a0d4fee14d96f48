"""Where on a Slurm cluster the user wants to measure."""

import os
import re
import shlex
from collections.abc import Mapping

from benchmill.config import ConfigError
from benchmill.config.document import nearest
from benchmill.machine import slurm
from benchmill.spec.values import Frozen


class Site(Frozen):
    """The fields are named as Snakemake's Slurm plugin names these resources and flags."""

    slurm_partition: str | None = None
    slurm_account: str | None = None
    gpu_model: str | None = None
    constraint: str | None = None
    qos: str | None = None
    reservation: str | None = None
    slurm_extra: str = ""

    @classmethod
    def of(cls, settings: Mapping[str, object]) -> "Site":
        # The plugin always names a partition, which would silence Slurm's own variable.
        given = {"slurm_partition": os.environ.get("SBATCH_PARTITION")} | {
            name: str(value) for name in cls.model_fields if (value := settings.get(name))
        }
        in_extra = re.search(r"--reservation[= ]['\"]?([^\s'\"]+)", given.get("slurm_extra") or "")
        given.setdefault(
            "reservation", in_extra[1] if in_extra else os.environ.get("SBATCH_RESERVATION")
        )
        site = cls.model_validate(given)
        if not re.fullmatch(r"[\w.-]*", site.gpu_model or ""):
            raise ConfigError(f"gpu_model must be a GPU type of Slurm's, not {site.gpu_model!r}")
        return site

    def gres(self, gpus: int) -> str | None:
        return ":".join(filter(None, ["gpu", self.gpu_model, str(gpus)])) if gpus else None

    def sbatch_options(self) -> list[str]:
        named = {"partition": self.slurm_partition, "account": self.slurm_account}
        named |= self.model_dump(include={"constraint", "qos", "reservation"})
        options = [f"--{name}={value}" for name, value in named.items() if value]
        return options + shlex.split(self.slurm_extra)

    def partition(self) -> slurm.Partition:
        """Return the partition as our jobs meet it: with a reservation, only that one's nodes."""
        partitions, default = slurm.partitions()
        if (name := self.slurm_partition or default) is None:
            raise ConfigError(
                "Slurm has no default partition, so choose one with --default-resources "
                f"slurm_partition=NAME. It has: {', '.join(partitions)}"
            )
        if name not in partitions:
            raise ConfigError(f"Slurm has no partition {name!r}. {nearest(name, partitions)}")
        partition = self._within_reservation(partitions[name])
        kinds = gpu_kinds(partition)
        if self.gpu_model and self.gpu_model not in kinds:
            raise ConfigError(
                f"the partition {name} has no GPU of the type {self.gpu_model!r}; "
                f"it has {', '.join(filter(None, kinds)) or 'none with a type'}"
            )
        return partition

    def _within_reservation(self, partition: slurm.Partition) -> slurm.Partition:
        names = self.reservation.split(",") if self.reservation else []
        if not (held := {node for name in names for node in slurm.reserved_nodes(name)}):
            advice = "; to run there, name its reservation with --slurm-reservation"
            nodes = {
                name: node.model_copy(update={"problem": node.problem + advice * node.reserved})
                for name, node in partition.nodes.items()
            }
            return partition.model_copy(update={"nodes": nodes})
        nodes = {
            name: node.model_copy(update={"problem": ""}) if node.reserved else node
            for name, node in partition.nodes.items()
            if name in held
        }
        if not nodes:
            raise ConfigError(
                f"the reservation {self.reservation} has no node of the partition {partition.name}"
                "; choose another with --default-resources slurm_partition=NAME"
            )
        return partition.model_copy(update={"nodes": nodes})


def gpu_kinds(partition: slurm.Partition) -> list[str]:
    return sorted({kind for node in partition.nodes.values() for kind in node.gpus})
