"""The sentences that say where the ranks parted. They state only what the lines show.

How to bring ranks back into step. That depends on who made the call, and on what skipped it.

For example, the user cannot move FSDP's all_gather out of a loop, and advice to use `join()` or
`model.module` applies only to DDP.
"""

from typing import Literal

from ddplab._diagnose.causes import Cause
from ddplab._diagnose.control_flow import is_in_a_loop, is_under
from ddplab._diagnose.divergence.paths import Visit
from ddplab._diagnose.divergence.search import Divergence, Parting, loops_around, training_step
from ddplab._trace import words
from ddplab._trace.events import Block, Call, Frame
from ddplab._trace.trace import Trace
from ddplab._trace.words import ranks

GUESS = "The trace does not show where the ranks parted, so which call is to blame is a guess."


def divergence(trace: Trace, found: Divergence) -> str:
    call = trace.call(*min(found.made.items()))
    makers, others, parting = list(found.made), list(found.instead), found.cause
    if parting is None:
        return (
            f"{_when(trace, found.where)}{ranks(makers)} made the {call.name}"
            f"{words.at_line(call.stack)}, and {ranks(others)} did not.{clue(found.clue, call)}"
        )

    visit, takers = parting.visit, parting.takers
    when, line, what = _when(trace, visit), line_of(visit, call), deed(call, visit)
    rest = [rank for rank in parting.visits if rank not in takers]
    is_unanswered = call.is_p2p and all(index is None for index in found.instead.values())
    if is_unanswered and parting.how == "branch" and takers == makers:
        return (
            f"{when}{ranks(takers)} took the branch on {line} and called {what}, "
            f"and {ranks(others)} made no {words.partner(call)} to match."
        )
    if parting.how == "exception":
        raised = f"{ranks(takers)} raised an exception on {line}"
        return f"{when}{raised}, and so skipped {what}. {_did_not(rest)}"
    if parting.how == "loop" and takers:
        return _loop(trace, parting, line, f" and called {what}" if makers == takers else "")
    if takers == makers:
        return (
            f"{when}{ranks(takers)} took the branch on {line} and called {what}. {_did_not(rest)}"
        )
    if takers and set(takers) <= set(others):
        return (
            f"{when}{ranks(takers)} took the branch on {line} and skipped {what}. {_did_not(rest)}"
        )
    return f"{when}the ranks parted on {line}: {ranks(makers)} called {what}. {_did_not(others)}"


def clue(parting: Parting | None, call: Call) -> str:
    """A sentence to append. It blames nothing, since no call is known to depend on that branch."""
    if parting is None:
        return ""
    line = line_of(parting.visit, call)
    if parting.takers:
        return f" Before that, only {ranks(parting.takers)} took the branch on {line}."
    return f" Before that, the ranks went different ways on {line}."


def line_of(visit: Visit, call: Call) -> str:
    """With its file, if that is not the file of the call."""
    frame = Frame(visit.code.file, visit.statement.line, visit.code.function)
    if call.stack and call.stack[0].file != frame.file:
        return f"line {frame.line} of {words.file_of(frame)}"
    return f"line {frame.line}"


def callee(call: Call, visit: Visit) -> str:
    """The user's function through which the visit's frame makes the call, or ""."""
    names = [(frame.file, frame.function) for frame in call.stack]
    place = visit.code.file, visit.code.function
    inner = call.stack[: names.index(place)] if place in names else ()
    return next((f"{f.function}()" for f in reversed(inner) if "<" not in f.function), "")


def subject(call: Call) -> str:
    """What the user's line calls."""
    if call.is_in_backward:
        return "backward()"
    if call.origin == "ddp-forward":
        return "the model's forward()"
    if call.origin == "ddp-constructor":
        return "DDP()"
    if call.origin == "fsdp" and call.in_layer:
        return "a sharded layer"
    return f"{call.via}()" if call.origin == "library" and call.via else call.name


def deed(call: Call, visit: Visit) -> str:
    function = callee(call, visit)
    return f"{function}, which calls {subject(call)}" if function else subject(call)


def _loop(trace: Trace, parting: Parting, line: str, and_called: str) -> str:
    visit, takers = parting.visit, parting.takers
    rest = ranks(rank for rank in parting.visits if rank not in takers).capitalize()
    done = int(visit.position[-2])
    when = _when(trace, visit, without_last=True)
    if visit.totals[-1] is None:  # in a generator
        return f"{ranks(takers)} went on in the loop on {line}{and_called}. {rest} left it."
    if not done:
        return f"{when}{ranks(takers)} entered the loop on {line}{and_called}. {rest} did not."
    return (
        f"{when}{ranks(takers)} began pass {done + 1:,} of the loop on {line}{and_called}. "
        f"{rest} left it after {done:,}."
    )


def _when(trace: Trace, visit: Visit, without_last: bool = False) -> str:
    loops = list(loops_around(visit).items())
    step = training_step(trace, visit)
    if without_last:  # The sentence itself counts the passes of that loop.
        step = None if step == loops.pop()[1] else step
    if step:
        return f"at step {step:,}, "
    if loops and loops[-1][1]:
        (_, line), number = loops[-1]
        return f"in pass {number:,} of the loop on line {line}, "
    return ""


def _did_not(members: list[int]) -> str:
    return f"{ranks(members).capitalize()} did not."


# "guard": `if rank == 0`. "skip": a branch that differs now and then. "unknown": a skip or a loop.
Shape = Literal["guard", "skip", "loop", "unknown"]
_AGREE = "let all ranks decide alike: all_reduce the flag before the branch"
_EVEN = "give every rank the same number of passes through the loop"
EVERY_GROUP = "create every group on every rank, in the same order, and keep the one you need."


def for_control_flow(trace: Trace, cause: Cause, call: Call) -> str:
    parting = cause.divergence and cause.divergence.cause
    if call.creates_group:
        return EVERY_GROUP
    if call.is_p2p:
        return _for_messages(call, is_uneven=cause.kind == "uneven-steps")
    if cause.divergence and not parting:
        return _for_a_library(call)
    if parting and parting.how == "exception":
        return (
            "catch the exception before any rank makes that call, all_reduce a flag for it, and "
            "skip on all ranks or on none."
        )

    shape = _shape(cause, call)
    is_in_the_model = call.in_layer and not parting
    if parting:
        is_in_the_model = parting.visit.is_in_forward
        if parting.how == "loop":  # It is no use to move one call out if another must stay.
            loop = parting.visit.code.file, Block("loop", parting.visit.statement.line)
            inside = [other for other in trace.calls if _is_in(other, *loop)]
            own = [other for other in inside if other.origin == "user" and not _is_bound(other)]
            if own and any(other.origin == "join" for other in trace.calls):
                return (
                    f"`join()` answers only DDP's calls. Take the {subject(own[0])}"
                    f"{words.at_line(own[0].stack)} out of the loop, and make it after the block."
                )
            call = next(filter(_is_bound, inside), call)
    if is_in_the_model:
        return (
            "this layer communicates, so run it on every rank equally often, with an empty input "
            "if need be. `ddplab.patterns.run_even_if_empty` does that."
        )
    if _is_bound(call) and parting and parting.visit.statement.is_while:
        return (
            "let all ranks decide alike whether to make another pass: all_reduce the loop's "
            "condition. `ddplab.patterns.any_rank` does that."
        )
    if _is_bound(call):
        return _for_a_model(trace, call, shape)
    what = (parting and callee(call, parting.visit)) or subject(call)
    if shape == "guard" and parting and cause.calls.keys().isdisjoint(parting.takers):
        # The call is not in the body of an `if`: the others returned early, say.
        line = parting.visit.statement.line
        return f"call {what} on every rank, whichever way it goes on line {line}."
    return _for_a_call(call, what, shape)


def _shape(cause: Cause, call: Call) -> Shape:
    parting = cause.divergence and cause.divergence.cause
    if parting and parting.how != "inline":
        if parting.how == "loop":
            return "loop"
        return "skip" if cause.kind == "uneven-steps" else "guard"
    if is_under("loop", call) and not is_under("branch", call):
        return "loop" if parting or cause.kind == "only-some-ranks" else "unknown"
    return "unknown" if cause.kind == "uneven-steps" else "guard"


def _is_bound(call: Call) -> bool:
    """It belongs to a step of the model, and cannot be moved."""
    is_the_models = call.origin in ("ddp-forward", "join", "fsdp", "pipeline")
    return is_the_models or call.is_in_backward or call.in_layer


def _is_in(call: Call, file: str, block: Block) -> bool:
    return any(f.file == file and block in b for f, b in zip(call.stack, call.blocks, strict=True))


def _for_a_model(trace: Trace, call: Call, shape: Shape) -> str:
    has_ddp = any(other.origin == "ddp-constructor" for other in trace.calls)
    is_ddps = has_ddp and call.origin in ("ddp-forward", "gradients")
    if shape == "guard" and is_ddps and call.is_in_backward:
        return (
            "call backward() on every rank, or run both forward and backward in `model.no_sync()`."
        )
    if shape == "guard" and is_ddps:
        return "to run the model on some ranks only, call `model.module(...)`, which is local."
    if shape == "guard":
        return "this model communicates, so run it on every rank. Only use its result on some."
    if shape == "skip":
        return f"{_AGREE}, so that all skip or stop together. `ddplab.patterns.any_rank` does that."

    fix = "give every rank the same number of batches"
    if shape == "unknown":
        fix += ", and skip or stop only together: all_reduce the flag that decides"
    if not is_ddps or not is_in_a_loop(call):
        return f"{fix}."  # Under Lightning, say, the loop is not the user's.
    return (
        f"{fix}. If DDP makes the loop's only collectives, `with model.join():` allows uneven "
        "ones. To evaluate, call `model.module(...)`, or run backward() in `model.no_sync()`."
    )


def _for_a_call(call: Call, what: str, shape: Shape) -> str:
    if shape == "guard" and what == "barrier":
        return "call barrier on every rank, outside the `if`."
    if shape == "guard":
        return f"call {what} on every rank, and keep only the use of its result under the `if`."
    if shape == "skip":
        return f"{_AGREE}. Or call {what} on every rank, with nothing to add if need be."
    if not is_in_a_loop(call):
        return f"see to it that every rank gets to {what} equally often: give each as many batches."
    fix = f"take the call out of the loop and make it once, after it. If it must stay, {_EVEN}"
    return f"{fix}, and skip or stop only together." if shape == "unknown" else f"{fix}."


def _for_a_library(call: Call) -> str:
    """All ranks came to the same line, and the library behind it made the call on only some."""
    if call.is_in_backward:
        return (
            "give every rank a loss that depends on the same parameters, and run backward() on "
            "all. For a batch with nothing to learn from, use `output.sum() * 0`."
        )
    return (
        f"{subject(call)} decides from each rank's own data or state what to send. Give "
        "all ranks the same number of batches or items, and take the same branches on all."
    )


def _for_messages(call: Call, is_uneven: bool) -> str:
    if is_uneven and call.origin == "pipeline":
        return (
            "give all stages the same number of steps and of micro-batches. To stop or skip by the "
            "loss, broadcast it from the last stage first."
        )
    if is_uneven:
        return "let both sides agree on the number of messages, for instance by sending it first."
    return f"add the {words.partner(call)}, or correct the peer and the tag of this {call.op}."
