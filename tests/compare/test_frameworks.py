"""Lightning and Accelerate build their own loaders, wrap the optimizer, and log for the job."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from tests.compare.jobs import compare, data, network

lightning = pytest.importorskip("lightning")
accelerate = pytest.importorskip("accelerate")


class Classifier(lightning.LightningModule):
    def __init__(self, sync_dist):
        super().__init__()
        self.layers, self.sync_dist = network(torch.nn.Dropout(0.2)), sync_dist

    def training_step(self, batch):
        loss = F.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        loss = F.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("val_loss", loss, sync_dist=self.sync_dist)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def with_lightning(rank, sync_dist, held_out_length=24):
    quiet = {"logger": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_epochs=2, accumulate_grad_batches=2, **quiet
    )
    model, held_out = Classifier(sync_dist), DataLoader(data(held_out_length, seed=1), 4)
    trainer.fit(model, DataLoader(data(49), 4, shuffle=True), held_out)
    trainer.validate(model, held_out)


def test_lightning_agrees_unless_its_validation_is_of_one_shard():
    run, text = compare(with_lightning, args=(True,))
    assert run.comparison == "agrees" and "of 8 steps, and" in run.checked, text
    run, text = compare(with_lightning, args=(False,))
    assert run.findings[0].stage == "output" and "`val_loss`" in run.findings[0].message, text


def test_lightnings_sanity_check_may_cover_the_whole_shard_of_each_rank():
    run, text = compare(with_lightning, args=(True, 16))
    assert run.comparison == "agrees", text


def with_accelerate(rank, trims):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    accelerator, model = accelerate.Accelerator(), network()
    model, optimizer, train, held_out = accelerator.prepare(
        model,
        torch.optim.Adam(model.parameters(), 0.01),
        DataLoader(data(50), 4, shuffle=True),
        DataLoader(data(21, seed=1), 4),
    )
    for _ in range(2):
        for x, y in train:
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
    gather = accelerator.gather_for_metrics if trims else accelerator.gather
    with torch.no_grad():
        losses = [gather(F.cross_entropy(model(x), y, reduction="none")) for x, y in held_out]
    accelerator.print(f"val_loss {torch.cat(losses).mean():.4f}")


def test_accelerate_agrees_unless_its_padding_is_counted():
    run, text = compare(with_accelerate, args=(True,))
    assert run.comparison == "agrees" and "of 14 steps, and in `val_loss`" in run.checked, text
    run, text = compare(with_accelerate, args=(False,))
    assert run.findings[0].stage == "output" and "`val_loss`" in run.findings[0].message, text
