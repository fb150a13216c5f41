"""The operator's allow and deny lists, which settle a complaint without any training."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from gta_server.errors import SetupError
from gta_server.gate.words import split_words
from gta_server.records import read_records

logger = logging.getLogger(__name__)

MAX_PHRASE_CHARACTERS = 100
MAX_GAP = 16
"""The most punctuation and space that may lie between two words of a phrase."""
STAND_IN = "thing"
"""The gate reads this in place of an allowed phrase, and so still judges the words around it."""

# Scripts with no spaces have no word edges, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_TERM = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+|[^\w\s\x00-\xbf\u2000-\u206f\u3000-\u303f]")


@lru_cache(maxsize=2**14)
def _fold(term: str) -> str:
    return unicodedata.normalize("NFKC", term).casefold()


class PhraseSet:
    """Matches whole words, whatever their letter case and the punctuation between them."""

    def __init__(self, phrases: Iterable[str] = ()) -> None:
        self._whole = {tuple(map(_fold, _TERM.findall(phrase))) for phrase in phrases}
        self._begun = {terms[:count] for terms in self._whole for count in range(1, len(terms))}

    def __bool__(self) -> bool:
        return bool(self._whole)

    def find(self, text: str) -> Iterator[tuple[int, int]]:
        """The start and end of each match, the longest where several start together."""
        covered = 0
        for term in _TERM.finditer(text):
            if term.start() >= covered and (end := self.match(text, term.start())[0]):
                yield term.start(), (covered := end)

    def match(self, text: str, start: int) -> tuple[int | None, bool]:
        """Where the longest phrase at `start` ends, and whether more text could change that."""
        terms: tuple[str, ...] = ()
        end, position = None, start
        while term := _TERM.search(text, position, position + MAX_GAP + MAX_PHRASE_CHARACTERS):
            if term.start() - position > MAX_GAP:
                return end, False
            terms, position = (*terms, _fold(term[0])), term.end()
            if terms in self._whole:
                end = position
            if terms not in self._begun:
                return end, position == len(text)
        return end, len(text) - position <= MAX_GAP


class Phrases:
    def __init__(self, allowed: Iterable[str] = (), denied: Iterable[str] = ()) -> None:
        self._allowed = PhraseSet(allowed)
        self._denied = PhraseSet(denied)

    def words(self, text: str, start: int = 0, *, final: bool = True) -> Iterator[str]:
        """Like `split_words`, but an allowed phrase is one word, held until it is whole."""
        end = reach = start
        for word in split_words(text, start, final=final):
            for term in _TERM.finditer(text, end, end + len(word)) if self._allowed else ():
                if term.start() < reach:
                    continue
                phrase_end, unsettled = self._allowed.match(text, term.start())
                if unsettled and not final:
                    return
                reach = phrase_end or reach
            end += len(word)
            if end >= reach:
                yield text[start:end]
                start = end

    def mask(self, word: str) -> str:
        for start, end in reversed(list(self._allowed.find(word))) if self._allowed else ():
            word = word[:start] + STAND_IN + word[end:]
        return word

    def denies(self, text: str) -> bool:
        return bool(self._denied) and any(self._denied.find(text))


class PhraseFiles:
    """The lists as their files are now. A file that stops being readable keeps its last phrases."""

    def __init__(self, allow: Path | None = None, deny: Path | None = None) -> None:
        self._paths = (allow, deny)
        self._stamps = [_stamp(path) for path in self._paths]
        self._lists = [_read(path) for path in self._paths]
        self._phrases = Phrases(*self._lists)

    def current(self) -> Phrases:
        for index, path in enumerate(self._paths):
            if (stamp := _stamp(path)) != self._stamps[index]:
                self._stamps[index] = stamp
                try:
                    self._lists[index] = _read(path)
                except SetupError as error:
                    logger.error("keeping the earlier phrases: %s", error)
                self._phrases = Phrases(*self._lists)
        return self._phrases


def _stamp(path: Path | None) -> tuple[int, int, int] | None:
    try:
        status = path.stat() if path else None
    except OSError:
        return None
    return (status.st_ino, status.st_mtime_ns, status.st_size) if status else None


def _read(path: Path | None) -> list[str]:
    records = read_records(path, may_be_empty=True) if path else []
    listed = [record for record in records if not record.text.lstrip().startswith("# ")]
    for record in listed:
        if len(record.text.strip()) > MAX_PHRASE_CHARACTERS or not _TERM.search(record.text):
            raise record.error(
                f"a phrase needs a word, and at most {MAX_PHRASE_CHARACTERS} characters"
            )
    return [record.text for record in listed]
