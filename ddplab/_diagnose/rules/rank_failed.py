"""Ranks that raised, died or exited non-zero: which are causes, and which only fallout."""

import bisect
import math
import re
import signal

from msgspec.structs import replace

from ddplab._diagnose import messages, summary
from ddplab._diagnose.causes import Cause
from ddplab._diagnose.divergence import search
from ddplab._diagnose.evidence import Dated, Evidence, Text, with_parting
from ddplab._diagnose.mismatch import Split
from ddplab._diagnose.rank_state import is_fallout, raised_at_last_call, rank_state
from ddplab._diagnose.sites import Sites
from ddplab._logs.known_errors import UNREADABLE_FILE, UNUSED_PARAMETERS, cause_in_a_run
from ddplab._logs.known_errors.programs import WITHOUT_A_GPU
from ddplab._trace import words
from ddplab._trace.events import Call, Misplaced, Pretended
from ddplab._trace.findings import Finding
from ddplab._trace.trace import Rank, Trace

NAME, LESSON, IS_SILENT = "rank-failed", "09", False

_SIGNAL_FIXES = {
    "SIGKILL": "something outside the rank ended it, most often the system when memory runs out. "
    "Use a smaller batch, fewer workers or fewer ranks.",
    "SIGSEGV": "native code crashed. Look at the extension or the raw pointer used on that line.",
    "SIGABRT": "native code gave up. The end of the rank's output says why.",
}
_ONLY_IN_A_REHEARSAL = (
    "non-CPU accelerator",
    "from the 'CPU' backend",
    "capturable=True",
    r"_for_cpu\b",
)
_NEEDS_A_REAL_GPU = re.compile("|".join([*WITHOUT_A_GPU, *_ONLY_IN_A_REHEARSAL]))
_GLOO_WANTS_EVEN_PARTS = re.compile(r"ProcessGroupGloo::(allgather|alltoall): invalid tensor size")


def find(evidence: Evidence) -> Dated:
    trace = evidence.trace
    yield from evidence.findings(NAME, _raised_on_the_way)
    failures = _failures(trace, evidence.splits, evidence.causes)
    is_explained = failures or evidence.causes or any(s.all(Misplaced) for s in trace.ranks)
    if evidence.status == "failed" and not is_explained:
        failures = _vanished(trace) or _failures(trace, [], [], with_fallout=True)
    yield from failures


def _raised_on_the_way(trace: Trace, cause: Cause, call: Call) -> Text:
    error = call.handling
    assert error is not None
    return (
        f"{words.ranks(cause.calls)} raised {error.type}{words.at_line(error.stack)}, and called "
        f"{call.name} while handling it: {words.cut_short(str(error).splitlines()[0])}",
        "The other ranks are elsewhere, so that call finds no partner and hides the exception.",
        "fix this error first. Then keep collectives out of `finally` and `except` blocks.",
    )


def _failures(
    trace: Trace, splits: list[Split], causes: list[Cause], *, with_fallout: bool = False
) -> list[tuple[float, Finding]]:
    """A finding for each distinct failure that nothing earlier accounts for, with its time."""
    failed = {
        rank: state.failed_at
        for rank, state in enumerate(trace.ranks)
        if state.failed_at is not None
        and not state.all(Misplaced)
        and (with_fallout or not is_fallout(state))
        and not any(_is_caused_by(split, rank, state) for split in splits)
        and not any(_got_a_wrong_answer(trace, cause, rank) for cause in causes)
    }

    def likeness(rank: int) -> object:
        state = trace.ranks[rank]
        return words.failure(state), state.last_stack, summary.was_killed(state)

    alike = words.group_by(failed, likeness).values()
    dated = [(min(failed[rank] for rank in ranks), _finding(trace, ranks)) for ranks in alike]
    return sorted(dated, key=lambda pair: pair[0])


def _is_caused_by(split: Split, rank: int, state: Rank) -> bool:
    if rank not in split.calls or split.absent:
        return False
    if state.exit_code == -signal.SIGABRT:  # gloo's answer to a message that is too long
        return split.blocks
    return state.broken is not None and split.calls[rank] in state.broken.calls


def _got_a_wrong_answer(trace: Trace, cause: Cause, rank: int) -> bool:
    """The rank raised inside its last call's statement, and that call met an unrelated one."""
    last_call = len(trace.ranks[rank].ids) - 1
    if cause.divergence is None or cause.met.get(rank) != last_call:
        return False
    return raised_at_last_call(trace, rank)


def _finding(trace: Trace, ranks: list[int]) -> Finding:
    state = trace.ranks[ranks[0]]
    stack = state.last_stack
    what = words.failure(state)
    predicate = re.sub(r"^was\b", "were", what) if len(ranks) > 1 else what
    message = f"{words.ranks(ranks)} {predicate}{words.at_line(stack)}"
    said = state.error.message if state.error else ""
    if said and not (what.startswith("exited") and words.exit_status(said)):
        # The message is one rank's own; the others' may differ in a number.
        message += f": {words.cut_short(said.splitlines()[0])}"
    elif summary.was_killed(state):
        message += ", by an injected fault."
    else:
        message += "."

    others = len(ranks) < len(trace.ranks)
    why = "The other ranks cannot go on without it: their waits and errors only follow from this."
    sites = Sites(trace).place(ranks, stack, what.removeprefix("was ")).with_endings()
    fix = _missing_barrier(trace, ranks) or _fix(state, what)
    finding = Finding(NAME, message, fix, sites.rows(), why if others else "")
    if state.error and UNUSED_PARAMETERS in state.error.message:
        return _with_unused_branch(trace, finding, ranks)
    return finding


def _with_unused_branch(trace: Trace, finding: Finding, failed: list[int]) -> Finding:
    """DDP raises one step late. The ranks that used all parameters still wait in backward()."""
    for rank in range(len(trace.ranks)):
        index = rank_state(trace, rank).call
        if index is not None and (where := trace.locate(rank, index)):
            found = search.find(trace, *where, [rank, *failed])
            if found and found.clue:
                said = messages.clue(found.clue, trace.call(rank, index))
                finding = replace(finding, why=f"{finding.why}{said}")
                return with_parting(trace, finding, found.clue, [rank])
            break
    return finding


def _missing_barrier(trace: Trace, failed: list[int]) -> str:
    """A file is missing or cut short for some ranks, while another could still be writing it."""
    error, time = trace.ranks[failed[0]].error, trace.ranks[failed[0]].failed_at
    if not (error and time and UNREADABLE_FILE.search(str(error))):
        return ""
    # A rank that failed with the same error was reading the file too, so it is not the writer.
    others = (rank for rank, state in enumerate(trace.ranks) if str(state.error) != str(error))
    if busy := [rank for rank in others if _was_at_work(trace.ranks[rank], time)]:
        return (
            f"{words.ranks(busy)} had neither finished nor come to a call by then. If the file is "
            "written there, put `dist.barrier()` on every rank between the writing and the reading."
        )
    return ""


def _was_at_work(state: Rank, time: float) -> bool:
    last = bisect.bisect_right(state.began, time) - 1
    was_out_of_its_call = last < 0 or state.began[last] + state.ended[last] < time
    return was_out_of_its_call and (state.finished_at or math.inf) > time


def _fix(state: Rank, what: str) -> str:
    if summary.was_killed(state):
        return "take the fault out. A job that loses a rank has to start again from a checkpoint."
    if what.startswith("raised") and state.error:
        if state.all(Pretended) and _GLOO_WANTS_EVEN_PARTS.search(state.error.message):
            return (
                "gloo stands in for NCCL here, and wants a list of tensors of one size. If they "
                "are meant to differ, NCCL allows that, and this line cannot be rehearsed."
            )
        if state.all(Pretended) and _NEEDS_A_REAL_GPU.search(state.error.message):
            return (
                "this line needs a real GPU, so it may well be right. The pretend ones cannot do "
                "it: switch it off for the rehearsal."
            )
        if known := cause_in_a_run(state.error.message):
            return known.fix
        return "fix this error first. The rank's output has the whole traceback."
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
