"""A GPU has a random generator of its own, so dropout there does not move a shuffle on the CPU.

Ours is a second CPU generator. Its numbers are not those that CUDA would draw.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ddplab._fake_cuda.callers import believes
from ddplab._fake_cuda.marks import PROBABLY_CPU, Marks
from ddplab._record.patching import patch

_Generator = torch.Generator
_APART = 0x9E3779B9  # so that one seed gives the two devices different numbers


class _AnyGenerator(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Generator)


class Generator(_Generator, metaclass=_AnyGenerator):
    """As torch.Generator, which cannot be made for a device that is not there."""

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
    def in_place_of_the_cpus(self) -> Iterator[None]:
        cpus = torch.default_generator.get_state()
        torch.default_generator.set_state(self._generator.get_state())
        try:
            yield
        finally:
            self._generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(cpus)

    def install(self) -> None:
        torch.Generator = Generator  # type: ignore[misc]

        # Activation checkpointing saves the random state to repeat a layer's dropout. torch sees no
        # GPU, so it saves only the CPU's state. We append the pretend GPU's to that.
        @patch("torch:get_rng_state")
        def get_state(original: Any) -> torch.Tensor:
            state = self._on_the_cpu(original())
            return state if believes(sys._getframe(2)) else torch.cat([state, self._state()])

        @patch("torch:set_rng_state")
        def set_state(original: Any, new_state: torch.Tensor) -> None:
            if len(new_state) == 2 * len(self._state()):
                new_state, gpus = (half.clone() for half in new_state.chunk(2))
                self._generator.set_state(gpus)
            original(new_state)

    def functions(self, count: int) -> dict[str, Callable[..., object]]:
        """Those of torch.cuda.random."""

        def manual_seed(seed: int) -> None:
            self._generator.manual_seed(int(seed) ^ _APART)

        def set_state(new_state: torch.Tensor, device: object = None) -> None:
            if len(new_state) == len(self._state()):  # and not a real GPU's, from a checkpoint
                self._generator.set_state(new_state)

        def set_states(new_states: list[torch.Tensor]) -> None:
            set_state(new_states[min(self._marks.current, len(new_states) - 1)])

        return {
            "manual_seed": manual_seed,
            "manual_seed_all": manual_seed,
            "seed": self._generator.seed,
            "seed_all": self._generator.seed,
            "initial_seed": lambda: self._generator.initial_seed() ^ _APART,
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
