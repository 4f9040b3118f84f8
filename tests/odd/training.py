"""Correct fragments that train a DDP model in an unusual way. The replicas stay equal."""

from tests.odd.pieces import Piece


def several_optimizers(dice):
    return Piece(f"""
        model = DDP(make_net())
        trunk = {dice.optimizer("model.module[0].parameters()")}
        head = {dice.optimizer("model.module[2].parameters()")}
        for step, (x, y) in enumerate(load(rank, {dice.steps()})):
            F.mse_loss(model(x), y).backward()
            head.step()
            head.zero_grad()
            if step % {dice.randint(1, 3)} == 0:
                trunk.step()
                trunk.zero_grad()
    """)


def gan(dice):
    return Piece(f"""
        artist, critic = DDP(make_net(2, 4)), DDP(make_net())
        artist_optimizer = {dice.optimizer("artist.parameters()")}
        critic_optimizer = {dice.optimizer("critic.parameters()")}
        for step, (real, _) in enumerate(load(rank, {dice.steps()})):
            fake = artist(torch.randn(8, 2, generator=seeded(10 * step + rank)))
            for _ in range({dice.randint(1, 2)}):
                critic_optimizer.zero_grad()
                F.softplus(-critic(real)).mean().backward()
                F.softplus(critic(fake.detach())).mean().backward()
                critic_optimizer.step()
            artist_optimizer.zero_grad()
            F.softplus(-{dice.pick("critic", "critic.module")}(fake)).mean().backward()
            artist_optimizer.step()
    """)


def activation_checkpointing(dice):
    return Piece(
        top=f"""
        class Thrifty(nn.Module):
            def __init__(self):
                super().__init__()
                self.stem, self.rest = nn.Linear(4, 4), make_net()

            def forward(self, x):
                return checkpoint(self.rest, self.stem(x), use_reentrant={dice.chance(0.5)})
        """,
        body=f"""
        model = DDP(Thrifty())
        optimizer = {dice.optimizer("model.parameters()")}
        for x, y in load(rank, {dice.steps()}):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
        """,
    )


def lbfgs(dice):
    """The loss decides how often the closure runs, so every rank must see the same one."""
    return Piece(f"""
        model = DDP(make_net())
        optimizer = torch.optim.LBFGS(
            model.parameters(),
            lr=0.1,
            max_iter={dice.randint(2, 4)},
            line_search_fn={dice.pick(None, "strong_wolfe")!r},
        )
        for x, y in load(rank, 2):
            def closure():
                optimizer.zero_grad()
                loss = F.mse_loss(model(x), y)
                loss.backward()
                return torch.tensor(mean_over_ranks(loss.item()))

            optimizer.step(closure)
    """)


def update_skipped_by_all(dice):
    """As a gradient scaler does: one rank's overflow reaches all through the all-reduce."""
    return Piece(f"""
        model = DDP(make_net())
        optimizer = {dice.optimizer("model.parameters()")}
        for step, (x, y) in enumerate(load(rank, {dice.steps()})):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            if (rank, step) == ({dice.rank()}, {dice.randint(0, 2)}):
                loss = loss * float("inf")
            loss.backward()
            if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                continue
            optimizer.step()
    """)


def accumulation(dice):
    """Ranks may accumulate different numbers of batches, as only the last one communicates."""
    counts = dice.pick(dice.uneven(1, 4), [3] * dice.size)
    return Piece(f"""
        model = DDP(make_net())
        optimizer = {dice.optimizer("model.parameters()")}
        for _ in range({dice.randint(2, 4)}):
            batches = load(rank, {counts}[rank])
            for index, (x, y) in enumerate(batches, start=1):
                with contextlib.nullcontext() if index == len(batches) else model.no_sync():
                    F.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    """)


def join(dice):
    return Piece(f"""
        model = DDP(make_net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with model.join():
            for x, y in load(rank, {dice.uneven(1, 5)}[rank]):
                optimizer.zero_grad()
                F.mse_loss(model(x), y).backward()
                optimizer.step()
    """)


def sgd_by_hand(dice):
    return Piece(f"""
        model = DDP(make_net())
        for x, y in load(rank, {dice.steps()}):
            F.mse_loss(model(x), y).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    {dice.pick("parameter", "parameter.data")}.sub_(0.01 * parameter.grad)
                    {dice.pick("parameter.grad = None", "parameter.grad.zero_()")}
    """)


def sampler(dice):
    return Piece(f"""
        inputs = torch.randn(size * {dice.pick(8, 12)}, 4, generator=seeded(1))
        dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
        loader = DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset))
        model = DDP(make_net())
        optimizer = {dice.optimizer("model.parameters()")}
        for epoch in range({dice.randint(2, 3)}):
            loader.sampler.set_epoch(epoch)
            for x, y in loader:
                optimizer.zero_grad()
                F.mse_loss(model(x), y).backward()
                optimizer.step()
    """)


def unpadded_evaluation(dice):
    return Piece(f"""
        model = DDP(make_net()).eval()
        examples = torch.randn(size * {dice.randint(0, 4)} + 1, 4, generator=seeded(2))
        totals = torch.zeros(2)
        with torch.no_grad():
            for x in examples[rank::size]:
                totals += torch.tensor([{dice.pick("model", "model.module")}(x).item(), 1])
        dist.all_reduce(totals)
        assert totals[1] == len(examples)
    """)


def different_batches_skipped(dice):
    steps = dice.steps()
    return Piece(f"""
        model = DDP(make_net())
        optimizer = {dice.optimizer("model.parameters()")}
        for index, (x, y) in enumerate(load(rank, {steps})):
            if index == {dice.uneven(0, steps - 1)}[rank]:
                continue
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    """)


def unused_parameters(dice):
    return Piece(
        top="""
        class TwoHeads(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second = make_net(), make_net()

            def forward(self, x, task):
                if task:
                    return self.second(x)
                return self.first(x)
        """,
        body=f"""
        model = DDP(TwoHeads(), find_unused_parameters=True)
        optimizer = {dice.optimizer("model.parameters()")}
        for step, (x, y) in enumerate(load(rank, {dice.steps()})):
            optimizer.zero_grad()
            F.mse_loss(model(x, (step + rank) % 2), y).backward()
            optimizer.step()
        """,
    )


FRAGMENTS = [
    several_optimizers,
    gan,
    activation_checkpointing,
    lbfgs,
    update_skipped_by_all,
    accumulation,
    join,
    sgd_by_hand,
    sampler,
    unpadded_evaluation,
    different_batches_skipped,
    unused_parameters,
]
