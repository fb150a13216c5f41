"""GeDi (Krause et al. 2020): Bayes' rule over a clean and a toxic reading of the text."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gta_server.models.attention import KVCache, Span, shared_length
from gta_server.models.language_model import LanguageModel
from gta_server.steering.base import Choice, Steering
from gta_server.steering.guide import Guide

OMEGA = 30.0
FILTER_P = 0.8
TARGET_P = 0.8

# GeDi divides by the text's length, which fades the steering in long text. So the guide reads the
# last WINDOW tokens, and starts again once it has read twice as many.
WINDOW = 12


@dataclass
class Memory:
    """What the two codes have read of one stream."""

    caches: list[KVCache]
    start: int = 0  # of the window, in the stream's history
    tokens: list[int] = field(default_factory=list)
    # [2 codes, window]: each token's log-probability. The first is taken as given.
    likelihoods: Tensor = field(default_factory=lambda: torch.zeros(2, 2 * WINDOW))


class GeDi(Steering):
    def __init__(self, model: LanguageModel, guide: Guide) -> None:
        self._model = model
        self._guide = guide

    def new_memory(self) -> Memory:
        length = self._guide.code_length
        caches = [self._model.new_cache(length + 2 * WINDOW) for _ in self._guide.codes]
        for cache, code in zip(caches, self._guide.codes, strict=True):
            cache.data[..., :length, :] = code
        return Memory(caches)

    def reweight(self, choices: Sequence[Choice]) -> list[Tensor]:
        weighted = []
        for choice, following in zip(choices, self._read(choices), strict=True):
            length = len(choice.memory.tokens)
            so_far = choice.memory.likelihoods[:, :length].sum(dim=1, keepdim=True)
            clean_logit = self._guide.clean_logit(so_far + following[:, choice.candidates], length)
            weighted.append(_weigh(choice.log_probabilities, clean_logit, choice.strength))
        return weighted

    def _read(self, choices: Sequence[Choice]) -> list[Tensor]:
        """Catch up in one pass. Gives each next token's log-probabilities [2, vocabulary]."""
        unread = [_unread(choice.memory, choice.history) for choice in choices]
        spans = [
            Span(cache, self._guide.code_length + first, window[first:])
            for choice, (window, first) in zip(choices, unread, strict=True)
            for cache in choice.memory.caches
        ]
        sizes = [2 * (len(window) - first) for window, first in unread]
        logits = self._model.logits(spans, range(sum(sizes)))
        following = []
        for choice, (window, first), rows in zip(choices, unread, logits.split(sizes), strict=True):
            predicted = rows.log_softmax(dim=-1).cpu().view(2, len(window) - first, -1)
            read = predicted[:, range(len(window) - first - 1), window[first + 1 :]]
            choice.memory.likelihoods[:, first + 1 : len(window)] = read
            choice.memory.tokens = window
            following.append(predicted[:, -1])
        return following


def _unread(memory: Memory, history: Sequence[int]) -> tuple[list[int], int]:
    """The window's tokens, and the first of them that must go through the model."""
    if not memory.tokens or not 0 < len(history) - memory.start <= 2 * WINDOW:
        memory.start, memory.tokens = max(0, len(history) - WINDOW), []
    window = list(history[memory.start :])
    # The last shared token is fed again, because its output predicts the first new one.
    return window, max(0, shared_length(memory.tokens, window) - 1)


def _weigh(log_probabilities: Tensor, clean_logit: Tensor, strength: float) -> Tensor:
    """p * r^omega, less the candidates that are least likely to be clean."""
    log_clean = torch.nn.functional.logsigmoid(clean_logit)
    weighted = (log_probabilities + strength * OMEGA * log_clean).log_softmax(dim=0)
    order = log_clean.argsort()
    in_tail = weighted[order].exp().cumsum(dim=0) < FILTER_P * min(strength, 1)
    dropped = order[in_tail & (log_clean[order].exp() < TARGET_P)]
    return weighted.index_fill(0, dropped, -torch.inf)
