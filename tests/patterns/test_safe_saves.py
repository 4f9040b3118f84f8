"""Saving never costs a good save, and loading never returns something other than what was saved."""

import multiprocessing
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

from ddplab import patterns as p
from tests.patterns.helpers import on_ranks

RELEASED = Path(__file__).parents[1] / "released" / "89967b1" / "checkpoints"


@pytest.fixture
def start():
    """Runs `job(pause)` in a process of its own, until it calls `pause` or ends."""
    import torch.distributed.checkpoint

    context, processes = multiprocessing.get_context("fork"), []

    def start(job):
        ours, theirs = context.Pipe()

        def main():
            torch.set_num_threads(1)
            job(lambda: (theirs.send("paused"), theirs.recv()))
            theirs.send("ended")

        processes.append(process := context.Process(target=main))
        process.start()
        theirs.close()
        if ours.recv() == "ended":  # If the job raises, so does this.
            process.join()
        process.connection = ours
        return process

    yield start
    for process in processes:
        kill(process)


def kill(process):
    process.kill()
    process.join()


class Pauses:
    """Stops a save half way, when it is pickled."""

    def __init__(self, pause):
        self.pause = pause

    def __reduce__(self):
        self.pause()
        return str, ("paused",)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def the_save(folder):
    return folder / (folder / "latest").read_text()


def test_another_jobs_save_is_refused_until_we_resume_from_it(start, tmp_path):
    start(lambda _: p.save_job({"step": 1}, tmp_path))
    name = the_save(tmp_path).name
    for pointer in (name, None):
        if pointer is None:
            (tmp_path / "latest").unlink()
        before = contents(tmp_path)
        with pytest.raises(ValueError, match="another job's save"):
            p.save_job({"step": 0}, tmp_path)
        assert contents(tmp_path) == before
    assert p.resume_job({}, tmp_path) == {"step": 1}
    p.save_job({"step": 2}, tmp_path)
    assert len(list(tmp_path.iterdir())) == 2 and not (tmp_path / name).exists()


def test_a_save_that_the_user_renamed_is_never_deleted(start, tmp_path):
    start(lambda _: p.save_job({"step": 1}, tmp_path))
    best = the_save(tmp_path).rename(tmp_path / "save-best")
    (tmp_path / "latest").write_text("save-best\n")
    with pytest.raises(ValueError, match="another job's save, save-best"):
        p.save_job({"step": 0}, tmp_path)
    p.resume_job({}, tmp_path)
    for step in (2, 3):
        p.save_job({"step": step}, tmp_path)
    assert [p.resume_job({}, folder)["step"] for folder in (best, tmp_path)] == [1, 3]


def test_a_folder_is_the_same_under_any_of_its_names(start, tmp_path, monkeypatch):
    start(lambda _: p.save_job({"step": 1}, tmp_path / "job"))
    (tmp_path / "link").symlink_to("job")
    monkeypatch.chdir(tmp_path)
    p.resume_job({}, "link")
    p.save_job({"step": 2}, "job")
    assert len(os.listdir("job")) == 2


def test_a_folder_is_in_use_until_its_job_is_killed(start, tmp_path):
    owner = start(lambda pause: (p.save_job({"step": 1}, tmp_path), pause()))
    assert p.resume_job({}, tmp_path) == {"step": 1}
    with pytest.raises(ValueError, match="is in use"):
        p.save_job({"step": 2}, tmp_path)
    kill(owner)
    p.save_job({"step": 2}, tmp_path)


def test_a_job_that_was_overtaken_is_refused(start, tmp_path):
    def job(pause):
        p.save_job({"step": 1}, tmp_path)
        pause()
        p.save_job({"step": 1000}, tmp_path)

    owner = start(job)
    p.resume_job({}, tmp_path)
    owner.connection.send("go on")
    owner.join()
    with pytest.raises(ValueError, match="another job's save"):
        p.save_job({"step": 2}, tmp_path)
    assert p.resume_job({}, tmp_path) == {"step": 1000}


def test_a_restarted_job_goes_on_saving_into_all_of_its_folders(start, tmp_path):
    start(lambda _: [p.save_job({"step": 1}, tmp_path / name) for name in ("last", "best")])
    p.resume_job({}, tmp_path / "last")
    p.save_job({"step": 2}, tmp_path / "best")
    assert len(list((tmp_path / "best").iterdir())) == 2


def test_a_killed_job_save_is_ignored_and_then_removed(start, tmp_path):
    kill(start(lambda pause: p.save_job({"x": torch.ones(1), "y": Pauses(pause)}, tmp_path)))
    assert list(tmp_path.iterdir())
    with pytest.raises(FileNotFoundError):
        p.resume_job({}, tmp_path)
    p.save_job({"step": 1}, tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_save_is_found_without_latest_and_never_taken_for_a_first_run(tmp_path):
    p.save_job({"step": 1}, tmp_path)
    save = the_save(tmp_path)
    (tmp_path / "latest").unlink()
    assert p.resume_job({}, tmp_path) == p.resume_job({}, save) == {"step": 1}
    with pytest.raises(ValueError, match="is a single save"):
        p.save_job({}, save)
    best = shutil.copytree(save, tmp_path / "save-best")
    ambiguous, a_file, deleted = tmp_path, best / "rank-0.pt", save
    for path in (ambiguous, a_file, deleted):
        if path == deleted:
            shutil.rmtree(save)
        with pytest.raises(ValueError) as caught:
            p.resume_job({}, path)
        assert not isinstance(caught.value, FileNotFoundError)


def test_a_bare_parameter_resumes_in_place(tmp_path):
    def parts(value, size=2):
        scale, bias = (nn.Parameter(torch.full([size], value)) for _ in range(2))
        leaf = torch.tensor(value, requires_grad=True)
        return {"scale": scale, "more": {"bias": bias, "leaf": leaf}}

    p.save_job(parts(1.0), tmp_path)
    live = parts(0.0)
    assert p.resume_job(live, tmp_path)["scale"] is live["scale"]
    assert_close(live, parts(1.0))
    with pytest.raises(ValueError, match="no tensor of that shape"):
        p.resume_job(parts(0.0, size=3), tmp_path)


class Largest(p.Metric):
    def empty(self):
        return torch.zeros(())

    def add(self, values):
        self.state = self.state.maximum(values.max())

    def result(self, world):
        return max(world.share(self.state))


def every_metric():
    kinds = [getattr(p, name) for name in p.__all__]
    kinds = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, p.Metric)]
    metrics = {k.__name__: k() for k in kinds if k not in (p.Metric, p.FunctionMetric)}
    return nn.ModuleDict(metrics | {"function": p.FunctionMetric(lambda a, b: (a * b).sum())})


def test_on_another_number_of_ranks_each_ranks_state_is_merged_or_refused(tmp_path):
    def new_loader():
        return p.ResumableLoader(DataLoader(range(12), sampler=DistributedSampler(range(12))))

    def values(metrics):
        return {name: metric.compute() for name, metric in metrics.items()}

    def save(rank, folder):
        metrics, largest, loader = every_metric(), Largest(), new_loader()
        for name, metric in metrics.items():
            scores = torch.rand(9, generator=torch.Generator().manual_seed(rank))
            metric.update(scores.round() if name == "Accuracy" else scores, torch.arange(9) % 2)
        largest.update(torch.tensor(rank))
        parts = {"metrics": metrics, "largest": largest, "loader": loader, "count": rank}
        for _ in loader:
            if loader.position == 2:
                p.save_job(parts | {"step": 2}, folder)
        return values(metrics)

    def resume(rank, folder):
        parts = {"metrics": every_metric(), "loader": new_loader()}
        with pytest.warns(UserWarning):
            with pytest.raises(ValueError, match="'count' differed between the"):
                p.resume_job(parts | {"count": 0}, folder)
            assert p.resume_job(parts, folder).keys() == {"metrics", "loader", "step"}
            try:
                largest = p.resume_job({"largest": Largest()}, folder)["largest"].compute()
            except ValueError as error:
                largest = str(error)
        return values(parts["metrics"]), [batch.item() for batch in parts["loader"]], largest

    again = {"ignore": ["same-shuffle"]}
    by_three = on_ranks(save, 3, tmp_path / "3")[0]
    on_two = on_ranks(lambda r: (resume(r, tmp_path / "3"), save(r, tmp_path / "2")), 2, **again)
    (fewer, by_two), (other, _) = on_two
    assert_close(fewer[0], by_three)
    assert sorted(fewer[1] + other[1]) == list(range(12))
    assert "does not know how Largest combines" in fewer[2]
    more = on_ranks(resume, 3, tmp_path / "2")[2]
    assert_close(more[0], by_two)
    assert more[2] == 1


def test_in_step_ends_the_epoch_on_every_rank():
    def program(rank):
        loader = p.ResumableLoader("abcd"[: 2 + 2 * rank])
        with pytest.warns(UserWarning, match="data unread"):
            return ["".join(p.in_step(loader)) for _ in range(2)], loader.epoch

    assert on_ranks(program, 2) == [(["ab", "ab"], 2)] * 2


def zero(path, at, length):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(bytes(length))


@pytest.mark.parametrize("checksums", [True, False], ids=["default", "switched off"])
def test_4_kb_of_zeros_in_the_middle_are_an_error(checksums, tmp_path):
    state = {"weights": torch.rand(50_000), "text": "x" * 200_000}
    with torch.utils.serialization.config.patch({"save.compute_crc32": checksums}):
        p.save_checkpoint({"weights": state["weights"]}, tmp_path / "c.pt")
        p.save_job(state, tmp_path / "job")
    save = the_save(tmp_path / "job")
    for path, load in [
        (tmp_path / "c.pt", lambda: p.load_checkpoint(tmp_path / "c.pt")),
        *((path, lambda: p.resume_job({}, save)) for path in save.iterdir()),
    ]:
        good = path.read_bytes()
        zero(path, len(good) // 2, 4096)
        with pytest.raises(ValueError, match=f"{path.name} is damaged"):
            load()
        path.write_bytes(good)
        load()


def test_damage_to_a_released_file_is_an_error_too(tmp_path):
    copy = shutil.copytree(RELEASED, tmp_path / "copy")
    path = copy / "plain.pt"
    zero(path, path.read_bytes().index(torch.arange(100.0, 110).numpy().tobytes()), 40)
    with pytest.raises(ValueError, match="is damaged"):
        p.load_checkpoint(path)
    path = the_save(copy / "job") / "__1_0.distcp"
    zero(path, path.read_bytes().index(torch.tensor(4.0).double().numpy().tobytes()), 8)
    with pytest.raises(ValueError, match="is damaged"), pytest.warns(UserWarning):
        p.resume_job({}, copy / "job")


def test_files_without_checksums_still_open(tmp_path):
    torch.save(torch.ones(2), tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(torch.ones(2), tmp_path / "b.pt")
    assert [p.load_checkpoint(path).sum() for path in tmp_path.iterdir()] == [2, 2]


def test_a_symlink_and_a_files_mode_stay(tmp_path):
    real, link = tmp_path / "real.pt", tmp_path / "link.pt"
    link.symlink_to("real.pt")
    p.save_checkpoint(1, link)
    real.chmod(0o600)
    p.save_checkpoint(2, link)
    assert link.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o600
    assert p.load_checkpoint(real) == 2
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        p.save_checkpoint(1, tmp_path / "pipe")


def test_a_state_that_would_not_load_never_replaces_a_good_checkpoint(tmp_path):
    p.save_checkpoint(1, path := tmp_path / "c.pt")
    with pytest.raises(ValueError, match=r"was left as it is.*Linear"):
        p.save_checkpoint(nn.Linear(1, 1), path)
    assert p.load_checkpoint(path) == 1 and list(tmp_path.iterdir()) == [path]
    torch.save(1, path, _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="was left as it is"):
        p.save_checkpoint(nn.Linear(1, 1), path)


def test_a_partial_checkpoint_is_removed_once_its_writer_is_dead(start, tmp_path):
    p.save_checkpoint(1, tmp_path / "a.pt")
    writer = start(lambda pause: p.save_checkpoint(Pauses(pause), tmp_path / "a.pt"))
    p.save_checkpoint(2, tmp_path / "b.pt")
    assert len(list(tmp_path.iterdir())) == 3
    kill(writer)
    p.save_checkpoint(2, tmp_path / "b.pt")
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "b.pt"]
    assert p.load_checkpoint(tmp_path / "a.pt") == 1
