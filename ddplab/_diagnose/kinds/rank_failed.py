"""Ranks that raised, died or exited non-zero: which are causes, and which only fallout."""

import signal

from ddplab._diagnose.causes import Cause
from ddplab._diagnose.evidence import Dated, Evidence, Text
from ddplab._diagnose.sites import Sites
from ddplab._diagnose.splits import Split
from ddplab._trace import words
from ddplab._trace.events import Call
from ddplab._trace.findings import Finding
from ddplab._trace.known_errors import cause_in_a_run
from ddplab._trace.standing import is_fallout
from ddplab._trace.trace import Rank, Trace

NAME, LESSON, IS_SILENT = "rank-failed", "09", False

_SIGNAL_FIXES = {
    "SIGKILL": "something outside the rank ended it, most often the system when memory runs out. "
    "Use a smaller batch, fewer workers or fewer ranks.",
    "SIGSEGV": "native code crashed. Look at the extension or the raw pointer used on that line.",
    "SIGABRT": "native code gave up. The end of the rank's output says why.",
}


def find(evidence: Evidence) -> Dated:
    trace = evidence.trace
    yield from evidence.findings(NAME, _raised_on_the_way)
    failures = _failures(trace, evidence.splits)
    if evidence.status == "failed" and not failures and not evidence.causes:
        failures = _vanished(trace) or _failures(trace, [], with_fallout=True)
    yield from failures


def _raised_on_the_way(trace: Trace, cause: Cause, call: Call) -> Text:
    error = call.handling
    assert error is not None
    return (
        f"{words.ranks(cause.calls)} raised {error.type}{words.at_line(error.stack)}, and called "
        f"{call.name} while handling it: {str(error).splitlines()[0][:300]}",
        "The other ranks are elsewhere, so that call finds no partner and hides the exception.",
        "mend this error first. Then keep collectives out of `finally` and `except` blocks.",
    )


def _failures(
    trace: Trace, splits: list[Split], *, with_fallout: bool = False
) -> list[tuple[float, Finding]]:
    """A finding for each distinct failure that no split accounts for, with its time."""
    failed = {
        rank: state.failed_at
        for rank, state in enumerate(trace.ranks)
        if state.failed_at is not None
        and (with_fallout or not is_fallout(state))
        and not any(_is_caused_by(split, rank, state) for split in splits)
    }

    def likeness(rank: int) -> object:
        state = trace.ranks[rank]
        return words.failure(state), state.error.stack if state.error else state.stood

    alike = words.group_by(failed, likeness).values()
    dated = [(min(failed[rank] for rank in ranks), _finding(trace, ranks)) for ranks in alike]
    return sorted(dated, key=lambda pair: pair[0])


def _is_caused_by(split: Split, rank: int, state: Rank) -> bool:
    if rank not in split.calls or split.absent:
        return False
    if state.exit_code == -signal.SIGABRT:  # gloo's answer to a message that is too long
        return split.blocks
    return state.broken is not None and split.calls[rank] in state.broken.calls


def _finding(trace: Trace, ranks: list[int]) -> Finding:
    state = trace.ranks[ranks[0]]
    stack = state.error.stack if state.error else state.stood
    what = words.failure(state)
    message = f"{words.ranks(ranks)} {what.replace('was', 'were', len(ranks) > 1)}"
    message += words.at_line(stack)
    if state.error and state.error.message and state.error.type != "SystemExit":
        # The message is one rank's own; the others' may differ in a number.
        message += f": {state.error.message.splitlines()[0][:300]}"
    else:
        message += "."

    others = len(ranks) < len(trace.ranks)
    why = "The other ranks cannot go on without it: their waits and errors only follow from this."
    sites = Sites(trace).place(ranks, stack, what.removeprefix("was ")).with_endings()
    return Finding(NAME, message, _fix(state, what), sites.rows(), why if others else "")


def _fix(state: Rank, what: str) -> str:
    if what.startswith("raised") and state.error:
        if known := cause_in_a_run(state.error.message):
            return known.fix
        return "mend this error first. The rank's output has the whole traceback."
    return _SIGNAL_FIXES.get(what.split()[-1], "find out why it stopped. Its output may say.")


def _vanished(trace: Trace) -> list[tuple[float, Finding]]:
    """Some ranks lost their connection to others, which wrote nothing of why they went."""
    gone = [rank for rank, state in enumerate(trace.ranks) if not state.is_over and not state.error]
    gone = [rank for rank in gone if not trace.ranks[rank].waits] or gone
    if not (trace.is_recording and gone and any(map(is_fallout, trace.ranks))):
        return []
    finding = Finding(
        NAME,
        f"{words.ranks(gone)} stopped without an ending, and others lost their connection.",
        "look for a kill or a crash on that node: the scheduler's log, `dmesg` for lack of memory.",
        Sites(trace).with_endings().rows(),
        "A process that is killed, or crashes in native code, cannot write its last line.",
    )
    return [(trace.stopped_at, finding)]
