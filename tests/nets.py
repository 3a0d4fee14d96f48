"""Tiny models for tests, well-behaved and not. Configs name them as factories."""

import os
import signal
import time
from pathlib import Path

import psutil
import torch
from torch import nn


def mlp(batch):
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16)), (torch.randn(batch, 32),)


class ConvNet(nn.Module):
    def __init__(self, classes=16):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.branch = nn.Conv2d(16, 16, 3, padding=1)
        self.head = nn.Linear(16 * 4 * 4, classes)

    def forward(self, x):
        x = self.stem(x).relu()
        x = (x + self.branch(x)).relu()
        return self.head(nn.functional.max_pool2d(x, 4).flatten(1))


def convnet(batch):
    return ConvNet(), (torch.randn(batch, 3, 16, 16),)


def classifier(batch):
    return ConvNet(4), (torch.randn(batch, 3, 16, 16),)


class TwoWay(nn.Module):
    """Several inputs and outputs, with whole numbers among both."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 24)
        self.mix = nn.Linear(24, 24)

    def forward(self, tokens, features):
        scores = self.mix(self.table(tokens).mean(1) + features)
        return {"scores": scores, "best": scores.argmax(1)}


def two_way(batch):
    return TwoWay(), (torch.randint(50, (batch, 6)), torch.randn(batch, 24))


class Acting(nn.Module):
    """Doubles its input, after `act(number of this call in this process)`."""

    def __init__(self, act):
        super().__init__()
        self.act, self.calls = act, 0
        self.gain = nn.Parameter(torch.full((32,), 2.0))

    def forward(self, x):
        self.calls += 1
        return x * self.gain + (self.act(self.calls) or 0)


def acting(act):
    return lambda batch: (Acting(act), (torch.randn(batch, 32),))


def _spin(_):
    end = time.perf_counter() + 0.005
    while time.perf_counter() < end:
        pass


def _signal_file(variable):
    """A file by which a test steers a model. Under /proc, it is not taken for one of its inputs."""
    return Path("/proc/self/root" + os.environ.get(variable, "/nonexistent"))


def _log_call(_):
    with Path(os.environ["CALL_LOG"]).open("a") as log:
        log.write(f"{os.getpid()} {torch.get_num_threads()}\n")


def _fail_if_marked(_):
    if _signal_file("BROKEN").exists():
        raise RuntimeError("=broken <b>on purpose</b> | twice")


def _hang(_):
    _log_call(_)
    time.sleep(600)


def _wait_at_gate(_):
    """GATE's file, if it is there, names a run's folder."""
    gate = _signal_file("GATE")
    if gate.exists() and any(Path("/proc/self/root" + gate.read_text()).rglob("result.csv")):
        gate.with_suffix(".reached").touch()
        time.sleep(600)


def bulky(batch):
    """16 MB of weights."""
    return nn.Linear(2048, 2048), (torch.randn(batch, 2048),)


gated = acting(_wait_at_gate)
spins = acting(_spin)
logs_calls = acting(_log_call)
breakable = acting(_fail_if_marked)
hangs = acting(_hang)
crashes = acting(lambda _: os.kill(os.getpid(), signal.SIGSEGV))
exhausts = acting(lambda _: torch.empty(2**50).sum())
glitches = acting(lambda call: 5.0 if call == 20 else 0.0)


class Overflowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x):
        return self.layer(x) * 1000 * 1000 / 1000 / 1000


def overflows(batch):
    return Overflowing(), (torch.randn(batch, 32),)


class Misexported(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if torch.onnx.is_in_onnx_export() else 1)


def misexports(batch):
    return Misexported(32, 32), (torch.randn(batch, 32),)


class Unexportable(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -x


def unexportable(batch):
    return Unexportable(32, 32), (torch.randn(batch, 32),)


def ignores_batch(batch):
    return nn.Linear(32, 32), (torch.randn(7, 32),)


class Constant(nn.Module):
    def forward(self, x):
        return torch.ones(len(x), 4)


def constant(batch):
    return Constant(), (torch.randn(batch, 32),)


class Trouble(nn.Linear):
    """Rank 1 runs into `act` in its third step."""

    def __init__(self, act):
        super().__init__(32, 4)
        self.act, self.calls = act, 0

    def forward(self, x):
        self.calls += 1
        if os.environ.get("RANK") == "1" and self.calls >= 3:
            self.act()
        return super().forward(x)


def troubled(act):
    return lambda batch: (Trouble(act), (torch.randn(batch, 32),))


rank_raises = troubled(lambda: 1 / 0)
rank_crashes = troubled(lambda: os.kill(os.getpid(), signal.SIGSEGV))
rank_hangs = troubled(lambda: time.sleep(600))
rank_lags = troubled(lambda: time.sleep(0.05))


class Dropping(nn.Sequential):
    """Draws random numbers as it trains, and dies once, in the step that DIE_AT's file names."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        mark = _signal_file("DIE_AT")
        if mark.exists() and self.calls == int(mark.read_text()):
            mark.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)


def dropping(batch):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout(), nn.Linear(784, 4)
    return Dropping(*layers), (torch.randn(batch, 3, 16, 16),)


def _kill_worker_after_two_rounds(_):
    saved = next(_signal_file("MARKS").rglob("samples.json"), None)
    if saved and saved.read_text().count('"pid"') == 2:
        os.kill(os.getppid(), signal.SIGKILL)


stops_the_job = acting(_kill_worker_after_two_rounds)


def _take_part(number):
    """Logs each call with the states of the other processes that have made one, then misbehaves."""
    log, role = Path(os.environ["CALL_LOG"]), os.environ["ROLE"]
    pids = {int(line.split()[0]) for line in log.read_text().splitlines()} - {os.getpid()}
    states = [p.info["status"] for p in psutil.process_iter(["status"]) if p.pid in pids]
    with log.open("a") as file:
        file.write(f"{os.getpid()} {role} {' '.join(states)}\n")
    if role == "large" and len(states) > 1:
        raise MemoryError("there is room for only two")
    if states and number == 5 and role == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if states and number == 5 and role == "hang":
        time.sleep(600)
    time.sleep(0.011)


member = acting(_take_part)
