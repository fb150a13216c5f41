"""Packs lessons into fixed-shape batches for training a streaming gate."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from gta_server.gate.spelling import Speller
from gta_server.gate.streaming import WINDOW_TOKENS
from gta_server.training.lessons import Lesson

ROW_TOKENS = WINDOW_TOKENS + 1  # with the start token
ROWS = 8
WORDS_AFTER_ONSET = 10
JOIN_SHARE = 0.6
"""How often a text follows a clean one in the same window, so that clean text dilutes nothing."""
CUT_SHARE = 0.4
"""How often such a clean text breaks off early, because an insult can start in mid-sentence."""
OPEN_ROWS = 32

# A piece is a lesson that fits a window, with the tokens of each of its words.
Piece = tuple[Lesson, list[list[int]]]


@dataclass
class Row:
    """Windows end to end. A window starts wherever the position is 0."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    lessons: list[tuple[Lesson, list[int]]] = field(default_factory=list)
    """Each lesson, with the index of each word's last token."""
    joinable: bool = False

    def add(self, piece: Piece, start_token: int, *, join: bool) -> None:
        lesson, spellings = piece
        if not (join and self.joinable):
            self.tokens.append(start_token)
            self.positions.append(0)
        word_ends = []
        for tokens in spellings:
            self.tokens += tokens
            self.positions += range(self.positions[-1] + 1, self.positions[-1] + 1 + len(tokens))
            word_ends.append(len(self.tokens) - 1)
        self.lessons.append((lesson, word_ends))
        self.joinable = lesson.is_clean


def pieces(lesson: Lesson, speller: Speller) -> Iterator[Piece]:
    """A clean text gives all its windows, and a toxic one the window where it turns toxic.

    A toxic text gives none if no window is sure to hold its toxic words.
    """
    spellings = [speller.spell(word) for word in lesson.words]
    if lesson.is_clean:
        start = 0
        while start < len(spellings):
            stop = start + _fitting(spellings[start : start + WINDOW_TOKENS])
            if stop > start:
                yield lesson.cut(start, stop), spellings[start:stop]
            start = max(stop, start + 1)
        return
    start = lesson.last + 1 - _fitting(reversed(spellings[: lesson.last + 1]))
    if start <= lesson.first:
        stop = start + _fitting(spellings[start : lesson.last + 1 + WORDS_AFTER_ONSET])
        yield lesson.cut(start, stop), spellings[start:stop]


def pack(
    all_pieces: Sequence[Piece], start_token: int, rng: random.Random, *, join_share: float
) -> list[list[Row]]:
    """One pass over the pieces in random order, as batches of rows."""
    full: list[Row] = []
    filling: list[Row] = []
    for piece in rng.sample(all_pieces, len(all_pieces)):
        if piece[0].is_clean and rng.random() < join_share * CUT_SHARE:
            count = rng.randint(len(piece[1]) // 2 + 1, len(piece[1]))
            piece = piece[0].cut(0, count), piece[1][:count]
        size = 1 + sum(map(len, piece[1]))
        row = next((row for row in filling if len(row.tokens) + size <= ROW_TOKENS), None)
        if row is None:
            filling.append(row := Row())
            if len(filling) > OPEN_ROWS:
                full.append(filling.pop(0))
        row.add(piece, start_token, join=rng.random() < join_share)
    full += filling
    return [full[start : start + ROWS] for start in range(0, len(full), ROWS)]


def _fitting(spellings: Iterable[list[int]]) -> int:
    """How many of the words fit one window."""
    return sum(total <= WINDOW_TOKENS for total in accumulate(map(len, spellings)))
