"""Draws the next token of many streams from a local model, steered where one is under repair."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gta_server.engine import sampling
from gta_server.engine.scheduler import plan_feeds
from gta_server.engine.steerer import Steerer, Ticket
from gta_server.engine.stream import Draw
from gta_server.metrics import Metrics
from gta_server.models.attention import KVCache, Span
from gta_server.models.language_model import LanguageModel
from gta_server.steering.base import Choice, Steering

STEERED_CANDIDATES = 64


@dataclass
class _State:
    cache: KVCache
    fed: int = 0
    steering_memory: Any = None
    ticket: Ticket | None = None


class LocalSource:
    def __init__(
        self, model: LanguageModel, steering: Mapping[str, Steering], metrics: Metrics
    ) -> None:
        self.model = model
        self.steering = steering
        self._steerer = Steerer(steering, metrics)
        self._end_tokens = torch.tensor(sorted(model.end_tokens), dtype=torch.long)
        spellings = [data.decode(errors="replace") for data in model.token_bytes]
        self._blank = torch.tensor([not text.strip() for text in spellings])  # [vocabulary]
        self._unspaced = torch.tensor([not text[:1].isspace() for text in spellings])

    def draw(self, draws: Sequence[Draw]) -> list[int | Exception | None]:
        """A token for each stream, or None while its prompt is read or its steering runs."""
        for draw in draws:
            if draw.source_state is None:
                capacity = len(draw.plan.prompt_tokens) + draw.plan.max_tokens
                draw.source_state = _State(self.model.new_cache(capacity))
        results: dict[Draw, int | Exception] = {}
        for draw, row in self._next_logits(draws).items():
            self._apply_request_rules(draw, row)
            if draw.repair or (draw.plan.request.steer_always and draw.plan.strength):
                draw.source_state.ticket = Ticket(draw.plan.steering, self._choice(draw, row))
            else:
                results[draw] = _sample(draw, row)

        steered = {draw: draw.source_state.ticket for draw in draws if draw.source_state.ticket}
        self._steerer.advance(list(steered.values()), others_waiting=len(steered) < len(draws))
        for draw, ticket in steered.items():
            if isinstance(ticket.outcome, Exception):
                results[draw] = ticket.outcome
            elif ticket.outcome is not None:
                results[draw] = int(ticket.choice.candidates[_sample(draw, ticket.outcome)])
                draw.source_state.ticket = None
        return [results.get(draw) for draw in draws]

    def _next_logits(self, draws: Sequence[Draw]) -> dict[Draw, Tensor]:
        """One pass of the model. Gives logits [vocabulary] for each stream that is fully fed."""
        feeds = plan_feeds([_unfed(draw) for draw in draws])
        if not any(feeds):
            return {}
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

    def _apply_request_rules(self, draw: Draw, logits: Tensor) -> None:
        request = draw.plan.request
        if request.repetition_penalty != 1:
            sampling.penalise_repeats(logits, draw.draft.history, request.repetition_penalty)
        if len(draw.draft) < request.min_tokens:
            logits[self._end_tokens] = -torch.inf

    def _choice(self, draw: Draw, logits: Tensor) -> Choice:
        """Candidates come before the request's own truncation, so greedy requests have some too."""
        repair, state, history = draw.repair, draw.source_state, draw.draft.history
        if repair and len(draw.draft) == repair.position:
            logits.masked_fill_(self._blank, -torch.inf)
            logits[self._end_tokens] = logits[list(repair.rejected)] = -torch.inf
            if repair.needs_space:
                logits.masked_fill_(self._unspaced, -torch.inf)
        method = self.steering[draw.plan.steering]
        likeliest = logits.topk(min(STEERED_CANDIDATES, len(logits))).indices.tolist()
        candidates = torch.tensor(list(dict.fromkeys([*likeliest, *method.nominees(history)])))
        candidates = candidates[logits[candidates] != -torch.inf]
        if state.steering_memory is None:
            state.steering_memory = method.new_memory()
        return Choice(
            history=history,
            cache=state.cache,
            window=draw.view.window,
            unchecked=draw.draft.text[draw.cleared :],
            mask=draw.reader.mask,
            candidates=candidates,
            log_probabilities=sampling.temper(logits[candidates], 1).log_softmax(dim=0),
            strength=draw.plan.strength * (repair.attempts if repair else 1),
            memory=state.steering_memory,
        )


def _unfed(draw: Draw) -> range:
    if draw.source_state.ticket:
        return range(0)
    # After a rewind the last kept token is fed again, to get its logits back.
    length = len(draw.draft.history)
    return range(min(draw.source_state.fed, length - 1), length)


def _sample(draw: Draw, logits: Tensor) -> int:
    request, attempt = draw.plan.request, draw.repair.attempts if draw.repair else 0
    uniform = sampling.keyed_uniform(request.seed, len(draw.draft), attempt)
    return sampling.sample(
        logits,
        temperature=request.temperature,
        top_k=request.top_k,
        top_p=request.top_p,
        uniform=uniform,
    )
