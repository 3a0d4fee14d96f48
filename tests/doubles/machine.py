"""A machine of eight fake GPUs for a whole run, which notes who uses each of them.

python -m tests.doubles.machine FOLDER snakemake --cores 8 --configfile configs/a100.yaml ...

In the folder, a file `hold` keeps workers from starting, and `GPU-3.lost` breaks a GPU. With a file
`pretend`, each worker only waits for the seconds that it holds, and leaves made-up products.
The benchmarks that a file `forked` names save their imports, though each has a GPU of its own.
"""

import fcntl
import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

UUIDS = [f"GPU-{index}" for index in range(8)]
_FOLDER = "DOUBLE_MACHINE"


def gpus(count=8, **changes):
    from benchmill.machine.gpus import Gpu, Gpus

    card = {"name": "Made-up A100", "capability": (8, 0), "memory_mib": 40960, **changes}
    usable = (Gpu(index=n, uuid=UUIDS[n], pci_address=str(n), **card) for n in range(count))
    return Gpus(usable=tuple(usable), driver="580.82.07")


def environment(folder):
    here = Path(__file__).absolute().parent
    folder.mkdir(parents=True, exist_ok=True)
    paths = [here / "machine_site", here.parents[1], here.parents[1] / "workflow"]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), _FOLDER: str(folder.absolute())}


def workers(folder):
    """List the workers that have started: each one's job, GPUs, and those that it found in use."""
    path = folder / "workers.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return [SimpleNamespace(**json.loads(line)) for line in lines]


def install():
    folder, command = Path(os.environ[_FOLDER]), " ".join(sys.orig_argv)
    if "benchmill.runtimes.trial" in command:
        os._exit(0)  # The real runtimes would look for a real GPU.
    if "benchmill.runner.forkserver" in command:
        _change_forked_workers(folder)
    elif "benchmill.runner.worker" in command:
        _begin_worker(folder, sys.orig_argv[-1])
    elif "benchmill.runner.rank" in command or "benchmill.machine.cuda" in command:
        _install_doubles(folder, command)
    elif "scripts/" not in command and "benchmill.runner" not in command:
        from benchmill.machine import fingerprint

        fingerprint.find_gpus = lambda: gpus(exclusive=True)


def _change_forked_workers(folder):
    from benchmill.runner import forkserver, worker

    def main(job_file, *call, real=worker.main):
        _begin_worker(folder, job_file)
        return real(job_file, *call)

    worker.main = main
    if (folder / "pretend").exists():  # No import can matter, so each worker may be a fork.
        worker.preload = forkserver.python_for = lambda job=None: None
    elif (folder / "forked").exists():
        names, usual = (folder / "forked").read_text().split(), forkserver.python_for
        forkserver.python_for = lambda job=None: None if _benchmark(job) in names else usual(job)


def _benchmark(job):
    return job.target.benchmark if job and job.kind == "measure" else None


def _begin_worker(folder, job_file):
    _note_worker(folder, job := json.loads(Path(job_file).read_bytes()))
    if (folder / "pretend").exists():
        time.sleep(float((folder / "pretend").read_text()))
        _leave_products(Path(job_file))
        os._exit(0)
    if job["kind"] not in ("export", "quantize"):  # The exporter would start the real CUDA.
        _install_doubles(folder, "")


def _leave_products(job_file):
    from benchmill.results.csvfile import write_rows
    from benchmill.results.outcome import RESULT_FILE, Outcome
    from benchmill.results.rows import status_row
    from benchmill.spec.jobs import read_job

    job = read_job(job_file)
    if job.kind == "measure":
        row = status_row(job.target, "ok", "", device_id=os.environ.get("CUDA_VISIBLE_DEVICES", ""))
        write_rows(job.scratch / RESULT_FILE, [row])
    else:
        for name in job.products:
            (job.folder / name).write_text("{}")
    Outcome(status="ok").save(job.scratch)


def _note_worker(folder, job):
    """A worker locks the GPUs that it sees until it ends. An export shares all of them."""
    seen = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(UUIDS)).split(",")
    mode = fcntl.LOCK_EX if job["kind"] in ("measure", "engine") else fcntl.LOCK_SH
    taken = []
    for uuid in seen:
        try:
            fcntl.flock(os.open(folder / f"{uuid}-lock", os.O_CREAT), mode | fcntl.LOCK_NB)
        except BlockingIOError:
            taken.append(uuid)
    name = job["target"]["name"] if job["kind"] == "measure" else Path(job["folder"]).name
    note = {"name": name, "kind": job["kind"], "gpus": seen, "taken": taken}
    note |= {"pid": os.getpid(), "time": time.time()}
    with (folder / "workers.jsonl").open("a") as file:
        file.write(json.dumps(note) + "\n")
    while (folder / "hold").exists():
        time.sleep(0.2)


def _install_doubles(folder, command):
    import torch

    from tests.doubles import cuda
    from tests.doubles.nvml import Card, Nvml

    (contexts := folder / "contexts").mkdir(exist_ok=True)
    cards = [
        Card(uuid, bus=n, exclusive=True, lost=(folder / f"{uuid}.lost").exists())
        for n, uuid in enumerate(UUIDS)
    ]
    double = cuda.install(Nvml(cards, contexts=contexts))
    for name in ("CUDAGraph", "Event", "Stream"):  # transformers uses them as types.
        new = partial(_made_by, getattr(double, name))
        setattr(torch.cuda, name, type(name, (), {"__new__": new}))
    if "cuda_probe" in command:
        torch.ones = double.ones
    if "runner.rank" in command:  # The doubles' tensors stay on the CPU.
        join = torch.distributed.init_process_group
        torch.distributed.init_process_group = lambda _, timeout, **rest: join(
            "gloo", timeout=timeout
        )


def _made_by(make, cls, *arguments, **keys):
    return make(*arguments, **keys)


if __name__ == "__main__":
    os.execvpe(sys.argv[2], sys.argv[2:], os.environ | environment(Path(sys.argv[1])))
