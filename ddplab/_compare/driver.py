"""The launches of one comparison: the ranks, one process, and the reruns that the judge wants."""

import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ddplab._api.run import Run, report_of
from ddplab._compare import verdict
from ddplab._compare.plugin import ComparisonPlugin
from ddplab._compare.records import Account, Part, Rerun
from ddplab._compare.verdict import batches
from ddplab._compare.verdict.runs import Inconclusive, Side
from ddplab._display import notebook
from ddplab._launcher import system
from ddplab._launcher.job import Options
from ddplab._trace import words
from ddplab._trace.events import LEFT, Frame, Stack
from ddplab._trace.findings import Comparison
from ddplab._trace.report import Report
from ddplab._trace.trace import Trace

Launch = Callable[..., Run]  # `run_function`, `run_cell` or `run_script`, with its program given
_ONE_SEED = (
    "the job sets no seed, so its ranks drew different data. To compare, ddplab gave them all one "
    "seed. If they are meant to share a dataset or a split, set that seed in the job."
)


class _Interrupted(Exception):
    pass


class Comparer:
    def __init__(
        self, launch: Launch, options: Options, result_of: Callable[[Any], object]
    ) -> None:
        self._launch, self._options, self._result_of = launch, options, result_of
        self._runs = 0

    def run(self, part: Part) -> Run:
        run = self._start(self._options, part, _announcement(self._options.world_size))
        report = report_of(run)
        if not report.is_clean:
            report.comparison = Comparison("inconclusive", "the ranks' own run comes first.")
            return run
        try:
            conclusion = self._conclude(run, part)
            if conclusion.blames_the_seed:
                conclusion = self._with_one_seed(part) or conclusion
        except (_Interrupted, KeyboardInterrupt):
            report.trace.cutoff = "interrupt"
            report.comparison = Comparison("inconclusive", "it was interrupted.")
        else:
            _add(conclusion, report)
        return run

    def _with_one_seed(self, first: Part) -> verdict.Conclusion | None:
        """Compare again, with the same seed on every rank.

        None if that gives no verdict either, as when the ranks now all draw the same batches.
        """
        for file in first.folder.glob("*.tape"):
            file.unlink()
        part = replace(first, name="seeded", tape="seeded", has_one_seed=True)
        run = self._start(self._options, part, "Running the ranks again, all with one seed.")
        if report_of(run).trace.cutoff == "interrupt":
            raise _Interrupted
        if not report_of(run).is_clean:
            return None
        conclusion = self._conclude(run, part)
        conclusion.notes.insert(0, _ONE_SEED)
        return None if conclusion.comparison.verdict == "inconclusive" else conclusion

    def _conclude(self, run: Run, lead: Part) -> verdict.Conclusion:
        try:
            ranks = self._side(run, lead)
        except Inconclusive as reason:
            return verdict.Conclusion(Comparison("inconclusive", str(reason)), None, "", [])
        dealt = batches.batch_plans(ranks.accounts)
        options = replace(self._options, world_size=1, faults=(), link=None)

        def follow(pieces: int, rerun: Rerun) -> Side:
            part = replace(lead, name=f"alone{self._runs}", deals=dealt, pieces=pieces, rerun=rerun)
            again = " again, to test a difference" if rerun != Rerun() or pieces > 1 else ""
            return self._side(self._start(options, part, f"Running one process{again}."), part)

        return verdict.conclude(ranks, follow)

    def _start(self, options: Options, part: Part, said: str) -> Run:
        self._runs += 1
        if self._runs == 1 or notebook.shell() is None:  # A cell's output should not vary.
            print(said, file=sys.stdout if notebook.shell() else sys.stderr, flush=True)
        (part.folder / f"{part.name}.began").touch()
        plugin = ComparisonPlugin(replace(part, is_rehearsal=options.rehearse))
        run = self._launch(options, plugins=[plugin], quiet=not part.leads)
        report_of(run).doubt = ""  # The comparison itself shows whether the ranks worked together.
        with system.signals_postponed():
            part.backups.restore()
        return run

    def _side(self, run: Run, part: Part) -> Side:
        report = report_of(run)
        if report.trace.cutoff == "interrupt":
            raise _Interrupted
        files = [part.account(rank) for rank in range(run.world_size)]
        accounts: list[Account] = [pickle.loads(f.read_bytes()) for f in files if f.exists()]
        if reads := [account.read for account in accounts if account.read]:
            path, stack = reads[0]
            raise Inconclusive(
                f"a later run read {os.path.relpath(path)}{words.at_line(stack)}, which had "
                "changed since the comparison began, and which ddplab could not restore. So the "
                "runs did not start from the same files. If that file is a checkpoint, switch "
                "resuming off. If it is a cache, it exists now, so compare again."
            )
        if run.status != "ok":
            said = report.findings[0].message if report.findings else f"it ended as {run.status}."
            raise Inconclusive(f"the job does not finish on one process: {said}")
        if len(accounts) < len(files):
            raise Inconclusive("the job ended a process before ddplab could note what it had seen.")
        if losses := [account.lost for account in accounts if account.lost]:
            raise Inconclusive(f"ddplab could not follow this job ({losses[0]}).")
        result = self._result_of(run.results[0])
        return Side(accounts, result, _returned_at(report.trace))


def _returned_at(trace: Trace) -> Stack:
    """The last line that rank 0 ran. It is in the first function that it entered."""
    lines = trace.lines[0]
    last = list(lines.stretches[lines.ran[-1]][-2:]) if lines.ran and lines.codes else []
    if len(last) < 2 or last[1] != LEFT or last[0] <= 0:
        return ()
    code, number = lines.codes[0], last[0]
    source = "".join(trace.sources.get(code.file, [])[number - 1 : number])
    return (Frame(code.file, number, code.function, source.strip()),)


def _announcement(size: int) -> str:
    return (
        f"Comparing: the job runs on {size} ranks, and then once or more on one process. "
        "After each run, the job's changes to your files are undone."
    )


def _add(conclusion: verdict.Conclusion, report: Report) -> None:
    report.comparison = conclusion.comparison
    report.findings = [conclusion.finding] if conclusion.finding else []
    report.notes = [*conclusion.notes, *report.notes]
    ranks = words.plural(len(report.outputs), "rank")
    if conclusion.checked:
        report.checked = f"{ranks} agree with one process in {conclusion.checked}"
