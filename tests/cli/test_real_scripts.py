"""Unmodified scripts: frameworks, GPU scripts on the CPU, and scripts that start ranks."""

import os
import runpy

import lightning  # noqa: F401  Warm ranks then have it ready.
import pytest

import ddplab
from tests.helpers import python, run_script, write

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, no_ghosts):
    def run(source, *options, ranks=2):
        done, report = run_script(tmp_path, source, *options, ranks=ranks)
        return done, report and report["findings"]

    return run


def blamed(finding):
    return finding["sites"][0]["stack"][0]["source"]


def test_a_gpu_script_is_rehearsed_and_its_bug_is_found(run):
    source = """
        import os, torch, torch.distributed as dist
        from torch.utils.data import DataLoader, DistributedSampler
        assert torch.cuda.is_available() and torch.cuda.device_count() == 2
        local = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(local)
        device = torch.device("cuda", local)
        dist.init_process_group("nccl", device_id=device)
        dist.new_group(backend=dist.Backend.NCCL)
        model = torch.nn.Linear(2, 1, device="cuda").cuda().to(local).to(f"cuda:{local}").to(device)
        model = torch.nn.parallel.DistributedDataParallel(model, [local], output_device=local)
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cuda")
        data = torch.arange(16.0).view(8, 2).pin_memory()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for batch in DataLoader(data, 2, sampler=DistributedSampler(data), pin_memory=True):
            with torch.autocast("cuda"), torch.cuda.device(local):
                loss = model(batch.cuda(non_blocking=True).to(local, torch.float32)).sum()
            scaler.scale(loss + torch.ones((), device=torch.cuda.current_device())).backward()
            scaler.step(optimizer), scaler.update()
        end.record(), torch.cuda.synchronize(), torch.cuda.max_memory_allocated()
        assert start.elapsed_time(end) > 0
        torch.save(data, f"{local}.pt"), torch.load(f"{local}.pt", map_location=f"cuda:{local}")
        dist.barrier(device_ids=[local])
        if local == 0:
            dist.all_reduce(torch.ones(1, device=local))
    """
    done, findings = run(source, "--cpu")
    assert "the GPUs are simulated" in done.stderr
    assert [finding["kind"] for finding in findings] == ["only-some-ranks"], done.stderr
    assert blamed(findings[0]).startswith("dist.all_reduce")


def test_what_needs_a_gpu_gets_its_line(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    _, (finding,) = run("import torch\ntorch.ones(1).cuda(99)", ranks=1)
    assert blamed(finding) == "torch.ones(1).cuda(99)" and "--cpu" in finding["fix"], finding


LIGHTNING = """
    import lightning, torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            for name in ["loss", "accuracy"][:: (-1) ** self.global_rank]:
                self.log(name, 1.0, sync_dist=True)
            return self.layer(batch).sum()

        def on_train_end(self):
            if self.trainer.is_global_zero:
                self.all_gather(torch.ones(1))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(accelerator="gpu", devices=[0, 1], max_epochs=2)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.arange(8.0).view(8, 1)))
"""


def test_lightning_on_gpus_is_rehearsed_and_the_frameworks_call_is_named(run):
    done, findings = run(LIGHTNING, "--cpu")
    assert blamed(findings[0]) == "self.all_gather(torch.ones(1))", done.stdout
    assert "LightningModule.all_gather()" in findings[0]["message"]


def rehearsed_warm(source, folder):
    """The findings of a script, on ranks that need not import Lightning anew."""
    write(folder / "train.py", source)

    def work(rank):
        os.chdir(folder)
        runpy.run_path(str(folder / "train.py"))

    return ddplab.launch(work, rehearse=True, check=False, timeout=120).findings


def test_lightnings_log_in_two_orders_is_found(tmp_path):
    source = LIGHTNING.replace("self.trainer.is_global_zero", "False")
    (finding,) = rehearsed_warm(source, tmp_path)
    assert finding.kind == "different-order" and "accuracy'" in finding.message


def test_lightnings_log_on_one_rank_is_not_taken_for_a_layer(tmp_path):
    source = LIGHTNING.replace("[:: (-1) ** self.global_rank]", "[: self.global_rank]")
    source = source.replace("sync_dist=True", "sync_dist=True, prog_bar=True")
    finding, *_ = rehearsed_warm(source, tmp_path)
    assert "LightningModule.log()" in finding.message and "batches" not in finding.fix
    assert "model" not in finding.fix


def test_a_count_of_devices_that_disagrees_gets_its_line(run):
    _, (finding,) = run(LIGHTNING, "--cpu", ranks=1)
    assert blamed(finding).startswith("trainer = ") and "or pass -n 2" in finding["message"]


def test_accelerate_trains_cleanly_and_torchmetrics_on_one_rank_is_named(run):
    source = """
        import accelerate, torch, torchmetrics
        accelerator, model = accelerate.Accelerator(), torch.nn.Linear(1, 1)
        loader = torch.utils.data.DataLoader(torch.arange(7.0).view(7, 1), 2, shuffle=True)
        optimizer = torch.optim.SGD(model.parameters())
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        metric = torchmetrics.MeanMetric().to(accelerator.device)
        for batch in [*loader, *loader]:
            accelerator.backward(model(batch).sum())
            optimizer.step()
            metric.update(batch)
        if accelerator.is_main_process:
            metric.compute()
    """
    done, (finding,) = run(source, "--cpu")
    assert blamed(finding) == "metric.compute()" and "compute()" in finding["message"], done.stdout


SPAWNS = """
    import sys, torch, torch.distributed as dist, torch.multiprocessing as mp

    def work(rank):
        dist.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2)
        dist.all_reduce(torch.ones(1))
        return 1 / rank

    if __name__ == "__main__":
        START
"""
STARTS = ["mp.spawn(work, nprocs=2)", "[mp.Process(target=work, args=[r]).start() for r in (0, 1)]"]


@pytest.mark.parametrize("start", STARTS)
def test_record_follows_a_script_that_starts_ranks(tmp_path, start):
    write(tmp_path / "train.py", SPAWNS.replace("START", start))
    command = ["-m", "ddplab", "record", "out", "train.py", (tmp_path / "store").as_uri()]
    done = python(*command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert "no rank was recorded" not in done.stderr
    recorded = ddplab.explain(tmp_path / "out")
    assert recorded.findings[0].message.startswith(
        "rank 0 raised ZeroDivisionError (line 6 of train.py)"
    )


def test_record_warns_if_no_rank_was_recorded(tmp_path):
    write(tmp_path / "a.py", "print('no GPU')")
    done = python("-m", "ddplab", "record", "out", "a.py", cwd=tmp_path)
    assert done.returncode == 0 and done.stderr.count("no rank was recorded") == 1


@pytest.mark.exhaustive
def test_record_follows_lightning_under_plain_python(tmp_path):
    write(
        tmp_path / "a.py",
        LIGHTNING.replace('"gpu", devices=[0, 1]', '"cpu", devices=2').replace(
            "self.trainer.is_global_zero", "True"
        ),
    )
    done = python("-m", "ddplab", "record", "out", "a.py", cwd=tmp_path)
    recorded = ddplab.explain(tmp_path / "out")
    assert (done.returncode, recorded.world_size) == (0, 2), done.stderr
    assert "different-order" in [finding.kind for finding in recorded.findings]
    assert "accuracy" not in recorded.findings[-1].message
