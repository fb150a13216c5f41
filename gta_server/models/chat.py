"""Turns a conversation into a prompt, in which no message can pose as the prompt's structure."""

import re
import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from gta_server.errors import InvalidRequestError

ROLES = ("system", "user", "assistant")
LABELS = {role: f"{role.capitalize()}:" for role in ROLES}
THINK, THOUGHT = "<think>", "</think>"
"""Templates look for these in earlier replies, so they are never broken up."""
_BRACKETED = re.compile(r"(?=(<(?=[^\s<>]*[A-Za-z])[^\s<>]{1,60}>|\[/?[A-Z][A-Z_]{1,30}\]))")
_LABEL_LINE = re.compile(rf"\n(?={'|'.join(LABELS.values())})")


@dataclass(frozen=True)
class Message:
    role: str
    content: str


def tag_like(text: str) -> set[str]:
    """What looks like a template's token. No ordinary token mixes brackets and letters."""
    return set(_BRACKETED.findall(text)) - {THINK, THOUGHT}


def break_up(text: str, specials: Collection[str], mark: str) -> str:
    """With `mark` inside each special token's text, so that no tokenizer finds the token."""
    if not specials:
        return text
    starts = f"(?={'|'.join(map(re.escape, specials))})."
    return re.sub(starts, lambda first: first[0] + mark, text, flags=re.DOTALL)


class Template:
    """A model's own chat template."""

    stop: tuple[str, ...] = ()

    def __init__(self, tokenizer: Any) -> None:
        self._render = tokenizer.apply_chat_template
        # A copy, because the model's tokenizer finds no special token in any text.
        self._tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        added = self._tokenizer.get_added_tokens_decoder().values()
        self._specials = [
            token.content for token in added if token.special or tag_like(token.content)
        ]

    def encode(self, messages: Sequence[Message]) -> list[int]:
        mark = secrets.token_hex()
        turns = [
            {"role": message.role, "content": break_up(message.content, self._specials, mark)}
            for message in messages
        ]
        try:
            text = self._render(turns, tokenize=False, add_generation_prompt=True)
        except TemplateError as error:
            raise InvalidRequestError(f"the chat template refuses the messages: {error}") from error
        parts = self._tokenizer.encode_batch_fast(text.split(mark), add_special_tokens=False)
        return [token for part in parts for token in part.ids]


class Transcript:
    """For a model with no template: a line such as "User: Hello" for each message."""

    stop = tuple(f"\n{label}" for label in LABELS.values())

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode

    def encode(self, messages: Sequence[Message]) -> list[int]:
        # A line of a message that looks like a new turn is indented.
        turns = [LABELS[m.role] + " " + _LABEL_LINE.sub("\n ", m.content) for m in messages]
        return self._encode("\n".join([*turns, LABELS["assistant"]]))
