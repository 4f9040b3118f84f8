"""What programs are made of: pieces of source text, and the random choices that vary them."""

import random
import textwrap
from dataclasses import dataclass

# Marks the line at which the ranks may diverge. The mark is removed from the finished program.
MARK = "  # parts"


@dataclass
class Piece:
    body: str  # Statements. They may use `rank` and `size`.
    top: str = ""  # Definitions for the top level of the module.
    setup: str = ""  # Statements to run once, before any loop that holds the body.
    leaves: bool = False  # The body continues, breaks or returns out of a loop around it.

    def __post_init__(self):
        self.body, self.top, self.setup = tidy(self.body), tidy(self.top), tidy(self.setup)


class Dice(random.Random):
    """The random choices for one program. The first choice is the world size."""

    def __init__(self, seed):
        super().__init__(seed)
        self.size = self.randint(2, 4)

    def pick(self, *options):
        return self.choice(options)

    def chance(self, probability):
        return self.random() < probability

    def rank(self):
        return self.randrange(self.size)

    def some_ranks(self):
        """At least one rank, and never all."""
        return sorted(self.sample(range(self.size), self.randint(1, self.size - 1)))

    def members(self):
        """The ranks of a subgroup: at least two."""
        return sorted(self.sample(range(self.size), self.randint(2, self.size)))

    def uneven(self, low, high):
        """One number for each rank, and not all the same."""
        while True:
            numbers = [self.randint(low, high) for _ in range(self.size)]
            if len(set(numbers)) > 1:
                return numbers

    def steps(self):
        return self.randint(3, 6)

    def optimizer(self, parameters):
        return self.pick(
            f"torch.optim.SGD({parameters}, lr=0.01)",
            f"torch.optim.SGD({parameters}, lr=0.01, momentum=0.9)",
            f"torch.optim.Adam({parameters}, lr=0.001)",
        )

    def collective(self):
        """An expression that communicates on the default group."""
        tensor = f"torch.ones({self.randint(1, 5)})"
        return self.pick(
            "dist.barrier()",
            f"dist.all_reduce({tensor})",
            f"dist.all_reduce({tensor}, async_op=True).wait()",
            f"dist.broadcast({tensor}, src={self.rank()})",
            f"dist.reduce({tensor}, dst={self.rank()})",
            f"dist.all_gather([{tensor} for _ in range(dist.get_world_size())], {tensor})",
            "dist.all_gather_object([None] * dist.get_world_size(), rank)",
        )


def tidy(text):
    return textwrap.dedent(text).strip("\n").rstrip()


def lines(*texts):
    return "\n".join(text for text in texts if text)


def block(header, *texts):
    return lines(header, textwrap.indent(lines(*texts), "    "))
