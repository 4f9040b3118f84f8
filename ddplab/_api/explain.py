"""Explaining what a job left behind: a recording, a saved run, dumps or logs."""

import io
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from ddplab._api.run import Run, load, report_of
from ddplab._diagnose import diagnose, report
from ddplab._diagnose.rules import kinds_to_ignore
from ddplab._logs import flight_recorder
from ddplab._logs.diagnosis import MOST_RANKS, Log, diagnose_log
from ddplab._trace.errors import InputError
from ddplab._trace.files import Attempt, attempts, header_of, read_recording
from ddplab._trace.report import Report
from ddplab._trace.trace import Trace
from ddplab._trace.words import plural

PathLike = str | os.PathLike[str]
_GLANCE = 1 << 16  # the size of a sample from a file, in bytes
_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"BZh", b"\x28\xb5\x2f\xfd")
_TORCH_SAVE = b"/data.pkl"  # torch.save writes a zip archive that starts with this member.
# Logs do hold the other control characters: NUL, the bell, backspace, white space and escape.
_CONTROL_CHARACTERS = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_MOST_NAMED = 8


def explain(
    path: PathLike | Iterable[PathLike] | None = None,
    *,
    text: str | None = None,
    ignore: Iterable[str] = (),
) -> Run:
    """Diagnose files or folders, or the text of a log.

    They may hold a recording, a saved run, Flight Recorder dumps or logs. Of a mixture, the first
    of these kinds is read, since it tells the most. Raises ValueError if nothing is recognised.
    `ignore` holds kinds of finding to leave out.
    """
    hidden = kinds_to_ignore(ignore)
    if (path is None) == (text is None):
        raise TypeError("explain takes either a path, or text= with a log.")
    if path is None:
        return explain_logs([io.StringIO(text, newline=None)], "The text", hidden)
    paths = [Path(path)] if isinstance(path, str | os.PathLike) else list(map(Path, path))
    files = [file for one in paths for file in _files(one)]

    run, used = _richest(files, paths, hidden)
    report_of(run).notes += _unused(files, paths, used)
    return run


def _richest(
    files: list[Path], named: list[Path], ignore: Collection[str]
) -> tuple[Run, Collection[Path]]:
    """The diagnosis from the kind of file that tells the most, and the files that went into it."""
    if recorded := [(header, file) for file in files if (header := header_of(file))]:
        return _recording(attempts(recorded), ignore), [file for _, file in recorded]
    kinds = {file: _kind(file, is_named=file in named) for file in files}
    if saved := [file for file in files if kinds[file] == "saved"]:
        if len(saved) > 1:
            raise InputError(f"{saved[0]} and {saved[1]} are different runs. Name one.")
        return _without(report_of(load(saved[0])), ignore), saved
    if dumped := [file for file in files if kinds[file] == "dump"]:
        return _dumps(dumped, ignore), dumped
    texts = [file for file in files if not _flaw(file) and _has_text(file)]
    if not texts and files:
        reasons = (f"{file} {_flaw(file) or 'is not a text file'}." for file in files[:_MOST_NAMED])
        raise InputError(" ".join(reasons))
    opened = (as_text(file.open("rb")) for file in texts)
    return explain_logs(opened, ", ".join(map(str, named)), ignore), texts


def _flaw(file: Path) -> str:
    """Why a file cannot be read, whatever its kind."""
    head, _, _ = _samples(file)
    if len(head) < _GLANCE and not head.strip(b"\0 \t\r\n\xef\xbb\xbf\xff\xfe"):
        return "is empty"
    if head.startswith(_PACKED) and _TORCH_SAVE not in head:
        return "is compressed, so unpack it first"
    return ""


def _has_text(file: Path) -> bool:
    """A crash can leave binary data in one part of a log, so one readable part is enough."""
    return any(map(_is_text, _samples(file)))


def _samples(path: Path) -> list[bytes]:
    """Some bytes from the start, the middle and the end of a file."""
    last = max(path.stat().st_size - _GLANCE, 0)
    samples = []
    with path.open("rb") as file:
        for offset in (0, last // 2, last):
            file.seek(offset)
            samples.append(file.read(_GLANCE))
    return samples


def _is_text(sample: bytes) -> bool:
    """Text has line breaks and hardly any control characters. Of random bytes, 9 % are those."""
    has_lines = len(sample) < _GLANCE or b"\n" in sample or b"\r" in sample
    controls = len(sample) - len(sample.translate(None, _CONTROL_CHARACTERS))
    return has_lines and controls <= len(sample) / 50


def _unused(files: list[Path], named: list[Path], used: Collection[Path]) -> list[str]:
    """A note for each unused file that the user named, or that is numbered like a used one."""

    def form(file: Path) -> Path:
        return file.with_name(re.sub(r"\d+", "0", file.name))

    forms, counted = set(map(form, used)), set(used)
    left = [f for f in files if f not in counted and (f in named or form(f) in forms)]
    notes = [
        f"{file} was left out: it {_flaw(file) or 'is damaged, or is another kind of file'}."
        for file in left[:_MOST_NAMED]
    ]
    if len(left) > _MOST_NAMED:
        notes.append(f"{plural(len(left) - _MOST_NAMED, 'more file')} could not be used either.")
    return notes


def explain_logs(files: Iterable[IO[str]], name: str, ignore: Collection[str] = ()) -> Run:
    log = Log()
    for file in files:
        with file:
            log.read(file)
    status, findings = diagnose_log(log)
    if not findings:
        raise InputError(
            f"{name} holds nothing that ddplab recognises: no recording, saved run or Flight "
            "Recorder dump, and no watchdog line, traceback, exit code or known error."
        )
    trace = Trace(log.world_size)
    trace.is_recording = True
    return _without(Report(status, findings, [""] * len(trace.ranks), trace), ignore)


def _without(told: Report, ignore: Collection[str]) -> Run:
    told.findings = [finding for finding in told.findings if finding.kind not in ignore]
    return Run(told)


def as_text(file: io.BufferedReader) -> IO[str]:
    is_wide = file.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
    return io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", errors="replace")


def _files(path: Path) -> list[Path]:
    if not os.path.exists(path):
        hint = " For the text of a log, use text=." if "\n" in str(path) else ""
        raise FileNotFoundError(f"{str(path)[:200]} does not exist.{hint}")
    if not path.is_dir():
        if not path.is_file():  # It could be read only once.
            raise InputError(f"{path} is not an ordinary file. To read a pipe, give `-`.")
        return [path]
    return sorted(file for file in path.rglob("*") if file.is_file())


def _kind(path: Path, is_named: bool) -> str:
    """Guess from a file's two ends whether it is a "saved" run, a "dump" or a "log".

    A folder may hold unrelated JSON and pickles, so its files must show the keys that we expect. A
    file that the user named needs less, so that its reader can say what is wrong with it.
    """
    head, _, end = _samples(path)
    ends = (head + end).replace(b"\0", b"")  # for UTF-16
    is_pickle = head.startswith(b"\x80")
    is_json = ends.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith(b"{")
    if is_json and (b'"stopped_at"' in ends or (is_named and b'"format"' in ends[:40])):
        return "saved"
    has_keys = b"pg_config" in ends or b"collective_seq_id" in ends
    return "dump" if (is_pickle and is_named) or ((is_pickle or is_json) and has_keys) else "log"


def _recording(attempts: list[Attempt], ignore: Collection[str]) -> Run:
    told = report(read_recording(attempts[-1]), ignore=ignore)
    if len(attempts) > 1 and any(header.restart for header, _ in attempts[-1].values()):
        _, earlier = diagnose(read_recording(attempts[-2]), ignore)
        if earlier and all(earlier[0].message != finding.message for finding in told.findings):
            message = f"before the last restart, {earlier[0].message}"
            told.findings.append(replace(earlier[0], message=message))
    return Run(told)


def _dumps(files: list[Path], ignore: Collection[str]) -> Run:
    by_rank: dict[int, flight_recorder.Dump] = {}
    for file in files:
        dump, rank = (
            flight_recorder.parse(file.read_bytes(), str(file)),
            flight_recorder.rank_of(file),
        )
        if rank is None or rank in by_rank or rank > MOST_RANKS:
            raise InputError(
                f"Cannot tell whose dump {file} is. Name them rank_0, rank_1 and so on."
            )
        by_rank[rank] = dump
    return Run(report(flight_recorder.read(by_rank), ignore=ignore))
