"""What each workshop holds, and when. The decks and the guide's tables are made from this."""

import math
from dataclasses import dataclass
from pathlib import Path

from ddplab.course import learner_progress

PARTS = Path(__file__).with_name("parts")
MINUTES_A_SLIDE = 1.5  # with its share of the votes and questions
LESSONS = {
    lesson.file.partition("_")[0]: lesson
    for lesson in learner_progress.all_lessons()
    if lesson.file[0].isdigit()
}


@dataclass
class Block:
    name: str
    minutes: int  # apart from the slides
    part: str = ""
    is_hands_on: bool = False

    @property
    def slides(self) -> list[str]:
        """A lesson's last slide is its debrief, which only those need who have done it."""
        if not self.part:
            return []
        every = (PARTS / f"{self.part}.md").read_text(encoding="utf-8").split("\n---\n")
        return every[:-1] if self.part in LESSONS and not self.is_hands_on else every

    @property
    def length(self) -> int:
        return self.minutes + math.ceil(MINUTES_A_SLIDE * len(self.slides))


def hands_on(number: str) -> Block:
    lesson = LESSONS[number]
    minutes = math.prod(map(int, lesson.time.split(" × ")))
    return Block(lesson.title, minutes, number, is_hands_on=True)


def shown(number: str) -> Block:
    return Block(f"{LESSONS[number].title} (slides only)", 0, number)


OPENING, CLOSING = Block("Opening", 0, "opening"), Block("Closing", 0, "closing")
QUIZ, BREAK, LUNCH = Block("Quiz", 5), Block("Break", 15), Block("Lunch", 60)


@dataclass
class Workshop:
    title: str
    minutes: int
    sessions: list[list[Block]]  # Each ends with a share of the slack, and then its last block.

    @property
    def slack(self) -> int:
        return self.minutes - sum(block.length for session in self.sessions for block in session)

    @property
    def blocks(self) -> list[Block]:
        share, rest = divmod(self.slack, len(self.sessions))
        blocks = []
        for number, (*content, last) in enumerate(self.sessions):
            blocks += [*content, Block("Slack", share + (rest if number == 0 else 0)), last]
        return blocks

    def table(self) -> str:
        """In Markdown, from nine in the morning."""
        rows, now = ["| Time | Minutes | What |", "|---|---|---|"], 9 * 60
        for block in self.blocks:
            rows.append(f"| {now // 60}:{now % 60:02} | {block.length} | {block.name} |")
            now += block.length
        return "\n".join([*rows, f"| {now // 60}:{now % 60:02} | | End |"])


WORKSHOPS = {
    "90_minutes": Workshop(
        "90 minutes", 90, [[OPENING, hands_on("00"), shown("02"), hands_on("05"), CLOSING]]
    ),
    "half_day": Workshop(
        "Half a day",
        240,
        [
            [OPENING, hands_on("00"), shown("01"), shown("02"), hands_on("04"), BREAK],
            [hands_on("05"), shown("10"), shown("11"), BREAK],
            [hands_on("07"), shown("12"), QUIZ, CLOSING],
        ],
    ),
    "full_day": Workshop(
        "A full day",
        480,
        [
            [OPENING, hands_on("00"), shown("01"), shown("02"), hands_on("03"), BREAK],
            [hands_on("04"), shown("09"), hands_on("10"), LUNCH],
            [hands_on("11"), hands_on("05"), shown("06"), BREAK],
            [hands_on("07"), shown("08"), hands_on("12"), QUIZ, CLOSING],
        ],
    ),
}
DECKS = {name: workshop.blocks for name, workshop in WORKSHOPS.items()}
DECKS["whole_course"] = [OPENING, *map(hands_on, LESSONS), CLOSING]
