"""Wraps a function of torch or Python, so that ddplab's code runs whenever the function is called.

    @patch("torch.distributed:barrier")
    def barrier(original, /, *args, **kwargs):
        print("before the barrier")
        return original(*args, **kwargs)

Use `patch` wherever you can. It keeps the function's name and signature, keeps torch.compile out of
the wrapper, and remembers the original. The recorder and the simulated GPUs also change torch and
Python in these ways, which `applied` does not list:

- They use hooks where those exist, and so need no patch: dispatcher kernels, optimizer and module
  hooks, a TorchFunctionMode, a deserializer, an import finder, and `sys.settrace`.
- The modules in startup/ cannot import ddplab, so they assign `sys.exit`, `TCPStore.__init__` and a
  loader's `exec_module` themselves.
- `_fake_cuda` assigns whatever has no original to call. That is most of `torch.cuda`,
  SyncBatchNorm's kernels, `Tensor.__init__` and `torch.cpu.Stream.synchronize`.
- `_fake_cuda` also assigns classes and properties, since `patch` wraps only functions. Those are
  `torch.Generator`, `torch.FloatTensor` and its like, `UntypedStorage.device` and
  `DeviceMesh.device_type`.
- An attribute such as `torch.cuda.is_available` must differ between the user's code and torch's.
  That takes `cpython.override_for_callers`.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ddplab._record import private


class Patch(NamedTuple):
    owner: object
    name: str
    original: Any


applied: list[Patch] = []  # A benchmark uses this list to undo the patches for a while.


def patch(*targets: str) -> Callable[[Callable[..., Any]], None]:
    """Wrap each "module:Class.function". The replacement gets the original, then the arguments.

    Inside the replacement, the frame of the caller is `sys._getframe(2)`, since frame 1 is the
    wrapper.
    """

    def apply(replacement: Callable[..., Any]) -> None:
        for target in targets:
            module, _, path = target.partition(":")
            outer, _, name = path.rpartition(".")
            owner = private.get(f"{module}:{outer}")
            original = getattr(owner, name)
            setattr(owner, name, _wrap(original, replacement))
            applied.append(Patch(owner, name, original))

    return apply


def _wrap(original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return never_compile(patched)


def nothing(*_: object, **__: object) -> None:
    """A replacement for a torch function that should do nothing."""


def never_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like torch.compiler.disable, but without its imports, which take seconds."""
    with contextlib.suppress(AttributeError):  # Some versions of torch lack these names.
        skip = private.get(private.FRAME_ACTION).SKIP
        strategy = private.get(private.FRAME_STRATEGY)(skip, skip)
        private.get(private.SET_FRAME_STRATEGY)(function.__code__, strategy)
    return function
