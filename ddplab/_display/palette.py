"""One colour a rank, everywhere. Okabe and Ito's palette, less the red that we keep for alarm."""

RANKS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#8C6BB1")
ALARM = "#D55E00"
FINE = "#009E73"
INK = "#222222"
FAINT = "#6B6B6B"
RULE = "#BBBBBB"
PALE = "#F2F2F2"
PALE_ALARM = "#FDE9DC"
MARKED = "#FFF3A0"


def ink_on(colour: str) -> str:
    return "white" if colour in (RANKS[0], RANKS[2], RANKS[5], ALARM, FAINT) else INK


def rank_colour(rank: int) -> str:
    return RANKS[rank % len(RANKS)]
