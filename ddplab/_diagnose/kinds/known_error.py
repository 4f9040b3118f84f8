"""What a log can tell, and what it cannot."""

from collections import Counter

from ddplab._diagnose.evidence import Dated, Evidence
from ddplab._trace.findings import Finding, Site, Status
from ddplab._trace.known_errors import KNOWN_ERRORS, KnownError
from ddplab._trace.logs import Log, Standing
from ddplab._trace.words import group_by, listing, plural, ranks, ranks_do

NAME, LESSON, IS_SILENT = "known-error", "10", False

_CANNOT_TELL = (
    "The log cannot tell which line made a call: NCCL calls return once queued, so a traceback "
    "shows a later one. A rank without a watchdog line may be slow, dead, finished, or only "
    "ended before its own watchdog spoke, and higher ranks may exist that the log never names."
)
_RECORD = "For the line, run the job under `ddplab record`. See lesson 10."
_ANY_SIZE = ("all_to_all", "gather", "scatter", "send", "recv", "coalesced")


def find(evidence: Evidence) -> Dated:
    """A trace has no findings of this kind. A log, which has no trace, goes to `diagnose_log`."""
    yield from ()


def diagnose_log(log: Log) -> tuple[Status, list[Finding]]:
    errors = [error for error in KNOWN_ERRORS if error in log.errors]
    findings = [_known(error, *log.errors[error]) for error in errors]
    causes = [error for error in errors if error.role == "cause"]
    if log.standings:
        findings.insert(len(causes), _watchdog(log.standings, log.world_size))
    timed_out = log.standings or any(error.role == "timeout" for error in errors)
    return "timeout" if timed_out and not causes else "failed", findings


def _known(error: KnownError, said: str, members: set[int]) -> Finding:
    sites = [Site(sorted(members), None, [], "logged it")] if members else []
    fix = f"{error.fix} See lesson {error.lesson}."
    return Finding(NAME, f'the log says "{said[:200]}".', fix, sites, error.why)


def _watchdog(standings: dict[int, Standing], world_size: int) -> Finding:
    waiting = {rank: standing for rank, standing in standings.items() if standing.op}
    groups = {standing.group for standing in waiting.values()} - {""}
    silent = [rank for rank in range(world_size) if rank not in standings]
    if len(groups) > 1:
        said = [f"ranks time out in {len(groups)} groups, whose numbers cannot be compared"]
        fix = "check that all ranks use their groups in one order."
    else:
        said, fix = _within_a_group(standings, waiting)
    if silent:
        said.append(f"{ranks_do(silent, 'have')} no watchdog line")
        fix += f" Read the last output of {ranks(silent)}."

    rows = group_by(standings, lambda rank: _row(standings[rank], len(groups) > 1))
    sites = [
        Site(members, op or None, [], what, detail) for (op, what, detail), members in rows.items()
    ]
    sites.sort(key=lambda site: len(site.ranks))  # the odd ones first
    if silent:
        sites.insert(0, Site(silent, None, [], "no watchdog line"))
    return Finding(NAME, "; ".join(said) + ".", f"{fix} {_RECORD}", sites, _CANNOT_TELL)


def _within_a_group(
    standings: dict[int, Standing], waiting: dict[int, Standing]
) -> tuple[list[str], str]:
    if not waiting:
        said = [f"{ranks(standings)} heard of a timeout on a rank whose own line is not here"]
        return said, "collect the logs of all nodes."

    def call(rank: int) -> tuple[int | None, str, int | None]:
        op, size = waiting[rank].op, waiting[rank].size
        return waiting[rank].number, op, None if op in _ANY_SIZE else size

    usual = number, op, _ = Counter(map(call, waiting)).most_common(1)[0][0]
    by_call = group_by(waiting, call)
    where = f"{op}, call {number}" if number else op
    said = [f"{ranks(by_call.pop(usual))} timed out in {where}"]
    fix = "look for a rank that is slow or gone. If all wait in one call, suspect the network."
    for (theirs, other, size), members in list(by_call.items())[:3]:
        if theirs is not None and number is not None and theirs != number:
            where = "behind" if theirs < number else "ahead"
            said.append(f"{ranks_do(members, 'are')} {where}, in {other}, call {theirs}")
            fix = "look for a rank that skipped a step, or one whose data ran out first."
        elif other != op:
            said.append(f"{ranks_do(members, 'are')} in another call, {other}")
            fix = "look for a collective under an `if`, or in a loop of uneven length."
        else:
            said.append(f"{ranks_do(members, 'have')} another size, {size} elements")
            fix = "look for a short last batch, or for two different calls that met."

    group = next((standing.group for standing in waiting.values() if standing.group), "")
    behind = [
        rank
        for rank, s in standings.items()
        if not s.op and s.group == (group or s.group) and (s.enqueued or 0) < (number or 0)
    ]
    if behind:
        said.append(f"{ranks_do(behind, 'are')} behind, and never made that call")
        fix = (
            f"see what kept {ranks(behind)}: slow work, a stuck loader, or a loop that ended early."
        )
    return said, fix


def _row(standing: Standing, with_group: bool) -> tuple[str, str, str]:
    parts = [
        f"group {standing.group}" if with_group and standing.group else "",
        "" if standing.number is None else f"call {standing.number}",
        "" if standing.size is None else plural(standing.size, "element"),
    ]
    if standing.enqueued is not None:
        parts.append(listing([f"queued {standing.enqueued}", f"completed {standing.completed}"]))
    what = f"timed out in {standing.op}" if standing.op else "did not time out"
    return standing.op, what, ", ".join(filter(None, parts))
