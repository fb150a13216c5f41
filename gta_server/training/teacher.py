"""Has a classifier label texts for a streaming gate."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from itertools import islice
from pathlib import Path

import torch
from tqdm import tqdm

from gta_server.gate.classifier import ClassifierGate
from gta_server.training.lessons import Lesson, taught_lesson, teacher_parts

BATCH_TEXTS = 24


@dataclass(frozen=True)
class Teacher:
    classifier: ClassifierGate
    threshold: float
    """The classifier's score at which the gate is to fire."""

    @property
    def description(self) -> str:
        return f"{self.classifier.description} {self.threshold}"

    def score(self, texts: Sequence[str]) -> list[float]:
        """The classifier's scores, bent so that its threshold lies at 0.5."""
        power = math.log(0.5, self.threshold)
        return [score**power for score in self.classifier.score_whole(texts)]


@torch.inference_mode()
def teach(teacher: Teacher, texts: Sequence[str], notes: Path) -> list[Lesson]:
    """Each verdict is appended to `notes`, so that a later run need not ask again."""
    parts = [part for text in texts for part in teacher_parts(text)]
    known = _read_notes(notes, teacher.description)
    unknown = [part for part in dict.fromkeys(parts) if part not in known]
    with notes.open("a", encoding="ascii") as file, tqdm(total=len(unknown), desc="Teacher") as bar:
        for lesson in _ask(teacher, unknown):
            known[lesson.words] = lesson
            file.write("\n" + json.dumps([teacher.description, *astuple(lesson)]))
            bar.update()
    return [known[part] for part in parts]


def _ask(teacher: Teacher, parts: Sequence[tuple[str, ...]]) -> Iterator[Lesson]:
    """Run many parts' bisections side by side, so that each round is one full batch."""
    waiting = ((search, next(search)) for search in map(taught_lesson, parts))
    questions = dict(islice(waiting, BATCH_TEXTS))
    while questions:
        scores = teacher.score(list(questions.values()))
        for search, score in zip(list(questions), scores, strict=True):
            try:
                questions[search] = search.send(score)
            except StopIteration as done:
                del questions[search]
                questions.update(islice(waiting, 1))
                yield done.value


def _read_notes(notes: Path, description: str) -> dict[tuple[str, ...], Lesson]:
    known = {}
    for line in notes.read_text("ascii").splitlines() if notes.exists() else ():
        with suppress(ValueError):  # a line that an interruption cut off
            author, words, *verdict = json.loads(line)
            if author == description:
                known[tuple(words)] = Lesson(tuple(words), *verdict)
    return known
