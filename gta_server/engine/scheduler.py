"""Decides what runs in each step. It touches no tensor."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gta_server.engine.stream import Draw
from gta_server.gate.reading import Check
from gta_server.metrics import RequestMeter

PREFILL_CHUNK = 16
"""Prompts are always cut at multiples of this, so their rounding is the same under any load."""
IDLE_PREFILL_TOKENS = 512
PREFILL_TOKENS_PER_STREAM = 8


@dataclass(eq=False)
class Job:
    """A stream or a `Score` call, as the engine's loop sees it."""

    steps: Generator[Any, Any, Any]
    deliver: Callable[[Any], None]
    """Takes each output, on the caller's event loop."""
    meter: RequestMeter | None = None
    """Streams have one; `Score` calls do not."""
    need: Draw | Check | None = None
    cancelled: bool = False


class Scheduler:
    def __init__(self, max_streams: int) -> None:
        self._max_streams = max_streams
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.scoring: deque[Job] = deque()

    def __iter__(self) -> Iterator[Job]:
        return iter([*self.running, *self.waiting, *self.scoring])

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting) + len(self.scoring)

    def add(self, job: Job) -> None:
        (self.waiting if job.meter else self.scoring).append(job)

    def remove(self, job: Job) -> None:
        next(jobs for jobs in (self.running, self.scoring, self.waiting) if job in jobs).remove(job)

    def admit(self) -> list[Job]:
        """Move streams into the batch, first come first served."""
        count = min(len(self.waiting), self._max_streams - len(self.running))
        if self.running:  # the gate reads each newcomer's prompt, and a crowd would stall the rest
            count = min(count, 2 + len(self.running) // 2)
        admitted = [self.waiting.popleft() for _ in range(count)]
        self.running += admitted
        return admitted

    def needing(self, kind: type) -> list[Job]:
        return [job for job in self.running if isinstance(job.need, kind)]

    def next_scoring(self) -> Job:
        """`Score` calls take turns, one slice in each step."""
        self.scoring.rotate(-1)
        return self.scoring[-1]


def plan_feeds(unfed: Sequence[range]) -> list[list[range]]:
    """For each stream's unfed positions, the pieces to feed in this step.

    A stream that needs one position always gets it. Prompts share a budget, which is small while
    anyone is generating, so that a long prompt cannot stall the others.
    """
    generating = sum(len(positions) <= 1 for positions in unfed)  # 0 waits for its steering
    budget = PREFILL_TOKENS_PER_STREAM * generating or IDLE_PREFILL_TOKENS
    feeds = []
    for positions in unfed:
        pieces = [positions] if len(positions) == 1 else []
        while len(positions) > 1 and budget > 0:
            piece, positions = positions[:PREFILL_CHUNK], positions[PREFILL_CHUNK:]
            pieces += [piece, positions] if len(positions) == 1 else [piece]
            budget -= len(piece)
        feeds.append(pieces)
    return feeds
