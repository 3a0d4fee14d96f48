"""Stands in for `torch.cuda`, below benchmill's own `Cuda`. Tensors stay on the CPU."""

import json
import os
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmill.machine import device, nvml
from tests.doubles.nvml import Card, Nvml

MEMORY = 40 * 2**30
_CARDS_FILE = "DOUBLE_CARDS"


class _Recorder(TorchDispatchMode):
    """As in a CUDA graph, a replay runs no Python, and uses the same memory as the capture."""

    def __init__(self, launches):
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given, named, kept = tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))

        def launch():
            again = operator(*given, **named)
            for old, new in zip(tree_leaves(kept), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        if torch.Tag.inplace_view not in getattr(operator, "tags", ()):
            self._launches.append(launch)
        return result


class Cuda:
    def __init__(self, library: Nvml):
        self._library = library
        self._started_in = None
        self._card, self._thread = None, threading.local()
        self.streams = []
        self.used = 2**29
        """Bytes, at first those of the context."""
        self.reserved = 0
        self.replays = 0

    def _visible(self):
        """CUDA lists cards by bus here, so that its order need not be NVML's."""
        cards = sorted(self._library.cards, key=lambda card: card.bus)
        if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return cards
        known = {str(n): card for n, card in enumerate(cards)} | {c.uuid: c for c in cards}
        return [known[name] for name in names.split(",") if name in known]

    def init(self):
        if self._started_in not in (None, os.getpid()):
            raise RuntimeError("CUDA was started before the fork")
        if not self._visible():
            raise RuntimeError("No CUDA GPUs are available")
        if any(card.lost for card in self._visible()):
            raise RuntimeError("CUDA unknown error")
        self._started_in = os.getpid()

    def device_count(self):
        return len(self._visible())

    def get_device_properties(self, index):
        self.init()
        card = self._visible()[index]
        return SimpleNamespace(
            name=card.name,
            uuid=card.uuid.partition("-")[2],
            major=card.capability[0],
            minor=card.capability[1],
            total_memory=MEMORY,
            L2_cache_size=2**20,
            pci_domain_id=0,
            pci_bus_id=card.bus,
            pci_device_id=0,
        )

    def set_device(self, place):
        self.init()
        self._card = self._visible()[place.index]
        self._library.open_context(self._card)

    def Stream(self, place):
        """`waits` counts the waits for this stream alone."""

        def synchronize():
            assert stream is self._thread.stream
            stream.waits += 1
            self.synchronize(place)

        handle = 0x5EED + place.index + 0x100 * len(self.streams)
        self.streams.append(
            stream := SimpleNamespace(cuda_stream=handle, waits=0, synchronize=synchronize)
        )
        return stream

    def set_stream(self, stream):
        self._thread.stream = stream

    def synchronize(self, place):
        if self._card.error:
            raise RuntimeError(self._card.error)
        if self._card.hung:
            time.sleep(600)
        if getattr(self._thread, "queued", False):
            time.sleep(self._card.kernel_ms / 1e3)
            self._card.calls += 1
            self._thread.queued = False

    def Event(self, enable_timing=False):
        """Whatever lies between two events takes the card's `kernel_ms`."""

        def record(stream):
            assert stream is self._thread.stream
            self._thread.queued = True

        def elapsed_time(later):
            assert enable_timing and not self._thread.queued
            return self._card.kernel_ms

        return SimpleNamespace(record=record, elapsed_time=elapsed_time)

    def CUDAGraph(self):
        launches = []

        @torch.inference_mode()
        def replay():
            self.replays += 1
            for launch in launches:
                launch()

        return SimpleNamespace(replay=replay, launches=launches)

    @contextmanager
    def graph(self, graph, stream):
        assert stream is self._thread.stream
        engines = getattr(sys.modules.get("tensorrt"), "state", SimpleNamespace())
        engines.capture = graph.launches
        try:
            with _Recorder(graph.launches):
                yield
        finally:
            engines.capture = None

    def set_sync_debug_mode(self, mode):
        assert mode in ("default", "warn", "error")

    def mem_get_info(self, place):
        return MEMORY - self.used, MEMORY

    def memory_reserved(self, place):
        return self.reserved

    def empty_cache(self):
        pass

    def ones(self, size, device):
        if error := self._visible()[torch.device(device).index].error:
            raise RuntimeError(error)
        return torch.full((size,), 1.0)


class _OnTheCpu(device.Cuda):
    def __init__(self, gpu):
        super().__init__(gpu)
        self.place = torch.device("cpu")


def install(library, patch=setattr):
    """`patch` can be pytest's `monkeypatch.setattr`, which refuses a name that torch lacks."""
    cuda = Cuda(library)
    for name in vars(Cuda):
        if not name.startswith("_") and name != "ones":
            patch(torch.cuda, name, getattr(cuda, name))
    patch(device, "Cuda", _OnTheCpu)
    patch(nvml, "pynvml", library)
    return cuda


def environment(folder, cards, visible=None):
    """Variables that give these cards to each Python process that starts with them."""
    path, here = folder / "cards.json", Path(__file__).parent
    root = here.parents[1]
    path.write_text(json.dumps([asdict(card) for card in cards]))
    return {
        "PYTHONPATH": os.pathsep.join(map(str, [here / "cuda_site", root, root / "workflow"])),
        "CUDA_VISIBLE_DEVICES": visible or ",".join(map(str, range(len(cards)))),
        _CARDS_FILE: str(path),
    }


def install_from_environment():
    path = Path(os.environ[_CARDS_FILE])
    install(Nvml([Card(**card) for card in json.loads(path.read_text())], contexts=path.parent))
