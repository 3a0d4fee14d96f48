"""Sound nodes of six kinds, as Linux, NVML and NCCL show them. None is a recording.

Each names the published sources of its layout and speeds. What they do not give is marked as
assumed, and PCI addresses are made up. Common to all:

- a port's files and the widths of its counters: Linux, drivers/infiniband/core/sysfs.c;
- EFA's link layer and rate: efa_port_link_layer and efa_query_port in its kernel driver;
- the boards' ids: scitix/sichek, the tests of its InfiniBand rail count;
- NCCL's lines: its transport/ sources, and the strings of the installed library;
- about 370 GB/s between H100s and 480 with NVLS: NVIDIA/nccl-tests issue 212;
- 24 GB/s for each adapter of 200 Gb/s, and 46 for 400: NVIDIA/nccl-tests issues 119 and 290;
- copies on Gen4 and Gen5 hosts: a little over the limits of Azure/azurehpc-health-checks.
"""

from dataclasses import dataclass, field, replace

from tests.doubles.adapters import add_adapter, add_pci_chain
from tests.doubles.nvml import Card

NDR, HDR, EDR = "400 Gb/sec (4X NDR)", "200 Gb/sec (4X HDR)", "100 Gb/sec (4X EDR)"
DOWN = {"state": "1: DOWN", "rate": "10 Gb/sec (4X SDR)"}
A100 = {"name": "NVIDIA A100-SXM4-40GB", "capability": (8, 0), "nvlinks": [1] * 12}
H100 = {"name": "NVIDIA H100 80GB HBM3", "capability": (9, 0), "nvlinks": [1] * 18}
B200 = {"name": "NVIDIA B200", "capability": (10, 0), "nvlinks": [1] * 18}
GEN5 = {"pcie_generation": 5, "max_generation": 5}


def rails(names, rate, board="", **keys):
    """Cards of one port each."""
    return {
        name: {"rate": rate, "board": board, "function": f"0000:{0x80 + n:02x}:00.0", **keys}
        for n, name in enumerate(names)
    }


def card(bus, board, **ports):
    return {
        name: {"board": board, "function": f"0000:{bus:02x}:00.{n}", **keys}
        for n, (name, keys) in enumerate(ports.items())
    }


def mlx(*numbers):
    return [f"mlx5_{number}" for number in numbers]


@dataclass(frozen=True)
class Layout:
    gpu: dict
    compute: dict
    """The ports of the compute fabric."""
    others: dict = field(default_factory=dict)
    gpus: int = 8
    links: tuple = ()
    """The generation and width of each PCIe link from the CPU to a GPU. A VM shows none."""
    copy: float = 0
    """GB/s from the host."""
    all_reduce: float = 0
    nvls: bool = False
    network: float = 0
    """GB/s of an all-reduce between two nodes."""
    transport: str = "NET/IB/0/GDRDMA"

    def but(self, **changes):
        return replace(self, **changes)

    def with_ports(self, **changes):
        return self.but(compute={k: v | changes.get(k, {}) for k, v in self.compute.items()})

    def build(self, sysfs, node):
        """Write the node's sysfs, and return its GPUs."""
        cards = [Card(f"GPU-{node}-{bus}", bus=bus, **self.gpu) for bus in range(1, self.gpus + 1)]
        for each in cards:
            each.nvlinks = list(each.nvlinks)
            add_pci_chain(sysfs, f"0000:{each.bus:02x}:00.0", self.links)
        for name, keys in (self.compute | self.others).items():
            counters = ("link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors")
            zeros = {} if keys.get("layer") == "Unknown" else dict.fromkeys(counters, 0)
            add_adapter(sysfs, name, **zeros | keys)
        return cards

    def nccl_log(self, nodes):
        lines = ["Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM"]
        lines += [f"NVLS multicast support is {'' if self.nvls else 'not '}available on dev 0"]
        if nodes > 1:
            lines += [f"Channel 00/0 : 7[7] -> 8[0] [send] via {self.transport}"]
        elif self.nvls:
            lines += ["NVLS comm 0x55d0 headRank 0 nHeads 8 nvlsRanks 8 buffSize 1048576"]
        return "".join(f"h:1:2 [0] NCCL INFO {line}\n" for line in lines)


# NVIDIA/nccl issue 1505 has its topology: Gen4 x16 through two switches, 12 NVLinks, and adapters
# of 200 Gb/s. rapidsai/ucx-py issue 749 lists its twelve ports. That one port of each storage card
# is InfiniBand at the fabric's own rate, and those cards' id, are assumed.
_STORAGE = {"rate": HDR}, {"rate": EDR, "layer": "Ethernet"}
DGX_A100 = Layout(
    A100,
    rails(mlx(0, 1, 2, 3, 6, 7, 8, 9), HDR, "MT_0000000223"),
    card(0x61, "MT_0000000225", mlx5_4=_STORAGE[0], mlx5_5=_STORAGE[1])
    | card(0xE1, "MT_0000000225", mlx5_10=_STORAGE[0], mlx5_11=_STORAGE[1]),
    links=((4, 16),) * 3,
    copy=24,
    all_reduce=230,
    network=190,
)

# The compute ports' names: the DGX H100 User Guide, table 6. The two dual-port cards, each with an
# InfiniBand port for storage and an Ethernet port: the DGX BasePOD deployment guide, "Networking".
_STORAGE = {"rate": "200 Gb/sec (2X NDR)"}, {"rate": EDR, "layer": "Ethernet"}
DGX_H100 = Layout(
    H100 | GEN5,
    rails(mlx(0, 3, 4, 5, 6, 9, 10, 11), NDR, "MT_0000000838"),
    card(0x29, "MT_0000000834", mlx5_1=_STORAGE[0], mlx5_2=_STORAGE[1])
    | card(0xAA, "MT_0000000834", mlx5_7=_STORAGE[0], mlx5_8=_STORAGE[1]),
    links=((5, 16),) * 2,
    copy=55,
    all_reduce=480,
    nvls=True,
    network=368,
)

# The four functions that manage the NVSwitches, mlx5_8 to mlx5_11: siderolabs/extensions issue
# 893; their rate and id: scitix/sichek. 18 NVLinks: vllm-project/vllm issue 16336. It has RoCE
# here, so that its only InfiniBand is the wrong choice. Its all-reduce is assumed.
_BRIDGE = dict.fromkeys(mlx(8, 9, 10, 11), {"rate": "100 Gb/sec (2X HDR)"})  # noqa: RUF024
HGX_B200 = DGX_H100.but(
    gpu=B200 | GEN5,
    compute=rails(mlx(*range(8)), NDR, "MT_0000000838", layer="Ethernet"),
    others=card(0x05, "MT_0000001121", **_BRIDGE),
    all_reduce=830,
)

# aws/aws-ofi-nccl, topology/p4d-24xl-topo.xml: Gen3 x16, and four adapters. Its all-reduce, and the
# slowest between nodes: NVIDIA/nccl issue 527. Its copies are assumed, at 78% of the link.
_EFA = "NET/AWS Libfabric/0/GDRDMA"
AWS_P4D = Layout(
    A100 | {"virtual": True, "pcie_generation": 3},
    rails([f"rdmap{bus}s27" for bus in (16, 32, 144, 160)], EDR, layer="Unknown"),
    copy=12.3,
    all_reduce=230.8,
    network=29.6,
    transport=_EFA,
)

# The same, p5.48xl-topo.xml: Gen5 GPUs under switches that have Gen4 to the CPU, and 32 adapters of
# 100 Gb/s. Its all-reduce: NVIDIA/nccl issue 1442. Its copies and its network are assumed.
AWS_P5 = Layout(
    H100 | GEN5 | {"virtual": True},
    rails([f"rdmap{79 + 17 * (n // 4) + n % 4}s0" for n in range(32)], EDR, layer="Unknown"),
    links=((4, 16), (5, 16)),
    copy=25,
    all_reduce=480,
    nvls=True,
    network=330,
    transport=_EFA,
)

# A passed-through GPU that has x8 of x16 by design: aws/aws-k8s-tester pull 806. The flat bus:
# aws-ofi-nccl, g5.48xl-topo.xml. Its speeds are assumed.
CLOUD_A10G = Layout(
    {"name": "NVIDIA A10G", "capability": (8, 6), "nvlinks": [], "virtual": True, "pcie_width": 8},
    {},
    gpus=1,
    copy=13,
    network=1.1,
    transport="NET/Socket/0",
)

LAYOUTS = {
    "DGX A100": DGX_A100,
    "DGX H100": DGX_H100,
    "HGX B200": HGX_B200,
    "AWS p4d": AWS_P4D,
    "AWS P5": AWS_P5,
    "cloud A10G": CLOUD_A10G,
}
