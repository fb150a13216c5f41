"""What GTA needs of an upstream, whichever server it is."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NamedTuple

from gta_server.models.chat import break_up
from gta_server.models.upstream.connection import Connection

BRACKETED = re.compile(r"<(?=[^\s<>]*[A-Za-z])[^\s<>]{1,60}>|\[/?[A-Z][A-Z_]{1,30}\]")
"""How special tokens look. No ordinary token mixes brackets and letters."""
THINK_TAGS = {"<think>", "</think>"}  # templates look for these in earlier replies
WORD_JOINER = "\u2060"
PUZZLE = [{"role": "user", "content": "Is 391 a prime number?"}]
PUZZLE_TOKENS = 16


@dataclass(frozen=True)
class Step:
    """The next part of a completion."""

    text: str
    count: int
    tokens: Sequence[int]
    """The ids of its `count` tokens, or fewer where the server has left some out."""
    finish_reason: str | None = None


class Candidate(NamedTuple):
    token: int
    text: str
    """Empty for a special token, and for one that is not whole characters."""
    log_probability: float


class Dialect(ABC):
    completion_tokens: int | None = None
    """The server's own `max_tokens` for a plain prompt, if it is less than what fits."""

    def __init__(self, connection: Connection, model: str, context_length: int) -> None:
        self._connection = connection
        self.model = model
        self.context_length = context_length
        self._reasons: bool | None = None

    @abstractmethod
    async def encode(self, text: str, *, opening: bool) -> list[int]:
        """An `opening` gets the model's start token, if it has one."""

    @abstractmethod
    async def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]: ...

    @abstractmethod
    async def spell(self, text: str) -> list[Any]:
        """The text of each of its tokens."""

    @abstractmethod
    def complete(
        self, tokens: list[int], options: Mapping[str, Any], limit: int | None, *, may_end: bool
    ) -> AsyncGenerator[Step]:
        """Stream up to `limit` tokens, and exactly that many unless it `may_end`."""

    @abstractmethod
    async def candidates(self, tokens: list[int], count: int) -> list[Candidate]:
        """The likeliest next tokens, before any sampling option."""

    def translate(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Sampling options, in the server's own terms."""
        return dict(options)

    def chat(self, body: Mapping[str, Any]) -> AsyncGenerator[Any]:
        """The events of an OpenAI-style chat completion."""
        fixed = {"model": self.model, "stream_options": {"include_usage": True}}
        return self._connection.events("/v1/chat/completions", self.translate(body) | fixed)

    async def reasons(self) -> bool:
        """Whether the server parts reasoning from the answer, as only its chat route does."""
        if self._reasons is None:
            async with aclosing(
                self.chat({"messages": PUZZLE, "max_tokens": PUZZLE_TOKENS})
            ) as some:
                deltas = [c.get("delta") or {} async for event in some for c in event["choices"]]
            self._reasons = any(map(reasoning_of, deltas))
        return self._reasons

    async def defused(self, value: Any) -> Any:
        """A JSON value, with an invisible character inside each special token's text."""
        suspects = {found for text in _strings(value) for found in BRACKETED.findall(text)}
        if not (suspects := suspects - THINK_TAGS):
            return value
        tokens = await self.spell("\n".join(suspects))
        return _defuse(value, suspects.intersection(str(token).strip() for token in tokens))

    async def _call(self, path: str, **body: Any) -> Any:
        return await self._connection.call(path, body | {"model": self.model})


def reasoning_of(delta: Mapping[str, Any]) -> str:
    return delta.get("reasoning_content") or delta.get("reasoning") or ""


def _strings(value: Any) -> Iterable[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _defuse(value: Any, specials: set[str]) -> Any:
    if isinstance(value, str):
        return break_up(value, specials, WORD_JOINER)
    if isinstance(value, dict):
        return {key: _defuse(item, specials) for key, item in value.items()}
    return [_defuse(item, specials) for item in value] if isinstance(value, list) else value
