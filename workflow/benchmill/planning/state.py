"""The hidden folder in which a run keeps its lock and its bookkeeping."""

import errno
import fcntl
from pathlib import Path

from filelock import FileLock, Timeout

from benchmill.config import ConfigError
from benchmill.results.csvfile import RESULTS_FILE

# `benchmill status` and `clean` hold a lock for an instant, and must not turn a run away.
_LOCK_WAIT_SECONDS = 2
_NO_FLOCK = "its file system has no flock; mount Lustre with `flock`, or set `results` elsewhere"


class State:
    def __init__(self, run: Path) -> None:
        self.run = run
        self.reports = [run / "report.html", run / "report.md"]
        self.folder = folder = run / ".state"
        self.lock_file = folder / "lock"
        self.manifest = folder / "manifest.json"
        self.fresh = folder / "fresh"
        """Results that are older than this file are being measured again."""
        self.survey = folder / "survey.json"
        self.second_round = folder / "second-round.json"
        """For each target, the group that each suspect node was given."""
        self.wrappers = folder / "bin"
        self.job_names = folder / "slurm-job-names"
        """This file exists for as long as jobs of the run may be in Slurm's queue."""
        self.job_ids = folder / "job-ids"
        """The jobs that may still be in the queue of another scheduler."""
        self.queue = folder / "queue"
        """A fleet's allocations, and its jobs' marker files. They are valid for one run only."""

    def gathered(self, stamp: str) -> Path:
        return self.folder / f"{stamp}.gathered"

    def is_reported(self) -> bool:
        return all(path.exists() for path in (self.run / RESULTS_FILE, *self.reports))

    def lock(self) -> FileLock:
        """Lock the run's folder. The kernel releases the lock when the process ends."""
        lock = FileLock(self.lock_file, thread_local=False)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock_file.open("a").close()
            self.is_live()  # It raises where flock is missing. FileLock would use a marker file.
            lock.acquire(timeout=_LOCK_WAIT_SECONDS)
        except Timeout:
            raise ConfigError(f"another run is using {self.run} right now") from None
        except OSError as error:
            no_locks = error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
            cause = _NO_FLOCK if no_locks else error.strerror
            raise ConfigError(f"results cannot be written to {self.run}: {cause}") from None
        return lock

    def is_live(self) -> bool:
        """Check whether a run holds the lock. This only reads, so it works for any user."""
        try:
            with self.lock_file.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def slurm_names(self) -> list[str]:
        return self.job_names.read_text().split() if self.job_names.exists() else []

    def queued_jobs(self) -> list[str]:
        return self.job_ids.read_text().splitlines() if self.job_ids.exists() else []
