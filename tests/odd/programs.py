"""Puts fragments together into whole programs."""

from dataclasses import dataclass

from tests.odd import conditions, control, messages, threads, timeouts, training
from tests.odd.branches import BRANCHES, uneven_for, uneven_while
from tests.odd.loops import Loop
from tests.odd.pieces import MARK, Dice, Piece, block, lines
from tests.odd.prelude import PRELUDE

FRAGMENTS = [
    *control.FRAGMENTS,
    *messages.FRAGMENTS,
    *threads.FRAGMENTS,
    *timeouts.FRAGMENTS,
    *training.FRAGMENTS,
]
LOOP_KEYWORDS = {uneven_for: "for", uneven_while: "while"}


@dataclass(frozen=True)
class Program:
    source: str  # Defines main(rank).
    size: int
    line: int | None = None  # The line at which the ranks of a faulty program diverge.
    sort: str | None = None


def correct(seed):
    dice = Dice(f"correct {seed}")
    return assemble(dice, correct_pieces(dice, dice.randint(2, 5), BRANCHES))


def faulty(seed):
    """Seeds cycle through the 13 sorts of fault, so 13 seeds in a row cover them all."""
    dice = Dice(f"faulty {seed}")
    branch = BRANCHES[seed % len(BRANCHES)]
    others = [other for other in BRANCHES if other is not branch]
    pieces = correct_pieces(dice, dice.randint(1, 4), others)
    pieces.insert(dice.randint(0, len(pieces)), fault(dice, branch))
    return assemble(dice, pieces, sort=branch.__name__)


def correct_pieces(dice, count, branches):
    pieces = [fragment(dice) for fragment in dice.sample(FRAGMENTS, count)]
    if dice.chance(0.5):
        pieces.insert(dice.randint(0, count), agreed_loop(dice, dice.choice(branches)))
    return pieces


def agreed_loop(dice, branch):
    """The loop gets its own function, so that a `return` in the loop skips nothing else."""
    loop = Loop(dice)
    loop.add_branch(branch, conditions.agreed)
    piece = loop.piece()
    return in_function(Piece(piece.body.replace(MARK, ""), piece.top.replace(MARK, "")), "fit")


def fault(dice, branch):
    """A branch between two fragments, a branch in a training loop, or an uneven loop."""
    if dice.chance(0.25):
        piece = branch(dice, conditions.by_rank(dice))
        if not piece.leaves:
            return Piece(lines(piece.setup, piece.body), piece.top)
    loop = Loop(dice)
    if branch in LOOP_KEYWORDS and dice.chance(0.6):
        loop.make_uneven()
        return loop.piece(LOOP_KEYWORDS[branch])
    loop.add_branch(branch, conditions.divided)
    return loop.piece()


def in_function(piece, name):
    function = block(f"def {name}(rank, size):", piece.body)
    return Piece(f"{name}(rank, size)", top=paragraphs(piece.top, function))


def paragraphs(*texts):
    return "\n\n\n".join(text for text in texts if text)


def assemble(dice, pieces, sort=None):
    tops, bodies = [], []
    for number, piece in enumerate(pieces, start=1):
        for name in ["phase", "run_phase", "start_phase"][: dice.pick(0, 0, 1, 1, 2, 3)]:
            piece = in_function(piece, f"{name}_{number}")
        tops.append(piece.top)
        bodies.append(piece.body)
    main = block("def main(rank):", "size = dist.get_world_size()", *bodies)
    source = paragraphs(PRELUDE, *tops, main) + "\n"
    if sort is None:
        return Program(source, dice.size)
    (line,) = [n for n, text in enumerate(source.splitlines(), start=1) if text.endswith(MARK)]
    return Program(source.replace(MARK, ""), dice.size, line, sort)
