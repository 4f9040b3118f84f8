"""Notices which random generators a job uses where ddplab cannot watch the numbers being drawn.

A dataset that flips images may draw from torch, from NumPy, or from a generator of its own. We do
not see those numbers, but we can see that a generator's state has changed:

    rank 0, loading samples 0 and 2:   state A -> state B
    rank 1, loading samples 1 and 3:   state A -> state B

Both ranks began in state A, so they flipped their different samples in the same way. One process
would not do that. Giving it the ranks' samples hides the difference, so the verdict must know.
"""

import contextlib
import gc
import pickle
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import compress, filterfalse
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ddplab._compare.records import GeneratorUse
from ddplab._record import checksums, private
from ddplab._record.patching import patch
from ddplab._trace.events import Stack

_TORCH = type(torch.default_generator)  # Simulated GPUs replace the name `torch.Generator`.
_KINDS = _TORCH, np.random.Generator, np.random.RandomState, random.Random


class Generators:
    """The generators that exist in this process now, and the states that they were last seen in."""

    def __init__(self, *, with_torch: bool) -> None:
        objects = gc.get_objects()
        defaults = [private.get(private.NUMPY_GENERATOR), private.get(private.PYTHON_GENERATOR)]
        if with_torch:
            # The garbage collector lists neither torch's generators nor a dict of such objects. So
            # we look inside the objects that it does list.
            inside = _of_types(gc.get_referents(*objects), {dict, _TORCH})
            unlisted = list(filterfalse(gc.is_tracked, inside))
            objects += unlisted + gc.get_referents(*unlisted)
            defaults.append(torch.default_generator)
        self._defaults = set(map(id, defaults))
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, _KINDS)}
        found = {id(one): one for one in [*defaults, *_of_types(objects, kinds)]}
        self._seen = {
            key: (one, checksums.of_generator(one)) for key, one in found.items() if _has_state(one)
        }

    def used(self, loader: Stack = ()) -> set[GeneratorUse]:
        """The generators whose states have changed since the last look."""
        uses = set()
        for key, (generator, before) in self._seen.items():
            if (after := checksums.of_generator(generator)) != before:
                self._seen[key] = generator, after
                uses.add(GeneratorUse(before, after, key in self._defaults, loader))
        return uses


def _of_types(objects: list[Any], types: set[type]) -> Iterator[Any]:
    """There can be millions of objects, so this runs no Python code for each one."""
    return compress(objects, map(types.__contains__, map(type, objects)))


def _has_state(generator: Any) -> bool:
    """SystemRandom has no state, and a DataLoader's worker cannot read a state on a GPU."""
    if isinstance(generator, _TORCH):
        return generator.device.type == "cpu"
    try:
        checksums.of_generator(generator)
    except AttributeError:  # Another thread is in its constructor, or was when this process forked.
        return False
    return not isinstance(generator, random.SystemRandom)


@dataclass
class FetchWatcher:
    """Watches the generators while a DataLoader makes the first batches of an epoch.

    That may happen in the loader's worker processes. So the watcher can be pickled, and it appends
    what it sees to a file.
    """

    path: Path
    loader: Stack
    own_worker_init_fn: Callable[[int], None] | None = None
    batches_left: int = 2  # A dataset may create its generator while it makes the first batch.

    def start_worker(self, worker_id: int) -> None:
        """This takes the place of the loader's `worker_init_fn`."""
        if self.own_worker_init_fn:
            self.own_worker_init_fn(worker_id)
        patch(private.FETCH_BY_INDEX, private.FETCH_FROM_STREAM)(self.fetch)

    def fetch(self, original: Any, /, *args: Any) -> Any:
        if not self.batches_left:
            return original(*args)
        self.batches_left -= 1
        generators, create = Generators(with_torch=True), np.random.default_rng
        new_states: set[int] = set()

        def created(*args: Any, **kwargs: Any) -> Any:  # Some datasets make one for each sample.
            new_states.add(checksums.of_generator(generator := create(*args, **kwargs)))
            return generator

        np.random.default_rng = created
        try:
            batch = original(*args)
        finally:
            np.random.default_rng = create
        uses = generators.used(self.loader)
        if new_states:  # Together, the batch's new generators count as one.
            uses.add(GeneratorUse(hash(frozenset(new_states)), 0, False, self.loader))
        if uses:
            with contextlib.suppress(OSError), self.path.open("ab", buffering=0) as file:
                file.write(pickle.dumps(uses))
        return batch


def read_uses(path: Path) -> set[GeneratorUse]:
    """Everything that the watchers of one rank have written."""
    uses: set[GeneratorUse] = set()
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        while file.peek(1):
            uses |= pickle.load(file)
    return uses
