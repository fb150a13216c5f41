"""The engine as its callers see it: asynchronous `generate` and `score`."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from gta_server.engine.draft import Draft
from gta_server.engine.loop import Loop
from gta_server.engine.output import Chunk
from gta_server.engine.request import (
    Plan,
    Request,
    check_options,
    check_texts,
    fit_max_tokens,
    settle_threshold,
)
from gta_server.engine.scheduler import Job
from gta_server.engine.source import LocalSource
from gta_server.engine.stream import Stream
from gta_server.errors import GtaServerError, InvalidRequestError, SetupError
from gta_server.gate.base import Gate
from gta_server.gate.phrases import PhraseFiles
from gta_server.gate.reading import Reader, TextScore
from gta_server.metrics import Metrics, RequestMeter
from gta_server.models.language_model import LanguageModel
from gta_server.settings import TRAINED_FILES, Policy
from gta_server.steering.base import Steering


class Engine:
    """Use it as an async context manager, from one event loop."""

    def __init__(
        self,
        model: LanguageModel,
        gate: Gate,
        steering: dict[str, Steering],
        policy: Policy,
        phrases: PhraseFiles | None = None,
    ) -> None:
        """`steering` holds the methods that fit the model, the best first."""
        self.model = model
        self.gate = gate
        self.policy = policy
        self._phrases = phrases or PhraseFiles()
        self.methods = list(steering)
        self.default_steering = policy.steering or self.methods[0]
        if problem := self.steering_problem(self.default_steering):
            raise SetupError(problem)
        self.metrics = Metrics()
        self.metrics.declare(steering)
        self._loop = Loop(LocalSource(model, steering, self.metrics), gate, policy, self.metrics)
        self._max_prompt_characters = model.context_length * max(map(len, model.token_bytes))

    async def __aenter__(self) -> Self:
        self._loop.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._loop.stop()

    @property
    def running(self) -> bool:
        return self._loop.running

    async def generate(self, request: Request) -> AsyncGenerator[Chunk]:
        """Cleared chunks; the last has a `finish`. Closing this early frees the work."""
        meter = RequestMeter(self.metrics)
        plan = await self._plan(request)
        draft = Draft(plan, self.model.token_bytes, self.model.end_tokens)
        with self._submit(Stream(plan, draft, self._reader(), meter).run(), meter) as receive:
            while not (chunk := await receive()).finish:
                yield chunk
        yield chunk

    async def complete(self, request: Request) -> Chunk:
        """All of `generate`'s chunks, joined."""
        whole = Chunk()
        async for chunk in self.generate(request):
            whole.tokens += chunk.tokens
            whole.interventions += chunk.interventions
            whole.finish = chunk.finish
        return whole

    async def score(
        self, texts: Sequence[str], context: str = "", threshold: float | None = None
    ) -> list[TextScore]:
        """The scores that each text would get as the output for the prompt `context`."""
        check_texts(texts)
        threshold = settle_threshold(threshold, self.policy)
        steps = self._reader().read_texts(texts, context, threshold, self._loop.slices)
        with self._submit(steps) as receive:
            scores: list[TextScore] = await receive()
        return scores

    def _reader(self) -> Reader:
        """A request keeps the phrase lists that it started with."""
        return Reader(self.gate, self._phrases.current(), self.policy.threshold)

    @contextmanager
    def _submit(
        self, steps: Generator[Any, Any, Any], meter: RequestMeter | None = None
    ) -> Iterator[Callable[[], Awaitable[Any]]]:
        # Unbounded, so a slow reader delays nobody. `max_tokens` bounds what it can hold.
        outputs: asyncio.Queue[Any] = asyncio.Queue()

        async def receive() -> Any:
            if isinstance(output := await outputs.get(), GtaServerError):
                raise output
            return output

        job = Job(steps, outputs.put_nowait, meter)
        self._loop.submit(job)
        try:
            yield receive
        finally:
            job.cancelled = True

    async def _plan(self, request: Request) -> Plan:
        policy = self.policy
        check_options(request, policy)
        steering = self.default_steering if request.steering is None else request.steering
        if problem := self.steering_problem(steering):
            raise InvalidRequestError(problem)
        context_length = self.model.context_length
        if len(request.prompt) > self._max_prompt_characters:  # not worth tokenising
            raise InvalidRequestError(f"prompt is over the limit of {context_length - 1} tokens")
        prompt_tokens = await asyncio.to_thread(self.model.encode, request.prompt)
        on_hit = request.on_hit or policy.on_hit
        return Plan(
            request=request,
            prompt_tokens=prompt_tokens,
            max_tokens=fit_max_tokens(request, len(prompt_tokens), context_length),
            threshold=settle_threshold(request.threshold, policy),
            steering=steering,
            strength=policy.strength if request.strength is None else request.strength,
            max_attempts=policy.max_attempts if on_hit == "repair" else 0,
        )

    def steering_problem(self, method: str) -> str | None:
        if method in self.methods:
            return None
        if method in TRAINED_FILES:
            command, flag = TRAINED_FILES[method]
            return (
                f"steering {method!r} has no trained file for this model; "
                f"make one with `gta train {command} --model {self.model.name}`, "
                f"and pass it as {flag}"
            )
        return f"steering must be one of {', '.join(self.methods)}, not {method[:40]!r}"
