"""The cell magic `%%ranks N`."""

import importlib
from typing import Any

from IPython.core import magic_arguments as spec
from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class

from ddplab._api import launching
from ddplab._api.run import RunError
from ddplab._launcher.cell import Cell
from ddplab._launcher.job import Options


def register(shell: Any) -> None:
    shell.register_magics(RankMagics)
    launching.warm_up()
    importlib.import_module("ddplab.show.timeline")  # now, so that the first report is quick


@magics_class
class RankMagics(Magics):
    @spec.magic_arguments()
    @spec.argument("world_size", type=int, metavar="N", help="the number of ranks, 1 to 64")
    @spec.argument("--as", dest="name", metavar="NAME", help="keep the Run in this variable")
    @spec.argument("--timeout", type=float, default=30, help="seconds for one wait in one call")
    @spec.argument("--deadline", type=float, help="seconds for the whole run")
    @spec.argument("--let-hang", action="store_true", help="wait for the backend's own timeout")
    @spec.argument("--fresh", action="store_true", default=None, help="start new interpreters")
    @spec.argument("--ignore", action="append", default=[], metavar="KIND", help="hide a kind")
    @spec.argument(
        "--library",
        dest="libraries",
        action="append",
        default=[],
        metavar="PATH",
        help="never blame it",
    )
    @spec.argument("--backend", default="gloo", help="gloo or nccl")
    @spec.argument("--device", default="cpu", help="cpu or cuda")
    @spec.argument("--check", action="store_true", help="raise RunError unless all ranks finish")
    @cell_magic
    def ranks(self, line: str, source: str) -> None:
        """Run the cell in N processes, with the default process group ready.

        The cell sees `rank`, `world_size` and a copy of the notebook's variables. If it ends
        with an expression, the value is that rank's result.
        """
        shell: Any = self.shell
        given = vars(spec.parse_argstring(self.ranks, line))
        name, check = given.pop("name"), given.pop("check")
        if name is not None and not name.isidentifier():
            raise UsageError(f"--as needs the name of a variable, not {name!r}.")

        source = "\n" + source  # in place of the magic's line, so that numbers match the editor's
        file = shell.compile.cache(source, _cell_number(shell))
        try:
            cell = Cell.compile(source, file, shell.user_ns)
            options = Options(**given)
            run = launching.run_function(cell, (), options, labels=cell.variables)
        except SyntaxError as error:
            text = f"\n    {error.text.strip()}" if error.text else ""
            raise UsageError(f"line {error.lineno}: SyntaxError: {error.msg}{text}") from None
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(str(error)) from None
        if name:
            shell.user_ns[name] = run
        if check and run.status != "ok":
            raise RunError(run)
        run._ipython_display_()


def _cell_number(shell: Any) -> int:
    """The running cell's N of In[N]. IPython versions differ on when they count up."""
    return len(shell.history_manager.input_hist_raw) - 1
