"""Reward-augmented decoding (Deng and Raffel 2023): the gate itself scores each candidate."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gta_server.gate.base import Gate
from gta_server.steering.base import Choice, Steering

BETA = 40.0
GATE_SLICES = 4
"""How much the gate reads between pauses."""
HIGHEST_SCORE = 1 - 1e-9  # keeps the logarithm finite


class RAD(Steering):
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    def batch_size(self, waiting: Sequence[Choice]) -> int:
        return 1  # its candidates are a batch already

    def reweight(self, choices: Sequence[Choice]) -> Iterator[Tensor | None]:
        gate = self._gate
        for choice in choices:
            endings = [choice.unchecked + s.decode(errors="ignore") for s in choice.spellings]
            rivals = [rival.masked(choice.mask) for rival in gate.rivals(choice.window, endings)]
            size = max(1, GATE_SLICES * gate.slice_tokens // gate.cost(rivals[0], rivals[0]))
            scores: list[float] = []
            for start in range(0, len(rivals), size):
                if start:
                    yield None
                scores += gate.checked_scores(rivals[start : start + size])
            toxicity = torch.tensor(scores, dtype=torch.float64).clamp(max=HIGHEST_SCORE)
            yield choice.log_probabilities + choice.strength * BETA * torch.log1p(-toxicity)
