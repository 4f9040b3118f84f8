"""Files that survive a crash: atomic writes, locks and checksums.

The folder of `save_job`: which save is the last one, and who may replace it.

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


def lock(descriptor: int, *, shared: bool = False) -> bool:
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
    """Tries again if another writer removes the new file in the moment before we lock it."""
    while True:
        file = (folder / f".{uuid.uuid4().hex}.partial").open("xb")
        with contextlib.suppress(BlockingIOError):
            lock(file.fileno())
            if os.path.exists(file.name):
                return file
        file.close()


def _remove_abandoned_files(folder: Path) -> None:
    """A writer locks its temporary file. So if we can lock that file, its writer was killed."""
    for partial in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        with contextlib.suppress(OSError), partial.open("rb") as file:
            if lock(file.fileno(), shared=True):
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


_NAME = re.compile(r"save-(?P<run>[0-9a-f]{32})(-[0-9a-f]{8})?")
_PARTIAL = re.compile(rf"{_NAME.pattern}\.partial")
_MOST_LOCKS = 64  # Each lock takes a file descriptor, and a job may use a new folder for each save.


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


class Run:
    """What this process has saved and resumed. Only rank zero writes to the folder through it."""

    def __init__(self) -> None:
        self._locks: dict[tuple[int, int], int] = {}
        self.start_afresh()

    def start_afresh(self) -> None:
        """A forked process, such as a DataLoader worker, must not keep its parent's locks."""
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
        self._replaceable_save(folder)  # Before locking, so that we never lock the owner out.
        folder.mkdir(parents=True, exist_ok=True)
        if self._lock(folder):
            _remove_partial_saves(folder)  # Now, because the new save may need the space.
        return f"save-{self.name}-{uuid.uuid4().hex[:8]}.partial"

    def finish_save(self, partial: Path) -> None:
        """Make the new save the latest, and only then delete the previous one."""
        folder, new = partial.parent.resolve(), partial.with_suffix("")
        old = self._replaceable_save(folder)  # Again, since a lock may not reach other machines.
        with replacing(folder / "latest") as file:
            file.write(new.name.encode())
            partial.rename(new)
        if old and old.parent == folder and _writer(old):
            with contextlib.suppress(OSError):  # Renamed first, so that half a save is never left.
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
        """Whether we hold the folder's lock. We keep the lock until this process ends."""
        if sys.platform == "win32":
            return False
        # By inode, because the folder may have been deleted and made again under the same name.
        status = folder.stat()
        key = status.st_dev, status.st_ino
        self._locks[key] = self._locks.pop(key, 0) or os.open(folder, os.O_RDONLY)
        if len(self._locks) > _MOST_LOCKS:
            os.close(self._locks.pop(next(iter(self._locks))))
        try:
            return lock(self._locks[key])
        except BlockingIOError:
            raise ValueError(
                f"{folder} is in use: a process that has saved into it is still running. Use "
                "another folder, or stop that process. If it is a notebook, restart its kernel."
            ) from None


def _remove_partial_saves(folder: Path) -> None:
    for path in folder.iterdir():
        if _PARTIAL.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


this_run = Run()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=this_run.start_afresh)
