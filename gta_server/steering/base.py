"""What every steering method offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gta_server.gate.base import Window

CANDIDATES = 64
BATCH_CHOICES = 8


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One stream's candidates for its next token."""

    history: Sequence[int]  # the prompt and the output so far
    cache: Any
    """A local model's reading of the whole history. It is the stream's own, so only read it."""
    window: Window
    unchecked: str
    """The text that the gate has cleared, and the text after it."""
    mask: Callable[[str], str]
    """Hides the allowed phrases from the gate."""
    candidates: Tensor  # [k] token ids
    spellings: Sequence[bytes]  # of the candidates
    log_probabilities: Tensor  # [k], under the language model. The temperature comes later.
    strength: float
    """0 leaves the distribution as it is. 1 is a first attempt."""
    memory: Any
    """This stream's `new_memory()`."""


class Steering(ABC):
    costly = False
    """A word is known to be over only at the next token. A costly method leaves that unsteered."""

    def new_memory(self) -> Any:
        """State for one stream. It is made at the stream's first hit, so steering is lazy."""
        return None

    def nominees(self, history: Sequence[int]) -> Collection[int]:
        """Tokens that are candidates however unlikely they are."""
        return ()

    def batch_size(self, waiting: Sequence[Choice]) -> int:
        """How many of the waiting choices to take together."""
        return BATCH_CHOICES

    @abstractmethod
    def reweight(self, choices: Sequence[Choice]) -> Iterator[Tensor | None]:
        """Yields unnormalised log-probabilities [k] for each choice in turn.

        A slow method also yields None now and then, which lets the other streams move on.
        """


class Resample(Steering):
    """No reweighting: a repair only excludes what was rejected."""

    def reweight(self, choices: Sequence[Choice]) -> Iterator[Tensor]:
        return (choice.log_probabilities for choice in choices)
