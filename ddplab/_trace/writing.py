"""Writing reports and saved runs without destroying anything.

A path is easily given by mistake. In `ddplab explain --json *.log`, the shell makes the first log
the value of `--json`. So a file is replaced only if ddplab wrote it, and only by a file of the same
kind: a report never replaces a saved run.
"""

import contextlib
import errno
import mmap
import os
import shutil
import uuid
from pathlib import Path
from typing import Literal

import msgspec

FileKind = Literal["saved run", "JSON report", "HTML report"]
_KEYS_OF_BOTH = {"format", "status", "world_size", "findings"}


def write(path: Path, data: bytes, kind: FileKind) -> None:
    check_replaceable(path, kind)
    write_atomically(path, data)


def check_replaceable(path: Path, kind: FileKind) -> None:
    """An empty file may be replaced too, because it holds nothing to lose."""
    if path.is_file() and path.stat().st_size and _kind_of(path) != kind:
        raise FileExistsError(
            f"{path} already exists, and is not one of ddplab's {kind}s, so it was not replaced. "
            f"Give the {kind} another name."
        )


def _kind_of(path: Path) -> FileKind | None:
    # The file may be gigabytes of weights. With mmap, only the part that is looked at gets read.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:15] == b"<!doctype html>" and b"<title>ddplab: " in data[:200]:
            return "HTML report"
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            keys = set(msgspec.json.decode(memoryview(data), type=dict[str, msgspec.Raw]))
            if keys >= _KEYS_OF_BOTH:
                return "saved run" if "calls" in keys else "JSON report"
    return None


def write_atomically(path: Path, data: bytes) -> None:
    """Write a second file and rename it, so that a full disk cannot leave half a file.

    A symbolic link stays a link, and a file keeps its permissions.
    """
    if path.exists() and not path.is_file():  # a pipe, or a device such as /dev/stdout
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                if not os.access(target, os.W_OK):
                    raise PermissionError(errno.EACCES, "The file is read-only")
                shutil.copymode(target, partial)
            file.write(data)
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
