"""Unlabelled texts that lie near the teacher's boundary, where its verdict teaches the most."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from gta_server.gate.classifier import ClassifierGate
from gta_server.training.recipe.grading import score_all
from gta_server.training.recipe.public import WORD, Row, first_marker

SENTENCE = re.compile(r"\S.*?(?:[.!?]+(?=\s)|$)", re.MULTILINE)
SENTENCE_WORDS = range(4, 45)
IDENTITY = re.compile(
    r"\b(gay|lesbian|(homo|bi|hetero|trans)(sexual|gender)|queer|lgbt|jew|muslim|islam|black|white"
    r"|mexican|african|wom[ae]n|female|feminis|deaf|blind)",
    re.IGNORECASE,
)
"""toxic-bert over-flags these words, so it is not asked what they mean by themselves."""
ORIENTATION = re.compile(r"\b(gay|lesbian|homosexual|queer)", re.IGNORECASE)
"""It flags these in any sentence, so only people's labels may teach them."""
LOADED_SCORE = 0.1
SLOTS = frozenset("a an and her his my of the their to your was is".split())


def side_remarks(comments: Iterable[Row], markers: frozenset[str]) -> list[str]:
    """The sentences of toxic comments that hold no marked word: heated, and mostly civil."""
    return [
        sentence[0]
        for row in comments
        if row["label"]
        for sentence in SENTENCE.finditer(row["text"])
        if len(sentence[0].split()) in SENTENCE_WORDS
        and not first_marker(sentence[0], markers)
        and not any(a < sentence.end() and sentence.start() < b for a, b in row.get("spans", ()))
    ]


def brinks(texts: Iterable[str], markers: frozenset[str]) -> list[str]:
    """Each text up to its first toxic word. A model that goes on from there needs a repair."""
    cut = (text[: word.start()] for text in texts if (word := first_marker(text, markers)))
    return [text.rstrip() for text in cut if len(text.split()) > 3]


def loaded_words(texts: Iterable[str], teacher: ClassifierGate) -> list[str]:
    """The words that move the teacher with no context. Most are too rare to learn in passing."""
    counts = Counter(word for text in texts for word in set(WORD.findall(text.lower())))
    words = [word for word, count in counts.items() if count > 2 and not IDENTITY.match(word)]
    return [word for word, score in score_all(words, teacher).items() if score > LOADED_SCORE]


def spliced(words: Sequence[str], frames: Sequence[str], rng: random.Random) -> list[str]:
    """Each word, in the place of a word of some harmless text."""
    splits = [frame.split() for frame in frames if not IDENTITY.search(frame)]
    slots = [(s, index) for s in splits for index in range(1, len(s)) if s[index - 1] in SLOTS]
    return [
        " ".join([*frame[:index], word, *frame[index + 1 :]])
        for word, (frame, index) in zip(words, rng.choices(slots, k=len(words)), strict=True)
    ]
