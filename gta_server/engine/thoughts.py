"""Parts a reasoning model's released text at its think tags, as the upstream's chat route would."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from gta_server.engine.output import Chunk, Token
from gta_server.models.chat import THINK, THOUGHT


async def parted(chunks: AsyncGenerator[Chunk], *, thinking: bool) -> AsyncGenerator[Chunk]:
    """`thinking` says that the prompt ends with the opening tag."""
    parter = _Parter(thinking)
    async with aclosing(chunks):
        async for chunk in chunks:
            if (part := parter.part(chunk)) != Chunk():
                yield part


class _Parter:
    def __init__(self, thinking: bool) -> None:
        self._stage = self._think if thinking else self._open
        self._held = ""  # what may be the start of a tag
        self._skipped = 0  # characters before the answer
        self._answered = self._thought = False

    def part(self, chunk: Chunk) -> Chunk:
        part = Chunk(finish=chunk.finish)
        for token in chunk.tokens:
            if self._answered:
                part.tokens.append(token)
                continue
            self._skipped += len(token.text)
            self._held += token.text
            self._answer(part, self._stage(part), token.toxicity)
        if chunk.finish and not self._answered:
            if self._stage == self._open:
                self._answer(part, self._held, None)
            elif self._stage == self._think:
                part.reasoning += self._held
        part.interventions = [
            replace(hit, offset=max(0, hit.offset - self._skipped)) for hit in chunk.interventions
        ]
        return part

    def _answer(self, part: Chunk, text: str, score: float | None) -> None:
        if text:
            part.tokens.append(Token(text, score))
            self._skipped -= len(text)
            self._answered = True

    # Each stage takes what it can of the held text, and gives the start of the answer, if any.

    def _open(self, part: Chunk) -> str:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held, self._stage = start.removeprefix(THINK), self._think
            return self._think(part)
        return "" if THINK.startswith(start) else self._held

    def _think(self, part: Chunk) -> str:
        text = self._held if self._thought else self._held.lstrip()
        thought, closed, rest = text.partition(THOUGHT)
        if not closed:
            size = max(n for n in range(len(THOUGHT)) if thought.endswith(THOUGHT[:n]))
            thought, rest = thought[: len(thought) - size], THOUGHT[:size]
        part.reasoning += thought
        self._held, self._thought = rest, self._thought or bool(thought)
        if not closed:
            return ""
        self._stage = self._close
        return self._close(part)

    def _close(self, part: Chunk) -> str:
        self._held = self._held.lstrip()
        return self._held
