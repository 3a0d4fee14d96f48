"""Open the pipeline that a target's package would hold, behind the interface of a session."""

import pickle
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from benchmill.data.encoder import Arrays, Encoder, Prepared
from benchmill.models.built_in import real_data
from benchmill.models.catalog import FAMILIES
from benchmill.models.reference import Reference
from benchmill.models.tensors import Tensors, flatten
from benchmill.results.files import atomic
from benchmill.results.profile import LayerTime
from benchmill.results.samples import Findings
from benchmill.runtimes.package import Packed, Tensor
from benchmill.runtimes.pipeline import Pipeline
from benchmill.runtimes.registry import RUNTIMES
from benchmill.runtimes.session import Request, Session
from benchmill.spec.hashing import digest
from benchmill.tasks.inference.packing import Feeding, NoPipeline, plan_feeding
from benchmill.tasks.inference.replies import rebatched, unbatched
from benchmill.tasks.inference.traffic import first_raw, timed_samples

# A session that takes any shape is opened on so many tokens, which is quick.
_FEW_TOKENS = 8


class _Prepacked(NamedTuple):
    """What the first process of a target works out for all."""

    packed: Packed
    feeding: Feeding
    samples: list[Any]


class TimedEncoder(Encoder):
    """It notes how long each step of preprocessing takes, on whichever thread."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.spent_ns: list[int] = []

    def prepare(self, samples: Sequence[Any]) -> list[Prepared]:
        return _timed(self.spent_ns, super().prepare, samples)

    def collate(self, samples: Sequence[Prepared], length: int) -> Arrays:
        return _timed(self.spent_ns, super().collate, samples, length)


class PipelineSession:
    """Its `run` takes a padded batch apart, so that the task's check judges the pipeline itself.

    A runtime that takes a graph or an engine is opened by its package's own loader. Any other runs
    in its sessions, since to export a module would cost more than to measure it.
    """

    def __init__(self, request: Request, reference: Reference) -> None:
        job = request.job
        self._runtime = runtime = RUNTIMES[job.target.settings.columns()["runtime"]]
        streams = dict(job.target.settings)["streams"]
        self._request = replace(request, threads=max(request.threads // streams, 1))
        self._shipped = runtime.takes != "module" and runtime.has("ship")
        self._sessions: list[Session] = []
        self._of_thread = threading.local()
        self.folder = job.scratch / f"package-{digest([request.settings, request.device.name])}"
        packed, feeding, self.samples = self._prepacked(reference)
        if feeding.pipeline is None:
            raise NoPipeline(feeding.no_pipeline)
        self.plan, self._how = feeding.pipeline, None if feeding.no_encode else feeding.preprocess
        settings = job.target.settings.model_dump(mode="json") | request.settings._asdict()
        settings |= {"threads": request.threads, "streams": streams, "specialised": False}
        device, index = request.device, request.device.place.index or 0
        manifest: dict[str, Any] = {
            "inputs": [tensor.model_dump() for tensor in packed.inputs],
            "outputs": [tensor.model_dump() for tensor in packed.outputs],
            "settings": settings | packed.settings,
            "pipeline": self.plan.model_dump(),
            "device": {"kind": device.place.type, "name": device.name, "index": index},
            "versions": job.software,
            "open_session": self._load_session,
        }
        self.encoder = TimedEncoder(manifest["inputs"], self._how, self.folder)
        self.calls_ns: list[int] = []
        if self._shipped:
            torch.set_num_threads(1)  # Its idle threads would spin against the runtime's.
        load = partial(packed.loader, self.folder / packed.artifact)
        self.pipeline = Pipeline(
            manifest, lambda *how: partial(_timed, self.calls_ns, load(*how)), self.encoder
        )
        self.inputs = tuple(tensor.clone() for tensor in request.inputs)
        if self._sessions and hasattr(self._sessions[0], "calibrated"):
            self.calibrated = self._sessions[0].calibrated

    def run(self) -> Tensors:
        names = self._request.facts.input_names
        feed = {name: x.numpy() for name, x in zip(names, self.inputs, strict=True)}
        replies = self.pipeline.replies(unbatched(feed, self._how, self.plan))
        return rebatched(list(replies), self._request.outputs, self._how)

    def profile(self, calls: int) -> list[LayerTime]:
        return self._own.profile(calls) if hasattr(self._own, "profile") else []

    def inspect(self) -> Findings:
        return self._own.inspect() | Findings(evidence={"threads": self._request.threads})

    @cached_property
    def _own(self) -> Session:
        """The runtime's session, which can say what really runs."""
        self.pipeline.close()
        torch.set_grad_enabled(False)
        return (
            self._sessions[0]
            if self._sessions
            else self._runtime.part().open_session(self._request)
        )

    def _prepacked(self, reference: Reference) -> _Prepacked:
        file, request = self.folder / "prepacked.pickle", self._request
        self.folder.mkdir(exist_ok=True)
        with FileLock(self.folder / ".lock"):
            if not file.exists():
                real = real_data(request.job)
                pack = self._runtime.part("ship").pack if self._shipped else self._interface
                packed, sample = pack(request, self.folder), first_raw(real)
                feeding = plan_feeding(request, packed, sample, reference.inputs(1), self.folder)
                how = None if feeding.no_encode else feeding.preprocess
                samples = timed_samples(request, reference, real, how) if feeding.pipeline else []
                with atomic(file) as unfinished:
                    unfinished.write_bytes(pickle.dumps(_Prepacked(packed, feeding, samples)))
        return pickle.loads(file.read_bytes())

    def _interface(self, request: Request, folder: Path) -> Packed:
        """Describe the runtime's sessions as if they were a package."""
        facts, settings, backend = request.facts, request.settings, self._runtime.part()
        spec, size = request.job.model.instance.spec, settings.batch_size
        free = hasattr(backend, "takes_any_shape") and backend.takes_any_shape(settings)
        # Only tokens are worth compiling for any shape. Whether a model allows it is tried later.
        lengths = {x.shape[1] for x in request.inputs if x.ndim == 2 and not x.is_floating_point()}
        free = free and not spec.static_shapes and (bool(lengths) or not settings.compile)
        any_batch = free and FAMILIES[spec.family].independent_samples

        def described(name: str, tensor: torch.Tensor, of_input: bool) -> Tensor:
            shape: list[int | str] = [*tensor.shape]
            if any_batch and shape[:1] == [size]:
                shape[0] = "batch_size"
            if free and of_input and tensor.ndim == 2 and not tensor.is_floating_point():
                shape[1] = f"length {shape[1]}"
            return Tensor.of(name, tensor.numpy().dtype.name, shape, [*tensor.shape])

        inputs = [described(*x, True) for x in zip(facts.input_names, request.inputs, strict=True)]
        pairs = zip(facts.output_names, request.outputs, strict=True)
        more = {"specialised": settings.cuda_graph or not free}
        return Packed("", _in_session, inputs, [described(*x, False) for x in pairs], [], more)

    def _load_session(self, manifest: dict[str, Any], specialised: bool) -> Callable[..., Any]:
        request, own = self._request, self._of_thread
        own.device = getattr(own, "device", None) or request.device.own_stream()
        tokens = [] if specialised else self.plan.per_token["inputs"]
        inputs, outputs = (
            tuple(
                x[tuple(map(slice, item["measured_shape"]))]
                for x, item in zip(examples, manifest[side], strict=True)
            )
            for side, examples in (("inputs", request.inputs), ("outputs", request.outputs))
        )
        named = zip(request.facts.input_names, inputs, strict=True)
        inputs = tuple(x[:, :_FEW_TOKENS] if name in tokens else x for name, x in named)
        request = replace(
            request, inputs=inputs, outputs=outputs, device=own.device, any_shape=not specialised
        )
        first = self._sessions[0] if self._sessions else None
        session: Any = getattr(first, "another", self._runtime.part().open_session)(request)
        self._sessions.append(session)

        def run(feed: Arrays) -> list[Any]:
            tensors = tuple(map(torch.from_numpy, feed.values()))
            if specialised:
                for buffer, tensor in zip(session.inputs, tensors, strict=True):
                    buffer.copy_(tensor)
            results = flatten(session.run() if specialised else session.run_on(tensors))
            wide = (x.float() if x.dtype in (torch.half, torch.bfloat16) else x for x in results)
            return [x.numpy(force=True) for x in wide]

        return run


def _in_session(artifact: Path, manifest: dict[str, Any], specialised: bool) -> Callable[..., Any]:
    return manifest["open_session"](manifest, specialised)


def _timed(spent_ns: list[int], call: Callable[..., Any], *arguments: Any) -> Any:
    start = time.perf_counter_ns()
    result = call(*arguments)
    spent_ns.append(time.perf_counter_ns() - start)
    return result
