"""Gives the simulated GPU its own random number generator, as a real GPU has.

On real hardware, dropout on the GPU does not change the next shuffle on the CPU. If both used one
generator here, ranks that should shuffle alike could drift apart. So a second CPU generator plays
the part of the GPU's. Its numbers are not those that CUDA would draw.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ddplab._fake_cuda.callers import sees_gpus
from ddplab._fake_cuda.marks import PROBABLY_CPU, Marks
from ddplab._record.patching import patch

_Generator = torch.Generator
# We mix this into the GPU's seed, so that one seed gives the CPU and the GPU different numbers.
_SEED_MASK = 0x9E3779B9


class _AnyGenerator(type(_Generator)):  # type: ignore[misc]
    """Keeps `isinstance(x, torch.Generator)` true for torch's real generators."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Generator)


class Generator(_Generator, metaclass=_AnyGenerator):
    """Replaces torch.Generator, so that `torch.Generator("cuda")` works without a GPU."""

    asked: torch.device

    def __new__(cls, device: Any = "cpu") -> Any:
        if torch.device(device).type != "cuda":
            return _Generator(device)
        generator = super().__new__(cls)
        generator.asked = torch.device(device)
        return generator

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.asked


class GpuGenerator:
    def __init__(self, marks: Marks) -> None:
        self._marks, self._generator = marks, _Generator()
        self._generator.seed()

    @contextlib.contextmanager
    def as_default(self) -> Iterator[None]:
        """Inside this block, random functions draw from the GPU's generator and not the CPU's."""
        cpu_state = torch.default_generator.get_state()
        torch.default_generator.set_state(self._generator.get_state())
        try:
            yield
        finally:
            self._generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(cpu_state)

    def install(self) -> None:
        torch.Generator = Generator  # type: ignore[misc]

        # Activation checkpointing saves the random state to repeat a layer's dropout. torch sees no
        # GPU, so it saves only the CPU's state. We append the simulated GPU's state to that.
        @patch("torch:get_rng_state")
        def get_state(original: Any) -> torch.Tensor:
            state = self._on_the_cpu(original())
            return state if sees_gpus(sys._getframe(2)) else torch.cat([state, self._state()])

        @patch("torch:set_rng_state")
        def set_state(original: Any, new_state: torch.Tensor) -> None:
            if len(new_state) == 2 * len(self._state()):
                new_state, gpu_state = (half.clone() for half in new_state.chunk(2))
                self._generator.set_state(gpu_state)
            original(new_state)

    def functions(self, count: int) -> dict[str, Callable[..., object]]:
        """Replacements for the functions of torch.cuda.random, by name."""

        def manual_seed(seed: int) -> None:
            self._generator.manual_seed(int(seed) ^ _SEED_MASK)

        def set_state(new_state: torch.Tensor, device: object = None) -> None:
            # A checkpoint may hold the state of a real GPU, which has another length. Ignore that.
            if len(new_state) == len(self._state()):
                self._generator.set_state(new_state)

        def set_states(new_states: list[torch.Tensor]) -> None:
            set_state(new_states[min(self._marks.current, len(new_states) - 1)])

        return {
            "manual_seed": manual_seed,
            "manual_seed_all": manual_seed,
            "seed": self._generator.seed,
            "seed_all": self._generator.seed,
            "initial_seed": lambda: self._generator.initial_seed() ^ _SEED_MASK,
            "get_rng_state": lambda device=None: self._state(),
            "get_rng_state_all": lambda: [self._state() for _ in range(count)],
            "set_rng_state": set_state,
            "set_rng_state_all": set_states,
        }

    def _state(self) -> torch.Tensor:
        return self._on_the_cpu(self._generator.get_state())

    def _on_the_cpu(self, state: torch.Tensor) -> torch.Tensor:
        self._marks.put(state, PROBABLY_CPU)
        return state
