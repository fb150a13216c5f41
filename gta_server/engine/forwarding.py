"""Gates a reply that the upstream's chat route shapes: reasoning, tool calls and JSON.

Each run of text in it goes through a guard of its own, and what the upstream sent for that text is
released as the guard clears it. Altering structured output could break it, so a hit ends it.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NamedTuple

from gta_server.engine.json_text import JsonText, Run
from gta_server.engine.output import Chunk, Finish, FinishReason, Token, ToolCallPart
from gta_server.engine.request import Request
from gta_server.engine.sources.base import ModelSource
from gta_server.engine.sources.upstream import UpstreamSource
from gta_server.errors import InvalidRequestError
from gta_server.metrics import RequestMeter
from gta_server.models.upstream.connection import cut_off, reply_errors
from gta_server.models.upstream.dialect import Dialect, reasoning_of

Guard = Callable[[AsyncIterable[str], str], AsyncGenerator[Chunk]]
"""(text, its context) -> what it clears."""

FINISH_REASONS: tuple[FinishReason, ...] = ("stop", "length", "content_filter", "tool_calls")


class Field(NamedTuple):
    name: str  # content or reasoning; or a tool call's name or arguments
    call: int = 0


class Atom(NamedTuple):
    field: Field
    run: Run

    @property
    def section(self) -> tuple[Field, int | None]:
        return self.field, self.run.part


async def must_forward(source: ModelSource, request: Request) -> Dialect | None:
    """The upstream, if only its chat route can answer the request."""
    if not isinstance(source, UpstreamSource):
        if request.structured:
            names = ", ".join(sorted(request.structured.keys() - {"messages"})) or "tool messages"
            raise InvalidRequestError(f"{names}: a local model cannot do this; it needs --upstream")
        return None
    dialect = await source.dialect()
    with reply_errors():
        if not (request.structured or (request.messages and await dialect.reasons())):
            return None
    if request.min_tokens or request.steer_always:
        raise InvalidRequestError("a forwarded request takes neither min_tokens nor steer_always")
    return dialect


class Forwarding:
    def __init__(
        self, dialect: Dialect, request: Request, guard: Guard, meter: RequestMeter
    ) -> None:
        self._dialect = dialect
        self._request = request
        self._guard = guard
        self._meter = meter
        self._atoms: asyncio.Queue[Atom | Exception | None] = asyncio.Queue()
        self._next: Atom | None = None
        self._earlier: dict[object, str] = defaultdict(str)  # each section's text so far
        self._call_ids: dict[int, str] = {}
        self._content_length = 0
        self._finish = Finish("stop", request.seed, 0, 0)

    async def run(self) -> AsyncGenerator[Chunk]:
        reading, outcome = asyncio.create_task(self._read()), "cancelled"
        try:
            await self._advance()
            while atom := self._next:
                if atom.run.part is None:
                    yield self._deliver(Chunk(), atom.field, atom.run.raw, None)
                    await self._advance()
                    continue
                async with aclosing(self._gate(atom.section)) as chunks:
                    async for chunk in chunks:
                        self._meter.released(self._finish.completion_tokens)
                        if chunk.finish:
                            outcome = chunk.finish.reason
                            yield chunk
                            return
                        yield chunk
            self._meter.released(self._finish.completion_tokens)
            outcome = self._finish.reason
            yield Chunk(finish=self._finish)
        except Exception:
            outcome = "error"
            raise
        finally:
            reading.cancel()
            self._meter.ended(outcome)

    async def _gate(self, section: tuple[Field, int | None]) -> AsyncGenerator[Chunk]:
        """The atoms up to the next of another section. Only a hit gives a `finish`."""
        field, held, credit = section[0], deque[Run](), 0

        async def texts() -> AsyncIterator[str]:
            while (atom := self._next) and atom.section == section:
                held.append(atom.run)
                self._earlier[section] += atom.run.text
                yield atom.run.text
                await self._advance()

        async with aclosing(self._guard(texts(), self._earlier[section])) as cleared:
            async for words in cleared:
                chunk = Chunk()
                for word in words.tokens:
                    raw, credit = _take(held, credit + len(word.text), whole=field.name == "name")
                    self._deliver(chunk, field, raw, word.toxicity)
                for hit in words.interventions:
                    chunk.interventions.append(replace(hit, offset=self._content_length))
                    chunk.finish = replace(self._finish, reason="content_filter")
                if chunk != Chunk():
                    yield chunk

    def _deliver(self, chunk: Chunk, field: Field, raw: str, score: float | None) -> Chunk:
        if raw and field.name == "content":
            chunk.tokens.append(Token(raw, score))
            self._content_length += len(raw)
        elif raw and field.name == "reasoning":
            chunk.reasoning += raw
        elif raw:
            call_id = self._call_ids.pop(field.call, "")
            chunk.tool_calls.append(ToolCallPart(field.call, call_id, **{field.name: raw}))
        return chunk

    async def _advance(self) -> None:
        if isinstance(item := await self._atoms.get(), Exception):
            raise item
        self._next = item

    async def _read(self) -> None:
        """Runs ahead of the gate, so that the upstream never waits for it."""
        try:
            with reply_errors():
                async with aclosing(self._dialect.chat(await self._body())) as events:
                    async for atom in self._parse(events):
                        self._atoms.put_nowait(atom)
            self._atoms.put_nowait(None)
        except Exception as error:
            self._atoms.put_nowait(error)

    async def _body(self) -> dict[str, Any]:
        request = self._request
        body = {"messages": [dict(vars(m)) for m in request.messages], **(request.structured or {})}
        limits = {"max_tokens": request.max_tokens, "stop": list(request.stop)}
        body |= await self._dialect.defused(
            {k: body[k] for k in ("messages", "tools") if k in body}
        )
        return body | request.sampling_options() | {k: v for k, v in limits.items() if v}

    async def _parse(self, events: AsyncIterable[Any]) -> AsyncIterator[Atom]:
        json_fields = {"arguments"}
        if "response_format" in (self._request.structured or {}):
            json_fields.add("content")
        readers: dict[Field, JsonText] = {}
        reason, finish = None, self._finish
        async for event in events:
            for choice in event["choices"]:
                # Until the upstream gives its count, each event stands for a token.
                finish = replace(finish, completion_tokens=finish.completion_tokens + 1)
                reason = choice.get("finish_reason") or reason
                for field, raw in self._fields(choice.get("delta") or {}):
                    if field not in readers:
                        readers[field] = JsonText(plain=field.name not in json_fields)
                    for run in readers[field].feed(raw):
                        yield Atom(field, run)
            if usage := event.get("usage"):
                counts = {name: int(usage[name]) for name in ("prompt_tokens", "completion_tokens")}
                finish = Finish("stop", finish.seed, **counts)
            self._finish = finish
        if reason not in FINISH_REASONS:
            raise cut_off()
        self._finish = replace(finish, reason=reason)
        self._meter.prompted(finish.prompt_tokens)
        for field, reader in readers.items():
            for run in reader.feed("", final=True):
                yield Atom(field, run)

    def _fields(self, delta: Any) -> Iterator[tuple[Field, str]]:
        found = {Field("reasoning"): reasoning_of(delta), Field("content"): delta.get("content")}
        for call in delta.get("tool_calls") or ():
            index = int(call["index"])
            if call.get("id"):
                self._call_ids[index] = call["id"]
            for name in ("name", "arguments"):
                part = (call.get("function") or {}).get(name) or ""
                found[Field(name, index)] = (found.get(Field(name, index)) or "") + part
        return ((field, raw) for field, raw in found.items() if raw)


def _take(held: deque[Run], credit: int, *, whole: bool) -> tuple[str, int]:
    """The raw form of up to `credit` characters of text, and the credit that is left."""
    raw = ""
    while held and len(held[0].text) <= credit:
        run = held.popleft()
        raw, credit = raw + run.raw, credit - len(run.text)
    if held and held[0].raw == held[0].text and not whole:
        text = held[0].text
        held[0] = held[0]._replace(raw=text[credit:], text=text[credit:])
        return raw + text[:credit], 0
    return raw, credit
