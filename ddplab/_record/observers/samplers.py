"""Records facts about each pass through a DistributedSampler: its epoch, its order and its padding.

They reveal a forgotten `set_epoch`, ranks whose shards overlap, and padding in an evaluation. The
sampler pads a dataset by repeating samples, until all ranks get equally many. With 10 samples on 4
ranks, 2 samples are counted twice, which makes a metric wrong.
"""

import ast
import time
import weakref
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset

from ddplab._record import checksums, cpython
from ddplab._record.call_sites import ancestors
from ddplab._record.observers import Observer, RecordedCall
from ddplab._record.recorder import Recorder
from ddplab._trace.events import Activity, Counted, Pass, PassEnd, Stack, Unrelated

# After an evaluation with padding, we look at the results of this many reductions. If one of them
# equals the dataset's true length, the program has left the repeated samples out of its count.
_SUMS_LOOKED_AT = 32
_LARGEST_SUM = 1 << 16  # We skip results with more elements than this.
_SAMPLES_FOLLOWED = 256


class _PassStart(NamedTuple):
    """How things stood when a pass began."""

    number: int
    padded_length: int  # the dataset's true length if the sampler pads it, and otherwise 0
    without_grad: bool
    no_grads: int  # how often the program had entered no_grad
    backwards: int  # how many backward passes the program had run


class Samplers(Observer):
    sees = "samplers"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._begun: dict[object, _PassStart] = {}
        self._passes = self._restarts = self._steps = self._no_grads = self._backwards = 0
        self._padded_length = 0  # the true length of the last dataset evaluated with padding
        self._sums_left = 0
        self._subsets: weakref.WeakKeyDictionary[Any, Stack] = weakref.WeakKeyDictionary()

    def on_reopen(self) -> None:
        self._begun.clear()
        self._passes = self._steps = self._sums_left = 0

    def on_model(self, model: Any, group: str) -> None:
        self._restarts += 1

    def on_optimizer(self, optimizer: Any) -> None:
        self._restarts += 1  # Each trial of a search may begin with the same order of samples.

    def on_step(self, optimizer: Any) -> None:
        self._steps += 1

    def on_end(self, what: Activity) -> None:
        if what == "backward":
            self._backwards += 1

    def on_no_grad(self) -> None:
        self._no_grads += 1

    def on_subset(self, subset: Any) -> None:
        if type(subset) is Subset:  # A subclass need not be hashable.
            self._subsets[subset] = self._recorder.here().stack

    def on_pass(self, sampler: Any, indices: list[int], token: object) -> None:
        site, length = self._recorder.here(), len(sampler.dataset)
        last_position = sampler.rank + (len(indices) - 1) * sampler.num_replicas
        dataset, is_subset = sampler.dataset, type(sampler.dataset) is Subset
        unpadded = indices[: len(range(sampler.rank, length, sampler.num_replicas))]
        whole, taken = _underlying_samples(dataset, unpadded)
        self._recorder.write(
            Pass(
                time=time.time(),
                calls=self._recorder.calls,
                steps=self._steps,
                stack=site.stack,
                sampler=f"{length}/{sampler.seed}/{self._restarts}",
                length=length,
                epoch=int(sampler.epoch),
                order=checksums.of_text(indices[:1000]) if sampler.shuffle else None,
                repeats=tuple(indices[-1:]) if last_position >= length else (),
                is_prefetched=any(code.co_name == "_reset" for code in site.codes),
                shard=int(sampler.rank),
                shards=int(sampler.num_replicas),
                seed=checksums.of_text(sampler.seed),
                whole=whole,
                pool=_underlying_samples(dataset, range(length))[1] if is_subset else (),
                taken=taken,
                subset_at=self._subsets.get(dataset, ()) if is_subset else (),
            )
        )
        padded = length if sampler.total_size > length else 0
        without_grad = not torch.is_grad_enabled()
        self._begun[token] = _PassStart(
            self._passes, padded, without_grad, self._no_grads, self._backwards
        )
        self._passes += 1
        self._sums_left = 0

    def on_pass_end(self, token: object) -> None:
        if (begun := self._begun.pop(token, None)) is None:  # It began in an earlier cell.
            return
        # An evaluation has `no_grad` either around its loop or inside the loop.
        saw_no_grad = begun.without_grad or self._no_grads > begun.no_grads
        calls, backwards = self._recorder.calls, self._backwards - begun.backwards
        self._recorder.write(PassEnd(begun.number, calls, self._steps, saw_no_grad, backwards))
        if saw_no_grad and begun.padded_length:
            self._padded_length, self._sums_left = begun.padded_length, _SUMS_LOOKED_AT

    def on_result(self, call: RecordedCall) -> None:
        if not self._sums_left or call.op not in ("all_reduce", "reduce"):
            return
        if checksums.is_capturing():
            return
        self._sums_left -= 1
        total = call.tensors[0]
        if call.place.is_direct and _sums_no_data(call.frame, self._recorder):
            self._recorder.write(Unrelated(call.number))
        if checksums.is_plain(total) and total.numel() <= _LARGEST_SUM:
            values = total.detach().double()
            if (values == self._padded_length).any() or values.sum() == self._padded_length:
                self._recorder.write(Counted(call.number))


def _sums_no_data(frame: FrameType | None, recorder: Recorder) -> bool:
    """Whether the source shows that a reduction's tensor is made only of constants and clocks.

    We follow each variable in the call's first argument back through the statements that mention
    it. If we reach anything but a module such as `time` or `torch`, the tensor may hold a metric.
    """
    while frame and not recorder.sources.is_users(frame.f_code.co_filename):
        frame = frame.f_back
    path = ancestors(*cpython.source_span(frame)) if frame else []
    call = next((node for node in reversed(path) if isinstance(node, ast.Call)), None)
    if not (frame and call and call.args):
        return False
    statements = [part for node in ast.walk(path[0]) for part in _separate_assignments(node)]
    seen, waiting = set(), _data_names(call.args[0])
    while waiting:
        seen.add(name := waiting.pop())
        if name == "float" or isinstance(frame.f_globals.get(name), ModuleType):
            continue
        writes = [node for node in statements if _may_write(node, name)]
        if not any(isinstance(node, ast.Assign) for node in writes):
            return False
        if not all(isinstance(node, ast.Assign | ast.AugAssign | ast.Expr) for node in writes):
            return False
        waiting |= set().union(*map(_data_names, writes)) - seen
    return True


def _separate_assignments(node: ast.AST) -> list[ast.AST]:
    """Turn `start, total = time.time(), 0` into two statements."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
            return [ast.Assign([name], value) for name, value in zip(names, values, strict=False)]
    return [node]


def _may_write(node: ast.AST, name: str) -> bool:
    """Whether this is like `name = ...`, `name[0] += ...`, `name.add_(...)` or `for name in`."""
    match node:
        case ast.Assign(targets=targets):
            return any(name in _data_names(target) for target in targets)
        case ast.AugAssign(target=target) | ast.For(target=target) | ast.NamedExpr(target=target):
            return name in _data_names(target)
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):
            return name in _data_names(owner)
        case ast.Expr(value=ast.Call(func=ast.Name(id=function), args=args)):
            return function != "print" and any(name in _data_names(arg) for arg in args)
    return isinstance(node, ast.arg) and node.arg == name


def _data_names(node: ast.AST) -> set[str]:
    """The variables in a piece of source, apart from those that give a `device` or a `dtype`."""
    if isinstance(node, ast.keyword) and node.arg in ("device", "dtype"):
        return set()
    if isinstance(node, ast.Name):
        return {node.id}
    return set().union(*map(_data_names, ast.iter_child_nodes(node)))


def _underlying_samples(dataset: Any, indices: Iterable[int]) -> tuple[int, tuple[int, ...]]:
    """The length of the dataset behind any Subsets, and the indices in it that `indices` select.

    To keep the event small, we consider only up to _SAMPLES_FOLLOWED evenly spaced samples of that
    dataset. Every rank considers the same ones, so an overlap between ranks still shows.
    """
    samples = np.fromiter(indices, np.int64)
    while type(dataset) is Subset and hasattr(dataset.dataset, "__len__"):
        samples, dataset = np.asarray(dataset.indices)[samples], dataset.dataset
    stride = len(dataset) // _SAMPLES_FOLLOWED + 1
    return len(dataset), tuple(np.unique(samples[samples % stride == 0]).tolist())
