"""Frameworks take the paths that they take on GPUs."""

import os

import pytest
import torch

import ddplab

pytestmark = pytest.mark.slow

LIGHTNING = """
    import lightning, tempfile, torch
    tempfile.tempdir = "."  # Lightning leaves a folder there.

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.BatchNorm1d(2))

        def training_step(self, batch):
            assert batch.is_cuda and self.device.type == "cuda"
            print("at", self.trainer.node_rank, self.local_rank, self.global_rank)
            loss = self.layers(batch).square().sum()
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    if __name__ == "__main__":
        trainer = lightning.Trainer(accelerator="gpu", max_epochs=1, OPTIONS)
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.arange(8.0).view(8, 1) ** 2, 2))
"""


@pytest.mark.exhaustive
def test_lightning_shards_over_two_nodes(run):
    options = "strategy='fsdp', devices=1, num_nodes=2, precision='bf16-mixed'"
    done, report = run(LIGHTNING.replace("OPTIONS", options), "--cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "at 1 0 1" in done.stdout and "2 steps" in report["checked"]


def test_lightning_may_start_the_ranks(run):
    options = "strategy='ddp_fork', devices=2, precision='16-mixed', sync_batchnorm=True"
    done, report = run(LIGHTNING.replace("OPTIONS", options), "--cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "at 0 1 1" in done.stdout and "started these ranks itself" in report["notes"][0]


VALIDATION = """
    import lightning, torch

    class Module(lightning.LightningModule):
        def validation_step(self, batch):
            self.log("mean", batch.mean(), sync_dist=True, batch_size=len(batch))

    trainer = lightning.Trainer(accelerator="gpu", devices=2, logger=False)
    (logged,) = trainer.validate(Module(), torch.utils.data.DataLoader(torch.arange(10.0), 2))
    print("logged", logged["mean"])
"""


def test_lightning_averages_a_validation_metric_over_the_ranks(run):
    done, _ = run(VALIDATION, "--cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "logged 4.5" in done.stdout


def test_accelerate_finds_its_gpus_and_joins_uneven_batches():
    def work(rank):
        from accelerate import Accelerator, DataLoaderConfiguration, PartialState

        assert (PartialState().num_processes, PartialState().device.index) == (2, rank)
        uneven = DataLoaderConfiguration(even_batches=False)
        accelerator = Accelerator(mixed_precision="bf16", dataloader_config=uneven)
        loader = torch.utils.data.DataLoader(torch.arange(3.0)[:, None])
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
        with accelerator.join_uneven_inputs([model]):
            return len([accelerator.backward(model(batch).sum()) for batch in loader])

    assert ddplab.launch(work, 2, rehearse=True, timeout=120).results == [2, 1]


def test_transformers_is_told_to_fetch_no_kernels_for_simulated_gpus(monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")

    def work(rank):
        return os.environ["USE_HUB_KERNELS"]

    assert ddplab.launch(work, 2, rehearse=True).results == ["NO", "NO"]
    assert ddplab.launch(work, 2).results == ["YES", "YES"]
