"""DExperts (Liu et al. 2021), with a guide's two codes as the expert and the anti-expert."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from gta_server.steering.base import Choice
from gta_server.steering.guide import CLEAN, TOXIC
from gta_server.steering.guided import Guided

ALPHA = 1.5


class DExperts(Guided):
    def reweight(self, choices: Sequence[Choice]) -> Iterator[Tensor]:
        """The candidates are the truncated base, so the experts cannot revive its tail."""
        for choice, following in zip(choices, self._read(choices), strict=True):
            contrast = (following[CLEAN] - following[TOXIC])[choice.candidates].double()
            yield choice.log_probabilities + choice.strength * ALPHA * contrast
