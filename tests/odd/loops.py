"""An ordinary training loop, with harmless extra work and at most one branch in its body."""

from tests.odd.pieces import MARK, Piece, block, lines, tidy


class Loop:
    def __init__(self, dice):
        self.dice = dice
        self.steps = dice.randint(3, 9)
        self.odd_ranks, self.odd_step = dice.some_ranks(), dice.randrange(self.steps)
        self.top = ""
        self.setup = tidy(f"""
            data = torch.randn(size, {self.steps}, 8, 4, generator=seeded({dice.randrange(99)}))
            data[{self.odd_ranks}, {self.odd_step}, 0, 0] = 500
            batches = data[rank]
        """)
        model, backward, update = dice.pick(with_ddp, with_ddp, with_all_reduce)(dice)
        self.setup = lines(self.setup, model)
        forward = "loss = F.l1_loss(model(x), x.sum(1, keepdim=True))"
        stages = ["model.zero_grad()", forward, backward, update]
        self.statements = list(stages)
        for chore in dice.sample(chores(dice), dice.randint(0, 4)):
            self.statements.insert(dice.randint(0, len(self.statements)), chore)
        self.forward_at = self.statements.index(forward)
        self.backward_at = self.statements.index(backward)
        self.mark = ""

    def add_branch(self, branch, make_condition):
        dice = self.dice
        while True:
            place = dice.randint(0, len(self.statements))
            when = make_condition(dice, self.odd_ranks, self.odd_step, place > self.forward_at)
            piece = branch(dice, when)
            # A rank that skips ahead after backward() may miss only an update, and no collective.
            if not piece.leaves or place <= self.backward_at:
                break
        self.statements.insert(place, lines(when.lead, piece.body))
        self.top, self.setup = piece.top, lines(self.setup, piece.setup)

    def make_uneven(self):
        """Gives the ranks different numbers of batches, which makes the loop itself the fault."""
        lengths = self.dice.uneven(self.steps - 2, self.steps)
        self.setup = lines(self.setup, f"batches = batches[: {lengths}[rank]]")
        self.mark = MARK

    def piece(self, keyword=None):
        dice = self.dice
        if (keyword or dice.pick("for", "for", "while")) == "for":
            loop = block(f"for step, x in enumerate(batches):{self.mark}", *self.statements)
        else:
            header = f"step = -1\nwhile step + 1 < len(batches):{self.mark}"
            loop = block(header, "step += 1", "x = batches[step]", *self.statements)
        if dice.chance(0.3):
            loop = block("for epoch in range(2):", loop, dice.pick("", dice.collective()))
        return Piece(lines(self.setup, loop), top=self.top)


def with_ddp(dice):
    model = f"model = DDP(make_net())\noptimizer = {dice.optimizer('model.parameters()')}"
    return model, "loss.backward()", "optimizer.step()"


def with_all_reduce(dice):
    model = f"""
        model = make_net()
        for parameter in model.parameters():
            dist.broadcast(parameter.data, src=0)
        optimizer = {dice.optimizer("model.parameters()")}
    """
    backward = """
        loss.backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= size
    """
    return tidy(model), tidy(backward), "optimizer.step()"


def chores(dice):
    """Harmless extra work, mostly on only some ranks, and at times in the step of a fault."""
    call = dice.collective()
    return [
        block(f"if rank == {dice.rank()}:", "print('step', step)"),
        block("if x.max() > 100:", "print('an outlier at step', step)"),
        block(f"for _ in range({dice.uneven(0, 4)}[rank]):", "x.square().sum()"),
        lines("left = rank + step", block("while left > 0:", "left -= 2")),
        lines(block("try:", "ratio = step / rank"), block("except ZeroDivisionError:", "pass")),
        "label = 'chief' if rank == 0 else 'worker'",
        "positive = [value for value in x[0].tolist() if value > 0]",
        "spread = mean_over_ranks(\n    x.std().item(),\n)",
        block(f"if step % {dice.randint(2, 3)} == 0:", dice.collective()),
        lines(block(f"if rank in {dice.some_ranks()}:", call), block("else:", call)),
    ]
