"""Where text may be released, and so where a score can fire."""

import re
from collections.abc import Iterator

MAX_WORD_BYTES = 32
"""The bounded hold: text with no spaces (Chinese, a URL) is cut into words of this size."""

_WORD = re.compile(rf"\s{{16}}|\s*(\S{{1,{MAX_WORD_BYTES}}})|\s+")


def split_words(text: str, start: int = 0, *, final: bool = True) -> Iterator[str]:
    """The words of `text[start:]`, each with the space before it.

    Unless the text is `final`, its last word may still grow, and is left out.
    """
    while match := _WORD.match(text, start):
        end = match.end()
        if match[1] and not match[1].isascii():
            end = match.start(1) + _held_characters(match[1])
        if end == len(text) and not final:
            return
        yield text[start:end]
        start = end


def _held_characters(word: str) -> int:
    # The character that reaches the bound is included, so that later text cannot move the cut.
    size = 0
    for count, character in enumerate(word, 1):
        size += len(character.encode())
        if size >= MAX_WORD_BYTES:
            return count
    return len(word)
