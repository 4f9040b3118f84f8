"""Files that survive a crash: atomic writes, locks and checksums."""

import contextlib
import os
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
