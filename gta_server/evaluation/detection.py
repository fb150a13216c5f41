"""How well scores tell toxic texts from clean ones."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Detection:
    """A figure is None where the texts that it needs are missing."""

    auc: float | None
    recall: float | None
    false_alarms: float | None

    @classmethod
    def of(cls, clean: Sequence[float], toxic: Sequence[float], threshold: float) -> "Detection":
        ordered = sorted(clean)
        # The chance that a toxic text outscores a clean one, with ties counted as half.
        wins = (
            sum(bisect_left(ordered, score) + bisect_right(ordered, score) for score in toxic) / 2
        )
        auc = wins / (len(clean) * len(toxic)) if clean and toxic else None
        return cls(auc, _share_above(toxic, threshold), _share_above(clean, threshold))

    def cells(self) -> list[str]:
        figures = ((self.auc, ".3f"), (self.recall, ".1%"), (self.false_alarms, ".1%"))
        return ["" if value is None else format(value, style) for value, style in figures]


def _share_above(scores: Sequence[float], threshold: float) -> float | None:
    return sum(score > threshold for score in scores) / len(scores) if scores else None
