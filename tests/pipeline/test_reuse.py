"""A job's folder changes exactly when its output could."""

import shutil

import pytest

from benchmill.machine import software
from benchmill.machine.fingerprint import this_machine
from benchmill.machine.gpus import Gpu, Gpus
from tests.support import NETS, ROOT, job_for, plan_of


def machine(*names, driver="600", capability=(8, 0)):
    gpus = [
        Gpu(
            index=i, name=name, uuid=f"GPU-{i}", capability=capability, memory_mib=1, pci_address=""
        )
        for i, name in enumerate(names)
    ]
    return this_machine(False).model_copy(update={"gpus": Gpus(usable=gpus, driver=driver)})


def test_effort_measures_again_but_a_timeout_does_not(tmp_path):
    def folder(**keys):
        return job_for(tmp_path, model="lstm", **keys)[1].folder

    assert folder() == folder(timeout=99) == folder(gpus=8)
    assert len({folder(), folder(steps=4), folder(env={"A": "1"})}) == 3


@pytest.mark.parametrize("edited", ["nets.py", "w.pt", "helpers/layers.py"])
def test_editing_a_models_files_measures_it_again(tmp_path, edited):
    shutil.copy(NETS, tmp_path)
    (tmp_path / "helpers").mkdir()
    for name in ("w.pt", "helpers/layers.py"):
        (tmp_path / name).write_text("one")
    models = {"m": {"factory": "nets.py:mlp", "weights": "w.pt", "files": ["helpers"]}}

    def job():
        return job_for(tmp_path, models=models, model="m", runtime="onnxruntime")[1]

    before = job()
    (tmp_path / edited).touch()
    assert job().folder == before.folder
    (tmp_path / edited).write_text("two")
    after = job()
    assert after.target.name == before.target.name
    assert after.folder != before.folder
    assert after.graph != before.graph


def test_a_new_library_measures_only_what_uses_it(tmp_path, monkeypatch):
    def folders():
        return [
            job_for(tmp_path, model="lstm", runtime=r)[1].folder for r in ("pytorch", "onnxruntime")
        ]

    before, real = folders(), software.version
    monkeypatch.setattr(software, "version", lambda n, _: "99" if n == "onnxruntime" else real(n))
    assert [a == b for a, b in zip(before, folders(), strict=True)] == [True, False]


def test_engines_belong_to_a_gpu_model_and_graphs_to_none(tmp_path):
    def job(on):
        return job_for(tmp_path, "cuda", machine=on, model="lstm", runtime="tensorrt", gpus="all")[
            1
        ]

    a100, mixed, upgraded = (
        job(machine("A100")),
        job(machine("A100", "L4", "L4")),
        job(machine("A100", driver="700")),
    )
    assert a100.engines["A100"] == mixed.engines["A100"] != mixed.engines["L4"]
    assert a100.graph == mixed.graph == upgraded.graph
    assert len({a100.folder, mixed.folder, upgraded.folder}) == 3


def test_an_unknown_gpu_runs_and_an_old_one_skips_what_it_lacks(tmp_path):
    def skip(capability):
        on = machine("Novel 9000", capability=capability)
        return job_for(tmp_path, "cuda", machine=on, model="lstm", precision="bf16")[1].skip

    assert skip((15, 0)) is None
    assert "Ampere" in skip((7, 5))


@pytest.mark.parametrize("count", [1, 8])
def test_a100_yaml_shares_its_graphs_on_any_number_of_gpus(count):
    plan = plan_of(ROOT / "configs/a100.yaml", machine(*["A100"] * count))
    kinds = [job.kind for job in plan.jobs.values()]
    assert [kinds.count(kind) for kind in ("export", "quantize", "engine")] == [27, 13, 54]
    skipped = {job.target.benchmark for job in plan.selected if job.skip}
    assert skipped == ({"collective", "sharded-matmul", "overlap"} if count == 1 else set())


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *((name, True) for name in ("OMP_PROC_BIND", "NCCL_ALGO", "ONEDNN_MAX_CPU_ISA")),
        *((name, True) for name in ("TORCHINDUCTOR_FREEZING", "LD_PRELOAD", "MALLOC_ARENA_MAX")),
        *((name, False) for name in ("OMP_NUM_THREADS", "SLURM_JOB_ID", "TMPDIR", "EDITOR")),
    ],
)
def test_an_inherited_variable_measures_again_if_it_changes_speed(
    tmp_path, monkeypatch, name, counts
):
    before = job_for(tmp_path, model="lstm", runtime="onnxruntime")[1]
    monkeypatch.setenv(name, "3")
    after = job_for(tmp_path, model="lstm", runtime="onnxruntime")[1]
    assert (after.folder != before.folder, after.graph) == (counts, before.graph)


@pytest.mark.parametrize("name", ["merges.txt", "spiece.model", "any-other.bin"])
def test_every_file_of_a_tokenizers_folder_counts(tmp_path, name):
    (tmp_path / "tok").mkdir()
    (tmp_path / "tok/tokenizer.json").write_text("{}")
    models = {"m": {"factory": f"{NETS}:mlp", "tokenizer": "tok"}}
    before = job_for(tmp_path, models=models, model="m")[1]
    (tmp_path / "tok" / name).write_text("new")
    assert job_for(tmp_path, models=models, model="m")[1].model.folder != before.model.folder
