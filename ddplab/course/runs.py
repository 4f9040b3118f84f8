"""The real runs that provide the data for the course's figures and widgets.

Most come as a pair: a private function that runs on every rank, and a public function that launches
it. A launch can take seconds, so the public function's result is cached.

Ranks import this file to find their function. It must therefore not import matplotlib at the top,
which would slow the start of every rank.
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
WAYS = ("ring", "naive", "tree")  # the all-reduce algorithms in ddplab.patterns
_ELEMENTS = 300_000  # The length of the all-reduced tensor. It divides evenly among 2 to 6 ranks.
_LAYERS, _WIDTH, _BATCH = 6, 1024, 256  # Each layer of the timed model has 4.2 MB of gradients.
# The numbers of untimed and timed steps. The first two are not typical, because DDP rebuilds its
# buckets in the second step.
_WARM_UP, _TIMED = 2, 3


def quietly(fn: Callable[..., Any], world_size: int, *args: Any, **options: Any) -> Run:
    """Launch `fn` and return its run, without showing anything or raising if it fails."""
    return run_function(fn, args, Options(world_size, **options), quiet=True)


def make_quotable(file: str, text: str) -> None:
    """Register `text` as the source of `file`, so that reports can quote its lines."""
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file


@functools.cache
def collectives(world_size: int) -> list[dict[str, tuple[list[int], list[int]]]]:
    """Run every collective. `result[rank][op]` is that rank's values before and after."""
    return quietly(_each_collective, world_size).results


def _each_collective(rank: int) -> dict[str, tuple[list[int], list[int]]]:
    size, is_root = dist.get_world_size(), rank == 0
    # Each rank uses its own decimal digit, so a sum shows which ranks contributed to it.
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
    """Run a padded all_gather of tensors of these lengths.

    `result[rank][stage]` lists the tensors that the rank holds, as (rank of origin, values).
    """
    return quietly(_gather_stages, len(sizes), sizes).results


def _gather_stages(rank: int, sizes: Sequence[int]) -> dict[str, Any]:
    mine = torch.arange(sizes[rank]) + sum(sizes[:rank]) + 1
    stages = padded_stages(mine)
    return {
        "sizes": [(rank, mine.tolist())],
        "pad": [(rank, stages.padded.tolist())],
        "gather": list(enumerate(part.tolist() for part in stages.gathered)),
        "trim": list(enumerate(part.tolist() for part in stages.trimmed)),
    }


def shards(length: int, world_size: int, sampler: str) -> list[list[int]]:
    """The sample indices that each rank gets from this kind of sampler, without shuffling."""
    if sampler not in SAMPLERS:
        raise ValueError(f"sampler must be one of {SAMPLERS}, not {sampler!r}.")
    if sampler == "unpadded":
        return [list(range(rank, length, world_size)) for rank in range(world_size)]
    data: Any = range(length)
    return [
        list(DistributedSampler(data, world_size, rank, False, drop_last=sampler == "drop_last"))
        for rank in range(world_size)
    ]


# This code is a string, because reports hide the lines of ddplab's own files.
_COUNTING_LOOP = """\
counted = 0
for batch in torch.utils.data.DataLoader(shards[rank], batch_size):
    size = torch.tensor(len(batch))
    dist.all_reduce(size)
    counted += size.item()
print("counted", counted, "samples of", length)
"""


def counting_loop(length: int, world_size: int, batch_size: int, sampler: str) -> Run:
    """Run a loop with an all_reduce in each step. It hangs if ranks differ in their steps."""
    file, given = "loop.py", {"length": length, "batch_size": batch_size}
    names = {"torch": torch, "dist": dist, "shards": shards(length, world_size, sampler), **given}
    make_quotable(file, _COUNTING_LOOP)
    return quietly(Cell.compile(Python(_COUNTING_LOOP), file, names), world_size)


@functools.cache
def timed_barrier(world_size: int) -> list[tuple[float, float]]:
    """For each rank, when it entered a barrier and when it left, in seconds."""
    times = quietly(_arrive_one_by_one, world_size).results
    start = min(came for came, _ in times)
    return [(came - start, left - start) for came, left in times]


def _arrive_one_by_one(rank: int) -> tuple[float, float]:
    dist.barrier()
    time.sleep(0.2 * rank)
    came = time.time()
    dist.barrier()
    return came, time.time()


@functools.cache
def timed_ddp_step(bucket_cap_mb: float) -> list[Any]:
    """Time some DDP steps on two ranks. Returns each rank's `Timing` of the median step."""
    from ddplab._display.figures.ddp_step import Bucket, Timing  # This imports matplotlib.

    steps = zip(*quietly(_timed_training, 2, bucket_cap_mb, timeout=120).results, strict=True)
    median = sorted(steps, key=lambda ranks: ranks[0]["optimizer"])[_TIMED // 2]
    return [Timing(**t | {"buckets": [Bucket(*b) for b in sorted(t["buckets"])]}) for t in median]


def _timed_training(rank: int, bucket_cap_mb: float) -> list[dict[str, Any]]:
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


class _Transfer(NamedTuple):
    """One call that a rank makes during an all-reduce: a send, a receive, or both at once."""

    held: list[int]  # the value in each of the rank's chunks, before the call
    source: int | None
    target: int | None
    chunks: dict[int, int]  # for each chunk that the call sends, its number and its value
    size: int  # bytes sent


@functools.cache
def all_reduce_steps(way: str, world_size: int) -> list[Any]:
    """Run an all-reduce, and group its messages into steps that can be drawn.

    The first step is the state before any message. Each later step holds the messages that can go
    at the same time, because the send and the receive are both their ranks' next call.
    """
    from ddplab._display.figures.collectives import AllReduceStep, Message  # imports matplotlib

    transfers: list[list[_Transfer]] = quietly(_watch_all_reduce, world_size, way).results
    found = [AllReduceStep([], [mine[0].held for mine in transfers])]
    while messages := [
        Message(rank, transfer.target, transfer.chunks, transfer.size)
        for rank, (transfer, *_) in enumerate(transfers)
        if transfer.target is not None and transfers[transfer.target][0].source == rank
    ]:
        for rank in {end for message in messages for end in (message.source, message.target)}:
            del transfers[rank][0]
        found.append(AllReduceStep(messages, [mine[0].held for mine in transfers]))
    return found


def _watch_all_reduce(rank: int, way: str) -> list[_Transfer]:
    """Run the all-reduce, and return this rank's sends and receives.

    Rank r starts with 2**r in every element, so the bits of a sum show which ranks it includes.
    """
    tensor = torch.full((_ELEMENTS,), 2.0**rank)
    chunks, transfers = tensor.tensor_split(dist.get_world_size()), []
    send, recv, batch = dist.send, dist.recv, dist.batch_isend_irecv

    def note(source: int | None, target: int | None, sent: torch.Tensor = tensor[:0]) -> None:
        held = [int(c[0]) for c in chunks]
        memory = range(sent.data_ptr(), sent.data_ptr() + sent.nbytes)
        moved = {n: held[n] for n, chunk in enumerate(chunks) if chunk.data_ptr() in memory}
        transfers.append(_Transfer(held, source, target, moved, sent.nbytes))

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
    return transfers
