"""SuperBench's nvbandwidth."""

from typing import Any, NamedTuple

from benchmill.config.document import suggestion
from benchmill.config.superbench.entry import Entry, Tool, Unsupported
from benchmill.spec.values import Count, Text

# nvbandwidth times this many copies together.
_COPIES = 16


class _Copy(NamedTuple):
    direction: str
    method: str
    parallel: bool = False


_TESTS = {
    f"{name}_{engine}": _Copy(direction, method, parallel)
    for engine, method in (("ce", "dma"), ("sm", "kernel"))
    for name, direction, parallel in (
        ("host_to_device_memcpy", "htod", False),
        ("device_to_host_memcpy", "dtoh", False),
        ("host_to_all_memcpy", "htod", True),
        ("all_to_host_memcpy", "dtoh", True),
        ("device_to_device_memcpy_read", "peer", False),
        ("device_to_device_memcpy_write", "peer", False),
        ("one_to_all_write", "one-to-all", False),
        ("all_to_one_write", "all-to-one", False),
    )
}


class _Nvbandwidth(Tool):
    test_cases: tuple[Text, ...] = ()
    buffer_size: Count = 64
    num_loops: Count = 3
    skip_verification: bool = False
    disable_affinity: bool = False
    use_mean: bool = False


def nvbandwidth(entry: Entry) -> None:
    given = entry.read(_Nvbandwidth)
    entry.ignore(
        skip_verification="results are always checked",
        disable_affinity="each GPU's best NUMA node is reported",
    )
    if entry.mode.processes > 1:
        raise Unsupported("several processes that each visit every GPU would measure each other")
    names = [name for text in given.test_cases for name in text.lower().split(",") if name]
    if not names:
        entry.note(f"{entry.key} runs only the test cases that copy one way")
    copies: dict[_Copy, list[str]] = {}
    for name in dict.fromkeys(names or _TESTS):
        if name in _TESTS:
            copies.setdefault(_TESTS[name], []).append(name)
        else:
            hint = suggestion(name, _TESTS, cutoff=0.9)
            entry.unsupported(f"benchmill has no copy like nvbandwidth's {name}. {hint}")
    for copy, tests in copies.items():
        keys: dict[str, Any] = {"task": "copy", "size": given.buffer_size * 2**20}
        keys |= entry.mode.all_gpus() | copy._asdict()
        keys |= {"calls_per_step": _COPIES, "warmup_steps": 1, "steps": given.num_loops}
        entry.add(keys, {"names": "nvbandwidth", "tests": tests})
