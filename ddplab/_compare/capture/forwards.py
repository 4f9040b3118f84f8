"""Calls of whole models: what went in, and whether a backward pass came back through."""

import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ddplab._compare.capture.context import Context, random_state
from ddplab._compare.records import COARSER, Inputs, Precision
from ddplab._record import checksums, private
from ddplab._record.patching import patch
from ddplab._trace.events import Stack

_MOST_EVALUATED = 100_000  # samples whose checksums are kept
_MOST_CALLS = 4096  # in one step
_PRECISIONS: dict[torch.dtype, Precision] = {getattr(torch, name): name for name in COARSER}


@dataclass
class Call:
    number: int
    model: int  # its id
    inputs: Inputs
    random_state: int
    has_trained: bool = False


@dataclass
class _SinceTheLastStep:
    calls: deque[Call] = field(default_factory=lambda: deque(maxlen=_MOST_CALLS))  # with gradients
    has_evaluated: bool = False  # A model was called with gradients switched off.


class Forwards:
    def __init__(self, context: Context) -> None:
        self._context, self._account = context, context.account
        self.models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self.recent = _SinceTheLastStep()
        self.count = self.evaluations = 0
        self.backward: Stack = ()
        self.after_backward: list[Callable[[], None]] = []
        self._open: Call | None = None
        self._last = Inputs()
        self._noise = torch.Generator().manual_seed(0)
        self._backward_pass = private.get(private.BACKWARD_PASS)
        patch(private.CALL_MODULE)(self._call)
        patch("torch.autograd:backward")(self._run_backward)

    def note_batchnorm(self) -> None:
        if self._open and self._open.inputs.batchnorm is None:
            self._open.inputs.batchnorm = self._context.here()

    def end_step(self) -> Inputs:
        """What the step trained on. A second optimizer's step has the inputs of the first's."""
        trained = [call for call in self.recent.calls if call.has_trained]
        for call in (call for call in self.recent.calls if not call.has_trained):
            self._note_evaluated(call.inputs.rows)
        self.recent = _SinceTheLastStep()
        if not trained:
            return self._last
        first = trained[0].inputs
        self._last = inputs = Inputs(is_data=first.is_data, stack=first.stack)
        for call in trained:
            inputs.draws |= call.inputs.draws
            if inputs.batchnorm is None:
                inputs.batchnorm = call.inputs.batchnorm
            if call.model == trained[0].model:  # Other models may be fed this one's outputs.
                inputs.rows += call.inputs.rows
                inputs.total += call.inputs.total
                inputs.size += call.inputs.size
                inputs.edges |= call.inputs.edges
        return inputs

    def _call(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._context.is_on or self._backward_pass() != -1:
            return original(module, *args, **kwargs)
        is_outermost = self._open is None and next(module.parameters(), None) is not None
        if is_outermost:
            with self._context.guarded():
                self._begin(module, (args, kwargs))
        try:
            output = original(module, *args, **kwargs)
            with self._context.guarded():
                self._note_output(module, output, is_outermost)
        finally:
            if is_outermost:
                self._open = None
        return output

    def _begin(self, model: Any, given: object) -> None:
        self.models.add(model)
        self.count += 1
        if self._context.part.rerun.redraws and _has_dropout(model):
            torch.rand(1)
        if torch.is_grad_enabled():
            inputs = _inputs(given)
            inputs.stack = self._context.here()
            self._open = Call(self.count, id(model), inputs, random_state())
            self.recent.calls.append(self._open)
            return
        self._open = Call(self.count, id(model), Inputs(), 0)
        self.recent.has_evaluated = True
        self.evaluations += 1
        if len(self._account.evaluated) < _MOST_EVALUATED:
            self._note_evaluated(checksums.of_rows(given))

    def _note_evaluated(self, rows: Any) -> None:
        self._account.evaluated.extend(rows[: _MOST_EVALUATED - len(self._account.evaluated)])

    def _note_output(self, module: Any, output: object, is_outermost: bool) -> None:
        if (call := self._open) is None:
            return
        tensors = [tensor for tensor in _tensors(output) if tensor.is_floating_point()]
        for tensor in tensors:
            self.note_dtype(tensor)
        results = [tensor for tensor in tensors if tensor.grad_fn is not None]
        is_scrambled = call.number in self._context.part.rerun.scrambled
        if is_scrambled and next(module.parameters(recurse=False), None) is not None:
            for tensor in filter(_is_a_new_tensor, results):
                noise = torch.randn(tensor.shape, generator=self._noise).to(tensor)
                tensor.data.add_(2 * noise * tensor.data.abs().mean())
        if is_outermost:
            for tensor in results:
                tensor.register_hook(lambda _: self._note_trained(call))

    def note_dtype(self, tensor: torch.Tensor) -> None:
        precision = _PRECISIONS.get(tensor.dtype, "bfloat16")
        if tensor.is_cuda and precision == "float32":  # A GPU may use TF32, as coarse as float16.
            precision = "float16"
        if precision != self._account.precision:
            self._account.precision = max(self._account.precision, precision, key=COARSER.index)

    def _note_trained(self, call: Call) -> None:
        if not call.has_trained:
            call.has_trained = True
            call.inputs.draws = random_state() != call.random_state
            self._account.trained.add(call.number)

    def _run_backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not self._context.is_on or self._backward_pass() != -1:
            original(tensors, *args, **kwargs)
            return
        with self._context.guarded():
            self.backward = self._context.here()
            loss = next(iter(checksums.tensors_in(tensors)), None)
            is_scalar = loss is not None and loss.numel() == 1 and loss.is_floating_point()
            self._account.losses.append(loss.item() if loss is not None and is_scalar else np.nan)
            if loss is not None and len(self._account.losses) == 1:
                self._account.divisors = set(_divisors(loss.grad_fn))
            if self._open:  # The model runs its own backward pass, as in a manual optimization.
                self._note_trained(self._open)
        original(tensors, *args, **kwargs)
        with self._context.guarded():
            for listener in self.after_backward:
                listener()


def _divisors(node: Any, depth: int = 6) -> Iterator[float]:
    """The Python numbers by which the last arithmetic on a loss divides."""
    name = type(node).__name__
    if depth and re.match("(Div|Mul|Add|Sub|Neg)Backward", name):
        divisor = getattr(node, "_saved_other", None) if name.startswith("Div") else None
        if isinstance(divisor, int | float):
            yield divisor
        elif divisor is not None and not divisor.dim() and divisor.element_size() == 8:
            yield divisor.item()
        for earlier, _ in node.next_functions[:2]:
            yield from _divisors(earlier, depth - 1)


def _has_dropout(model: torch.nn.Module) -> bool:
    return any(part.training and "Dropout" in type(part).__name__ for part in model.modules())


def _is_a_new_tensor(tensor: torch.Tensor) -> bool:
    """Neither a view of a parameter, nor one with elements that share memory."""
    base = getattr(tensor, "_base", None)
    is_own = base is None or not base.is_leaf
    return is_own and checksums.is_plain(tensor) and 0 not in tensor.stride()


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
    elif isinstance(value, torch.distributions.Distribution) or hasattr(
        value, "__dataclass_fields__"
    ):
        yield from _tensors(getattr(value, "__dict__", ()))


def _inputs(given: object) -> Inputs:
    tensors = [t for t in _tensors(given) if checksums.is_plain(t) and t.dim() and t.numel()]
    data = [tensor for tensor in tensors if not tensor.requires_grad]
    inputs = Inputs(is_data=bool(data))
    if tensors:
        first = (data or tensors)[0].detach().cpu()
        inputs.rows.extend(checksums.of_rows(data or tensors))
        numbers = torch.view_as_real(first) if first.is_complex() else first
        terms = numbers.double().reshape(len(first), -1).numpy().view(np.uint64)
        terms = (terms ^ (terms >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
        terms ^= terms >> np.uint64(29)
        inputs.total, inputs.size = int(terms.sum()), terms.size
        values, counts = np.unique(terms[:, [0, -1]], return_counts=True)
        inputs.edges = set(values[np.argsort(-counts)[:8]].tolist())
    return inputs
