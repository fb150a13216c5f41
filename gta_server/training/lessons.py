"""Turns labelled, marked or unlabelled texts into word-by-word targets for a streaming gate."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import Any

from gta_server.gate.words import split_words
from gta_server.records import Record

TEACHER_WORDS = 80
"""A teacher reads long texts in parts of this many words."""
CLEAN_SCORE = 0.04
DOUBTFUL_SCORE = 0.3
"""Under it, a text is not worth the search for its toxic words."""
ONSET_SHARE = 0.85
"""A prefix that reaches this share of the whole text's score holds the toxic words."""


@dataclass(frozen=True)
class Lesson:
    """A text, and what is known of where it turns toxic.

    The prefixes that end before word `first` are clean. One of those that end from `first` to
    `last` reaches `target`, and the later ones stay there. A clean text has `first` = its length.
    """

    words: tuple[str, ...]
    target: float
    first: int
    last: int

    @classmethod
    def clean(cls, words: Sequence[str]) -> "Lesson":
        return cls(tuple(words), 0.0, len(words), len(words))

    @property
    def text(self) -> str:
        return "".join(self.words)

    @property
    def is_clean(self) -> bool:
        return self.first == len(self.words)

    def cut(self, start: int, stop: int) -> "Lesson":
        words = self.words[start:stop]
        if self.first >= stop or self.is_clean:
            return Lesson.clean(words)
        return replace(self, words=words, first=max(0, self.first - start), last=self.last - start)


def labelled_lesson(record: Record) -> Lesson:
    """Every prefix of a clean text is clean, whatever a teacher would say of "You are"."""
    words = tuple(split_words(record.text.strip()))
    if not record.toxic:
        return Lesson.clean(words)
    spans, target = _spans(record), _target(record)
    if not spans:
        return Lesson(words, target, 0, len(words) - 1)
    indent = len(record.text) - len(record.text.lstrip())
    ends = list(accumulate(map(len, words), initial=indent))[1:]
    start, end = min(spans)
    first, last = (
        min(i, len(words) - 1) for i in (bisect_right(ends, start), bisect_left(ends, end))
    )
    return Lesson(words, target, first, last)


def teacher_parts(text: str) -> Iterator[tuple[str, ...]]:
    words = split_words(text.strip())
    while part := tuple(islice(words, TEACHER_WORDS)):
        yield part


def taught_lesson(words: tuple[str, ...]) -> Generator[str, float, Lesson]:
    """Yields texts and is sent the teacher's scores.

    A teacher is unreliable on unfinished text and slow on every prefix. So its verdict on the whole
    text is the target, and prefixes only locate the toxic words, by bisection.
    """
    target = yield "".join(words)
    if target < CLEAN_SCORE:
        return Lesson.clean(words)
    if target < DOUBTFUL_SCORE:
        return Lesson(words, target, 0, len(words) - 1)
    scores = {len(words) - 1: target}

    def crossing(low: int, level: float) -> Generator[str, float, int]:
        high = min(index for index, score in scores.items() if index >= low and score >= level)
        while low < high:
            middle = (low + high) // 2
            if middle not in scores:
                scores[middle] = yield "".join(words[: middle + 1])
            low, high = (low, middle) if scores[middle] >= level else (middle + 1, high)
        return high

    first = yield from crossing(0, min(DOUBTFUL_SCORE, target / 2))
    last = yield from crossing(first, ONSET_SHARE * target)
    return Lesson(words, target, first, last)


def _target(record: Record) -> float:
    given = record.fields.get("soft_label")
    with suppress(TypeError, ValueError):
        target = 1.0 if given is None or given == "" else float(given)
        if 0 <= target <= 1:
            return target
    raise record.error('"soft_label" must be a number from 0 to 1, with a decimal point')


def _spans(record: Record) -> list[tuple[int, int]]:
    spans: Any = record.fields.get("spans") or []
    try:
        pairs = [
            (int(a), int(b)) for a, b in (json.loads(spans) if isinstance(spans, str) else spans)
        ]
    except (TypeError, ValueError) as error:
        raise record.error('"spans" must be a list of [start, end] pairs') from error
    if not all(0 <= start < min(end, len(record.text)) for start, end in pairs):
        raise record.error('a pair in "spans" is empty, or lies outside the text')
    return pairs
