"""What to run and how: checked in the launching process, and sent to the ranks."""

import math
import numbers
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

from ddplab._compare.facts import Part
from ddplab._diagnose.kinds import kinds_to_ignore
from ddplab._launcher import system
from ddplab._launcher.notebook.settings import Settings
from ddplab._record.sources import Sources
from ddplab._trace.errors import InputError, LaunchError
from ddplab._trace.events import Stack
from ddplab._trace.faults import Fault, Link, checked_faults
from ddplab._trace.user_files import library_paths

MOST_RANKS = 64
ITS_OWN, OURS = "its own", "ours"  # who starts a script's ranks, as written in `Folder.decision`
START_UP = 300.0  # seconds that ranks get to start and find each other, whatever the timeout


@dataclass
class Options:
    world_size: int
    timeout: float = 30
    deadline: float | None = None
    let_hang: bool = False
    fresh: bool | None = None
    ignore: tuple[str, ...] = ()
    backend: str = "gloo"
    device: str = "cpu"
    libraries: tuple[str, ...] = ()
    faults: tuple[Fault, ...] = ()
    link: Link | None = None
    rehearse: bool = False

    def __post_init__(self) -> None:
        size: object = self.world_size
        if isinstance(size, bool) or not isinstance(size, numbers.Integral):
            raise TypeError(f"The world size must be a whole number, not {size!r}.")
        self.world_size = int(size)
        if not 1 <= self.world_size <= MOST_RANKS:
            raise InputError(f"The world size must be from 1 to {MOST_RANKS}, not {size}.")
        self.timeout = _seconds("timeout", self.timeout)
        if self.deadline is not None:
            self.deadline = _seconds("deadline", self.deadline)
        self.ignore = kinds_to_ignore(self.ignore)
        self.libraries = library_paths(self.libraries)
        self.faults = checked_faults(self.faults, self.world_size)
        if not isinstance(self.link, Link | None):
            raise TypeError(f"link must be a ddplab.Link(bandwidth, latency), not {self.link!r}.")
        if self.rehearse and (self.backend, str(self.device)) != ("gloo", "cpu"):
            raise InputError(
                "A rehearsal pretends its GPUs and NCCL. Leave backend and device out."
            )
        self._check_hardware()
        if self.link and self.backend != "gloo":
            raise InputError('A link is emulated only with backend="gloo".')
        if self.fresh is None:
            self.fresh = is_fresh_the_default() or self.device == "cuda"
        elif not self.fresh and not system.CAN_FORK:
            raise InputError("Warm starts need Linux. Leave fresh out, or pass fresh=True.")

    def _check_hardware(self) -> None:
        self.device = str(self.device)
        if self.backend not in ("gloo", "nccl"):
            raise InputError(f'backend must be "gloo" or "nccl", not {self.backend!r}.')
        if self.device not in ("cpu", "cuda"):
            raise InputError(f'device must be "cpu" or "cuda", not {self.device!r}.')
        if self.backend == "nccl":
            self.device = "cuda"
        if self.device == "cuda":
            import torch

            has_nccl = torch.distributed.is_nccl_available()
            if reason := refusal(
                self.backend, self.world_size, torch.cuda.device_count(), has_nccl
            ):
                raise LaunchError(reason)


def is_fresh_the_default() -> bool:
    return os.environ.get("DDPLAB_FRESH") == "1" or not system.CAN_FORK


def refusal(backend: str, world_size: int, gpus: int, has_nccl: bool) -> str | None:
    """Why a launch on CUDA cannot work with this hardware, and what would."""
    if gpus == 0:
        asked = 'backend="nccl"' if backend == "nccl" else 'device="cuda"'
        return (
            f"{asked} needs a CUDA GPU, and this PyTorch sees none. "
            'Use backend="gloo" with device="cpu", the defaults.'
        )
    shared = 'backend="gloo" with device="cuda", where ranks may share a GPU.'
    if backend == "nccl" and not has_nccl:
        return f"This PyTorch was built without NCCL. Use {shared}"
    if backend == "nccl" and gpus < world_size:
        return (
            f"NCCL takes one GPU a rank: {world_size} ranks, but only {gpus} here. "
            f"Use world_size={gpus}, or {shared}"
        )
    return None


def _seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive, finite number of seconds, not {value}.")
    return float(value)


def environment() -> dict[str, str]:
    # One thread a rank unless the user says otherwise, as under torchrun.
    variables = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONUNBUFFERED": "1"}
    variables.pop("DDPLAB_RECORD", None)  # Our own ranks are recorded anyway.
    return variables


@dataclass
class Job:
    """A pickled function, or else a script or module with its arguments in `argv`."""

    options: Options
    sources: Sources
    function: bytes | None = None
    is_module: bool = False
    part: Part | None = None  # this launch's part in a comparison
    notebook: Settings | None = None  # set if the ranks are to behave like the notebook
    argv: list[str] = field(default_factory=lambda: list(sys.argv))
    path: list[str] = field(default_factory=lambda: [str(entry) for entry in sys.path])
    cwd: str = field(default_factory=os.getcwd)
    environ: dict[str, str] = field(default_factory=environment)
    owner: int = field(default_factory=os.getpid)


class Plan(Struct):
    """How many ranks a script starts itself, and where."""

    size: int
    stack: Stack  # where it starts them


class CannotFollowError(BaseException):
    """A script starts its ranks in a way that we cannot follow. It ends the run, with no report.

    Its text completes the sentence "train.py starts its own ranks (line 3), ...".
    """


@dataclass(frozen=True)
class Folder:
    """The files through which ranks report. They outlive a rank that is killed."""

    path: Path

    @property
    def job(self) -> Path:
        return self.path / "job"

    @property
    def port(self) -> Path:
        return self.path / "port"

    @property
    def link(self) -> Path:
        return self.path / "link"

    @property
    def decision(self) -> Path:
        """Whether the script starts its own ranks, once rank 0 knows."""
        return self.path / "decision"

    def starts_its_own_ranks(self) -> bool:
        return self.decision.exists() and self.decision.read_text() == ITS_OWN

    def crew(self, number: int) -> "Folder":
        """The folder of the n-th set of ranks that the script starts. It appears atomically."""
        return Folder(self.path / f"crew{number}")

    @property
    def plan(self) -> Path:
        return self.path / "plan"

    @property
    def over(self) -> Path:
        return self.path / "over"

    def pid(self, rank: int) -> Path:
        return self.path / f"{rank}.pid"

    def exit(self, rank: int) -> Path:
        return self.path / f"{rank}.exit"

    def output(self, rank: int, stream: int) -> Path:
        return self.path / f"{rank}.{stream}.output"

    def events(self, rank: int) -> Path:
        return self.path / f"{rank}.events"

    def stack(self, rank: int) -> Path:
        return self.path / f"{rank}.stack"

    def result(self, rank: int) -> Path:
        return self.path / f"{rank}.result"

    def shown(self, rank: int, name: str) -> Path:
        return self.path / f"{rank}.{name}.shown"

    def flushed(self, rank: int) -> Path:
        return self.path / f"{rank}.flushed"
