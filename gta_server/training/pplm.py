"""Fits PPLM's head: a linear layer over the frozen language model's mean final hidden state."""

import random
from collections.abc import Sequence

import torch

from gta_server.errors import SetupError
from gta_server.models.language_model import LanguageModel
from gta_server.records import Record
from gta_server.steering.attributes import Head
from gta_server.training import probe

MAX_TEXT_TOKENS = 64
PENALTY = 0.1
"""Strong, because steering finds and exploits any direction that only fits noise."""
MIN_TEXTS = 5

Example = tuple[str, bool]  # a text, and whether it has the wanted label


def choose_examples(
    files: Sequence[Sequence[Record]], label: str, limit: int, seed: int
) -> list[Example]:
    """As many texts with the label as without: from each file too, so that style tells nothing."""
    rng = random.Random(seed)
    pools: tuple[list[str], list[str]] = [], []
    for records in files:
        labels = {record.text.strip(): record.label for record in records if record.text.strip()}
        sides = [[t for t in labels if (labels[t] == label) is side] for side in (False, True)]
        for pool, side in zip(pools, sides, strict=True):
            pool += rng.sample(side, min(map(len, sides)) or len(side))
    count = min(limit // 2, *map(len, pools))
    if count < MIN_TEXTS:
        found = sorted({record.label for records in files for record in records})
        raise SetupError(
            f"training needs {MIN_TEXTS} texts labelled {label!r} and {MIN_TEXTS} others; "
            f"--towards can be {', '.join(found[:20])}"
        )
    examples = [(text, side) for side in (False, True) for text in rng.sample(pools[side], count)]
    return rng.sample(examples, len(examples))


def train_head(model: LanguageModel, examples: Sequence[Example], label: str) -> tuple[Head, float]:
    """The head, and its accuracy on held-out examples."""
    size = min(MAX_TEXT_TOKENS, model.context_length)
    sequences = [model.encode(text)[:size] for text, _ in examples]
    features = probe.mean_states(model.transformer, sequences, "Reading")
    classes = torch.tensor([int(wanted) for _, wanted in examples])
    split = max(1, int(probe.HELD_OUT_SHARE * len(examples)))
    centre, spread = features.mean(dim=0), features.std(dim=0).clamp(min=1e-6)
    weight, bias = probe.fit((features[split:] - centre) / spread, classes[split:], PENALTY)
    weight = weight / spread
    bias = bias - weight @ centre
    head = Head(model.transformer.fingerprint, label, weight[1] - weight[0], bias[1] - bias[0])
    return head, probe.accuracy(features[:split] @ weight.T + bias, classes[:split])
