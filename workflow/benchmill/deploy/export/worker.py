"""Write and check a package, in a worker."""

import ast
import hashlib
import inspect
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmill.data import encoder, encoding
from benchmill.deploy.export import predict
from benchmill.deploy.export.check import check_package
from benchmill.deploy.export.manifest import MANIFEST_FILE, Manifest
from benchmill.deploy.export.requirements import requirements
from benchmill.deploy.export.session import PackageSession
from benchmill.deploy.export.triton import TRITON_FILE, triton_config
from benchmill.machine.cuda_probe import list_gpus
from benchmill.machine.device import Cpu, Device, open_device
from benchmill.models.built_in import real_data
from benchmill.models.labelled import RealData, open_dataset
from benchmill.results.files import write_text
from benchmill.results.status import TargetError
from benchmill.runtimes import loading, pipeline
from benchmill.runtimes.package import Packed
from benchmill.runtimes.registry import RUNTIMES
from benchmill.runtimes.session import Request, Session
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.inference import run as inference
from benchmill.tasks.inference.packing import plan_feeding
from benchmill.tasks.inference.traffic import first_raw


def write_package(job: MeasureJob, package: Path | str, *steps: str) -> Manifest:
    """Complete the manifest that the folder holds, and put all other files beside it."""
    folder, steps = Path(package), steps or ("pack", "check")
    manifest = Manifest.model_validate_json((folder / MANIFEST_FILE).read_bytes())
    device = device_for(job, manifest) if "pack" in steps else Cpu()
    job.scratch.mkdir(exist_ok=True)
    inference.preload(job)
    inference.prepare(job)
    with ExitStack() as processes:
        sessions = []

        def open_package(request: Request) -> Session:
            sessions.append(processes.enter_context(PackageSession(request, folder)))
            return sessions[-1]

        workload = inference.Inference(job, Cpu(), manifest.settings["threads"], open_package)
        real = real_data(job)
        if "pack" in steps:
            _pack(manifest, replace(workload.request, device=device), workload, real, folder)
        if "check" not in steps:
            return manifest
        check_package(manifest, workload, sessions[-1], real)
    if data := job.data_file:
        rows = sorted(row for row, _ in open_dataset(job.model, data).held_out)
        manifest.scored = {"file": data.path.name, "samples": rows}
    seal(manifest, folder)
    return manifest


def seal(manifest: Manifest, folder: Path) -> None:
    """Write the manifest, with the checksum of each other file."""
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        if (name := str(file.relative_to(folder))) != MANIFEST_FILE:
            with file.open("rb") as content:
                manifest.checksums[name] = hashlib.file_digest(content, "sha256").hexdigest()
    write_text(folder / MANIFEST_FILE, manifest.model_dump_json(indent=1) + "\n")


def _pack(
    manifest: Manifest,
    request: Request,
    workload: inference.Inference,
    real: RealData | None,
    folder: Path,
) -> None:
    request = replace(request, threads=max(request.threads // manifest.settings["streams"], 1))
    packed: Packed = RUNTIMES[manifest.runtime].part("ship").pack(request, folder)
    manifest.artifact, manifest.inputs = packed.artifact, packed.inputs
    manifest.outputs, manifest.settings = packed.outputs, manifest.settings | packed.settings
    feeding = plan_feeding(request, packed, first_raw(real), workload.reference.inputs(1), folder)
    manifest.preprocess, manifest.no_encode, manifest.pipeline, manifest.no_pipeline = feeding
    needed = {"tokenizer": "tokenizers", "image_input": "pillow"}
    libraries = [name for key, name in needed.items() if key in (manifest.preprocess or {})]
    lines = requirements(["numpy", *packed.packages, *libraries], manifest)
    write_text(folder / "requirements.txt", "".join(f"{line}\n" for line in lines))
    if packed.triton:
        write_text(folder / TRITON_FILE, triton_config(manifest, packed.triton))
    write_text(folder / "predict.py", predict_source(packed))
    write_text(folder / MANIFEST_FILE, manifest.model_dump_json())


def predict_source(packed: Packed) -> str:
    """Return predict.py with a runtime's loader and our pipeline, and no user's text."""
    imports, bodies = dict[str, None](), []
    for module in (encoding, encoder, loading, pipeline, predict):
        source = inspect.getsource(module)
        nodes = [x for x in ast.parse(source).body if isinstance(x, ast.Import | ast.ImportFrom)]
        imports |= dict.fromkeys(x for x in map(ast.unparse, nodes) if "benchmill" not in x)
        bodies.append("\n".join(source.splitlines()[nodes[-1].end_lineno :]).strip())
    head = "\n".join([f'"""{predict.__doc__}"""\n', *sorted(imports)])
    loader = inspect.getsource(packed.loader).replace(packed.loader.__name__, "open_runtime", 1)
    whole = "\n\n\n".join([head, *bodies]) + "\n"
    return whole.replace(inspect.getsource(predict.open_runtime), loader)


def device_for(job: MeasureJob, manifest: Manifest) -> Device:
    if job.device == "cpu":
        return Cpu()
    name, gpus = manifest.device["name"], list_gpus().usable
    if not gpus or gpus[0].name != name:
        raise TargetError(
            f"it is checked on the first GPU, which must be a {name}; export it on such a machine, "
            "or choose the GPU with CUDA_VISIBLE_DEVICES"
        )
    return open_device(gpus[0])
