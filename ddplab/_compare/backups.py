"""Undoing what the runs of a comparison do to the user's files.

A comparison runs the job several times. Suppose that the job saves `last.pt`, and resumes from it
if it exists. The first run would replace the user's real checkpoint, and the second run would then
start from other weights than the first. So before a rank changes a path, it saves what is there
(`capture/files.py` decides when). After each run, everything is put back.

Each path has one entry in the backup folder:

    <hash of the path>/entry.json    the path, and who owned the file
    <hash of the path>/saved         a copy of the file or link, or an empty folder in place of a
                                     folder. If nothing was at that path, there is no `saved`.

Several ranks may be about to write the same file. Each prepares an entry under a private name, and
renames it into place, which succeeds only for the first. No rank changes the file before an entry
exists, so the first entry always holds the original.
"""

import contextlib
import filecmp
import hashlib
import itertools
import os
import shutil
import stat
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

# `Listing` stops at these limits, so that it stays quick next to a dataset of a million files.
_MAX_FILES_IN_A_FOLDER, _MAX_FILES = 2_000, 50_000


class _Entry(msgspec.Struct):
    path: bytes
    time: int  # The backup was made at this time, in nanoseconds.
    inode: int = 0
    owner: tuple[int, int] = (-1, -1)


@dataclass(frozen=True)
class Backups:
    folder: Path

    def save(self, path: str) -> None:
        """Back up whatever is at this path, unless it has a backup already.

        The caller must have resolved any symbolic links among the path's parent folders.
        """
        name = self.folder / hashlib.sha256(os.fsencode(path)).hexdigest()
        if name.exists():
            return
        entry, draft = _Entry(os.fsencode(path), time.time_ns()), None
        try:
            draft = Path(tempfile.mkdtemp(prefix="draft-", dir=self.folder))
            if found := _status(path):
                if not _can_be_copied(found):
                    return
                entry.inode, entry.owner = found.st_ino, (found.st_uid, found.st_gid)
                _copy(path, draft / "saved")
            (draft / "entry.json").write_bytes(msgspec.json.encode(entry))
            draft.rename(name)
        except OSError as error:
            if not name.exists():  # If the entry exists, another rank made the backup first.
                raise OSError(
                    f"ddplab stopped the job from changing {path}, because it could not make a "
                    f"backup in {self.folder.parent} first: {error.strerror}. If that disk is "
                    "full, set TMPDIR to a folder with more room."
                ) from None
        finally:
            if draft:
                shutil.rmtree(draft, ignore_errors=True)

    def restore(self) -> dict[str, Path | None]:
        """Put every path back as it was. Call this only when no rank is alive.

        Returns the paths that could not be restored, each with its backup if it has one. Their
        entries are kept, so that nothing is lost and a later call can try again.
        """
        entries = {
            file.with_name("saved"): msgspec.json.decode(file.read_bytes(), type=_Entry)
            for file in self.folder.glob("*/entry.json")
            if not file.parent.name.startswith("draft-")
        }
        by_depth = sorted(entries, key=lambda saved: len(entries[saved].path))
        folders = [saved for saved in by_depth if _is_folder(saved)]
        # Two paths may be hard links to one file. Only the earlier of their backups is sure to hold
        # the original content, so the earliest backup is restored last.
        files = sorted(entries.keys() - folders, key=lambda saved: -entries[saved].time)
        failed = set()
        for step, order in [
            (_clear, reversed(by_depth)),
            (_put_back, [*folders, *files]),
            (_reset_attributes, reversed(by_depth)),
        ]:
            for saved in order:
                try:
                    if saved not in failed:
                        step(entries[saved], saved)
                except OSError:
                    failed.add(saved)
        for saved in entries.keys() - failed:
            shutil.rmtree(saved.parent, ignore_errors=True)
        return {os.fsdecode(entries[s].path): s if os.path.lexists(s) else None for s in failed}

    def close(self) -> dict[str, Path | None]:
        """Restore, and remove the backup folder unless it holds the only copy of a file."""
        failed = self.restore()
        if not any(failed.values()):
            shutil.rmtree(self.folder, ignore_errors=True)
        return failed


def _clear(entry: _Entry, saved: Path) -> None:
    """Remove what the job made at this path. A folder is removed only if it is empty by now."""
    path = os.fsdecode(entry.path)
    now, before = _status(path), _status(saved)
    if now is None or _has_a_link_above(path) or (before is None and _is_a_download_cache(path)):
        return
    if stat.S_ISDIR(now.st_mode):
        if not _is_folder(saved):
            os.rmdir(path)
        return
    # If this is still the original file, keep it, and let `_put_back` overwrite its content. Hard
    # links to the file and open handles then stay valid.
    is_original = before and stat.S_ISREG(now.st_mode) and stat.S_ISREG(before.st_mode)
    if not (is_original and now.st_ino == entry.inode):
        os.unlink(path)


def _put_back(entry: _Entry, saved: Path) -> None:
    path = os.fsdecode(entry.path)
    if not os.path.lexists(saved):
        return
    if _has_a_link_above(path):
        raise OSError("A folder has become a link, so the copy would land somewhere else.")
    filecmp.clear_cache()
    if not os.path.lexists(path):
        _copy(saved, path)
    elif not _is_folder(saved) and not filecmp.cmp(saved, path, shallow=False):
        shutil.copyfile(saved, path)


def _reset_attributes(entry: _Entry, saved: Path) -> None:
    """Restore a path's permissions, timestamps and owner, as far as we are allowed to.

    A job can write to a file that belongs to someone else, but only the owner may set these.
    """
    if (before := _status(saved)) is None:
        return
    now = os.lstat(entry.path)
    with contextlib.suppress(PermissionError):
        if (now.st_mode, now.st_mtime_ns) != (before.st_mode, before.st_mtime_ns):
            shutil.copystat(saved, os.fsdecode(entry.path), follow_symlinks=False)
        if (now.st_uid, now.st_gid) != entry.owner:
            os.chown(entry.path, *entry.owner, follow_symlinks=False)


def _copy(source: str | Path, target: str | Path) -> None:
    if _is_folder(source):
        os.mkdir(target)
        shutil.copystat(source, target)
    else:
        shutil.copy2(source, target, follow_symlinks=False)


def _status(path: str | Path) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _can_be_copied(found: os.stat_result) -> bool:
    """True for files, folders and symbolic links, and False for devices, pipes and sockets."""
    return stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def _is_folder(path: str | Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _has_a_link_above(path: str) -> bool:
    return os.path.realpath(os.path.dirname(path)) != os.path.dirname(path)


def download_caches() -> list[Path]:
    """Folders in which new files are kept, so that each run need not download a model again."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    hugging_face = Path(os.environ.get("HF_HOME") or home / "huggingface")
    folders = [
        os.environ.get("HF_HUB_CACHE") or hugging_face / "hub",
        os.environ.get("HF_DATASETS_CACHE") or hugging_face / "datasets",
        hugging_face / "xet",
        Path(os.environ.get("TORCH_HOME") or home / "torch") / "hub",
        home / "torch_extensions",
    ]
    return [Path(os.path.realpath(os.path.expanduser(folder))) for folder in folders]


def _is_a_download_cache(path: str) -> bool:
    """Whether the path is in a download cache, or is a folder that contains such a cache."""
    return any(Path(path).is_relative_to(c) or c.is_relative_to(path) for c in download_caches())


class Listing:
    """A snapshot of the sizes and modification times of the files under a folder.

    Compiled code and other programs can write files without Python's knowledge, so those files
    get no backup. A listing lets us at least tell the user about such changes.
    """

    def __init__(self, top: str) -> None:
        self._folders: dict[str, dict[str, object]] = {}
        waiting, count = [top], 0
        for folder in waiting:  # Subfolders are appended, so this goes level by level.
            if count > _MAX_FILES:
                break
            found = _list(folder)
            count += len(found)
            if len(found) < _MAX_FILES_IN_A_FOLDER:
                self._folders[folder] = found
                waiting += [path for path, what in found.items() if what == "folder"]

    def changes(self) -> list[str]:
        """The paths that have appeared, changed or gone since the listing was made."""
        changed = set()
        for folder, before in self._folders.items():
            changed |= {path for path, _ in before.items() ^ _list(folder).items()}
        return sorted(path for path in changed if not _is_a_download_cache(path))


def _list(folder: str) -> dict[str, object]:
    """For each file in a folder, its size and modification time. A subfolder gets "folder".

    Hidden files and notebooks are left out, because editors and Jupyter keep saving those.
    """
    found: dict[str, object] = {}
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        names = (e for e in entries if not e.name.startswith((".", "__pycache__")))
        for entry in itertools.islice(names, _MAX_FILES_IN_A_FOLDER):
            with contextlib.suppress(OSError):
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    found[entry.path] = "folder"
                elif not entry.name.endswith(".ipynb") and not _is_our_output(status):
                    found[entry.path] = status.st_size, status.st_mtime_ns
    return found


def _is_our_output(status: os.stat_result) -> bool:
    """Whether ddplab's own output goes to this file, as in `ddplab compare train.py > log.txt`."""
    return any(os.path.samestat(status, os.fstat(stream)) for stream in (1, 2))
