"""Two figures about padding, which is always drawn hatched.

`gather_stage` shows how tensors of different lengths are padded so that they can be gathered.
`sampler_grid` shows how a sampler repeats or drops samples to give all ranks equally many.
"""

import math
from collections.abc import Sequence

from matplotlib.patches import Rectangle

from ddplab._display.figures.canvas import Picture, rank_rows, titled_figure, value_box
from ddplab._display.palette import ALARM, FAINT, INK
from ddplab._trace import words

STAGES = ("sizes", "pad", "gather", "trim")
# The tensors that one rank holds, each as (the rank that it came from, its values).
Blocks = Sequence[tuple[int, Sequence[int]]]


def gather_stage(stage: str, sizes: Sequence[int], held: Sequence[Blocks]) -> Picture:
    """What every rank holds after one of the STAGES of a padded all_gather."""
    title = {
        "sizes": f"1. Sizes: every rank learns that the lengths are {list(sizes)}",
        "pad": f"2. Pad: zeros make every tensor {max(sizes)} long",
        "gather": "3. Gather: every rank has all the tensors, padding and all",
        "trim": "4. Trim: the sizes say where each tensor really ends",
    }[stage]
    figure, (axes,) = titled_figure(title, 0.7 + 0.6 * len(sizes))
    longest = max(*sizes, 1)
    rank_rows(axes, len(sizes), len(sizes) * (longest + 0.4))
    for rank, blocks in enumerate(held):
        for owner, values in blocks:
            for n, value in enumerate(values):
                owners = [owner] if n < sizes[owner] else []
                value_box(axes, owner * (longest + 0.4) + n, rank, str(value), owners)
    return figure


def sampler_grid(shards: Sequence[Sequence[int]], length: int, batch_size: int) -> Picture:
    """Which rank gets which sample in which step. `shards` has each rank's sample indices.

    The figure marks repeated samples, dropped samples, and a step in which some rank has no batch.
    """
    steps = [math.ceil(len(shard) / batch_size) for shard in shards]
    dropped = sorted(set(range(length)).difference(*shards))
    # A sampler gives samples to the ranks in turn, so rank r's n-th sample is at position n *
    # world_size + r. Any position past the end of the dataset is a repeat.
    repeats = [
        (r, n) for r, s in enumerate(shards) for n in range(len(s)) if n * len(shards) + r >= length
    ]
    title = "Every sample counts once, and all ranks take the same steps"
    if min(steps) < max(steps):
        short = [rank for rank, count in enumerate(steps) if count < max(steps)]
        title = f"A collective in step {max(steps)} would hang: "
        title += f"{words.ranks_do(short, 'have')} no batch"
    elif repeats:
        rank, n = repeats[0]
        title = f"Rank {rank} counts sample {shards[rank][n]} again"
        if len(repeats) > 1:
            title += f" ({len(repeats)} repeats in all)"
    elif dropped:
        noun = "samples" if len(dropped) > 1 else "sample"
        title = f"No rank sees {noun} {words.listing(list(map(str, dropped)))}"

    figure, (axes,) = titled_figure(title, 1.4 + 0.6 * len(shards))
    pitch = batch_size + 0.4
    rank_rows(axes, len(shards), max(max(steps) * pitch, 9))
    middles = [step * pitch + batch_size / 2 for step in range(max(steps))]
    axes.set_xticks(
        middles,
        [f"step {n + 1}" if len(middles) < 11 else str(n + 1) for n in range(len(middles))],
        size=12,
    )
    axes.tick_params(labeltop=True, labelbottom=False, labelcolor=INK)
    for rank, shard in enumerate(shards):
        for n, sample in enumerate(shard):
            x = n // batch_size * pitch + n % batch_size
            value_box(axes, x, rank, str(sample), [] if (rank, n) in repeats else [rank])
    if min(steps) < max(steps):
        corner = min(steps) * pitch - 0.08, -0.47
        axes.add_artist(
            Rectangle(corner, batch_size + 0.16, len(shards) - 0.06, fill=False, ec=ALARM, lw=3)
        )
    if dropped:
        note = f"Dropped: {dropped}"
    elif repeats:
        note = "Hatched: a sample repeated as padding"
    else:
        note = " "  # A blank line keeps the layout the same.
    figure.supxlabel(note, size=12, color=ALARM if dropped else FAINT)
    return figure
