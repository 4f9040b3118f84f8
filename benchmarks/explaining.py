"""`explain` on a large recording, beside merely decoding its files with the same decoder.

The recording is generated: a DDP job whose steps have a buffer broadcast, three gradient buckets
and a logged loss, and in which one rank ends in a gather of its own. Each size runs in a new
process, so that its peak memory is its own.
"""

import multiprocessing
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

import ddplab
from benchmarks.measure import heading, peak_extra_megabytes, row, seconds
from ddplab._trace import events as ev
from ddplab._trace.files import FORMAT

CALLS = 1000


def call(op: str, line: int, name: str = "", size: int = 1, *blocks: ev.Block) -> ev.Call:
    stack = (ev.Frame("train.py", line, "main", f"{op}(...)"),)
    return ev.Call(
        op, "world", name or op, stack, ((ev.Block("loop", 9), *blocks),), "float32", (size,)
    )


def events(rank: int, ranks: int) -> Iterator[ev.Event]:
    yield from (ev.Header(FORMAT, rank, ranks, "job", 0, 1.7e9), ev.Started(1.7e9))
    yield ev.Group("world", tuple(range(ranks)))
    gradients = [call("all_reduce", 11, "gradient all_reduce in backward()", n) for n in (7, 8, 9)]
    guard = ev.Block("branch", 13, is_lone=True)
    calls = [
        call("broadcast", 10),
        *gradients,
        call("all_reduce", 12),
        call("all_gather", 14, "", 1, guard),
    ]
    yield from (ev.Define(number, made) for number, made in enumerate(calls))
    for first in range(0, CALLS, 5):
        now = 1.7e9 + first / 7 + rank / 1e4
        yield from (ev.Begin(0, now, 0, True), ev.Done(now, 0))
        yield from (ev.Begin(bucket, now, 0, False) for bucket in (1, 2, 3))
        yield from (ev.Wait((first + 1, first + 2, first + 3), now, 0), ev.Done(now, 0))
        yield from (ev.Begin(4, now, 0, True), ev.Done(now, 0))
    yield ev.Begin(5 if rank == 77 else 0, now + 1, 0, True)


def measure(folder: Path) -> tuple[float, float, float, str]:
    decoder, reports = msgspec.json.Decoder(ev.Event), []

    def decode() -> None:
        for file in folder.iterdir():
            decoder.decode_lines(file.read_bytes())

    def explain() -> None:
        reports.append(str(ddplab.explain(folder)))

    peak = peak_extra_megabytes(explain)
    pairs = [(seconds(decode), seconds(explain)) for _ in range(3)]
    return *map(min, zip(*pairs, strict=True)), peak, reports[0]


if __name__ == "__main__":
    heading("Explaining")
    for ranks in (102, 1024):
        with tempfile.TemporaryDirectory() as folder:
            for rank in range(ranks):
                lines = msgspec.json.Encoder().encode_lines(events(rank, ranks))
                Path(folder, f"rank{rank}.jsonl").write_bytes(lines)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                decoding, explaining, peak, report = pool.apply(measure, [Path(folder)])
        assert report.startswith("Hung: rank 77 waits in all_gather"), report
        ratio, lines = explaining / decoding, report.count("\n") + 1
        row(f"{ranks} ranks × {CALLS} calls", f"{explaining:.2f} s against {decoding:.2f} s")
        row("  over decoding", f"{ratio:.1f}×", "5×", ratio <= 5)
        row("  peak extra memory", f"{peak:.0f} MB", "1 GB", peak < 1000)
        row("  lines of report and timeline", str(lines), "one screen", lines <= 24)
