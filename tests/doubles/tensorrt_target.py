"""A TensorRT target that is planned for a made-up GPU, and runs on the double in this process."""

from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch

from benchmill.machine.device import Cpu
from benchmill.machine.fingerprint import this_machine
from benchmill.machine.gpus import Gpu, Gpus
from benchmill.tasks.inference import run as inference
from tests.support import build_for, plan_of, write_config

GPU = Gpu(
    index=0, name="Made-up GPU", uuid="GPU-0", capability=(9, 0), memory_mib=8192, pci_address="0"
)


class Device(Cpu):
    """The CPU under the GPU's name, with a stream, and graphs of the double's launches."""

    stream = 77

    def __init__(self, state):
        super().__init__()
        self.name, self._state = GPU.name, state

    def capture(self, call):
        call()
        self._state.capture = launches = []
        outputs = call()
        self._state.capture = None

        def replay():
            for launch in launches:
                launch()
            return outputs

        return replay


class Target:
    """Graphs are shared by all tests. The engine and the timing cache start out absent."""

    def __init__(self, tmp_path_factory, model="nets:convnet", smoke=False, models=None, **keys):
        folder = tmp_path_factory.getbasetemp() / "tensorrt"
        folder.mkdir(exist_ok=True)
        gpus = Gpus(usable=(GPU,), driver="580")
        machine = this_machine(look_for_gpus=False).model_copy(update={"gpus": gpus})
        keys = {"runtime": "tensorrt", "scenario": "offline", "batch_size": 3, **keys}
        benchmarks = {"b": {"task": "inference", "model": model, **keys}}
        plan = plan_of(write_config(folder, benchmarks, "cuda", models, smoke=smoke), machine)
        (self.job,) = plan.selected
        self.engine = self.job.engines[GPU.name]
        self.engine_job = plan.jobs[self.engine.parent]
        build_for(plan, self.engine_job)
        self.engine.unlink(missing_ok=True)
        self.engine_job.timing_cache.unlink(missing_ok=True)

    def build(self, **changes):
        # Looked up now, since a test may have put a watched copy of the module in its place.
        module = import_module("benchmill.runtimes.tensorrt.build")
        module.build_engine(self.engine_job.model_copy(update=changes))
        return self

    def load(self):
        inference.preload(self.job)
        inference.prepare(self.job)
        return inference.load(self.job, Device(import_module("tensorrt").state), 1)


def fake_cuda(monkeypatch):
    """Fake what a package's loader needs of torch.cuda. Returns the GPU which that finds."""
    state, gpu = import_module("tensorrt").state, SimpleNamespace(name=GPU.name)

    class Graph(list):
        def replay(self):
            for launch in self:
                launch()

    @contextmanager
    def capture(graph, stream):
        state.capture = graph
        yield
        state.capture = None

    fakes = {
        "device_count": lambda: 1,
        "get_device_properties": lambda index: gpu,
        "Stream": lambda place: SimpleNamespace(cuda_stream=Device.stream),
        "stream": nullcontext,
        "synchronize": lambda place: None,
        "CUDAGraph": Graph,
        "graph": capture,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.clone())
    return gpu


def ship(request, folder, monkeypatch):
    """Pack an engine. Returns the pack, a function that loads it, and the GPU which that finds."""
    gpu = fake_cuda(monkeypatch)
    packed = import_module("benchmill.runtimes.tensorrt.ship").pack(request, folder)
    manifest = {
        "inputs": [tensor.model_dump() for tensor in packed.inputs],
        "outputs": [tensor.model_dump() for tensor in packed.outputs],
        "settings": request.job.target.settings.model_dump(),
        "device": {"kind": "cpu", "name": GPU.name},
        "versions": {"tensorrt": import_module("tensorrt").__version__},
    }
    return packed, partial(packed.loader, folder / packed.artifact, manifest, False), gpu
