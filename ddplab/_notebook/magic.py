"""The cell magic `%%ranks N`: its options, and how a cell gets to the ranks and back."""

import argparse
import functools
import importlib
import keyword
import sys
from dataclasses import replace
from typing import Any

from IPython.core import magic_arguments as spec
from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class

from ddplab._api.compare import compared
from ddplab._api.flags import FLAGS, to_options
from ddplab._api.launch import pass_on_an_interrupt, run_cell, warm_up
from ddplab._api.run import Run, RunError, report_of
from ddplab._display import notebook
from ddplab._launcher.client.prepare import add_running_cell
from ddplab._launcher.job import Options
from ddplab._notebook import ipython_syntax, variables
from ddplab._notebook.cell import Cell, Ending, LeftBehind
from ddplab._trace.errors import ExplainedError


def _launch_options(method: Any) -> Any:
    """Add the options that `%%ranks` shares with the command line."""
    for name, flag in reversed(FLAGS.items()):
        how: dict[str, Any] = {"metavar": flag.metavar, "type": flag.type}
        if flag.metavar is None:
            how = {"action": "store_true"}
        if flag.repeats:
            how |= {"action": "append", "default": []}
        else:
            how["default"] = getattr(Options, flag.key)
        method = spec.argument(name, dest=flag.key, help=flag.help, **how)(method)
    return method


@magics_class
class RankMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._lost = variables.LostNames()

    @spec.magic_arguments()
    @spec.argument("world_size", type=int, metavar="N", help="the number of ranks, 1 to 64")
    @spec.argument("--as", dest="name", metavar="NAME", help="keep the Run in this variable")
    @spec.argument(
        "--keep",
        action="append",
        default=[],
        metavar="NAME",
        help="copy rank 0's value of this variable into the notebook",
    )
    @spec.argument(
        "--timeline", action="store_true", help="draw the timeline even if nothing went wrong"
    )
    @spec.argument("--no-timeline", action="store_true", help="draw no picture of the run")
    @spec.argument(
        "--compare",
        action="store_true",
        help="compare the result with the same cell on one process",
    )
    @spec.argument("--freeze-batchnorm", action="store_true", help="in a comparison")
    @spec.argument(
        "--metric",
        action="append",
        default=[],
        metavar="NAME",
        help="in a comparison, judge only the numbers with this name",
    )
    @spec.argument(
        "--ignore-metric",
        action="append",
        default=[],
        metavar="NAME",
        help="in a comparison, leave out the numbers with this name",
    )
    @_launch_options
    @spec.argument("--check", action="store_true", help="raise RunError unless all ranks finish")
    @cell_magic
    def ranks(self, line: str, source: str) -> None:
        """Run the cell in N processes, with the default process group ready.

        The cell sees `rank`, `world_size` and a copy of the notebook's variables. What it makes
        or changes ends with the ranks, unless `--keep` names it. If it ends with an expression,
        the value is that rank's result.
        """
        shell: Any = self.shell
        given = spec.parse_argstring(self.ranks, line)
        given.keep = [name for names in given.keep for name in names.split(",")]
        _check(given)
        try:
            cell, run = _launch(shell, source, given)
        except SyntaxError as error:
            text = f"\n    {error.text.strip()}" if error.text else ""
            raise UsageError(f"line {error.lineno}: SyntaxError: {error.msg}{text}") from None
        except ExplainedError as error:
            raise UsageError(str(error)) from None

        run = self._brought_back(cell, run, given, is_shown=not source.rstrip().endswith(";"))
        self._lost.add(cell.assigned, given.keep)
        if given.name:
            shell.user_ns[given.name] = run
        pass_on_an_interrupt(run)
        if given.check and run.status != "ok":
            raise RunError(run)
        notebook.show(report_of(run), with_timeline=given.timeline, draws=not given.no_timeline)

    def after_any_cell(self, result: Any) -> None:
        error = result and result.error_in_exec
        if isinstance(error, NameError) and (advice := self._lost.advice(str(error))):
            print(f"ddplab: {advice}", file=sys.stderr)
        warm_up()

    def _brought_back(self, cell: Cell, run: Run, given: argparse.Namespace, is_shown: bool) -> Run:
        """Put the kept variables into the notebook, and return the run as the user gets it."""
        shell: Any = self.shell
        report = report_of(run)
        if run.status != "ok":
            notes = ["nothing was kept, since the run did not finish."] if given.keep else []
            findings = [self._lost.with_advice(one, cell.assigned) for one in report.findings]
            return Run(replace(report, findings=findings, notes=report.notes + notes))

        endings = [ending or Ending(None, []) for ending in run.results]  # None after sys.exit()
        results = [ending.value for ending in endings]
        notes = variables.keep(given.keep, endings, shell.user_ns)
        notes += variables.changes(endings)
        if given.name and isinstance(results[0], LeftBehind):
            notes.append(f"`{given.name}.results` holds only its text: {results[0].reason}")
        shown = variables.shown_values(results, shell) if is_shown else []
        return Run(replace(report, notes=report.notes + notes, shown=report.shown + shown), results)


def _check(given: argparse.Namespace) -> None:
    named = [("--keep", name) for name in given.keep]
    if given.name is not None:
        named.append(("--as", given.name))
    for option, name in named:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(f"{option} needs the name of a variable, not {name!r}.")
    if given.timeline and given.no_timeline:
        raise UsageError("Choose either --timeline or --no-timeline.")
    if given.compare and given.keep:
        raise UsageError(
            "--keep cannot be used with --compare, because a comparison trains without dropout."
        )
    for option in ("freeze_batchnorm", "metric", "ignore_metric"):
        if getattr(given, option) and not given.compare:
            raise UsageError(f"--{option.replace('_', '-')} needs --compare.")
    if given.name in given.keep:
        raise UsageError(f"--as and --keep cannot both set {given.name}.")


def _launch(shell: Any, source: str, given: argparse.Namespace) -> tuple[Cell, Run]:
    values = {flag.key: getattr(given, flag.key) for flag in FLAGS.values()}
    options = to_options(given.world_size, **values)
    # An empty line stands in for the line with `%%ranks`, so that line numbers match the editor's.
    python = ipython_syntax.translate("\n" + source)
    file = add_running_cell(shell, python.source)
    cell = Cell.compile(python, file, shell.user_ns, given.keep)
    if not given.compare:
        return cell, run_cell(cell, options)
    return cell, compared(
        functools.partial(run_cell, cell),
        options,
        metrics=given.metric,
        ignore_metrics=given.ignore_metric,
        freeze_batchnorm=given.freeze_batchnorm,
        result_of=_value,
    )


def _value(ending: Ending | None) -> object:
    value = ending and ending.value
    return None if isinstance(value, LeftBehind) else value


def register(shell: Any) -> None:
    if earlier := shell.magics_manager.registry.get(RankMagics.__name__):  # under %reload_ext
        shell.events.unregister("post_run_cell", earlier.after_any_cell)
    magics = RankMagics(shell)
    shell.register_magics(magics)
    shell.events.register("post_run_cell", magics.after_any_cell)
    warm_up()
    importlib.import_module(
        "ddplab._display.timeline.drawing"
    )  # now, so that the first report is quick
