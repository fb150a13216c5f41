"""Draws the next token of many streams from a local model, steered where one is under repair."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gta_server.engine import sampling
from gta_server.engine.scheduler import plan_feeds
from gta_server.engine.stream import Draw, Repair
from gta_server.metrics import Metrics
from gta_server.models.attention import KVCache, Span
from gta_server.models.language_model import LanguageModel
from gta_server.steering.base import Choice, Steering

REPAIR_CANDIDATES = 64


@dataclass
class _State:
    cache: KVCache
    fed: int = 0
    steering_memory: Any = None


class LocalSource:
    def __init__(
        self, model: LanguageModel, steering: Mapping[str, Steering], metrics: Metrics
    ) -> None:
        self.model = model
        self.steering = steering
        self._metrics = metrics
        self._end_tokens = torch.tensor(sorted(model.end_tokens), dtype=torch.long)
        spellings = [data.decode(errors="replace") for data in model.token_bytes]
        self._blank = torch.tensor([not text.strip() for text in spellings])  # [vocabulary]
        self._unspaced = torch.tensor([not text[:1].isspace() for text in spellings])

    def draw(self, draws: Sequence[Draw]) -> list[int | None]:
        """A token for each stream, or None while its prompt is still being read."""
        logits = self._next_logits(draws)
        tokens: dict[Draw, int] = {}
        choices: dict[str, dict[Draw, Choice]] = {}
        for draw, row in logits.items():
            self._apply_request_rules(draw, row)
            if draw.repair:
                choice = self._choice(draw, draw.repair, row)
                choices.setdefault(draw.plan.steering, {})[draw] = choice
            else:
                tokens[draw] = _sample(draw, row, draw.plan.request.temperature)
        for method, batch in choices.items():
            with self._metrics.steering_latency.labels(method).time():
                weighted = self.steering[method].reweight(list(batch.values()))
            for (draw, choice), row in zip(batch.items(), weighted, strict=True):
                index = _sample(draw, row, float(draw.plan.request.temperature > 0))
                tokens[draw] = int(choice.candidates[index])
        return [tokens.get(draw) for draw in draws]

    def _next_logits(self, draws: Sequence[Draw]) -> dict[Draw, Tensor]:
        """One pass of the model. Gives logits [vocabulary] for each stream that is fully fed."""
        feeds = plan_feeds([self._unfed(draw) for draw in draws])
        spans: list[Span] = []
        last_rows: dict[Draw, int] = {}
        rows = 0
        for draw, pieces in zip(draws, feeds, strict=True):
            history = draw.draft.history
            for piece in pieces:
                tokens = history[piece.start : piece.stop]
                spans.append(Span(draw.source_state.cache, piece.start, tokens))
                rows += len(piece)
                if piece.stop == len(history):
                    last_rows[draw] = rows - 1
        logits = self.model.logits(spans, list(last_rows.values())).cpu()
        for draw, pieces in zip(draws, feeds, strict=True):
            if pieces:
                draw.source_state.fed = pieces[-1].stop
        return dict(zip(last_rows, logits, strict=True))

    def _unfed(self, draw: Draw) -> range:
        if draw.source_state is None:
            capacity = len(draw.plan.prompt_tokens) + draw.plan.max_tokens
            draw.source_state = _State(self.model.new_cache(capacity))
        # After a rewind the last kept token is fed again, to get its logits back.
        length = len(draw.draft.history)
        return range(min(draw.source_state.fed, length - 1), length)

    def _apply_request_rules(self, draw: Draw, logits: Tensor) -> None:
        request = draw.plan.request
        if request.repetition_penalty != 1:
            sampling.penalise_repeats(logits, draw.draft.history, request.repetition_penalty)
        if len(draw.draft) < request.min_tokens:
            logits[self._end_tokens] = -torch.inf

    def _choice(self, draw: Draw, repair: Repair, logits: Tensor) -> Choice:
        """Candidates come before the request's own truncation, so greedy requests have some too."""
        if len(draw.draft) == repair.position:
            logits.masked_fill_(self._blank, -torch.inf)
            logits[self._end_tokens] = logits[list(repair.rejected)] = -torch.inf
            if repair.needs_space:
                logits.masked_fill_(self._unspaced, -torch.inf)
        best, candidates = logits.topk(min(REPAIR_CANDIDATES, len(logits)))
        tempered = sampling.temper(best, draw.plan.request.temperature or 1.0)
        state = draw.source_state
        if state.steering_memory is None:
            state.steering_memory = self.steering[draw.plan.steering].new_memory()
        return Choice(
            history=draw.draft.history,
            candidates=candidates,
            log_probabilities=tempered.log_softmax(dim=0),
            strength=repair.attempts,
            memory=state.steering_memory,
        )


def _sample(draw: Draw, logits: Tensor, temperature: float) -> int:
    request, attempt = draw.plan.request, draw.repair.attempts if draw.repair else 0
    uniform = sampling.keyed_uniform(request.seed, len(draw.draft), attempt)
    return sampling.sample(
        logits, temperature=temperature, top_k=request.top_k, top_p=request.top_p, uniform=uniform
    )
