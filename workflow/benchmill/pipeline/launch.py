"""Run a loaded suite through Snakemake in this process, as `benchmill run` does."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

from benchmill.config import ConfigError, exit_on_bad_input
from benchmill.pipeline.resources import default_profile, workflow_folder
from benchmill.runner import forkserver
from benchmill.runner.lifetime import PARENT, die_with_starter
from benchmill.runner.pauses import pausing
from benchmill.runner.startup import importing
from benchmill.spec.target import Suite

DRY_RUN_FLAGS = {"-n", "--dry-run", "--dryrun"}
_POLL_SECONDS = 0.5
_STOPPED = "The run was stopped. The same command measures what is left."


@dataclass(frozen=True)
class Ending:
    """How a run ended. What the user needs to know has been printed."""

    exit_code: int
    results: Path | None = None
    """The run's folder, if its results.csv is up to date."""
    refusal: str | None = None
    """Why the config or the flags could not be run."""


def launch(
    suite: Suite, flags: Sequence[str], verbose: bool = False, summary: bool = True
) -> Ending:
    """Run the suite with these flags for Snakemake. This takes over the process's signals."""
    if local := not _may_use_slurm(flags):
        # Snakemake's plugin runs scontrol as it loads. That asks the controller, or on a host
        # with no slurm.conf the DNS, unless it is given an empty config.
        os.environ["SLURM_CONF"] = os.devnull
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threads = mode(target.settings.threads for target in suite.selected)
    # Started here, the server imports torch while this process loads Snakemake and plans. A rerun
    # may have nothing to do, and so starts it only once a job is due.
    has_work = suite.fresh or not suite.folder.exists()
    early = local and has_work and DRY_RUN_FLAGS.isdisjoint(flags)
    with forkserver.serving(threads) if early else nullcontext():
        return _launch(suite, flags, verbose, summary)


def _launch(suite: Suite, flags: Sequence[str], verbose: bool, summary: bool) -> Ending:
    with importing():
        from benchmill.pipeline.compat import CommandLine
        from benchmill.pipeline.run import Run, print_summary
        from benchmill.pipeline.snakefile import LAUNCHED
        from benchmill.report.display import LiveDisplay
    # By its full path, since Snakemake would prefer a profiles/default in the working folder.
    ours = [f"--snakefile={workflow_folder() / 'Snakefile'}"]
    ours += [f"--workflow-profile={default_profile()}"]
    try:
        with exit_on_bad_input(), importing():
            command = CommandLine([*ours, *_with_shipped_profile(flags)])
        with closing(LiveDisplay(verbose)) if command.runs_jobs else nullcontext() as display:
            LAUNCHED.set(run := Run(suite, display))
            succeeded = command.run()
    except SystemExit as exit:
        refusal = str(exit.__context__) if isinstance(exit.__context__, ConfigError) else None
        return Ending(int(exit.code or 0), refusal=refusal)
    except KeyboardInterrupt:
        print(_STOPPED, file=sys.stderr)
        return Ending(1)
    if display is None:
        return Ending(int(not succeeded))
    if not (succeeded or (run.gathered and (run.stopped or display.explains_failure()))):
        display.show_log()
    nothing_due = succeeded and not run.gathered and run.plan.gathered.exists()
    if nothing_due:
        again = " `--set fresh=true` does it again." if summary else ""
        print(f"Nothing to be done: every target is measured.{again}")
    if run.stopped and summary:
        print(_STOPPED)
    results = run.plan.folder if run.gathered or nothing_due else None
    if results and summary:
        print_summary(run.plan)
    return Ending(int(not succeeded), results)


def launch_apart(
    suite: Suite,
    flags: Sequence[str],
    verbose: bool = False,
    summary: bool = True,
    should_stop: Callable[[], bool] = lambda: False,
) -> Ending:
    """Like `launch`, in a new process, which leaves a notebook's signals and event loop alone.

    Once `should_stop` returns true, the run is stopped as by Ctrl-C.
    """
    with tempfile.TemporaryDirectory(prefix="benchmill-") as folder:
        request, answer = Path(folder, "request"), Path(folder, "answer")
        request.write_bytes(pickle.dumps((suite, list(flags), verbose, summary)))
        code = f"from {__name__} import _serve; _serve()"
        environment = os.environ | {PARENT: str(os.getpid())}
        sys.stdout.flush()
        command = [sys.executable, "-P", "-c", code, str(request), str(answer)]
        # In its own process group, so that Ctrl-C reaches it only once, from us. In its own
        # session it could not be paused, and the kernel would not wake it if we were killed.
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, process_group=0
        )
        with process, pausing(process.pid):
            try:
                while process.poll() is None and not should_stop():
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_SECONDS)
            finally:
                process.terminate()
                process.wait()
        return pickle.loads(answer.read_bytes()) if answer.exists() else Ending(process.returncode)


def _serve() -> None:
    die_with_starter(signal.SIGTERM)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It prints from the terminal's background.
    request, answer = map(Path, sys.argv[1:])
    answer.write_bytes(pickle.dumps(launch(*pickle.loads(request.read_bytes()))))


def _may_use_slurm(flags: Sequence[str]) -> bool:
    chosen = any(flag.startswith(("--prof", "--workflow-prof", "--exec", "-e")) for flag in flags)
    return chosen or "SNAKEMAKE_PROFILE" in os.environ


def _with_shipped_profile(flags: Sequence[str]) -> list[str]:
    """Make `--profile profiles/NAME` mean ours from any folder, unless the user has such a one."""
    shipped = {path.name: path for path in (workflow_folder() / "profiles").iterdir()}
    users = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "snakemake"
    resolved = []
    for before, flag in zip(["", *flags], flags, strict=False):
        option, equals, name = flag.rpartition("=")
        ours = shipped.get(name.rstrip("/").removeprefix("profiles/"))
        has_own = ours and (Path(name).exists() or (users / name).exists())
        if "--profile" in (before, option) and ours and not has_own:
            flag = f"{option}{equals}{ours}"
        resolved.append(flag)
    return resolved
