"""A callback on the future of a simulated call never causes a hang or a finding of its own."""

import queue
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.futures import Future, collect_all, wait_all

import ddplab


def rehearse(function, ranks=2, **options):
    return ddplab.launch(function, ranks, rehearse=True, check=False, **options)


def on(*values):
    return torch.tensor(values, device="cuda")


def send(tensor, peer):
    return dist.isend(tensor, peer).get_future()


def receive(peer):
    return dist.irecv(on(-1), peer).get_future()


def first(future):
    return future.value()[0].item()


def test_a_ring_may_add_callbacks_before_it_starts_its_other_half():
    def work(rank):
        left, right, mine, seen = (rank - 1) % 3, (rank + 1) % 3, on(rank), []

        sent = send(mine, right).then(first).then(lambda future: future.value() + 10)
        dist.recv(on(-1), left)
        assert sent.wait() == rank + 10

        got = receive(left).then(first)
        dist.send(mine, right)
        assert got.done() and got.value() == left

        both = collect_all([collect_all([send(mine, right)]), receive(left)])
        assert both.then(lambda future: first(future.value()[1])).wait() == left
        assert wait_all([send(mine, right).then(first), receive(left).then(first)]) == [rank, left]

        promise = Future()
        receive(left).add_done_callback(lambda future: promise.set_result(first(future)))
        handle = dist.isend(mine, right)
        assert promise.wait() == left
        handle.wait()
        handle.get_future().then(seen.append)  # The call has finished, so this runs at once.
        assert len(seen) == 1

        for future in (send(mine, right), receive(left)):
            future.then(seen.append)
        torch.cuda.synchronize()
        assert len(seen) == 3

        arrivals = queue.Queue()
        for future in (send(mine, right), receive(left)):
            future.add_done_callback(arrivals.put)
        assert [first(arrivals.get()) for _ in range(2)] == [rank, left]

        failed = send(mine, right).then(lambda future: 1 / 0)
        dist.recv(on(-1), left)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            failed.wait()

        send(mine, right).then(lambda future: print("ran at exit"))
        receive(left).then(first)

    run = rehearse(work, 3)
    assert (run.status, run.findings) == ("ok", [])
    assert all("ran at exit" in output for output in run.outputs)


def test_a_callback_runs_before_the_rank_blocks_or_starts_a_collective():
    def work(rank):
        total = on(1)
        if rank:
            receive(0).then(lambda future: dist.send(future.value()[0] + 1, 0))
            dist.barrier()
            receive(0).then(lambda future: dist.all_reduce(total))
        else:
            dist.send(on(1), 1)
            dist.recv(total, 1)
            dist.barrier()
            dist.send(on(1), 1)
            dist.all_reduce(total)
        dist.broadcast(on(0.0), 0)
        return total.item()

    run = rehearse(work)
    assert (run.status, run.findings, run.results) == ("ok", [], [3, 3])


def test_the_call_of_a_collectives_callback_comes_before_the_programs_next_call():
    def work(rank):
        total, largest = on(1.0), on(rank)

        def callback(future):
            time.sleep(0.1 * rank)
            dist.all_reduce(largest, dist.ReduceOp.MAX)

        time.sleep(0.1 * (1 - rank))
        done = dist.all_reduce(total, async_op=True).get_future().then(callback)
        dist.broadcast(on(0.0), 0)
        done.wait()
        return total.item(), largest.item()

    run = rehearse(work)
    assert (run.status, run.findings, run.results) == ("ok", [], [(2.0, 1)] * 2)


def test_a_deferred_callback_sees_the_gpus_and_the_grad_mode_of_its_own_line():
    def work(rank):
        weight = on(1.0).requires_grad_()
        doubled = send(on(0), 1 - rank).then(lambda future: weight * on(2.0))
        with torch.no_grad():
            receive(1 - rank).then(lambda future: weight.add_(1))
        dist.all_reduce(on(0))
        return doubled.value().requires_grad, doubled.value().is_cuda, weight.item()

    assert rehearse(work).results == [(True, True, 2.0)] * 2


def ring_hook(state, bucket):
    mine, peer = bucket.buffer(), 1 - dist.get_rank()
    theirs = torch.empty_like(mine)
    sent = send(mine, peer).then(lambda future: None)
    both = collect_all([sent, dist.irecv(theirs, peer).get_future()])
    return both.then(lambda future: (mine + theirs) / 2)


def scatter_hook(state, bucket):
    whole = bucket.buffer()
    part = whole.new_empty(len(whole) // 2)

    def gather(future):
        dist.all_gather_single(whole, future.value()[0])
        return whole

    work = dist.reduce_scatter_single(part, whole, dist.ReduceOp.AVG, async_op=True)
    return work.get_future().then(gather)


@pytest.mark.parametrize(
    "hook", [ring_hook, scatter_hook, default_hooks.bf16_compress_hook, powerSGD_hook.powerSGD_hook]
)
def test_ddp_gets_the_result_of_a_communication_hook(hook):
    def work(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1, bias=False).cuda())
        is_power_sgd = hook is powerSGD_hook.powerSGD_hook
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2) if is_power_sgd else None
        model.register_comm_hook(state, hook)
        for _ in range(3):
            model.zero_grad()
            model(on(1.0, 2.0) + rank).sum().backward()
        return model.module.weight.grad.tolist()

    run = rehearse(work)
    assert (run.status, run.findings, run.results) == ("ok", [], [[[1.5, 2.5]]] * 2)


def test_waiting_for_the_callback_of_a_message_that_never_comes_is_a_hang():
    assert rehearse(lambda rank: receive(1 - rank).then(first).wait()).status == "hung"


def test_a_message_that_nobody_receives_is_a_hang_even_if_it_only_has_a_callback():
    def work(rank):
        if rank:
            send(on(1), 0).then(first)

    assert rehearse(work).status == "hung"


def needs_a_later_call(rank):
    from ddplab._fake_cuda import futures

    futures._LONGEST_WAIT = 0.5
    got = receive(1 - rank).then(first)
    dist.barrier()
    dist.send(on(rank), 1 - rank)
    got.wait()


def uses_the_variable_of_a_loop(rank):
    parts = [on(0), on(0)]
    for index in range(2):
        send(on(index), 1 - rank).then(lambda future: parts[index].add_(1))  # noqa: B023
    wait_all([receive(1 - rank), receive(1 - rank)])


def sends_out_of_order(rank):
    if rank:
        receive(0).add_done_callback(lambda future: dist.send(on(1), 0))
        dist.send(on(2), 0)
    else:
        dist.send(on(0), 1)
        wait_all([receive(1), receive(1)])


def expects_the_callback_at_once(rank):
    seen = []
    send(on(rank), 1 - rank).then(seen.append)
    assert seen
    receive(1 - rank).wait()


@pytest.mark.parametrize(
    "work",
    [
        needs_a_later_call,
        uses_the_variable_of_a_loop,
        sends_out_of_order,
        expects_the_callback_at_once,
    ],
)
def test_a_callback_that_cannot_be_deferred_is_inconclusive(work):
    run = rehearse(work)
    assert (run.status, run.findings) == ("unknown", [])
    assert "callback" in str(run)
