"""Made-up RDMA adapters in a sysfs of their own, and a perftest that pretends to use them."""

import sys

_PERFTEST = """
import os, socket, sys, time
from pathlib import Path

if "--help" in sys.argv:
    print("  --all", os.environ.get("DOUBLE_OPTIONS", ""))
    sys.exit(1)
options = dict(word.partition("=")[::2] for word in sys.argv[1:] if word.startswith("--"))
client = not sys.argv[-1].startswith("--")
with Path(__file__).with_name("calls").open("a") as calls:
    print(*sys.argv[1:], file=calls)
fault = os.environ.get("DOUBLE_FAULT_" + options["--ib-dev"])
address = "127.0.0.1", int(options["--port"])
if not client:
    if fault == "no-start":
        sys.exit("Couldn't get context for the device")
    time.sleep(0.05)  # The real one opens the adapter first.
    with socket.create_server(address) as server:
        server.accept()[0].recv(1)
    sys.exit("Couldn't allocate MR" if fault == "no-memory" else 0)
socket.create_connection(address).close()
if fault == "hang":
    time.sleep(60)
if fault == "no-memory":
    sys.exit("Failed to exchange data between server and clients")
sizes = [2**power for power in range(1, 24)] if "--all" in options else [int(options["--size"])]
count = options["--iters"]
if sys.argv[0].endswith("_bw"):
    print(" #bytes     #iterations    BW peak[MiB/sec]    BW average[MiB/sec]   MsgRate[Mpps]")
    for size in sizes[:0] if fault == "silent" else sizes:
        print(f" {size:<7}    {count}       47000.00            46000.00\\t\\t   0.005750")
else:
    print(" #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    "
          "t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec] ")
    for size in sizes:
        print(f" {size:<7} {count}          1.10 9.00 1.20 \\t 1.25 \\t0.10\\t1.90 \\t8.00 ")
"""


def add_adapter(sysfs, name, state="4: ACTIVE", bridge="pci0000:00", layer="InfiniBand", **files):
    device = sysfs / "devices" / bridge / files.pop("function", name)
    device.mkdir(parents=True, exist_ok=True)
    (device / "numa_node").write_text(f"{files.pop('numa', -1)}\n")
    adapter = sysfs / "class/infiniband" / name
    contents = {
        "fw_ver": files.pop("firmware", "28.39.1002"),
        "board_id": files.pop("board", ""),
        "ports/1/state": state,
        "ports/1/rate": files.pop("rate", "400 Gb/sec (4X NDR)"),
        "ports/1/link_layer": layer,
        **{f"ports/1/counters/{counter}": count for counter, count in files.items()},
    }
    for path, text in contents.items():
        (adapter / path).parent.mkdir(parents=True, exist_ok=True)
        (adapter / path).write_text(f"{text}\n")
    if not (adapter / "device").exists():
        (adapter / "device").symlink_to(device)


def add_pci_chain(sysfs, address, links):
    """Put a device under a port for each end of `links`, which start at the CPU."""
    speeds = {3: "8.0 GT/s PCIe", 4: "16.0 GT/s PCIe", 5: "32.0 GT/s PCIe"}
    bridges = ["pci0000:00", *(f"{address}-bridge-{n}" for n in range(2 * len(links) - 1))]
    add_pci_device(sysfs, address, "/".join(bridges))
    folder = (sysfs / "bus/pci/devices" / address).resolve()
    for generation, width in reversed(links):
        # The lower end of each link could do more.
        for speed, lanes in (speeds[5], 16), (speeds[generation], width):
            files = {"class": "0x060400", "max_link_speed": speed, "max_link_width": lanes}
            for name, text in files.items():
                (folder / name).write_text(f"{text}\n")
            folder = folder.parent


def add_pci_device(sysfs, address, bridge, numa=-1):
    (device := sysfs / "devices" / bridge / address).mkdir(parents=True)
    (device / "numa_node").write_text(f"{numa}\n")
    (sysfs / "bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (sysfs / "bus/pci/devices" / address).symlink_to(device)


def install_perftest(folder):
    """Return the file in which each call leaves its arguments."""
    folder.mkdir(exist_ok=True)
    for name in ("ib_write_bw", "ib_read_lat"):
        (folder / name).write_text(f"#!{sys.executable} -IS\n{_PERFTEST}")
        (folder / name).chmod(0o755)
    return folder / "calls"
