"""Gives the reference run the random numbers that the ranks drew in each training step.

A diffusion model adds noise to each sample with `torch.randn_like(x)`. On two ranks with 4 samples
each, that line makes two tensors of 4 rows. On one process, it makes one tensor of 8 other rows,
and the gradients differ although the job is correct. So the ranks save what they draw. The
reference run draws as usual, and we then overwrite its 8 rows with the ranks' 4 and 4.

Every random function of torch ends in one of a few operators, such as `aten::normal_`, whichever
generator it is given. We wrap the kernels of those operators, so other operators are not slowed.

Only lines that draw in most steps are replayed. A line that shuffles the data once in an epoch is
left alone, because ranks that shuffle differently are a bug that we want to find.

Some draws have no equivalent on one process. With mixup, each rank draws one weight for its whole
batch, and pairs its own samples at random. We then note that the step's draws did not match.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ddplab._compare.capture import tape
from ddplab._compare.capture.context import Context
from ddplab._compare.capture.forwards import ForwardHooks
from ddplab._compare.capture.generators import Generators
from ddplab._compare.records import Randomness
from ddplab._record import private
from ddplab._trace.events import Stack

# Each of these operators returns the tensor that it has filled with random numbers.
_OPERATORS = (
    *("uniform_", "normal_", "random_", "bernoulli_", "exponential_", "geometric_", "cauchy_"),
    *("log_normal_", "normal", "bernoulli", "multinomial", "poisson", "binomial", "randperm"),
    *("_standard_gamma", "_sample_dirichlet"),
)
_MOST_USES = 2000  # We keep this many uses of NumPy's and Python's generators.
# One step's draws. The key is the line that drew, and how many backward passes of that step had
# already run, which is above 0 with gradient accumulation.
_Draws = dict[tuple[Stack, int], list[tape.Array]]


class DrawHooks:
    def __init__(self, context: Context, forwards: ForwardHooks) -> None:
        self._context, self._forwards, self._config = context, forwards, context.config
        self._store = tape.Store(context, "draws")
        self._library: torch.library.Library | None = None
        self._is_paused = False
        self._randomness = Randomness()
        self._outside_torch: Generators | None = None
        self._searches_left = 0
        self._micro_batch = 0
        self._drawn: _Draws = {}  # A reference run uses only the lengths of these lists.
        # In a reference run, these are each rank's draws for this step, and its place in its file.
        self._saved: list[_Draws] = []
        self._positions = [0] * self._config.distributed_world_size
        self._used: set[int] = set()  # These are the ids of the saved draws that were replayed.
        forwards.before_forward.append(self._before_forward)
        forwards.after_backward.append(self._after_backward)

    def start(self) -> None:
        """Begin to watch. Call this once there is an optimizer, since earlier draws are set-up."""
        if self._config.rerun.probe:
            return
        self._outside_torch, self._searches_left = Generators(with_torch=False), 2
        if self._library:
            return
        # torch unregisters the kernels when the Library is freed, so we keep it.
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings(action="ignore"):  # torch warns that we replace kernels.
            for operator, device in _kernels():
                original = torch.library.get_kernel(operator, device)
                is_permutation = operator.name().startswith("aten::randperm")
                kernel = functools.partial(self._draw, original, is_permutation)
                self._library.impl(operator, kernel, device, with_keyset=True)
        self._load_step()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore all draws inside this block. A DataLoader's draws are `loaders.py`'s business."""
        self._look_outside_torch()
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused
            if self._outside_torch:
                self._outside_torch.used()

    def note_random_batch(self) -> None:
        self._randomness.has_random_batch = True

    def end_step(self) -> Randomness:
        """Say what was drawn for the step that is about to be taken, and start the next one."""
        found, sites = self._randomness, self._config.alignment.draw_sites
        self._context.record.draw_sites.update({site for site, _ in self._drawn})
        if self._config.is_capture:
            self._store.write(self._drawn)
        for saved in self._saved:
            replayable = (draws for (site, _), draws in saved.items() if site in sites)
            found.is_unmatched |= any(id(d) not in self._used for ds in replayable for d in ds)
        self._randomness, self._drawn, self._used, self._micro_batch = Randomness(), {}, set(), 0
        self._load_step()
        return found

    def _load_step(self) -> None:
        if self._config.alignment.draw_sites:
            read = [self._store.read(*place) for place in enumerate(self._positions)]
            self._saved = [draws or {} for draws, _ in read]
            self._positions = [position for _, position in read]

    def _before_forward(self) -> None:
        self._look_outside_torch()
        if self._searches_left:  # The job may have made more generators after its optimizer.
            self._searches_left -= 1
            self._outside_torch = Generators(with_torch=False)

    def _after_backward(self) -> None:
        self._look_outside_torch()
        self._micro_batch += 1

    def _look_outside_torch(self) -> None:
        """Notice whether a generator of NumPy or Python was used. We cannot replay those draws."""
        if self._is_paused or not self._outside_torch:
            return
        for use in self._outside_torch.used():
            if len(self._context.record.generator_uses) < _MOST_USES:
                self._context.record.generator_uses.add(use)
            if use.is_default:
                self._note_source(())
            elif self._forwards.is_before_backward:
                self._randomness.has_own_generator = True

    def _note_source(self, site: Stack) -> None:
        found = self._randomness
        is_after = self._forwards.is_before_backward
        (found.after_forward if is_after else found.before_forward).add(site)

    def _draw(self, original: Any, is_permutation: bool, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_paused or not self._context.is_recording:
            return original.call_boxed(*args, **kwargs)
        self._is_paused = True  # One random operator may call another.
        try:
            result = original.call_boxed(*args, **kwargs)
        finally:
            self._is_paused = False
        with self._context.guarded(), private.get(private.WITHOUT_MODES)():
            if site := self._context.here():
                self._save_or_replace(result, site, is_permutation)
        return result

    def _save_or_replace(self, result: torch.Tensor, site: Stack, is_permutation: bool) -> None:
        self._note_source(site)
        earlier = self._drawn.setdefault((site, self._micro_batch), [])
        if self._config.is_capture:
            if self._store.reserve([result]):
                earlier.append(tape.copy(result))
        elif site in self._config.alignment.draw_sites:
            values = self._counterpart(tape.view(result), site, len(earlier), is_permutation)
            earlier.append(None)
            self._randomness.was_replayed = True
            if values is None:
                self._randomness.is_unmatched = True
            else:
                tape.put(values, result)

    def _counterpart(
        self, own: tape.Array, site: Stack, number: int, is_permutation: bool
    ) -> tape.Array | None:
        """What the ranks drew in place of `own`, which is this line's draw `number`."""

        def saved(rank: int, micro_batch: int) -> tape.Array | None:
            draws = self._saved[rank].get((site, micro_batch), [])
            return draws[number] if number < len(draws) else None

        ranks = range(len(self._saved))
        parts = [part for rank in ranks if (part := saved(rank, self._micro_batch)) is not None]
        values = None
        are_equal = all(np.array_equal(part, parts[0]) for part in parts)
        if parts and are_equal and parts[0].shape == own.shape:
            values = parts[0]  # The ranks drew the same numbers, as for a global batch.
        elif parts and not is_permutation:  # Two permutations of 4 are no permutation of 8.
            values = _joined(parts, own, self._config.alignment.is_interleaved)
            if are_equal and values is not None:
                has_fractions = parts[0].dtype.kind == "f" and (parts[0] % 1).any()
                self._randomness.repeated_on_ranks[site] = bool(has_fractions)
        if values is None:
            # The reference run may go through the ranks' batches one after the other.
            micro_batch, rank = divmod(self._micro_batch, len(ranks))
            if (values := saved(rank, micro_batch)) is None or values.shape != own.shape:
                return None
            parts = [values]
        self._used.update(map(id, parts))
        return values


def _joined(parts: list[tape.Array], own: tape.Array, is_interleaved: bool) -> tape.Array | None:
    """Join the ranks' draws along the dimension in which their sizes add up to the size of `own`.

    A rank's draw may be shorter in another dimension, if its batch was padded to a shorter length.
    The rest of those rows belongs to padding, and keeps the values of `own`.
    """
    if any(part.ndim != own.ndim or np.greater(part.shape, own.shape).any() for part in parts):
        return None
    totals = np.sum([part.shape for part in parts], axis=0)
    axis = next((axis for axis in range(own.ndim) if totals[axis] == own.shape[axis]), None)
    if axis is None:
        return None
    whole, start = own.copy(), 0
    for rank, part in enumerate(parts):
        block = list(map(slice, part.shape))
        block[axis] = slice(start, start := start + part.shape[axis])
        if is_interleaved:
            block[axis] = slice(rank, None, len(parts))
        if whole[tuple(block)].shape != part.shape:
            return None
        whole[tuple(block)] = part
    return whole


def _kernels() -> Iterator[tuple[Any, str]]:
    """Each form of the random operators, with each device for which it has a kernel of its own."""
    has_kernel = private.get(private.HAS_KERNEL)
    for packet in (getattr(torch.ops.aten, name) for name in _OPERATORS):
        for operator in (getattr(packet, form) for form in packet.overloads()):
            for device in ("CPU", "CUDA"):
                if has_kernel(operator.name(), device):
                    yield operator, device
