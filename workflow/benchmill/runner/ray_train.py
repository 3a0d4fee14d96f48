"""Launch the ranks with Ray Train, on a private local Ray or on the user's cluster."""

import math
import os
import site
import tempfile
from pathlib import Path
from typing import Any

from benchmill.machine.network import enter_private_network
from benchmill.results.samples import Findings, Repeat
from benchmill.results.status import TargetError
from benchmill.runner.environment import threads_of, worker_settings
from benchmill.runner.rank import run_rank
from benchmill.spec.jobs import MeasureJob, patience

_OBJECT_STORE_BYTES = 200 * 2**20
_START_SECONDS = "300"


def run_on_ray(job: MeasureJob, folder: Path, number: int) -> Repeat | dict[int, None]:
    """Call this in a process of its own: it changes the environment, and even the network."""
    address = job.target.placement.ray_address
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", _START_SECONDS)
    # Not TMPDIR, which can be too long for the paths of Ray's Unix sockets.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        private = address is None and keep_ray_local(Path(home))
        try:
            import ray
        except ImportError as error:
            raise TargetError("launcher: ray needs benchmill's `ray` extra") from error
        try:
            _connect(ray, job, address, home)
            result = _fit(job, folder, number)
        finally:
            ray.shutdown()
    if isinstance(result, Repeat):
        evidence = {"ray": ray.__version__, "private_network": private}
        result.findings = (result.findings or Findings()) | Findings(evidence=evidence)
    return result


def keep_ray_local(home: Path) -> bool:
    """Stop each way in which Ray reaches out. Returns whether the network is a private one too."""
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    os.environ |= {"XDG_CACHE_HOME": cache, "PYTHONUSERBASE": site.getuserbase()}
    # Even with usage stats off, Ray asks the clouds' metadata servers where it is running,
    # unless it finds this file in the home folder.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ |= {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Or it aims a socket at a public address to learn its own. It works on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    if private := enter_private_network():  # No other interface exists there.
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return private


def start_local_ray(ray: Any, cpus: int, gpus: int, home: str) -> Any:
    return ray.init(
        address="local",
        num_cpus=cpus,
        num_gpus=gpus,
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        _node_ip_address="127.0.0.1",
        _temp_dir=home,
    )


def _connect(ray: Any, job: MeasureJob, address: str | None, home: str) -> None:
    world = job.target.settings.launch.world
    wanted = {"CPU": world * threads_of(job), "GPU": world if job.device == "cuda" else 0}
    if address is None:
        start_local_ray(ray, wanted["CPU"], wanted["GPU"], home)
        return
    ray.init(address=address, runtime_env={"env_vars": worker_settings(job)})
    for name, amount in wanted.items():  # Ray would wait for ever for them to appear.
        if (found := ray.cluster_resources().get(name, 0)) < amount:
            raise TargetError(f"this needs {amount} {name}s, and the Ray cluster has {found:g}")


def _fit(job: MeasureJob, folder: Path, number: int) -> Repeat | dict[int, None]:
    from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchConfig, TorchTrainer

    launch, on_gpus = job.target.settings.launch, job.device == "cuda"
    # By default, Ray tries for ever to start workers that cannot be placed.
    no_retries = FailureConfig(controller_failure_limit=0, max_preemption_failures=0)
    trainer = TorchTrainer(
        _train,
        train_loop_config={"job": job, "folder": folder, "number": number},
        torch_config=TorchConfig("nccl" if on_gpus else "gloo", timeout_s=math.ceil(patience(job))),
        scaling_config=ScalingConfig(
            num_workers=launch.world,
            use_gpu=on_gpus,
            resources_per_worker={"CPU": threads_of(job), "GPU": int(on_gpus)},
            placement_strategy="SPREAD" if launch.nodes > 1 else "STRICT_PACK",
        ),
        run_config=RunConfig(name="ray", storage_path=str(folder), failure_config=no_retries),
    )
    try:
        return Repeat.model_validate_json(trainer.fit().return_value["repeat"])
    except TrainingFailedError as error:
        if not (failed := getattr(error, "worker_failures", None)):
            raise
        return dict.fromkeys(failed)


def _train(config: dict[str, Any]) -> dict[str, str]:
    """Never calls ray.train.report, which holds every rank up for two seconds."""
    import ray.train.torch

    context = ray.train.get_context()

    def join() -> tuple[int, int]:  # Ray has made the process group.
        return context.get_local_rank(), ray.train.torch.get_device().index or 0

    rank = context.get_world_rank()
    result = run_rank(config["job"], config["folder"], config["number"], rank, join)
    return {"repeat": result.model_dump_json()}
