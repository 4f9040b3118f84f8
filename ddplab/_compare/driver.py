"""Starts every run of a comparison. No other part of `_compare` starts a process.

The comparison itself needs only two runs. Each further run tests one cause of a difference, and is
made only if there is such a difference. Most of them end after a few steps.

    1. The job on N ranks
    2. The job on one process
    3. One process again, to line it up better: with smaller batches, with the ranks' own batches,
       with the ranks' random numbers in another order, or with the ranks' learning rates
    4. One process again, to find the cause of a step that differs: with its clock moved on, with
       rank 0's buffers, or with the job's own batch size
    5. The probes: N ranks again, to see what the reported numbers depend on
    6. All of the above with one seed, if the job sets no seed and its ranks drew different data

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
from ddplab._compare.records import Alignment, Influence, RankRecord, Rerun, RunConfig
from ddplab._compare.verdict import (
    Conclusion,
    batches,
    messages,
    order,
    randomness,
    samples,
    schedules,
    training,
)
from ddplab._compare.verdict.results import ResultCheck, Selection
from ddplab._compare.verdict.runs import FinishedRun, Inconclusive, RunPair
from ddplab._diagnose.randomness import SAME_NUMBERS
from ddplab._display import notebook
from ddplab._launcher import system
from ddplab._launcher.client import connection
from ddplab._launcher.job import Options
from ddplab._trace import words
from ddplab._trace.events import LEFT, Frame, Stack
from ddplab._trace.findings import Comparison, Finding
from ddplab._trace.report import Report
from ddplab._trace.trace import Trace

_PROBES: dict[Influence, str] = {
    "machine": "with other clocks",
    "evaluation": "with noise in the evaluation",
    "rank 0's training": "with noise in rank 0's training",
    "others' training": "with noise in the other ranks' training",
    "chance": "with other random numbers",
}
_ONE_SEED = (
    "the job sets no seed, so its ranks drew different data. For this comparison, ddplab gave "
    "all ranks the same seed. If the ranks are meant to share a dataset or a split, set a seed "
    "in the job too."
)


class Launched(NamedTuple):
    """What the driver needs to know about a launch that is over."""

    report: Report
    results: list[object]  # Each rank returned one of these. It is empty if the run did not finish.


Launch = Callable[[Options, ComparisonPlugin], Launched]  # It runs the user's job once.


def run_comparison(
    launch: Launch, options: Options, config: RunConfig, selection: Selection
) -> None:
    """Make all the runs, and write the verdict into the report of the first launch."""
    _Driver(launch, options, selection).compare(config)


class _Interrupted(Exception):
    """The user pressed Ctrl-C during a run."""


class _Driver:
    _config: RunConfig  # This is run 1's configuration, from which every later run starts.

    def __init__(self, launch: Launch, options: Options, selection: Selection) -> None:
        self._launch, self._options, self._selection = launch, options, selection
        self._runs_started = 0

    def compare(self, config: RunConfig) -> None:
        config.comparison_start_path.touch()
        # Run 1: the job on N ranks. The ranks write the tape.
        launched = self._start(self._options, config, _announcement(self._options.world_size))
        report = launched.report
        if not report.is_clean:
            report.comparison = Comparison(
                "inconclusive",
                report.doubt
                or "the run on several ranks has a problem of its own. Fix that problem first, and "
                "then compare again.",
            )
            if report.status == "ok" and report.findings:
                report.notes.append(
                    "because of this problem, ddplab has not compared the job with one process. To "
                    f"compare it anyway, pass `--ignore {report.findings[0].kind}`."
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
        self._config, self._has_run_one_process = config, False
        try:
            distributed = _read_records(launched, config)
            if not self._options.fresh:  # The later runs need not import these libraries again.
                connection.warm_up_server(distributed.rank0.libraries)
            pair = self._line_up(distributed)
        except Inconclusive as reason:
            return verdict.inconclusive(str(reason))
        if doubt := training.why_gradients_are_not_shared(pair):
            return verdict.conclude(pair, None, doubt)
        try:
            if finding := self._check_training(pair):
                return verdict.conclude(pair, finding)
        except Inconclusive as reason:
            doubt, pair.has_trained_differently = str(reason), True
            if any(record.has_run_out_of_space for record in pair.distributed.records):
                doubt = training.why_cut_short(pair) or doubt  # The ranks' samples were not saved.
        # The reference run had the ranks' weights in any case, so we can still judge the results.
        if doubt and not (pair.pins_weights and pair.takes_as_many_steps):
            return verdict.conclude(pair, None, doubt)
        try:
            pair = self._with_equal_buffers(pair)
            finding = self._check_results(pair)
        except Inconclusive as reason:
            return verdict.conclude(
                pair, None, doubt or training.why_cut_short(pair) or str(reason)
            )
        return verdict.conclude(pair, finding, doubt or training.why_cut_short(pair))

    def _line_up(self, distributed: FinishedRun) -> RunPair:
        """Runs 2 and 3: give one process the same samples and random numbers as the ranks had."""

        def attempt(alignment: Alignment) -> RunPair:
            return RunPair(distributed, self._run_one_process(alignment), alignment)

        plans = batches.batch_plans(distributed.records)
        pair = attempt(Alignment(plans, draw_sites=randomness.sites_to_replay(distributed.records)))
        # Some jobs accumulate gradients over more batches when they have fewer ranks. The steps
        # then had too many samples, so the joined batches must be cut up again.
        if micro_batches := batches.micro_batches_needed(distributed, pair.reference):
            pair = attempt(replace(pair.alignment, micro_batches=micro_batches))
        for better in training.other_alignments(pair):
            with contextlib.suppress(Inconclusive):
                pair = max(pair, attempt(better), key=training.how_well_lined_up)
            if training.first_large_gap(pair) is None:
                break
        if schedules.may_go_by_samples(pair):
            with contextlib.suppress(Inconclusive):
                if schedules.goes_by_samples(pair, self._run_as_written(pair)):
                    pair = attempt(replace(pair.alignment, takes_schedule=True))
        return pair

    def _run_as_written(self, pair: RunPair) -> RankRecord:
        """One process with the job's own batch size, which takes more steps for as many samples."""
        steps = self._options.steps and round(
            self._options.steps * pair.reference.rank0.batch_scale
        )
        return self._run_one_process(Alignment(replays_steps=False), steps=steps).rank0

    def _check_training(self, pair: RunPair) -> Finding | None:
        """Run 4, if a step differs and its cause is not plain."""
        found = training.first_difference(pair)
        if isinstance(found, samples.NeedsRepeat):
            return self._test_samples(pair, found.index)
        if isinstance(found, training.NeedsBuffers):
            # If the gradient is right with rank 0's buffers, the buffers were the cause.
            rerun = self._run_with_buffers(pair, stop_after=found.index)
            return training.blame_buffers_or_gradient(pair, found, rerun)
        found = found or order.less_shuffled(pair)
        if found is None and not self._options.steps and schedules.may_outlast_the_job(pair):
            with contextlib.suppress(Inconclusive):
                return schedules.check_schedule(pair, self._run_as_written(pair))
        return found

    def _test_samples(self, pair: RunPair, index: int) -> Finding:
        # If one process gets the same samples again, they are not random, so they must depend on
        # the world size. The clock jumps in case the job takes its seed from the time.
        rerun = self._run_one_process(pair.alignment, Rerun(clocks="jumping", stop_after=index))
        return samples.explain_after_repeat(pair, index, rerun)

    def _run_with_buffers(self, pair: RunPair, stop_after: int | None = None) -> FinishedRun:
        alignment = replace(pair.alignment, copies_buffers=True)
        return self._run_one_process(alignment, Rerun(stop_after=stop_after))

    def _with_equal_buffers(self, pair: RunPair) -> RunPair:
        """If the runs trained on different samples, even correct buffers differ, so copy them."""
        steps = pair.replayed_steps
        if not (pair.has_trained_differently and training.first_differing_buffers(pair, steps)):
            return pair
        alignment = replace(pair.alignment, copies_buffers=True)
        return replace(pair, reference=self._run_with_buffers(pair), alignment=alignment)

    def _check_results(self, pair: RunPair) -> Finding | None:
        check = ResultCheck(pair, self._selection)
        if check.may_have_drifted:
            rounded = self._run_one_process(pair.alignment, Rerun(adds_rounding_error=True))
            check.allow_for_drift(rounded)
        self._make_probes(check)
        if check.suspects:
            number = check.first_wrong or check.suspects[0]
            steps = number.output.steps
            if steps > pair.replayed_steps:
                # Some gradients before this number were not compared, so check the samples instead.
                found = training.check_samples_beyond_tape(pair)
                if isinstance(found, samples.NeedsRepeat):
                    return self._test_samples(pair, found.index)
                if found:
                    return found
            buffers = training.first_differing_buffers(pair, steps)
            # If the number is right with rank 0's buffers, the buffers were the cause.
            if buffers and not pair.alignment.copies_buffers:
                rerun = self._run_with_buffers(pair, stop_after=steps)
                if check.is_right_in(number, rerun):
                    return messages.buffers(pair, *buffers, str(number))
        return check.finding()

    def _make_probes(self, check: ResultCheck) -> None:
        """Run 5. Noise can leave a number the same by chance, so we may try twice."""
        if check.needs_machine_probe:
            self._probe(check, replace(check.probe("machine"), clocks="jumping"))
            # A job with a time limit may fail or skip work when its clock jumps.
            if check.lacks_values_from("machine"):
                self._probe(check, replace(check.probe("machine"), clocks="slow"))
        for attempt in range(2):
            if check.needs_evaluation_probe:
                self._probe(check, check.probe("evaluation", attempt))
            if check.needs_training_probe:
                self._probe(check, check.probe("rank 0's training", attempt))
            if check.needs_others_training_probe:
                self._probe(check, check.probe("others' training", attempt))
            if check.first_wrong:
                break
        if check.needs_chance_probe:
            self._probe(check, check.probe("chance"))

    def _probe(self, check: ResultCheck, rerun: Rerun) -> None:
        assert rerun.probe
        config = replace(self._config, run_name=f"probe{self._runs_started}", rerun=rerun)
        announcement = f"Running the ranks again, {_PROBES[rerun.probe.influence]}."
        launched = self._start(replace(self._options, faults=(), link=None), config, announcement)
        # The noise may make the job fail. What the job reported until then is still of use.
        check.learn(rerun, FinishedRun(_load_records(launched, config), launched.results))

    def _compare_with_one_seed(self, first: RunConfig) -> Conclusion | None:
        """Run 6: start again, with the same seed on every rank.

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

    def _run_one_process(
        self, alignment: Alignment, rerun: Rerun | None = None, steps: int | None = None
    ) -> FinishedRun:
        """Replay the tape on one process. Raises Inconclusive if the job does not finish."""
        name = f"reference{self._runs_started}"
        config = replace(self._config, run_name=name, alignment=alignment, rerun=rerun or Rerun())
        options = replace(
            self._options, world_size=1, faults=(), link=None, steps=steps or self._options.steps
        )
        again = " again, to test a difference" if self._has_run_one_process else ""
        self._has_run_one_process = True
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
        with system.signals_postponed():
            config.backups.restore()
        return launched


def _load_records(launched: Launched, config: RunConfig) -> list[RankRecord]:
    """What each rank recorded. A rank that was killed gets an empty record."""
    if launched.report.trace.cutoff == "interrupt":
        raise _Interrupted
    files = map(config.record_path, range(len(launched.report.outputs)))
    return [pickle.loads(file.read_bytes()) if file.exists() else RankRecord() for file in files]


def _read_records(launched: Launched, config: RunConfig) -> FinishedRun:
    """Load a run. Raises Inconclusive if the run is of no use for comparing."""
    report, records = launched.report, _load_records(launched, config)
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
        # The error of a DataLoader's worker holds a whole traceback, which ends with the cause.
        if error := report.trace.ranks[0].error:
            _, is_nested, original = error.message.rpartition(f"\n{error.type}: ")
            first_line = words.cut_short(original.partition("\n")[0])
            cause += f" The original error says `{first_line}`." if is_nested else ""
        raise Inconclusive(f"the job does not finish on one process: {cause}")
    if errors := [record.hook_error for record in records if record.hook_error]:
        raise Inconclusive(f"ddplab could not follow this job ({errors[0]}).")
    if not all(record.ending for record in records):
        raise Inconclusive(
            "the job ended one of its processes before ddplab could save what it had recorded "
            "there."
        )
    return FinishedRun(records, launched.results, _return_line(report.trace))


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
        f"Comparing: the job runs on {world_size} ranks, then on one process, and again if a "
        "difference needs testing. After each run, the job's changes to your files are undone."
    )


def _add_to_report(conclusion: Conclusion, report: Report) -> None:
    report.comparison = conclusion.comparison
    report.findings = [conclusion.finding] if conclusion.finding else []
    # If both the comparison and the first run saw equal random numbers, say so only once.
    is_said = SAME_NUMBERS in conclusion.comparison.reason
    own = (note for note in report.notes if not (is_said and SAME_NUMBERS in note))
    report.notes = [*conclusion.notes, *own]
    ranks = words.plural(len(report.outputs), "rank")
    if conclusion.checked:
        report.checked = f"{ranks} agree with one process in {conclusion.checked}"
