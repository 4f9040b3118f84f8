"""The real runs behind the figures and widgets. A launch can take seconds, so they are cached.

Real runs whose point is when things happen: a barrier, and a step of DDP.

The library's three all-reduces, run for real and watched: who sent what, in which step.
"""

import functools
import linecache
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DistributedSampler

from ddplab import patterns
from ddplab._api.launch import run_function
from ddplab._api.run import Run
from ddplab._launcher.job import Options
from ddplab._notebook.cell import Cell
from ddplab._notebook.ipython_syntax import Python
from ddplab.patterns.gather import padded_stages

SAMPLERS = ("padded", "drop_last", "unpadded")


def quietly(fn: Callable[..., Any], world_size: int, *args: Any, **options: Any) -> Run:
    return run_function(fn, args, Options(world_size, **options), quiet=True)


def make_quotable(file: str, text: str) -> None:
    """Let reports quote code that is in no file."""
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file


@functools.cache
def collectives(world_size: int) -> list[dict[str, tuple[list[int], list[int]]]]:
    """For each rank and operation, its values before and after."""
    return quietly(_each_collective, world_size).results


def _each_collective(rank: int) -> dict[str, tuple[list[int], list[int]]]:
    size, is_root = dist.get_world_size(), rank == 0
    row = torch.arange(1, size + 1) * 10**rank
    first, nothing = row[:1], row[:0]
    seen = {}

    def pieces(tensor: torch.Tensor) -> list[torch.Tensor]:
        return list(tensor.split(1))

    dist.broadcast(after := row.clone(), src=0)
    seen["broadcast"] = row, after
    dist.reduce(after := row.clone(), dst=0)
    seen["reduce"] = row, after if is_root else nothing
    dist.all_reduce(after := row.clone())
    seen["all_reduce"] = row, after
    after = torch.empty_like(row)
    dist.gather(first, pieces(after) if is_root else None, dst=0)
    seen["gather"] = first, after if is_root else nothing
    dist.all_gather(pieces(after := torch.empty_like(row)), first)
    seen["all_gather"] = first, after
    dist.scatter(after := torch.empty_like(first), pieces(row) if is_root else None, src=0)
    seen["scatter"] = row if is_root else nothing, after
    dist.reduce_scatter(after := torch.empty_like(first), pieces(row.clone()))
    seen["reduce_scatter"] = row, after
    dist.all_to_all_single(after := torch.empty_like(row), row)
    seen["all_to_all"] = row, after
    dist.barrier()
    seen["barrier"] = row, row
    return {op: (before.tolist(), after.tolist()) for op, (before, after) in seen.items()}


@functools.cache
def padded_gather(sizes: tuple[int, ...]) -> list[dict[str, Any]]:
    """For each rank and stage, the blocks of values that it holds, with their owners."""
    return quietly(_stages, len(sizes), sizes).results


def _stages(rank: int, sizes: Sequence[int]) -> dict[str, Any]:
    mine = torch.arange(sizes[rank]) + sum(sizes[:rank]) + 1
    stages = padded_stages(mine)
    return {
        "sizes": [(rank, mine.tolist())],
        "pad": [(rank, stages.padded.tolist())],
        "gather": list(enumerate(part.tolist() for part in stages.gathered)),
        "trim": list(enumerate(part.tolist() for part in stages.trimmed)),
    }


def shards(length: int, world_size: int, sampler: str) -> list[list[int]]:
    if sampler not in SAMPLERS:
        raise ValueError(f"sampler must be one of {SAMPLERS}, not {sampler!r}.")
    if sampler == "unpadded":
        return [list(range(rank, length, world_size)) for rank in range(world_size)]
    data: Any = range(length)
    return [
        list(DistributedSampler(data, world_size, rank, False, drop_last=sampler == "drop_last"))
        for rank in range(world_size)
    ]


# As text, so that a report shows these lines as the user's own.
_COUNTING_LOOP = """\
counted = 0
for batch in torch.utils.data.DataLoader(shards[rank], batch_size):
    size = torch.tensor(len(batch))
    dist.all_reduce(size)
    counted += size.item()
print("counted", counted, "samples of", length)
"""


def counting_loop(length: int, world_size: int, batch_size: int, sampler: str) -> Run:
    """A loop with a collective in each step, on these shards."""
    file, given = "loop.py", {"length": length, "batch_size": batch_size}
    names = {"torch": torch, "dist": dist, "shards": shards(length, world_size, sampler), **given}
    make_quotable(file, _COUNTING_LOOP)
    return quietly(Cell.compile(Python(_COUNTING_LOOP), file, names), world_size)


_LAYERS, _WIDTH, _BATCH = 6, 1024, 256  # 4.2 MB of gradients a layer
_WARM_UP, _TIMED = 2, 3  # numbers of steps. DDP rebuilds its buckets in the second step.


@functools.cache
def timed_barrier(world_size: int) -> list[tuple[float, float]]:
    """For each rank, the seconds at which it came to a barrier, and at which it left."""
    times = quietly(_come_in_turn, world_size).results
    start = min(came for came, _ in times)
    return [(came - start, left - start) for came, left in times]


def _come_in_turn(rank: int) -> tuple[float, float]:
    dist.barrier()
    time.sleep(0.2 * rank)
    came = time.time()
    dist.barrier()
    return came, time.time()


@functools.cache
def timed_ddp_step(bucket_cap_mb: float) -> list[Any]:
    """Each rank's timing of the step that took the median time."""
    from ddplab._display.figures.ddp_step import (
        Bucket,
        Timing,  # Ranks must not wait for matplotlib.
    )

    steps = zip(*quietly(_train, 2, bucket_cap_mb, timeout=120).results, strict=True)
    median = sorted(steps, key=lambda ranks: ranks[0]["optimizer"])[_TIMED // 2]
    return [Timing(**t | {"buckets": [Bucket(*b) for b in sorted(t["buckets"])]}) for t in median]


def _train(rank: int, bucket_cap_mb: float) -> list[dict[str, Any]]:
    layers = [nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(_LAYERS)]
    steps: list[dict[str, Any]] = []
    start = 0.0

    def now() -> float:
        return time.perf_counter() - start

    def averaged(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        began, size = now(), bucket.buffer().nbytes

        def done(future: torch.futures.Future[Tensor]) -> Tensor:
            steps[-1]["buckets"].append((began, now(), size))
            return future.value()

        return allreduce_hook(group, bucket).then(done)

    for layer in layers:
        layer.weight.register_hook(lambda _: steps[-1]["layers"].append(now()))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=bucket_cap_mb)
    model.register_comm_hook(None, averaged)
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.randn(_BATCH, _WIDTH)
    for _ in range(_WARM_UP + _TIMED):
        optimizer.zero_grad()
        dist.barrier()
        start = time.perf_counter()
        steps.append({"layers": [], "buckets": []})
        loss = model(batch).square().mean()
        steps[-1]["forward"] = now()
        loss.backward()
        steps[-1]["backward"] = now()
        optimizer.step()
        steps[-1]["optimizer"] = now()
    return steps[_WARM_UP:]


WAYS = ("ring", "naive", "tree")
_ELEMENTS = 300_000  # Two to six ranks can all cut this evenly.


class Turn(NamedTuple):
    """One call of a rank: a send, a receive, or a batch of both."""

    held: list[int]  # the value in each of the rank's chunks, before the call
    source: int | None
    target: int | None
    chunks: dict[int, int]  # the value in each chunk that it sends, by the chunk's number
    size: int  # bytes sent


@functools.cache
def all_reduce_steps(way: str, world_size: int) -> list[Any]:
    """The all-reduce in steps that can be drawn. The first is the state before any message.

    A step holds each message whose send and receive are both the next call of their ranks.
    """
    from ddplab._display.figures.collectives import (
        Message,
        Step,  # Ranks must not wait for matplotlib.
    )

    turns: list[list[Turn]] = quietly(_watched, world_size, way).results
    found = [Step([], [mine[0].held for mine in turns])]
    while messages := [
        Message(rank, turn.target, turn.chunks, turn.size)
        for rank, (turn, *_) in enumerate(turns)
        if turn.target is not None and turns[turn.target][0].source == rank
    ]:
        for rank in {end for message in messages for end in (message.source, message.target)}:
            del turns[rank][0]
        found.append(Step(messages, [mine[0].held for mine in turns]))
    return found


def _watched(rank: int, way: str) -> list[Turn]:
    """This rank's calls. Rank r starts with 2**r, so a sum's bits show which ranks it includes."""
    tensor = torch.full((_ELEMENTS,), 2.0**rank)
    chunks, turns = tensor.tensor_split(dist.get_world_size()), []
    send, recv, batch = dist.send, dist.recv, dist.batch_isend_irecv

    def note(source: int | None, target: int | None, sent: torch.Tensor = tensor[:0]) -> None:
        held = [int(c[0]) for c in chunks]
        memory = range(sent.data_ptr(), sent.data_ptr() + sent.nbytes)
        moved = {n: held[n] for n, chunk in enumerate(chunks) if chunk.data_ptr() in memory}
        turns.append(Turn(held, source, target, moved, sent.nbytes))

    def sending(sent: torch.Tensor, target: int, **rest: Any) -> None:
        note(None, target, sent)
        send(sent, target, **rest)

    def receiving(into: torch.Tensor, source: int, **rest: Any) -> None:
        note(source, None)
        recv(into, source, **rest)

    def both(calls: list[Any]) -> Any:
        outgoing, incoming = calls
        note(incoming.peer, outgoing.peer, outgoing.tensor)
        return batch(calls)

    with mock.patch.multiple(dist, send=sending, recv=receiving, batch_isend_irecv=both):
        getattr(patterns, f"{way}_all_reduce")(tensor, check=False)
    note(None, None)
    return turns
