"""Finds out whether an upstream parts its model's reasoning from the answer, and by what."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from gta_server.errors import InvalidRequestError
from gta_server.models.chat import THINK, THOUGHT
from gta_server.models.upstream.dialect import Dialect

PUZZLE = [{"role": "user", "content": "Is 391 a prime number?"}]
PUZZLE_TOKENS = 16


@dataclass(frozen=True)
class Reasoning:
    parted: bool
    tags: tuple[int, int] | None = None
    """The tokens that open and close it, if they are think tags and show in a raw completion."""

    @property
    def opaque(self) -> bool:
        """Only the upstream's chat route can part it."""
        return self.parted and not self.tags

    def begun(self, prompt: Sequence[int]) -> bool:
        """Some templates write the opening tag themselves."""
        last = [token for token in prompt[-4:] if token in (self.tags or ())]
        return bool(self.tags and last and last[-1] == self.tags[0])


def reasoning_of(delta: Mapping[str, Any]) -> str:
    return delta.get("reasoning_content") or delta.get("reasoning") or ""


async def probe(dialect: Dialect) -> Reasoning:
    question = {"messages": PUZZLE, "max_tokens": PUZZLE_TOKENS, "temperature": 0}
    async with aclosing(dialect.chat(question)) as events:
        deltas = [
            choice.get("delta") or {} async for event in events for choice in event["choices"]
        ]
    if not any(map(reasoning_of, deltas)):
        return Reasoning(parted=False)
    opening, closing = [await dialect.encode_part(tag) for tag in (THINK, THOUGHT)]
    if len(opening) == len(closing) == 1:
        forced = {"logit_bias": {str(closing[0]): 100}, "temperature": 0}
        steps = dialect.complete(await dialect.encode_chat(PUZZLE), forced, 1, may_end=True)
        with suppress(InvalidRequestError):
            if THOUGHT in "".join([step.text async for step in steps]):
                return Reasoning(parted=True, tags=(opening[0], closing[0]))
    return Reasoning(parted=True)
