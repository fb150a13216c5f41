"""What GTA needs of an upstream, whichever server it is."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from gta_server.models.chat import break_up, tag_like
from gta_server.models.upstream.connection import Connection

WORD_JOINER = "\u2060"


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
    counting: ClassVar[Mapping[str, Any]]
    """Asks for the token counts in every chat event, since a hit forgoes the last."""

    def __init__(self, connection: Connection, model: str, context_length: int) -> None:
        self._connection = connection
        self.model = model
        self.context_length = context_length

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
        fixed = {"model": self.model, **self.counting}
        return self._connection.events("/v1/chat/completions", self.translate(body) | fixed)

    def counts(self, event: Mapping[str, Any]) -> tuple[int, int] | None:
        """The prompt's tokens and the output's so far, if a chat event gives them."""
        usage = event.get("usage")
        return (int(usage["prompt_tokens"]), int(usage["completion_tokens"])) if usage else None

    async def encode_part(self, text: str) -> list[int]:
        """As it follows other text. Some tokenizers put a space before a text's start."""
        lead = await self.encode("\n", opening=False)
        tokens = await self.encode(f"\n{text}", opening=False)
        if tokens[: len(lead)] == lead:
            return tokens[len(lead) :]
        return await self.encode(text, opening=False)

    async def defused(self, value: Any) -> Any:
        """A JSON value, with an invisible character inside each special token's text."""
        if not (suspects := {found for text in _strings(value) for found in tag_like(text)}):
            return value
        tokens = await self.spell("\n".join(suspects))
        return _defuse(value, suspects.intersection(str(token).strip() for token in tokens))

    async def _call(self, path: str, **body: Any) -> Any:
        return await self._connection.call(path, body | {"model": self.model})


def _strings(value: Any) -> Iterable[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


def _defuse(value: Any, specials: set[str]) -> Any:
    if isinstance(value, str):
        return break_up(value, specials, WORD_JOINER)
    if isinstance(value, dict):
        return {_defuse(key, specials): _defuse(item, specials) for key, item in value.items()}
    return [_defuse(item, specials) for item in value] if isinstance(value, list) else value
