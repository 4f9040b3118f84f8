"""The errors in a log: messages from the catalogue, and exceptions, each with who logged it.

Findings for a log's exceptions and known messages.
"""

import dataclasses
import re
from dataclasses import dataclass, field

from msgspec.structs import replace

from ddplab._diagnose.rules import known_error, rank_failed
from ddplab._logs import reading
from ddplab._logs.clue import Clue, Weight
from ddplab._logs.known_errors import KNOWN_ERRORS, KnownError
from ddplab._logs.known_errors.programs import MISMATCH
from ddplab._logs.known_errors.secondary import UNREADABLE_OBJECT, WATCHDOG
from ddplab._logs.reading import Position, Speaker, Window, wrappable
from ddplab._logs.tracebacks import Raised, Tracebacks
from ddplab._logs.watchdog import Standing
from ddplab._trace import words
from ddplab._trace.events import Stack
from ddplab._trace.findings import Finding, Site, Status

_PATTERNS = [
    (error, wrappable(pattern))
    for error in KNOWN_ERRORS
    for pattern in error.patterns
    if "logs" in error.holds_in
]
_OBJECT_CALL = re.compile(r"_tensor_to_object|\w+_object(?:_list)?|_verify_param_shape\w+")
_NONSENSE = re.compile(r"^EOFError|^Unpickling|^UnicodeDecode|overflow|negative dimension")
_PROGRESS = re.compile(r"[Ll]oss\W{1,4}\d|\d ?(?:it/s|s/it)")
_ENOUGH_PROGRESS, _MOST_EXCEPTIONS, _CONTEXT = 5, 200, 1500


@dataclass
class Logged:
    """One error, however many ranks logged it."""

    known: KnownError | None
    raised: Raised | None  # the first exception that carried it
    said: str
    context: str  # the text from there on
    position: Position  # where it was first logged
    last: Position
    speakers: dict[Speaker, Stack] = field(default_factory=dict)
    is_fatal: bool = False
    is_warning: bool = True  # It was only a warning each time that it was logged.
    progress: int = 0  # lines of training output since it was last logged

    @property
    def ranks(self) -> set[int]:
        return {speaker.rank for speaker in self.speakers if speaker.rank is not None}

    @property
    def was_survived(self) -> bool:
        """Whether training output follows. That is no proof, as buffered output can come late."""
        return not self.is_fatal and self.progress >= _ENOUGH_PROGRESS


class Errors:
    def __init__(self) -> None:
        self._tracebacks = Tracebacks()
        self._logged: dict[object, Logged] = {}

    @property
    def logged(self) -> list[Logged]:
        return sorted(self._logged.values(), key=lambda logged: logged.position)

    def read(self, window: Window) -> None:
        for known, pattern in _PATTERNS:
            for found in window.find(pattern):
                self._add_message(known, window, found)
        every = self._tracebacks.read(window)
        replaced = {id(raised.replaces) for raised in every}
        for raised in every:
            if id(raised) not in replaced and not _is_launchers(raised):
                self._add_exception(_most_telling(raised))
        self._count_progress(window)

    def _add_message(self, known: KnownError, window: Window, found: re.Match[str]) -> None:
        prefix, position = window.before(found.start()), window.position(found.start())
        if prefix.endswith(('"', "'", "except ", "raise ")):  # a line of source
            return
        context = window.text[found.start() : found.start() + _CONTEXT]
        logged = self._logged.setdefault(
            known, Logged(known, None, found[0], context, position, position)
        )
        logged.position = min(logged.position, position)
        logged.last, logged.progress = max(logged.last, position), 0
        # torchrun logs the signal that ends it as a warning.
        logged.is_warning &= window.is_warning(found.start()) and "death signal" not in found[0]
        logged.speakers.setdefault(window.speaker(found.start()), ())

    def _add_exception(self, raised: Raised) -> None:
        known, stack = find_known_error(raised), reading.telling(raised.frames)
        key = known or (raised.type, re.sub(r"\d+", "", raised.message)[:40])
        if not known and key not in self._logged and len(self._logged) >= _MOST_EXCEPTIONS:
            del self._logged[next(k for k, v in reversed(self._logged.items()) if not v.known)]
        said = f"{raised.name}: {raised.message}"
        logged = self._logged.setdefault(
            key, Logged(known, raised, said, said, raised.position, raised.position)
        )
        if not logged.raised or (raised.has_traceback and not logged.raised.has_traceback):
            logged.raised = raised
        if logged.last <= raised.position:
            logged.last, logged.progress = raised.position, 0
        logged.is_fatal |= raised.is_fatal
        logged.is_warning &= raised.is_warning
        logged.speakers[raised.speaker] = logged.speakers.get(raised.speaker) or stack

    def _count_progress(self, window: Window) -> None:
        open_ = [e for e in self._logged.values() if not (e.is_fatal or e.was_survived)]
        lines = [window.position(m.start()) for m in window.find(_PROGRESS)] if open_ else []
        for logged in open_:
            logged.progress += sum(line.follows(logged.last) for line in lines[-_ENOUGH_PROGRESS:])


def find_known_error(raised: Raised) -> KnownError | None:
    text = f"{raised.type}: {raised.message}" if raised.message else raised.type
    for known, pattern in _PATTERNS:
        if pattern.search(text):
            return known
    inner = raised.frames[0] if raised.frames else None
    in_a_collective = (
        inner and reading.owner(inner) == "torch" and _OBJECT_CALL.match(inner.function)
    )
    if in_a_collective and _NONSENSE.search(f"{raised.name}: {raised.message}"):
        return UNREADABLE_OBJECT
    return None


def _most_telling(last: Raised) -> Raised:
    """Of a chain of exceptions, the one to report."""
    first = last.while_handling
    if first is None:
        return last
    known_first, known_last = find_known_error(first), find_known_error(last)
    # A barrier in a `finally` block times out, and hides the error that led there.
    is_hidden = known_last and known_last.role in ("timeout", "peer-gone") and not last.is_direct
    if (known_last and known_last.role == "cause") or not (known_first or is_hidden):
        return last
    frames = first.frames if reading.telling(first.frames) else first.frames + last.frames
    return dataclasses.replace(first, frames=frames, is_fatal=last.is_fatal)


def _is_launchers(raised: Raised) -> bool:
    """A launcher's complaint about its child's exit code."""
    launchers = [frame for frame in raised.frames if frame.file.endswith("launch.py")]
    is_python = not raised.frames and "python" in raised.message
    return raised.name == "CalledProcessError" and bool(launchers or is_python)


_WEIGHTS = {
    "cause": Weight.CAUSE,
    "vague": Weight.VAGUE,
    "timeout": Weight.TIMEOUT,
    "nonsense": Weight.AFTERMATH,
    "peer-gone": Weight.LOST,
    "stopped": Weight.LOST,
    "hint": Weight.HINT,
}
_LOST_PIPE = ("BrokenPipeError", "ConnectionResetError", "ConnectionRefusedError", "EOFError")
_BACKENDS = re.compile(r"Dist(?:Backend|Network|Store)Error")
_LAST_ERROR = re.compile(r"^(.*?)Last error:(.*)\n?(.*)", re.MULTILINE)
_ANOTHER_RECORD = re.compile(
    r"Traceback|Exception raised|terminate called|\[rank|\[?[EW]\d* |File "
)
_FINGERPRINT = re.compile(
    r"Rank(\d+)isrunning(?:inconsistent)?collective:(?:CollectiveFingerPrint\()?"
    r"(?:SequenceNumber=(\d+),?)?(?:OpType=)?([A-Z_]+)"
    r"(?:,TensorShape=\[([\d,]*)\](?:,TensorDtypes=(\w+))?)?"
)


def clues(every: list[Logged], standings: dict[int, Standing]) -> list[Clue]:
    return [
        _clue(logged, _weight(logged, every, standings))
        for logged in every
        if not _is_said_better(logged, every) and not (standings and logged.known is WATCHDOG)
    ]


def _is_said_better(logged: Logged, every: list[Logged]) -> bool:
    """One failure prints several messages. The catalogue has the most specific first."""
    known = logged.known
    if known is None or known.role == "cause" or known not in KNOWN_ERRORS:
        return False
    earlier = KNOWN_ERRORS[: KNOWN_ERRORS.index(known)]
    roles = ("cause", "vague") if known.role == "vague" else (known.role,)
    return any(
        other.known in earlier
        and other.known.role in roles
        and (logged.ranks <= other.ranks or not other.ranks)
        and not (other.was_survived or other.is_warning)
        for other in every
        if other.known
    )


def _clue(logged: Logged, weight: Weight) -> Clue:
    status: Status = "timeout" if weight == Weight.TIMEOUT else "failed"
    if logged.known:
        finding = _known(logged, logged.known)
    else:
        assert logged.raised
        finding = _exception(logged, logged.raised, weight)
    if logged.was_survived or logged.is_warning:
        doubt = "Training output follows it" if logged.was_survived else "It is only a warning"
        why = f"{doubt}, so the job may have survived it. {finding.why}".strip()
        status, finding = "unknown", replace(finding, why=why)
    is_stop = logged.known is not None and logged.known.role == "stopped"
    return Clue(weight, logged.position, finding, status, frozenset(logged.ranks), is_stop=is_stop)


def _weight(logged: Logged, every: list[Logged], standings: dict[int, Standing]) -> Weight:
    weight = _own_weight(logged)
    if logged.was_survived or logged.is_warning:
        return Weight.SURVIVED if weight <= Weight.VAGUE else Weight.HINT
    if weight > Weight.VAGUE:
        return weight
    timeouts = {r: s.failed_at for r, s in standings.items() if s.op and s.failed_at}
    timed_out = {rank for rank, position in timeouts.items() if logged.position.follows(position)}
    # An error that names no rank is assumed to come from a rank that had timed out.
    if timed_out and logged.ranks <= timed_out:
        return Weight.AFTERMATH
    if logged.known:
        return weight
    if any(_leads_to(other, logged) for other in every):
        return Weight.LOST
    # A program may print a traceback and go on. One with torch's prefix has ended its rank.
    if not logged.is_fatal and any(map(_has_ended_a_rank, every)):
        return Weight.VAGUE
    return weight


def _has_ended_a_rank(logged: Logged) -> bool:
    return _own_weight(logged) == Weight.CAUSE and logged.is_fatal and bool(logged.ranks)


def _own_weight(logged: Logged) -> Weight:
    """By what the error is, whatever else the log holds."""
    if logged.known:
        return _WEIGHTS[logged.known.role]
    raised = logged.raised
    assert raised
    if _BACKENDS.search(raised.type) or "gloo/transport" in raised.message:
        return Weight.VAGUE
    is_in_a_pipe = raised.frames and "multiprocessing" in raised.frames[0].file
    is_bare = not (raised.has_traceback or raised.is_fatal)
    if (is_in_a_pipe and raised.name in _LOST_PIPE) or is_bare or raised.in_thread:
        return Weight.LOST
    return Weight.CAUSE


def _leads_to(earlier: Logged, later: Logged) -> bool:
    """Frameworks answer a timeout or an interrupt with exceptions of their own."""
    is_ending = earlier.known and earlier.known.role in ("vague", "timeout", "stopped")
    is_sure = not (earlier.was_survived or earlier.is_warning)
    is_same_rank = later.ranks <= earlier.ranks
    return bool(is_ending and is_sure and is_same_rank and later.position.follows(earlier.position))


def _known(logged: Logged, known: KnownError) -> Finding:
    said = " ".join(logged.said.split()).removeprefix("Error: ").removeprefix("api.")
    message = f'the log says "{words.cut_short(said)}"'
    if who := _who(logged):
        message += f" on {who}"
    message += _at(logged)
    if known is MISMATCH and (calls := _calls(logged.context)):
        message = f"the ranks' calls differ{_at(logged)}: {', but '.join(calls)}"
    elif known.role != "cause" and "nccl" in said.lower() + logged.context[:200].lower():
        last = _last_error(logged.context)
        message += f'. NCCL\'s last error was "{last}"' if last else ""
    lesson = known.lesson and f"See lesson {known.lesson}."
    fix = " ".join(filter(None, [known.fix, known.from_a_log, lesson]))
    return Finding(known_error.NAME, f"{message}.", fix, _sites(logged, "logged it"), known.why)


def _last_error(context: str) -> str:
    """NCCL's own words follow "Last error:", on a line with the same prefix. They may be none."""
    found = _LAST_ERROR.search(context)
    if not found:
        return ""
    prefix, same_line, next_line = found.groups()
    is_continued = re.sub(r"\d", "0", next_line).startswith(re.sub(r"\d", "0", prefix))
    text = same_line.strip() or (next_line[len(prefix) :] if is_continued else "")
    return _ANOTHER_RECORD.split(re.sub(r"^\[rank\d+\]:", "", text))[0].strip()[:200]


def _calls(mismatch: str) -> list[str]:
    """The one or two calls that TORCH_DISTRIBUTED_DEBUG's message describes."""
    first = mismatch.split("Detected mismatch")[1]
    calls: list[str] = []
    for rank, number, op, shape, dtype in _FINGERPRINT.findall("".join(first.split()))[:2]:
        # If two fingerprints differ in length, torch prints that length as the peer's operation.
        if calls and number == "0" and not dtype:
            return [*calls, f"rank {rank} is in another call"]
        call = f"rank {rank} is in {words.operation(op)}"
        call += f" of {dtype}[{shape.replace(',', ', ')}]" if shape or dtype else ""
        calls.append(f"{call} (call {number})" if number else call)
    return calls


def _exception(logged: Logged, raised: Raised, weight: Weight) -> Finding:
    message = f"{_who(logged) or 'a process'} raised {raised.name}{_at(logged)}"
    message += f": {words.cut_short(raised.message)}" if raised.message else "."

    why = []
    if first := raised.while_handling:
        why.append(f"It came while handling {first.name}: {first.message[:200].rstrip('.')}.")
    fix = "fix this error first."
    if weight == Weight.CAUSE:
        why.append("A rank that raises leaves its collectives, so its peers may time out or fail.")
    elif weight == Weight.LOST:
        why.append("The text does not show that it was the first error, or that it ended the job.")
        fix = "give ddplab the whole log of all nodes, to see whether an error came before it."
    sites = _sites(logged, f"raised {raised.name}")
    return Finding(rank_failed.NAME, message, fix, sites, " ".join(why))


def _who(logged: Logged) -> str:
    if logged.ranks:
        return words.ranks(logged.ranks)
    labels = {speaker.label for speaker in logged.speakers} - {""}
    return f'the process marked "{labels.pop()}"' if len(labels) == 1 else ""


def _stacks(logged: Logged) -> dict[Stack, list[int]]:
    found: dict[Stack, list[int]] = {}
    for speaker, stack in logged.speakers.items():
        if speaker.rank is not None:
            found.setdefault(stack, []).append(speaker.rank)
        elif stack:
            found.setdefault(stack, [])
    # torchrun's summary repeats a rank's traceback, without its prefix or its outer frames.
    lines = {stack[:1] for stack, ranks in found.items() if ranks}
    return {stack: ranks for stack, ranks in found.items() if ranks or stack[:1] not in lines}


def _at(logged: Logged) -> str:
    places = {words.place(stack[0], with_file=True) for stack in _stacks(logged) if stack}
    return f" ({places.pop()})" if len(places) == 1 else ""


def _sites(logged: Logged, what: str) -> list[Site]:
    return [
        Site(sorted(ranks), None, list(stack), what) for stack, ranks in _stacks(logged).items()
    ]
