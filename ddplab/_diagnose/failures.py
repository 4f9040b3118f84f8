"""Ranks that raised, died or exited non-zero: which are causes, and which only fallout."""

import signal

from ddplab._diagnose.sites import Sites
from ddplab._diagnose.splits import Split
from ddplab._diagnose.waits import is_fallout
from ddplab._trace import words
from ddplab._trace.findings import Finding
from ddplab._trace.trace import Rank, Trace

_SIGNAL_FIXES = {
    "SIGKILL": "something outside the rank ended it, most often the system when memory runs out. "
    "Use a smaller batch, fewer workers or fewer ranks.",
    "SIGSEGV": "native code crashed. Look at the extension or the raw pointer used on that line.",
    "SIGABRT": "native code gave up. The end of the rank's output says why.",
}
_NEEDS_A_GPU = (
    "this needs a GPU. `ddplab run --cpu` maps the usual CUDA calls to the CPU. If it stops here "
    "too, change this line for the rehearsal."
)
_ERROR_FIXES = {
    **dict.fromkeys(
        ["compiled with CUDA", "NCCL built in", "_cuda_", "NVIDIA driver"], _NEEDS_A_GPU
    ),
    **dict.fromkeys(
        ["No CUDA GPUs", "dummy base class", "ATen_cuda", "with GPU modules"], _NEEDS_A_GPU
    ),
    **dict.fromkeys(
        ["accelerator device", "CUDAAccelerator", "supported gpu", "requires CUDA"], _NEEDS_A_GPU
    ),
    "default process group twice": "launch() and %%ranks have made the default group already. "
    "Remove init_process_group, or put it under `if not dist.is_initialized()`.",
    "but ddplab started": "make the two numbers agree.",
    "cannot be pickled": "return plain data: tensors, numbers, lists, dicts or a model.",
}


def explain(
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
    return Finding("rank-failed", message, _fix(state, what), sites.rows(), why if others else "")


def _fix(state: Rank, what: str) -> str:
    if what.startswith("raised") and state.error:
        known = (fix for text, fix in _ERROR_FIXES.items() if text in state.error.message)
        return next(known, "mend this error first. The rank's output has the whole traceback.")
    return _SIGNAL_FIXES.get(what.split()[-1], "find out why it stopped. Its output may say.")
