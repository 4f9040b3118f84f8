"""Records the numbers that a job reports, wherever it puts them, and the collectives before them.

A job may print its results, write them to a text file, or hand them to a logger. The `logging`
module, `json.dump`, `csv.writer` and progress bars all end in the `write` method of a text stream,
so one hook on that method sees them all. TensorBoard, wandb and the like store numbers in their own
formats, so we wrap the functions that receive those numbers.

Each `Output` also says what the job had done by then. `verdict/results.py` uses that to tell a
final result from a line about progress.
"""

import csv
import functools
import inspect
import io
import os
import re
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ddplab._compare.capture.context import Context
from ddplab._compare.capture.forwards import ForwardHooks
from ddplab._compare.capture.steps import OptimizerHooks
from ddplab._compare.records import Output, Reduction, Writer
from ddplab._launcher.protocol import DISPLAY_EVENT
from ddplab._record import checksums
from ddplab._record.observers import Observer, RecordedCall
from ddplab._record.operators import REDUCE_OPS
from ddplab._record.patching import patch
from ddplab._record.startup.ddplab_imports import after_import
from ddplab._trace.events import Stack

_MAX_LINES = 10_000  # We keep this many lines from the start of a log, and as many from its end.
_MAX_LINE_LENGTH = 20_000
_MAX_FILE_LENGTH = 1_000_000  # A longer file holds data and not results, so we stop reading it.
_MAX_REDUCTIONS = 200_000
_MAX_REDUCED_ELEMENTS = 16  # A tensor up to this size may hold metrics, so we keep its values.
_IS_A_NUMBER = re.compile(r"\s*[-+]?[\d.]+(e[-+]?\d+)?\s*")
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TAG = re.compile(r"<[^>]*>")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# For each function that logs numbers: the logger's name, the parameter that holds the number or a
# dictionary of numbers, and the parameter that holds their name, if there is one.
_LOGGERS = {
    **{
        f"{module}:SummaryWriter.{method}": ("TensorBoard", *parameters)
        for module in ("torch.utils.tensorboard.writer", "tensorboardX.writer")
        for method, parameters in {
            "add_scalar": ("scalar_value", "tag"),
            "add_scalars": ("tag_scalar_dict", "main_tag"),
        }.items()
    },
    "transformers.trainer:Trainer.log": ("Trainer's log", "logs", ""),
}


@dataclass(eq=False)
class _Stream:
    """A terminal or a text file that the job writes to."""

    destination: str
    absolute_path: str = ""
    unfinished: str = ""  # This is the text since the last newline.
    stack: Stack = ()  # The latest text came from here.
    length: int = 0
    is_at_start: bool = True  # No line has been completed yet.
    first_drawn_at: int | None = None  # A progress bar was first drawn after this many steps.

    @property
    def writer(self) -> Writer | None:
        extension = os.path.splitext(self.destination)[1]
        return Writer(self.stack, extension) if self.destination else None


class _WatchedFile(io.TextIOWrapper):
    """A text file that tells us what is written to it."""

    on_text: Callable[[str | None], None]  # It gets None when the file is closed.

    def write(self, text: str) -> int:
        written = super().write(text)
        self.on_text(text)
        return written

    def close(self) -> None:
        if not self.closed:
            self.on_text(None)
        super().close()


class OutputHooks(Observer):
    sees = "the program's own reductions"

    def __init__(
        self, context: Context, forwards: ForwardHooks, optimizers: OptimizerHooks
    ) -> None:
        self._context, self._record = context, context.record
        self._forwards, self._optimizers = forwards, optimizers
        self._last_outputs: deque[Output] = deque(maxlen=_MAX_LINES)
        self._headers: dict[str, list[str]] = {}  # These are the columns of each CSV file.
        self._writers: dict[str, set[Writer]] = {}  # These lines have written to each text file.
        self._calls_in_group = Counter[str]()
        self._unfinished: dict[_Stream, None] = {}  # These streams are in the middle of a line.
        self._lightnings_latest: dict[bool, object] = {}
        # A library that was imported before the rank started may still hold the first streams.
        for file in filter(None, {sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__}):
            vars(file)["write"] = functools.partial(self._print, _Stream(""), file.write)
        patch("builtins:open", "io:open")(self._open)
        patch("torch:save")(self._save)
        patch("numpy:savetxt")(_savetxt)
        sys.addaudithook(self._notice_a_display)
        sys.addaudithook(self._follow_a_rename)
        for target, how in _LOGGERS.items():
            self._patch_once_imported(target, functools.partial(self._log, *how))
        self._patch_once_imported("wandb:init", self._start_wandb)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            module = f"{package}.trainer.connectors.logger_connector.result"
            self._patch_once_imported(f"{module}:_ResultCollection.metrics", self._log_lightnings)

    def finish(self) -> None:
        for stream in list(self._unfinished):
            self._read(stream, None)
        record = self._record
        every = (*record.outputs, *self._last_outputs)
        record.outputs = [one for one in every if one.destination not in record.large_files]
        record.ending = self._output("", "")

    # Collectives

    def on_call(self, call: RecordedCall) -> None:
        # A DDP communication hook may send gradients in a coarser dtype than the model's.
        if call.in_backward:
            for tensor in checksums.tensors_in(call.tensors):
                if tensor.is_floating_point():
                    self._forwards.note_dtype(tensor)
        elif _is_a_reduction(call) and len(self._record.reductions) < _MAX_REDUCTIONS:
            self._calls_in_group[call.group] += 1
            is_object = any("_object" in code.co_name for code in call.place.codes[:6])
            inputs = [] if is_object else checksums.tensors_in(call.inputs)
            size = sum(tensor.numel() for tensor in inputs)
            # A gather of one value for each sample holds labels or predictions, and no totals.
            is_by_sample = "gather" in call.op and size == self._forwards.latest_batch_size > 1
            is_small = size <= _MAX_REDUCED_ELEMENTS and not is_by_sample
            real = (tensor for tensor in inputs if is_small and not tensor.is_complex())
            slots = [t.data_ptr() for t in checksums.tensors_in(call.tensors) if t.numel()]
            self._record.reductions.append(
                Reduction(
                    f"{call.op}_object" if is_object else call.op,
                    "" if call.given.reduce is None else REDUCE_OPS[call.given.reduce],
                    (call.group, self._calls_in_group[call.group]),
                    call.place.stack,
                    self._record.forwards,
                    tuple(float(v) for tensor in real for v in tensor.detach().flatten().tolist()),
                    has_one_output="gather" in call.op and len(slots) > len(set(slots)) == 1,
                )
            )

    # Text

    def _print(self, stream: _Stream, original: Any, text: str) -> Any:
        written = original(text)
        self._read(stream, text)
        return written

    def _open(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        file = original(*args, **kwargs)
        if type(file) is not io.TextIOWrapper or isinstance(file.name, int):
            return file
        path = os.fsdecode(file.name)
        if not file.writable():
            self._record.read_back |= self._writers.get(os.path.abspath(path), set())
            return file
        # torch writes Python modules that it generates. Those are not the job's results.
        if not self._context.is_recording or path == os.devnull or path.endswith(".py"):
            return file
        newline = args[5] if len(args) > 5 else kwargs.get("newline")
        mode, settings = file.mode, (file.encoding, file.errors, newline, file.line_buffering)
        watched = _WatchedFile(file.detach(), *settings)
        stream = _Stream(path, os.path.abspath(path))
        vars(watched).update(mode=mode, on_text=functools.partial(self._read, stream))
        return watched

    def _follow_a_rename(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A careful job writes a file under a temporary name, and reads it under the final one."""
        if event == "os.rename":
            old, new = (os.path.abspath(os.fsdecode(path)) for path in arguments[:2])
            self._writers[new] = self._writers.pop(old, set())

    def _notice_a_display(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == DISPLAY_EVENT:
            forms = arguments[0]
            text = forms.get("text/plain", "<")
            if text.startswith("<"):  # The plain form is only "<IPython.display.HTML object>".
                text = forms.get("text/markdown") or _TAG.sub(" ", forms.get("text/html", ""))
            self._read(_Stream(""), text + "\n")

    def _read(self, stream: _Stream, text: str | None) -> None:
        """Record each line that this text completes. None ends a line that has no newline."""
        if not self._context.is_recording or stream.length > _MAX_FILE_LENGTH:
            return
        if text is None:
            text = "\n"
        else:
            stream.stack = self._context.here()
        if writer := stream.writer:
            self._writers.setdefault(stream.absolute_path, set()).add(writer)
            self._record.read_back.discard(writer)
            stream.length += len(text)
            if stream.length > _MAX_FILE_LENGTH:
                self._record.large_files.append(stream.destination)
                return
        *lines, rest = text.split("\n")
        with self._context.guarded():
            for line in lines:
                self._record_line(stream, (stream.unfinished + line).rstrip("\r"))
                stream.unfinished, stream.first_drawn_at = "", None
                stream.is_at_start = False
                self._unfinished.pop(stream, None)
        # After a carriage return, a terminal shows only the new text. Progress bars rely on that.
        _, is_redrawn, shown = rest.rstrip("\r").rpartition("\r")
        if is_redrawn or (rest and stream.unfinished.endswith("\r")):
            stream.unfinished = ""
            if stream.first_drawn_at is None:
                stream.first_drawn_at = self._record.step_calls
        if rest:
            stream.unfinished += shown + "\r" * rest.endswith("\r")
            self._unfinished[stream] = None

    def _record_line(self, stream: _Stream, text: str) -> None:
        is_progress_bar = stream.first_drawn_at == self._record.step_calls and "\r" not in text
        text = _TERMINAL_CODE.sub("", text.rpartition("\r")[2])
        if len(text) > _MAX_LINE_LENGTH:
            text = text[:_MAX_LINE_LENGTH].rstrip("0123456789.e+-")
            self._record.lines_left_out += 1
        cells: tuple[tuple[str, str], ...] = ()
        if text and (delimiter := _DELIMITERS.get(os.path.splitext(stream.destination)[1])):
            row = next(csv.reader([text], delimiter=delimiter))
            if stream.is_at_start and not any(map(_IS_A_NUMBER.fullmatch, row)):
                self._headers[stream.destination] = row
                return
            header = self._headers.get(stream.destination, [])
            cells = tuple(zip([*header, *[""] * len(row)], row, strict=False))
        if not any(map(str.isalnum, text)):
            return
        codes = self._context.recorder.here().codes
        if not any(code.co_filename.endswith("warnings.py") for code in codes):
            output = self._output(text, stream.destination, cells)
            output.stack, output.writer = stream.stack, stream.writer
            output.is_progress_bar = is_progress_bar
            self._keep(output)

    # Loggers

    def _patch_once_imported(self, target: str, replacement: Callable[..., Any]) -> None:
        def apply(_: object) -> None:
            with self._context.guarded():
                patch(target)(replacement)

        after_import(target.partition(":")[0], apply)

    def _log(
        self, logger: str, values: str, name: str, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(*args, **kwargs)
        with self._context.guarded():
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            self._record_values(logger, given.get(values), str(given.get(name, "")))
        return result

    def _start_wandb(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Give the job a run that uploads nothing, since we could not undo an upload."""
        run = original(*args, **kwargs | {"mode": "disabled"})
        log = functools.partial(self._log, "wandb", "data", "", run.log)
        vars(run)["log"] = vars(sys.modules["wandb"])["log"] = log
        return run

    def _log_lightnings(self, original: Any, collection: Any, on_step: bool) -> Any:
        """Lightning calls this to read the values of `self.log`, often several times over.

        We cannot ask the Trainer for those values, because that would start collectives.
        """
        metrics = original(collection, on_step)
        with self._context.guarded():
            values = metrics["callback"] | metrics["pbar"] | metrics["log"]
            latest = self._record.forwards, list(_named_numbers(values, ""))
            if latest != self._lightnings_latest.get(on_step):
                self._lightnings_latest[on_step] = latest
                self._record_values(
                    "Lightning's step log" if on_step else "Lightning's log", values
                )
        return metrics

    def _save(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint often holds results, such as `best_acc`, beside its state dictionaries."""
        with self._context.guarded():
            if args and isinstance(args[0], Mapping) and not hasattr(args[0], "_metadata"):
                values = {k: v for k, v in args[0].items() if not isinstance(v, Mapping)}
                self._record_values("a checkpoint", values)
        return original(*args, **kwargs)

    def _record_values(self, destination: str, values: object, name: str = "") -> None:
        if self._context.is_recording and (cells := tuple(_named_numbers(values, name))):
            text = ", ".join(f"{name} = {value}" for name, value in cells)
            self._keep(self._output(text, destination, cells))

    # What all of them share

    def _keep(self, output: Output) -> None:
        self._forwards.interruptions += 1
        self._optimizers.note_rates()
        self._record.lines_left_out += len(self._last_outputs) == _MAX_LINES
        is_early = len(self._record.outputs) < _MAX_LINES
        (self._record.outputs if is_early else self._last_outputs).append(output)

    def _output(
        self,
        text: str,
        destination: str,
        cells: tuple[tuple[str, str], ...] = (),
    ) -> Output:
        record = self._record
        counts = record.step_calls, record.forwards, len(record.losses), len(record.reductions)
        return Output(text, destination, self._context.here(), *counts, cells)


def _savetxt(original: Any, fname: Any, *args: Any, **kwargs: Any) -> Any:
    """NumPy holds on to the real `open`, so we open the file for it, unless it is to compress."""
    if not isinstance(fname, str | os.PathLike) or str(fname).endswith((".gz", ".bz2", ".xz")):
        return original(fname, *args, **kwargs)
    with open(fname, "w", encoding=kwargs.get("encoding")) as file:
        return original(file, *args, **kwargs)


def _named_numbers(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """The single numbers in a value or in nested dictionaries, as (name, text) pairs."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _named_numbers(part, f"{name}/{key}" if name else str(key))
        return
    is_tensor = isinstance(value, torch.Tensor) and checksums.is_plain(value) and value.numel() == 1
    if is_tensor or (isinstance(value, np.ndarray | np.generic) and value.size == 1):
        value = value.item()
    if isinstance(value, int | float) and not isinstance(value, bool):
        # With all its digits, 0.5 cannot be mistaken for a number that was rounded for printing.
        yield name, str(value) if isinstance(value, int) else f"{value:#.9g}"


def _is_a_reduction(call: RecordedCall) -> bool:
    """Whether this call may combine the ranks' values into a result that the job then reports.

    Reductions and gathers count, and so does a broadcast in the user's own code. A library's
    broadcast does not count, since libraries broadcast things such as seeds and paths.
    """
    if call.in_backward or call.place.origin not in ("user", "library"):
        return False
    is_users_broadcast = call.op == "broadcast" and call.place.origin == "user"
    return "reduce" in call.op or "gather" in call.op or is_users_broadcast
