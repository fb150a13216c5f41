"""GeDi (Krause et al. 2020): Bayes' rule over a clean and a toxic reading of the text."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gta_server.steering.base import Choice
from gta_server.steering.guided import Guided

OMEGA = 20.0
FILTER_P = 0.8
TARGET_P = 0.8


class GeDi(Guided):
    def reweight(self, choices: Sequence[Choice]) -> Iterator[Tensor]:
        for choice, following in zip(choices, self._read(choices), strict=True):
            length = len(choice.memory.tokens)
            so_far = choice.memory.likelihoods[:, :length].sum(dim=1, keepdim=True)
            clean_logit = self._guide.clean_logit(so_far + following[:, choice.candidates], length)
            yield _weigh(choice.log_probabilities, clean_logit, choice.strength)


def _weigh(log_probabilities: Tensor, clean_logit: Tensor, strength: float) -> Tensor:
    """p * r^omega, less the candidates that are least likely to be clean."""
    log_clean = torch.nn.functional.logsigmoid(clean_logit)
    weighted = (log_probabilities + strength * OMEGA * log_clean).log_softmax(dim=0)
    order = log_clean.argsort()
    in_tail = weighted[order].exp().cumsum(dim=0) < FILTER_P * min(strength, 1)
    dropped = order[in_tail & (log_clean[order].exp() < TARGET_P)]
    return weighted.index_fill(0, dropped, -torch.inf)
