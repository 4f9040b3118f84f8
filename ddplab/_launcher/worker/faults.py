"""The faults that an experiment asks for: a late rank, a killed rank, and a slow link.

On an emulated link, a message really travels, and both ends then sleep until its emulated arrival.
That time depends on the other ranks: on when the peer came, and on what else uses its link. So
each rank appends its sends and receives to one shared file as it starts them. All ranks read that
file in the same order, and therefore work out the same timetable without talking to each other.
"""

import itertools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import psutil

from ddplab._record.observers import Observer, RecordedCall
from ddplab._record.patching import patch
from ddplab._record.recorder import Recorder
from ddplab._trace.events import Injected, Stack
from ddplab._trace.faults import Delay, Fault, Kill, Link


class Injector(Observer):
    """Delays or kills the rank just before a call, and records that it did."""

    sees = "where to inject faults"

    def __init__(self, recorder: Recorder, faults: Iterable[Fault]) -> None:
        self._recorder = recorder
        # A rank that is to be both delayed and killed at one call is delayed first.
        self._faults = sorted(faults, key=lambda fault: isinstance(fault, Kill))
        self._numbers = itertools.count(1)

    def on_before_call(self, op: str, stack: Stack) -> None:
        if op == "init_process_group":
            return
        number = next(self._numbers)
        for fault in self._faults:
            if fault.at in (None, number):
                seconds = float(fault.seconds) if isinstance(fault, Delay) else None
                self._recorder.write(Injected(self._recorder.calls, number, op, stack, seconds))
                if seconds is None:
                    psutil.Process().kill()
                else:
                    self._hold(seconds)

    def _hold(self, seconds: float) -> None:
        time.sleep(seconds)
        if threading.get_ident() == self._recorder.threads.main:
            self._recorder.blocked += seconds  # A delay must not count as forward or backward time.


class Post(NamedTuple):
    """A send or a receive that a rank has started. `peer` is None in a receive from any rank."""

    rank: int
    call: int
    is_send: bool
    peer: int | None
    channel: str  # the group and the tag
    size: int  # bytes
    time: float


class Timetable:
    """A message starts once both ends are there, and the link out and the link in are free."""

    def __init__(self, link: Link) -> None:
        self.arrivals: dict[tuple[int, int], float] = {}  # by rank and call
        self._link = link
        self._unmatched: list[Post] = []
        self._out_is_free: dict[int, float] = defaultdict(float)
        self._in_is_free: dict[int, float] = defaultdict(float)

    def add(self, post: Post) -> None:
        for other in self._unmatched:
            send, receive = (post, other) if post.is_send else (other, post)
            if _fit(send, receive):
                self._unmatched.remove(other)
                self._schedule(send, receive)
                return
        self._unmatched.append(post)

    def _schedule(self, send: Post, receive: Post) -> None:
        links_are_free = max(self._out_is_free[send.rank], self._in_is_free[receive.rank])
        sent = max(send.time, receive.time, links_are_free) + send.size / self._link.bandwidth
        self._out_is_free[send.rank] = self._in_is_free[receive.rank] = sent
        for end in (send, receive):
            self.arrivals[end.rank, end.call] = sent + self._link.latency


def _fit(send: Post, receive: Post) -> bool:
    return (
        send.is_send
        and not receive.is_send
        and send.channel == receive.channel
        and send.peer == receive.rank
        and receive.peer in (None, send.rank)
    )


class EmulatedLink(Observer):
    sees = "sends and receives on the emulated link"

    def __init__(self, link: Link, rank: int, shared: Path) -> None:
        self._rank, self._timetable = rank, Timetable(link)
        self._writing = os.open(shared, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._reading = shared.open("rb", buffering=0)
        self._half_a_line = b""
        self._lock = threading.Lock()
        self._batches: dict[int, float] = {}  # when each thread began its current batch
        patch("torch.distributed:batch_isend_irecv")(self._post_together)

    def _post_together(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A batch is posted at one moment, although gloo starts its calls one after another."""
        self._batches[threading.get_ident()] = time.time()
        # Yield the core, so that ranks which are waiting for one can note their own start times.
        # Our real calls can afford the delay, since they have the emulated latency to finish in.
        time.sleep(0)
        try:
            return original(*args, **kwargs)
        finally:
            del self._batches[threading.get_ident()]

    def on_call(self, call: RecordedCall) -> None:
        if call.op in ("send", "recv"):
            channel, size = f"{call.group}/{call.given.tag}", sum(t.nbytes for t in call.tensors)
            ends = self._rank, call.number, call.op == "send", call.given.peer
            post = Post(*ends, channel, size, self._batches.get(threading.get_ident(), time.time()))
            os.write(self._writing, msgspec.json.encode(post) + b"\n")

    def on_waited(self, call: int) -> None:
        """The real message has arrived, so both its send and its receive are in the file by now."""
        with self._lock:
            *lines, self._half_a_line = (self._half_a_line + self._reading.readall()).split(b"\n")
            for line in lines:
                self._timetable.add(msgspec.json.decode(line, type=Post))
            arrival = self._timetable.arrivals.pop((self._rank, call), 0.0)
        # Even sleep(0) would hand the core to another rank, for a millisecond or more.
        if (rest := arrival - time.time()) > 0:
            time.sleep(rest)
