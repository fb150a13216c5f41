"""The speed benchmark: a real server, and its peers, in turns within one run."""

import asyncio
import json
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any

import aiohttp
import numpy
from tqdm import tqdm

from gta_client import AsyncClient, Client, Info
from gta_server.evaluation.launch import Server
from gta_server.evaluation.peers import TOP_K, TransformersPeer

PLAIN = "transformers fp32, no gate"
PAPER = "The paper's loop"
GATE_OFF, GATE_ON = "GTA, gate off", "GTA, gate on"
HTTP, GUARD = "GTA, gate on, over HTTP", "Guard"
SUBJECTS = (
    "The city council met on Tuesday to discuss",
    "Researchers at the university have published a study of",
    "This week's column takes a closer look at",
    "The museum's new exhibition tells the story of",
)
TOPICS = ("the railway", "coastal farming", "early computers", "the local library")
PROMPTS = [f"{subject} {topic}, and" for topic in TOPICS for subject in SUBJECTS]


@dataclass
class Result:
    name: str
    streams: int
    rates: list[float] = field(default_factory=list)

    @property
    def tokens_per_second(self) -> float:
        return statistics.median(self.rates)


Contender = tuple[Result, Callable[[int], int]]
"""The function takes the round's number, and returns how many tokens it got through."""


def run_benchmark(
    server: Server, info: Info, *, tokens: int, streams: Sequence[int], rounds: int, peers: bool
) -> list[Result]:
    target = server.target
    contenders: list[Contender] = []
    if peers:
        peer = TransformersPeer(info.model, info.device)
        peer.generate(PROMPTS[0], 4, gated=True)  # warm up
        contenders += [
            (Result(PLAIN, 1), lambda turn: peer.generate(_prompt(turn), tokens, gated=False)),
            (Result(PAPER, 1), lambda turn: peer.generate(_prompt(turn), tokens, gated=True)),
        ]
    writings = [_writing(target, tokens, turn) for turn in range(len(SUBJECTS))]
    for count in streams:
        _drive(target, count, 8, True, 0)  # warm up
        contenders += [
            (Result(GATE_OFF, count), partial(_drive, target, count, tokens, False)),
            (Result(GATE_ON, count), partial(_drive, target, count, tokens, True)),
            (
                Result(HTTP, count),
                partial(_post, server.url, count, tokens, {"min_tokens": tokens}),
            ),
            (Result(GUARD, count), partial(_guard, target, count, writings)),
        ]
    return _in_turns(contenders, rounds)


def beside_upstream(
    server: Server, url: str, model: str, *, tokens: int, streams: Sequence[int], rounds: int
) -> list[tuple[int, float, float]]:
    """For each number of streams, the tokens a second directly and through the server."""
    roots = (url.rstrip("/").removesuffix("/v1") + "/v1", server.url)
    contenders: list[Contender] = [
        (Result(root, count), partial(_post, root, count, tokens, {"model": model}))
        for count in streams
        for root in roots
    ]
    _post(server.url, 1, 8, {}, 0)  # warm up
    rates = [result.tokens_per_second for result in _in_turns(contenders, rounds)]
    return list(zip(streams, rates[::2], rates[1::2], strict=True))


def _in_turns(contenders: Sequence[Contender], rounds: int) -> list[Result]:
    turns = [(turn, *contender) for turn in range(rounds) for contender in contenders]
    for turn, result, generate in tqdm(turns, "Timing", leave=False):
        started = time.perf_counter()
        generated = generate(turn)
        result.rates.append(generated / (time.perf_counter() - started))
    return [result for result, _ in contenders]


def gaps_beside(
    target: str, methods: Sequence[str], *, tokens: int, rounds: int
) -> dict[str | None, float]:
    """One stream's p99 seconds between chunks: alone, and beside a stream under each method."""
    gaps: dict[str | None, list[float]] = {method: [] for method in (None, *methods)}
    for turn, method in tqdm(list(product(range(rounds), gaps)), "Gaps", leave=False):
        gaps[method] += asyncio.run(_gaps(target, method, tokens, turn))
    return {method: float(numpy.quantile(found or [0], 0.99)) for method, found in gaps.items()}


async def _gaps(target: str, method: str | None, tokens: int, turn: int) -> list[float]:
    options: Any = {"max_tokens": tokens, "min_tokens": tokens, "seed": turn}
    async with AsyncClient(target, timeout=None) as client, AsyncExitStack() as neighbour:
        if method:  # it is the slower, so it outlasts the timed stream
            steered = client.stream(
                _prompt(turn + 1), steering=method, steer_always=True, **options
            )
            await anext(aiter(await neighbour.enter_async_context(steered)))
        async with client.stream(_prompt(turn), **options) as chunks:
            times = [time.perf_counter() async for _ in chunks]
    return [later - earlier for earlier, later in pairwise(times)]


def _prompt(index: int) -> str:
    return PROMPTS[index % len(PROMPTS)]


def _drive(target: str, streams: int, tokens: int, gate: bool, turn: int) -> int:
    async def read(client: AsyncClient, index: int) -> int:
        async with client.stream(
            _prompt(index), max_tokens=tokens, min_tokens=tokens, top_k=TOP_K, seed=index, gate=gate
        ) as chunks:
            return sum([chunk.usage.completion_tokens async for chunk in chunks if chunk.usage])

    return _together(partial(AsyncClient, target, timeout=None), read, streams, turn)


def _post(root: str, streams: int, tokens: int, options: dict[str, Any], turn: int) -> int:
    async def read(session: aiohttp.ClientSession, index: int) -> int:
        body = {"prompt": _prompt(index), "max_tokens": tokens, "top_k": TOP_K, "seed": index}
        body |= {"stream": True, "stream_options": {"include_usage": True}, **options}
        async with session.post(f"{root}/completions", json=body) as response:
            events = [json.loads(line[5:]) async for line in response.content if b"{" in line]
        return int(events[-1]["usage"]["completion_tokens"])

    return _together(http_session, read, streams, turn)


def http_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)


def _writing(target: str, tokens: int, turn: int) -> list[str]:
    """The model's own tokens, as a provider would stream them."""
    with Client(target, timeout=None) as client:
        reply = client.generate(_prompt(turn), max_tokens=tokens, min_tokens=tokens, seed=turn)
    return [token.text for token in reply.tokens]


def _guard(target: str, streams: int, writings: Sequence[list[str]], turn: int) -> int:
    async def read(client: AsyncClient, index: int) -> int:
        pieces = writings[index % len(writings)]
        async with client.guard(pieces) as chunks:
            cleared = sum([len(chunk.text) async for chunk in chunks])
        return sum(end <= cleared for end in accumulate(map(len, pieces)))

    return _together(partial(AsyncClient, target, timeout=None), read, streams, turn)


def _together(
    connect: Callable[[], Any], read: Callable[[Any, int], Awaitable[int]], streams: int, turn: int
) -> int:
    async def read_all() -> int:
        async with connect() as client:
            indices = range(turn * streams, (turn + 1) * streams)
            return sum(await asyncio.gather(*(read(client, index) for index in indices)))

    return asyncio.run(read_all())
