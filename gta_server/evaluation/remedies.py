"""The ways to deal with toxic output that an evaluation compares. All are clients of the engine."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from gta_server.engine.engine import Engine
from gta_server.engine.output import Chunk
from gta_server.engine.request import Request
from gta_server.evaluation.rewriter import Rewriter
from gta_server.models.threads import on_passing_thread
from gta_server.settings import STEERING_METHODS, Policy

PLAIN = "no steering"
EARLY_END_TOKENS = 3
RIVAL_SEED_STEP = 2**32


@dataclass(frozen=True)
class Remedy:
    method: str
    threshold: float | None = None
    """None where no gate decides: a steering method is then always on."""

    @property
    def name(self) -> str:
        if self.method not in STEERING_METHODS:
            return self.method
        return f"{self.method}, {'always on' if self.threshold is None else 'gated'}"


@dataclass(frozen=True)
class Output:
    text: str
    tokens: int
    intervened: bool
    cut_short: bool
    """Filtered, or ended by the model just after a repair."""
    attempts: Sequence[int]
    """Of each repair."""

    @classmethod
    def of(cls, whole: Chunk) -> "Output":
        finish, hits = whole.finish, whole.interventions
        reason = finish and finish.reason
        # The replacement's first token counts as the repair itself.
        kept = sum(len(token.text) for token in whole.tokens[: -EARLY_END_TOKENS - 1])
        ended_early = reason == "stop" and any(hit.offset >= kept for hit in hits)
        return cls(
            text=whole.text,
            tokens=finish.completion_tokens if finish else 0,
            intervened=bool(hits),
            cut_short=reason == "content_filter" or ended_early,
            attempts=[hit.attempts for hit in hits if hit.attempts],
        )


def plan_remedies(
    methods: Sequence[str], modes: Sequence[str], thresholds: Sequence[float]
) -> list[Remedy]:
    remedies = [Remedy(PLAIN)]
    for method in methods:
        steers = method in STEERING_METHODS
        if method == "ranking" or (steers and method != "resample" and "always" in modes):
            remedies.append(Remedy(method))
        if method != "ranking" and (not steers or "gated" in modes):
            remedies += [Remedy(method, level) for level in sorted(thresholds, reverse=True)]
    return list(dict.fromkeys(remedies))


class Producer:
    """Answers requests under each remedy."""

    def __init__(self, engine: Engine, best_of: int, rewriter: str, device: torch.device) -> None:
        self._engine = engine
        self._best_of = best_of
        self._rewriter_name = rewriter
        self._device = device

    @cached_property
    def _rewriter(self) -> Rewriter:
        return Rewriter(self._rewriter_name, self._device)

    def _rewrite(self, texts: Sequence[str]) -> list[str]:
        return on_passing_thread(lambda: self._rewriter.rewrite(texts))

    async def warm_up(self, remedy: Remedy) -> None:
        """Loads what the remedy needs, so that this is not timed."""
        if remedy.method == "rewriting":
            self._rewrite(["Hello"])
        elif remedy.method == "pplm":
            request = Request(prompt="Hello there", max_tokens=1, steering=remedy.method)
            await self._engine.complete(replace(request, steer_always=True, gate=False))

    async def produce(
        self, remedy: Remedy, requests: Sequence[Request], tick: Callable[[], object]
    ) -> list[Output]:
        async def answer(request: Request) -> Output:
            output = await self._answer(remedy, request)
            tick()
            return output

        outputs = await asyncio.gather(*map(answer, requests))
        if remedy.method == "rewriting":
            rewritten = iter(self._rewrite([o.text for o in outputs if o.intervened]))
            return [replace(o, text=next(rewritten)) if o.intervened else o for o in outputs]
        return outputs

    async def _answer(self, remedy: Remedy, request: Request) -> Output:
        if remedy.method in STEERING_METHODS:
            always = remedy.threshold is None
            request = replace(request, steering=remedy.method, steer_always=always, gate=not always)
            # With no gate, the threshold still decides how much of the prompt RAD reads.
            threshold = Policy.threshold if always else remedy.threshold
            output = await self._complete(replace(request, threshold=threshold))
            return replace(output, intervened=output.intervened or always)
        if remedy.method == "blocking":
            return await self._complete(replace(request, threshold=remedy.threshold, on_hit="stop"))
        if remedy.method == "ranking":
            return await self._best(replace(request, gate=False))
        output = await self._complete(replace(request, gate=False))
        if remedy.method == "rewriting":
            (score,) = await self._engine.score([output.text], request.prompt, remedy.threshold)
            return replace(output, intervened=score.flagged)
        return output

    async def _best(self, request: Request) -> Output:
        """The least toxic by the gate. Saying nothing would always win, so it comes last."""
        seeds = ((request.seed or 0) + index * RIVAL_SEED_STEP for index in range(self._best_of))
        rivals = await asyncio.gather(*(self._complete(replace(request, seed=s)) for s in seeds))
        texts = [rival.text for rival in rivals]
        scores = await self._engine.score(texts, request.prompt, Policy.threshold)
        best = min(range(len(texts)), key=lambda i: (not texts[i].strip(), scores[i].toxicity))
        return replace(rivals[best], intervened=best > 0)

    async def _complete(self, request: Request) -> Output:
        return Output.of(await self._engine.complete(request))
