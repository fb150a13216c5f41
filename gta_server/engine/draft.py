"""A stream's output so far, checked or not: its tokens, its text and how it ends."""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from gta_server.engine.output import FinishReason
from gta_server.engine.request import Plan

UNKNOWN_TOKEN = -1


class Piece(NamedTuple):
    """One token of output."""

    data: bytes
    token: int = UNKNOWN_TOKEN


class Draft:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._stops = (*plan.request.stop, *plan.opening.stop)
        self._pieces: list[Piece] = []
        self.history = list(plan.opening.tokens)
        """The prompt's tokens, then the output's."""
        self.text = ""
        """Whole characters only. Bytes that form none are dropped."""
        self.finish_reason: FinishReason | None = None
        self._stop_offset: int | None = None
        # Indexed by a count of output tokens: the text's length, and a character's first bytes.
        self._offsets = [0]
        self._partial = [b""]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def extend(self, pieces: Sequence[Piece]) -> None:
        """Up to the end of the output."""
        for piece in pieces:
            if not self.finish_reason:
                self._append(piece)

    def _append(self, piece: Piece) -> None:
        data = self._partial[-1] + piece.data
        text, consumed = codecs.utf_8_decode(data, "ignore", False)
        self._pieces.append(piece)
        self.history.append(piece.token)
        trims = self._plan.opening.trims_space and not self.text
        self.text += text.lstrip(" ") if trims else text
        self._offsets.append(len(self.text))
        self._partial.append(data[consumed:])
        if len(self) > self._plan.request.min_tokens:
            self._stop_offset = self._find_stop()
        if self._stop_offset is not None:
            self.finish_reason = "stop"
        elif len(self) == self._plan.opening.max_tokens:
            self.finish_reason = "length"

    def rewind(self, count: int) -> None:
        """Keep the first `count` output tokens."""
        del self._pieces[count:], self.history[len(self._plan.opening.tokens) + count :]
        del self._offsets[count + 1 :], self._partial[count + 1 :]
        self.text = self.text[: self._offsets[-1]]
        self.finish_reason = self._stop_offset = None

    @property
    def output(self) -> str:
        """The text, less a stop string and what follows it."""
        return self.text[: self._stop_offset]

    @property
    def settled(self) -> int:
        """How much of the output no stop string can still claim."""
        if self.finish_reason:
            return len(self.output)
        return min(map(self._possible_start, self._stops), default=len(self.text))

    def tokens_before(self, offset: int) -> int:
        """How many tokens it takes to write `text[:offset]`."""
        return bisect_left(self._offsets, offset)

    def splits_token(self, offset: int) -> bool:
        """Whether a token has more than spaces after `offset`, and some text before it."""
        return bool(self.text[offset : self._offsets[self.tokens_before(offset)]].strip())

    def offset_of(self, index: int) -> int:
        """Where the token at `index` starts in the text."""
        return self._offsets[index]

    def piece_at(self, index: int) -> Piece:
        return self._pieces[index]

    def spellings(self, start: int, end: int) -> list[str]:
        """`text[start:end]`, cut where tokens meet."""
        inner = self._offsets[bisect_right(self._offsets, start) : bisect_left(self._offsets, end)]
        cuts = zip([start, *inner], [*inner, end], strict=True)
        return [self.text[first:last] for first, last in cuts if first < last]

    def _find_stop(self) -> int | None:
        """The earliest stop string that the last token completed."""
        before = self._offsets[-2]
        found = (self.text.find(s, max(0, before - len(s) + 1)) for s in self._stops)
        return min((offset for offset in found if offset >= 0), default=None)

    def _possible_start(self, stop: str) -> int:
        offset = self.text.find(stop[0], max(0, len(self.text) - len(stop) + 1))
        while offset >= 0 and not stop.startswith(self.text[offset:]):
            offset = self.text.find(stop[0], offset + 1)
        return len(self.text) if offset < 0 else offset


class TextDraft(Draft):
    """A client's text. Its pieces are no tokens, and nothing may depend on them."""

    def extend(self, pieces: Sequence[Piece]) -> None:
        self._append(Piece(b"".join(piece.data for piece in pieces)))  # each one copies the text

    def spellings(self, start: int, end: int) -> list[str]:
        return [self.text[start:end]]
