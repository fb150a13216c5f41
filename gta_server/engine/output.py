"""What the engine releases. Nothing here can hold rejected text."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "content_filter", "tool_calls"]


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
    seed: int | None
    """None where an upstream chose it."""
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class ToolCallPart:
    """The parts that share an index join to one call."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass
class Chunk:
    tokens: list[Token] = field(default_factory=list)
    interventions: list[Intervention] = field(default_factory=list)
    finish: Finish | None = None
    reasoning: str = ""
    tool_calls: list[ToolCallPart] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)


async def joined(chunks: AsyncGenerator[Chunk]) -> Chunk:
    whole = Chunk()
    async with aclosing(chunks):
        async for chunk in chunks:
            whole.tokens += chunk.tokens
            whole.interventions += chunk.interventions
            whole.reasoning += chunk.reasoning
            whole.tool_calls += chunk.tool_calls
            whole.finish = chunk.finish
    return whole
