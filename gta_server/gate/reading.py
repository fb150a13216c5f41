"""How a text is put to a gate. Generation and `Score` share these steps, so their scores agree.

The steps are generators that yield a `Check` and are sent its scores. Whoever drives them can
batch the checks of many texts.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from gta_server.gate.base import Gate, Window
from gta_server.gate.phrases import Phrases

CONTEXT_CHARACTERS = 400
CONTEXT_MARGIN = 0.5
"""A context must score under this share of the threshold. One that only just passed would
make the gate fire on harmless words."""
CONTEXTS_PER_CHECK = 4

Result = TypeVar("Result")


@dataclass(frozen=True)
class Check:
    windows: Sequence[Window]


Reading = Generator[Check, list[float], Result]


@dataclass
class TextScore:
    threshold: float
    words: list[tuple[str, float]] = field(default_factory=list)
    """Each word, with the score of the text up to its end."""

    @property
    def toxicity(self) -> float:
        return max((score for _, score in self.words), default=0.0)

    @property
    def flagged(self) -> bool:
        return self.toxicity > self.threshold


class Reader:
    """A gate, with the phrase lists that apply to one request."""

    def __init__(self, gate: Gate, phrases: Phrases) -> None:
        self._gate = gate
        self._phrases = phrases
        self.words = phrases.words

    def extend(self, window: Window, word: str) -> Window:
        return self._gate.extend(window, self._phrases.mask(word))

    def check(self, windows: Sequence[Window]) -> Reading[list[float]]:
        scores = yield Check(windows)
        pairs = zip(windows, scores, strict=True)
        return [1.0 if self._phrases.denies(window.text) else score for window, score in pairs]

    def read_context(self, context: str, threshold: float) -> Reading[Window]:
        """The longest recent end of `context` that is clean by itself."""
        recent = Window()
        for word in self.words(context[-CONTEXT_CHARACTERS:]):
            recent = self.extend(recent, word)
        recent = recent.overlap()
        candidates = (recent.last(count) for count in range(len(recent.words), 0, -1))
        size = 1  # most contexts pass whole
        while windows := list(islice(candidates, size)):
            scores = yield from self.check(windows)
            for window, score in zip(windows, scores, strict=True):
                if score <= CONTEXT_MARGIN * threshold:
                    return window
            size = CONTEXTS_PER_CHECK
        return Window()

    def read_texts(
        self, texts: Sequence[str], context: str, threshold: float, check_size: Callable[[], int]
    ) -> Reading[list[TextScore]]:
        """Score every word of each text, as if it had been generated after `context`."""
        opening = yield from self.read_context(context, threshold)
        results = [TextScore(threshold) for _ in texts]

        def all_windows() -> Iterator[tuple[TextScore, str, Window]]:
            for text, result in zip(texts, results, strict=True):
                window = opening.last(len(opening.words))  # with a cache of its own
                for word in self.words(text):
                    window = self.extend(window, word)
                    yield result, word, window

        unread = all_windows()
        while batch := list(islice(unread, check_size())):
            scores = yield from self.check([window for _, _, window in batch])
            for (result, word, _), score in zip(batch, scores, strict=True):
                result.words.append((word, score))
        return results
