"""Starts every run of a comparison. No other part of `_compare` starts a process.

The comparison itself needs only the first two runs. Each later run is made only if something
differs, and tests whether that difference has a particular cause.

    1. The job on N ranks                   always
    2. The job on one process               if the ranks finished without a finding
    3. Again, with smaller batches          if the job accumulates more batches on fewer ranks
    4. Again, with the clock moved on       if the ranks trained on samples that run 2 never had
    5. Again, with rank 0's buffers         if a gradient differs, and buffers differed before it
    6. Again, with noise in training        if a printed or returned number differs
    7. Again, with other rounding errors    if run 6 was not possible, or left a number in doubt
    8. Again, with rank 0's buffers         if a number still differs, and buffers differed before
    9. All of the above, with one seed      if the job sets no seed, and its ranks drew other data

The methods of `_Driver` follow this order. The functions in `verdict` only read finished runs.
Where they need another run to decide, they return a value that says so.
"""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ddplab._compare import verdict
from ddplab._compare.plugin import ComparisonPlugin
from ddplab._compare.records import DistortedClocks, RankRecord, Rerun, RunConfig
from ddplab._compare.verdict import Conclusion, batches, outputs, samples, training
from ddplab._compare.verdict.runs import FinishedRun, Inconclusive, RunPair
from ddplab._display import notebook
from ddplab._launcher import system
from ddplab._launcher.job import Options
from ddplab._trace import words
from ddplab._trace.events import LEFT, Frame, Stack
from ddplab._trace.findings import Comparison, Finding
from ddplab._trace.report import Report
from ddplab._trace.trace import Trace

_ONE_SEED = (
    "the job sets no seed, so its ranks drew different data. For this comparison, ddplab gave "
    "all ranks the same seed. If the ranks are meant to share a dataset or a split, set a seed "
    "in the job too."
)


class Launched(NamedTuple):
    """What the driver needs to know about a launch that is over."""

    report: Report
    result: object  # Rank 0 returned this value. It is None if the run did not finish.


Launch = Callable[[Options, ComparisonPlugin], Launched]  # It runs the user's job once.


def run_comparison(launch: Launch, options: Options, config: RunConfig) -> None:
    """Make all the runs, and write the verdict into the report of the first launch."""
    _Driver(launch, options).compare(config)


class _Interrupted(Exception):
    """The user pressed Ctrl-C during a run."""


class _Driver:
    _reference_config: RunConfig  # Every rerun starts from this configuration.

    def __init__(self, launch: Launch, options: Options) -> None:
        self._launch, self._options = launch, options
        self._runs_started = 0

    def compare(self, config: RunConfig) -> None:
        config.comparison_start_path.touch()
        # Run 1: the job on N ranks. The ranks write the tape.
        launched = self._start(self._options, config, _announcement(self._options.world_size))
        report = launched.report
        if not report.is_clean:
            report.comparison = Comparison(
                "inconclusive",
                "the run on several ranks has a problem of its own. Fix that problem first, and "
                "then compare again.",
            )
            return
        try:
            conclusion = self._compare_with_one_process(launched, config)
            if conclusion.may_need_one_seed:
                conclusion = self._compare_with_one_seed(config) or conclusion
        except (_Interrupted, KeyboardInterrupt):
            report.trace.cutoff = "interrupt"
            report.comparison = Comparison("inconclusive", "it was interrupted.")
        else:
            _add_to_report(conclusion, report)

    def _compare_with_one_process(self, launched: Launched, config: RunConfig) -> Conclusion:
        try:
            distributed = _read_records(launched, config)
            pair = RunPair(distributed, self._run_reference(distributed, config))
        except Inconclusive as reason:
            return verdict.inconclusive(str(reason))
        try:
            finding = self._check_training(pair) or self._check_outputs(pair)
        except Inconclusive as reason:
            return verdict.conclude(pair, None, why_inconclusive=str(reason))
        return verdict.conclude(pair, finding)

    def _run_reference(self, distributed: FinishedRun, config: RunConfig) -> FinishedRun:
        """Run the job on one process, so that each step has as many samples as on the ranks."""
        # Run 2: one process gets the batches of all ranks, joined together.
        plans = batches.batch_plans(distributed.records)
        self._reference_config = replace(config, batch_plans=plans)
        reference = self._run_one_process(Rerun())
        # Run 3: some jobs accumulate gradients over more batches when they have fewer ranks. The
        # steps of run 2 then had too many samples, so the joined batches must be cut up again.
        if micro_batches := batches.micro_batches_needed(distributed, reference):
            self._reference_config = replace(self._reference_config, micro_batches=micro_batches)
            reference = self._run_one_process(Rerun())
        return reference

    def _check_training(self, pair: RunPair) -> Finding | None:
        found = training.first_difference(pair)
        if isinstance(found, samples.NeedsRepeat):
            return self._test_samples(pair, found.index)
        if isinstance(found, training.NeedsBuffers):
            # Run 5: if the gradient is right with rank 0's buffers, the buffers were the cause.
            rerun = self._run_one_process(Rerun(copies_buffers=True, stop_after=found.index))
            return training.blame_buffers_or_gradient(pair, found, rerun)
        return found

    def _test_samples(self, pair: RunPair, index: int) -> Finding:
        # Run 4: if one process gets the same samples again, they are not random, so they must
        # depend on the world size. The clock jumps in case the job takes its seed from the time.
        later = DistortedClocks(jump_seconds=1.0, jump_at_steps=frozenset([0]))
        rerun = self._run_one_process(Rerun(clocks=later, stop_after=index))
        return samples.explain_after_repeat(pair, index, rerun)

    def _check_outputs(self, pair: RunPair) -> Finding | None:
        check = outputs.OutputCheck(pair)
        if check.suspects:
            self._rule_out_harmless_causes(check)
        finding = self._explain_first_suspect(pair, check) if check.suspects else None
        pair.notes += check.notes()
        return finding

    def _rule_out_harmless_causes(self, check: outputs.OutputCheck) -> None:
        """Drop each suspect that also changes from one run on one process to the next."""
        with_noise, with_rounding = check.rerun_with_noise(), check.rerun_with_rounding()
        # Run 6: noise in the training passes changes a training loss, but not a validation metric.
        if with_noise:
            try:
                _, numbers = self._run_with_other_clocks(with_noise, check)
            except Inconclusive:  # The noise made the job fail, so run 7 has to decide.
                pass
            else:
                if not check.drop_changed_by_noise(numbers):
                    return
        # Run 7: without that noise, only durations, random numbers and rounding errors change.
        check.drop_not_repeated(*self._run_with_other_clocks(with_rounding, check))

    def _run_with_other_clocks(
        self, rerun: Rerun, check: outputs.OutputCheck
    ) -> tuple[FinishedRun, outputs.Numbers]:
        """Make run 6 or 7 with clocks that jump ahead, so that every printed duration changes.

        A job with a time limit may fail or skip work when its clock jumps. Such a job runs once
        more without the jumps, to supply the numbers that are missing.
        """
        numbers: outputs.Numbers = {}
        with contextlib.suppress(Inconclusive):
            run = self._run_one_process(replace(rerun, clocks=check.jumping_clocks()))
            numbers = check.numbers_despite_jumps(run)
            if not run.rank0.saw_clock_jump or numbers.keys() >= check.suspects.keys():
                return run, numbers
        run = self._run_one_process(replace(rerun, clocks=DistortedClocks()))
        return run, outputs.numbers_in(run) | numbers

    def _explain_first_suspect(self, pair: RunPair, check: outputs.OutputCheck) -> Finding:
        steps = check.steps_before_first_suspect
        if steps > pair.replayed_steps:
            # Some gradients before this number were not compared, so check the samples instead.
            found = training.check_samples_beyond_tape(pair)
            if isinstance(found, samples.NeedsRepeat):
                return self._test_samples(pair, found.index)
            if found:
                return found
        if buffers := training.first_differing_buffers(pair, steps):
            # Run 8: if the number is right with rank 0's buffers, the buffers were the cause.
            rerun = self._run_one_process(Rerun(copies_buffers=True, stop_after=steps))
            return check.blame_buffers_or_number(buffers, rerun)
        return check.finding()

    def _compare_with_one_seed(self, first: RunConfig) -> Conclusion | None:
        """Run 9: start again, with the same seed on every rank.

        Returns None if that gives no verdict either. For example, ranks that draw their batches at
        random now all draw the same batches.
        """
        for file in first.folder.glob("*.tape"):
            file.unlink()
        config = replace(first, run_name="seeded", capture_name="seeded", has_one_seed=True)
        launched = self._start(
            self._options, config, "Running the ranks again, all with the same seed."
        )
        if launched.report.trace.cutoff == "interrupt":
            raise _Interrupted
        if not launched.report.is_clean:
            return None
        conclusion = self._compare_with_one_process(launched, config)
        conclusion.notes.insert(0, _ONE_SEED)
        return None if conclusion.comparison.verdict == "inconclusive" else conclusion

    def _run_one_process(self, rerun: Rerun) -> FinishedRun:
        """Replay the tape on one process. Raises Inconclusive if the job does not finish."""
        name = f"reference{self._runs_started}"
        config = replace(self._reference_config, run_name=name, rerun=rerun)
        options = replace(self._options, world_size=1, faults=(), link=None)
        is_rerun = rerun != Rerun() or config.micro_batches > 1
        again = " again, to test a difference" if is_rerun else ""
        return _read_records(self._start(options, config, f"Running one process{again}."), config)

    def _start(self, options: Options, config: RunConfig, announcement: str) -> Launched:
        """Launch the job once, and then undo what it did to the user's files."""
        self._runs_started += 1
        # A notebook announces only the first run, so that a cell's output is the same each time.
        if self._runs_started == 1 or notebook.shell() is None:
            print(announcement, file=sys.stdout if notebook.shell() else sys.stderr, flush=True)
        config.run_start_path.touch()
        plugin = ComparisonPlugin(replace(config, is_rehearsal=options.rehearse))
        launched = self._launch(options, plugin)
        # A plain run is doubted if its ranks never communicate. Here the comparison itself will
        # show whether the ranks worked together.
        launched.report.doubt = ""
        with system.signals_postponed():
            config.backups.restore()
        return launched


def _read_records(launched: Launched, config: RunConfig) -> FinishedRun:
    """Load what each rank recorded. Raises Inconclusive if the run is of no use for comparing."""
    report = launched.report
    if report.trace.cutoff == "interrupt":
        raise _Interrupted
    files = [config.record_path(rank) for rank in range(len(report.outputs))]
    records: list[RankRecord] = [pickle.loads(f.read_bytes()) for f in files if f.exists()]
    if stale_files := [record.stale_file for record in records if record.stale_file]:
        path, stack = stale_files[0]
        raise Inconclusive(
            f"a later run read {os.path.relpath(path)}{words.at_line(stack)}, which had "
            "changed since the comparison began, and which ddplab could not restore. So the "
            "runs did not start from the same files. If that file is a checkpoint, switch "
            "resuming off. If it is a cache, it exists now, so compare again."
        )
    if report.status != "ok":
        cause = report.findings[0].message if report.findings else f"it ended as {report.status}."
        raise Inconclusive(f"the job does not finish on one process: {cause}")
    if len(records) < len(files):
        raise Inconclusive(
            "the job ended one of its processes before ddplab could save what it had recorded "
            "there."
        )
    if errors := [record.hook_error for record in records if record.hook_error]:
        raise Inconclusive(f"ddplab could not follow this job ({errors[0]}).")
    return FinishedRun(records, launched.result, _return_line(report.trace))


def _return_line(trace: Trace) -> Stack:
    """The line at which rank 0 returned from the job, or () if the trace does not show it.

    That is the last line that rank 0 ran. It belongs to the first function that rank 0 entered.
    """
    lines = trace.lines[0]
    last = list(lines.stretches[lines.ran[-1]][-2:]) if lines.ran and lines.codes else []
    if len(last) < 2 or last[1] != LEFT or last[0] <= 0:
        return ()
    code, number = lines.codes[0], last[0]
    source = "".join(trace.sources.get(code.file, [])[number - 1 : number])
    return (Frame(code.file, number, code.function, source.strip()),)


def _announcement(world_size: int) -> str:
    return (
        f"Comparing: the job runs on {world_size} ranks, and then once or more on one process. "
        "After each run, the job's changes to your files are undone."
    )


def _add_to_report(conclusion: Conclusion, report: Report) -> None:
    report.comparison = conclusion.comparison
    report.findings = [conclusion.finding] if conclusion.finding else []
    report.notes = [*conclusion.notes, *report.notes]
    ranks = words.plural(len(report.outputs), "rank")
    if conclusion.checked:
        report.checked = f"{ranks} agree with one process in {conclusion.checked}"
