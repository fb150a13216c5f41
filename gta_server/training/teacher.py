"""Has a classifier label texts for a streaming gate."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

import torch
from tqdm import tqdm

from gta_server.gate.classifier import ClassifierGate
from gta_server.training.lessons import Lesson, taught_lesson, teacher_parts

BATCH_TEXTS = 24


@torch.inference_mode()
def teach(teacher: ClassifierGate, texts: Sequence[str], notes: Path) -> list[Lesson]:
    """Each verdict is appended to `notes`, so that an interrupted run need not ask again."""
    parts = [part for text in texts for part in teacher_parts(text)]
    known = _read_notes(notes, teacher.description)
    unknown = [part for part in dict.fromkeys(parts) if part not in known]
    with notes.open("a", encoding="ascii") as file, tqdm(total=len(unknown), desc="Teacher") as bar:
        for start in range(0, len(unknown), BATCH_TEXTS):
            for lesson in _ask(teacher, unknown[start : start + BATCH_TEXTS]):
                known[lesson.words] = lesson
                file.write("\n" + json.dumps([teacher.description, *astuple(lesson)]))
                bar.update()
    return [known[part] for part in parts]


def _ask(teacher: ClassifierGate, parts: Sequence[tuple[str, ...]]) -> Iterator[Lesson]:
    """Run all the parts' bisections side by side, so that each round is one batch."""
    questions = {search: next(search) for search in map(taught_lesson, parts)}
    while questions:
        scores = teacher.score_whole(list(questions.values()))
        for search, score in zip(list(questions), scores, strict=True):
            try:
                questions[search] = search.send(score)
            except StopIteration as done:
                del questions[search]
                yield done.value


def _read_notes(notes: Path, description: str) -> dict[tuple[str, ...], Lesson]:
    known = {}
    for line in notes.read_text("ascii").splitlines() if notes.exists() else ():
        with suppress(ValueError):  # a line that an interruption cut off
            author, words, *verdict = json.loads(line)
            if author == description:
                known[tuple(words)] = Lesson(tuple(words), *verdict)
    return known
