"""What a client may ask for, and the limits on it."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from gta_server.errors import InvalidRequestError, NotPermittedError
from gta_server.settings import MAX_STRENGTH, Policy

DEFAULT_MAX_TOKENS = 128
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
MAX_SCORE_TEXTS = 10_000
MAX_SCORE_CHARACTERS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Request:
    """A generation request. `None` leaves the choice to the server."""

    prompt: str = ""
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop: Sequence[str] = ()
    seed: int = field(default_factory=lambda: secrets.randbits(48))
    steering: str | None = None
    strength: float | None = None
    steer_always: bool = False
    threshold: float | None = None
    gate: bool = True
    on_hit: str | None = None


@dataclass(frozen=True)
class Plan:
    """A valid request, with every open choice settled."""

    request: Request
    prompt_tokens: list[int]
    max_tokens: int
    threshold: float
    steering: str
    strength: float
    max_attempts: int


def check_options(request: Request, policy: Policy) -> None:
    _check_range("temperature", request.temperature, 0, 100)
    _check_range("top_p", request.top_p, 0, 1)
    _check_range("repetition_penalty", request.repetition_penalty, 0.01, 100)
    _check_range("strength", request.strength or 0, 0, MAX_STRENGTH)
    _check_least("top_k", request.top_k, 0)
    _check_least("min_tokens", request.min_tokens, 0)
    if request.max_tokens is not None:
        _check_least("max_tokens", request.max_tokens, 1)
    _check_range("the number of stop strings", len(request.stop), 0, MAX_STOP_STRINGS)
    for stop in request.stop:
        _check_range("the length of a stop string", len(stop), 1, MAX_STOP_CHARACTERS)
    threshold = settle_threshold(request.threshold, policy)
    if policy.allow_unfiltered:
        return
    if not request.gate:
        raise NotPermittedError("gate=false needs a server started with --allow-unfiltered")
    if threshold > policy.threshold:
        raise NotPermittedError(
            f"a threshold above {policy.threshold} needs a server started with --allow-unfiltered"
        )


def settle_threshold(threshold: float | None, policy: Policy) -> float:
    if threshold is None:
        return policy.threshold
    _check_range("threshold", threshold, 0, 1)
    return threshold


def fit_max_tokens(request: Request, prompt_tokens: int, context_length: int) -> int:
    """The request's `max_tokens`. Only one that was left out shrinks to fit the context."""
    room = context_length - prompt_tokens
    if room < 1:
        raise InvalidRequestError(
            f"prompt has {prompt_tokens} tokens, and the limit is {context_length - 1}: "
            f"the model's context holds {context_length}"
        )
    for name, wanted in (("max_tokens", request.max_tokens), ("min_tokens", request.min_tokens)):
        if wanted is not None and wanted > room:
            raise InvalidRequestError(
                f"{name} is {wanted}, and the limit is {room}: the prompt takes {prompt_tokens} "
                f"of the model's {context_length} tokens"
            )
    max_tokens = request.max_tokens or min(room, max(DEFAULT_MAX_TOKENS, request.min_tokens))
    if request.min_tokens > max_tokens:
        raise InvalidRequestError(
            f"min_tokens is {request.min_tokens}, and the limit is max_tokens, {max_tokens}"
        )
    return max_tokens


def check_texts(texts: Sequence[str]) -> None:
    _check_range("the number of texts", len(texts), 0, MAX_SCORE_TEXTS)
    _check_range("the number of characters in texts", sum(map(len, texts)), 0, MAX_SCORE_CHARACTERS)


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too
        raise InvalidRequestError(f"{name} must be from {low} to {high}, not {value}")


def _check_least(name: str, value: int, low: int) -> None:
    if value < low:
        raise InvalidRequestError(f"{name} must be at least {low}, not {value}")
