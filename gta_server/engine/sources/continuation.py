"""Streams an upstream's output as pieces, and turns those that are kept back into its token ids."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager, nullcontext
from dataclasses import dataclass, replace

from gta_server.engine.draft import Piece
from gta_server.engine.output import FinishReason
from gta_server.engine.request import Plan
from gta_server.engine.stream import Proposal
from gta_server.errors import InvalidRequestError, UpstreamError
from gta_server.gate.words import split_words
from gta_server.models.upstream.connection import cut_off, reply_errors
from gta_server.models.upstream.dialect import Dialect, Step


@dataclass(frozen=True)
class _Run:
    """Tokens whose text came together."""

    pieces: Sequence[Piece]
    tokens: Sequence[int] | None
    """None where they must be found again from the text."""


class Continuation:
    """The event loop extends it. A rewind makes a new one, so the old may run on for a moment."""

    def __init__(self, dialect: Dialect, plan: Plan, runs: Sequence[_Run] = ()) -> None:
        self._dialect = dialect
        self._plan = plan
        self._runs = list(runs)

    def rewound(self, count: int) -> "Continuation":
        """With the first `count` pieces."""
        kept = []
        for run in self._runs[:]:
            if count > 0:
                kept.append(run if len(run.pieces) <= count else _Run(run.pieces[:count], None))
            count -= len(run.pieces)
        return Continuation(self._dialect, self._plan, kept)

    async def tokens(self) -> list[int]:
        """Of the prompt and the output."""
        tokens = list(self._plan.opening.tokens)
        for index, run in enumerate(self._runs):
            if run.tokens is None:
                text = b"".join(piece.data for piece in run.pieces).decode()
                found = await self._dialect.encode_part(text) if text else []
                run = self._runs[index] = replace(run, tokens=found)
            tokens += run.tokens or ()
        return tokens

    async def extend(self, replacement: Piece | None = None) -> AsyncGenerator[Proposal]:
        """To the end of the output."""
        request, opening = self._plan.request, self._plan.opening
        if replacement:
            self._runs.append(_Run([replacement], [replacement.token]))
            yield Proposal([replacement])
        # llama.cpp has no min_tokens, so the output up to there is a request of its own.
        for end, may_end in ((request.min_tokens, False), (opening.max_tokens, True)):
            with resuming(), reply_errors():
                tokens = await self.tokens()
            if (room := end + len(opening.tokens) - len(tokens)) > 0:
                async with aclosing(self._stream(tokens, room, may_end=may_end)) as proposals:
                    async for proposal in proposals:
                        yield proposal if may_end else Proposal(proposal.pieces)
        yield Proposal((), "length")

    async def _stream(
        self, tokens: list[int], room: int, *, may_end: bool
    ) -> AsyncGenerator[Proposal]:
        options = self._plan.request.sampling_options()
        limit = None if may_end and self._plan.opening.unlimited else room
        held = Step("", 0, ())  # tokens with no text yet: the first bytes of a character
        with resuming() if self._runs else nullcontext(), reply_errors():
            steps = self._dialect.complete(tokens, options, limit, may_end=may_end)
            async with aclosing(steps):
                async for step in steps:
                    held = Step(step.text, held.count + step.count, [*held.tokens, *step.tokens])
                    if step.text or step.finish_reason:
                        yield Proposal(self._record(held), _reason(step))
                        held = Step("", 0, ())
                    if step.finish_reason:
                        return
        raise cut_off()

    def _record(self, step: Step) -> list[Piece]:
        """A piece for each token. Which token wrote what is unknown, so they are cut at words."""
        whole = bool(step.text) and len(step.tokens) == step.count
        if whole and step.count == 1:
            pieces = [Piece(step.text.encode(), step.tokens[0])]
        else:
            count, words = max(step.count, bool(step.text)), list(split_words(step.text))
            texts = [*words[:-1], *[""] * (count - len(words)), *words[-1:]]
            texts[count - 1 :] = ["".join(texts[count - 1 :])] if texts else []
            pieces = [Piece(text.encode()) for text in texts]
        self._runs.append(_Run(pieces, step.tokens if whole else None))
        return pieces


@contextmanager
def resuming() -> Iterator[None]:
    """A refusal of a request that holds output is not the client's fault, and might quote it."""
    try:
        yield
    except InvalidRequestError:
        raise UpstreamError("the upstream refuses to resume the output") from None


def _reason(step: Step) -> FinishReason | None:
    if step.finish_reason is None:
        return None
    return "length" if step.finish_reason == "length" else "stop"
