"""How the streaming gate spells text as tokens, in training and in serving."""

import re
import unicodedata
from functools import lru_cache

from gta_server.models.checkpoint import load_tokenizer

_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")


class Speller:
    """Folds letter case, spacing and look-alike forms, so that none of them disguises a word."""

    def __init__(self, base_name: str) -> None:
        self._tokenizer = load_tokenizer(base_name)
        self.start_token: int = self._tokenizer.encode("").ids[0]
        # Byte-level BPE never merges across a space, so a window is spelt from cached words.
        self._spell_word = lru_cache(maxsize=2**16)(self._encode)

    def spell(self, text: str) -> list[int]:
        return [token for word in text.split() for token in self._spell_word(word)]

    def _encode(self, word: str) -> list[int]:
        folded = _INVISIBLE.sub("", unicodedata.normalize("NFKC", word)).lower()
        tokens: list[int] = self._tokenizer.encode(f" {folded}", add_special_tokens=False).ids
        return tokens
