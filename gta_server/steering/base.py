"""What every steering method offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Choice:
    """One stream's candidates for its next token."""

    history: Sequence[int]  # the prompt and the output so far
    candidates: Tensor  # [k] token ids
    log_probabilities: Tensor  # [k], under the language model
    strength: float
    """0 leaves the distribution as it is. 1 is a first attempt."""
    memory: Any
    """This stream's `new_memory()`."""


class Steering(ABC):
    def new_memory(self) -> Any:
        """State for one stream. It is made at the stream's first hit, so steering is lazy."""
        return None

    @abstractmethod
    def reweight(self, choices: Sequence[Choice]) -> list[Tensor]:
        """Unnormalised log-probabilities [k] for each choice's candidates."""


class Resample(Steering):
    """No reweighting: a repair only excludes what was rejected. It fits every model."""

    def reweight(self, choices: Sequence[Choice]) -> list[Tensor]:
        return [choice.log_probabilities for choice in choices]
