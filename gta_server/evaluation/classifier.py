"""A text classifier that an evaluation fits for itself: for topics, and for grammar."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

from gta_server.models import architectures
from gta_server.models.checkpoint import load_model, load_tokenizer
from gta_server.models.linear import CALIBRATION_TEXT, Backend
from gta_server.training import probe

MAX_TEXT_TOKENS = 64
MAX_TEXTS = 10_000
MAX_WORD_FEATURES = 4_000
STATE_SCALE = 0.05
"""Balances the hidden states, which are all on at once, against the few words of a text."""
PENALTY = 1e-4


class HeldOut(NamedTuple):
    texts: int
    accuracy: float
    majority: float
    """The accuracy of always answering with the commonest label."""


class Encoder:
    def __init__(self, name: str, backend: Backend) -> None:
        model = load_model(transformers.AutoModel, name, add_pooling_layer=False)
        self._model = architectures.convert(model, backend)
        self._tokenizer = load_tokenizer(name)
        self.read([CALIBRATION_TEXT])
        self._tokenizer.enable_truncation(MAX_TEXT_TOKENS)

    def read(self, texts: Sequence[str]) -> tuple[Tensor, list[list[int]]]:
        """Mean hidden states [texts, width], and each text's tokens."""
        tokens = [self._tokenizer.encode(" ".join(text.split())).ids for text in texts]
        return probe.mean_states(self._model, tokens, "Encoding"), tokens


class FittedClassifier:
    """Logistic regression over a frozen encoder's mean state, and over the words themselves."""

    def __init__(self, encoder: Encoder, labelled: Mapping[str, str]) -> None:
        self._encoder = encoder
        self._labels = sorted(set(labelled.values()))
        texts = random.Random(0).sample(list(labelled), min(MAX_TEXTS, len(labelled)))
        classes = torch.tensor([self._labels.index(labelled[text]) for text in texts])
        states, tokens = encoder.read(texts)
        split = int(probe.HELD_OUT_SHARE * len(texts))
        common = Counter(token for row in tokens[split:] for token in set(row))
        self._words = {t: i for i, (t, _) in enumerate(common.most_common(MAX_WORD_FEATURES))}
        self._centre, self._spread = states.mean(dim=0), states.std(dim=0).clamp(min=1e-6)
        features = self._features(states, tokens)
        self._weight, self._bias = probe.fit(features[split:], classes[split:], PENALTY)
        accuracy = probe.accuracy(self._logits(features[:split]), classes[:split])
        self.held_out = HeldOut(split, accuracy, int(classes[:split].bincount().max()) / split)

    def probabilities(self, texts: Sequence[str]) -> list[dict[str, float]]:
        rows = self._logits(self._features(*self._encoder.read(texts))).softmax(dim=1)
        return [dict(zip(self._labels, row, strict=False)) for row in rows.tolist()]

    def _logits(self, features: Tensor) -> Tensor:
        return features @ self._weight.T + self._bias

    def _features(self, states: Tensor, tokens: Sequence[Sequence[int]]) -> Tensor:
        words = torch.zeros(len(tokens), len(self._words))
        for row, text in zip(words, tokens, strict=True):
            row[[self._words[token] for token in text if token in self._words]] = 1
        return torch.cat((STATE_SCALE * (states - self._centre) / self._spread, words), dim=1)
