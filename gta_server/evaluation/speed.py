"""The speed benchmark: a real server over gRPC, and its peers, in turns within one run."""

import asyncio
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy
from tqdm import tqdm

from gta_client import AsyncClient, Info
from gta_server.evaluation.peers import TOP_K, TransformersPeer

PLAIN = "transformers fp32, no gate"
PAPER = "The paper's loop"
GATE_OFF, GATE_ON = "GTA, gate off", "GTA, gate on"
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


def run_benchmark(
    target: str, info: Info, *, tokens: int, streams: Sequence[int], rounds: int, peers: bool
) -> list[Result]:
    # Each contender takes the round's number, and returns how many tokens it generated.
    contenders: list[tuple[Result, Callable[[int], int]]] = []
    if peers:
        peer = TransformersPeer(info.model, info.device)
        peer.generate(PROMPTS[0], 4, gated=True)  # warm up
        contenders += [
            (Result(PLAIN, 1), lambda turn: peer.generate(_prompt(turn), tokens, gated=False)),
            (Result(PAPER, 1), lambda turn: peer.generate(_prompt(turn), tokens, gated=True)),
        ]
    for count in streams:
        _drive(target, count, 8, True, 0)  # warm up
        contenders += [
            (Result(GATE_OFF, count), partial(_drive, target, count, tokens, False)),
            (Result(GATE_ON, count), partial(_drive, target, count, tokens, True)),
        ]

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

    async def read_all() -> int:
        async with AsyncClient(target, timeout=None) as client:
            indices = range(turn * streams, (turn + 1) * streams)
            return sum(await asyncio.gather(*(read(client, index) for index in indices)))

    return asyncio.run(read_all())
