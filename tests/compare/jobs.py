"""One training job with many switches. As it stands, it is correct."""

import contextlib
import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ddplab


def data(length=48, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(length, 6, generator=generator)
    return TensorDataset(x, (x[:, :3] + torch.randn(length, 3, generator=generator)).argmax(1))


def network(*middle):
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.ReLU(), nn.Linear(16, 3))


def sharded(dataset, batch=4, **options):
    return DataLoader(dataset, batch, sampler=DistributedSampler(dataset), **options)


class Job:
    """A test changes one thing by a keyword: `Job(loss=...)`."""

    epochs, accumulation = 2, 1
    model = staticmethod(network)
    wrap = staticmethod(DDP)
    loader = staticmethod(lambda: sharded(data()))
    optimizer = staticmethod(lambda parameters: torch.optim.AdamW(parameters, 0.01))
    loss = staticmethod(lambda model, x, y: F.cross_entropy(model(x), y))
    context = staticmethod(contextlib.nullcontext)
    before_step = staticmethod(lambda model: None)
    after_epoch = staticmethod(lambda model, optimizer: None)

    def __init__(self, **changes):
        vars(self).update(changes)

    def __call__(self, rank):
        model, loader, start = self.wrap(self.model()), self.loader(), time.time()
        optimizer = self.optimizer(model.parameters())
        micro_batches = self.accumulation() if callable(self.accumulation) else self.accumulation
        for epoch in range(self.epochs):
            getattr(getattr(loader, "sampler", None), "set_epoch", bool)(epoch)
            model.train()
            for number, (x, y) in enumerate(loader, 1):
                with self.context():
                    loss = self.loss(model, x, y)
                (loss / micro_batches).backward()
                if number % micro_batches == 0:
                    self.before_step(model)
                    optimizer.step()
                    optimizer.zero_grad()
            self.after_epoch(model, optimizer)
            val_loss = self.evaluate(model.eval())
            if rank == 0:
                print(
                    f"[{os.getpid()}] epoch {epoch} loss {loss:.4f} val_loss {val_loss:.4f}", end=""
                )
                print(f" after {time.time() - start:.1f}")

    @torch.no_grad()
    def evaluate(self, model):
        x, y = data(24, seed=1)[dist.get_rank() :: dist.get_world_size()]
        total = F.cross_entropy(model(x), y, reduction="sum")
        dist.all_reduce(total)
        return total / 24


@torch.no_grad()
def of_own_shard(model):
    x, y = data(24, seed=1)[dist.get_rank() :: dist.get_world_size()]
    return F.cross_entropy(model(x), y)


def compare(job, size=2, **options):
    run = ddplab.compare(job, size, **options)
    return run, " ".join(str(run).split())


def fully_sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def summed(model, x, y):
    return F.cross_entropy(model(x), y, reduction="sum")


def by_own_count(model, x, y):
    return (F.cross_entropy(model(x), y, reduction="none") * (y > 0)).sum() / (y > 0).sum().clamp(1)


def by_hand(size=12):
    return [
        data()[rows[dist.get_rank() :: dist.get_world_size()]]
        for rows in torch.arange(48).split(size)
    ]


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 8), nn.Linear(8, 3)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)
        self.recur = nn.GRU(8, 8, num_layers=2, dropout=0.3, batch_first=True)

    def forward(self, x):
        h = self.recur(self.block(self.embed(x[..., None])))[0]
        h = F.scaled_dot_product_attention(h, h, h, dropout_p=0.2 if self.training else 0)
        return self.head(h.mean(1))


class Texts(nn.Module):
    """Of different lengths, each batch padded to its longest."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8, padding_idx=1), nn.Linear(8, 3)

    def forward(self, tokens):
        return self.head(self.embed(tokens).sum(1))

    @staticmethod
    def loader(end=None):
        def pad(samples):
            texts, labels = zip(*samples, strict=True)
            return nn.utils.rnn.pad_sequence(texts, True, 1)[:, :end], torch.tensor(labels)

        texts = [(2 + (torch.arange(1 + n % 11) * n) % 18, n % 3) for n in range(48)]
        return sharded(texts, collate_fn=pad)
