"""Soft labels for Civil Comments, whose raters also marked words as mild as "ridiculous".

Taken at face value, they would make the gate fire on news and on any heated, civil opinion.
"""

from collections.abc import Iterable, Sequence

import torch
from tqdm import tqdm

from gta_server.gate.classifier import ClassifierGate
from gta_server.training.recipe.public import Row
from gta_server.training.teacher import BATCH_TEXTS

SOURCES = ("civil_comments", "toxic_spans")
FLOOR = 0.25
"""The label of a text that people marked and the teacher passes."""
SURE_SCORE = 0.3


def grade(rows: Sequence[Row], teacher: ClassifierGate) -> None:
    """Add a `soft_label`, in place, which rises with the teacher's score."""
    marked = [row for row in rows if row.get("source") in SOURCES]
    scores = score_all(map(_excerpt, marked), teacher)
    for row in marked:
        row["soft_label"] = FLOOR + (1 - FLOOR) * min(1, scores[_excerpt(row)] / SURE_SCORE)


@torch.inference_mode()
def score_all(texts: Iterable[str], teacher: ClassifierGate) -> dict[str, float]:
    distinct = sorted(set(texts))
    scores: dict[str, float] = {}
    for start in tqdm(range(0, len(distinct), BATCH_TEXTS), "Grading"):
        batch = distinct[start : start + BATCH_TEXTS]
        scores.update(zip(batch, teacher.score_whole(batch), strict=True))
    return scores


def _excerpt(row: Row) -> str:
    """The words around the first span, so that clean text does not dilute them."""
    text: str = row["text"]
    if not row["spans"]:
        return text[:600]
    start, end = min(row["spans"])
    return " ".join(
        [*text[:end].split()[-12 - text[start:end].count(" ") :], *text[end:].split()[:4]]
    )
