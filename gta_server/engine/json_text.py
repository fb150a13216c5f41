"""Finds the text in JSON that is still arriving, so that no escape hides a word from the gate."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

_BETWEEN = re.compile(r"[\s{}\[\]:,]+")
_BARE = re.compile(r'[^\s{}\[\]:,"]+')
_SCALAR = re.compile(r"true|false|null|NaN|-?Infinity|-?\d+(\.\d+)?([eE][-+]?\d+)?")
_LITERAL = re.compile(r'[^"\\]+')
_UNESCAPED = re.compile(r"[^\\]+")
_ESCAPE = re.compile(r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u\w{4}|\\[^u]", re.ASCII)
_UNFINISHED_ESCAPE = re.compile(r"(\\u[dD][89abAB]\w\w)?(\\(u\w{0,3})?)?", re.ASCII)
MAX_SCALAR_CHARACTERS = 64


class Run(NamedTuple):
    raw: str
    text: str
    """What `raw` means to a reader."""
    part: int | None
    """Counts the strings. None for JSON's own punctuation, numbers and literals."""


class JsonText:
    """The runs' `raw` joins to the input. From a place where it is no JSON, all of it is text."""

    def __init__(self, *, plain: bool = False) -> None:
        self._plain = plain
        self._broken = False
        self._held = ""
        self._part = 0
        self._in_string = False

    def feed(self, raw: str, *, final: bool = False) -> Iterator[Run]:
        text, start = self._held + raw, 0
        while start < len(text) and (run := self._next(text, start, final)):
            start += len(run.raw)
            yield run
        self._held = text[start:]

    def _next(self, text: str, start: int, final: bool) -> Run | None:
        if self._plain:
            return Run(text[start:], text[start:], self._part)
        if self._broken:  # it may be JSON in a code fence, so escapes still count
            return self._next_in_text(_UNESCAPED, text, start, final)
        if text[start] == '"':
            self._in_string = not self._in_string
            self._part += 1
            return Run('"', "", None)
        if self._in_string:
            return self._next_in_text(_LITERAL, text, start, final)
        if match := _BETWEEN.match(text, start):
            return Run(match[0], "", None)
        match = _BARE.match(text, start)
        if match and match.end() == len(text) < start + MAX_SCALAR_CHARACTERS and not final:
            return None
        if match and _SCALAR.fullmatch(match[0]):
            return Run(match[0], "", None)
        self._broken = True
        return self._next(text, start, final)

    def _next_in_text(
        self, literal: re.Pattern[str], text: str, start: int, final: bool
    ) -> Run | None:
        if match := literal.match(text, start):
            return Run(match[0], match[0], self._part)
        if not final and _UNFINISHED_ESCAPE.fullmatch(text, start):
            return None
        raw = match[0] if (match := _ESCAPE.match(text, start)) else "\\"
        try:
            meaning = json.loads(f'"{raw}"').encode(errors="replace").decode()
        except ValueError:
            meaning = raw
        return Run(raw, meaning, self._part)
