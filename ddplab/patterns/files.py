"""Saving files so that a crash, or a second job, cannot destroy the last good save.

The first half has the tools: atomic writes, locks and checksums. The second half manages the folder
of `save_job`, which looks like this:

    folder/latest                   the name of the last save that was finished
    folder/save-RUN-ID/             a finished save, where RUN names the process that wrote it
    folder/save-RUN-ID.partial/     a save that is being written or deleted

Suppose that run A saves and is killed. Run B resumes from A's save, so B continues A's job and may
replace that save. Run C starts from scratch with the same folder. If C replaced the save, the work
of A would be lost, so C is refused. To tell B from C, each save lists the runs that led up to it.

While A is still running, B must be refused too. So a run locks each folder that it saves into.
"""

import contextlib
import os
import re
import shutil
import sys
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch

if sys.platform != "win32":
    import fcntl

_NAME = re.compile(r"save-(?P<run>[0-9a-f]{32})(-[0-9a-f]{8})?")
_PARTIAL = re.compile(rf"{_NAME.pattern}\.partial")
# A lock takes a file descriptor, and a job may use a new folder for each save. So only this many of
# the latest folders stay locked.
_MOST_LOCKS = 64


def _try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Lock an open file or folder. Raises BlockingIOError if someone else holds the lock.

    The operating system releases a lock when its process ends, even after SIGKILL, so a lock never
    goes stale. Returns False on a system or a file system that has no such locks.
    """
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a temporary file, which replaces `path` only if the block ends without an error.

    A symlink is followed, and a file keeps its permissions, just as with `open(path, "wb")`.
    """
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not target.is_file():
        raise ValueError(f"{path} is not a regular file, so it will not be replaced.")
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_files(target.parent)
    file = _new_locked_file(target.parent)
    try:
        if target.exists():
            if sys.platform != "win32":
                with contextlib.suppress(OSError):  # Only root may give a file to another user.
                    os.chown(file.name, -1, target.stat().st_gid)
                    os.chown(file.name, target.stat().st_uid, -1)
            shutil.copymode(target, file.name)
        yield file
        flush(file)
        if sys.platform == "win32":  # Windows cannot rename an open file.
            file.close()
        os.replace(file.name, target)
    finally:
        with contextlib.suppress(OSError):  # On a full disk, closing fails too.
            file.close()
        Path(file.name).unlink(missing_ok=True)


def _new_locked_file(folder: Path) -> IO[bytes]:
    """Create and lock a temporary file.

    Until we have locked the file, another writer may remove it as abandoned. We then try again.
    """
    while True:
        file = (folder / f".{uuid.uuid4().hex}.partial").open("xb")
        with contextlib.suppress(BlockingIOError):
            _try_lock(file.fileno())
            if os.path.exists(file.name):
                return file
        file.close()


def _remove_abandoned_files(folder: Path) -> None:
    """Remove the temporary files of killed writers. A live writer holds a lock on its file."""
    for partial in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        with contextlib.suppress(OSError), partial.open("rb") as file:
            if _try_lock(file.fileno(), shared=True):
                partial.unlink()


def flush(file: IO[bytes]) -> None:
    """Wait until what was written is on the disk."""
    file.flush()
    os.fsync(file.fileno())


@contextlib.contextmanager
def writing_checksums() -> Iterator[None]:
    """Make torch.save write its checksums, even if the program has switched them off."""
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


def verify_checksums(file: IO[bytes], name: object) -> None:
    """torch.save writes a zip file with a CRC-32 of each tensor, which torch.load never checks."""
    try:
        with zipfile.ZipFile(file) as archive:
            # In a file that was saved with checksums switched off, they are all zero.
            has_checksums = any(entry.CRC for entry in archive.infolist())
            if has_checksums and (entry := archive.testzip()):
                raise zipfile.BadZipFile(f"{entry} does not match its checksum")
    except (zipfile.BadZipFile, EOFError) as error:
        raise ValueError(f"{name} is damaged: {error}.") from None
    file.seek(0)


# The folder of `save_job`


def last_save(folder: Path) -> Path | None:
    """The save to resume from, or None if nothing has been saved. `folder` may itself be a save."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file, but a job is saved in a folder.")
    if (folder / "latest").exists():
        return folder / (folder / "latest").read_text(encoding="utf-8").strip()
    if _holds_save(folder) or _NAME.fullmatch(folder.name):
        return folder
    saves = [path for path in sorted(folder.glob("save-*")) if _holds_save(path)]
    saves = [path for path in saves if not _PARTIAL.fullmatch(path.name)]
    if len(saves) > 1:
        raise ValueError(
            f"{folder} holds the saves {[path.name for path in saves]}, but no file `latest`. "
            "Create that file, and write the name of the save that you want into it."
        )
    return saves[0] if saves else None


def _holds_save(path: Path) -> bool:
    return (path / "rank-0.pt").exists() or (path / ".metadata").exists()


def _writer(save: Path) -> str | None:
    """The run that wrote this save. A save that someone has renamed belongs to no run."""
    return match["run"] if (match := _NAME.fullmatch(save.name)) else None


class _JobRun:
    """Remembers what this process has saved and resumed, to decide which saves it may replace.

    Every rank has one of these, but only rank zero begins and finishes a save.
    """

    def __init__(self) -> None:
        self._locks: dict[tuple[int, int], int] = {}
        self.start_afresh()

    def start_afresh(self) -> None:
        """Become a new run. This is called after a fork too, for example in a DataLoader worker.

        The child must not hold its parent's locks, or they could outlive the parent.
        """
        while self._locks:
            os.close(self._locks.popitem()[1])
        self.name = uuid.uuid4().hex
        self.lineage = {self.name}  # This run, and the runs whose work it continues.
        self._resumed: dict[Path, Path] = {}  # The save that we resumed from, in each folder.

    def resumed(self, save: Path, lineage: set[str]) -> None:
        self._resumed[save.parent] = save
        self.lineage |= lineage

    def begin_save(self, folder: Path) -> str:
        """Claim the folder, and return the name under which the ranks write the new save."""
        # Check before locking, or a refused job would lock out the folder's owner.
        self._replaceable_save(folder)
        folder.mkdir(parents=True, exist_ok=True)
        if self._lock(folder):
            # Remove these now, because the new save may need the space.
            _remove_partial_saves(folder)
        return f"save-{self.name}-{uuid.uuid4().hex[:8]}.partial"

    def finish_save(self, partial: Path) -> None:
        """Make the new save the latest, and only then delete the previous one."""
        folder, new = partial.parent.resolve(), partial.with_suffix("")
        # Check again, because a job on another machine may not have seen our lock.
        old = self._replaceable_save(folder)
        with replacing(folder / "latest") as file:
            file.write(new.name.encode())
            partial.rename(new)
        if old and old.parent == folder and _writer(old):
            # Rename the old save before deleting it, so that half a save never looks finished.
            with contextlib.suppress(OSError):
                old.rename(f"{old}.partial")
        _remove_partial_saves(folder)

    def _replaceable_save(self, folder: Path) -> Path | None:
        """The folder's last save, if there is one. Raises unless this run may replace it."""
        folder = folder.resolve()
        save = last_save(folder)
        if save == folder:
            raise ValueError(
                f"{folder} is a single save. Pass the folder that holds it, or a new folder."
            )
        if save is None or _writer(save) == self.name or save == self._resumed.get(save.parent):
            return save
        # A job may resume from one folder, such as last/, and also save into another, like best/.
        if folder not in self._resumed and _writer(save) in self.lineage:
            return save
        raise ValueError(
            f"{folder} holds another job's save, {save.name}, which this job did not resume from. "
            "To continue that job, call resume_job first. To start a new job, use another folder."
        )

    def _lock(self, folder: Path) -> bool:
        """Lock the folder until this process ends. Returns False if the system has no locks."""
        if sys.platform == "win32":
            return False
        # Identify the folder by inode, because it may have been deleted and made again.
        status = folder.stat()
        key = status.st_dev, status.st_ino
        self._locks[key] = self._locks.pop(key, 0) or os.open(folder, os.O_RDONLY)
        if len(self._locks) > _MOST_LOCKS:
            os.close(self._locks.pop(next(iter(self._locks))))
        try:
            return _try_lock(self._locks[key])
        except BlockingIOError:
            raise ValueError(
                f"{folder} is in use: a process that has saved into it is still running. Use "
                "another folder, or stop that process. If it is a notebook, restart its kernel."
            ) from None


def _remove_partial_saves(folder: Path) -> None:
    for path in folder.iterdir():
        if _PARTIAL.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


this_run = _JobRun()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=this_run.start_afresh)
