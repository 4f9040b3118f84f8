"""Hooks on forward and backward passes, which find out what each step trained on.

Every module call is intercepted. The outermost call of a module with parameters counts as a forward
pass of a model, and its inputs are checksummed. If a backward pass later comes back through its
output, the job trained on those inputs. Otherwise the forward pass was an evaluation, whether or
not the job used `torch.no_grad()`.
"""

import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ddplab._compare.capture.context import Context, random_state
from ddplab._compare.records import FINE_TO_COARSE, ModelInputs, Precision
from ddplab._record import checksums, private
from ddplab._record.patching import patch
from ddplab._trace.events import Stack

_MAX_EVALUATED = 100_000  # We keep the checksums of at most this many evaluated samples.
_MAX_FORWARDS = 4096  # We keep at most this many forward passes between two optimizer steps.
_PRECISIONS: dict[torch.dtype, Precision] = {getattr(torch, name): name for name in FINE_TO_COARSE}


@dataclass
class Forward:
    """One forward pass of a whole model."""

    number: int  # Forward passes count from 1, from the start of the job.
    model_id: int
    inputs: ModelInputs
    random_state: int  # This is a checksum of the random generators when the pass began.
    was_trained_on: bool = False  # A backward pass has come back through this pass's output.


@dataclass
class _SinceLastStep:
    # These forward passes ran with gradients enabled.
    forwards: deque[Forward] = field(default_factory=lambda: deque(maxlen=_MAX_FORWARDS))
    has_evaluated: bool = False  # A model was called with gradients switched off.


class ForwardHooks:
    def __init__(self, context: Context) -> None:
        self._context, self._record = context, context.record
        self.models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self.recent = _SinceLastStep()
        self.count = self.evaluations = 0
        self.backward_stack: Stack = ()
        self.after_backward: list[Callable[[], None]] = []
        self._current: Forward | None = None
        self._last_inputs = ModelInputs()
        self._noise = torch.Generator().manual_seed(0)
        # This function of torch's returns -1 unless a backward pass is running.
        self._backward_pass_id = private.get(private.BACKWARD_PASS)
        patch(private.CALL_MODULE)(self._call_module)
        patch("torch.autograd:backward")(self._run_backward)

    def note_batchnorm(self) -> None:
        """Record that BatchNorm is using the current batch's statistics."""
        if self._current and self._current.inputs.batchnorm_stack is None:
            self._current.inputs.batchnorm_stack = self._context.here()

    def end_step(self) -> ModelInputs:
        """Sum up the inputs that were trained on since the last step, and start a new step.

        If a second optimizer steps right after the first, its step gets the same inputs.
        """
        trained = [forward for forward in self.recent.forwards if forward.was_trained_on]
        for forward in (forward for forward in self.recent.forwards if not forward.was_trained_on):
            self._note_evaluated(forward.inputs.samples)
        self.recent = _SinceLastStep()
        if not trained:
            return self._last_inputs
        first = trained[0].inputs
        self._last_inputs = inputs = ModelInputs(is_data=first.is_data, stack=first.stack)
        for forward in trained:
            inputs.drew_random_numbers |= forward.inputs.drew_random_numbers
            if inputs.batchnorm_stack is None:
                inputs.batchnorm_stack = forward.inputs.batchnorm_stack
            # Count only the first model's inputs, since later models may be fed its outputs.
            if forward.model_id == trained[0].model_id:
                inputs.samples += forward.inputs.samples
                inputs.hash_sum += forward.inputs.hash_sum
                inputs.element_count += forward.inputs.element_count
                inputs.padding_hashes |= forward.inputs.padding_hashes
        return inputs

    def _call_module(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._context.is_recording or self._backward_pass_id() != -1:
            return original(module, *args, **kwargs)
        is_outermost = self._current is None and next(module.parameters(), None) is not None
        if is_outermost:
            with self._context.guarded():
                self._begin_forward(module, (args, kwargs))
        try:
            output = original(module, *args, **kwargs)
            with self._context.guarded():
                self._note_output(module, output, is_outermost)
        finally:
            if is_outermost:
                self._current = None
        return output

    def _begin_forward(self, model: Any, arguments: object) -> None:
        self.models.add(model)
        self.count += 1
        if self._context.config.rerun.shifts_random_state and _has_dropout(model):
            torch.rand(1)  # This changes which random numbers the dropout layers get.
        if torch.is_grad_enabled():
            inputs = _checksum_inputs(arguments)
            inputs.stack = self._context.here()
            self._current = Forward(self.count, id(model), inputs, random_state())
            self.recent.forwards.append(self._current)
            return
        self._current = Forward(self.count, id(model), ModelInputs(), 0)
        self.recent.has_evaluated = True
        self.evaluations += 1
        if len(self._record.evaluated_samples) < _MAX_EVALUATED:
            self._note_evaluated(checksums.of_rows(arguments))

    def _note_evaluated(self, samples: Any) -> None:
        evaluated = self._record.evaluated_samples
        evaluated.extend(samples[: _MAX_EVALUATED - len(evaluated)])

    def _note_output(self, module: Any, output: object, is_outermost: bool) -> None:
        """Inspect the output of any module, whether it is a whole model or one of its layers."""
        if (forward := self._current) is None:
            return
        leaves = checksums.leaves(output)
        tensors = [t for t in leaves if isinstance(t, torch.Tensor) and t.is_floating_point()]
        for tensor in tensors:
            self.note_dtype(tensor)
        results = [tensor for tensor in tensors if tensor.grad_fn is not None]
        gets_noise = forward.number in self._context.config.rerun.noisy_forwards
        if gets_noise and next(module.parameters(recurse=False), None) is not None:
            for tensor in filter(_is_a_new_tensor, results):
                noise = torch.randn(tensor.shape, generator=self._noise).to(tensor)
                tensor.data.add_(2 * noise * tensor.data.abs().mean())
        if is_outermost:  # A hook on each output tells us if a backward pass comes through.
            for tensor in results:
                tensor.register_hook(lambda _: self._note_trained(forward))

    def note_dtype(self, tensor: torch.Tensor) -> None:
        """Keep track of the coarsest dtype in use, which decides the comparison's tolerances."""
        precision = _PRECISIONS.get(tensor.dtype, "bfloat16")
        # A GPU may compute float32 with TF32, which has only as many digits as float16.
        if tensor.is_cuda and precision == "float32":
            precision = "float16"
        if precision != self._record.precision:
            self._record.precision = max(
                self._record.precision, precision, key=FINE_TO_COARSE.index
            )

    def _note_trained(self, forward: Forward) -> None:
        if not forward.was_trained_on:
            forward.was_trained_on = True
            forward.inputs.drew_random_numbers = random_state() != forward.random_state
            self._record.trained_forwards.add(forward.number)

    def _run_backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not self._context.is_recording or self._backward_pass_id() != -1:
            original(tensors, *args, **kwargs)
            return
        with self._context.guarded():
            self.backward_stack = self._context.here()
            loss = next(iter(checksums.tensors_in(tensors)), None)
            is_scalar = loss is not None and loss.numel() == 1 and loss.is_floating_point()
            self._record.losses.append(loss.item() if loss is not None and is_scalar else np.nan)
            if loss is not None and len(self._record.losses) == 1:
                self._record.loss_divisors = set(_divisors(loss.grad_fn))
            # The model may call backward() inside forward(), as in Lightning's manual optimization.
            if self._current:
                self._note_trained(self._current)
        original(tensors, *args, **kwargs)
        with self._context.guarded():
            for listener in self.after_backward:
                listener()


def _divisors(node: Any, depth: int = 6) -> Iterator[float]:
    """The Python numbers by which a loss was divided, read from the end of its autograd graph."""
    name = type(node).__name__
    if depth and re.match("(Div|Mul|Add|Sub|Neg)Backward", name):
        divisor = getattr(node, "_saved_other", None) if name.startswith("Div") else None
        if isinstance(divisor, int | float):
            yield divisor
        # Autograd may have saved the Python number as a float64 or int64 tensor.
        elif divisor is not None and not divisor.dim() and divisor.element_size() == 8:
            yield divisor.item()
        for earlier, _ in node.next_functions[:2]:
            yield from _divisors(earlier, depth - 1)


def _has_dropout(model: torch.nn.Module) -> bool:
    return any(part.training and "Dropout" in type(part).__name__ for part in model.modules())


def _is_a_new_tensor(tensor: torch.Tensor) -> bool:
    """Whether noise can safely be added to the tensor in place.

    The tensor must not be a view of a parameter, and its elements must not share memory.
    """
    base = getattr(tensor, "_base", None)
    is_own = base is None or not base.is_leaf
    return is_own and checksums.is_plain(tensor) and 0 not in tensor.stride()


def _checksum_inputs(arguments: object) -> ModelInputs:
    """Checksum a model's arguments. Tensors that require no gradient are taken to be the data."""
    tensors = [t for t in checksums.tensors_in(arguments) if t.dim() and t.numel()]
    data = [tensor for tensor in tensors if not tensor.requires_grad]
    inputs = ModelInputs(is_data=bool(data))
    if tensors:
        first = (data or tensors)[0].detach().cpu()
        inputs.samples.extend(checksums.of_rows(data or tensors))
        numbers = torch.view_as_real(first) if first.is_complex() else first
        hashes = numbers.double().reshape(len(first), -1).numpy().view(np.uint64)
        # Scramble each element's bits, so that different elements are unlikely to have equal sums.
        hashes = (hashes ^ (hashes >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
        inputs.hash_sum, inputs.element_count = int(hashes.sum()), hashes.size
        # Padding sits at the start or the end of a row, so keep the commonest values found there.
        values, counts = np.unique(hashes[:, [0, -1]], return_counts=True)
        inputs.padding_hashes = set(values[np.argsort(-counts)[:8]].tolist())
    return inputs
