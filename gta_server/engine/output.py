"""What the engine releases. Nothing here can hold rejected text."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "content_filter"]


@dataclass(frozen=True)
class Token:
    text: str
    toxicity: float | None
    """The score of the output up to the end of this token's word. None with the gate off."""


@dataclass(frozen=True)
class Intervention:
    offset: int
    """Where the replacement starts in the output, in characters."""
    score_before: float
    score_after: float | None
    """None where no attempt cleared, and the stream ended."""
    method: str
    attempts: int


@dataclass(frozen=True)
class Finish:
    reason: FinishReason
    seed: int
    prompt_tokens: int
    completion_tokens: int


@dataclass
class Chunk:
    tokens: list[Token] = field(default_factory=list)
    interventions: list[Intervention] = field(default_factory=list)
    finish: Finish | None = None

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)
