"""Detect that a user's model, weights or data changed after the run computed its cache keys."""

from collections.abc import Iterable
from pathlib import Path

from benchmill.machine import reads
from benchmill.machine.fingerprint import content_digest, listing_digest, walk_files
from benchmill.results.status import TargetError
from benchmill.spec.hashing import digest
from benchmill.spec.jobs import Snapshot


class SourceChanged(TargetError):
    def __init__(self, subject: str, how: str = "changed") -> None:
        self.subject = subject
        super().__init__(f"{subject} {how} during the run; run again to measure it as it is now")


def _change_of(source: Snapshot) -> SourceChanged:
    files = (file for _, file in walk_files(source.path))
    written = (file for file in files if file.stat().st_ctime_ns > source.newest_ns)
    if changed := next(written, None):
        return SourceChanged(str(changed))
    inside = "a file in " if source.path.is_dir() else ""
    return SourceChanged(f"{inside}{source.path}", "was removed")


def recorded(model_folder: Path) -> Snapshot:
    """Return the source that stands for all files that a model's code reads, now or later."""
    path = reads.record_of(model_folder)
    return Snapshot(path=path, by_content=True, key="", stamp="", newest_ns=0, is_record=True)


def snapshot(path: Path, by_content: bool) -> Snapshot:
    """Record a file or folder as it is now. A data set is too big to hash `by_content`."""
    stamp, newest_ns = _stamp(path)  # Before the hash, so that a write in between is noticed.
    key = _key(path, by_content)
    return Snapshot(path=path, by_content=by_content, key=key, stamp=stamp, newest_ns=newest_ns)


def require_same_content(sources: Iterable[Snapshot]) -> list[Snapshot]:
    """Raise unless each source still has its key. Return them with their current timestamps."""
    current = []
    for source in sources:
        now = source if _is_untouched(source) else snapshot(source.path, source.by_content)
        if now.key != source.key:
            raise _change_of(source)
        current.append(now)
    return current


def require_untouched(sources: Iterable[Snapshot]) -> None:
    """Raise if a source was written to. A job may have read an edit that has since been undone."""
    for source in sources:
        if not _is_untouched(source):
            raise _change_of(source)


def _is_untouched(source: Snapshot) -> bool:
    """A record raises by itself, since it knows which of its files has changed."""
    if not source.is_record:
        return _stamp(source.path)[0] == source.stamp
    for read in reads.changed(x for x in reads.load_record(source.path) if x.kind == "file"):
        raise SourceChanged(read.name)
    return True


def _key(path: Path, by_content: bool) -> str:
    return content_digest([path]) if by_content else listing_digest(path)


def _stamp(path: Path) -> tuple[str, int]:
    """Hash the files' sizes and ctimes, which unlike mtimes cannot be set back."""
    stats = ((name, file.stat()) for name, file in walk_files(path))
    files = [(name, stat.st_size, stat.st_ctime_ns) for name, stat in stats]
    return digest(files), max((ctime for _, _, ctime in files), default=0)
