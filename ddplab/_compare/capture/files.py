"""Inside a rank: makes a backup before the job changes a file, so that the change can be undone.

Python raises an audit event before it opens, renames or removes a file, whichever library asks it
to. The few writers that torch and safetensors implement in compiled code are patched instead.

Other compiled code can still write a file unnoticed. If a later run reads such a file, the runs
did not start from the same files, and the comparison must not give a verdict.
"""

import contextlib
import os
import stat
import sys
import tempfile
from pathlib import Path
from typing import Any

from ddplab._compare import backups
from ddplab._compare.capture.context import Context
from ddplab._record import private
from ddplab._record.patching import patch
from ddplab._record.startup.ddplab_imports import after_import

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class BackupHooks:
    def __init__(self, context: Context, launch_folder: Path) -> None:
        self._backups = context.config.backups
        # These folders need no backups: ddplab's own, the system's, and torch.compile's cache.
        temporary = (launch_folder, context.config.folder, self._backups.folder)
        compiled = os.path.join(os.path.realpath(tempfile.gettempdir()), "torchinductor_")
        self._unprotected = (*_prefixes(*temporary, "/proc", "/sys"), compiled)
        sys.addaudithook(self._audit)
        with context.guarded():
            self._patch_compiled_writers()

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        match event, arguments:
            case "open", (path, _, flags) if flags & _WRITING:
                self._before_writing(path)
            case "os.truncate", (path, _):
                self._before_writing(_absolute(path))
            case "sqlite3.connect", (str() | bytes() | os.PathLike() as path,):
                # SQLite may also write these three files beside the database.
                for suffix in ("", "-journal", "-wal", "-shm"):
                    self._before_writing(os.fsdecode(path) + suffix)
            case (("os.chmod" | "os.chown" | "os.utime"), (path, *_, folder)):
                self._before_writing(_absolute(path, folder))
            case (("os.remove" | "os.rmdir"), (path, folder)):
                self._save(_absolute(path, folder))
            case ("os.mkdir", (path, _, folder)) | ("os.symlink", (_, path, folder)):
                if not os.path.lexists(path := _absolute(path, folder)):
                    self._save(path)
            case (("os.rename" | "os.link"), (source, target, source_folder, target_folder)):
                source, target = _absolute(source, source_folder), _absolute(target, target_folder)
                self._before_moving(source, target)

    def _patch_compiled_writers(self) -> None:
        @patch(private.OPEN_ARCHIVE, private.SAVE_SCRIPT_MODULE)
        def save(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._before_writing(args[1] if args[1:] else None)
            return original(*args, **kwargs)

        def patch_safetensors(_: object) -> None:
            @patch("safetensors.torch:serialize_file")
            def serialize(original: Any, tensors: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
                self._before_writing(path)
                return original(tensors, path, *args, **kwargs)

        after_import("safetensors.torch", patch_safetensors)

    def _before_writing(self, path: object) -> None:
        """Back up both the path and, if the path is a symbolic link, the link's target.

        Some writers change the target of a link, and others replace the link itself.
        """
        # `path` may be a file that is open already. Such a file was backed up when it was opened.
        if isinstance(path, str | bytes | os.PathLike):
            for changed in {_absolute(path), os.path.realpath(os.fsdecode(path))}:
                self._save(changed)

    def _before_moving(self, source: str, target: str) -> None:
        self._save(source)
        self._save(target)
        if os.path.isdir(source) and not os.path.islink(source):
            for name in os.listdir(source):
                self._before_moving(os.path.join(source, name), os.path.join(target, name))

    def _save(self, path: str) -> None:
        if os.path.join(path, "").startswith(self._unprotected) or "__pycache__" in path:
            return
        self._backups.save(os.path.dirname(path))  # The folder's timestamp may change too.
        self._backups.save(path)


def _absolute(path: Any, folder: int | None = None) -> str:
    """Resolve the links in a path, except in its last part. `folder` is a `dir_fd` argument."""
    if isinstance(path, int):
        return _path_of_descriptor(path)
    start = _path_of_descriptor(folder) if folder is not None and folder >= 0 else ""
    parent, name = os.path.split(os.path.join(start, os.fsdecode(path)).rstrip(os.sep) or os.sep)
    return os.path.normpath(os.path.join(os.path.realpath(parent), name))


def _path_of_descriptor(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.path.realpath(f"/proc/self/fd/{descriptor}")


def _prefixes(*folders: str | Path) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)


def detect_stale_reads(context: Context) -> None:
    """Record the first file that this run reads although an earlier run has changed it.

    A restored file gets its old modification time back. So if a file was modified after the
    comparison began, but before this run began, then we failed to undo a change.
    """
    config = context.config
    comparison_start = config.comparison_start_path.stat().st_mtime_ns
    run_start = config.run_start_path.stat().st_mtime_ns
    caches = backups.download_caches()
    harmless = _prefixes(config.folder, config.backups.folder, *caches, "/proc", "/sys")

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or context.record.stale_file or isinstance(arguments[0], int):
            return
        if arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
            return
        with contextlib.suppress(OSError, TypeError, ValueError):
            path = os.path.realpath(os.fsdecode(arguments[0]))
            found = os.stat(path)
            is_data = stat.S_ISREG(found.st_mode) and found.st_size and not path.endswith(".pyc")
            is_stale = comparison_start <= found.st_mtime_ns < run_start
            if is_data and is_stale and not path.startswith(harmless):
                # here() opens files too. Setting the field first stops this hook from recursing.
                context.record.stale_file = path, ()
                context.record.stale_file = path, context.here()

    sys.addaudithook(audit)
