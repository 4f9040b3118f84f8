"""Who made a call. Rules go by `Call.origin` and `Call.via`, and `Call.name` is made from them."""

import re

from msgspec.structs import replace

from ddplab._trace.events import Call, Origin

# For DDP's own calls, `via` says what the call is for: "parameter check", "buffer".
_DDP_PLACES = {"ddp-constructor": "DDP()", "ddp-forward": "DDP's forward()"}
_OLD_NAME = re.compile(r"(?P<purpose>.*?) ?\(?\w+\)? in (?P<where>.+)")


def name_of(op: str, origin: Origin, via: str) -> str:
    """What a reader calls it: "all_gather_object", "gradient all_reduce in backward()"."""
    if origin == "user":
        return via or op
    if origin == "gradients":
        return f"gradient {op} in backward()"
    if origin == "join":
        return f"{op} in DDP's Join"
    if origin in _DDP_PLACES:
        what = f"{via} ({op})" if via == "parameter check" else f"{via} {op}"
        return f"{what} in {_DDP_PLACES[origin]}"
    return f"{op} in {via}()" if via else op


def with_origin(call: Call) -> Call:
    """A call of format 1 has only a name. Read its origin back from that."""
    parts = _OLD_NAME.fullmatch(call.name)
    if parts is None:
        return replace(call, via=call.name)
    purpose, where = parts["purpose"], parts["where"]
    origins: dict[str, Origin] = {"DDP()": "ddp-constructor", "DDP's forward()": "ddp-forward"}
    if where in origins:
        return replace(call, origin=origins[where], via=purpose)
    if where == "DDP's Join":
        return replace(call, origin="join")
    origin: Origin = "gradients" if purpose == "gradient" else "library"
    return replace(call, origin=origin, via=where.removesuffix("()"))
