"""Hooks on optimizers. What happens at a step is up to the leader or the follower.

The N ranks' side of a step: write it to the tape, while there is room.

One process's side of a step: compare it with the tape's, and then take that over.

Parameters and buffers by the names that they have without DDP's wrapper.
"""

import math
import pickle
import re
import sys
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ddplab._compare.capture import tape
from ddplab._compare.capture.context import Context, random_state
from ddplab._compare.capture.forwards import Forwards
from ddplab._compare.records import Gaps, Step
from ddplab._record import checksums
from ddplab._record.hooks import is_outermost
from ddplab._record.patching import patch

MOST_STEPS = 20_000
_MOST_ROWS = 2_000_000  # samples whose checksums are kept


class Role(Protocol):
    def start(self, number: int, parameters: list[Any]) -> None:
        """An optimizer has been made, for weights that were neither trained nor loaded."""

    def before(self, optimizer: Any, parameters: list[Any], backward: list[float]) -> None:
        """The gradients are ready. `backward` has their sums of squares as backward() left them."""

    def after(self, optimizer: Any, parameters: list[Any], is_plain: bool) -> Gaps | None:
        """The weights are updated. If `is_plain`, from those gradients and nothing else."""

    def finish(self) -> None: ...


class Steps:
    def __init__(self, context: Context, forwards: Forwards, role: Role) -> None:
        self._context, self._account = context, context.account
        self._forwards, self._role = forwards, role
        self.has_optimizer = False
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._made = self._rows = self._closures = self._random_state = 0
        self._backwards = -1  # the number of backward passes up to the last step
        self._stepped: set[int] = set()  # ids of optimizers that stepped since the last backward()
        self._squares: dict[int, float] = {}  # by parameter
        forwards.after_backward.append(self._after_backward)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        patch("torch.optim:Optimizer.__init__")(self._construct)
        patch("torch.nn:Module.load_state_dict")(self._load)

    def finish(self) -> None:
        self._forwards.end_step()
        self._role.finish()

    def _construct(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self.has_optimizer = True
        if self._context.is_on:
            with self._context.guarded():
                self._optimizers.add(optimizer)
                self._made += 1
                # After a load, other weights on one process may be the very bug.
                if not self._account.has_loaded and not self._account.count:
                    self._role.start(self._made, _parameters(optimizer))

    def _load(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._account.has_loaded = True
        return original(*args, **kwargs)

    def _after_backward(self) -> None:
        every = (p for optimizer in self._optimizers for p in _parameters(optimizer))
        taped = (p for p in every if self._context.rank == 0 or not checksums.is_plain(p))
        self._squares = {id(p): tape.squares(p.grad) for p in taped}

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if not self._context.is_on or not is_outermost(sys._getframe(1)):
            return None
        self._closures = 0
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._gradients_are_ready(optimizer)
            return None

        def run_closure() -> Any:  # Lightning runs its backward pass inside the closure.
            loss = closure()
            self._gradients_are_ready(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], run_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": run_closure}

    def _gradients_are_ready(self, optimizer: Any) -> None:
        self._closures += 1
        if self._closures > 1:  # An optimizer such as LBFGS calls its closure several times.
            return
        with self._context.guarded():
            parameters = _parameters(optimizer)
            for parameter in (p for p in parameters if p.is_floating_point()):
                self._forwards.note_dtype(parameter)
            self._inputs = self._forwards.end_step()
            squares = [self._squares.get(id(parameter), 0.0) for parameter in parameters]
            self._role.before(optimizer, parameters, squares)
            self._random_state = random_state()

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if not (self._context.is_on and self._closures and is_outermost(sys._getframe(1))):
            return
        with self._context.guarded():
            is_plain = self._closures == 1 and random_state() == self._random_state
            gaps = self._role.after(optimizer, _parameters(optimizer), is_plain)
            if self._closures > 1:
                self._forwards.end_step()
            self._count(optimizer, gaps)
            if self._context.part.rerun.redraws:
                torch.rand(1)
        until = self._context.part.rerun.until
        if until is not None and self._account.count > until:
            sys.exit()

    def _count(self, optimizer: Any, gaps: Gaps | None) -> None:
        account = self._account
        if len(account.losses) != self._backwards or id(optimizer) in self._stepped:
            account.iterations += 1
            self._backwards, self._stepped = len(account.losses), set()
        self._stepped.add(id(optimizer))
        self._rows += len(self._inputs.rows)
        # The ranks together have as many rows as one process.
        most = _MOST_ROWS // (self._context.part.leaders if self._context.part.leads else 1)
        if account.count < MOST_STEPS and (self._rows <= most or not account.steps):
            every = _parameters(optimizer)
            some = every[:: len(every) // 4 + 1]
            weights = sum(map(tape.squares, some)) if all(map(checksums.is_plain, some)) else None
            places = self._context.here(), self._forwards.backward
            account.steps.append(Step(account.iterations, *places, self._inputs, weights, gaps))
        account.count += 1


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")


def parameter_names(models: Iterable[torch.nn.Module], parameters: list[Any]) -> list[str]:
    known = {id(p): _WRAPPERS.sub("", n) for m in _by_size(models) for n, p in m.named_parameters()}
    names = [known.get(id(p), f"parameter {n}") for n, p in enumerate(parameters)]
    if len(set(names)) < len(names):  # Two models each have a `weight`.
        return [f"{name} (parameter {n})" for n, name in enumerate(names)]
    return names


def named_buffers(models: Iterable[torch.nn.Module]) -> dict[str, torch.Tensor]:
    """A name that several models have is left out, since either might be meant."""
    known = {
        id(buffer): (_WRAPPERS.sub("", name), buffer)
        for model in _by_size(models)
        for name, buffer in model.named_buffers()
        if checksums.is_plain(buffer) and not torch.nn.parameter.is_lazy(buffer)
    }
    alike: dict[str, list[torch.Tensor]] = {}
    for name, buffer in known.values():
        alike.setdefault(name, []).append(buffer)
    return {name: found[0] for name, found in alike.items() if len(found) == 1}


def _by_size(models: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """The largest come last, so that their names win over those within a part."""
    every = list(models)
    return sorted(every, key=lambda m: sum(1 for _ in m.modules())) if len(every) > 1 else every


class Leader:
    def __init__(self, context: Context, forwards: Forwards) -> None:
        self._context, self._forwards = context, forwards
        self._room: float = context.part.room
        self._has_ended = False
        self._entry: tape.Entry | None = None
        self._buffers: dict[str, int] = {}  # checksums, as on the tape

    def start(self, number: int, parameters: list[Any]) -> None:
        if all(map(tape.can_be_taped, parameters)) and self._takes_room(parameters, copies=1):
            with tape.path(self._context.part, self._context.rank, number).open("wb") as file:
                pickle.dump(tape.Entry(list(map(tape.piece, parameters))), file)

    def before(self, optimizer: Any, parameters: list[Any], backward: list[float]) -> None:
        account = self._context.account
        self._has_ended |= account.count > len(account.steps)
        if not all(map(tape.can_be_taped, parameters)):
            account.unfollowed = "a parameter is sharded in a way that ddplab cannot put together"
            self._has_ended = True
        self._has_ended = self._has_ended or not self._takes_room(parameters, copies=2)
        if self._has_ended:
            self._entry = None
            return
        self._entry = tape.Entry(list(map(tape.piece, parameters)), tape.settings(optimizer))
        for piece, parameter, squares in zip(self._entry.pieces, parameters, backward, strict=True):
            piece.before, piece.backward = tape.norm(piece.weights) ** 2, squares
            piece.gradient = None if parameter.grad is None else tape.copy(parameter.grad)

    def after(self, optimizer: Any, parameters: list[Any], is_plain: bool) -> None:
        if (entry := self._entry) is None:
            return
        for piece, parameter in zip(entry.pieces, parameters, strict=True):
            piece.weights = tape.view(parameter)
        if self._context.rank == 0:
            for name, buffer in named_buffers(self._forwards.models).items():
                if self._buffers.get(name) != (checksum := checksums.of_tensor(buffer)):
                    self._buffers[name], entry.buffers[name] = checksum, tape.view(buffer)
                    self._room -= entry.buffers[name].nbytes
        with tape.path(self._context.part, self._context.rank).open("ab") as file:
            pickle.dump(entry, file, pickle.HIGHEST_PROTOCOL)
        self._entry = None

    def finish(self) -> None:
        pass

    def _takes_room(self, parameters: list[Any], copies: int) -> bool:
        """Reserve room on the tape for these parameters, if this rank is to write them.

        It is not if they do not fit. Only rank 0 writes unsharded parameters.
        """
        is_sharded = any(hasattr(parameter.data, "to_local") for parameter in parameters)
        if self._context.rank and not is_sharded:
            return False
        size = copies * sum(tape.local(p).numel() * max(p.element_size(), 4) for p in parameters)
        size *= self._context.part.leaders if is_sharded else 1
        if size > self._room:
            return False
        self._room -= size
        return True


_NAMED = 3  # the most parameters that a finding names
_OF_AN_UPDATE = 0.01  # the relative difference allowed in an update from equal gradients
_OF_A_BUFFER = 1e-4  # and in a buffer


class Follower:
    def __init__(self, context: Context, forwards: Forwards) -> None:
        self._context, self._account, self._forwards = context, context.account, forwards
        self._tape = self._reader(None)
        self._step: tuple[tape.Entry, Gaps, list[str], list[tape.Array]] | None = None
        self._own_rates: list[Any] = []
        self._buffers: dict[str, tape.Array] = {}  # rank 0's
        self._first_buffers: dict[str, int] = {}
        self._noise = torch.Generator().manual_seed(0)

    def _reader(self, start: int | None) -> tape.Reader:
        part = self._context.part
        return tape.Reader(tape.path(part, rank, start) for rank in range(part.leaders))

    def start(self, number: int, parameters: list[Any]) -> None:
        reader = self._reader(number)
        entry = reader.next()
        reader.close()
        if entry and tape.fits(entry, parameters):
            for piece, parameter in zip(entry.pieces, parameters, strict=True):
                if not np.array_equal(piece.weights, tape.view(parameter), equal_nan=True):
                    # On a GPU, unlike here, DTensor gives each shard its own random numbers.
                    if piece.has_twin_shards and not self._context.part.is_rehearsal:
                        self._account.twin_shards = piece.shape, self._context.here()
                    self._account.adjust("gave one process the ranks' starting weights")
                    tape.put(piece.weights, parameter)

    def before(self, optimizer: Any, parameters: list[Any], backward: list[float]) -> None:
        self._step, entry = None, self._tape.next()
        if entry is None:
            return
        if not tape.fits(entry, parameters):
            theirs = sum(piece.weights.size for piece in entry.pieces)
            ours = sum(parameter.numel() for parameter in parameters)
            self._account.unfollowed = (
                f"rank 0's optimizer holds {theirs:,} weights, and one process's {ours:,}"
                if theirs != ours
                else "the optimizer's parameters have other shapes on one process"
            )
            self._tape.close()
            return
        weights = list(map(tape.copy, parameters))
        called = parameter_names(self._forwards.models, parameters)
        gaps = _gradient_gaps(entry, parameters, called, weights, backward)
        self._allow_for_a_scaled_rate(optimizer, entry.settings)
        for name, own in tape.settings(optimizer).items():
            if not math.isclose(entry.settings.get(name, own), own, rel_tol=1e-6):
                gaps.settings[name] = entry.settings[name], own
        for piece, parameter in zip(entry.pieces, parameters, strict=True):
            _take_gradient(piece, parameter)
        self._step = entry, gaps, called, weights

    def after(self, optimizer: Any, parameters: list[Any], is_plain: bool) -> Gaps | None:
        for group, rate in zip(optimizer.param_groups, self._own_rates, strict=False):
            group["lr"] = rate
        self._own_rates = []
        if self._step is None:
            self._go_on_alone(parameters)
            return None
        (entry, gaps, called, before), self._step = self._step, None
        every = zip(called, entry.pieces, parameters, before, strict=True)
        for name, piece, parameter, old in every:
            new = tape.view(parameter)
            if np.array_equal(piece.weights, new):
                continue
            gap, update = tape.norm(piece.weights - new), tape.norm(new - old)
            rounding = torch.finfo(parameter.dtype).eps * tape.norm(new)
            allowed = 0 if gaps.settings else _OF_AN_UPDATE * update + rounding
            is_sparse = parameter.grad is not None and parameter.grad.is_sparse
            if is_plain and not is_sparse and gap > allowed:
                gaps.updates[name] = gap / max(update, tape.norm(piece.weights - old))
            tape.put(piece.weights, parameter)
        gaps.buffers = self._differing_buffers(entry)
        return gaps

    def finish(self) -> None:
        self._tape.close()

    def _allow_for_a_scaled_rate(self, optimizer: Any, theirs: tape.Settings) -> None:
        """Use the ranks' learning rate for this step, if the job scales it with the global batch.

        The job does not know that we enlarged one process's batch, so its own rate is too small
        by that factor, or by the factor's square root.
        """
        scale, groups = self._account.scale, optimizer.param_groups
        rates = [rate for name, rate in theirs.items() if name.startswith("lr")]
        if scale == 1 or len(rates) != len(groups) or not any(rates):
            return
        for factor in (scale, math.sqrt(scale)):
            pairs = list(zip(groups, rates, strict=True))
            if all(math.isclose(factor * g["lr"], rate, rel_tol=1e-6) for g, rate in pairs):
                self._own_rates = [group["lr"] for group in groups]
                for group, rate in pairs:
                    group["lr"] = rate
                self._account.has_scaled_rate = True
                self._account.adjust(
                    f"gave one process the ranks' learning rate, {factor:.3g} times its own, "
                    "to go with that batch"
                )
                return

    def _differing_buffers(self, entry: tape.Entry) -> list[str]:
        self._buffers |= entry.buffers
        differing = []
        for name, buffer in named_buffers(self._forwards.models).items():
            checksum = checksums.of_tensor(buffer)
            if self._first_buffers.setdefault(name, checksum) != checksum:
                self._account.has_moving_buffers = True
            theirs, ours = self._buffers.get(name), tape.view(buffer)
            if theirs is None or theirs.shape != ours.shape or np.array_equal(theirs, ours):
                continue
            if tape.norm(theirs * 1.0 - ours) > _OF_A_BUFFER * tape.norm(ours):
                differing.append(name)
                if self._context.part.rerun.takes_buffers:
                    tape.put(theirs, buffer)
        return differing

    def _go_on_alone(self, parameters: list[Any]) -> None:
        """After a step that is not on the tape, note a sample of the weights.

        A rerun adds a rounding error to each such step. The distance between the two runs' samples
        then shows how far rounding alone makes this job drift.
        """
        if self._context.part.rerun.nudges:
            for data in map(tape.local, parameters):
                noise = torch.randn(data.shape, generator=self._noise).to(data.device)
                data.mul_(1 + torch.finfo(torch.float32).eps * noise)
        flat = (tape.local(p).reshape(-1) for p in parameters[:: len(parameters) // 16 + 1])
        self._account.weights = [w for data in flat for w in data[:64].abs().tolist()]


def _take_gradient(piece: tape.Piece, parameter: Any) -> None:
    """Replace the gradient with the ranks', so that the optimizers' states stay equal.

    Adam divides by a gradient's size, so a rounding error near zero would become a whole step.
    """
    if piece.gradient is None:
        parameter.grad = None
    elif parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    if parameter.grad is not None and not parameter.grad.is_sparse:
        tape.put(piece.gradient, parameter.grad)


def _gradient_gaps(
    entry: tape.Entry,
    parameters: list[Any],
    called: list[str],
    weights: list[tape.Array],
    backward: list[float],
) -> Gaps:
    gaps, changed, missing = {}, [], []
    theirs2 = ours2 = 0.0
    for name, piece, parameter, own in zip(called, entry.pieces, parameters, weights, strict=True):
        theirs = np.zeros_like(own) if piece.gradient is None else piece.gradient
        ours = np.zeros_like(own) if parameter.grad is None else tape.view(parameter.grad)
        if not np.isfinite(ours).all():  # NaN in both runs is no difference.
            is_bad = ~np.isfinite(theirs) & ~np.isfinite(ours)
            theirs, ours = np.where(is_bad, 0, theirs), np.where(is_bad, 0, ours)
        gap, their_norm, our_norm = map(tape.norm, (theirs - ours, theirs, ours))
        gaps[name] = math.inf if math.isnan(gap) else gap
        theirs2, ours2 = theirs2 + their_norm**2, ours2 + our_norm**2
        if our_norm and not their_norm:
            missing.append(name)
        if abs(tape.norm(own) ** 2 - piece.before) > 1e-5 * piece.before:
            changed.append(name)
    whole = math.hypot(*gaps.values())
    product = (theirs2 + ours2 - whole**2) / 2  # the gradients' inner product
    is_parallel = product**2 > (1 - 1e-4) * theirs2 * ours2 > 0
    their_norms, our_norms = np.sqrt([piece.backward for piece in entry.pieces]), np.sqrt(backward)
    then, our_then = tape.norm(their_norms), tape.norm(our_norms)
    return Gaps(
        theirs=math.sqrt(theirs2),
        ours=math.sqrt(ours2),
        gradients=dict(sorted(gaps.items(), key=lambda pair: -pair[1])[:_NAMED]),
        gradient=whole,
        differing=sum(gap >= 0.01 * whole for gap in gaps.values()),
        ratio=product / ours2 if is_parallel else None,
        backward_ratio=then / our_then if our_then else None,
        backward_gap=tape.norm(their_norms - our_norms) / our_then if our_then else math.inf,
        is_edited=not (_is_close(then**2, theirs2) and _is_close(our_then**2, ours2)),
        changed_before=changed,
        missing=[name for name in missing if gaps[name] >= 0.01 * whole],
    )


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5)
