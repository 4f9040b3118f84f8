"""Undoing what the runs of a comparison do to the user's files.

A comparison runs the job several times. Suppose that the job saves `last.pt`, and resumes from it
if it exists. The first run would replace the user's real checkpoint, and the second run would then
start from other weights than the first. So before a rank changes a path, it saves what is there
(`watch/files.py` decides when). After each run, everything is put back.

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

# The scan for changes that no rank reported must stay quick beside a dataset of a million files.
_MOST_IN_A_FOLDER, _MOST_IN_ALL = 2_000, 50_000


class _Entry(msgspec.Struct):
    path: bytes
    time: int  # when the entry was made
    inode: int = 0
    owner: tuple[int, int] = (-1, -1)


@dataclass(frozen=True)
class Backups:
    folder: Path

    def save(self, path: str) -> None:
        """Note what is at this path, unless that was done before. Its parents must not be links."""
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
            if not name.exists():  # If it does exist, another rank was quicker.
                raise OSError(
                    f"ddplab stopped the job from changing {path}, because it could not make a "
                    f"backup in {self.folder.parent} first: {error.strerror}. If that disk is "
                    "full, set TMPDIR to a folder with more room."
                ) from None
        finally:
            if draft:
                shutil.rmtree(draft, ignore_errors=True)

    def restore(self) -> dict[str, Path | None]:
        """Put everything back. Call it only when no rank is alive.

        Returns the paths for which that failed, each with its backup if it has one. Those entries
        stay, so that nothing is lost and a later call can try again.
        """
        entries = {
            file.with_name("saved"): msgspec.json.decode(file.read_bytes(), type=_Entry)
            for file in self.folder.glob("*/entry.json")
            if not file.parent.name.startswith("draft-")
        }
        by_depth = sorted(entries, key=lambda saved: len(entries[saved].path))
        folders = [saved for saved in by_depth if _is_folder(saved)]
        # Two names may be hard links to one file. The earliest copy is the original, and goes last.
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
    if now is None or _has_a_link_above(path) or (before is None and is_a_download_cache(path)):
        return
    if stat.S_ISDIR(now.st_mode):
        if not _is_folder(saved):
            os.rmdir(path)
        return
    # The original file is repaired in place, so that its other names and open handles stay valid.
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
    """Only the owner may set these, and a job may also write to other people's files."""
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
    """Devices, pipes and sockets cannot."""
    return stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def _is_folder(path: str | Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _has_a_link_above(path: str) -> bool:
    return os.path.realpath(os.path.dirname(path)) != os.path.dirname(path)


def download_caches() -> list[Path]:
    """New files in these folders stay, or each run would download the same models again."""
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


def is_a_download_cache(path: str) -> bool:
    """The folders above a cache count too, since they must stay if the cache does."""
    return any(Path(path).is_relative_to(c) or c.is_relative_to(path) for c in download_caches())


class Listing:
    """The sizes and times of the files in a folder, to notice changes that have no backup.

    Compiled code and other programs can write files without Python's knowledge.
    """

    def __init__(self, top: str) -> None:
        self._folders: dict[str, dict[str, object]] = {}
        waiting, count = [top], 0
        for folder in waiting:  # The list grows, so the nearest folders come first.
            if count > _MOST_IN_ALL:
                break
            found = _list(folder)
            count += len(found)
            if len(found) < _MOST_IN_A_FOLDER:
                self._folders[folder] = found
                waiting += [path for path, what in found.items() if what == "folder"]

    def changes(self) -> list[str]:
        """The paths that have appeared, changed or gone since the listing was made."""
        changed = set()
        for folder, before in self._folders.items():
            changed |= {path for path, _ in before.items() ^ _list(folder).items()}
        return sorted(path for path in changed if not is_a_download_cache(path))


def _list(folder: str) -> dict[str, object]:
    """Hidden files and notebooks are left out, because editors and Jupyter keep saving those."""
    found: dict[str, object] = {}
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        names = (e for e in entries if not e.name.startswith((".", "__pycache__")))
        for entry in itertools.islice(names, _MOST_IN_A_FOLDER):
            with contextlib.suppress(OSError):
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    found[entry.path] = "folder"
                elif not entry.name.endswith(".ipynb") and not _is_our_output(status):
                    found[entry.path] = status.st_size, status.st_mtime_ns
    return found


def _is_our_output(status: os.stat_result) -> bool:
    """As in `ddplab compare train.py > report.txt`."""
    return any(os.path.samestat(status, os.fstat(stream)) for stream in (1, 2))
