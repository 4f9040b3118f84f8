"""What the calls that meet must have in common."""

from collections.abc import Sequence

from ddplab._trace.events import Call

_SPELLINGS = ("all_gather", "all_reduce", "all_to_all", "reduce_scatter", "gather")


def family(call: Call) -> str:
    """all_gather meets all_gather_into_tensor, and a send meets a receive."""
    if call.is_p2p:
        return "message"
    return next((name for name in _SPELLINGS if call.op.startswith(name)), call.op)


def same_operation(calls: Sequence[Call]) -> bool:
    return len({family(call) for call in calls}) <= 1


def difference(calls: dict[int, Call]) -> str | None:
    """The argument on which calls of one operation disagree, by their place in the group."""
    every = list(calls.values())
    if len({call.group for call in every}) > 1:
        return "ranks"
    if len({call.dtype for call in every}) > 1:
        return "dtype"
    if family(every[0]) == "all_to_all" or any(map(_is_ragged, every)):
        if any(_sent(a, j) != _expected(b, i) for i, a in calls.items() for j, b in calls.items()):
            return "sizes"
    elif len({call.numel for call in every}) > 1 or len(_layouts(every)) > 1:
        return "shape"
    if not every[0].is_p2p and len({call.peer for call in every}) > 1:
        return "root"
    if len({call.reduce for call in every}) > 1:
        return "reduce op"
    return None


def can_meet(calls: Sequence[Call]) -> bool:
    """Whether the backend could complete these calls, if only with wrong numbers."""
    if not same_operation(calls) or len({call.peer for call in calls}) > 1:
        return False
    if family(calls[0]) == "all_to_all" or any(map(_is_ragged, calls)):
        return True
    return len({call.numel * _bits(call.dtype) for call in calls}) == 1


def _is_ragged(call: Call) -> bool:
    return any(size != call.numel for size in call.sends + call.expects)


def _sent(call: Call, to: int) -> int:
    return call.sends[to] if to < len(call.sends) else call.numel


def _expected(call: Call, source: int) -> int:
    return call.expects[source] if source < len(call.expects) else call.numel


def _layouts(calls: Sequence[Call]) -> set[tuple[int, ...]]:
    """2×3 against 3×2 mixes elements up. A flat buffer of 6, or 1×2×3, against 2×3 does not."""
    shapes = {tuple(size for size in call.shape if size != 1) for call in calls if call.numel}
    return {shape for shape in shapes if len(shape) > 1}


def _bits(dtype: str) -> int:
    digits = "".join(filter(str.isdigit, dtype.partition("_")[0]))
    return int(digits or 8)  # "float32", or "bool"
