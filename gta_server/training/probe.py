"""Logistic regression over a frozen model's mean hidden states."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from gta_server.models.attention import run_whole
from gta_server.models.transformer import Transformer

BATCH_TEXTS = 24
HELD_OUT_SHARE = 0.1


@torch.no_grad()
def mean_states(model: Transformer, sequences: Sequence[Sequence[int]], title: str) -> Tensor:
    """[sequences, width], on the CPU."""
    means = []
    for start in tqdm(range(0, len(sequences), BATCH_TEXTS), title, leave=False):
        batch = sequences[start : start + BATCH_TEXTS]
        states = run_whole(model, batch).split([len(sequence) for sequence in batch])
        means += [rows.mean(dim=0).cpu() for rows in states]
    return torch.stack(means)


def fit(features: Tensor, classes: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """The weight [classes, features] and bias [classes] that minimise the L2-penalised loss."""
    weight = torch.zeros(int(classes.max()) + 1, features.shape[1], requires_grad=True)
    bias = torch.zeros(len(weight), requires_grad=True)
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = functional.cross_entropy(functional.linear(features, weight, bias), classes)
        value = value + penalty * weight.square().sum()
        torch.autograd.backward(value)
        return value

    optimiser.step(loss)
    return weight.detach(), bias.detach()


def accuracy(logits: Tensor, classes: Tensor) -> float:
    return float((logits.argmax(dim=1) == classes).float().mean())
