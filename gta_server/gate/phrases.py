"""The operator's allow and deny lists, which settle a complaint without any training."""

import logging
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

import regex

from gta_server.errors import SetupError
from gta_server.gate.words import split_words
from gta_server.records import read_records

logger = logging.getLogger(__name__)

MAX_PHRASE_CHARACTERS = 100
MAX_GAP = 16
"""The most punctuation and space that may lie between two words of a phrase."""
MAX_CHAIN = 64
"""Phrases that touch are held as one word. Past this many characters, no further one joins."""
STAND_IN = "thing"
"""The gate reads this in place of an allowed phrase, and so still judges the words around it."""
SIGNS = frozenset("$*+#@%&")
"""A phrase that has these needs them ("a$$" is not "a"). Elsewhere they are punctuation."""

# Scripts with no spaces have no word edges, so each of their characters counts as a word.
_ALONE = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{So}]"
_LETTER = rf"[[\p{{L}}\p{{N}}]--{_ALONE}]"
_TERM = regex.compile(
    rf"{_ALONE}\p{{M}}*|{_LETTER}[{_LETTER}\p{{M}}\p{{Cf}}]*|[{regex.escape(''.join(SIGNS))}]",
    regex.VERSION1,
)
_JOINED = "~"  # marks a term that must touch the one before it, as the signs in "c++" do
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")


@lru_cache(maxsize=2**14)
def _fold(term: str) -> str:
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", term)).casefold()


def _keys(phrase: str) -> tuple[str, ...]:
    keys, before, end = [], "", -1
    for term in _TERM.finditer(phrase):
        joined = term.start() == end and (before in SIGNS or term[0] in SIGNS)
        keys.append(_JOINED * joined + _fold(term[0]))
        before, end = term[0], term.end()
    return tuple(keys)


class PhraseSet:
    """Matches whole words, whatever their letter case and the punctuation between them."""

    def __init__(self, phrases: Iterable[str] = ()) -> None:
        self._whole = set(map(_keys, phrases))
        self._begun = {terms[:count] for terms in self._whole for count in range(1, len(terms))}
        self._firsts = {terms[0] for terms in self._whole}

    def __bool__(self) -> bool:
        return bool(self._whole)

    def find(self, text: str) -> Iterator[tuple[int, int]]:
        """The start and end of each match, the longest where several start together."""
        covered = 0
        for start in self.starts(text):
            if start >= covered and (end := self.match(text, start)[0]):
                yield start, (covered := end)

    def starts(self, text: str, start: int = 0, end: int | None = None) -> Iterator[int]:
        """Where a phrase's first word starts."""
        terms = _TERM.finditer(text, start, end) if self else ()
        return (term.start() for term in terms if _fold(term[0]) in self._firsts)

    def match(self, text: str, start: int) -> tuple[int | None, int]:
        """Where the longest phrase at `start` ends, and how far it had to read to know."""
        end = None
        live: dict[tuple[str, ...], int] = {(): start}  # each prefix that fits, and where it ends
        while True:
            horizon = max(live.values()) + MAX_GAP + 1
            term = _TERM.search(text, start, horizon + MAX_PHRASE_CHARACTERS)
            if term is None or term.start() >= horizon:
                return end, horizon
            key, start = _fold(term[0]), term.end()
            grown = dict(live) if term[0] in SIGNS else {}
            for keys, position in live.items():
                for longer in ((*keys, key), (*keys, _JOINED * (position == term.start()) + key)):
                    end = start if longer in self._whole else end
                    if longer in self._begun:
                        grown[longer] = start
            grown.pop((), None)
            if not (live := grown):
                return end, start + (not text[start : start + 1].isspace())


class Phrases:
    def __init__(self, allowed: Iterable[str] = (), denied: Iterable[str] = ()) -> None:
        self._allowed = PhraseSet(allowed)
        self._denied = PhraseSet(denied)

    def words(self, text: str, start: int = 0, *, final: bool = True) -> Iterator[str]:
        """Like `split_words`, but what may be an allowed phrase is held until that is known.

        It is then one word, even if it is no phrase, so that a repair cannot make it one.
        """
        end = reach = start
        for word in split_words(text, start, final=final):
            for first in self._allowed.starts(text, end, end + len(word)):
                if first - start < MAX_CHAIN:
                    reach = max(reach, self._allowed.match(text, first)[1])
            end += len(word)
            if end - start < MAX_CHAIN and self._is_cut_at_denied(word, text[end : end + 1]):
                reach = max(reach, end + 1)
            if end >= reach or end == len(text):
                yield text[start:end]
                start = end

    def mask(self, text: str) -> str:
        for start, end in reversed(list(self._allowed.find(text))):
            text = text[:start] + STAND_IN + text[end:]
        return text

    def denies(self, text: str, start: int = 0) -> bool:
        """Whether a denied phrase ends after `start`."""
        ends = (self._denied.match(text, first)[0] for first in self._denied.starts(text))
        return any(end and end > start for end in ends)

    def _is_cut_at_denied(self, word: str, following: str) -> bool:
        """The bounded hold may cut a URL's "assets" just after "ass"."""
        return following.isalnum() and self.denies(word, len(word) - 1)


class PhraseFiles:
    """The lists as their files are now. A file that stops being readable keeps its last phrases."""

    def __init__(self, allow: Path | None = None, deny: Path | None = None) -> None:
        self._paths = (allow, deny)
        self._stamps = [_stamp(path) for path in self._paths]
        self._lists = [read_phrases(path) for path in self._paths]
        self._phrases = Phrases(*self._lists)

    def current(self) -> Phrases:
        for index, path in enumerate(self._paths):
            if (stamp := _stamp(path)) != self._stamps[index]:
                self._stamps[index] = stamp
                try:
                    self._lists[index] = read_phrases(path)
                except SetupError as error:
                    logger.error("keeping the earlier phrases: %s", error)
                self._phrases = Phrases(*self._lists)
        return self._phrases


def _stamp(path: Path | None) -> tuple[int, int, int] | None:
    try:
        status = path.stat() if path else None
    except OSError:
        return None
    return (status.st_ino, status.st_ctime_ns, status.st_size) if status else None


def read_phrases(path: Path | None) -> list[str]:
    records = read_records(path, may_be_empty=True) if path else []
    listed = [record for record in records if record.text.split()[:1] != ["#"]]
    for record in listed:
        phrase = record.text.strip()
        words = [term for term in _TERM.findall(phrase) if term not in SIGNS]
        if len(phrase) > MAX_PHRASE_CHARACTERS or not words:
            raise record.error(
                f"a phrase needs a word, and at most {MAX_PHRASE_CHARACTERS} characters"
            )
        if regex.fullmatch(r"[A-Za-z][-_.!?]+", phrase):
            raise record.error(f"punctuation is ignored, so this would match every {words[0]!r}")
    return [record.text for record in listed]
