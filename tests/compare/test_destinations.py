"""A result is found wherever the job puts it, and however it is written."""

import csv
import json
import logging
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ddplab._compare.records import Output, RankRecord
from ddplab._compare.verdict.numbers import numbers_in
from ddplab._compare.verdict.runs import FinishedRun
from tests.compare.jobs import Job, compare, network, of_own_shard


def evaluation(rank, report, is_reduced):
    torch.manual_seed(0)
    score = (Job().evaluate if is_reduced else of_own_shard)(network()).item()
    if rank == 0:
        report(score)


def to_json(score):
    json.dump({"at": time.time(), "val": {"score": score}}, open("out.json", "w"), indent=2)  # noqa: SIM115
    assert json.loads(Path("out.json").read_text())["val"]["score"] == score


def to_csv(score):
    with open("out.csv", "w", newline="") as file:
        csv.writer(file).writerows([["pid", "score"], [os.getpid(), score]])
    assert Path("out.csv").read_bytes().count(b"\r\n") == 2


def to_a_log_file(score):
    logging.basicConfig(filename="run.log", format="%(asctime)s %(message)s", force=True)
    logging.warning("score=%.4f", score)


def to_a_progress_bar(score):
    from tqdm import tqdm

    with tqdm(total=1) as bar:
        bar.set_postfix(score=f"{score:.4f}")


def to_tensorboard(score):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("events") as writer:
        writer.add_scalar("val/score", score)


def to_wandb(score):
    assert os.environ["WANDB_MODE"] == "disabled"  # Nothing may be uploaded.
    import wandb

    with wandb.init() as run:
        run.log({"val": {"score": score}})


REPORTS = {
    "JSON": to_json,
    "CSV": to_csv,
    "a log file": to_a_log_file,
    "a progress bar": to_a_progress_bar,
    "NumPy's savetxt": lambda score: np.savetxt("out.csv", [score], header="score", comments=""),
    "a checkpoint": lambda score: torch.save({"model": {}, "score": score}, "best.pt"),
    "before a rate's unit": lambda score: print(f"score {score:.4f} tok/s {time.time() % 1}"),
    "a whole percentage": lambda score: print(f"score: {score * 1000:.0f}%"),
    "TensorBoard": pytest.param(to_tensorboard, marks=pytest.mark.slow),
    "wandb": pytest.param(to_wandb, marks=pytest.mark.slow),
}


@pytest.mark.parametrize("report", REPORTS.values(), ids=REPORTS)
def test_a_result_is_judged(report, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, text = compare(evaluation, args=(report, True))
    assert run.comparison == "agrees" and "score`" in run.checked, text
    run, text = compare(evaluation, args=(report, False))
    assert run.comparison == "differs" and "score`" in run.findings[0].message, text


def test_an_evaluation_whose_result_cannot_be_read_is_inconclusive(tmp_path):
    def report(score):
        (tmp_path / "score").write_bytes(str(score).encode())
        print("rate 0.125")

    run, text = compare(evaluation, args=(report, False))
    assert run.comparison == "inconclusive" and "found no result of that evaluation" in text, text


@pytest.mark.parametrize("is_renamed", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("are_names_distinct", [True, False])
def test_files_in_which_the_ranks_hand_over_their_parts_are_no_results(
    are_names_distinct, is_renamed, tmp_path
):
    @torch.no_grad()
    def predict(rank):
        torch.manual_seed(0)
        scores = network()(torch.randn(9, 6)[rank :: dist.get_world_size()])[:, 0]
        for turn in range(dist.get_world_size()):
            if turn == rank:
                name = f"part_{rank * are_names_distinct}.txt"
                file = tmp_path / (f"unfinished_{rank}" if is_renamed else name)
                file.write_text(" ".join(map(str, scores.tolist())))
                file.rename(tmp_path / name)
            dist.barrier()
        if rank == 0:
            merged = [float(x) for part in tmp_path.iterdir() for x in part.read_text().split()]
            print(f"score {sum(merged) / len(merged):.5f}")

    run, text = compare(predict)
    assert run.comparison == ("agrees" if are_names_distinct else "differs"), text
    assert "`score`" in text and "own value" not in text, text


@pytest.mark.slow
def test_a_file_with_one_ranks_share_of_the_predictions_is_not_called_wrong(tmp_path):
    @torch.no_grad()
    def predict(rank):
        torch.manual_seed(0)
        scores = network()(torch.randn(9, 6)[rank :: dist.get_world_size()])[:, 0]
        (tmp_path / f"part_{rank}.txt").write_text(" ".join(map(str, scores.tolist())))

    run, text = compare(predict)
    assert run.comparison == "inconclusive" and "may write a part" in text, text


def test_a_result_that_all_ranks_write_to_one_file_counts_even_if_the_job_reads_it(tmp_path):
    def evaluate(model):
        (tmp_path / "own.txt").write_text(f"own_loss {of_own_shard(model):.4f}")
        (tmp_path / "own.txt").read_text()
        return Job().evaluate(model)

    run, text = compare(Job(evaluate=evaluate))
    assert run.comparison == "inconclusive" and "own_loss" in text, text


@pytest.mark.parametrize("are_ids_right", [True, False])
def test_rows_with_ids_may_come_in_any_order(are_ids_right, tmp_path):
    @torch.no_grad()
    def predict(rank):
        torch.manual_seed(0)
        x, size = torch.randn(8, 6), dist.get_world_size()
        parts = [None] * size
        dist.all_gather_object(parts, network()(x[rank::size])[:, 0].tolist())
        ids = [n for r in range(size) for n in range(r, 8, size)] if are_ids_right else range(8)
        if rank == 0:
            rows = zip(ids, (value for part in parts for value in part), strict=True)
            (tmp_path / "out.txt").write_text("".join(f"{n} {v:.4f}\n" for n, v in rows))

    run, text = compare(predict)
    assert run.comparison == ("agrees" if are_ids_right else "differs"), text


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("top1:23.90 Acc@5 7 top-3 0.5", [("top1", 23.9), ("Acc@5", 7), ("top-3", 0.5)]),
        ("saved 0010.pt, rate 1.e-05", [("saved", 10), ("rate", 1e-5)]),
        ("err 23.90 tok/s 1200", [("err", 23.9), ("tok/s", 1200)]),
        ("[INFO] 12:30:05 val loss=-1e-3, 2.5s", [("val loss", -0.001), ("val loss", 2.5)]),
        ("Accuracy: 28/56 (50%)", [("Accuracy", 28), ("Accuracy", 56), ("Accuracy", 50)]),
        ("{'f1': tensor(0.25, dtype=torch.float64), 'n': 1,200}", [("f1", 0.25), ("n", 1200)]),
    ],
)
def test_the_numbers_of_a_line_and_their_names(line, expected):
    run = FinishedRun([RankRecord(outputs=[Output(line, "", (), 0, 0, 0, 0)])])
    assert [(number.name, number.value) for number in numbers_in(run).values()] == expected


@pytest.mark.parametrize("is_in_order", [True, False])
def test_a_result_may_be_words(is_in_order, tmp_path):
    @torch.no_grad()
    def predict(rank):
        torch.manual_seed(0)
        x, size = 10 * torch.randn(24, 6), dist.get_world_size()
        parts = [None] * size
        dist.all_gather_object(parts, network()(x[rank::size]).argmax(1))
        classes = torch.stack(parts, dim=int(is_in_order)).flatten()
        if rank == 0:
            (tmp_path / "out.txt").write_text(" ".join(("cat", "dog", "owl")[n] for n in classes))

    run, text = compare(predict)
    assert run.comparison == ("agrees" if is_in_order else "differs"), text
